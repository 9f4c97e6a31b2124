"""Refuses a program that is too long to plan, before any of it is loaded."""

from typing import Any

from torusplan.planner.compat import open_jaxpr
from torusplan.planner.errors import InvalidValueError

_MOST_OPS = 1_000_000


def check_size(jaxpr: Any) -> None:
    """Count each call's ops wherever it is made, and a loop's once."""
    count = _count(jaxpr, {})
    if count > _MOST_OPS:
        raise InvalidValueError(
            f"the program has {count:,} ops, and at most {_MOST_OPS:,} can be planned: run its "
            "repeated layers or steps under lax.scan"
        )


def _count(closed: Any, known: dict[int, int]) -> int:
    jaxpr = open_jaxpr(closed)[0]
    if id(jaxpr) not in known:
        values = (value for eqn in jaxpr.eqns for value in eqn.params.values())
        parts = (x for value in values for x in (value if type(value) is tuple else [value]))
        inner = sum(_count(x, known) for x in parts if hasattr(x, "eqns"))
        known[id(jaxpr)] = len(jaxpr.eqns) + inner
    return known[id(jaxpr)]
