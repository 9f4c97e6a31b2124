"""Ranks the slices of one chip count by the best plan on each."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torusplan.plan import Plan
from torusplan.planner.base.errors import InfeasibleError, InvalidValueError
from torusplan.planner.base.validation import checked_count
from torusplan.planner.hardware.machine import Machine, slice_shapes
from torusplan.planning import plan_sharding
from torusplan.remedies import without_remedies
from torusplan.reports import tables

if TYPE_CHECKING:
    import pandas as pd


def rank_slices(
    program: Any,
    /,
    *args: Any,
    chip: str,
    chips: int,
    slices: int | Sequence[int] | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Plan a program on every slice shape of `chips` chips, and list them, the fastest first.

    Args:
        program: As for `plan_sharding`, as are `args` and `options`. A `time_limit` is per row.
        chip: A preset family, such as "tpu-v5p".
        chips: How many chips the job has, over all its slices.
        slices: How many alike slices or GPU nodes they are divided among, or several counts to
            compare. By default, as few as hold them.

    Returns:
        A row per machine with `machine`, `mesh`, the predicted `step_seconds` and `peak_bytes`,
        `fits`, `plan` and its `pipeline`. Where no plan was found to fit, `peak_bytes` is the least
        found.

    Example:
        `rank_slices(step, state, batch, chip="tpu-v5p", chips=256, slices=(1, 4))`
    """
    if fixed := sorted(options.keys() & {"mesh", "machine", "pins"}):
        raise InvalidValueError(
            f"rank_slices chooses the machine and the mesh, so it takes no {' or '.join(fixed)}"
        )
    rows: list[tuple[str, Any, float | None, int, bool, Plan | None, Any]] = []
    for machine in _machines(chip, chips, slices):
        try:
            with without_remedies():
                plan = plan_sharding(program, *args, mesh=machine, **options)
        except InfeasibleError as error:
            rows.append((machine.name, None, None, error.least_bytes, False, None, None))
        else:
            figures = plan.mesh.shape, plan.cost.step_seconds, plan.cost.peak_bytes
            rows.append((machine.name, *figures, True, plan, plan.pipeline))
    rows.sort(key=lambda row: (not row[4], row[2] or row[3]))
    return tables.frame(rows, "machine mesh step_seconds peak_bytes fits plan pipeline")


def _machines(chip: str, chips: int, slices: object) -> list[Machine]:
    if slices is None:
        return slice_shapes(chip, chips)
    given = slices if isinstance(slices, Iterable) and not isinstance(slices, str) else [slices]
    counts = dict.fromkeys(checked_count(x, "a number of slices") for x in given)
    if not counts:
        raise InvalidValueError("slices is empty: give counts such as (1, 4), or leave it out")
    return [machine for count in counts for machine in slice_shapes(chip, chips, count)]
