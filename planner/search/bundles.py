"""Keeps the search to three independent axes, since each one more multiplies its tables by 50."""

from collections.abc import Iterator

from torusplan.planner.base.layout import Axes, Bundles, Shape, group_size, single_axes
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import ShardMap

MOST_BUNDLES = 3


def bundle_axes(graph: Graph, mesh_shape: Shape, most: int) -> Bundles:
    """Join the smallest neighbouring axes that the user's own layouts never part."""
    bundles = single_axes(mesh_shape)
    written = set(_written_axes(graph)) if len(bundles) > most else set()
    while len(bundles) > most:
        pairs = [(bundles[i] + bundles[i + 1], i) for i in range(len(bundles) - 1)]
        allowed = [(pair, i) for pair, i in pairs if all(_keeps(axes, pair) for axes in written)]
        if not allowed:
            break
        pair, i = min(allowed, key=lambda found: group_size(found[0], mesh_shape))
        bundles = (*bundles[:i], pair, *bundles[i + 2 :])
    return bundles


def _keeps(axes: Axes, bundle: Axes) -> bool:
    """Whether `axes` has the whole bundle in order, or none of it."""
    runs = (axes[start : start + len(bundle)] for start in range(len(axes)))
    return set(axes).isdisjoint(bundle) or bundle in runs


def _written_axes(graph: Graph) -> Iterator[Axes]:
    yield from [(graph.stages.axis,)] if graph.stages else ()
    for pin in graph.pins.values():
        yield from filter(None, pin.dims)
    for op in graph.ops:
        if isinstance(op, ShardMap):
            yield from (axes for x in (*op.manual.operands, *op.manual.results) for axes in x.dims)
