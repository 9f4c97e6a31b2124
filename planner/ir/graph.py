"""The networkx graph that the planner works from."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import networkx as nx

from torusplan.planner.ir.operations import Argument, Leave, Op, Operand, Pin, Region, Use, Value
from torusplan.planner.ir.stages import Stages, Timetable

_Node = TypeVar("_Node")


class Staging(NamedTuple):
    """What a pipelined graph was made from, and its values whose first dimension is by stage."""

    timetable: Timetable
    source: "Graph"
    values: frozenset[Value]


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole program.

    Attributes:
        dag: Its nodes are the ops at any depth, in order. An edge goes from each op to each reader
            of its results, so none crosses the boundary of a region.
        root: The outermost region.
        arguments: The root's `Argument` for each leaf, by path.
        results: The root's `Result` for each leaf, by path.
        labelled: The values of nodes, by label.
        notes: What the report must say about how the program was read.
        warnings: Those of `notes` that say what the plan leaves out of the program.
        stated: What each of the program's own constraints holds, or would hold if it were kept.
            Every reading of one trace lists them in the same order.
        pins: The layout that the user demands of each pinned leaf and of each `Constraint`.
        unnamed: The path that each leaf would have had without `names=`, by the one that it has.
        stages: Those that its layers run in, or are to run in once a schedule has rewritten it.
        staging: It is there if they do run in them.
    """

    dag: nx.DiGraph
    root: Region
    arguments: Mapping[str, Op]
    results: Mapping[str, Op]
    labelled: Mapping[str, Value]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    stated: tuple[Operand, ...] = ()
    pins: Mapping[Op, Pin] = field(default_factory=dict)
    unnamed: Mapping[str, str] = field(default_factory=dict)
    stages: Stages | None = None
    staging: Staging | None = None

    def pins_on(self, op: Op) -> list[Pin]:
        """Those that hold an op's tensor: its own, or those on any op of its port."""
        return [self.pins[x] for x in (op.port.ops() if op.port else [op]) if x in self.pins]

    def with_leaf_pins(self, pins: Mapping[Op, Pin]) -> "Graph":
        """The same ops, with these pins on the leaves in place of any others."""
        inner = {op: pin for op, pin in self.pins.items() if not op.port}
        return replace(self, pins={**inner, **pins})

    @property
    def unstaged(self) -> "Graph":
        """The graph that its `staging` was made from, or else itself."""
        return self.staging.source if self.staging else self

    @cached_property
    def ops(self) -> list[Op]:
        """Every op, in topological order."""
        return list(self.dag)

    @cached_property
    def is_rewritten(self) -> bool:
        """Whether the planner made it from another, by choosing what to keep."""
        return any(op.origin >= 0 for op in self.leaves.values())

    @cached_property
    def leaves(self) -> Mapping[str, Op]:
        """The arguments and then the results."""
        return {**self.arguments, **self.results}

    @property
    def distinct_leaves(self) -> Mapping[str, Op]:
        """The leaves, without the results that are state, and so have an argument's layout."""
        leaves = self.leaves.items()
        return {
            path: op for path, op in leaves if op.results or not (op.port and op.port.arguments)
        }

    @cached_property
    def uses(self) -> Mapping[Value, list[Use]]:
        """Who reads each value."""
        uses: dict[Value, list[Use]] = {value: [] for op in self.ops for value in op.results}
        for op in self.dag:
            for position, value in op.values():
                uses[value].append(Use(op, position))
        return uses


def to_networkx(root: Region) -> nx.DiGraph:
    """A node for each op, and an edge to each of its readers."""
    dag = nx.DiGraph()
    dag.add_nodes_from(ops := list(root.ops()))
    dag.add_edges_from((value.producer, op) for op in ops for _, value in op.values())
    return dag


def through_ports(root: Region) -> nx.DiGraph:
    """The same, with edges from what goes into each port to what comes out, on any trip."""
    dag = to_networkx(root)
    for port in (x for control in root.controls() for x in control.ports):
        feeders = [*port.results, *filter(None, [port.enter])]
        dag.add_edges_from((x, op) for op in port.ops() if op.results for x in feeders)
    return dag


def downstream(dag: nx.DiGraph, sources: Iterable[_Node]) -> set[_Node]:
    """The sources, and all that they lead to."""
    return set(itertools.chain.from_iterable(nx.bfs_layers(dag, list(sources))))


def upstream(dag: nx.DiGraph, targets: Iterable[_Node]) -> set[_Node]:
    """The targets, and all that leads to them."""
    return downstream(dag.reverse(copy=False), targets)


def across_boundary(op: Op) -> list[Op]:
    """The ops that feed an inner argument or a leave. A carry's way back is left out."""
    if isinstance(op, Leave):
        return op.port.results
    return [op.port.enter] if isinstance(op, Argument) and op.port.enter else []
