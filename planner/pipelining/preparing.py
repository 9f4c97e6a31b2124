"""Gives a program the form that schedules and stages both start from."""

import contextlib
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from torusplan.planner.frontend.builder import Builder
from torusplan.planner.ir.graph import Graph, to_networkx
from torusplan.planner.ir.operations import Control, Enter, Op, Role, Value, values_read
from torusplan.planner.ir.stages import Stages
from torusplan.planner.keeping.editing import editable, finished, substitute
from torusplan.planner.pipelining.layers import (
    Layers,
    entering,
    flops_of,
    microbatch_loop,
    ports_of,
)
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.rolling import roll_layers
from torusplan.planner.pipelining.scopes import Scope

_MOST_OF_IT = 0.5  # Of a microbatch's arithmetic.


def prepared(graph: Graph, stages: Stages) -> Graph:
    """The same program with its layers under scans, marked to run in these stages.

    Raises:
        ObstacleError: It has no stack of layers in a loop over microbatches.
    """
    root = editable(graph)
    _narrow_early(_scanned(microbatch_loop(root)))
    new = finished(root, graph)
    for op in new.ops:
        op.origin = -1
    return replace(new, stages=stages)


def _scanned(loop: Control) -> Layers:
    """Unrolled layers are rolled, unless a scan does most of the work already."""
    try:
        found = Layers(loop)
    except ObstacleError:
        return _rolled(loop)
    if flops_of(*found.scans) < _MOST_OF_IT * flops_of(loop):
        with contextlib.suppress(ObstacleError):
            roll_layers(loop.bodies[0])
    return Layers(loop)


def _rolled(loop: Control) -> Layers:
    (body,) = loop.bodies
    try:
        roll_layers(body)
    except ObstacleError:
        inner = [x for x in body.items if isinstance(x, Control) and x.kind in ("scan", "while")]
        if flops_of(*inner) <= _MOST_OF_IT * flops_of(loop):
            raise
        raise ObstacleError(
            f"the loop at {inner[0].source} is not a lax.scan that carries a microbatch and whose "
            "xs are the layers' weights"
        ) from None
    return Layers(loop)


def _narrow_early(layers: Layers) -> None:
    """Weights that the layers only read in a narrower type are cast once, not in every tick."""
    body, stacks = layers.body, dict[Value, list[Op]]()
    for port in (x for scan in layers.scans for x in ports_of(scan, Role.SLICE)):
        if port.enter and entering(port) in layers.steady:
            stacks.setdefault(entering(port), []).append(port.enter)
    dag = to_networkx(body)
    for whole, enters in stacks.items():
        rows, readers = list[Value](), list(enters)
        for op in readers:
            if isinstance(op, Enter) and op.port.role is not Role.CARRY:
                rows += [x.tensor for x in op.port.arguments]
                readers += [x for argument in op.port.arguments for x in dag[argument]]
        casts = [x for x in readers if not isinstance(x, Enter) or x.port.role is Role.CARRY]
        if (dtype := _narrower(whole, casts)) is None:
            continue
        first = next(i for i, item in enumerate(body.items) if whole in values_read(item))
        body.items, later = body.items[:first], body.items[first:]
        narrow = Scope(Builder(body), casts[0].source).apply(_cast, [dtype], whole)
        body.items += later
        for op in enters:
            op.operands = [narrow]
        for row in rows:
            row.dtype = dtype
        for op in casts:
            substitute(op.region.items, {op.results[0]: next(op.values())[1]})


def _narrower(whole: Value, readers: list[Op]) -> Any:
    """The one narrower float that all the readers cast it to, if there is one."""
    types = {x.results[0].dtype if x.name == "convert_element_type" else None for x in readers}
    dtype = types.pop() if len(types) == 1 else None
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        return None
    return dtype if dtype.itemsize < whole.dtype.itemsize else None


def _cast(dtype: Any, array: Any) -> Any:
    return array.astype(dtype)
