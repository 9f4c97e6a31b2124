"""Turns unrolled alike layers into one forward scan, and their gradients into one backward scan."""

import heapq
from collections.abc import Mapping, Sequence

from torusplan.planner.frontend.transfers import is_heavy_item
from torusplan.planner.ir.operations import (
    Argument,
    Item,
    Op,
    Region,
    Result,
    ShardMap,
    Value,
    maker_of,
    values_read,
)
from torusplan.planner.keeping.editing import substitute
from torusplan.planner.pipelining.layer_chains import chains_of
from torusplan.planner.pipelining.layer_rows import Rows, rejoined
from torusplan.planner.pipelining.layer_scans import TANGLED, LayerScan
from torusplan.planner.pipelining.layers import following
from torusplan.planner.pipelining.likeness import Likeness
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.periods import Run

_NO_LAYERS = "it has no two alike layers in a row"
_UNLIKE_GRADIENTS = "no two of its layers in a row have alike gradients"


def roll_layers(body: Region) -> None:
    """Roll the longest run of alike layers in the body of a scan over microbatches, in place.

    A layer at either end that differs from the rest, if only in its gradient, stays outside.

    Raises:
        ObstacleError: There is no run that can be rolled. The body is then as it was.
    """
    roller = _Roller(body)
    # A much shorter run is some repeat inside a layer.
    queue = [x for x in roller.runs if 2 * x.negated_items <= roller.runs[0].negated_items]
    if queue:
        _check_contents(body, roller.forward.layers(queue[0]))
    tried, obstacles = set(queue), []
    while queue:
        run = heapq.heappop(queue)
        try:
            if (shorter := roller.roll(run)) is None:
                return
        except ObstacleError as obstacle:
            obstacles.append(obstacle)
            continue
        if shorter not in tried:
            tried.add(shorter)
            heapq.heappush(queue, shorter)
    raise obstacles[0] if obstacles else ObstacleError(_NO_LAYERS)


class _Roller:
    def __init__(self, body: Region) -> None:
        self._body, self._likeness = body, Likeness()
        self.forward, self.runs, self._backward = chains_of(body, self._likeness)
        self._chained = {*self.forward.items, *self._backward.items}

    def roll(self, run: Run) -> Run | None:
        """Put scans in a run's place, or else give the part of it that has alike gradients."""
        layers = self.forward.layers(run)
        rows = Rows(self._body, layers[0][0].source)
        forward = LayerScan(layers, rows, self._likeness, self._chained)
        carries = [port.arguments[0] for port in forward.carries.values()]
        # Branches that lie side by side carry only the sum of their results.
        if not any(map(is_heavy_item, following(forward.control.bodies[0].items, carries))):
            raise ObstacleError(_NO_LAYERS)
        inputs = {x: i for column in forward.carried for i, x in enumerate(column)}
        found = self._backward.mirrored(forward.owners, run.layers)
        found = found or self._backward.mirrored(inputs, run.layers)
        if found is None:
            _install(self._body, [forward], rows)
            return None
        alike, mirror = found
        if mirror is None:
            raise ObstacleError(_UNLIKE_GRADIENTS)
        if len(alike) < run.layers:
            return run.part(alike)
        layers = self._backward.layers(mirror)[::-1]
        backward = LayerScan(layers, rows, self._likeness, self._chained, forward)
        _install(self._body, [forward, backward], rows)
        return None


def _check_contents(body: Region, layers: Sequence[Sequence[Item]]) -> None:
    """Anything with an effect that stands among the layers counts as theirs."""
    own = {item for layer in layers for item in layer}
    positions = [i for i, item in enumerate(body.items) if item in own]
    for op in Region(items=body.items[positions[0] : positions[-1] + 1]).ops():
        if isinstance(op, ShardMap):
            raise ObstacleError(f"a layer has a shard_map, at {op.source}")
        if op.has_effects:
            raise ObstacleError(f"a layer has a side effect, {op.description}")


def _install(body: Region, scans: Sequence[LayerScan], rows: Rows) -> None:
    """Nothing is changed until the new order is known to exist."""
    for scan in scans:
        _check_contents(body, scan.layers)
        scan.close()
    owners = {item: scan for scan in scans for layer in scan.layers for item in layer}
    replaced = {
        whole: rows.padded(scans[-1].stack(column), first, whole.shape[0])
        for whole, column, first in rejoined(body.items, scans[-1].places)
    }
    roots = [x for x in body.items if isinstance(x, Argument | Result) or _acts(x)]
    roots += [scan.control for scan in scans]
    live, pending = set(roots), [x for item in roots for x in values_read(item)]
    while pending:
        value = pending.pop()
        if value not in replaced and (owner := owners.get(maker_of(value))):
            replaced |= _outside(owner, value, rows)
        if (maker := maker_of(replaced.get(value, value))) not in live:
            live.add(maker)
            pending += values_read(maker)
    places = [owners[x].control if x in owners else x for x in body.items]
    # Each scan stands where its last item stood, unless something needs it sooner.
    wanted = [x for x in dict.fromkeys(reversed(places)) if x in live][::-1]
    body.items = _in_order(wanted, replaced)
    substitute(body.items, replaced)
    for scan in scans:
        scan.tidy()


def _acts(item: Item) -> bool:
    return item.has_effects if isinstance(item, Op) else any(x.has_effects for x in item.ops())


def _outside(scan: LayerScan, value: Value, rows: Rows) -> dict[Value, Value]:
    """What other items read in place of a layer's value, and of others that come with it."""
    column, layer = scan.places[value]
    is_backward = scan.control.annotations.is_backward
    final = 0 if is_backward else len(column) - 1
    found = {}
    if column not in scan.carries or layer != final:
        found = dict(zip(column, rows.apart(scan.stack(column), is_backward), strict=True))
    if column in scan.carries:
        found[column[final]] = scan.last(column)
    return {old: new for old, new in found.items() if isinstance(old, Value)}


def _in_order(items: Sequence[Item], replaced: Mapping[Value, Value]) -> list[Item]:
    """These items, each after all that it needs."""
    done: dict[Item, None] = {}
    waiting: set[Item] = set()
    pending = list(reversed(items))
    while pending:
        item = pending[-1]
        makers = (maker_of(replaced.get(x, x)) for x in values_read(item))
        if not (missing := [x for x in makers if x not in done]):
            done[pending.pop()] = None
        elif item in waiting:
            raise ObstacleError(TANGLED)
        else:
            waiting.add(item)
            pending += reversed(missing)
    return list(done)
