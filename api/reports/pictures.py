"""The data of a report's pictures, coarse enough for a saved plan to hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.program.estimate import memory_profile
from torusplan.planner.program.planned import Planned
from torusplan.reports import loads
from torusplan.reports.lanes import Lanes, Load, Loop, control_name
from torusplan.reports.turns import TickLoop

Percents = tuple[int, ...]

_COLUMNS = 400
_MOST_LOOPS = 2
_NOTABLE_SHARE = 0.05  # Of the step, for a loop to get a picture of its own.
_MOST_CHIPS = 32  # Along one side of the picture.


@dataclass(frozen=True)
class Lane:
    """For each column, how much of its time the lane is busy beside compute, and while that waits.

    A series of zeros is empty.
    """

    name: str
    busy_seconds: float
    beside: Percents
    waited: Percents


@dataclass(frozen=True)
class Timeline:
    """The step, or one of the `trips` that `loop` makes in it, from `start_seconds` on."""

    seconds: float
    lanes: tuple[Lane, ...]
    loop: str = ""
    trips: int = 1
    start_seconds: float = 0.0


@dataclass(frozen=True)
class Memory:
    """For each kind of buffer, its share of `peak_bytes` at the fullest of each run of ops."""

    peak_bytes: int
    kinds: dict[str, Percents]


@dataclass(frozen=True)
class Links:
    """The links of one physical axis that leave each chip of a plane, by column and then by row.

    Attributes:
        arrow: "→" or "↑" for an axis in the plane, or else one of `loads.SPOKES`.
        shares: Of the busiest link's bytes, rounded up. Across the plane, the busiest counts.
    """

    arrow: str
    text: str
    wraps: bool
    shares: tuple[Percents, ...]


@dataclass(frozen=True)
class Traffic:
    """One step's bytes on the links."""

    most_bytes: float
    axes: tuple[Links, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Pictures:
    """All of a report's pictures."""

    timelines: tuple[Timeline, ...]
    memory: Memory
    traffic: Traffic
    ticks: tuple[TickLoop, ...] = ()


def pictures_of(planned: Planned) -> Pictures:
    """Their size does not grow with the program, or with the machine beyond 32 chips a side."""
    lanes = Lanes(planned)
    return Pictures(tuple(_timelines(lanes)), _memory(planned), _traffic(planned), lanes.tick_loops)


def _timelines(lanes: Lanes) -> Iterator[Timeline]:
    """The step; and since its layers blur, one trip of each of the costliest innermost loops."""
    load, least_seconds = Load(lanes, lanes.events), _NOTABLE_SHARE * lanes.seconds

    def drawn(load: Load, seconds: float) -> tuple[Lane, ...]:
        shares = np.rint(100 * load.shares(0, seconds, _COLUMNS))
        return tuple(
            Lane(name, float(busy.sum()), *(_percents(x) if x.any() else () for x in own))
            for name, busy, own in zip(lanes.names, load.total, shares, strict=True)
        )

    if lanes.seconds:
        yield Timeline(lanes.seconds, drawn(load, lanes.seconds))
    notable = [x for x in load.loops() if x.runs * x.event.seconds >= least_seconds]
    costliest = sorted(
        filter(_is_mostly_its_own, notable), key=lambda x: -x.runs * x.event.seconds
    )[:_MOST_LOOPS]
    for event, body, start, runs in sorted(costliest, key=lambda x: x.start):
        seconds, trips = event.seconds / event.trips, runs * event.trips
        yield Timeline(seconds, drawn(body, seconds), control_name(event), trips, start)


def _is_mostly_its_own(loop: Loop) -> bool:
    """Whether the loops directly inside it take less than half of its time."""
    inner_seconds = sum(x.seconds for x, _ in loop.body.inner if x.trips > 1)
    return 2 * inner_seconds * loop.event.trips < loop.event.seconds


def _memory(planned: Planned) -> Memory:
    total = memory_profile(planned.program)
    total = total[: max(1, len(total) - 1)]  # After the last op, nothing is left.
    runs = np.array_split(np.arange(len(total)), min(_COLUMNS, len(total)))
    fullest, peak = [run[total[run].argmax()] for run in runs], int(total.max())
    kinds = loads.memory_by_kind(planned.program)
    # The sums are rounded, so that the parts at the peak add up to 100.
    tops = np.rint(100 * np.cumsum([x[fullest] for x in kinds.values()], axis=0) / (peak or 1))
    parts = map(_percents, np.diff(tops, axis=0, prepend=0))
    return Memory(peak, dict(zip(kinds, parts, strict=True)))


def _traffic(planned: Planned) -> Traffic:
    network, machine = planned.network, planned.network.machine
    try:
        sent, averaged_share = loads.step_bytes(planned)
    except InvalidValueError as error:
        return Traffic(0.0, (), (f"There is no picture, because {error}.",))
    busier, plane = sent.max(axis=1), loads.plane_of(machine)
    if not busier.any():
        return Traffic(0.0, (), ("The step sends nothing between chips.",))
    sides = [*(machine.shape[axis] for axis in plane), 1][:2]
    pools = [math.ceil(side / _MOST_CHIPS) for side in sides]
    spokes, axes = iter(loads.SPOKES), []
    for axis in (axis for axis, size in enumerate(machine.shape) if size > 1):
        link = machine.links[axis]
        in_plane = axis in plane and not link.switch
        flat = np.moveaxis(busier[axis], plane, range(len(plane))).reshape(*sides, -1).max(axis=2)
        for dim, (side, pool) in enumerate(zip(sides, pools, strict=True)):
            flat = np.maximum.reduceat(flat, range(0, side, pool), axis=dim)
        shares = tuple(map(_percents, np.ceil(np.round(100 * flat / busier.max(), 6))))
        arrow = "→↑"[plane.index(axis)] if in_plane else next(spokes, "")
        axes.append(Links(arrow, loads.axis_text(network, axis, flat.max()), link.wraps, shares))
    folded = machine.num_chips // math.prod(sides) * math.prod(pools)
    notes = [f"Each dot stands for up to {folded} chips, and shows their busiest links."] * (
        folded > 1
    )
    notes += [loads.averaged_text(averaged_share)] if averaged_share else []
    return Traffic(float(busier.max()), tuple(axes), tuple(notes))


def _percents(values: np.ndarray) -> Percents:
    return tuple(values.astype(int).tolist())
