"""Copies what runs before, between and after the layers' scans, such as an embedding or a head."""

from collections.abc import Mapping, Sequence

from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Item,
    Operand,
    Role,
    Value,
    maker_of,
    values_made,
    values_read,
)
from torusplan.planner.pipelining.layers import Layers, entering, needed_for, ports_of
from torusplan.planner.pipelining.mapping import Mapper
from torusplan.planner.pipelining.scopes import Scope
from torusplan.planner.pipelining.stage_buffers import of_stage
from torusplan.planner.pipelining.ticks import Pass


class Steady:
    """Makes the values that are the same for every microbatch, in one scope, as they are needed."""

    def __init__(self, layers: Layers, scope: Scope, mapper: Mapper | None = None) -> None:
        self._body, self._scope = layers.body, scope
        self._mapper = mapper or Mapper(layers.body, (), 1, 1.0)

    def __call__(self, operand: Operand) -> Operand:
        """What stands for one."""
        if not isinstance(operand, Value):
            return operand
        known = self._mapper.values
        needed = set() if operand in known else needed_for([operand], self._body)
        for item in (x for x in self._body.items if x in needed):
            if isinstance(item, Argument):
                known[item.tensor] = self._scope.bring(entering(item.port))
            elif known.keys().isdisjoint(values_made(item)):
                self._mapper.copy([item], self._scope)
        return known[operand]


class Part:
    """The items that run in one loop over the microbatches.

    If it `follows` a pass, it runs on the stage at which that pass ends, so the microbatch need not
    move. The other stages run it too, on whatever they have.

    Attributes:
        number: The microbatch's, once for each stage.
    """

    def __init__(
        self,
        layers: Layers,
        scope: Scope,
        number: Value,
        makers: Mapping[Item, "Pass | Part"],
        follows: Pass | None,
    ) -> None:
        self.scope, self.number, self.follows = scope, number, follows
        self._layers, self._makers = layers, makers
        carries = ports_of(follows.scan, Role.CARRY) if follows else []
        firsts = [x.leave.tensor for x in carries if x.leave]
        self._mapper = Mapper(layers.body, firsts, size := number.shape[0], 1 / size)
        self._steady = Steady(layers, scope, self._mapper)

    def copy(self, items: Sequence[Item]) -> None:
        """Append them."""
        for item in items:
            for value in values_read(item):
                self.held(value)
            self._mapper.copy([item], self.scope)

    def held(self, old: Value) -> Operand:
        """What stands for a value here, which may be by stage."""
        if old in self._layers.steady:
            return self._steady(old)
        if old not in self._mapper.values:
            self._mapper.values[old] = self._from_elsewhere(old)
        return self._mapper.values[old]

    def plain(self, old: Value) -> Operand:
        """The same, with the value's own shape."""
        held = self.held(old)
        if self.follows and held in self.scope.staged:
            return self.scope.apply(of_stage, [self.follows.last], held)
        return held

    def _from_elsewhere(self, old: Value) -> Value:
        scope, item, port = self.scope, maker_of(old), old.producer.port
        if isinstance(item, Argument):
            return scope.row(entering(item.port))
        if isinstance(maker := self._makers[item], Part):
            there = maker.scope.builder.value(maker.plain(old), scope.source)
            return scope.row(maker.scope.stack(there))
        assert port and isinstance(item, Control)
        if port.role is Role.STACK:
            return maker.stacked(scope, self.number, port)
        rows = maker.carried(scope, self.number, port)
        return rows if maker is self.follows else scope.apply(of_stage, [maker.last], rows)
