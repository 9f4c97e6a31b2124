"""A step's events on lanes: compute, the links of each physical axis, and the host's link."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torusplan.planner.base.layout import Axes
from torusplan.planner.hardware.mesh import physical_names
from torusplan.planner.program.instructions import Nested
from torusplan.planner.program.planned import Planned
from torusplan.planner.program.replay import Event, events
from torusplan.reports.turns import tick_loops, turns_of

_Floats = NDArray[np.float64]
CONTROL = "control"


class Lanes:
    """The lanes of one plan. A collective that crosses several axes is on the lane of each.

    Attributes:
        names: "compute" is the first, and "host link" the last.
        seconds: The end of the last event.
        turns: A pipeline's ticks, which `tick_loops` run; None without one.
    """

    def __init__(self, planned: Planned) -> None:
        network, machine = planned.network, planned.network.machine
        self.events = events(planned.program, network, planned.overlaps)
        self.seconds = max((x.start + x.seconds for x in self.events), default=0.0)
        self.tick_loops, staging = tuple(tick_loops(self.events)), planned.graph.staging
        self.turns = turns_of(staging.timetable, self.tick_loops) if staging else None
        self._crossed = functools.cache(network.physical_axes)
        self._axes = [axis for axis, size in enumerate(machine.shape) if size > 1]
        links = [f"{physical_names(machine)[axis]} links" for axis in self._axes]
        within = ["within a chip"] * (machine.devices_per_chip > 1)
        self.names = ("compute", *links, *within, "host link")

    def of(self, event: Event) -> Axes:
        """The numbers of the lanes that an event is on; none for a control."""
        if event.lane == "links":
            lanes = tuple(1 + self._axes.index(axis) for axis in self._crossed(event.axes))
            return lanes or tuple(range(1 + len(self._axes), len(self.names) - 1))
        return {"compute": (0,), "host": (len(self.names) - 1,)}.get(event.lane, ())


class Load:
    """How busy each lane is at any time, exactly, and with no loop expanded.

    Its figures are indexed by lane, then by whether compute is waiting meanwhile, then by time.
    """

    def __init__(self, lanes: Lanes, listed: Sequence[Event]) -> None:
        ends = np.array([(x.start, x.start + x.seconds) for x in listed]).reshape(-1, 2)
        self._times, places = np.unique(np.append(ends, 0.0), return_inverse=True)
        # One more row marks the controls, during which nothing out here is waited for.
        change = np.zeros((len(lanes.names) + 1, len(self._times)))
        for event, (start, end) in zip(listed, places[:-1].reshape(-1, 2).tolist(), strict=True):
            for lane in (-1,) if event.lane == CONTROL else lanes.of(event):
                change[lane, start] += 1
                change[lane, end] -= 1
        running = change.cumsum(axis=1)[:, :-1]
        waits = running[0] + running[-1] == 0
        seconds = running[:-1, None] * [~waits, waits] * np.diff(self._times)
        self._before = np.pad(seconds.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
        self.inner = [(x, Load(lanes, x.body)) for x in listed if x.lane == CONTROL]
        own: _Floats = self._before[..., -1]
        self.total: _Floats = own + sum(x.trips * body.total for x, body in self.inner)

    def until(self, times: _Floats) -> _Floats:
        """The busy seconds before each of these times."""
        busy = np.array([[np.interp(times, self._times, x) for x in lane] for lane in self._before])
        for event, body in self.inner:
            trips = np.clip((times - event.start) / event.seconds, 0, 1) * event.trips
            whole, part = np.divmod(trips, 1)
            busy += whole * body.total[..., None]
            if part.any():
                busy[..., part > 0] += body.until(part[part > 0] * event.seconds / event.trips)
        return busy

    def shares(self, start: float, stop: float, columns: int) -> _Floats:
        """The share of each of so many equal intervals for which a lane is busy."""
        busy = np.diff(self.until(np.linspace(start, stop, columns + 1))).clip(0)
        shares: _Floats = busy / ((stop - start) / columns or 1)
        shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1)
        return shares

    def loops(self, start: float = 0.0, runs: int = 1) -> Iterator["Loop"]:
        """Every control with several trips, at any depth, each before those inside it."""
        for event, body in self.inner:
            if event.trips > 1:
                yield Loop(event, body, start + event.start, runs)
            yield from body.loops(start + event.start, runs * event.trips)


class Loop(NamedTuple):
    """A loop, which first starts at `start` in the step, and is entered `runs` times."""

    event: Event
    body: Load
    start: float
    runs: int


def control_name(event: Event) -> str:
    """As in `scan at model.py:12`."""
    assert isinstance(event.instruction, Nested)
    return f"{event.instruction.control.kind} at {event.instruction.control.source}"
