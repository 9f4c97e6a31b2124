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
    Argument,
    Constraint,
    Item,
    Operand,
    Pin,
    Role,
    ToDevice,
    Value,
    maker_of,
    values_made,
    values_read,
)
from torusplan.planner.ir.stages import Ticks, Timetable
from torusplan.planner.keeping.editing import Copier, editable, finished, substitute
from torusplan.planner.pipelining.layers import (
    Layers,
    entering,
    microbatch_loop,
    needed_for,
)
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Scope
from torusplan.planner.pipelining.ticks import Pass, in_stages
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
    if graph.stages.alternates and layers.backward is None:
        raise ObstacleError("the 1f1b schedule needs a backward pass, and there is none")
    for op in (x for scan in layers.scans for x in scan.ops() if isinstance(x, Constraint)):
        if any(graph.stages.axis in (axes or ()) for axes in op.states.dims):
            raise ObstacleError(
                f"{op.states.origin} uses the stages' mesh axis inside a layer: pass "
                'constraints="ignore"'
            )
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
            pins[op] = Pin((None, *pins[op].dims), pins[op].origin)
    values = frozenset(x for x in scope.staged if x.producer.id >= 0)
    return replace(new, pins=pins, staging=Staging(table, graph, values))


class _Part:
    """Copies items of the loop's body into a scope that runs once, or once for each microbatch."""

    def __init__(self, scope: Scope, writer: "_Writer", number: Value | None = None) -> None:
        self.scope, self.number, self._writer, self._copier = scope, number, writer, Copier()

    def copy(self, items: Sequence[Item]) -> None:
        for item in items:
            for value in values_read(item):
                self.value(value)
            self.scope.region.items.append(self._copier.item(item, self.scope.region))

    def operand(self, operand: Operand) -> Operand:
        return self.value(operand) if isinstance(operand, Value) else operand

    def value(self, old: Value) -> Value:
        """What stands for a value here. One that is steady is made again."""
        known, writer, maker = self._copier.values, self._writer, maker_of(old)
        if old in known:
            return known[old]
        if isinstance(maker, Argument):
            is_row = maker.port.role is Role.SLICE
            found = (self.scope.row if is_row else self.scope.bring)(entering(maker.port))
            assert isinstance(found, Value)
            known[old] = found
        elif old in writer.layers.steady:
            missing = needed_for([old], writer.layers.body)
            items = [x for x in writer.layers.body.items if x in missing]
            self.copy([x for x in items if not x.port and known.keys().isdisjoint(values_made(x))])
        elif scan := next((x for x in writer.passes if x.scan is maker), None):
            assert self.number
            known[old] = scan.receive(self.scope, self.number, old)
        else:
            earlier = writer.homes[maker]
            known[old] = self.scope.row(earlier.scope.stack(earlier.value(old)))
        return known[old]


class _Writer:
    """Writes the loops in their order, into the root's scope."""

    def __init__(self, layers: Layers, table: Timetable, scope: Scope) -> None:
        self.layers, self._table, self._scope = layers, table, scope
        self.passes = [Pass(scan, layers, table) for scan in layers.scans]
        self.homes: dict[Item, _Part] = {}
        self._totals, self._outside = Totals(layers), _Part(scope, self)
        terms = self._totals.terms
        self._summed = [x for x in terms if not layers.stacking(x)]
        sent = [entering(port) for each in self.passes for port in each.sent]
        live = needed_for([*self._summed, *sent], layers.body)
        self._parts = [[x for x in part if x in live] for part in layers.parts]
        read = {x for part in self._parts for item in part for x in values_read(item)}
        given = self._steady_operands()
        for each in self.passes:
            each.given, each.summed, each.read = given, terms, {*read, *sent, *self._summed}

    def write(self) -> dict[Value, Value]:
        """Returns what stands for each result of the loop."""
        (forward, *backward), table = self.passes, self._table
        before, between, after = self._parts
        with self._each_microbatch() as part:
            self._run(part, before, [forward])
        if table.stages.alternates:
            self._alternate(forward, backward[0], between)
        else:
            self._ticks(forward, table.forward())
            with self._each_microbatch() as part:
                self._run(part, between, backward)
            for each in backward:
                self._ticks(each, table.forward(), reverse=True)
        with self._each_microbatch() as part:
            self._run(part, after, [], is_last=True)
        return self._results()

    def _steady_operands(self) -> dict[tuple[Role, Value], Value]:
        """They are fetched and put into stages once, not in each tick."""
        scope, found = self._scope, dict[tuple[Role, Value], Value]()
        for port in (x for scan in self.layers.scans for x in scan.ports if x.enter):
            key = port.role, entering(port)
            if key not in found and key[1] in self.layers.steady and port.role is not Role.CARRY:
                value: Operand = self._outside.value(key[1])
                if key[1].on_host:
                    value = scope.builder.transfer(ToDevice, value, scope.source)
                assert isinstance(value, Value)
                found[key] = in_stages(scope, value, self._table) if key[0] is Role.SLICE else value
        return found

    def _alternate(self, forward: Pass, backward: Pass, between: Sequence[Item]) -> None:
        """The first forward ticks and the last backward ones have loops of their own."""
        ahead, count = self._table.stages.size - 1, self._table.microbatches
        there, back = self._table.forward(), self._table.backward()
        self._ticks(forward, _among(there, slice(ahead)))
        with self._each_microbatch() as part:
            forward.tick(part.scope, _among(there, slice(ahead, None)), forward)
            self._run(part, between, [backward])
            backward.tick(part.scope, _among(back, slice(count)), forward)
        self._ticks(backward, _among(back, slice(count, None)))

    def _ticks(self, own: Pass, ticks: Ticks, reverse: bool = False) -> None:
        annotations = own.scan.annotations._replace(scope="ticks")
        with self._scope.loop(len(ticks.repeat), annotations, reverse=reverse) as scope:
            own.tick(scope, ticks, self.passes[0])

    @contextmanager
    def _each_microbatch(self) -> Iterator[_Part]:
        count, size = self._table.microbatches, self._table.stages.size
        with self._scope.loop(count, self.layers.loop.annotations) as scope:
            yield _Part(scope, self, scope.lookup(np.arange(count)[:, None].repeat(size, 1)))

    def _run(
        self, part: _Part, items: Sequence[Item], onward: Sequence[Pass], is_last: bool = False
    ) -> None:
        """Run some items, hand a pass what it needs, and add up the terms that they made."""
        assert part.number
        part.copy(items)
        self.homes |= dict.fromkeys(items, part)
        for each in onward:
            each.send(part.scope, part.number, part.value)
        for term in [x for x in self._summed if is_last or maker_of(x) in self.homes]:
            total = part.scope.get(("total", term), self._type_of_sum(term), is_staged=False)
            part.scope.set(("total", term), part.scope.apply(_plus, (), total, part.value(term)))
            self._summed.remove(term)

    def _type_of_sum(self, term: Value) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(term.shape, self._totals.terms[term])

    def _results(self) -> dict[Value, Value]:
        scope, passes, sums = self._scope, {x.scan: x for x in self.passes}, {}
        for term in self._totals.terms:
            if scan := self.layers.stacking(term):
                sums[term] = passes[scan].total(scope, term)
            else:
                sums[term] = scope.get(("total", term), self._type_of_sum(term), is_staged=False)
        found = {}
        for port, total in self._totals.finish(scope, sums, self._outside.operand).items():
            if port.leave:
                start = entering(port)
                found[port.leave.tensor] = (
                    total if is_zero(start) else scope.apply(_plus, (), start, total)
                )
        return found


def _among(ticks: Ticks, rows: slice) -> Ticks:
    return Ticks._make(x[rows] for x in ticks)


def _plus(total: jax.Array, term: jax.Array) -> jax.Array:
    return jnp.add(total, term.astype(total.dtype))
