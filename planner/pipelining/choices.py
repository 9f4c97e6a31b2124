"""A pipeline as users name it, and the record of how one was chosen."""

from dataclasses import dataclass
from typing import NamedTuple

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.validation import checked_count
from torusplan.planner.ir.stages import CIRCULAR, SCHEDULES, Timetable


class Pipeline(NamedTuple):
    """How a plan's layers run in stages. As an option, it leaves what is None to the planner.

    Attributes:
        stages: How many there are, which is the length of their mesh axis.
        axis: The name of that axis.
        microbatches: How many parts of the batch pass through them.
        repeats: How often each goes round the stages. It is above 1 for "circular" alone.
        schedule: "gpipe", "circular" or "1f1b".

    Example:
        `plan_sharding(step, state, batch, mesh=machine, pipeline=Pipeline(schedule="1f1b"))`
    """

    stages: int | None = None
    axis: str | None = None
    microbatches: int | None = None
    repeats: int | None = None
    schedule: str | None = None

    def __str__(self) -> str:
        words = (
            f"{self.stages} stages" if self.stages else "any stages",
            self.axis and f"over {self.axis}",
        )
        others = (
            self.microbatches and f"{self.microbatches} microbatches",
            self.schedule,
            self.repeats not in (None, 1) and f"{self.repeats} repeats",
        )
        return ", ".join(x for x in (" ".join(filter(None, words)), *others) if x)


def described(table: Timetable, names: tuple[str, ...]) -> Pipeline:
    """A timetable, on a mesh with these names."""
    stages = table.stages
    axis = names[stages.axis]
    return Pipeline(stages.size, axis, table.microbatches, stages.repeats, stages.schedule)


def checked_request(request: object) -> bool | Pipeline:
    """The value of `pipeline=`, once None has been settled."""
    if isinstance(request, bool):
        return request
    if not isinstance(request, Pipeline):
        raise InvalidTypeError(
            f"pipeline must be True, False, None or a tp.Pipeline, got {request!r:.100}"
        )
    counts: dict[str, int] = {
        name: checked_count(value, f"a pipeline's {name}")
        for name in ("stages", "microbatches", "repeats")
        if (value := getattr(request, name)) is not None
    }
    if few := [name for name in ("stages", "microbatches") if counts.get(name) == 1]:
        raise InvalidValueError(
            f"a pipeline needs at least 2 {few[0]}, got 1: for none, pass pipeline=False"
        )
    if request.schedule not in (None, *SCHEDULES):
        raise InvalidValueError(
            f"a pipeline's schedule must be one of {', '.join(SCHEDULES)}, got "
            f"{request.schedule!r:.100}"
        )
    schedule, repeats = request.schedule, request.repeats
    if schedule and repeats and (schedule == CIRCULAR) != (repeats > 1):
        raise InvalidValueError(
            f"the {schedule} schedule cannot have repeats={repeats}: circular has 2 or more, and "
            "the others have 1"
        )
    stages, microbatches, repeats = map(counts.get, ("stages", "microbatches", "repeats"))
    return request._replace(stages=stages, microbatches=microbatches, repeats=repeats)


@dataclass(frozen=True)
class Trial:
    """One way to run a program that the search for a pipeline looked at.

    Attributes:
        name: The pipeline, or "no pipeline".
        step_seconds: None if it did not fit.
        is_solved: Whether that is a plan's predicted step, and not a rough estimate.
    """

    name: str
    step_seconds: float | None
    is_solved: bool


@dataclass(frozen=True)
class Verdict:
    """Why a plan is pipelined, or is not.

    Attributes:
        reason: A clause that follows "because".
        trials: The plan's own comes first.
    """

    reason: str
    trials: tuple[Trial, ...] = ()
