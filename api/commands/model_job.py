"""Turns a model and the command line's flags into a call of `plan_sharding`, and makes it."""

import argparse
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from torusplan.commands.found_model import Model
from torusplan.commands.largest_batch import Batches, Largest, largest_batch
from torusplan.commands.model_lookup import LARGEST, find_model
from torusplan.commands.own_code import blaming
from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.frontend.microbatches import open_calls
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planning import plan_sharding
from torusplan.progress import status
from torusplan.remedies import Job


def load(options: argparse.Namespace, num_devices: int) -> Model:
    """`model_for`, which says what was assumed as soon as that is known."""
    model = model_for(options, num_devices)
    if options.batch != LARGEST:
        status("\n".join(model.notes))
    return model


def model_for(options: argparse.Namespace, num_devices: int) -> Model:
    """The model that the options name. For `--batch max`, it has a row a device in each part."""
    if options.batch != LARGEST:
        return changed(options, {}, num_devices)
    batch = {"batch": num_devices * (options.microbatches or 1)}
    model = changed(options, batch)
    # With as many microbatches as the planner likes, any batch would fit.
    is_open = "microbatches" in model.takes and not options.microbatches
    return changed(options, {**batch, "microbatches": 1}) if is_open else model


def changed(options: argparse.Namespace, settings: Mapping[str, Any], devices: int = 1) -> Model:
    """The model with other settings. Whatever the user's code prints goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr):
        return find_model(options.model, {**vars(options), **settings}, devices)


def job_of(
    model: Model, mesh: DeviceMesh | Machine, options: argparse.Namespace, pins: Mapping[str, Any]
) -> Job:
    """`plan_sharding`, with the search's flags."""
    keywords = {"tokens": model.tokens, **model.options}
    if own_pins := keywords.pop("pins", None):
        if isinstance(mesh, Machine) or not isinstance(own_pins, Mapping):
            raise InvalidValueError(
                f"the pins that {options.model} returns must be a dict, and name mesh axes, so "
                "they need `torusplan plan` with --mesh"
            )
        pins = {**own_pins, **pins}
    if options.pipeline is not None:
        keywords["pipeline"] = options.pipeline
    elif getattr(options, "rules", None):  # Rules cannot state one.
        keywords.setdefault("pipeline", False)
    search = {
        "mesh": mesh,
        "pins": pins,
        "constraints": options.constraints or "keep",
        "memory_limit": options.memory,
        "time_limit": options.time_limit,
        "cost_model": options.cost_model or "multiport",
        "overlap": not options.no_overlap,
    }
    return Job(plan_sharding, model.program, model.args, search | keywords)


def plan_model(
    model: Model, mesh: DeviceMesh | Machine, options: argparse.Namespace, pins: Mapping[str, Any]
) -> tuple[Model, Plan]:
    """A plan, after the model that it is for, which has another batch under `--batch max`."""
    job = job_of(model, mesh, options, pins)
    machine = job.mesh.priced_machine
    with _planning(model, machine):
        if options.batch != LARGEST:
            return model, job.plan()
        _check_counts_are_fixed(job, options.model)

        def at(batch: int) -> Model:
            return changed(options, {**model.settings, "batch": batch})

        batches = Batches(machine.num_devices, options.microbatches or 1, model.most_batch)
        limit_bytes = options.memory or machine.device_usable_bytes
        found = largest_batch(lambda x: job_of(at(x), mesh, options, pins), batches, limit_bytes)
        model = at(found.batch)
    notes = (*model.notes, _largest_note(found, batches))
    return dataclasses.replace(model, notes=notes), found.plan


@contextlib.contextmanager
def _planning(model: Model, machine: Machine) -> Iterator[None]:
    status(f"Planning for {machine.name}...")
    started = time.monotonic()
    with contextlib.redirect_stdout(sys.stderr), blaming(model.own_file):
        yield
    status(f"Planned in {time.monotonic() - started:.1f} s (measured), for {machine.name}.")


def _check_counts_are_fixed(job: Job, name: str) -> None:
    if calls := [x for x in open_calls(job.source.traced.jaxpr) if x.axis == 0]:
        raise InvalidValueError(
            f"--batch max needs a fixed number of microbatches, but {calls[0].source} leaves that "
            f"to the planner: give {name} a parameter 'microbatches', and pass it as the count"
        )


def _largest_note(found: Largest, batches: Batches) -> str:
    parts = f"{batches.parts:,} microbatches" if batches.parts > 1 else "one microbatch"
    unit = batches.devices * batches.parts
    among = f"multiples of {unit:,}" if found.batch >= unit else f"divisors of {unit:,}"
    among = f", among the {among}" if unit > 1 else ""
    above = "The command tries none larger for this model"
    if found.refused:
        above = f"No plan was found to fit a batch of {found.refused:,}"
    return f"Largest batch: {found.batch:,} is the largest found to fit in {parts}{among}. {above}."
