"""Reads and writes one row of each stage's own part of a buffer.

A row that `is_kept` for the backward pass costs what a scan's does: its maker's write and its
reader's read. Any other, such as a layer's weights in every tick, is priced as a copy.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from torusplan.planner.ir.operations import AddRow, Op, PutRow, TakeRow
from torusplan.planner.rules.rule import Rule, RuleMaker, Shard, Work, by_position, make_rule

_NONE = 1e-12  # As a share of what is read or written, which is divided by.


def _taken(buffer: Any, numbers: Any) -> Any:
    if len(numbers) == 1:
        return lax.dynamic_slice_in_dim(buffer, numbers[0], 1, allow_negative_indices=False)
    return buffer[_positions(buffer, numbers)]


def _put(buffer: Any, rows: Any, numbers: Any) -> Any:
    if len(numbers) == 1:
        return lax.dynamic_update_slice_in_dim(
            buffer, rows, numbers[0], 0, allow_negative_indices=False
        )
    return buffer.at[_positions(buffer, numbers)].set(rows)


def _added(buffer: Any, rows: Any, numbers: Any) -> Any:
    """Not by multiplying with a mask, since an idle stage's rows may hold anything."""
    counts = lax.broadcast_in_dim(numbers >= 0, rows.shape, (0,))
    numbers, rows = jnp.maximum(numbers, 0), rows.astype(buffer.dtype)
    return _put(buffer, _taken(buffer, numbers) + jnp.where(counts, rows, 0), numbers)


def _positions(buffer: Any, numbers: Any) -> Any:
    return numbers + jnp.arange(0, len(buffer), len(buffer) // len(numbers), dtype=numbers.dtype)


def _take(op: Op) -> Rule:
    def local(shard: Shard) -> Any:
        return _taken(*shard.operands)

    work = Work.VIEW if op.params.get("is_kept") else Work.LOOP
    return make_rule(op, *by_position(op), work, local=local, touches=2)


def _write(op: Op) -> Rule:
    adds, (buffer, rows, _) = isinstance(op, AddRow), op.operands
    share = rows.shape[0] / buffer.shape[0]
    shares = {0: share if adds else _NONE, 3: share}
    shares = dict.fromkeys(range(4), _NONE) if op.params.get("is_kept") else shares
    return make_rule(
        op,
        *by_position(op),
        Work.OTHER,
        adds * share * op.results[0].size,
        linear=[(0, 1)] * adds,
        local=lambda shard: (_added if adds else _put)(*shard.operands),
        read_shares=lambda _: shares,
    )


RULES: dict[type[Op], RuleMaker] = {TakeRow: _take, PutRow: _write, AddRow: _write}
