"""Puts loops of ticks in place of a loop over microbatches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from torusplan.planner.frontend.builder import Builder
from torusplan.planner.ir.graph import Graph, Staging
from torusplan.planner.ir.operations import (
    Item,
    Pin,
    Role,
    ToDevice,
    Value,
    maker_of,
    values_read,
)
from torusplan.planner.ir.stages import Stages, Ticks, Timetable
from torusplan.planner.keeping.editing import editable, finished, substitute
from torusplan.planner.pipelining.layers import Layers, entering, microbatch_loop, needed_for
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Scope
from torusplan.planner.pipelining.stage_buffers import in_stages, of_stage
from torusplan.planner.pipelining.stage_layers import Shared
from torusplan.planner.pipelining.surroundings import Part, Steady
from torusplan.planner.pipelining.ticks import Pass
from torusplan.planner.pipelining.totals import Totals
from torusplan.planner.rules.rule import is_zero


def staged(graph: Graph) -> Graph:
    """A graph that computes the same, in the `stages` that this one has, if it has any.

    Its ops have the `origin`s of those that they were made from.

    Raises:
        ObstacleError: It cannot be pipelined.
    """
    if graph.stages is None:
        return graph
    root = editable(graph)
    layers = Layers(loop := microbatch_loop(root))
    _check(layers, graph.stages)
    position = root.items.index(loop)
    root.items, later = root.items[:position], root.items[position + 1 :]
    scope = Scope(Builder(root), loop.source)
    table = Timetable(graph.stages, loop.params["length"], layers.count)
    substitute(later, _Writer(layers, table, scope).write())
    root.items += later
    new = finished(root, graph)
    pins = dict(new.pins)
    for op in new.ops:
        op.origin = graph.ops[op.origin].origin if op.origin >= 0 else -1
        if op in pins and len(pins[op].dims) < len(op.tensor.shape):
            if any(graph.stages.axis in (axes or ()) for axes in pins[op].dims):
                raise ObstacleError(
                    f"{pins[op].origin} uses the stages' mesh axis inside a stage: pass "
                    'constraints="ignore"'
                )
            pins[op] = Pin((None, *pins[op].dims), pins[op].origin)
    values = frozenset(x for x in scope.staged if x.producer.id >= 0)
    return replace(new, pins=pins, staging=Staging(table, graph, values))


def _check(layers: Layers, stages: Stages) -> None:
    if stages.alternates and layers.backward is None:
        raise ObstacleError("the 1f1b schedule needs a backward pass, and there is none")
    for op in (x for scan in layers.scans for x in scan.ops()):
        if op.name == "rng_uniform":
            raise ObstacleError(f"every stage would get the same draw from the {op.description}")


class _Writer:
    """Writes the loops in their order, into the root's scope."""

    def __init__(self, layers: Layers, table: Timetable, scope: Scope) -> None:
        self._layers, self._table, self._scope = layers, table, scope
        self._totals, self._steady = Totals(layers), Steady(layers, scope)
        terms = self._totals.terms
        self._unsummed = [x for x in terms if not layers.stacking(x)]
        self._sums: dict[Value, Part] = {}
        sent = [entering(port) for scan in layers.scans for port in layers.sent(scan)]
        live = needed_for([*self._unsummed, *sent], layers.body)
        self._parts = [[x for x in part if x in live] for part in layers.parts]
        read = {x for part in self._parts for item in part for x in values_read(item)}
        read |= {*sent, *self._unsummed}
        shared = Shared(layers, table, self._steady_operands(), read, terms)
        self._passes = {scan: Pass(scan, shared) for scan in layers.scans}
        self._makers: dict[Item, Pass | Part] = {x.scan: x for x in self._passes.values()}

    def write(self) -> dict[Value, Value]:
        """Returns what stands for each result of the loop."""
        (forward, *backward), table = self._passes.values(), self._table
        before, between, after = self._parts
        with self._each_microbatch(None) as part:
            self._run(part, before, [forward])
        if table.stages.alternates:
            self._alternate(forward, backward[0], between)
        else:
            self._ticks(forward, table.forward())
            with self._each_microbatch(forward) as part:
                self._run(part, between, backward)
            for each in backward:
                self._ticks(each, table.forward(), reverse=True)
        with self._each_microbatch([forward, *backward][-1]) as part:
            self._run(part, after, [])
            self._add_up(part, self._unsummed)
        return self._results()

    def _steady_operands(self) -> dict[tuple[Role, Value], Value]:
        """They are fetched and put into stages once, not in each tick."""
        scope, found = self._scope, dict[tuple[Role, Value], Value]()
        ports = (x for scan in self._layers.scans for x in scan.ports if x.enter)
        for role, old in dict.fromkeys((x.role, entering(x)) for x in ports):
            if old in self._layers.steady and role is not Role.CARRY:
                new = scope.builder.value(self._steady(old), scope.source)
                new = scope.transfer(ToDevice, new) if old.on_host else new
                found[role, old] = in_stages(scope, new, self._table) if role is Role.SLICE else new
        return found

    def _alternate(self, forward: Pass, backward: Pass, between: Sequence[Item]) -> None:
        """The first forward ticks and the last backward ones have loops of their own."""
        ahead, count = self._table.stages.size - 1, self._table.microbatches
        there, back = self._table.forward(), self._table.backward()
        self._ticks(forward, _among(there, slice(ahead)))
        with self._each_microbatch(forward) as part:
            forward.tick(part.scope, _among(there, slice(ahead, None)))
            self._run(part, between, [backward])
            backward.tick(part.scope, _among(back, slice(count)))
        self._ticks(backward, _among(back, slice(count, None)))

    def _ticks(self, own: Pass, ticks: Ticks, reverse: bool = False) -> None:
        annotations = own.scan.annotations._replace(scope="ticks")
        with self._scope.loop(len(ticks.repeat), annotations, reverse=reverse) as scope:
            own.tick(scope, ticks)

    @contextmanager
    def _each_microbatch(self, follows: Pass | None) -> Iterator[Part]:
        count, stages = self._table.microbatches, self._table.stages
        with self._scope.loop(count, self._layers.loop.annotations) as scope:
            number = scope.lookup(np.arange(count)[:, None].repeat(stages.size, 1))
            follows = follows if stages.holds_ends else None
            yield Part(self._layers, scope, number, self._makers, follows)

    def _run(self, part: Part, items: Sequence[Item], onward: Sequence[Pass]) -> None:
        """Run some items, hand a pass what it needs, and add up the terms that they made."""
        part.copy(items)
        self._makers |= dict.fromkeys(items, part)
        for each in onward:
            for port in self._layers.sent(each.scan):
                given = (part.held if port.role is Role.CARRY else part.plain)(entering(port))
                each.send(part.scope, part.number, port, given)
        self._add_up(part, [x for x in self._unsummed if self._makers.get(maker_of(x)) is part])

    def _add_up(self, part: Part, terms: Sequence[Value]) -> None:
        scope = part.scope
        for term in list(terms):
            held = part.held(term)
            like = jax.ShapeDtypeStruct(held.shape, self._totals.terms[term])
            total = scope.get(("total", term), like, is_staged := held in scope.staged)
            total = scope.apply(_plus, (), total, held)
            scope.set(("total", term), scope.by_stage(total) if is_staged else total)
            self._sums[term] = part
            self._unsummed.remove(term)

    def _sum_of(self, term: Value) -> Value:
        scope, port = self._scope, term.producer.port
        if port and (scan := self._layers.stacking(term)):
            return self._passes[scan].total(scope, port)
        total, follows = scope.get(("total", term), None), self._sums[term].follows
        is_staged = follows and total in scope.staged
        return scope.apply(of_stage, [follows.last], total) if follows and is_staged else total

    def _results(self) -> dict[Value, Value]:
        scope, found = self._scope, {}
        sums = {term: self._sum_of(term) for term in self._totals.terms}
        for port, total in self._totals.finish(scope, sums, self._steady).items():
            if port.leave:
                start = entering(port)
                whole = total if is_zero(start) else scope.apply(_plus, (), start, total)
                found[port.leave.tensor] = whole
        return found


def _among(ticks: Ticks, rows: slice) -> Ticks:
    return Ticks._make(x[rows] for x in ticks)


def _plus(total: jax.Array, term: jax.Array) -> jax.Array:
    return jnp.add(total, term.astype(total.dtype))
