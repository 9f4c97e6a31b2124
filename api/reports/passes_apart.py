"""Finds, in a plan's program, what waits for the backward pass and what that pass runs again."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.frontend.transfers import is_heavy_item
from torusplan.planner.ir.graph import across_boundary
from torusplan.planner.ir.operations import (
    Argument,
    Constraint,
    Control,
    Leave,
    Op,
    Recall,
    Region,
    Relay,
    Role,
    ToDevice,
    ToHost,
    Value,
    maker_of,
    readers_in,
    values_made,
)
from torusplan.planner.keeping.directions import backward_items
from torusplan.planner.pipelining.layers import is_by_microbatch
from torusplan.planner.program.instructions import Buffer, Program
from torusplan.planner.rules.rule import Work
from torusplan.reports.in_stages import is_buffer, kept_rows, stage_scan

_COPIES = ("reduce_precision", "copy")  # JAX puts the first after each value that a policy saves.


class Waiting(NamedTuple):
    """A buffer that the forward pass leaves for the backward pass.

    Attributes:
        value: What the program computed, of which the buffer may be a stack or a copy.
        scan: The outermost scan that stacks it, if any does; in a pipeline, that of its stage.
        sender: The op that copies it to the host, if any does.
    """

    buffer: Buffer
    value: Value
    scan: Control | None
    sender: Op | None


def waiting_buffers(program: Program, analysis: Analysis) -> list[Waiting]:
    """For each value that waits, the buffer that it has for longest. Arguments are left out."""
    buffers: dict[Value, list[Buffer]] = defaultdict(list)
    for buffer in program.buffers:
        if buffer.host_bytes if buffer.value.on_host else buffer.nbytes:
            buffers[buffer.value].append(buffer)
    regions = [x.region for x in program.root.blocks()]
    found = [
        _traced_back(max(buffers[value], key=lambda x: x.end - x.start), row)
        for value, row in _waiting_values(regions, analysis)
        if value in buffers
    ]
    # A recomputed scan may offload too. What is bound for a result of the program does not wait.
    results = {op.tensor for op in analysis.graph.results.values()}
    hosted = [_traced_back(x, x.value) for x in program.buffers if x.host_bytes]
    known = {None, *(x.sender for x in found)}
    known |= {x.sender for x in hosted if x.buffer.value in results}
    hosted.sort(key=lambda x: x.buffer.host_bytes)
    return [*found, *{x.sender: x for x in hosted if x.sender not in known}.values()]


def _waiting_values(regions: list[Region], analysis: Analysis) -> Collection[tuple[Value, Value]]:
    """Each, with the value that it holds. A pipeline's tables, sums and queues are no such."""
    graph = analysis.graph
    found = [x for region in regions for x in _waiting_in(region, analysis)]
    if not graph.staging:
        return [(x, x) for x in found]
    # What the work before the layers leaves for its gradient is stacked for every microbatch.
    loops = [x for x in graph.root.items if isinstance(x, Control) and is_by_microbatch(x)]
    ports = (port for loop in loops for port in loop.ports if port.role is Role.STACK)
    stacks = {x.leave.tensor: x.results[0].tensor for x in ports if x.leave}
    own = (x for x in found if x not in analysis.constants and not is_buffer(x, graph))
    return ({x: x for x in own} | stacks | kept_rows(graph)).items()


def _waiting_in(region: Region, analysis: Analysis) -> Iterator[Value]:
    late, lives = backward_items(region), analysis.lifetimes.lives
    readers = {op for item in late for op in readers_in(item)}
    wanted: set[Value] = set()
    for item in reversed(region.items if late else []):
        for value in values_made(item):
            for op in (use.op for use in analysis.graph.uses[value]):
                passes_on = isinstance(op, ToDevice | Constraint)
                onward = (x for x in op.results if passes_on or not lives[x].stored)
                if op in readers or not wanted.isdisjoint(onward):
                    wanted.add(value)
    has_turned = False
    for item in analysis.order.items[region]:
        # Forward work that only the backward pass needs may have moved there, and does not wait.
        has_turned = item in late if is_heavy_item(item) else has_turned
        if not (has_turned or item in late or isinstance(item, Argument | ToDevice | Recall)):
            yield from (x for x in values_made(item) if x in wanted and lives[x].stored)


def _traced_back(buffer: Buffer, value: Value) -> Waiting:
    scan, sender = None, None
    while True:
        op, maker = value.producer, maker_of(value)
        if isinstance(op, Leave) and op.port.role is Role.STACK and isinstance(maker, Control):
            value, scan = op.port.results[0].tensor, scan or maker
        elif isinstance(op, Relay | Constraint):
            value, sender = next(op.values())[1], op if isinstance(op, ToHost) else sender
        else:
            return Waiting(buffer, value, stage_scan(op) or scan, sender)


def original_of(value: Value, analysis: Analysis) -> Value:
    """The value that this is a view or a copy of, or the nearest on the way that has a name."""
    while not value.names and (operand := _copied(value.producer, analysis)):
        value = operand
    return value


def names_of(value: Value, analysis: Analysis) -> tuple[str, ...]:
    """Those that `checkpoint_name` gave it, or a view or a copy of it."""
    pending = [original_of(value, analysis)]
    for each in pending:
        if each.names:
            return tuple(map(str, each.names))
        readers = (use.op for use in analysis.graph.uses[each])
        pending += [op.results[0] for op in readers if _copied(op, analysis)]
    return ()


def names_behind(value: Value, others: Collection[Value], analysis: Analysis) -> tuple[str, ...]:
    """Those of the values that light ops make this one from, short of any of `others`."""
    pending, found = [value], set[str]()
    seen = set(pending)
    for each in pending:
        op = each.producer
        found.update(each.names)
        if not (each.names or op.port or analysis.rules[op].work in (Work.MATMUL, Work.OTHER)):
            fresh = {x for _, x in op.values() if x not in others} - seen
            pending += fresh
            seen |= fresh
    return tuple(sorted(map(str, found)))


def _copied(op: Op, analysis: Analysis) -> Value | None:
    operands = [x for _, x in op.values()]
    if op.port or not len(operands) == len(op.results) == 1:
        return None
    is_view = analysis.rules[op].work is Work.VIEW and operands[0].size == op.results[0].size
    return (
        operands[0] if is_view or op.name in _COPIES or isinstance(op, Relay | Constraint) else None
    )


def is_carried(value: Value) -> bool:
    """Whether it is what one trip of a loop gets from the trip before, as a layer's input is."""
    op = value.producer
    return isinstance(op, Argument) and op.port.role is Role.CARRY and bool(op.region.control)


def repeating_scan(op: Op) -> Control | None:
    """The outermost scan of the backward pass that an op is in, or else that of its stage."""
    if scan := stage_scan(op):
        return scan
    found, control = None, op.region.control
    while control:
        found = control if control.kind == "scan" and control.annotations.is_backward else found
        control = control.region.control
    return found


def first_on_host(value: Value) -> Op:
    """The argument or the transfer by which a value came to be in host memory."""
    op = value.producer
    while feeders := [op] if isinstance(op, Constraint) else across_boundary(op):
        op = next(feeders[0].values())[1].producer
    return op
