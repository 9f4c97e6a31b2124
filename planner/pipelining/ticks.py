"""Writes one pass through the stages: a tick of it, and the ways into it and out of it.

All that passes between a tick and the rest of the program lies in buffers that are split by stage,
so a tick's only collective between stages is the permute of what the layers carry.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torusplan.planner.ir.operations import (
    AddRow,
    Control,
    Operand,
    Port,
    PutRow,
    Role,
    Roll,
    TakeRow,
    ToDevice,
    ToHost,
    Value,
    values_made,
)
from torusplan.planner.ir.stages import Ticks, Timetable
from torusplan.planner.pipelining.layers import Layers, entering, ports_of
from torusplan.planner.pipelining.mapping import Mapper, chosen, spread
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Scope, with_rows


class Pass:
    """The forward or the backward scan, in stages.

    Attributes:
        given: What stands outside every loop for each steady operand. Rows are `in_stages`.
        read: The scan's results that other ops need for each microbatch.
        summed: The dtype in which to add up each stack that is needed as a sum.
    """

    def __init__(self, scan: Control, layers: Layers, table: Timetable) -> None:
        self.scan, self._layers, self._table = scan, layers, table
        self._size, self._is_backward = table.stages.size, scan is not layers.forward
        self.given: Mapping[tuple[Role, Value], Value] = {}
        self.read: Collection[Value] = ()
        self.summed: Mapping[Value, Any] = {}
        self.hosted: dict[Port, Value] = {}

    @property
    def sent(self) -> list[Port]:
        """The ports whose operands come from outside the stages for each microbatch."""
        layers = self._layers
        return [
            x
            for x in self.scan.ports
            if x.enter
            and not self._is_kept(x)
            and (x.role is Role.CARRY or entering(x) not in layers.steady)
        ]

    def send(self, scope: Scope, number: Value, value_of: Callable[[Value], Operand]) -> None:
        """Give the stages a microbatch. `number` is its own, once for each stage."""
        for port in self.sent:
            given = value_of(entering(port))
            if port.role is Role.SLICE:
                row = scope.apply(_parted, [self._size], in_stages(scope, given, self._table))
            else:
                row = scope.apply(spread, [self._size], given)
            if self._is_handed_over(port, self._is_backward):
                scope.set(("in", port), scope.by_stage(row))
            else:
                _put(scope, ("in", port), self._table.microbatches, scope.by_stage(row), number)

    def receive(self, scope: Scope, number: Value, value: Value) -> Value:
        """One of the results that are `read`, for the microbatch with this number."""
        table, port = self._table, value.producer.port
        assert port
        if port.role is Role.STACK:
            like = with_rows(table.places * (table.microbatches + 1), _row_type(port))
            buffer = scope.get(("out", port), like)
            parts = scope.apply(_by_microbatch, (self._size, table.microbatches + 1), buffer)
            like = with_rows(self._size, with_rows(table.places // self._size, _row_type(port)))
            rows = scope.add(TakeRow, like, scope.by_stage(parts), number)
            return in_order(scope, scope.by_stage(scope.apply(_joined, (), rows)), table)
        like = with_rows(self._size, value)
        if self._is_handed_over(port, not self._is_backward):
            rows = scope.get(("state", port), like)
        else:
            rows = _take(scope, ("out", port), table.microbatches + 1, like, number)
        return scope.apply(_of_stage, [0 if self._is_backward else self._size - 1], rows)

    def total(self, scope: Scope, value: Value) -> Value:
        """One of the stacks that are `summed`, after the last tick."""
        port = value.producer.port
        assert port
        like = jax.ShapeDtypeStruct((self._table.places, *port.shape), self.summed[value])
        return in_order(scope, scope.get(("sum", port), like), self._table)

    def tick(self, scope: Scope, ticks: Ticks, forward: "Pass") -> None:
        """Fill the body of a loop that makes one trip for each of these ticks."""
        table, scan = self._table, self.scan
        nearest = scope.lookup(ticks.microbatch.clip(0, table.microbatches - 1))
        given = {port: self._fresh(scope, port, nearest) for port in self.sent}
        end = (self._size - 1, table.stages.repeats - 1) if self._is_backward else (0, 0)
        is_entering = scope.lookup((np.arange(self._size) == end[0]) & (ticks.repeat == end[1]))
        for port in ports_of(scan, Role.CARRY):
            state, shift = scope.get(("state", port), given[port]), -1 if self._is_backward else 1
            moved = scope.add(Roll, state, state, dimension=0, shift=shift % self._size)
            start = scope.apply(chosen, (), is_entering, moved, given.pop(port))
            scope.set(("state", port), scope.by_stage(start))
        params = {key: scan.params[key] for key in ("reverse", "unroll")}
        with scope.loop(table.chunk, scan.annotations, scan.source, **params) as inner:
            hosted = _Layer(self, forward, scope, inner, ticks).write(given)
        assert inner.region.control
        inner.region.control.timetable = table
        for port, row in hosted.items():
            sent = scope.builder.transfer(ToHost, inner.stack(row), scan.source)
            assert isinstance(sent, Value)
            self.hosted[port] = scope.stack(sent)
        for port in ports_of(scan, Role.CARRY):
            is_read = port.leave is not None and port.leave.tensor in self.read
            if is_read and not self._is_handed_over(port, not self._is_backward):
                number = scope.lookup(np.where(ticks.is_busy, ticks.microbatch, table.microbatches))
                state = scope.get(("state", port), None)
                _put(scope, ("out", port), table.microbatches + 1, state, number)

    def _is_kept(self, port: Port) -> bool:
        """Whether the backward scan reads it from the forward one."""
        return port.role is Role.SLICE and self._layers.stacking(entering(port)) is not None

    def _is_handed_over(self, port: Port, is_at_the_turn: bool) -> bool:
        """If passes alternate, a microbatch turns back in the trip in which it arrives."""
        return self._table.stages.alternates and is_at_the_turn and port.role is Role.CARRY

    def _fresh(self, scope: Scope, port: Port, number: Value) -> Value:
        like = _row_type(port)
        if port.role is Role.SLICE:
            like = with_rows(self._table.places // self._size, like)
        like = with_rows(self._size, like)
        if self._is_handed_over(port, self._is_backward):
            return scope.get(("in", port), like)
        rows = _take(scope, ("in", port), self._table.microbatches, like, number)
        return scope.by_stage(scope.apply(_joined, (), rows)) if port.role is Role.SLICE else rows


class _Layer:
    """One trip of a stage's scan, inside one tick."""

    def __init__(self, own: Pass, forward: Pass, tick: Scope, scope: Scope, ticks: Ticks) -> None:
        self._pass, self._forward, self._tick, self._scope = own, forward, tick, scope
        self._ticks, self._table, self._layers = ticks, own._table, own._layers
        self._size, self._trip = own._size, scope.lookup(np.arange(own._table.chunk))

    def write(self, fresh: Mapping[Port, Value]) -> dict[Port, Value]:
        """Returns the rows that are to wait in host memory."""
        scan, scope = self._pass.scan, self._scope
        ports = [x for x in scan.ports if x.arguments]
        given = {x.arguments[0].tensor: self._argument(x, fresh) for x in ports}
        mapper = Mapper(scan.bodies[0], scope, given, self._size)
        mapper.copy(scan.bodies[0].items, scope)
        for port in ports_of(scan, Role.CARRY):
            self._carry(port, mapper.by_stage(port.results[0].tensor, scope))
        hosted = {}
        backward = self._layers.backward
        kept = {entering(x) for x in ports_of(backward, Role.SLICE)} if backward else set()
        for port in ports_of(scan, Role.STACK):
            assert port.leave
            whole, old = port.leave.tensor, port.results[0].tensor
            row = mapper.by_stage(old, scope)
            self._hand_out(port, whole, row)
            if whole in kept and old not in self._layers.steady_inside:
                if whole.on_host:
                    hosted[port] = row
                else:
                    _put(scope, ("kept", port), self._depth, row, self._slot)
        if hosted and self._table.stages.alternates:
            raise ObstacleError("its layers offload, which the 1f1b schedule cannot")
        return hosted

    @property
    def _depth(self) -> int:
        return self._table.slots * self._table.chunk

    @property
    def _slot(self) -> Value:
        return self._numbers(self._table.slot(self._ticks))

    def _numbers(self, chunks: np.ndarray) -> Value:
        """For each stage, this trip's row of the chunk that a table names for this tick."""
        firsts = self._tick.lookup(chunks * self._table.chunk)
        return self._scope.by_stage(self._scope.apply(jnp.add, (), firsts, self._trip))

    def _argument(self, port: Port, fresh: Mapping[Port, Value]) -> Value:
        scope, like = self._scope, with_rows(self._size, _row_type(port))
        if port.role is Role.CARRY:
            return scope.get(("state", port), like)
        if self._pass._is_kept(port):
            maker = entering(port).producer.port
            assert maker
            return self._kept(maker, like)
        whole = fresh[port] if port in fresh else self._pass.given[port.role, entering(port)]
        if port.role is Role.SLICE:
            return scope.add(TakeRow, like, whole, self._numbers(self._ticks.repeat))
        return whole

    def _kept(self, port: Port, like: Any) -> Value:
        """What the forward pass made from weights alone is made again, not kept for each tick."""
        scope, row, forward = self._scope, port.results[0].tensor, self._layers.forward
        if port in self._forward.hosted:
            waiting = self._tick.row(self._forward.hosted[port])
            fetched = self._tick.builder.transfer(ToDevice, waiting, scope.source)
            assert isinstance(fetched, Value)
            return scope.by_stage(scope.row(fetched))
        if row not in (steady := self._layers.steady_inside):
            return _take(scope, ("kept", port), self._depth, like, self._slot)
        if self._remade is None:
            ports = [x for x in forward.ports if x.arguments and x.arguments[0].tensor in steady]
            given = {x.arguments[0].tensor: self._argument(x, {}) for x in ports}
            self._remade = Mapper(forward.bodies[0], scope, given, self._size)
            items = [x for x in forward.bodies[0].items if steady.intersection(values_made(x))]
            self._remade.copy(items, scope, is_repeat=True)
        return self._remade.by_stage(row, scope)

    _remade: Mapper | None = None

    def _carry(self, port: Port, new: Value) -> None:
        scope, table = self._scope, self._table
        if table.places > table.layers:
            number = self._numbers(self._ticks.repeat * self._size + np.arange(self._size))
            old = scope.get(("state", port), new)
            new = scope.by_stage(scope.apply(_if_real, [table.layers], number, old, new))
        scope.set(("state", port), new)

    def _hand_out(self, port: Port, whole: Value, row: Value) -> None:
        scope, table, ticks = self._scope, self._table, self._ticks
        repeats = table.stages.repeats
        if whole in self._pass.read:
            number = np.where(ticks.is_busy, ticks.microbatch, table.microbatches)
            depth = (table.microbatches + 1) * repeats * table.chunk
            _put(scope, ("out", port), depth, row, self._numbers(number * repeats + ticks.repeat))
        if whole in self._pass.summed:
            like = jax.ShapeDtypeStruct((table.places, *port.shape), self._pass.summed[whole])
            number = self._numbers(np.where(ticks.is_busy, ticks.repeat, -1))
            total = scope.get(("sum", port), like)
            scope.set(("sum", port), scope.add(AddRow, like, total, _narrowest(row), number))


def _narrowest(row: Value) -> Operand:
    """Before it was widened, which the sum does anyway."""
    op = row.producer
    if op.name != "convert_element_type" or not jnp.issubdtype(op.operands[0].dtype, jnp.floating):
        return row
    return op.operands[0] if op.operands[0].dtype.itemsize < row.dtype.itemsize else row


def _row_type(port: Port) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(port.shape, port.ops()[0].tensor.dtype)


def _buffer(scope: Scope, key: Any, depth: int, row: Any) -> Value:
    size, *rest = row.shape
    return scope.get(key, jax.ShapeDtypeStruct((size * depth, *rest), row.dtype))


def _put(scope: Scope, key: Any, depth: int, row: Value, number: Value) -> None:
    buffer = _buffer(scope, key, depth, row)
    scope.set(key, scope.add(PutRow, buffer, buffer, row, number))


def _take(scope: Scope, key: Any, depth: int, like: Any, number: Value) -> Value:
    return scope.add(TakeRow, like, _buffer(scope, key, depth, like), number)


def in_stages(scope: Scope, layers: Operand, table: Timetable) -> Value:
    """A stack of layers, padded and with those of each stage together."""
    return scope.apply(_in_stages, [table], layers)


def in_order(scope: Scope, stages: Value, table: Timetable) -> Value:
    """The inverse of `in_stages`."""
    return scope.apply(_in_order, [table], stages)


def _in_stages(table: Timetable, array: Any) -> Any:
    if extra := table.places - table.layers:
        if jnp.issubdtype(array.dtype, jax.dtypes.extended):
            array = array[np.arange(table.places).clip(0, table.layers - 1)]
        else:
            array = jnp.pad(array, [(0, extra), *[(0, 0)] * (array.ndim - 1)])
    return _interleaved(array, table.stages.repeats, table.stages.size)


def _in_order(table: Timetable, array: Any) -> Any:
    return _interleaved(array, table.stages.size, table.stages.repeats)[: table.layers]


def _interleaved(array: Any, major: int, minor: int) -> Any:
    if 1 in (major, minor):
        return array
    parts = (major, minor, len(array) // (major * minor), *array.shape[1:])
    return array.reshape(parts).swapaxes(0, 1).reshape(array.shape)


def _parted(size: int, array: Any) -> Any:
    return array.reshape(size, len(array) // size, *array.shape[1:])


def _joined(array: Any) -> Any:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _by_microbatch(size: int, slots: int, buffer: Any) -> Any:
    return _parted(size * slots, buffer)


def _if_real(layers: int, number: Any, old: Any, new: Any) -> Any:
    return chosen(number < layers, old, new)


def _of_stage(stage: int, rows: Any) -> Any:
    """As a sum if it can be, so that one reduction takes it wherever it is wanted."""
    if not jnp.issubdtype(rows.dtype, jnp.number) or rows.dtype.itemsize < 2:
        return rows[stage]
    is_own = lax.broadcasted_iota("int32", rows.shape, 0) == stage
    return lax.reduce_sum(lax.select(is_own, rows, jnp.zeros_like(rows)), (0,))
