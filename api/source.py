"""A user's program once it is loaded, and how it was said to be called."""

import contextlib
import copy
import difflib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.frontend.constraints import (
    pinned,
    pinned_on_host,
    read_pins,
)
from torusplan.planner.frontend.form import Form
from torusplan.planner.frontend.leaf_names import LeafNames
from torusplan.planner.frontend.microbatches import Counts
from torusplan.planner.frontend.own_layout import OwnSpecs
from torusplan.planner.frontend.tracing import Traced
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.listing import Listing, list_program
from torusplan.planner.ir.operations import Op, Pin, Value
from torusplan.planner.keeping.schedule import Schedule
from torusplan.planner.nodes.node import Node
from torusplan.planner.nodes.variables import Variable
from torusplan.planner.search.menu import Freedom, Menu, base_graph, under


@dataclass(frozen=True, eq=False)
class Source:
    """A user's program, loaded.

    Attributes:
        mesh: The one whose axes its pins and `shard_map`s are written in.
        read: Reads the same trace for a mesh, with its own constraints or without, in a form.
        ties: The result path that each leaf of the state comes back at, by argument path.
        settings: The options that loading it again needs, as JSON data.
        variables: The inputs of a graph of nodes; None for a function.
        nodes: The value of each node that the outputs need.
        own_pins: The pins that variables were built with.
        given_specs: The shardings that the arguments came with, unless those are ignored.
        written: The program before a schedule rewrote it, if one did.
        recount: Loads it again with other counts of microbatches, if it leaves any open.
        menus: Those that have been made, by graph and by whether transfers may overlap.
    """

    traced: Traced
    graph: Graph
    mesh: DeviceMesh
    read: "Callable[[DeviceMesh, bool, Form], Source]"
    ties: Mapping[str, str]
    settings: Mapping[str, Any]
    donate_argnums: tuple[int, ...] = ()
    variables: Sequence[Variable] | None = None
    nodes: Mapping[Node, Value | Op] = field(default_factory=dict)
    own_pins: dict[Op, Pin] = field(default_factory=dict)
    given_specs: OwnSpecs = field(default_factory=dict)
    written: "Source | None" = None
    recount: "Callable[[DeviceMesh, Counts], Source] | None" = None
    menus: dict[tuple[Graph, bool], Menu] = field(default_factory=dict)

    @property
    def freedom(self) -> Freedom:
        """What the planner may choose besides layouts."""
        return Freedom(*(self.settings.get(name, False) for name in Freedom._fields))

    @property
    def form(self) -> Form:
        """How it has been restated."""
        return Form.from_data(self.settings.get("form"))

    def reread(self, mesh: DeviceMesh, keeps_constraints: bool) -> "Source":
        """The same trace in the same form, read for a mesh."""
        return self.read(mesh, keeps_constraints, self.form)

    def in_form(self, form: Form, mesh: DeviceMesh | None = None) -> "Source":
        """The program with no schedule, restated, with the pins that this one has."""
        if form == self.form and mesh is None:
            return self.unscheduled()
        keeps = "constraints" not in self.settings
        return self._pinning(self.read(mesh or self.mesh, keeps, form))

    @property
    def schedule(self) -> Schedule | None:
        """What is recomputed and offloaded, unless that is as written."""
        return Schedule.from_data(self.settings["keeping"]["schedule"]) if self.written else None

    def unscheduled(self) -> "Source":
        """The program as it was written, with the pins that this one has."""
        return self if self.written is None else self._pinning(self.written)

    def with_counts(self, counts: Counts) -> "Source":
        """The same, traced for other counts of microbatches."""
        assert self.recount
        return self._pinning(self.recount(self.mesh, counts))

    def _pinning(self, other: "Source") -> "Source":
        leaves, pins = other.graph.leaves, self.graph.pins
        held = {leaves[path]: pins[op] for path, op in self.graph.leaves.items() if op in pins}
        if held == {op: pin for op, pin in other.graph.pins.items() if op.port}:
            return other
        return other.repinned(other.graph.with_leaf_pins(held))

    def scheduled(self, schedule: Schedule, graph: Graph | None = None) -> "Source":
        """The program under a schedule. `graph` is its graph, if that has been made already."""
        written = self.unscheduled()
        old = written.graph
        new = graph or under(base_graph(old, self.freedom), schedule)
        moved: dict[Value | Op, Value | Op] = {old.leaves[x]: op for x, op in new.leaves.items()}
        moved |= {old.labelled[label]: value for label, value in new.labelled.items()}
        keeping = {"of": written.listing.digest, "schedule": schedule}
        return replace(
            written,
            graph=new,
            settings={**written.settings, "keeping": keeping},
            nodes={node: moved[x] for node, x in written.nodes.items() if x in moved},
            own_pins={
                new.leaves[x]: written.own_pins[op]
                for x, op in old.leaves.items()
                if op in written.own_pins
            },
            written=written,
        )

    @cached_property
    def listing(self) -> Listing:
        """The program op by op, to tell it from any other."""
        return list_program(self.graph)

    def repinned(self, graph: Graph) -> "Source":
        """The same program, given its graph with other pins on the leaves."""
        other = copy.copy(self)  # It keeps the listing, which those pins are no part of.
        object.__setattr__(other, "graph", graph)
        return other

    def find(self, tensor: Node | str) -> tuple[Op, Value]:
        """The value of a node or of the leaf at a path, with the op that gives it a layout."""
        known: Mapping[Any, Any] = self.graph.leaves if isinstance(tensor, str) else self.nodes
        if not isinstance(tensor, str | Node):
            raise InvalidTypeError(f"expected a path or a node, got {tensor!r:.100}")
        if isinstance(tensor, str) and tensor not in known:
            tensor = next((x for x, plain in self.graph.unnamed.items() if plain == tensor), tensor)
        if tensor not in known:
            near = difflib.get_close_matches(tensor, known, 3, 0) if isinstance(tensor, str) else []
            hint = f"the nearest paths are {', '.join(near)}" if near else "no output needs it"
            raise InvalidValueError(f"{tensor!r} is not part of this plan: {hint}")
        found = known[tensor]
        return (found, found.tensor) if isinstance(found, Op) else (found.producer, found)


@dataclass(frozen=True)
class Call:
    """How a function is called, as `plan_sharding` was told."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    state_argnums: int | Sequence[int] | None = None
    donate_argnums: int | Sequence[int] = ()
    static_argnums: int | Sequence[int] = ()
    static_argnames: str | Sequence[str] = ()
    constraints: str = "keep"
    own_specs: OwnSpecs | None = None  # From a saved plan, whose arguments have no shardings.
    tokens: int | None = None
    names: Any = None
    leaf_names: LeafNames | None = None  # From a saved plan, in place of `names`.
    microbatches: Sequence[int] = ()  # From the search or a saved plan.
    form: Mapping[str, Any] | None = None  # Likewise.
    recompute: bool = False
    offload: bool = False
    on_host: Sequence[str] = ()  # The paths of the leaves that pins or a saved plan put there.
    keeping: Mapping[str, Any] | None = None  # From a saved plan.


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A large graph is millions of objects that all stay alive, and scanning them takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def with_pins(source: Source, pins: Mapping[str, Any], mesh: DeviceMesh) -> Source:
    """A copy of a program with more pins. They replace earlier ones, but not the program's own."""
    graph = source.graph
    new = list(read_pins(graph, pins, mesh))
    written = (source.written or source).graph.leaves  # A schedule's choices are made again.
    if moved := [x for x in pinned_on_host(graph, pins) if not written[x].tensor.on_host]:
        is_there = graph.leaves[moved[0]].tensor.on_host
        change = f"hold {moved[0]} in" if is_there else f"move {moved[0]} to"
        raise InvalidValueError(
            f"what_if cannot {change} host memory: give that pin to plan_sharding"
        )
    replaced = {op.port for op, _ in new}
    kept = {op: pin for op, pin in graph.pins.items() if op.port and op.port not in replaced}
    return source.repinned(pinned(graph.with_leaf_pins(source.own_pins | kept), new, mesh))
