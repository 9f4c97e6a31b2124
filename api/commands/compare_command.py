"""`torusplan compare`: one model, planned on each of several machines."""

import argparse
import json
import math

from torusplan.commands.found_model import Model
from torusplan.commands.machine_rows import (
    Outcome,
    cells_of,
    footnotes,
    joined_notes,
    outcome_on,
    table_of,
)
from torusplan.commands.machines_command import read_machine
from torusplan.commands.model_job import load
from torusplan.commands.model_lookup import LARGEST
from torusplan.commands.outputs import check_outputs, finish
from torusplan.commands.plan_command import check_memory
from torusplan.planner.base.errors import InfeasibleError

_VERSION = 1
_HEADER = (
    "machine",
    "devices",
    "fits",
    "batch",
    "memory",
    "host",
    "step",
    "first token",
    "tokens/s",
    "MFU",
    "exposed",
    "mesh",
    "pipeline",
)
_LEGEND = """\
All figures are predicted. Memory is the peak per device, of the limit; where none fitted,
the least found. Exposed is the communication that compute waits for."""


def run(options: argparse.Namespace) -> None:
    """Print a row for each machine, in the order given. It fails only if none fits."""
    check_outputs(options, [options.model, *options.machine])
    machines = [read_machine(name) for name in options.machine]
    for machine in machines:
        check_memory(options.memory, machine)
    # Every machine gets the same step, so the default batch is one that all of them divide.
    model = load(options, math.lcm(*(machine.num_devices for machine in machines)))
    outcomes = [outcome_on(model, machine, options) for machine in machines]
    rows, notes = [row for row, _ in outcomes], _notes(model, outcomes, options)
    assumed = [*notes, *(machine.assumed for machine in machines if machine.assumed)]
    data = {"format": "torusplan-comparison", "version": _VERSION, "assumptions": assumed}
    lines = [*notes, "", table_of(_HEADER, list(map(cells_of, rows))), "", _LEGEND]
    text = "\n".join([*lines, *footnotes(machines, rows)])
    finish(text, json.dumps({**data, "machines": rows}, indent=1) + "\n", options)
    if not any(row["fits"] for row in rows):
        raise InfeasibleError(
            "no plan was found to fit any of these machines; `torusplan plan` says what is largest"
        )


def _notes(model: Model, outcomes: list[Outcome], options: argparse.Namespace) -> list[str]:
    """Under `--batch max` each machine has its own step."""
    if options.batch != LARGEST:
        return list(model.notes)
    unfitted = [model.notes[0], "Memory is for the least batch that each machine was given."]
    return joined_notes(outcomes) or unfitted
