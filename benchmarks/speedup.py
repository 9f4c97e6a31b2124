"""Wall-clock step times of two processes, one core each, over a rate-limited link.

    sudo nice -n -15 python benchmarks/speedup.py [--rates 500mbit 4gbit]

For each rate it makes a network namespace, limits its loopback with `tc tbf`, and calibrates. Then
it times many plans of one model against their predictions, and the chosen plan of several models
against hand-written JAX. Needs Linux, and the right to make a namespace. The exit status is 1 if a
target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

MOST_SLOWER = 1.05
LEAST_SPEEDUP = 1.5
LEAST_SPEARMAN = 0.9
MOST_MEDIAN_ERROR = 0.25
COORDINATOR = "127.0.0.1:29500"  # The namespace is new, so every port is free.
# By default the allocator returns large buffers to the kernel, and every step faults them in again.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_TOP_PAD_": str(2**26),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--rates", nargs="+", default=["500mbit", "4gbit"], help="as tc writes them"
    )
    parser.add_argument("--plans", type=int, default=24, help="how many to rank; 0 for none")
    parser.add_argument("--models", default="", help="only those whose name contains this")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each close rival")
    parser.add_argument("--verbose", action="store_true", help="list every plan and collective")
    return launch(parsed(parser), work)


def parsed(parser):
    """The options, with those that `launch` adds."""
    parser.add_argument("--link", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def launch(options, work):
    """Start this script again in a namespace for each rate, and there once for each rank."""
    again = [sys.executable, *sys.argv]
    if options.rank is not None:
        return work(options)
    if options.link:
        return start_pair(options.link, again)
    runs = [subprocess.run(["unshare", "--net", *again, "--link", x]) for x in options.rates]
    return int(any(run.returncode for run in runs))


def start_pair(rate, command):
    """Limit this namespace's loopback, whose two directions share the rate, and run both ranks."""
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        sys.exit("--link is for use inside a new namespace: pass --rates")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "16384"], check=True)
    limit = ["tbf", "rate", rate, "burst", "64kb", "limit", "32mb"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
    first, second = sorted(os.sched_getaffinity(0))[:2]
    environment = {**os.environ, **ALLOCATOR, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    pair = [
        subprocess.Popen(
            ["taskset", "-c", str(core), *command, "--rank", str(rank)],
            env=environment,
            stdout=subprocess.DEVNULL if rank else None,
        )
        for rank, core in enumerate((first, second))
    ]
    return int(any([process.wait() for process in pair]))  # noqa: C419 (both must be waited for)


def calibrated(options, sample_seconds, verbose=False):
    """Join the other rank. Returns the communicator, and the mesh of the machine that fits."""
    import torusplan as tp
    from torusplan.commands.calibrate_command import run_calibrate

    comm = tp.Communicator.connect(COORDINATOR, 2, options.rank, timeout_seconds=120)
    print(f"\n## Loopback limited to {options.link}\n")
    with tempfile.TemporaryDirectory() as folder:
        fit = run_calibrate(f"{folder}/machine.toml", None, sample_seconds)
    for pair in zip(fit.samples, fit.predicted_seconds, strict=True) if verbose else ():
        print(
            "  {0.kind} of {0.amount:.3g}: measured {0.seconds:.5f} s, fitted {1:.5f} s".format(
                *pair
            )
        )
    return comm, tp.DeviceMesh((2,), ("x",), fit.machine)


def work(options):
    bench = Bench(*calibrated(options, 0.05, options.verbose), options)
    met = [bench.rank_plans() if options.plans else True, bench.against_hand_written()]
    bench.comm.barrier()
    return int(not all(met))


class Bench:
    """Both processes run the same methods, and get the same times."""

    def __init__(self, comm, mesh, options):
        self.comm, self.mesh, self.options = comm, mesh, options

    def plan(self, step, model, pins=None, mesh=None, overlap=False):
        """Each process feeds its own half of the batch, under every scheme."""
        from speedup_models import ROWS

        import torusplan as tp

        return tp.plan_sharding(
            step,
            model.params,
            model.batch,
            mesh=mesh or self.mesh,
            pins={"batch/*": ROWS, **(pins or {})},
            donate_argnums=0,
            overlap=overlap,
        )

    def stepper(self, step, model, shardings, batch_shardings=None):
        """A function that takes one more step, and the loss after two.

        By default the batch is split by rows.
        """
        import jax
        from speedup_models import ROWS

        def place(array, sharding):
            return jax.make_array_from_callback(array.shape, sharding, lambda i: array[i].copy())

        rows = jax.NamedSharding(jax.tree.leaves(shardings)[0].mesh, ROWS)
        batch_shardings = batch_shardings or dict.fromkeys(model.batch, rows)
        batch = jax.tree.map(place, model.batch, batch_shardings)
        params = jax.tree.map(place, model.params, shardings)

        def advance():
            nonlocal params
            params, loss = jax.block_until_ready(step(params, batch))
            return loss

        advance()
        return advance, float(advance())

    def seconds(self, advance):
        """One step, until the slower process has finished it."""
        import numpy as np

        from torusplan import collectives

        self.comm.barrier()
        began = time.perf_counter()
        advance()
        took = np.float32(time.perf_counter() - began)
        return float(collectives.all_reduce(took, "max", comm=self.comm))

    def medians(self, steppers, rounds, most_rounds):
        """Time all in turn. Only those near the fastest need more than a few rounds."""
        times = {name: [] for name in steppers}
        going = list(steppers)
        for done in range(1, most_rounds + 1):
            for name in going:
                times[name].append(self.seconds(steppers[name]))
            medians = {name: statistics.median(each) for name, each in times.items()}
            if done >= rounds:
                going = [name for name in going if medians[name] < 1.5 * min(medians.values())]
        return medians

    def varied_plans(self, model):
        """Plans that all differ in their collectives.

        In turn: the best for random layouts of the weights, the best for random layouts of the
        activations too, and one whose every decision is random.
        """
        import jax
        import numpy as np
        from speedup_models import COLUMNS, ROWS, WHOLE, training_step

        from support import random_plan

        random, step, found = np.random.default_rng(0), training_step(model), {}
        best = self.plan(step, model)

        def any_spec():
            return (WHOLE, ROWS, COLUMNS)[random.integers(3)]

        def hold(x, _):
            return jax.lax.with_sharding_constraint(x, any_spec())

        for seed in range(10 * self.options.plans):
            pins = {f"params/{x}": any_spec() for x in model.params}
            if len(found) % 3 == 2:
                plan = random_plan(best, seed)
            else:
                plan = self.plan(
                    training_step(model, hold) if len(found) % 3 else step, model, pins
                )
            sent = plan.collectives
            found.setdefault(tuple(sorted(zip(sent.kind, sent.bytes, strict=True))), plan)
            if len(found) == self.options.plans:
                break
        return list(found.values())

    def rank_plans(self):
        from scipy.stats import spearmanr
        from speedup_models import mlp

        model = mlp(256, (256, 2048, 512, 1024, 128))
        plans = self.varied_plans(model)
        steppers, losses = zip(
            *(self.stepper(x, model, x.in_shardings[0]) for x in plans), strict=True
        )
        require_equal(losses)
        measured = list(self.medians(dict(enumerate(steppers)), 3, 3).values())
        predicted = [plan.cost.step_seconds for plan in plans]
        errors = [abs(p / m - 1) for p, m in zip(predicted, measured, strict=True)]
        for pair in sorted(zip(predicted, measured, strict=True)) if self.options.verbose else ():
            print("  predicted {:.4f} s, measured {:.4f} s".format(*pair))
        spearman, error = spearmanr(predicted, measured).statistic, statistics.median(errors)
        met = spearman >= LEAST_SPEARMAN and error <= MOST_MEDIAN_ERROR
        print(
            f"\n{len(plans)} plans of one MLP, measured at {min(measured) * 1e3:.0f} to "
            f"{max(measured) * 1e3:.0f} ms: Spearman {spearman:.3f}, median error {error:.1%}, "
            f"worst {max(errors):.1%}{'' if met else ' (MISSED)'}",
            flush=True,
        )
        return met

    def against_hand_written(self):
        from speedup_models import MODELS

        print(
            "\n| Model (ms a step) | Predicted | Plan | Data parallel | FSDP | Tensor parallel "
            "| Plan / best | Data parallel / plan |\n" + "|---" * 8 + "|"
        )
        names = [name for name in MODELS if self.options.models in name]
        return all([self.race(name, MODELS[name]()) for name in names])  # noqa: C419 (run all)

    def race(self, name, model):
        from speedup_models import by_hand, training_step

        plan = self.plan(training_step(model), model)
        shardings = plan.in_shardings[0]
        rivals = [("plan", plan, shardings), *by_hand(model, next(iter(shardings.values())).mesh)]
        ready = {scheme: self.stepper(step, model, specs) for scheme, step, specs in rivals}
        require_equal([loss for _, loss in ready.values()])
        times = self.medians(
            {k: advance for k, (advance, _) in ready.items()}, 3, self.options.rounds
        )
        ours, *theirs = times.values()
        ratio, speedup = ours / min(theirs), times["data parallel"] / ours
        met = ratio <= MOST_SLOWER and (speedup >= LEAST_SPEEDUP or "large weights" not in name)
        cells = [f"{seconds * 1e3:.1f}" for seconds in (plan.cost.step_seconds, ours, *theirs)]
        verdict = f"{ratio:.2f} | {speedup:.2f}{'' if met else ' (MISSED)'}"
        print(f"| {name} | {' | '.join(cells)} | {verdict} |", flush=True)
        if self.options.verbose:
            print(plan.report(), flush=True)
        return met


def require_equal(losses):
    """A fast step counts only if it computes the same thing."""
    if not max(losses) - min(losses) <= 1e-3 * abs(losses[0]):
        raise AssertionError(f"the losses after two steps differ: {losses}")


if __name__ == "__main__":
    sys.exit(main())
