"""What each op and value of a graph takes of one device, for choosing what to keep."""

from collections import defaultdict

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.base.layout import group_size
from torusplan.planner.hardware.compiler import heap_share
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.ir.operations import Control, Item, Op, Value
from torusplan.planner.program.planned import Planned
from torusplan.planner.rules.rule import Work
from torusplan.planner.search.roofline import Roofline

_LIGHT = (Work.VIEW, Work.LOOP, Work.NONE)


class Rates:
    """They are those of an even split, until they `learn` a plan's."""

    def __init__(self, analysis: Analysis, machine: Machine) -> None:
        self.analysis, self.machine = analysis, machine
        self.heap_share = heap_share(machine)
        self.bandwidth = machine.device_memory_bandwidth * machine.memory_efficiency
        self._roofline = Roofline(analysis, machine)
        self._seconds: dict[int, float] = {}
        self._sending: dict[int, float] = {}
        self._parts: dict[int, int] = defaultdict(int)

    def learn(self, plan: Planned, analysis: Analysis) -> None:
        """Take the figures of a plan for a rewritten form of the graph, which has this analysis."""
        computes = plan.program.computes()
        self._seconds = {x.op.origin: x.seconds / _stages_in(x.op, plan) for x in computes}
        for buffer in plan.program.buffers:
            axes, origin = buffer.layout.split_axes, buffer.value.producer.origin
            if buffer.value.size == max(x.size for x in buffer.value.producer.results):
                parts = group_size(axes + buffer.layout.partial, plan.network.mesh.shape)
                self._parts[origin] = max(self._parts[origin], parts)
        self._sending = _sending_seconds(plan, analysis.hideable.opening)

    def nbytes(self, value: Value) -> float:
        """One device's share, in the most split layout that the value has."""
        return value.nbytes / (self._parts.get(value.producer.id) or self.machine.num_devices)

    def is_light(self, op: Op) -> bool:
        """Whether an op is fused with others, which decide its memory traffic."""
        return self.analysis.rules[op].work in _LIGHT

    def arithmetic_seconds(self, op: Op) -> float:
        """That of a light op, split evenly. It shows only where it outlasts the op's traffic."""
        machine = self.machine
        return self.analysis.rules[op].flops / machine.device_vector_flops / machine.num_devices

    def seconds(self, item: Item) -> float:
        """One run of an item's heavy ops, and of the collectives that its results need."""
        ops = item.ops() if isinstance(item, Control) else [item]
        total = sum(op.region.count * self._op_seconds(op) for op in ops)
        return total / max(1, item.region.count)

    def _op_seconds(self, op: Op) -> float:
        sending = self._sending.get(op.id, 0.0)
        if self.is_light(op):
            return sending
        return sending + (self._seconds.get(op.id) or self._roofline.even_seconds(op))


def _stages_in(op: Op, plan: Planned) -> int:
    """For how many runs of its origin one run of an op stands."""
    staging = plan.graph.staging
    is_staged = staging is not None and not staging.values.isdisjoint(op.results)
    return staging.timetable.stages.size if staging and is_staged else 1


def _sending_seconds(plan: Planned, shared: set[Value]) -> dict[int, float]:
    """By origin. What is `shared` with the backward pass, as a weight's gather is, is left out."""
    by_op: dict[Op, float] = defaultdict(float)
    for each in plan.collectives:
        op = plan.graph.ops[each.op]
        if not op.port and shared.isdisjoint(op.results):
            by_op[op] += each.seconds / max(1, op.region.count) / _stages_in(op, plan)
    found: dict[int, float] = {}
    for op, seconds in by_op.items():
        found[op.origin] = max(found.get(op.origin, 0.0), seconds)
    return found
