"""Differences between the JAX releases that torusplan supports."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. JAX 0.10 has an open and a closed class; later ones have one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def threefry_partitionable(context: Any) -> bool:
    """The setting that an equation was traced under. Only JAX 0.10 has it as an attribute."""
    with context.manager:
        return bool(jax.threefry_partitionable.value)


def is_recomputation(eqn: Any) -> bool:
    """Whether an equation is forward work that a checkpoint does again in the backward pass."""
    return "rematted_computation" in str(eqn.source_info.name_stack)
