"""Stacks the layers' values and takes stacks apart, unless the program has done so already."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from torusplan.planner.frontend.builder import Builder
from torusplan.planner.ir.annotations import Annotations
from torusplan.planner.ir.operations import Item, Literal, Op, Operand, Region, Value, values_read
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import traced, types_of

Column = tuple[Operand, ...]
"""What each layer has in the same place, by layer number."""


class Rows:
    """Makes ops for a region, but does not put them among its items."""

    def __init__(self, region: Region, source: str) -> None:
        self._region, self._source = region, source
        self._builder = Builder(Region())
        self._stacks: dict[Column, Value] = {}

    def value(self, operand: Operand) -> Value:
        """`operand` in a form that a port can take."""
        return self._placed(self._builder.value(operand, self._source))

    def stack(self, column: Column) -> Value:
        """An array with a row for each layer."""
        if column not in self._stacks:
            self._stacks[column] = self._stacked(column)
        return self._stacks[column]

    def _stacked(self, column: Column) -> Value:
        if found := whole_of(column):
            whole, first = found
            if whole.shape[0] == len(column):
                return whole
            return self._emit(_window, [whole], first, first + len(column))[0]
        if len(scalars := [x.value for x in column if isinstance(x, Literal)]) == len(column):
            array = np.array(scalars, column[0].dtype)
            aval = jax.core.ShapedArray(array.shape, array.dtype)
            return self.value(self._builder.constant(array, aval, self._source))
        return self._emit(_stack, list(map(self.value, column)))[0]

    def apart(self, stack: Value, is_backward: bool) -> list[Value]:
        """Every row."""
        return self._emit(_apart, [stack], is_backward=is_backward)

    def padded(self, stack: Value, first: int, length: int) -> Value:
        """A gradient with zeros in the rows of the layers that are not in the stack."""
        after = length - first - stack.shape[0]
        if not (first or after):
            return stack
        return self._emit(_padded, [stack], first, after, is_backward=True)[0]

    def _emit(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Value],
        *settings: Hashable,
        is_backward: bool = False,
    ) -> list[Value]:
        if any(x.on_host for x in operands):
            raise ObstacleError("its unrolled layers have arrays in host memory")
        jaxpr = traced(function, settings, types_of(operands)).jaxpr
        self._builder.annotations = Annotations(is_backward=is_backward)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for eqn in jaxpr.eqns:
            read = [known[x] if isinstance(x, Var) else _literal(x) for x in eqn.invars]
            made = self._builder.equation(eqn, read, self._source)
            known.update(zip(eqn.outvars, map(self._placed, made), strict=True))
        return [known[x] for x in jaxpr.outvars]

    def _placed(self, value: Value) -> Value:
        value.producer.region = self._region
        return value


def _literal(atom: Any) -> Literal:
    return Literal(atom.val, atom.aval.dtype)


def _stack(*rows: Any) -> list[Any]:
    return [jnp.stack(rows)]


def _window(start: int, end: int, whole: Any) -> list[Any]:
    return [lax.slice_in_dim(whole, start, end)]


def _apart(stack: Any) -> list[Any]:
    return [lax.index_in_dim(stack, i, keepdims=False) for i in range(len(stack))]


def _padded(before: int, after: int, stack: Any) -> list[Any]:
    widths = [(before, after, 0), *[(0, 0, 0)] * (stack.ndim - 1)]
    return [lax.pad(stack, np.zeros((), stack.dtype), widths)]


def whole_of(column: Column) -> tuple[Value, int] | None:
    """The array of which a column is consecutive rows, if there is one, and the first's number."""
    first = _taken_row(column[0])
    if first and all(_taken_row(x) == (first[0], first[1] + i) for i, x in enumerate(column)):
        return first
    return None


def _taken_row(row: Operand) -> tuple[Value, int] | None:
    if not isinstance(row, Value):
        return None
    op = row.producer
    if op.name == "unstack" and op.params["axis"] == 0:
        return values_read(op)[0], op.results.index(row)
    if op.name == "squeeze" and isinstance(cut := op.operands[0], Value):
        op = cut.producer
        if op.name == "slice" and cut.shape == (1, *row.shape) == (1, *op.operands[0].shape[1:]):
            return values_read(op)[0], int(op.params["start_indices"][0])
    return None


def placed_row(op: Op) -> tuple[Operand, int] | None:
    """If an op is the gradient of `whole[number]`: that of the row, and the number."""
    if op.name != "pad":
        return None
    (wide, filler), widths = op.operands, op.params["padding_config"]
    if not (isinstance(wide, Value) and isinstance(filler, Literal) and filler.value == 0):
        return None
    if wide.producer.name not in ("broadcast_in_dim", "reshape") or any(map(any, widths[1:])):
        return None
    row = wide.producer.operands[0]
    is_row = wide.shape == (1, *row.shape) and min(widths[0]) >= 0
    if not is_row or wide.producer.params.get("dimensions"):
        return None
    return row, int(widths[0][0])


def rejoined(
    items: Sequence[Item], places: Mapping[Operand, tuple[Column, int]]
) -> Iterator[tuple[Value, Column, int]]:
    """Each array that is a column's rows among zeros, with the number of the first of those.

    `places` has the column and the layer of each value that may be such a row.
    """
    sums: dict[Operand, tuple[Column, int, frozenset[int]]] = {}
    for op in (x for x in items if isinstance(x, Op)):
        if op.name == "stack" and op.params["axis"] == 0 and op.operands[0] in places:
            if (column := places[op.operands[0]][0]) == tuple(op.operands):
                yield op.results[0], column, 0
        elif (placed := placed_row(op)) and placed[0] in places:
            column, layer = places[placed[0]]
            sums[op.results[0]] = column, placed[1] - layer, frozenset([layer])
        elif op.name == "add_any" and all(x in sums for x in op.operands):
            (column, first, some), (*other, more) = (sums[x] for x in op.operands)
            if other == [column, first] and some.isdisjoint(more):
                sums[op.results[0]] = column, first, some | more
                if len(some | more) == len(column):
                    yield op.results[0], column, first
