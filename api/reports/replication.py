"""Finds the large tensors of which several devices hold the same copy, and says why they do."""

from collections.abc import Iterator
from typing import NamedTuple

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.base.layout import Axes, Layout, group_size, real_axes
from torusplan.planner.base.units import format_seconds
from torusplan.planner.ir.operations import Argument, Constant, Op, Relay, Value
from torusplan.planner.program.planned import Planned


class Copied(NamedTuple):
    """A tensor that is the same along mesh `axes`, and takes `nbytes` of each device.

    `op` is the argument or result that it is, or else the op that makes it.
    """

    op: Op
    value: Value
    layout: Layout
    axes: Axes
    nbytes: int


def copied_tensors(planned: Planned, analysis: Analysis) -> Iterator[Copied]:
    """Every argument, result and stored value that is made with copies, on the devices.

    What a reshard or a transfer makes is left out.
    """
    graph, shape = planned.graph, planned.network.mesh.shape
    delivered = {op.tensor for op in graph.results.values()}
    tensors = [
        *((op, op.tensor) for op in graph.distinct_leaves.values()),
        *(
            (op, value)
            for op in graph.ops
            for value in op.results
            if not isinstance(op, Argument | Relay) and value not in delivered
            if analysis.lifetimes.lives[value].stored
        ),
    ]
    every = real_axes(shape)
    for op, value in tensors:
        layout = planned.program.layout(op, value)
        used = layout.split_axes + layout.partial
        if len(used) < len(every) and value.size > 1 and not value.on_host:
            axes = tuple(axis for axis in every if axis not in used)
            yield Copied(op, value, layout, axes, layout.shard_bytes(value.nbytes, shape))


def why_copied(copied: Copied, planned: Planned, analysis: Analysis) -> str:
    """The first thing that stands in the way of splitting it further, as a sentence."""
    op, value, layout, axes, _ = copied
    shape = planned.network.mesh.shape
    local = layout.shard_shape(value.shape, shape)
    room = [dim for dim, size in enumerate(local) if any(size % shape[x] == 0 for x in axes)]
    for pin in planned.graph.pins_on(op):
        if room and all(pin.dims[dim] is not None for dim in room):
            return f"It is held by {pin.origin}."
    if isinstance(op, Constant) and _is_timetable(op, planned):
        return "It is the pipeline's timetable."
    if isinstance(op, Constant):
        return "The function closes over it. Pass it as an argument."
    if not room:
        sizes = " or ".join(map(str, sorted({shape[axis] for axis in axes})))
        return f"No dimension of its {'x'.join(map(str, local))} shard divides by {sizes}."
    uses = analysis.graph.uses[value] if op.results else []
    for other in (value.producer, *(use.op for use in uses)):
        if not analysis.rules[other].known:
            return f"The {other.description} has no sharding rule."
    if not value.producer.port and not _can_split(value, axes, planned, analysis):
        return f"The {value.producer.description} cannot be split further."
    if not op.results:
        return "Chosen: it fits, and splitting it would save no time."
    return _why_chosen(copied, planned, analysis)


def _why_chosen(copied: Copied, planned: Planned, analysis: Analysis) -> str:
    _, value, _, axes, nbytes = copied
    needed = (planned.program.strategies[x].operands[i] for x, i in analysis.graph.uses[value])
    if all(set(axes) <= set(layout.split_axes) for layout in needed):
        return "Chosen: it fits, and its readers take their slices at no cost."
    seconds = format_seconds(planned.network.seconds("all_gather", nbytes, axes))
    return f"Chosen: it fits, and its readers would have to gather it ({seconds} at this size)."


def _can_split(value: Value, axes: Axes, planned: Planned, analysis: Analysis) -> bool:
    """Whether the op that makes a value has a factor with room for one of these axes."""
    op, shape = value.producer, planned.network.mesh.shape
    factors, given = analysis.rules[op].factors, planned.program.strategies[op].axes
    own = [factor for dim in factors.results[op.results.index(value)] for factor in dim]
    left = [factors.sizes[x] // group_size(given[x] if given else (), shape) for x in own]
    return any(size % shape[axis] == 0 for size in left for axis in axes)


def _is_timetable(constant: Op, planned: Planned) -> bool:
    """The program has no such array of its own."""
    own = (x.params["value"] for x in planned.graph.unstaged.ops if isinstance(x, Constant))
    return not any(x is constant.params["value"] for x in own)
