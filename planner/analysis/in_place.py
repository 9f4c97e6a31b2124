"""Decides whether a fusion group can write its result over a value that it reads."""

from collections.abc import Callable

from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import Constraint, Op, PutRow, Value
from torusplan.planner.rules.elementwise import ELEMENTWISE

_SAME_ORDER = ELEMENTWISE | {"mulhi", "squeeze", "layout_constraint", "broadcast_in_dim"}


def is_update(op: Op) -> bool:
    """Whether an op's result is its first operand with some elements changed."""
    return isinstance(op, PutRow) or op.name.startswith(("dynamic_update_slice", "scatter"))


def can_overwrite(root: Op, value: Value, graph: Graph, runs_in_root: Callable[[Op], bool]) -> bool:
    """Whether each element of `value` is read only to make the result's element in its place.

    An op that reads any other element, as a roll or a transpose does, would find it overwritten.
    `runs_in_root` tells which ops are part of the root's loop.
    """
    if value.nbytes != root.results[0].nbytes:
        return False
    waiting, seen = [value], {value}
    while waiting:
        for op, position in graph.uses[read := waiting.pop()]:
            if op is root and is_update(root):
                if position:
                    return False
            elif runs_in_root(op):
                if not keeps_order(op, read):
                    return False
                if op is not root and op.results[0] not in seen:
                    seen.add(op.results[0])
                    waiting.append(op.results[0])
    return True


def keeps_order(op: Op, operand: Value) -> bool:
    """Whether an op makes each element of its result from the element of `operand` in its place."""
    if len(op.results) != 1 or op.results[0].size != operand.size:
        return False
    if op.name == "reshape":
        return op.params["dimensions"] is None
    if op.name == "transpose":  # Moving only dimensions of length 1 moves no element.
        moved = [dim for dim in op.params["permutation"] if operand.shape[dim] > 1]
        return moved == sorted(moved)
    return isinstance(op, Constraint) or op.name in _SAME_ORDER
