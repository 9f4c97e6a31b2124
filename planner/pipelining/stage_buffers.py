"""Arrays that are split by stage: how rows get into them and out of them."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torusplan.planner.ir.operations import Operand, Port, PutRow, Roll, TakeRow, Value
from torusplan.planner.ir.stages import Timetable
from torusplan.planner.pipelining.scopes import Scope


def inner_type(port: Port) -> jax.ShapeDtypeStruct:
    """That of a port's tensor inside its control."""
    return jax.ShapeDtypeStruct(port.shape, port.ops()[0].tensor.dtype)


def put(
    scope: Scope, key: Hashable, depth: int, rows: Value, numbers: Value, **params: bool
) -> None:
    """Write a row for each stage into a variable, in which each has `depth` of them."""
    buffer = scope.get(key, _buffer_type(depth, rows))
    scope.set(key, scope.add(PutRow, buffer, buffer, rows, numbers, **params))


def take(
    scope: Scope, key: Hashable, depth: int, like: Any, numbers: Value, **params: bool
) -> Value:
    """The rows that `put` wrote there."""
    return scope.add(TakeRow, like, scope.get(key, _buffer_type(depth, like)), numbers, **params)


def _buffer_type(depth: int, rows: Any) -> jax.ShapeDtypeStruct:
    size, *rest = rows.shape
    return jax.ShapeDtypeStruct((size * depth, *rest), rows.dtype)


def passed_on(scope: Scope, rows: Value, step: int, wraps: bool) -> Value:
    """Each stage's row goes to the stage that is `step` further on."""
    if wraps or not isinstance(rows.dtype, np.dtype):
        return scope.add(Roll, rows, rows, dimension=0, shift=step % rows.shape[0])
    return scope.by_stage(scope.apply(_shifted, [step], rows))


def _shifted(step: int, rows: Any) -> Any:
    widths = [(step, -step, 0), *[(0, 0, 0)] * (rows.ndim - 1)]
    return lax.pad(rows, np.zeros((), rows.dtype), widths)


def spread(size: int, array: Any) -> Any:
    """A copy for each stage."""
    return jnp.broadcast_to(array, (size, *array.shape))


def chosen(which: Any, *cases: Any) -> Any:
    """For each stage, its own part of the case that it names."""
    return lax.select_n(lax.broadcast_in_dim(which, cases[0].shape, (0,)), *cases)


def of_stage(stage: int, rows: Any) -> Any:
    """One stage's row. As a sum, one reduction takes it wherever it is wanted."""
    if not jnp.issubdtype(rows.dtype, jnp.number) or rows.dtype.itemsize < 2:
        return rows[stage]
    is_own = lax.broadcasted_iota("int32", rows.shape, 0) == stage
    return lax.reduce_sum(lax.select(is_own, rows, jnp.zeros_like(rows)), (0,))


def parted(parts: int, array: Any) -> Any:
    """With its first dimension as two."""
    return array.reshape(parts, len(array) // parts, *array.shape[1:])


def joined(array: Any) -> Any:
    """The inverse of `parted`."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def in_stages(scope: Scope, layers: Operand, table: Timetable) -> Value:
    """A stack of layers, padded and with those of each stage together."""
    return scope.apply(_in_stages, [table], layers)


def in_order(scope: Scope, stages: Value, table: Timetable) -> Value:
    """The inverse of `in_stages`."""
    return scope.apply(_in_order, [table], stages)


def _in_stages(table: Timetable, array: Any) -> Any:
    extra = table.places - table.layers
    if extra and isinstance(array.dtype, np.dtype):
        array = jnp.pad(array, [(0, extra), *[(0, 0)] * (array.ndim - 1)])
    elif extra:
        array = array[np.arange(table.places).clip(0, table.layers - 1)]
    return _interleaved(array, table.stages.repeats, table.stages.size)


def _in_order(table: Timetable, array: Any) -> Any:
    return _interleaved(array, table.stages.size, table.stages.repeats)[: table.layers]


def _interleaved(array: Any, major: int, minor: int) -> Any:
    if 1 in (major, minor):
        return array
    parts = (major, minor, len(array) // (major * minor), *array.shape[1:])
    return array.reshape(parts).swapaxes(0, 1).reshape(array.shape)
