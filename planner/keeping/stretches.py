"""Divides the forward pass into stretches, each of which is recomputed by itself if at all.

The body of a scan is one. Straight code is cut where few bytes cross from one part to the next.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torusplan.planner.frontend.transfers import is_heavy_item
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Item,
    Op,
    Region,
    Result,
    Role,
    Value,
    maker_of,
    readers_in,
    values_made,
    values_read,
)
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.keeping.directions import (
    Pair,
    backward_items,
    can_repeat,
    inner_regions,
    pairs_in,
)

_BUDGETS = 12


@dataclass(frozen=True, eq=False)
class Stretch:
    """Part of a forward pass.

    Attributes:
        items: All of it, in order.
        repeatable: Those that may be run again.
        needed: The ops of the backward pass that read each of its values.
        free: The values that are there for the backward pass anyway, as weights are.
        pair: The scans, if it is the body of one.
        copies: For how many microbatches at once it keeps its values, outside any stage.
        timetable: That of the stages that it runs in, if it does.
    """

    items: Sequence[Item]
    repeatable: Sequence[Item]
    needed: dict[Value, list[Op]]
    free: set[Value]
    pair: Pair | None = None
    copies: int = 1
    timetable: Timetable | None = None

    @property
    def trips(self) -> int:
        """For how many runs it holds its values at once."""
        return int(self.pair.forward.params["length"]) if self.pair else 1


def find_stretches(graph: Graph) -> list[Stretch]:
    """Those at any depth that the backward pass needs something of."""
    return [x for x in _within(graph.root, graph) if x.needed.keys() - x.free]


def _within(region: Region, graph: Graph) -> Iterator[Stretch]:
    pairs = pairs_in(region)
    for body in inner_regions(region, pairs):
        yield from _within(body, graph)
    yield from (_of_pair(pair, graph) for pair in pairs)
    yield from _of_straight_code(region, pairs)


def _of_pair(pair: Pair, graph: Graph) -> Stretch:
    (body,), enters = pair.forward.bodies, set(pair.backward.enters)
    free = {
        x.tensor for x in body.items if isinstance(x, Argument) and x.port.role is not Role.CARRY
    }
    for port in pair.forward.ports:
        if port.role is Role.STACK and port.leave and set(graph.dag[port.leave]) - enters:
            free.add(port.results[0].tensor)
    needed = {row: [use.op for use in graph.uses[argument]] for row, argument in pair.rows()}
    items = [x for x in body.items if not isinstance(x, Argument | Result)]
    paired = {x for inner in pairs_in(body) for x in inner}
    return Stretch(
        items, [x for x in items if can_repeat(x) and x not in paired], needed, free, pair
    )


def _of_straight_code(region: Region, pairs: Sequence[Pair]) -> Iterator[Stretch]:
    late, scans = backward_items(region), {pair.forward for pair in pairs}
    forward = [x for x in region.items if x not in late and not isinstance(x, Argument | Result)]
    forward = _by_layer(forward, region)
    made = {value: position for position, item in enumerate(forward) for value in values_made(item)}
    needed: dict[Value, list[Op]] = {}
    for op in (op for item in region.items if item in late for op in readers_in(item)):
        for _, value in op.values():
            if value in made and not _is_stack_of(value, scans):
                needed.setdefault(value, []).append(op)
    if not needed:
        return
    last = {value: position for position, item in enumerate(forward) for value in values_read(item)}
    spans = {value: (first, max(first, last.get(value, 0))) for value, first in made.items()}
    given = {x.tensor for x in region.items if isinstance(x, Result)}
    given |= {x for x in last if x not in made or x.on_host}
    for start, stop in itertools.pairwise(_bounds(spans, needed, len(forward))):
        items = forward[start:stop]
        # A value that crosses a bound is never recomputed, and counts where it is last read.
        seen = {x for item in items for x in (*values_read(item), *values_made(item))}
        onward = {x for x in seen if x in spans and spans[x][1] >= stop}
        repeatable = [
            x
            for x in items
            if can_repeat(x) and x not in scans and onward.isdisjoint(values_made(x))
        ]
        own = {x: ops for x, ops in needed.items() if x in seen and x not in onward}
        yield Stretch(items, repeatable, own, onward | (given & seen))


def _by_layer(forward: list[Item], region: Region) -> list[Item]:
    """The same items, with each of the last that only the gradient needs beside what it reads.

    A program that finds a value and then its gradient has one forward pass, as equal ops are
    merged. But what the gradient adds to that pass comes after it, and would cross every cut.
    """
    wanted = {x.tensor for x in region.items if isinstance(x, Result)}
    extras = set()
    for item in itertools.takewhile(lambda x: not is_heavy_item(x), reversed(forward)):
        if wanted.isdisjoint(values_made(item)):
            extras.add(item)
        else:
            wanted.update(values_read(item))
    places: dict[Item, int] = {}
    for position, item in enumerate(forward):
        makers = (places[x] for x in map(maker_of, values_read(item)) if x in places)
        places[item] = max(makers, default=position) if item in extras else position
    return sorted(forward, key=places.__getitem__)


def _is_stack_of(value: Value, scans: set[Control]) -> bool:
    port = value.producer.port
    return port is not None and port.role is Role.STACK and maker_of(value) in scans


def _bounds(
    spans: dict[Value, tuple[int, int]], needed: dict[Value, list[Op]], count: int
) -> list[int]:
    """The cuts that need the least memory if all between them is recomputed, a stretch at a time.

    That is what crosses the cuts, and the values of the largest stretch.
    """
    crossing, weights = np.zeros(count + 2), np.zeros(count + 1)
    for value, (first, last) in spans.items():
        crossing[[first + 1, last + 1]] += (value.nbytes, -value.nbytes) if last > first else 0
        weights[first + 1] += value.nbytes * (value in needed)
    crossing, before = crossing.cumsum(), weights.cumsum()

    def within(budget: float) -> list[int]:
        bounds = [0]
        while before[-1] - before[bounds[-1]] > budget:
            low, high = np.searchsorted(before, before[bounds[-1]] + np.array([0.5, 1]) * budget)
            bounds.append(int(high - crossing[low : high + 1][::-1].argmin()))
        return sorted({*bounds, count})

    def peak(bounds: list[int]) -> float:
        return float(crossing[bounds].sum() + np.diff(before[bounds]).max())

    budgets = max(1.0, before[-1]) / 1.5 ** np.arange(_BUDGETS)
    return min(map(within, budgets), key=peak)
