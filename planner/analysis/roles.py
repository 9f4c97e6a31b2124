"""Tells a program's batch from its weights, which the baselines need and the search does not."""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.ir.graph import across_boundary
from torusplan.planner.ir.operations import Argument, Enter, Op, Role, TakeRow, Value
from torusplan.planner.rules.rule import Work


def batch_leaves(analysis: Analysis) -> list[Op]:
    """The leaves of each argument that all start with the batch's size.

    That size is taken from the argument, other than state, whose first dimension is soonest
    carried through a matrix product; among equals, from the last. Another argument of that size
    counts if its rows line up with those, or if it holds whole numbers, as labels do.
    """
    trees: dict[str, list[Op]] = {}
    for path, op in analysis.graph.arguments.items():
        if op.tensor.shape:
            trees.setdefault(path.partition("/")[0], []).append(op)
    uniform = [ops for ops in trees.values() if len({op.tensor.shape[0] for op in ops}) == 1]
    inputs = [op for ops in uniform for op in ops if op.port and op.port.role is not Role.CARRY]
    if not inputs:
        return []
    first = min(reversed(inputs), key=lambda op: carried_at(op.results[0], analysis))
    alike = [ops for ops in uniform if ops[0].tensor.shape[0] == first.tensor.shape[0]]
    (own,) = (ops for ops in alike if first in ops)
    rows = _lined_up(batch_dims(own, analysis), analysis) if len(alike) > 1 else {}

    def is_batch(op: Op) -> bool:
        is_label = op in inputs and jnp.issubdtype(op.tensor.dtype, jnp.integer)
        return op is first or is_label or 0 in rows.get(op.tensor, ())

    return [op for ops in alike if any(map(is_batch, ops)) for op in ops]


def state_by_row(batch: Sequence[Op], analysis: Analysis) -> dict[Op, int]:
    """The state that has a part for each row, as a cache does, with that dimension."""
    sizes = {op.tensor.shape[0] for op in batch} - {1}
    state = (x for x in analysis.graph.arguments.values() if x.port and x.port.role is Role.CARRY)
    others = (op for op in state if op not in batch)
    if not (alike := [op for op in others if sizes.intersection(op.tensor.shape)]):
        return {}
    if all(math.isinf(carried_at(op.results[0], analysis)) for op in batch):
        return {}  # What a product sums over is no batch.
    rows = _lined_up(batch_dims(batch, analysis), analysis)
    found = {
        op: [d for d in rows.get(op.tensor, ()) if op.tensor.shape[d] in sizes] for op in alike
    }
    return {op: min(dims) for op, dims in found.items() if dims}


def _lined_up(dims: dict[Value, set[int]], analysis: Analysis) -> dict[Value, set[int]]:
    """These dimensions, and those of earlier values that some op pairs with them."""
    for op in reversed(analysis.graph.ops):
        if port := op.port:
            shift = (port.role is Role.SLICE) - (port.role is Role.STACK)
            after = {dim + shift for x in op.results for dim in dims.get(x, ())} - {-1}
            for feeder in across_boundary(op):
                dims.setdefault(feeder.tensor, set()).update(after)
            continue
        operands, results = analysis.rules[op].factors[:2]
        tensors = [
            *((x, operands[i]) for i, x in op.values()),
            *zip(op.results, results, strict=True),
        ]
        rows = {factor for x, own in tensors for dim in dims.get(x, ()) for factor in own[dim][:1]}
        for x, own in tensors if rows else ():
            dims.setdefault(x, set()).update(
                i for i, dim in enumerate(own) if rows.intersection(dim)
            )
    return dims


def carried_at(leaf: Value, analysis: Analysis, dim: int = 0) -> float:
    """When the first matrix product that a dimension reaches runs; `inf` if it sums over that."""
    reached: list[tuple[int, bool]] = []
    pending, seen = [(leaf, dim)], {leaf}
    while pending:
        value, dim = pending.pop()
        for op, position in analysis.graph.uses[value]:
            rule = analysis.rules[op]
            if op.port:
                inner = op.port.arguments if isinstance(op, Enter) else []
                row = dim - (op.port.role is Role.SLICE)
                onward = [(x.results[0], row) for x in inner if row >= 0]
            else:
                rows = set(rule.factors.operands[position][dim][:1])
                results = zip(op.results, rule.factors.results, strict=True)
                onward = [
                    (x, i) for x, dims in results for i, own in enumerate(dims) if rows & {*own}
                ]
            if rule.work is Work.MATMUL:
                reached.append((analysis.order.times[op], bool(onward)))
            else:
                pending += [(x, i) for x, i in onward if x not in seen]
                seen.update(x for x, _ in onward)
    time, is_carried = min(reached, default=(0, False))
    return time if is_carried else math.inf


def made_from(leaves: Iterable[Op], analysis: Analysis) -> set[Value]:
    """The values that light ops make from these arguments alone."""
    found = {op.results[0] for op in leaves}
    for op in analysis.graph.ops:
        if isinstance(op, Argument) and op.port.role is not Role.CARRY:
            made = op.port.enter is not None and op.port.enter.tensor in found
        else:
            values = [value for _, value in op.values()][: 1 if isinstance(op, TakeRow) else None]
            light = analysis.rules[op].work is not Work.MATMUL
            made = bool(values) and light and found.issuperset(values)
        found.update(op.results if made else ())
    return found


def batch_dims(batch: Iterable[Op], analysis: Analysis, along: int = 0) -> dict[Value, set[int]]:
    """The dimensions of each value that dimension `along` of these arguments runs along."""
    found = {op.results[0]: {along} for op in batch}
    for op in analysis.graph.ops:
        if port := op.port:
            shift = (port.role is Role.STACK) - (port.role is Role.SLICE)
            before = {dim for x in across_boundary(op) for dim in found.get(x.tensor, ())}
            made = [{dim + shift for dim in before} - {-1} for _ in op.results]
        else:
            operands, results = analysis.rules[op].factors[:2]
            rows = {f for i, x in op.values() for dim in found.get(x, ()) for f in operands[i][dim]}
            made = [{i for i, dim in enumerate(dims) if rows.intersection(dim)} for dims in results]
        found.update((x, dims) for x, dims in zip(op.results, made, strict=True) if dims)
    return found
