"""Says in the field's words what a plan uses each mesh axis for."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.analysis.roles import batch_dims, batch_leaves, made_from
from torusplan.planner.base.layout import Shape, real_axes
from torusplan.planner.ir.operations import Op, ShardMap, Value
from torusplan.planner.program.instructions import Compute, Program
from torusplan.planner.rules.rule import Work
from torusplan.reports.in_stages import stage_weights

DATA, FSDP, ZERO = "data parallel", "FSDP", "data parallel with split optimizer state"
SEQUENCE, TENSOR, EXPERT = "sequence parallel", "tensor parallel", "expert parallel"
SPLIT, MANUAL, REPLICATED = "split work", "manual", "replicated"
PIPELINE = "pipeline stages"


class AxisUse(NamedTuple):
    """What one mesh axis does.

    Attributes:
        shares: For each kind of parallelism, its share of the arithmetic, the largest first.
        weights_split: The share of the weights' bytes that are stored split over the axis.
    """

    shares: dict[str, float]
    weights_split: float


def axis_uses(
    program: Program, analysis: Analysis, mesh_shape: Shape, forms: Mapping[Value, str]
) -> dict[int, AxisUse]:
    """Judge each axis by the products with a weight; in a program with none, by all its ops.

    `forms` gives the argument that a value is a form of.
    """
    arguments, batch = analysis.graph.arguments, set(batch_leaves(analysis))
    state = [op for op in arguments.values() if op not in batch]
    staging, layers = analysis.graph.staging, stage_weights(analysis.graph)
    from_state, rows = made_from([*state, *layers], analysis), batch_dims(batch, analysis)
    working = [x for x in program.computes() if x.rule.flops * x.op.region.count]
    products = {x: i for x in working if (i := _weight_position(x, from_state)) is not None}
    operands = (x.op.operands[i] for x, i in products.items())
    weights = {arguments[forms[x]] for x in operands if isinstance(x, Value) and x in forms}
    weights.update(op for own in layers.values() for op in own)
    shapes = {op.tensor.shape for op in weights}
    moments = [op for op in state if op not in weights and op.tensor.shape in shapes]

    parts = staging.timetable.microbatches if staging else 1
    if any(op.tensor.shape[0] == parts for op in batch):  # One example has no rows to split.
        rows = {value: set() for op in analysis.graph.ops for value in op.results}
    uses = {}
    for axis in real_axes(mesh_shape):
        weights_split = _share_split(weights, axis, program)
        is_zero = _share_split(moments, axis, program) > 0.5
        data = FSDP if weights_split >= 0.5 else ZERO if is_zero else DATA
        flops: Counter[str] = Counter()
        for compute in products or working:
            kind = _kind(compute, axis, products.get(compute), rows)
            flops[data if kind == DATA else kind] += (
                int(compute.rule.flops) * compute.op.region.count
            )
        total = flops.total()
        shares = {kind: n / total for kind, n in flops.most_common()} if total else {}
        is_stages = staging and axis == staging.timetable.stages.axis
        uses[axis] = AxisUse({PIPELINE: 1.0} if is_stages else shares, weights_split)
    return uses


def _weight_position(compute: Compute, from_state: Collection[Value]) -> int | None:
    """Which operand of a matrix product is a weight, if just one is."""
    if compute.rule.work is not Work.MATMUL or len(compute.op.operands) < 2:
        return None
    found = [position for position, value in compute.op.values() if value in from_state]
    return found[0] if len(found) == 1 else None


def _kind(compute: Compute, axis: int, weight: int | None, rows: Mapping[Value, set[int]]) -> str:
    if isinstance(compute.op, ShardMap):
        return MANUAL
    factor = next((i for i, axes in enumerate(compute.strategy.axes) if axis in axes), None)
    if factor is None:
        return REPLICATED
    operands, results = compute.rule.factors[:2]
    for position, value in compute.op.values():
        if any(factor in operands[position][dim] for dim in rows.get(value, ())):
            return DATA
    if weight is None:
        return SPLIT
    carriers = [any(factor in dim for dim in dims) for dims in (*operands, *results)]
    if not carriers[weight]:
        return SEQUENCE if any(value in rows for _, value in compute.op.values()) else DATA
    return EXPERT if all(carriers) and compute.op.name == "dot_general" else TENSOR


def _share_split(leaves: Collection[Op], axis: int, program: Program) -> float:
    sizes = [(op.results[0].nbytes, program.layout(op, op.results[0])) for op in leaves]
    split = sum(nbytes for nbytes, layout in sizes if axis in layout.split_axes)
    return split / max(1, sum(nbytes for nbytes, _ in sizes))
