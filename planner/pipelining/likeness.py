"""Numbers items so that two with the same number do the same to their operands."""

from collections.abc import Hashable
from typing import Any

import jax

from torusplan.planner.frontend.meaning import meaning
from torusplan.planner.ir.jaxprs import contains
from torusplan.planner.ir.kernel import kernel_p
from torusplan.planner.ir.listing import as_text
from torusplan.planner.ir.operations import (
    Constant,
    Constraint,
    Control,
    Item,
    Op,
    Relay,
    ShardMap,
    Value,
)
from torusplan.planner.rules.opaque import CALLBACKS

_MADE_PER_CALL = ("pallas_call", kernel_p.name)  # Their parameters are equal only to themselves.


class Likeness:
    """Literals count as operands, even inside a control, so their values may differ."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, int] = {}
        self._numbers: dict[Item, int] = {}

    def __getitem__(self, item: Item) -> int:
        if item not in self._numbers:
            key = self._of_control(item) if isinstance(item, Control) else _of_op(item)
            self._numbers[item] = self._keys.setdefault(key, len(self._keys))
        return self._numbers[item]

    def _of_control(self, control: Control) -> Hashable:
        places: dict[Hashable, int] = {}

        def place(part: Hashable) -> int:
            return places.setdefault(part, len(places))

        key: list[Hashable] = []
        for op in control.ops():
            read = () if op.region is control.region else op.operands
            wiring = [place(x) if isinstance(x, Value) else None for x in read]
            key.append((self[op], *wiring, *map(place, (op.region, op.port, *op.results))))
        for each in (control, *(x for body in control.bodies for x in body.controls())):
            params = dict(each.params)
            guarded = [places.get(port) for port in params.pop("behind_barrier", ())]
            key.append((each.kind, as_text(params), *guarded))
        return tuple(key)


def _of_op(op: Op) -> Hashable:
    if op.signature is not None and op.name not in _MADE_PER_CALL:
        return op.signature, op.annotations.compute_type
    types = tuple((x.shape, x.dtype) for x in (*op.operands, *op.results))
    return op.name, types, _settings(op)


def _settings(op: Op) -> Hashable:
    if op.has_effects or isinstance(op, ShardMap):
        return None  # Their layers are refused, but must be found for the refusal to name them.
    if op.port:
        return op.port.role
    if isinstance(op, Constraint):
        return op.states.dims
    if isinstance(op, Relay):
        return op.waits
    if isinstance(op, Constant) or op.name == "pallas_call":
        return as_text(op.params)
    if kernel := op.params.get("kernel"):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.operands]
        jaxpr = jax.make_jaxpr(kernel.function)(*types)
        if not contains(jaxpr, lambda eqn: eqn.primitive.name in CALLBACKS):
            return as_text(kernel), meaning(jaxpr, [x.dtype for x in types])
    return tuple((name, _hashable(x)) for name, x in op.params.items())


def _hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return (value,)
