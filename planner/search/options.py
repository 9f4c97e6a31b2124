"""The ways to treat one stretch, or one group of arguments, each with its time and memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torusplan.planner.frontend.transfers import LEAD_PRODUCTS, is_heavy_item
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import (
    Constant,
    Enter,
    Result,
    Role,
    Value,
    maker_of,
    values_made,
)
from torusplan.planner.keeping.schedule import (
    STRAIGHT,
    Policy,
    Schedule,
    item_number,
    value_number,
)
from torusplan.planner.keeping.stretches import Stretch
from torusplan.planner.search.cuts import Cut, Cutter
from torusplan.planner.search.headroom import HIDDEN_TRANSFER_PRICE
from torusplan.planner.search.rates import Rates

_LEAST_SHARE = 0.02  # Of a cut's bytes. A smaller value is not worth a transfer.
_SPLIT_PRICE = 0.005  # Of a scan's forward time, for the longer program that two scans make.
_BARRIER_SHARE = 0.9  # So that even the fastest cut costs more than leaving straight code alone.
_MOST_MIXES = 200


class Option(NamedTuple):
    """Part of a schedule, with the seconds that it adds and what it holds for each device."""

    schedule: Schedule
    seconds: float
    device_bytes: float
    host_bytes: float = 0.0

    def bytes_in(self, memory: int) -> int:
        """On the device for 0, and on the host for 1."""
        return round(self.host_bytes if memory else self.device_bytes)


class StretchOptions:
    """Lists and prices the options of one stretch."""

    def __init__(self, stretch: Stretch, rates: Rates, overlap: bool) -> None:
        self._stretch, self._rates, self._overlap = stretch, rates, overlap
        self._cutter = Cutter(stretch, rates)
        self._loop = item_number(stretch.pair.forward) if stretch.pair else STRAIGHT
        self._numbers = {item: item_number(item) for item in stretch.repeatable}
        self._runs = next(iter(stretch.needed)).producer.region.count
        if table := stretch.timetable:
            self._runs = table.ticks * table.width
        seconds = list(map(rates.seconds, stretch.items))
        self._made_at = dict(zip(stretch.items, itertools.accumulate(seconds), strict=True))
        self._forward_seconds = sum(seconds)
        # The compiler itself makes these again wherever they are read.
        lives = rates.analysis.lifetimes.lives
        unstored = (
            x for x in stretch.repeatable if not any(lives[v].stored for v in values_made(x))
        )
        self._unstored = self._cutter.cut(() if stretch.pair else set(unstored))
        self._whole_bytes = self._cutter.fastest.nbytes if stretch.pair else 0.0
        self._base_seconds = self._cutter.fastest.seconds * _BARRIER_SHARE

    def of(self, schedule: Schedule) -> Option:
        """What a whole schedule does here."""
        own = [x for x in schedule.policies if x.loop == self._loop]
        parts = []
        for policy in own or [Policy(self._loop, self._stretch.trips)]:
            redone, hosted = set(policy.redone), set(policy.hosted)
            cut = self._cutter.cut({x for x, number in self._numbers.items() if number in redone})
            on_host = [x for x in cut.kept if value_number(x) in hosted]
            whole = self._option(cut, on_host) if cut.redone or on_host else self._untouched()
            parts.append((whole, policy.trips))
        return self._mixed(parts)

    def uniform(self, recompute: bool, offload: bool) -> list[Option]:
        """Those that treat every trip alike, less any that another beats."""
        table = self._stretch.timetable
        offload = offload and not (table and table.stages.alternates)
        cuts = self._cutter.best_cuts() if recompute else [self._unstored]
        options = [self._option(cut, ()) for cut in cuts * recompute]
        if not (recompute and self._stretch.pair):
            options.append(self._untouched())
        options += [self._option(x, hosted) for x in cuts * offload for hosted in self._hosted(x)]
        figures = np.array([x[1:] for x in options])
        best = [not ((figures <= x).all(1) & (figures < x).any(1)).any() for x in figures]
        return list(dict.fromkeys(itertools.compress(options, best)))

    def _untouched(self) -> Option:
        policy = Policy(self._loop, self._stretch.trips)
        option = self._option(self._unstored, ())._replace(schedule=Schedule((policy,)))
        # Straight code has no stacks to spare, so recomputing gains nothing but memory.
        return option if self._stretch.pair else option._replace(seconds=0.0)

    def mixes(self, options: Sequence[Option], host_limits: Sequence[float]) -> list[Option]:
        """The best of those whose first trips take one option, and the rest a larger one."""
        trips = self._stretch.trips
        figures = np.array([x[1:] for x in options])
        lean, rich = np.nonzero(figures[:, None, 1] < figures[:, 1])
        if trips < 4 or not len(lean) or self._stretch.timetable:
            return []
        counts = np.unique(np.linspace(2, trips - 2, min(trips - 3, 128)).round())
        share = counts[:, None, None] / trips
        mixed = (share * figures[lean] + (1 - share) * figures[rich]).reshape(-1, 3)
        order, chosen = np.lexsort((mixed[:, 0], mixed[:, 1])), set[int]()
        for limit in host_limits:
            rows = order[mixed[order, 2] <= limit]
            front = rows[np.diff(np.minimum.accumulate(mixed[rows, 0]), prepend=np.inf) < 0]
            chosen.update(front[:: math.ceil(len(front) / _MOST_MIXES) or 1].tolist())
        return [
            self._mixed([(options[lean[pair]], k), (options[rich[pair]], trips - k)])
            for row in sorted(chosen)
            for k, pair in [(int(counts[row // len(lean)]), row % len(lean))]
        ]

    def usual(self, recomputes: bool, keeps_products: bool, offloads: bool) -> Option:
        """What `jax.checkpoint` does: it keeps a layer's input, and perhaps its products."""
        redone = [x for x in self._stretch.repeatable if not (keeps_products and is_heavy_item(x))]
        cut = self._cutter.cut(set(redone) if recomputes else ())
        return self._option(cut, self._movable(cut) if offloads else ())

    def _mixed(self, parts: Sequence[tuple[Option, int]]) -> Option:
        policies = tuple(x.schedule.policies[0]._replace(trips=trips) for x, trips in parts)
        seconds, *sizes = np.average([x[1:] for x, _ in parts], 0, [trips for _, trips in parts])
        seconds += _SPLIT_PRICE * (len(parts) - 1) * self._runs * self._forward_seconds
        return Option(Schedule(policies), seconds, *sizes)

    def _option(self, cut: Cut, hosted: Sequence[Value]) -> Option:
        trips, host_bytes = self._stretch.trips, sum(map(self._rates.nbytes, hosted))
        redone = tuple(sorted(map(self._numbers.__getitem__, cut.redone)))
        policy = Policy(self._loop, trips, redone, tuple(sorted(map(value_number, hosted))))
        seconds = self._runs * (
            cut.seconds - self._base_seconds + self._transfer_seconds(cut, hosted)
        )
        kept_bytes = max(0.0, cut.nbytes - host_bytes)
        # One trip of the backward pass has all its values on the device, wherever they come from.
        working_bytes = max(0.0, self._whole_bytes - kept_bytes)
        held = waiting = trips * self._stretch.copies
        coming = int(bool(self._stretch.pair))  # The next trip's.
        if table := self._stretch.timetable:  # Each stage works, and whole ticks come and go.
            held, waiting = table.slots * table.width, table.ticks * table.width
            coming, working_bytes = 2 * table.width, table.stages.size * working_bytes
        device_bytes = held * kept_bytes + coming * host_bytes + working_bytes
        device_bytes *= self._rates.heap_share
        return Option(Schedule((policy,)), seconds, device_bytes, waiting * host_bytes)

    def _movable(self, cut: Cut) -> list[Value]:
        return [
            x
            for x in cut.kept
            if x.shape
            and isinstance(x.dtype, np.dtype)
            and not isinstance(x.producer, Constant)
            and self._rates.nbytes(x) > _LEAST_SHARE * cut.nbytes
        ]

    def _hosted(self, cut: Cut) -> Iterator[list[Value]]:
        """More and more values, from the one whose transfers have the most time to hide in."""
        slack = self._slack(cut)
        movable = sorted(self._movable(cut), key=lambda x: (-min(slack[x]), value_number(x)))
        return (movable[:count] for count in range(1, len(movable) + 1))

    def _slack(self, cut: Cut) -> dict[Value, tuple[float, float]]:
        """How long each kept value's trip to the host may take for free, and its trip back."""
        stretch, whole = self._stretch, self._forward_seconds * self._overlap
        if not (stretch.pair and self._overlap):
            return dict.fromkeys(cut.kept, (whole, 2 * whole))
        if stretch.timetable:
            return dict.fromkeys(cut.kept, (0.0, 2 * whole))
        return {x: (whole - self._made_at.get(maker_of(x), 0.0), 2 * whole) for x in cut.kept}

    def _transfer_seconds(self, cut: Cut, hosted: Sequence[Value]) -> float:
        if not hosted:
            return 0.0
        each = np.array([self._rates.nbytes(x) for x in hosted])
        each /= self._rates.machine.device_host_bandwidth
        slack, window = self._slack(cut), math.inf
        if not self._stretch.pair:
            products = max(1, sum(map(is_heavy_item, self._stretch.items)))
            window = 2 * LEAD_PRODUCTS * self._forward_seconds / products
        exposed = 0.0
        for spare in np.array([slack[x] for x in hosted]).T:
            order = spare.argsort()
            late = (each[order].cumsum() - spare[order]).max()
            exposed += max(late, np.maximum(0, each - window).sum())
        return float(exposed + HIDDEN_TRANSFER_PRICE * (2 * each.sum() - exposed))


def leaf_options(paths: Sequence[str], rates: Rates) -> list[Option]:
    """These arguments on the device, or else on the host, with no transfer hidden."""
    graph, nbytes, moved = rates.analysis.graph, 0.0, 0.0
    for op in map(graph.arguments.__getitem__, paths):
        assert op.port
        is_state = op.port.role is Role.CARRY
        nbytes += rates.nbytes(op.tensor) * (2 if is_state and not op.port.donated else 1)
        moved += rates.nbytes(op.tensor) * (_fetches(op.tensor, graph) + is_state)
    seconds = moved / rates.machine.device_host_bandwidth
    return [
        Option(Schedule(), 0.0, nbytes),
        Option(Schedule((), tuple(paths)), seconds, 0.0, nbytes),
    ]


def _fetches(value: Value, graph: Graph) -> float:
    """About how often in a step all of a value would be fetched."""
    total, runs = 0.0, value.producer.region.count
    directions = set()
    for op in (use.op for use in graph.uses[value]):
        if isinstance(op, Enter) and op.port.role in (Role.INPUT, Role.SLICE):
            rows = len(value.shape) - len(op.port.shape) and value.shape[0]
            total += sum(_fetches(x.tensor, graph) for x in op.port.arguments) / (rows or 1)
        elif not isinstance(op, Result):
            directions.add((op.annotations.is_backward, op.annotations.scope.startswith("jvp")))
    return total + runs * len(directions)
