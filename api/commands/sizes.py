"""Plans a model on slices that double in size, from the smallest that may fit."""

import argparse
import bisect
import contextlib
import dataclasses
import functools
import sys

from torusplan.commands.found_model import Model
from torusplan.commands.machine_rows import Outcome, Row, outcome_on, unplanned
from torusplan.commands.model_job import job_of, model_for
from torusplan.commands.model_lookup import LARGEST
from torusplan.commands.own_code import blaming
from torusplan.commands.workers import Map
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.hardware.machine import Machine, slice_shapes
from torusplan.progress import status

_USUAL_MOST_CHIPS = 256
_LEAST_GROWTH = 4  # By default, the largest slice is at least this many times the smallest.
_MOST_CHIPS = 2**16


def slices_to_try(options: argparse.Namespace) -> list[Machine]:
    """The most compact machine of each power of two between the flags' bounds."""
    chip, least, most = options.chip, options.min_chips, options.max_chips or _MOST_CHIPS
    if max(least, most) > _MOST_CHIPS:
        raise InvalidValueError(
            f"size tries at most {_MOST_CHIPS:,} chips, not {max(least, most):,}: for a larger "
            "machine, use `torusplan plan`"
        )
    counts = [2**x for x in range(_MOST_CHIPS.bit_length())]
    counts = [x for x in counts if x > chip.most_chips or chip.shapes_of(x)]
    offered, each = [x for x in counts if x <= chip.most_chips], options.slice_chips
    if each and each not in offered:
        raise InvalidValueError(
            f"--slice-chips {each:,} is not among the sizes of {chip.name} that size tries: use "
            f"one of {', '.join(map(str, offered))}. `torusplan compare` takes others"
        )
    if not (wanted := [x for x in counts if least <= x <= most]):
        raise InvalidValueError(
            f"no size is from --min-chips {least:,} to --max-chips {most:,}: those of {chip.name} "
            f"are {', '.join(map(str, counts[:4]))} and so on. `torusplan compare` takes others"
        )
    return [slice_shapes(chip.name, x, each and max(x // each, 1))[0] for x in wanted]


def model_on(machine: Machine, options: argparse.Namespace) -> Model:
    """By default, each device has one row of each microbatch."""
    parts = 1 if options.batch else options.microbatches or 1
    return model_for(options, machine.num_devices * parts)


def sized(
    slices: list[Machine], options: argparse.Namespace, map_: Map
) -> tuple[Row | None, dict[Machine, Outcome]]:
    """The largest slice that is estimated not to fit, if any is, and the plans on those above it.

    An estimate splits every tensor evenly, so a slice that it refuses is not worth a search.
    """
    estimate = functools.cache(lambda machine: _estimated(machine, options))

    def may_fit(machine: Machine) -> bool:
        return bool(estimate(machine)["peak_bytes"] <= estimate(machine)["memory_limit_bytes"])

    status("Estimating which slices may fit...")
    usual = sum(x.num_chips <= (options.max_chips or _USUAL_MOST_CHIPS) for x in slices)
    first = bisect.bisect_left(slices, True, hi=usual, key=may_fit)
    while usual <= first < len(slices) and _allows(slices[first], options):
        if may_fit(slices[first]):
            break
        first += 1
    outcomes: dict[Machine, Outcome] = {}
    # If none of several slices fits, more chips are not what the model lacks.
    while not outcomes or any(x.row["fits"] for x in outcomes.values()):
        left = slices[first + len(outcomes) :]
        hopeful = [*(x for x in outcomes if outcomes[x].row["fits"]), *left]
        most = max((_USUAL_MOST_CHIPS, *(_LEAST_GROWTH * x.num_chips for x in hopeful[:1])))
        wanted = [x for x in left if x.num_chips <= (options.max_chips or most)]
        if not (wanted := [x for x in wanted if _allows(x, options)]):
            break
        planned = map_(functools.partial(_planned, options=options), wanted)
        outcomes.update(zip(wanted, planned, strict=True))
    return estimate(slices[first - 1]) if first else None, outcomes


def _estimated(machine: Machine, options: argparse.Namespace) -> Row:
    if options.batch == LARGEST:
        parts = model_on(machine, options).settings.get("microbatches")
        least = {"batch": parts or 1, "microbatches": parts}
        options = argparse.Namespace(**vars(options) | least)
    model = model_on(machine, options)
    with contextlib.redirect_stdout(sys.stderr), blaming(model.own_file):
        peak_bytes = job_of(model, machine, options, pins={}).estimated_bytes
    figures = {"fits": False, "proven": False, "estimated": True, "peak_bytes": peak_bytes}
    return unplanned(machine, options) | _sizes(machine, model) | figures


def _planned(machine: Machine, options: argparse.Namespace) -> Outcome:
    model = model_on(machine, options)
    # The bars of several processes would overwrite each other.
    model = dataclasses.replace(model, options={**model.options, "progress": False})
    row, notes = outcome_on(model, machine, options)
    sizes = _sizes(machine, model) if options.batch != LARGEST else {"chips": machine.num_chips}
    return Outcome(row | sizes, notes)


def _sizes(machine: Machine, model: Model) -> Row:
    batch = model.settings.get("batch")
    return {"chips": machine.num_chips} | ({"batch": batch} if batch else {})


def _allows(machine: Machine, options: argparse.Namespace) -> bool:
    """Whether the default batch, which grows with the machine, is within the model's limits."""
    try:
        model_on(machine, options)
    except InvalidValueError:
        if options.max_chips:
            raise
        return False
    return True
