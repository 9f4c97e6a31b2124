"""Whether CPUs run a collective beside compute, and what prefetch and rings gain there.

    python benchmarks/speedup_overlap.py [--rates 500mbit] [--threads 4]

It runs two processes over a rate-limited loopback, as `speedup.py` does. While a step runs, a
thread notes the process's CPU time and the loopback's bytes every few milliseconds. The CPU time
that is spent while the link is busy shows overlap directly, even on a machine with other work.
"""

import argparse
import dataclasses
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from speedup import Bench, calibrated, launch, parsed, require_equal

SAMPLE_SECONDS = 0.003
BUSY_SHARE = 0.7  # Of the link's rate, above which it counts as busy.
BITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
MEASURED = "Wall | CPU | Link busy | CPU while the link is busy"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rates", nargs="+", default=["500mbit"], help="in kbit, mbit or gbit")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each program")
    parser.add_argument("--threads", type=int, default=4, help="of XLA's, on each process's core")
    options = parsed(parser)
    if unknown := [x for x in options.rates if x[-4:] not in BITS]:
        parser.error(f"--rates must end in one of {', '.join(BITS)}, got {unknown[0]}")
    # With one thread for one core, XLA would have none to compute on while a collective waits.
    os.environ["PJRT_NPROC"] = os.environ["NPROC"] = str(options.threads)
    return launch(options, work)


def work(options):
    bench = Watched(*calibrated(options, 0.03), options)
    bench.single_collectives()
    bench.training_steps()
    bench.comm.barrier()
    return 0


def snapshot():
    """The time, this process's CPU time, and the bytes that the loopback has delivered."""
    counters = Path("/proc/net/dev").read_text().partition("lo:")[2]
    return time.perf_counter(), time.process_time(), int(counters.split()[0])


class Watched(Bench):
    """Each process measures itself, and the first one prints."""

    def watch(self, advance):
        """The seconds of one step, for each column of `MEASURED`."""
        self.comm.barrier()
        samples, stop = [snapshot()], threading.Event()

        def sample():
            while not stop.wait(SAMPLE_SECONDS):
                samples.append(snapshot())

        with ThreadPoolExecutor(1) as sampler:
            sampling = sampler.submit(sample)
            try:
                advance()
            finally:
                stop.set()
            sampling.result()
        wall, cpu, nbytes = np.diff([*samples, snapshot()], axis=0).T
        link = self.options.link
        busy = nbytes > BUSY_SHARE * wall * float(link[:-4]) * BITS[link[-4:]] / 8
        return wall.sum(), cpu.sum(), wall[busy].sum(), cpu[busy].sum()

    def table(self, header, steppers):
        """Each key holds a row's first cells. The programs take steps in turn."""
        rounds = [[*map(self.watch, steppers.values())] for _ in range(1 + self.options.rounds)]
        header = f"| {header} | {MEASURED} |"
        print(f"\n{header}\n{'|---' * (header.count('|') - 1)}|")
        for cells, medians in zip(steppers, np.median(rounds[1:], axis=0), strict=True):
            print(f"| {' | '.join([*cells, *(f'{1e3 * x:.0f}' for x in medians)])} |", flush=True)

    def single_collectives(self):
        """Each beside a chain of products that does not depend on it, in one compiled program."""
        import jax
        import jax.numpy as jnp
        from jax import lax

        from torusplan.planner.hardware.compiler_options import Overlap
        from torusplan.runtime.compiling import applied_options
        from torusplan.runtime.devices import bind

        mesh, rows = bind(self.mesh), jax.P("x")
        whole = np.full((2048, 1024), 1 / 1024, "float32")
        x = jax.make_array_from_callback(
            whole.shape, jax.NamedSharding(mesh, rows), whole.__getitem__
        )

        def products(x):
            """XLA's runtime runs a program of up to 8 ops strictly in order, so this has more."""
            y = x[:128]
            for _ in range(12):
                y = jnp.tanh(y @ x)
            return y

        collectives = {
            "all-gather": lambda x: lax.all_gather(x[:512], "x", tiled=True),
            "reduce-scatter": lambda x: lax.psum_scatter(x, "x", tiled=True),
            "all-reduce": lambda x: lax.psum(x[:512], "x"),
            "permute": lambda x: lax.ppermute(x[:512], "x", [(0, 1), (1, 0)]),
        }

        def stepper(*parts):
            on_shards = jax.shard_map(
                lambda x: [part(x) for part in parts],
                mesh=mesh,
                in_specs=rows,
                out_specs=rows,
                check_vma=False,
            )
            jitted = jax.jit(on_shards, compiler_options=applied_options(mesh, Overlap.AS_PLANNED))
            return lambda: jax.block_until_ready(jitted(x))

        gather = stepper(collectives["all-gather"])

        def two_threads():
            """It shows that the link and the core can work at once, and that the method sees it."""
            with ThreadPoolExecutor(1) as other:
                gathering, y = other.submit(gather), whole[:128]
                for _ in range(12):
                    y = np.tanh(y @ whole[:1024])
                gathering.result()

        steppers = {("products alone",): stepper(products), ("all-gather alone",): gather}
        steppers |= {(f"{k} and products",): stepper(x, products) for k, x in collectives.items()}
        steppers["all-gather, and NumPy's products in another thread",] = two_threads
        self.table("Program (ms)", steppers)

    def training_steps(self):
        """The same layouts, planned for the calibrated machine and for one that could overlap."""
        import jax
        from speedup_models import SCANNED, training_step

        import torusplan as tp

        machines = self.mesh.machine, dataclasses.replace(self.mesh.machine, asynchronous=None)
        steppers = {}
        for name, make in SCANNED.items():
            model, losses = make(), []

            def hold(x, name, model=model):
                return jax.lax.with_sharding_constraint(x, model.held[name])

            pins = {f"params/{x}": spec for x, spec in model.split.items()}
            for machine in machines:
                mesh = tp.DeviceMesh((2,), ("x",), machine)
                plan = self.plan(training_step(model, hold), model, pins, mesh=mesh, overlap=True)
                advance, loss = self.stepper(plan, model, plan.in_shardings[0])
                cost = plan.cost.step_seconds, plan.cost.hidden_seconds
                priced = "as calibrated" if machine is machines[0] else "as if asynchronous"
                steppers[name, priced, features(plan), *(f"{1e3 * x:.0f}" for x in cost)] = advance
                losses.append(loss)
            require_equal(losses)
        self.table(
            "Step (ms) | Planned | Collectives that run | Predicted | Predicted hidden", steppers
        )


def features(plan):
    """Read from the program, since the solver may decline either."""
    from torusplan.planner.program.instructions import Move

    blocks = plan._planned.program.root.blocks()
    moves = [x for block in blocks for x in block.instructions if isinstance(x, Move)]
    counts = {"a trip early or late": sum(bool(x.trip) for x in moves)}
    counts["as a ring"] = sum(bool(x.ring) for x in moves)
    return ", ".join(f"{n} {what}" for what, n in counts.items() if n) or "all in place"


if __name__ == "__main__":
    sys.exit(main())
