"""Refuses a program that is too large to plan."""

from typing import Any

from jax.extend.core import jaxprs_in_params

from torusplan.planner.compat import open_jaxpr
from torusplan.planner.errors import InvalidValueError
from torusplan.planner.graph.ir import Region
from torusplan.planner.units import format_bytes

_MOST_OPS = 1_000_000
_MOST_BYTES = 2**60  # So that sums of buffers stay within 64 bits.


def check_length(jaxpr: Any) -> None:
    """Count each call's ops wherever it is made, and a loop's once."""
    count = _count(jaxpr, {})
    if count > _MOST_OPS:
        raise InvalidValueError(
            f"the program has {count:,} ops, and at most {_MOST_OPS:,} can be planned: run its "
            "repeated layers or steps under lax.scan"
        )


def check_bytes(root: Region) -> None:
    """Add up every array that the program makes."""
    values = [value for op in root.ops() for value in op.results]
    total = sum(value.nbytes for value in values)
    if total > _MOST_BYTES:
        largest = max(values, key=lambda value: value.nbytes)
        raise InvalidValueError(
            f"the program's arrays total {format_bytes(total)}, but the limit is "
            f"{format_bytes(_MOST_BYTES)}. The largest is {largest}, from "
            f"{largest.producer.source}: use a smaller batch or length"
        )


def _count(closed: Any, known: dict[int, int]) -> int:
    jaxpr = open_jaxpr(closed)[0]
    if id(jaxpr) not in known:
        inner = sum(_count(x, known) for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
        known[id(jaxpr)] = len(jaxpr.eqns) + inner
    return known[id(jaxpr)]
