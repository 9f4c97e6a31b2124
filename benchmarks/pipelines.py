"""Wall-clock gain of pipelining, for two processes of one core each over a rate-limited link.

    sudo nice -n -15 python benchmarks/pipelines.py [--sweep]

It trains a deep transformer on a small batch, with the link and the calibration of `speedup.py`.
By default it times the pipelined plan against the best plan with no pipeline, and against a
hand-written GPipe. With `--sweep` it checks the planner's choice of whether to pipeline, at several
link rates and batches. The exit status is 1 if a target is missed.
"""

import argparse
import dataclasses
import itertools
import os
import sys
from typing import Any, NamedTuple

from pipelines_by_hand import POLICIES, gpipe
from speedup import MOST_SLOWER, Bench, calibrated, launch, parsed, require_equal

import torusplan as tp
from torusplan.models import transformer
from torusplan.runtime.devices import bind

MOST_OF_UNPIPELINED = 0.6
MOST_OF_GPIPE = 1.0
LEAST_ROUNDS = 3
COUNTS_BY_HAND = 3  # The largest counts of microbatches, whose bubbles are the smallest.
RACE = {"rates": ["200mbit"], "batches": [16], "rounds": 7}
SWEEP = {"rates": ["100mbit", "500mbit", "2gbit", "10gbit"], "batches": [2, 4, 16], "rounds": 5}
HEAD_WIDTH = 64


def deep(width, batch_size, checkpoint):
    """The learning rate is TINY's, which is large enough that a wrong gradient shows in a loss."""
    return dataclasses.replace(
        transformer.TINY,
        batch_size=batch_size,
        length=width // 2,
        vocab_size=128,
        width=width,
        ffn_width=4 * width,
        num_layers=12,
        num_heads=width // HEAD_WIDTH,
        num_kv_heads=width // HEAD_WIDTH,
        head_width=HEAD_WIDTH,
        scan=True,
        microbatches=None,
        checkpoint=checkpoint,
    )


class Arrays(NamedTuple):
    """`params` is the whole training state."""

    params: Any
    batch: Any


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", action="store_true", help="check the planner's choices")
    parser.add_argument("--rates", nargs="+", help="as tc writes them")
    parser.add_argument(
        "--batches", nargs="+", type=int, help="rows of half as many tokens as --width"
    )
    parser.add_argument("--width", type=int, default=256, choices=(128, 256, 384, 512))
    parser.add_argument("--rounds", type=int, help="timed steps of each close rival")
    parser.add_argument("--checkpoint", action="store_true", help="make the plans recompute layers")
    parser.add_argument("--verbose", action="store_true", help="print each plan's report")
    parser.set_defaults(**SWEEP if parser.parse_known_args()[0].sweep else RACE)
    options = parsed(parser)
    if min(options.batches) < 2 or options.rounds < 1:
        parser.error("--batches must be at least 2, for two microbatches, and --rounds at least 1")
    # A thread's own arena keeps no large buffer, so a whole batch would fault its own in afresh.
    os.environ |= {"MALLOC_ARENA_MAX": "1"}
    return launch(options, work)


def work(options):
    bench = Pipelines(*calibrated(options, 0.1), options)
    configs = [deep(options.width, size, options.checkpoint) for size in options.batches]
    if options.sweep:
        print(
            "\n| Batch (ms a step) | Choice | No pipeline | Predicted | Best pipeline | Measured "
            "| Predicted | Chosen / winner |\n" + "|---" * 8 + "|"
        )
    met = [bench.check_choice(x) if options.sweep else bench.against_rivals(x) for x in configs]
    bench.comm.barrier()
    return int(not all(met))


class Pipelines(Bench):
    """Every program gets its batch in the layout that it asks for."""

    def planned(self, config, pipeline):
        step, shapes = transformer.train_step(config), transformer.shapes(config)
        options = {"donate_argnums": 0, "overlap": False, "recompute": not config.checkpoint}
        plan = tp.plan_sharding(step, *shapes, mesh=self.mesh, pipeline=pipeline, **options)
        if self.options.verbose:
            print(plan.report(), flush=True)
        return plan

    def timed(self, config, plans, by_hand=()):
        """The seconds of each plan, and then of each (step, shardings)."""
        arrays = Arrays(*transformer.init(config))
        rivals = [*((plan, plan.in_shardings) for plan in plans), *by_hand]
        steppers, losses = zip(*(self.stepper(x, arrays, *at) for x, at in rivals), strict=True)
        require_equal(losses)
        medians = self.medians(dict(enumerate(steppers)), LEAST_ROUNDS, self.options.rounds)
        return list(medians.values())

    def against_rivals(self, config):
        rows = config.batch_size
        counts = [x for x in range(2, rows + 1) if rows % x == 0][-COUNTS_BY_HAND:]
        forms = list(itertools.product(counts, POLICIES))
        plans = [self.planned(config, pipeline) for pipeline in (True, False)]
        # Small parts stay in a CPU's cache, which the planner does not know.
        plans.append(self.planned(dataclasses.replace(config, microbatches=counts[0]), False))
        seconds = self.timed(config, plans, [gpipe(config, bind(self.mesh), *x) for x in forms])
        names = [f"Plan: {described(plans[0])}", "Plan with pipeline=False"]
        names += [f"The same, held to {counts[0]} microbatches"]
        names += [f"Hand-written GPipe, {x} microbatches, {policy}" for x, policy in forms]
        predicted = [ms(plan.cost.step_seconds) for plan in plans] + [""] * len(forms)
        print(f"\n| Batch of {rows} (ms a step) | Measured | Predicted |\n|---|---|---|")
        for cells in zip(names, map(ms, seconds), predicted, strict=True):
            print(f"| {' | '.join(cells)} |")
        ours, unpipelined, by_hand = seconds[0], min(seconds[1:3]), seconds[3:]
        ratios = [
            ("no pipeline", ours / unpipelined, MOST_OF_UNPIPELINED),
            ("the best hand-written GPipe", ours / min(by_hand), MOST_OF_GPIPE),
        ]
        print()
        for rival, ratio, most in ratios:
            print(f"Plan / {rival}: {judged(ratio, most)}, of at most {most:.2f}", flush=True)
        return all(ratio <= most for _, ratio, most in ratios)

    def check_choice(self, config):
        pipelines = self.planned(config, True).pipeline is not None
        plain, forced = plans = [self.planned(config, x) for x in (False, tp.Pipeline())]
        without, with_one = self.timed(config, plans)
        ratio = (with_one if pipelines else without) / min(without, with_one)
        cells = [str(config.batch_size), "pipeline" if pipelines else "no pipeline"]
        cells += [ms(without), ms(plain.cost.step_seconds)]
        cells += [described(forced), ms(with_one), ms(forced.cost.step_seconds)]
        print(f"| {' | '.join(cells)} | {judged(ratio, MOST_SLOWER)} |", flush=True)
        return ratio <= MOST_SLOWER


def described(plan):
    if (x := plan.pipeline) is None:
        return "no pipeline"
    repeats = f", {x.repeats} repeats" * (x.repeats > 1)
    return f"{x.schedule}, {x.microbatches} microbatches{repeats}"


def ms(seconds):
    return f"{seconds * 1e3:.0f}"


def judged(ratio, most):
    return f"{ratio:.2f}{'' if ratio <= most else ' (MISSED)'}"


if __name__ == "__main__":
    sys.exit(main())
