"""A step's predicted timeline in the JSON trace format that Perfetto opens."""

import bisect
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torusplan.planner.program.instructions import Compute, Instruction, Move
from torusplan.planner.program.planned import Planned
from torusplan.planner.program.replay import Event
from torusplan.reports.lanes import CONTROL, Lanes, Load, control_name
from torusplan.reports.turns import IDLE, Turns
from torusplan.runtime.lowering.steps import axis_names

_LOOPS = -1  # The lane of the controls.
_BUBBLE = -2  # The lanes of the stages count down from this one.
_STAGES_SHARE = 0.25  # Of the events, at most, for the stages to get a lane each.
_NANOSECONDS = 1e9  # Perfetto's resolution.


class _Slice(NamedTuple):
    lane: int
    start: float
    seconds: float
    name: str
    details: dict[str, Any]


def trace_text(planned: Planned, max_events: int) -> str:
    """Every loop shows as many trips as keep the trace within `max_events`, but at least one."""
    lanes = Lanes(planned)
    ticks = list(_ticks(lanes.turns, max_events)) if lanes.turns else []
    counts, left = range(1, max_events + 1), max_events - len(ticks)
    shown = bisect.bisect(counts, left, key=lambda x: _count(lanes, lanes.events, x))
    slices = itertools.chain(_Slicer(planned, lanes, max(shown, 1)).slices(lanes.events, 0), ticks)
    title = f"One device of {planned.network.machine.name} (predicted)"
    head = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
    lines = ",\n".join(map(json.dumps, [head, *_on_tracks(slices, lanes)]))
    return f'{{"displayTimeUnit": "ms", "traceEvents": [\n{lines}\n]}}\n'


def _ticks(turns: Turns, max_events: int) -> Iterator[_Slice]:
    """The ticks in which some stages are idle; and each stage's own, if there is room."""
    size, has_room = turns.kinds.shape[1], turns.kinds.size <= _STAGES_SHARE * max_events
    for start, seconds, kinds, numbers in zip(*(x.tolist() for x in turns), strict=True):
        if idle := kinds.count(IDLE):
            details = {"bubble_seconds": seconds * idle / size}
            yield _Slice(_BUBBLE, start, seconds, f"{idle} of {size} stages idle", details)
        for stage, kind in enumerate(kinds if has_room else ()):
            name = kind if kind == IDLE else f"{kind} {numbers[stage]}"
            yield _Slice(_BUBBLE - 1 - stage, start, seconds, name, {})


def _count(lanes: Lanes, listed: Sequence[Event], shown: int) -> int:
    """The slices of these events, at most."""
    return sum(
        1
        + min(x.trips, shown) * _count(lanes, x.body, shown)
        + (x.trips > shown) * len(lanes.names)
        if x.lane == CONTROL
        else len(lanes.of(x))
        for x in listed
    )


class _Slicer:
    def __init__(self, planned: Planned, lanes: Lanes, shown_trips: int) -> None:
        self._mesh, self._lanes, self._shown_trips = planned.network.mesh, lanes, shown_trips
        self._described = functools.cache(self._describe)
        self._busy: dict[int, list[float]] = {}

    def slices(self, listed: Sequence[Event], start: float) -> Iterator[_Slice]:
        for event in listed:
            if event.lane == CONTROL:
                yield from self._control(event, start + event.start)
            for lane in self._lanes.of(event):
                text = self._described(event.instruction, event.lane)
                yield _Slice(lane, start + event.start, event.seconds, *text)

    def _control(self, event: Event, start: float) -> Iterator[_Slice]:
        yield _Slice(_LOOPS, start, event.seconds, control_name(event), {"trips": event.trips})
        seconds, shown = event.seconds / event.trips, min(event.trips, self._shown_trips)
        for trip in range(shown):
            yield from self.slices(event.body, start + trip * seconds)
        if more := event.trips - shown:
            if id(event) not in self._busy:
                self._busy[id(event)] = Load(self._lanes, event.body).total.sum(axis=1).tolist()
            for lane, busy in enumerate(self._busy[id(event)]):
                name = f"{more} more trip{'s' * (more > 1)}, busy {busy / seconds:.0%}"
                if busy:
                    details = {"busy_seconds": more * busy}
                    yield _Slice(lane, start + shown * seconds, more * seconds, name, details)

    def _describe(self, item: Instruction, lane: str) -> tuple[str, dict[str, Any]]:
        if isinstance(item, Compute):
            name = item.op.title + " (again)" * item.op.is_repeat
            results = ", ".join(map(str, item.op.results))
            details = {"source": item.op.source, "tensor": results}
            return f"collectives of {name}" if lane == "links" else name, details
        assert isinstance(item, Move)
        details = {"source": item.source, "tensor": str(item.results[0].value)}
        if lane != "links":
            return f"copy for {item.step.kind}", details
        name = f"{item.step.kind} over {'*'.join(axis_names(item.step.axes, self._mesh))}"
        return name, {**details, "bytes": item.sent_bytes(self._mesh.shape)}


def _on_tracks(slices: Iterator[_Slice], lanes: Lanes) -> Iterator[dict[str, Any]]:
    """Perfetto drops a slice that half overlaps another, so a lane gets more tracks if it must."""
    rows: dict[int, list[list[tuple[int, int, _Slice]]]] = defaultdict(list)
    for x in sorted(slices, key=lambda x: x.start):
        start, end = (round(time * _NANOSECONDS) for time in (x.start, x.start + x.seconds))
        # Rounding may be a nanosecond out.
        row = next((row for row in rows[x.lane] if row[-1][1] <= start + 1), [])
        if (start := max(start, row[-1][1]) if row else start) < end:
            if not row:
                rows[x.lane].append(row)
            row.append((start, end, x))
    below = sorted((x for x in rows if x <= _BUBBLE), reverse=True)
    stages = [(x, "bubble" if x == _BUBBLE else f"stage {_BUBBLE - 1 - x}") for x in below]
    tracks = [
        (name + f" ({number + 1})" * bool(number), row)
        for lane, name in [(_LOOPS, "loops"), *enumerate(lanes.names), *stages]
        for number, row in enumerate(rows[lane] or [[]] * (lane >= 0))
    ]
    for number, (name, row) in enumerate(tracks, 2):  # Thread 1 would be marked as the main one.
        track = {"pid": 1, "tid": number}
        yield {"ph": "M", **track, "name": "thread_name", "args": {"name": name}}
        for start, end, x in row:
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            yield {"ph": "X", **track, "name": x.name, **times, "args": x.details}
