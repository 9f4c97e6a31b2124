"""The sharding rule of every op. Each module has a table from an op's kind to its rule."""

from collections.abc import Hashable, Iterable

from torusplan.planner.ir.operations import Op
from torusplan.planner.ir.small_values import constant_of
from torusplan.planner.rules import (
    contractions,
    cudnn,
    cuts_and_joins,
    elementwise,
    generators,
    indexing,
    manual,
    matrices,
    opaque,
    pallas_calls,
    partitioned,
    pooling,
    reductions,
    selections,
    shapes,
    stage_rows,
    wrapped,
)
from torusplan.planner.rules.rule import Rule, RuleMaker

_FAMILIES = (
    contractions,
    cudnn,
    cuts_and_joins,
    elementwise,
    generators,
    indexing,
    manual,
    matrices,
    opaque,
    pallas_calls,
    partitioned,
    pooling,
    reductions,
    selections,
    shapes,
    stage_rows,
    wrapped,
)
RULES: dict[str | type[Op], RuleMaker] = {
    key: maker for family in _FAMILIES for key, maker in family.RULES.items()
}
"""By the name of a primitive, or by the class of one of the planner's own ops."""

_MOVING = ("slice", "pad", "concatenate", "roll", *shapes.RULES)
LIGHT = frozenset({"iota", "broadcast_in_dim", *elementwise.ELEMENTWISE, *_MOVING})
"""The primitives that make each element by itself, or only move elements."""


def rules_for(ops: Iterable[Op]) -> dict[Op, Rule]:
    """The rule of each op. Ops with one signature share one."""
    shared: dict[Hashable, Rule] = {}
    rules = {}
    for op in ops:
        key: Hashable = op if op.signature is None else op.signature
        if op.name == "pallas_call":  # Its cost may depend on a constant mask.
            key = key, *(x if x is None else x.tobytes() for x in map(constant_of, op.operands))
        if key not in shared:
            shared[key] = RULES.get(op.name if type(op) is Op else type(op), opaque.replicated)(op)
        rules[op] = shared[key]
    return rules
