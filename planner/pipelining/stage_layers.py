"""Writes the scan in which every stage runs its chunk of layers, during one tick."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torusplan.planner.ir.operations import (
    AddRow,
    Control,
    Operand,
    Port,
    Role,
    TakeRow,
    ToDevice,
    ToHost,
    Value,
    values_made,
)
from torusplan.planner.ir.stages import Ticks, Timetable
from torusplan.planner.pipelining.layers import Layers, entering, ports_of
from torusplan.planner.pipelining.mapping import Mapper
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Scope, with_rows
from torusplan.planner.pipelining.stage_buffers import chosen, inner_type, put, take


@dataclass(frozen=True)
class Shared:
    """What both passes know.

    Attributes:
        given: What stands outside every loop for each steady operand. Rows are `in_stages`.
        read: The scans' results that other ops need for each microbatch.
        summed: The dtype in which to add up each stack that is needed as a sum.
        hosted: For each forward stack that waits in host memory, its rows from all the ticks.
    """

    layers: Layers
    table: Timetable
    given: Mapping[tuple[Role, Value], Value]
    read: Collection[Value]
    summed: Mapping[Value, Any]
    hosted: dict[Port, Value] = field(default_factory=dict)


def write_chunk(
    scan: Control, shared: Shared, tick: Scope, ticks: Ticks, fresh: Mapping[Port, Value]
) -> None:
    """`fresh` are the operands, other than carries, that each stage's microbatch brings."""
    table, params = shared.table, {key: scan.params[key] for key in ("reverse", "unroll")}
    with tick.loop(table.chunk, scan.annotations, scan.source, **params) as scope:
        hosted = _Trip(shared, tick, scope, ticks).write(scan, fresh)
    scope.control.timetable = table
    if hosted and table.stages.alternates:
        raise ObstacleError("its layers offload, which the 1f1b schedule cannot")
    for port, row in hosted.items():
        shared.hosted[port] = tick.stack(tick.transfer(ToHost, scope.stack(row)))


class _Trip:
    """One layer of each stage."""

    def __init__(self, shared: Shared, tick: Scope, scope: Scope, ticks: Ticks) -> None:
        self._shared, self._tick, self._scope, self._ticks = shared, tick, scope, ticks
        self._table, self._layers = table, _ = shared.table, shared.layers
        self._size, self._depth = table.stages.size, table.slots * table.chunk
        self._number = scope.lookup(np.arange(table.chunk))

    def write(self, scan: Control, fresh: Mapping[Port, Value]) -> dict[Port, Value]:
        """Returns the rows that are to wait in host memory."""
        scope, backward, hosted = self._scope, self._layers.backward, {}
        mapper = self._mapper(scan, [x for x in scan.ports if x.arguments], fresh)
        mapper.copy(scan.bodies[0].items, scope)
        for port in ports_of(scan, Role.CARRY):
            self._carry(port, mapper.by_stage(port.results[0].tensor, scope))
        kept = {entering(x) for x in ports_of(backward, Role.SLICE)} if backward else set()
        for port in ports_of(scan, Role.STACK):
            assert port.leave
            whole, old = port.leave.tensor, port.results[0].tensor
            old = next(old.producer.values())[1] if isinstance(old.producer, ToHost) else old
            row = mapper.by_stage(old, scope)
            self._hand_out(port, whole, row)
            if whole not in kept or old in self._layers.steady_inside:
                continue
            if whole.on_host:
                hosted[port] = row
            else:
                put(scope, ("kept", port), self._depth, row, self._slots(), is_kept=True)
        return hosted

    def _mapper(self, scan: Control, ports: list[Port], fresh: Mapping[Port, Value]) -> Mapper:
        given = {x.arguments[0].tensor: self._argument(x, fresh) for x in ports}
        firsts = [old for old, new in given.items() if new in self._scope.staged]
        mapper = Mapper(scan.bodies[0], firsts, self._size, self._table.useful_share)
        mapper.values.update(given)
        return mapper

    def _slots(self) -> Value:
        return self._rows(self._table.slot(self._ticks))

    def _rows(self, chunks: np.ndarray) -> Value:
        """For each stage, this trip's row of the chunk that a table names for this tick."""
        firsts = self._tick.lookup(chunks * self._table.chunk)
        return self._scope.by_stage(self._scope.apply(jnp.add, (), firsts, self._number))

    def _argument(self, port: Port, fresh: Mapping[Port, Value]) -> Value:
        scope, like = self._scope, with_rows(self._size, inner_type(port))
        if port.role is Role.CARRY:
            return scope.get(("state", port), like)
        if stacking := self._layers.kept_at(port):
            return self._kept(stacking, like)
        whole = fresh[port] if port in fresh else self._shared.given[port.role, entering(port)]
        if port.role is Role.SLICE:
            return scope.add(TakeRow, like, whole, self._rows(self._ticks.repeat))
        return whole

    def _kept(self, port: Port, like: Any) -> Value:
        scope, tick, row = self._scope, self._tick, port.results[0].tensor
        if waiting := self._shared.hosted.get(port):
            return scope.by_stage(scope.row(tick.transfer(ToDevice, tick.row(waiting))))
        if row in self._layers.steady_inside:
            return self._remade.by_stage(row, scope)
        return take(scope, ("kept", port), self._depth, like, self._slots(), is_kept=True)

    @functools.cached_property
    def _remade(self) -> Mapper:
        """What the forward pass makes from weights alone, which is too large to keep each tick."""
        forward, steady = self._layers.forward, self._layers.steady_inside
        ports = [x for x in forward.ports if x.arguments and x.arguments[0].tensor in steady]
        mapper = self._mapper(forward, ports, {})
        items = [x for x in forward.bodies[0].items if steady.intersection(values_made(x))]
        mapper.copy(items, self._scope, is_repeat=True)
        return mapper

    def _carry(self, port: Port, new: Value) -> None:
        scope, table = self._scope, self._table
        if table.places > table.layers:
            layer = self._rows(self._ticks.repeat * self._size + np.arange(self._size))
            old = scope.get(("state", port), new)
            new = scope.by_stage(scope.apply(_if_real, [table.layers], layer, old, new))
        scope.set(("state", port), new)

    def _hand_out(self, port: Port, whole: Value, row: Value) -> None:
        scope, table, ticks = self._scope, self._table, self._ticks
        repeats = table.stages.repeats
        if whole in self._shared.read:
            number = np.where(ticks.is_busy, ticks.microbatch, table.microbatches)
            depth = (table.microbatches + 1) * repeats * table.chunk
            put(scope, ("out", port), depth, row, self._rows(number * repeats + ticks.repeat))
        if (dtype := self._shared.summed.get(whole)) is not None:
            like = jax.ShapeDtypeStruct((table.places, *port.shape), dtype)
            numbers = self._rows(np.where(ticks.is_busy, ticks.repeat, -1))
            total = scope.get(("sum", port), like)
            scope.set(("sum", port), scope.add(AddRow, like, total, _narrowest(row), numbers))


def _if_real(layers: int, layer: Any, old: Any, new: Any) -> Any:
    return chosen(layer < layers, old, new)


def _narrowest(row: Value) -> Operand:
    """Before it was widened, which the sum does anyway."""
    op = row.producer
    if op.name != "convert_element_type" or not jnp.issubdtype(op.operands[0].dtype, jnp.floating):
        return row
    return op.operands[0] if op.operands[0].dtype.itemsize < row.dtype.itemsize else row
