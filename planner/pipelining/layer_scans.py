"""Builds the scan that does what some alike layers do, and so proves that they are alike."""

from collections.abc import Container, Sequence
from functools import cached_property

import numpy as np

from torusplan.planner.ir.annotations import Annotations
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Enter,
    Item,
    Leave,
    Literal,
    Op,
    Operand,
    Port,
    Region,
    Result,
    Role,
    Value,
    is_regenerated,
    maker_of,
    readers_in,
    values_made,
)
from torusplan.planner.keeping.editing import Copier, passed_in, stacked
from torusplan.planner.pipelining.layer_rows import Column, Rows, whole_of
from torusplan.planner.pipelining.likeness import Likeness
from torusplan.planner.pipelining.obstacle import ObstacleError

TANGLED = "its layers are connected in other ways than each to the next"
_DEEPEST = 100  # Producers in a row that are copied into a body, which takes Python's stack.


class LayerScan:
    """It only reads the layers, and is yet to be put in their place.

    Attributes:
        places: The column and the layer of each value that the layers make.
        inner: What stands for each column in the body.
        carries: The port of each column that the next layer to run reads.
        carried: The same columns as that layer reads them, one place on.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[Item]],
        rows: Rows,
        likeness: Likeness,
        chained: Container[Item],
        forward: "LayerScan | None" = None,
    ) -> None:
        """Both passes list their `layers` by number. Items that are `chained` are never copied."""
        self._rows, self._likeness, self._chained, self._forward = rows, likeness, chained, forward
        first, is_backward = layers[0][0], forward is not None
        params = {"length": len(layers), "reverse": is_backward, "unroll": 1}
        marks = Annotations(is_backward=is_backward)
        self.control = Control("scan", first.region, first.source, params, annotations=marks)
        self._body = Region(first.region.count * len(layers), self.control)
        self.control.bodies.append(self._body)
        self.layers = layers
        self.inner: dict[Column, Operand] = {}
        self.carries: dict[Column, Port] = {}
        self.carried: set[Column] = set()
        self.places: dict[Operand, tuple[Column, int]] = {}
        alike = list(zip(*layers, strict=True))
        for items in alike:
            for column in zip(*map(values_made, items), strict=True):
                self.places.update({x: (column, layer) for layer, x in enumerate(column)})
        for items in alike:
            self._copy(items, 0)

    @cached_property
    def owners(self) -> dict[Operand, int]:
        """The layer of each value that only one of them reads or makes."""
        own = (x for x in self.inner if x not in self.carries and x not in self.carried)
        return {x: i for each in own if len(set(each)) == len(each) for i, x in enumerate(each)}

    def stack(self, column: Column) -> Value:
        """A column that the body has, as an array outside the scan."""
        return stacked(self.control, self._value(column))

    def last(self, column: Column) -> Value:
        """What the last trip leaves in a carry."""
        leave = self.carries[column].leave
        assert leave
        return leave.tensor

    def close(self) -> None:
        """Send the carries round."""
        for column, port in self.carries.items():
            result = Result([self.inner[column]], self._body, self.control.source, port=port)
            port.results.append(result)
            self._body.items.append(result)

    def tidy(self) -> None:
        """Put the boundary ops at the ends of the body."""
        self._body.items.sort(key=lambda x: isinstance(x, Result) - isinstance(x, Argument))
        for op in (op for port in self.control.ports for op in port.ops()):
            if op.region is self._body:
                op.annotations = self.control.annotations

    def _copy(self, items: Sequence[Item], depth: int) -> None:
        new = Copier().item(items[0], self._body)
        for op, *olds in zip(readers_in(new), *map(readers_in, items), strict=True):
            columns = zip(*(x.operands for x in olds), strict=True)
            op.operands = [self._operand(x, depth) for x in columns]
        if isinstance(new, Control):
            self._pass_literals(new, [x for x in items if isinstance(x, Control)])
        self._body.items.append(new)
        made = zip(*map(values_made, items), strict=True)
        self.inner.update(zip(made, values_made(new), strict=True))

    def _pass_literals(self, new: Control, olds: Sequence[Control]) -> None:
        """Those that differ by layer, such as the number that is folded into a key."""
        for op, *others in list(zip(new.ops(), *(x.ops() for x in olds), strict=True)):
            for position, operand in enumerate(op.operands):
                if isinstance(operand, Literal):
                    column = tuple(x.operands[position] for x in others)
                    if not _is_uniform(column):
                        op.operands[position] = _within(self._value(column), op.region)

    def _value(self, column: Column) -> Value:
        value = self._operand(column, 0)
        assert isinstance(value, Value)
        return value

    def _operand(self, column: Column, depth: int) -> Operand:
        if column not in self.inner:
            self.inner[column] = self._brought_in(column, depth)
        return self.inner[column]

    def _brought_in(self, column: Column, depth: int) -> Operand:
        first, forward = column[0], self._forward
        if _is_uniform(column):
            return passed_in(self.control, Role.INPUT, first) if isinstance(first, Value) else first
        if any(x in self.places for x in column):
            return self._carry(column)
        if forward and any(x in forward.places for x in column):
            return passed_in(self.control, Role.SLICE, forward.stack(column))
        if makers := self._alike_makers(column) if depth < _DEEPEST else []:
            is_cheap = isinstance(makers[0], Op) and is_regenerated(makers[0])
            if forward and column in forward.inner and not is_cheap:
                return passed_in(self.control, Role.SLICE, forward.stack(column))
            self._copy(makers, depth + 1)
            return self.inner[column]
        if forward and column not in forward.inner and column[1] in forward.owners:
            raise ObstacleError(TANGLED)  # The two passes are cut into layers at other places.
        return passed_in(self.control, Role.SLICE, self._rows.stack(column))

    def _carry(self, column: Column) -> Value:
        order = slice(None, None, -1 if self._forward else 1)
        initial, *later = column[order]
        made, _ = self.places.get(later[0], ((), 0))
        if initial in self.places or made in self.carries or made[order][:-1] != tuple(later):
            raise ObstacleError(TANGLED)
        outer, source = self.control.region, self.control.source
        self.carries[made] = port = Port(Role.CARRY, initial.shape)
        self.carried.add(column)
        port.enter = Enter([self._rows.value(initial)], outer, source, port=port)
        port.leave = Leave([], outer, source, port=port)
        port.leave.add_result(initial)
        port.arguments.append(argument := Argument([], self._body, source, port=port))
        self.control.ports.append(port)
        self._body.items.append(argument)
        return argument.add_result(initial)

    def _alike_makers(self, column: Column) -> list[Item]:
        """The items that make a column, if the body can do so in their place."""
        makers = [maker_of(x) for x in column if isinstance(x, Value)]
        if len(makers) < len(column) or whole_of(column) or not _can_copy(makers[0]):
            return []
        if any(x in self._chained for x in makers) or len({self._likeness[x] for x in makers}) > 1:
            return []
        return makers if column in zip(*map(values_made, makers), strict=True) else []


def _can_copy(item: Item) -> bool:
    if isinstance(item, Op) and item.port:
        return False
    ops = item.ops() if isinstance(item, Control) else [item]
    return not any(x.has_effects or x.name in ("rng_uniform", "shard_map") for x in ops)


def _is_uniform(column: Column) -> bool:
    identities = (
        x if isinstance(x, Value) else np.asarray(x.value, x.dtype).tobytes() for x in column
    )
    return len(set(identities)) == 1


def _within(value: Value, region: Region) -> Value:
    """A value of a region around this one, passed in."""
    if value.producer.region is region:
        return value
    control, port = region.control, Port(Role.INPUT, value.shape)
    assert control
    port.enter = Enter([_within(value, control.region)], control.region, control.source, port=port)
    port.arguments.append(argument := Argument([], region, control.source, port=port))
    control.ports.append(port)
    region.items.insert(0, argument)
    return argument.add_result(value)
