"""Plan large models with a small batch across slow links, and check the predictions of pipelines.

    python benchmarks/referee/staged.py

It needs the gpu extra, and no GPU. Each job is planned as the command line plans it, with and
without leave to pipeline. Plans for H100s are compiled and scored, and so is the best pipeline of
each schedule. The plan for TPUs is only lowered.
"""

import dataclasses
import os
import time

os.environ["JAX_PLATFORMS"] = "cpu"

from gpu_score import score

import torusplan as tp
from torusplan import cli
from torusplan.planner.ir.stages import SCHEDULES

GIB, BATCH = 2**30, 16
INFINIBAND = tp.Machine.parse("gpu-h100:8x8")
# One 400 Gb/s card for each node, where the preset has one for each GPU.
ETHERNET = dataclasses.replace(INFINIBAND, link_bandwidth=(6.25e9, 450e9), name="one card a node")


def row(model, machine, pipeline):
    step, args, options = cli.load_model(model, batch=BATCH)
    began = time.monotonic()
    plan = tp.plan_sharding(step, *args, mesh=machine, pipeline=pipeline, **options)
    cost, seconds = plan.cost, time.monotonic() - began
    cells = [
        model,
        machine.name,
        repr(pipeline) if pipeline in (True, False) else pipeline.schedule,
    ]
    cells += [str(plan.pipeline), f"{seconds:.0f}", f"{cost.step_seconds:.2f}"]
    cells += [f"{cost.peak_bytes / GIB:.1f}"]
    if machine is INFINIBAND:  # The referee knows no other links.
        scored = score(plan.lower(tp.compile_only_devices(machine)))
        cells += [f"{scored['step_ms'] / 1e3:.2f}", f"{scored['peak_gib']:.1f}"]
    else:
        cells += [f"lowers to {len(plan.stablehlo().splitlines()):,} lines", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    print(
        "| Model | Machine | pipeline= | Chosen | Planning, s | Predicted step, s | Predicted GiB "
        "| Referee's step, s | Compiled GiB |\n" + "|---" * 9 + "|"
    )
    for pipeline in (False, True):
        row("llama3-405b", tp.Machine.parse("4 x tpu-v5p:4x4x4"), pipeline)
    for pipeline in (False, True):
        row("gpt3-175b", ETHERNET, pipeline)
    for pipeline in (False, True, *(tp.Pipeline(schedule=x) for x in SCHEDULES)):
        row("gpt3-175b", INFINIBAND, pipeline)


if __name__ == "__main__":
    main()
