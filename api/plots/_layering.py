"""Places a small DAG in layers, by Sugiyama's method."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

_SWEEPS = 6
_LANE_WIDTH = 1.5  # What an edge takes of a layer that it passes through.

Point = tuple[float, int]


class Drawing(NamedTuple):
    """The centre and layer of each node, and the points that each edge passes through."""

    places: dict[Any, Point]
    paths: dict[tuple[Any, Any], list[Point]]


def layered(dag: nx.DiGraph, widths: Mapping[Hashable, float], most_width: float) -> Drawing:
    """Lay out nodes that are listed in topological order, so that no edge passes through one."""
    depths = _depths(dag, widths, most_width)
    chains, lanes = {}, nx.DiGraph()
    lanes.add_nodes_from(dag)
    for tail, head in dag.edges:
        # The edges of one tail share a lane for as long as they can.
        between = {(tail, depth): depth for depth in range(depths[tail] + 1, depths[head])}
        depths.update(between)
        chains[tail, head] = [tail, *between, head]
        nx.add_path(lanes, chains[tail, head])
    rows = [[x for x in lanes if depths[x] == depth] for depth in sorted(set(depths.values()))]
    xs: dict[Hashable, float] = {}
    for sweep in range(_SWEEPS):
        beside = lanes.successors if sweep % 2 else lanes.predecessors
        for row in reversed(rows) if sweep % 2 else rows:
            wanted = {x: np.mean([xs[y] for y in beside(x)] or [xs.get(x, 0)]) for x in row}
            row.sort(key=wanted.__getitem__)
            sizes = np.array([widths.get(x, _LANE_WIDTH) for x in row])
            xs.update(zip(row, _spaced([wanted[x] for x in row], sizes, most_width), strict=True))
    places = {x: (xs[x], depths[x]) for x in lanes}
    paths = {edge: [places[x] for x in chain] for edge, chain in chains.items()}
    return Drawing({x: places[x] for x in dag}, paths)


def _depths(
    dag: nx.DiGraph, widths: Mapping[Hashable, float], most_width: float
) -> dict[Hashable, int]:
    """Each node as late as its readers and the room in a layer allow, so that inputs lie near."""
    heights: dict[Hashable, int] = {}
    used: dict[int, float] = {}
    for node in reversed(list(dag)):
        lowest = max((heights[x] + 1 for x in dag.successors(node)), default=0)
        room = (x for x in itertools.count(lowest) if used.get(x, 0) + widths[node] <= most_width)
        heights[node] = next(room)
        used[heights[node]] = used.get(heights[node], 0) + widths[node]
    depths = {node: max(heights.values()) - height for node, height in heights.items()}
    for node in dag:  # What nothing reads goes back up, next to what it reads.
        if dag.in_degree(node) and not dag.out_degree(node):
            for depth in range(max(depths[x] for x in dag.predecessors(node)) + 1, depths[node]):
                if sum(widths[x] for x in dag if depths[x] == depth) + widths[node] <= most_width:
                    depths[node] = depth
                    break
    return depths


def _spaced(wanted: list[Any], widths: np.ndarray, most_width: float) -> list[float]:
    """The centres nearest to those wanted that keep their order, and do not overlap."""
    packed = widths.cumsum() - widths / 2 - widths.sum() / 2
    slack = max(most_width - widths.sum(), 0) / 2
    shifts = isotonic_regression(np.subtract(wanted, packed)).x
    return list(packed + np.clip(shifts, -slack, slack))
