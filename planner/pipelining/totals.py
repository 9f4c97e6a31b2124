"""Finds what to add up over the microbatches, so that each term is summed where it is made.

A layer's gradient is then summed in its stage, and no part of one is kept for each microbatch.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from torusplan.planner.ir.operations import (
    Constraint,
    Item,
    Op,
    Operand,
    Port,
    Role,
    Value,
    maker_of,
)
from torusplan.planner.keeping.editing import Copier
from torusplan.planner.pipelining.layers import Layers, ports_of
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Primitive, Scope
from torusplan.planner.rules import rules_for


class Totals:
    """The sums of one loop over microbatches.

    Attributes:
        added: What each carry of the loop gains from a microbatch.
        terms: The values to sum, each with the dtype of its sum. The others follow from those.
    """

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._homes: dict[Item, int] = {x: i for i, own in enumerate(layers.parts) for x in own}
        self._rules = rules_for(x for x in self._homes if isinstance(x, Op))
        self._linear: dict[Value, tuple[int, ...]] = {}
        self._sources: dict[Value, set[Hashable]] = {}
        for item in (x for x in layers.body.items if isinstance(x, Op) and x in self._rules):
            self._follow(item)
        self.added = {port: _added_to(port) for port in ports_of(layers.loop, Role.CARRY)}
        self.terms: dict[Value, Any] = {}
        self._steps: dict[Value, Any] = {}
        pending = [(x, port.results[0].tensor.dtype) for port, x in self.added.items()]
        while pending:
            value, dtype = pending.pop()
            if not isinstance(value, Value) or value in layers.steady:
                continue
            own = self._steps if self._is_spread(value) else self.terms
            if value not in own or own[value].itemsize < dtype.itemsize:
                own[value] = dtype
                linear = self._linear[value] if own is self._steps else ()
                pending += [(value.producer.operands[i], dtype) for i in linear]

    def finish(
        self, scope: Scope, sums: Mapping[Value, Value], steady: Callable[[Operand], Operand]
    ) -> dict[Port, Value]:
        """The sum of what is `added` to each carry, from the sums of the terms."""
        known, count = dict(sums), self._layers.loop.params["length"]

        def total(operand: Operand, dtype: Any) -> Value:
            if isinstance(operand, Value) and operand in known:
                return scope.apply(_times, (1, dtype), known[operand])
            return scope.apply(_times, (count, dtype), steady(operand))

        for op in (x for x in self._rules if x.results and x.results[0] in self._steps):
            (value,) = op.results
            dtype, linear = self._steps[value], self._linear[value]
            operands = enumerate(op.operands)
            given = [total(x, dtype) if i in linear else steady(x) for i, x in operands]
            known[value] = _on_sums(op, given, dtype, scope)
        return {x: total(y, x.results[0].tensor.dtype) for x, y in self.added.items()}

    def _follow(self, op: Op) -> None:
        """Note where the terms of an op's result are made, if it is linear in them."""
        steady = self._layers.steady
        varying = {i for i, x in op.values() if x not in steady}
        sets = [(0,)] if isinstance(op, Constraint) else self._rules[op].factors.linear
        linear = next((x for x in sets if varying.issubset(x)), None)
        tensors = [*op.results, *(op.operands[i] for i in linear or ())]
        is_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in tensors)
        is_plain = op.primitive is not None or isinstance(op, Constraint)
        if linear and len(op.results) == 1 and is_real and is_plain:
            self._linear[op.results[0]] = linear
            each = (self._sources_of(x) for _, x in op.values() if x not in steady)
            self._sources[op.results[0]] = set().union(*each)

    def _sources_of(self, value: Value) -> set[Hashable]:
        if self._layers.stacking(value):
            return {"a stage", "any"}
        return self._sources.get(value) or {self._homes.get(maker_of(value))}

    def _is_spread(self, value: Value) -> bool:
        return len(self._sources.get(value, ())) > 1


def _added_to(port: Port) -> Operand:
    total, op = port.arguments[0].tensor, port.results[0].tensor.producer
    if op.name != "add" or total not in op.operands:
        raise ObstacleError(f"the loop at {op.source} does more than add up its microbatches")
    return op.operands[op.operands[0] is total]


def _times(count: int, dtype: Any, array: Any) -> Any:
    return array.astype(dtype) if count == 1 else array.astype(dtype) * count


def _on_sums(op: Op, given: list[Operand], dtype: Any, scope: Scope) -> Value:
    """A linear op again, with every float as wide as the sums are."""
    if isinstance(op, Constraint):
        new = Copier().item(op, scope.region)
        assert isinstance(new, Op)
        new.operands, new.results[0].dtype = given, dtype
        scope.region.items.append(new)
        return new.results[0]
    return scope.apply(_widened, (Primitive.of(op), dtype), *given)


def _widened(primitive: Primitive, dtype: Any, *arrays: Any) -> Any:
    def is_float(kind: Any) -> bool:
        return isinstance(kind, np.dtype) and jnp.issubdtype(kind, jnp.floating)

    types = {name: dtype for name, x in primitive.op.params.items() if is_float(x)}
    wide = (x.astype(dtype) if is_float(x.dtype) else x for x in arrays)
    return primitive.bind(*wide, **types)
