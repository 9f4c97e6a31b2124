"""When each tick of a pipeline runs in the step, and what each stage does in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torusplan.planner.ir.operations import Control
from torusplan.planner.ir.stages import Ticks, Timetable
from torusplan.planner.program.instructions import Nested
from torusplan.planner.program.replay import Event

_Floats = NDArray[np.float64]
KINDS = FORWARD, BACKWARD, IDLE = "forward", "backward", "idle"


@dataclass(frozen=True)
class TickLoop:
    """Ticks of one pass, which start `period_seconds` apart. The layers take `seconds` of each."""

    start_seconds: float
    period_seconds: float
    seconds: float
    count: int
    is_backward: bool


class Turns(NamedTuple):
    """The ticks of both passes, in the order of time. `kinds` and `microbatches` go on by stage."""

    starts: _Floats
    seconds: _Floats
    kinds: NDArray[np.str_]
    microbatches: NDArray[np.int64]

    @property
    def idle(self) -> _Floats:
        """The share of the stages that are idle in each tick."""
        return np.asarray((self.kinds == IDLE).mean(axis=1))

    def shares(self, weights: np.ndarray, start: float, stop: float, columns: int) -> _Floats:
        """The mean of a weight for each tick, which is 0 between ticks, in equal intervals."""
        times = np.column_stack([self.starts, self.starts + self.seconds]).ravel()
        totals = np.append(0.0, np.cumsum(weights * self.seconds)).repeat(2)[1:-1]
        until = np.interp(np.linspace(start, stop, columns + 1), times, totals)
        return np.asarray(np.diff(until) * columns / (stop - start)).clip(0, 1)


def tick_loops(events: Sequence[Event]) -> Iterator[TickLoop]:
    """Those among a step's events. There are none without a pipeline."""
    for loop in events:
        parts: dict[Control, list[Event]] = defaultdict(list)
        for x in loop.body:
            if isinstance(x.instruction, Nested) and x.instruction.control.timetable:
                parts[x.instruction.control].append(x)
        for scan, own in parts.items():
            times = (
                loop.start + own[0].start,
                loop.seconds / loop.trips,
                sum(x.seconds for x in own),
            )
            first, period, seconds = map(float, times)
            yield TickLoop(first, period, seconds, loop.trips, scan.annotations.is_backward)


def turns_of(table: Timetable, loops: Sequence[TickLoop]) -> Turns:
    """The timetable, laid on the loops that run it."""
    there, alternates = table.forward(), table.stages.alternates
    back = table.backward() if alternates else Ticks._make(x[::-1] for x in there)
    passes = []
    for kind, ticks in ((FORWARD, there), (BACKWARD, back)):
        done = 0
        for x in (x for x in loops if x.is_backward == (kind == BACKWARD)):
            rows, done = slice(done, done + x.count), done + x.count
            starts = x.start_seconds + x.period_seconds * np.arange(x.count)
            kinds = np.where(ticks.is_busy[rows], kind, IDLE)
            passes.append((starts, np.full(x.count, x.seconds), kinds, ticks.microbatch[rows]))
    columns = [np.concatenate(x) for x in zip(*passes, strict=True)]
    return Turns._make(x[columns[0].argsort()] for x in columns)
