"""Writes one pass through the stages: a tick of it, and the ways into it and out of it.

All that passes between a tick and the rest of the program lies in buffers that are split by stage,
so a tick need send nothing between stages but what the layers carry.
"""

import jax
import numpy as np

from torusplan.planner.ir.operations import Control, Operand, Port, Role, TakeRow, Value
from torusplan.planner.ir.stages import Ticks
from torusplan.planner.pipelining.layers import ports_of
from torusplan.planner.pipelining.scopes import Scope, with_rows
from torusplan.planner.pipelining.stage_buffers import (
    chosen,
    in_order,
    in_stages,
    inner_type,
    joined,
    parted,
    passed_on,
    put,
    spread,
    take,
)
from torusplan.planner.pipelining.stage_layers import Shared, write_chunk


class Pass:
    """The forward or the backward scan, in stages.

    Attributes:
        last: The stage at which a microbatch leaves it.
    """

    def __init__(self, scan: Control, shared: Shared) -> None:
        self.scan, self._shared, self._table = scan, shared, shared.table
        self._size, self._is_backward = shared.table.stages.size, scan is not shared.layers.forward
        self._ticking: Scope | None = None
        self.last = 0 if self._is_backward else self._size - 1

    def send(self, scope: Scope, number: Value, port: Port, given: Operand) -> None:
        """Give the stages one operand of a microbatch. `number` is its own, once for each stage.

        A carry that is by stage already need be right only where it enters.
        """
        if port.role is Role.SLICE:
            rows = scope.apply(parted, [self._size], in_stages(scope, given, self._table))
        elif isinstance(given, Value) and given in scope.staged:
            rows = given
        else:
            rows = scope.apply(spread, [self._size], given)
        if self._is_handed_over(port):
            scope.set(("in", port), scope.by_stage(rows))
        else:
            put(scope, ("in", port), self._table.microbatches, scope.by_stage(rows), number)

    def carried(self, scope: Scope, number: Value, port: Port) -> Value:
        """A carry after a microbatch's last layer. It is by stage, and right only on the `last`."""
        like = with_rows(self._size, inner_type(port))
        if scope is self._ticking:  # It left the last stage in this very trip.
            return scope.get(("state", port), like)
        return take(scope, ("out", port), self._table.microbatches + 1, like, number)

    def stacked(self, scope: Scope, number: Value, port: Port) -> Value:
        """A stack that is `read`, as the scan gave it for one microbatch."""
        table, slots = self._table, self._table.microbatches + 1
        buffer = scope.get(("out", port), with_rows(table.places * slots, inner_type(port)))
        parts = scope.by_stage(scope.apply(parted, [self._size * slots], buffer))
        rows = scope.add(TakeRow, self._stack_type(port), parts, number)
        return in_order(scope, scope.by_stage(scope.apply(joined, (), rows)), table)

    def total(self, scope: Scope, port: Port) -> Value:
        """A stack that is `summed`, after the last tick."""
        assert port.leave
        dtype = self._shared.summed[port.leave.tensor]
        like = jax.ShapeDtypeStruct((self._table.places, *port.shape), dtype)
        return in_order(scope, scope.get(("sum", port), like), self._table)

    def tick(self, scope: Scope, ticks: Ticks) -> None:
        """Fill the body of a loop that makes one trip for each of these ticks."""
        table, carries = self._table, ports_of(self.scan, Role.CARRY)
        nearest = scope.lookup(ticks.microbatch.clip(0, table.microbatches - 1))
        fresh = {x: self._fresh(scope, x, nearest) for x in self._shared.layers.sent(self.scan)}
        step, repeat = (-1, table.stages.repeats - 1) if self._is_backward else (1, 0)
        is_first = np.arange(self._size) == self._size - 1 - self.last
        is_entering = scope.lookup(is_first & (ticks.repeat == repeat))
        for port in carries:
            state = scope.get(("state", port), fresh[port])
            moved = passed_on(scope, state, step, wraps=table.stages.repeats > 1)
            start = scope.apply(chosen, (), is_entering, moved, fresh[port])
            scope.set(("state", port), scope.by_stage(start))
        write_chunk(self.scan, self._shared, scope, ticks, fresh)
        for port in (x for x in carries if x.leave and x.leave.tensor in self._shared.read):
            slot = scope.lookup(np.where(ticks.is_busy, ticks.microbatch, table.microbatches))
            state = scope.get(("state", port), fresh[port])
            put(scope, ("out", port), table.microbatches + 1, state, slot)
        self._ticking = scope

    def _is_handed_over(self, port: Port) -> bool:
        """If passes alternate, a microbatch turns back in the trip in which it arrives."""
        return self._table.stages.alternates and self._is_backward and port.role is Role.CARRY

    def _stack_type(self, port: Port) -> jax.ShapeDtypeStruct:
        return with_rows(self._size, with_rows(self._table.places // self._size, inner_type(port)))

    def _fresh(self, scope: Scope, port: Port, number: Value) -> Value:
        count = self._table.microbatches
        if port.role is Role.SLICE:
            rows = take(scope, ("in", port), count, self._stack_type(port), number)
            return scope.by_stage(scope.apply(joined, (), rows))
        like = with_rows(self._size, inner_type(port))
        if self._is_handed_over(port):
            return scope.get(("in", port), like)
        return take(scope, ("in", port), count, like, number)
