"""`microbatched`: runs a function on parts of its batch, in a number that a plan may choose."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.places import user_line
from torusplan.planner.base.validation import checked_argnums, checked_count
from torusplan.planner.ir.jaxprs import equations

Counts = tuple[int, ...]
"""For the calls that leave it to the plan, by how deep they lie in one another. The rest have 1."""

LOOP_SCOPE = "over_microbatches"
"""The `named_scope` of the scan that adds up their results."""

_MARK = "torusplan_microbatches"


class Choice(NamedTuple):
    """The counts that a plan is being traced with, and how many such calls are open."""

    counts: Counts
    depth: int = 0


choosing = jax.make_user_context(default_value=None)
"""A `Choice` while a plan is traced, and otherwise None. JAX's trace caches heed it."""


class OpenCall(NamedTuple):
    """A call that left its count to the plan."""

    depth: int
    parts: int
    rows: int
    source: str
    axis: int = 0


def microbatched(
    fn: Callable[..., Any], argnums: int | Sequence[int], count: int | None = None
) -> Callable[..., Any]:
    """Wrap `fn` to return the mean of its results over equal parts of a batch, one part at a time.

    That is the result for the whole batch if `fn` is itself a mean over rows that do not affect
    each other, as a mean loss and its gradient are. It is not so for a sum, for a mean over only
    the unmasked tokens unless each part has as many, or for batch normalisation, contrastive
    losses and the balancing losses of experts.

    Args:
        fn: Returns a tree of numbers. Integers and booleans come back as floats, for any count.
        argnums: The positional arguments whose arrays are cut along their first dimension, into
            runs of consecutive rows. Every part gets the other arguments whole, random keys too.
        count: How many parts. By default `plan_sharding` chooses, and outside a plan it is 1.

    Example:
        `loss, grads = microbatched(jax.value_and_grad(loss_fn), argnums=1)(params, batch)`
    """
    return _in_parts(fn, argnums, count, 0, lambda function: function)


def chunked(
    fn: Callable[..., Any], argnums: int | Sequence[int], count: int | None, axis: int
) -> Callable[..., Any]:
    """`microbatched` along any dimension. Of several parts, each is a `jax.checkpoint`."""
    return _in_parts(fn, argnums, count, axis, jax.checkpoint)


def _in_parts(
    fn: Callable[..., Any],
    argnums: int | Sequence[int],
    count: int | None,
    axis: int,
    around: Callable[..., Any],
) -> Callable[..., Any]:
    if not callable(fn):
        raise InvalidTypeError(f"microbatched needs a function, got {fn!r:.100}")
    fixed = None if count is None else checked_count(count, "the count of microbatches")

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        batch = {i: args[i] for i in checked_argnums("argnums", argnums, len(args))}
        rows = _rows(batch, fixed, axis)

        def on_part(part: dict[int, Any]) -> Any:
            return fn(*(part.get(i, x) for i, x in enumerate(args)), **kwargs)

        def mean(batch: Any, parts: int) -> Any:
            return _mean_over(on_part if parts == 1 else around(on_part), batch, parts, axis)

        if fixed or (choice := choosing.value) is None:
            return mean(batch, fixed or 1)
        counts, depth = choice
        parts = math.gcd(rows, *counts[depth : depth + 1] or [1])
        # In the jaxpr, the mark outlasts the caches that skip this function on a second trace.
        mark = f"{_MARK} {depth} {parts} {rows} {axis}"
        with choosing(Choice(counts, depth + 1)):
            return mean(jax.tree.map(lambda x: checkpoint_name(x, mark), batch), parts)

    return wrapper


def is_mark(name: object) -> bool:
    """Whether a `checkpoint_name` is one of this module's."""
    return str(name).startswith(_MARK)


def open_calls(jaxpr: Any) -> list[OpenCall]:
    """The distinct ones in a trace."""
    found = []
    for eqn, _ in equations(jaxpr, lambda x: is_mark(x.params.get("name"))):
        depth, count, rows, axis = map(int, eqn.params["name"].split()[1:])
        source = user_line(eqn.source_info.traceback)
        found.append(OpenCall(depth, count, rows, source or "unknown", axis))
    return list(dict.fromkeys(found))


def _rows(batch: dict[int, Any], count: int | None, axis: int) -> int:
    leaves = jax.tree.leaves_with_path(batch)
    shapes = {f"argument {jax.tree_util.keystr(path)}": jnp.shape(x) for path, x in leaves}
    firsts = {
        shape[axis : axis + 1]: f"{name} has the shape {shape}" for name, shape in shapes.items()
    }
    if len(firsts) != 1 or () in firsts or (0,) in firsts:
        raise InvalidValueError(
            "microbatched cuts arrays that all have the same number of rows, but "
            f"{' and '.join(firsts.values()) or 'argnums names no array'}: list only the batch in "
            "argnums"
        )
    ((rows,),) = firsts
    if count and rows % count:
        raise InvalidValueError(
            f"{count} microbatches do not divide a batch of {rows} rows: use a count that does, "
            "or leave it to the planner"
        )
    return int(rows)


def _mean_over(function: Callable[[Any], Any], batch: Any, count: int, axis: int) -> Any:
    if count == 1:
        return jax.tree.map(lambda x: jnp.asarray(x, _mean_type(x)), function(batch))

    def cut(x: Any) -> Any:
        before, (rows, *after) = x.shape[:axis], x.shape[axis:]
        return jnp.moveaxis(x.reshape(*before, count, rows // count, *after), axis, 0)

    parts = jax.tree.map(cut, batch)
    once = jax.jit(function)  # So that finding its types and looping over it share one trace.
    types = jax.eval_shape(once, jax.tree.map(lambda x: x[0], parts))

    def add(totals: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), totals, once(part)), None

    def zeros(like: Any) -> Any:
        dtype = _mean_type(like)
        return jnp.zeros_like(like, dtype if dtype.itemsize >= 4 else jnp.float32)

    with contextlib.nullcontext() if axis else jax.named_scope(LOOP_SCOPE):
        totals, _ = jax.lax.scan(add, jax.tree.map(zeros, types), parts)
    return jax.tree.map(lambda x, like: (x / count).astype(_mean_type(like)), totals, types)


def _mean_type(result: Any) -> Any:
    dtype = jax.typeof(result).dtype
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
        raise InvalidTypeError(
            f"microbatched takes the mean of each result, but one is of the type {dtype}: make "
            "that one outside the function"
        )
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)
