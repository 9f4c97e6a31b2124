"""One machine's row in the tables of `compare` and `size`: as data, and as text."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torusplan.commands.found_model import Model
from torusplan.commands.model_job import plan_model
from torusplan.commands.model_lookup import LARGEST
from torusplan.commands.outputs import table
from torusplan.commands.serving import serving_of
from torusplan.planner.base.errors import InfeasibleError
from torusplan.planner.base.units import format_bytes, format_seconds, format_shape
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.memory import memory_note, setting_for_more
from torusplan.reports.wording import rate_text, share_text

Row = dict[str, Any]


class Outcome(NamedTuple):
    """A row, with the notes of the model that was planned if a plan fits."""

    row: Row
    notes: tuple[str, ...] = ()


def unplanned(machine: Machine, options: argparse.Namespace) -> Row:
    """What a row says of its machine."""
    return {
        "machine": machine.name,
        "devices": machine.num_devices,
        "memory_limit_bytes": options.memory or machine.device_usable_bytes,
        "device_usable_bytes": machine.device_usable_bytes,
    }


def outcome_on(model: Model, machine: Machine, options: argparse.Namespace) -> Outcome:
    """Plan a model as `torusplan plan` would."""
    row = unplanned(machine, options)
    try:
        model, plan = plan_model(model, machine, options, pins={})
    except InfeasibleError as error:
        row |= {"fits": False, "proven": error.proven, "peak_bytes": error.least_bytes}
        return Outcome(row | {"memory_limit_bytes": error.limit_bytes or row["memory_limit_bytes"]})
    if options.batch == LARGEST:
        row["batch"] = model.settings["batch"]
    seconds, tokens = plan.cost.step_seconds, plan._without_baselines.tokens
    row |= {
        "fits": True,
        "memory_limit_bytes": plan.memory_limit,  # Attached devices may have set these two.
        "device_usable_bytes": plan.mesh.priced_machine.device_usable_bytes,
        "peak_bytes": plan.cost.peak_bytes,
        "host_bytes": plan.cost.host_bytes,
        "step_seconds": seconds,
        "tokens_per_second": tokens and tokens.per_second,
        "mfu": plan.mfu,
        "exposed_seconds": plan.cost.exposed_seconds,
        "mesh": list(zip(plan.mesh.names, plan.mesh.shape, strict=True)),
        "pipeline": plan.pipeline and plan.pipeline._asdict(),
        "timed_out": plan.solver.timed_out,
    }
    if serving := serving_of(model, plan, options):
        row["first_token_seconds"] = serving.first_token_seconds
    return Outcome(row, model.notes)


def joined_notes(outcomes: Sequence[Outcome]) -> list[str]:
    """Those that every plan has, and then each of the others after its machine's name."""
    each = [(row["machine"], notes) for row, notes in outcomes if notes]
    shared = [x for _, first in each[:1] for x in first if all(x in notes for _, notes in each)]
    return [*shared, *(f"{name}: {x}" for name, notes in each for x in notes if x not in shared)]


def cells_of(row: Row) -> dict[str, str]:
    """A row's text, by the heading of its column."""
    fits = "yes" if row["peak_bytes"] <= row["device_usable_bytes"] else "only the limit"
    if not row["fits"]:
        fits = "NO" if row["proven"] else "none found"
    cells = {
        "machine": row["machine"],
        "devices": f"{row['devices']:,}",
        "fits": fits,
        "batch": f"{row['batch']:,}" if "batch" in row else "",
        "memory": f"{format_bytes(row['peak_bytes'])} of {format_bytes(row['memory_limit_bytes'])}",
    }
    if not row["fits"]:
        return cells
    if "first_token_seconds" in row:
        seconds = row["first_token_seconds"]
        cells["first token"] = "no fit" if seconds is None else format_seconds(seconds)
    return cells | {
        "host": format_bytes(row["host_bytes"]) if row["host_bytes"] else "",
        "step": format_seconds(row["step_seconds"]),
        "tokens/s": rate_text(row["tokens_per_second"]) if row["tokens_per_second"] else "",
        "MFU": share_text(row["mfu"]),
        "exposed": format_seconds(row["exposed_seconds"]),
        "mesh": format_shape(size for _, size in row["mesh"]),
        "pipeline": _pipeline_text(row["pipeline"]) if row["pipeline"] else "",
    }


def _pipeline_text(pipeline: Mapping[str, Any]) -> str:
    repeats = f", {pipeline['repeats']} repeats" if pipeline["repeats"] > 1 else ""
    return "{schedule}, {stages} stages, {microbatches} microbatches".format(**pipeline) + repeats


def table_of(header: Sequence[str], cells: Sequence[Mapping[str, str]]) -> str:
    """Those of these columns that some row has."""
    used = [name for name in header if any(row.get(name) for row in cells)]
    return table([used, *([row.get(name, "") for name in used] for row in cells)])


def footnotes(machines: Sequence[Machine], rows: Sequence[Row]) -> Iterator[str]:
    """What only some tables need said."""
    if any(row.get("host_bytes") for row in rows):
        yield "Host is the memory that each device uses on its host."
    if any("first_token_seconds" in row for row in rows):
        yield (
            "First token is the time to prefill the batch; or when decoding, one prompt of the "
            "full length\nbeside the plan's weights and cache."
        )
    for machine, row in zip(machines, rows, strict=True):
        if setting_for_more(machine) and row["peak_bytes"] > row["device_usable_bytes"]:
            yield f"{machine.name}: {memory_note(machine, '--memory ')}"
    if unproven := [row["machine"] for row in rows if not (row["fits"] or row["proven"])]:
        yield f"A plan that the search did not reach may fit {', '.join(unproven)}."
    if hurried := [row["machine"] for row in rows if row.get("timed_out")]:
        yield f"The time limit cut the search short on {', '.join(hurried)}."
