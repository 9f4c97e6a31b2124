"""Finds where a sequence of items repeats itself, and where best to cut it into layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torusplan.planner.frontend.transfers import is_heavy_item
from torusplan.planner.ir.operations import (
    Item,
    Operand,
    Value,
    is_regenerated,
    values_made,
    values_read,
)
from torusplan.planner.pipelining.likeness import Likeness

_ANCHORS = 16  # Products from which a period is looked for.
_REACH = 48  # How many alike products one layer may have.
_PERIODS = 4  # The smallest may not be a layer: its wiring or its gradient may repeat less often.
_PHASES = 8  # The narrowest cut may lie inside a checkpoint.


class Run(NamedTuple):
    """Layers of `period` items each. The fields are such that the best run sorts first."""

    negated_items: int
    period: int
    crossing_bytes: int
    start: int

    @property
    def layers(self) -> int:
        """How many it has."""
        return -self.negated_items // self.period

    def part(self, layers: range) -> "Run":
        """The run of only these of its layers."""
        start = self.start + layers.start * self.period
        return Run(-len(layers) * self.period, self.period, self.crossing_bytes, start)


class Chain:
    """Some of a region's items, in order.

    Attributes:
        readers: The positions of those that read each value, even if through a broadcast.
    """

    def __init__(self, items: Sequence[Item], likeness: Likeness) -> None:
        self.items = items
        self.readers: dict[Value, list[int]] = {}
        for position, item in enumerate(items):
            for value in _sources(item):
                self.readers.setdefault(value, []).append(position)
        self._keys = np.array([likeness[x] for x in items], int)
        self._crossings: dict[int, np.ndarray] = {}

    def layers(self, run: Run) -> list[Sequence[Item]]:
        """The items of each, in the order in which they run."""
        starts = range(run.start, run.start - run.negated_items, run.period)
        return [self.items[start : start + run.period] for start in starts]

    def runs(self) -> list[Run]:
        """The most promising ones, with the best first."""
        found: list[Run] = []
        for period, start, end in self._repeats()[:_PERIODS]:
            most, crossing = (end - start) // period, self._crossing_bytes(period)
            for count in range(most, max(most - 2, 1), -1):
                starts = range(start, end - count * period + 1)
                runs = (Run(-count * period, period, int(crossing[x + period]), x) for x in starts)
                found += sorted(runs)[:_PHASES]
        return sorted(found)

    def mirrored(
        self, owners: Mapping[Operand, int], count: int
    ) -> tuple[range, Run | None] | None:
        """Which of `count` forward layers have alike gradients here, and the run of those.

        `owners` has the layer of each value that belongs to just one. The result is None if the
        gradient does not pass through the layers.
        """
        reads: dict[int, list[int]] = {}
        for value, layer in owners.items():
            if isinstance(value, Value) and value in self.readers:
                reads.setdefault(layer, []).extend(self.readers[value])
        if len(reads) < 2:
            return None
        # The first layer's gradient is the likeliest to differ, and then the last one's.
        earlier, middle = sorted(reads)[(len(reads) - 1) // 2 :][:2]
        own = np.sort(reads[middle])
        anchor = int(own[len(own) // 2])
        period = sorted(reads[earlier])[len(reads[earlier]) // 2] - anchor
        if period <= 0:
            return range(0), None
        start, end = self._stretch(period, anchor)
        found = []
        for cut in range(max(start, anchor - period + 1), min(anchor, end - 2 * period) + 1):
            last = min(count - 1, middle + (cut - start) // period)
            layers = range(max(0, middle + 1 - (end - cut) // period), last + 1)
            held = np.searchsorted(own, cut + period) - np.searchsorted(own, cut)
            crossing = int(self._crossing_bytes(period)[cut + period])
            run = Run(-len(layers) * period, period, crossing, cut - (last - middle) * period)
            found.append((-held, run, layers))
        _, best, layers = min(found, key=lambda x: x[:2], default=(0, None, range(0)))
        return layers, best

    def _repeats(self) -> list[tuple[int, int, int]]:
        """Each period with the ends of a stretch that has it, by how much whole periods cover."""
        heavy = [i for i, item in enumerate(self.items) if is_heavy_item(item)]
        found = set()
        for anchor in heavy[:: len(heavy) // _ANCHORS + 1]:
            later = np.flatnonzero(self._keys[anchor + 1 :] == self._keys[anchor]) + 1
            for period in later[:_REACH].tolist():
                start, end = self._stretch(period, anchor)
                if end - start >= 2 * period:
                    found.add((-((end - start) // period) * period, period, start, end))
        return [x[1:] for x in sorted(found)]

    def _stretch(self, period: int, anchor: int) -> tuple[int, int]:
        """The ends of the longest one with this period that has `anchor` and its next repeat."""
        breaks = np.flatnonzero(self._keys[period:] != self._keys[:-period])
        after = int(np.searchsorted(breaks, anchor))
        start = int(breaks[after - 1]) + 1 if after else 0
        return start, int(breaks[after]) + period if after < len(breaks) else len(self.items)

    def _crossing_bytes(self, period: int) -> np.ndarray:
        """For a cut before each position, what two layers would share, weights included."""
        if period not in self._crossings:
            changes = [0] * (len(self.items) + 2)
            made = {x: i for i, item in enumerate(self.items) for x in values_made(item)}
            for value, readers in self.readers.items():
                first = made.get(value, readers[0])
                near = [x for x in readers if x <= first + period]
                if near and (value in made or readers[-1] - first < period):
                    changes[first + 1] += (nbytes := value.nbytes)
                    changes[near[-1] + 1] -= nbytes
            self._crossings[period] = np.cumsum(changes, dtype=float)
        return self._crossings[period]


def _sources(item: Item) -> Iterator[Value]:
    for value in values_read(item):
        yield from _sources(value.producer) if is_regenerated(value.producer) else [value]
