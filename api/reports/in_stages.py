"""Finds, in a pipelined graph, the stages' layers, their weights and the buffers that they fill."""

from collections.abc import Iterator

import jax.numpy as jnp

from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Leave,
    Op,
    Port,
    PutRow,
    Role,
    TakeRow,
    Value,
)


def stage_scan(op: Op) -> Control | None:
    """The scan over a stage's layers that an op is in, if it is in one."""
    control = op.region.control
    while control and not control.timetable:
        control = control.region.control
    return control


def stage_weights(graph: Graph) -> dict[Op, list[Op]]:
    """Each op that takes one layer's weight for every stage, with the arguments behind it."""
    rows = (op for op in graph.ops if isinstance(op, TakeRow) and stage_scan(op))
    stacks = {op: _outermost(_first_operand(op)) for op in rows}
    behind = {x: list(_float_arguments(x)) for x in set(stacks.values())}
    return {op: behind[stack] for op, stack in stacks.items() if behind[stack]}


def is_unrolled(row: Op, arguments: list[Op]) -> bool:
    """Whether each of the arguments behind a row is one layer's own."""
    return all(x.tensor.size * row.tensor.shape[0] <= row.tensor.size for x in arguments)


def kept_rows(graph: Graph) -> dict[Value, Value]:
    """Each buffer that holds a value for the backward ticks, as it first is, with that value."""
    put: dict[Port | None, Value] = {}
    taken: set[Port | None] = set()
    for op in graph.ops:
        if isinstance(op, PutRow | TakeRow) and (scan := stage_scan(op)):
            port, row = _first_carry(_first_operand(op)), op.operands[1]
            if isinstance(op, TakeRow):
                taken.update([port] * scan.annotations.is_backward)
            elif isinstance(row, Value) and not scan.annotations.is_backward:
                put.setdefault(port, row)
    return {x.leave.tensor: row for x, row in put.items() if x and x.leave and x in taken}


def is_buffer(value: Value, graph: Graph) -> bool:
    """Whether it is any state of what a pipeline's loops carry, from its zeros on."""
    if not graph.staging:
        return False
    op = value.producer
    is_own = value in graph.staging.values or not (op.port or any(op.values()))
    is_given = is_own and any(x.port and x.port.role is Role.CARRY for x, _ in graph.uses[value])
    return is_given or isinstance(op, PutRow) or _first_carry(value) is not None


def weight_stacks(graph: Graph) -> set[Value]:
    """The layers' weights as the stages get them: stacked, padded, cast and in their order."""
    return {_outermost(_first_operand(op)) for op in stage_weights(graph)}


def _first_operand(op: Op) -> Value:
    return next(op.values())[1]


def _first_carry(value: Value) -> Port | None:
    """The earliest port that carries a buffer, which the loops of ticks hand on to each other."""
    found = None
    while isinstance(op := value.producer, Argument | Leave) and op.port.enter:
        found, value = op.port if op.port.role is Role.CARRY else found, op.port.enter.tensor
    return found


def _outermost(value: Value) -> Value:
    while isinstance(op := value.producer, Argument) and op.port.enter:
        value = op.port.enter.tensor
    return value


def _float_arguments(stack: Value) -> Iterator[Op]:
    """Those that it is made from outside every loop."""
    pending = [] if stack.producer.region.control else [stack.producer]
    seen = set(pending)
    for op in pending:
        if isinstance(op, Argument) and op.tensor.shape:
            yield from [op] * bool(jnp.issubdtype(op.tensor.dtype, jnp.inexact))
        fresh = [x for x in dict.fromkeys(x.producer for _, x in op.values()) if x not in seen]
        pending += fresh
        seen.update(fresh)
