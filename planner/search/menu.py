"""The choices of what to keep, recompute and offload, as more nodes for the solver.

Each stretch is a node, and so is each group of alike arguments. An option's memory counts from the
forward pass to the backward pass, beside whatever else the program holds at those times.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torusplan.planner.analysis.analyser import Analysis, analyse
from torusplan.planner.analysis.roles import batch_leaves
from torusplan.planner.frontend.transfers import can_offload
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import Control, Op, values_made
from torusplan.planner.keeping.rewrite import rewritten
from torusplan.planner.keeping.schedule import STRAIGHT, Policy, Schedule
from torusplan.planner.keeping.stretches import Stretch
from torusplan.planner.keeping.unrepeat import unrepeated
from torusplan.planner.pipelining.holding import stretches_of
from torusplan.planner.pipelining.staging import staged
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.options import Option, StretchOptions, leaf_options
from torusplan.planner.search.rates import Rates
from torusplan.planner.solver import Problem, Usage

_LEAST_LEAF_SHARE = 0.002  # Of all the arguments' bytes. A smaller group stays on the device.
_HOST_SHARES = (0.0, 0.5, 1.0)


class Freedom(NamedTuple):
    """What the planner may choose besides layouts."""

    recompute: bool = False
    offload: bool = False


class Node(NamedTuple):
    """Options whose memory is held from `start` until before `stop`, in place of `current`'s."""

    options: Sequence[Option]
    current: Option
    start: int
    stop: int


@dataclass(frozen=True)
class Offer:
    """The nodes, for one rewritten form of the graph whose times end before `length`."""

    nodes: Sequence[Node]
    length: int

    @property
    def current_seconds(self) -> float:
        """What the present schedule adds to the step."""
        return sum(node.current.seconds for node in self.nodes)

    @property
    def least_seconds(self) -> float:
        """What a schedule would add if memory were free."""
        return sum(min(x.seconds for x in node.options) for node in self.nodes)

    def uniform(self) -> "Offer":
        """The same, with no scan in parts."""
        whole = [[x for x in node.options if len(x.schedule.policies) < 2] for node in self.nodes]
        nodes = [node._replace(options=own) for node, own in zip(self.nodes, whole, strict=True)]
        return Offer(nodes, self.length)

    def joined_to(self, problem: Problem, host_limit_bytes: int) -> Problem:
        """A problem of that form's layouts and memory, with these nodes after its own.

        A usage cannot be negative. So where the present schedule holds less than at its fullest,
        the difference is added, and the fullest is added to the limit.
        """
        costs, usages, limits = list(problem.costs), list(problem.usages), []
        for memory, limit in enumerate((problem.limits[0], host_limit_bytes)):
            held = np.zeros(self.length, np.int64)
            for number, node in enumerate(self.nodes, len(problem.costs)):
                sizes = np.array([x.bytes_in(memory) for x in node.options], np.int64)
                times = np.array([[node.start, node.stop]])
                usages += [Usage((number,), sizes, times, memory)] * bool(sizes.any())
                held[node.start : node.stop] += node.current.bytes_in(memory)
            spare = len(problem.costs) + len(self.nodes)
            usages += _constant_usages(spare, held.max() - held, memory)
            limits.append(None if limit is None else limit + int(held.max()))
        costs += [np.array([x.seconds for x in node.options]) for node in self.nodes]
        return Problem([*costs, np.zeros(1)], problem.edges, usages, limits)

    def beside(self, profiles: Sequence[np.ndarray], limits: Sequence[int]) -> Problem:
        """The problem of these nodes alone, given the device's and the host's use at each time."""
        bounds = sorted({0, self.length, *(t for node in self.nodes for t in node[2:])})
        usages = []
        for memory, profile in enumerate(profiles):
            padded = np.pad(profile, (0, self.length))[: self.length]
            peaks = np.maximum.reduceat(padded, bounds[:-1]).repeat(np.diff(bounds))
            usages += _constant_usages(0, peaks, memory)
        return self.joined_to(Problem([np.zeros(1)], (), usages, limits), limits[1])

    def peak_bytes(self, options: Sequence[Option], profile: np.ndarray, memory: int = 0) -> int:
        """The peak of a memory's present profile, if the nodes took these options."""
        held = np.pad(profile, (0, self.length))
        for node, option in zip(self.nodes, options, strict=True):
            held[node.start : node.stop] += option.bytes_in(memory) - node.current.bytes_in(memory)
        return int(held.max())

    def picked(self, choices: Sequence[int]) -> list[Option]:
        """The options in a solution of either problem."""
        own = choices[len(choices) - len(self.nodes) - 1 : -1]
        return [node.options[choice] for node, choice in zip(self.nodes, own, strict=True)]


def _constant_usages(node: int, profile: np.ndarray, memory: int) -> list[Usage]:
    """Memory that depends on no choice, for a node that has only one."""
    bounds = [0, *(np.flatnonzero(np.diff(profile)) + 1), len(profile)]
    return [
        Usage(
            (node,), profile[start : start + 1].astype(np.int64), np.array([[start, stop]]), memory
        )
        for start, stop in itertools.pairwise(bounds)
        if profile[start]
    ]


def joined(options: Iterable[Option]) -> Schedule:
    """The schedule that takes all these options."""
    parts = [x.schedule for x in options]
    policies = [x for part in parts for x in part.policies]
    loops = {x.loop for x in policies if x.redone or x.hosted}
    kept = [x for x in policies if x.loop in loops and x.loop != STRAIGHT]
    if STRAIGHT in loops:
        straight = [x for x in policies if x.loop == STRAIGHT]
        redone = sorted({number for x in straight for number in x.redone})
        hosted = sorted({number for x in straight for number in x.hosted})
        kept.append(Policy(STRAIGHT, 1, tuple(redone), tuple(hosted)))
    return Schedule(tuple(kept), tuple(path for part in parts for path in part.leaves))


def base_graph(graph: Graph, freedom: Freedom) -> Graph:
    """The form of a program that schedules refer to."""
    if graph.staging:
        own = graph.unstaged
        pins = {own.leaves[x]: graph.pins[op] for x, op in graph.leaves.items() if op in graph.pins}
        graph = own.with_leaf_pins(pins)
    return unrepeated(graph) if freedom.recompute else graph


def under(base: Graph, schedule: Schedule) -> Graph:
    """The graph that runs, for a schedule that refers to `base`."""
    return staged(rewritten(base, schedule))


class Menu:
    """What can be chosen in one program, on any mesh of a machine."""

    def __init__(self, graph: Graph, machine: Machine, freedom: Freedom, overlap: bool) -> None:
        freedom = freedom._replace(offload=freedom.offload and can_offload(graph.root))
        self.graph, self.freedom = base_graph(graph, freedom), freedom
        self.analysis = analyse(self.graph, habits_of(machine))
        self.machine, self._overlap = machine, overlap
        self._stretches = stretches_of(self.graph) if any(freedom) else []
        self._groups = _leaf_groups(self.analysis) if freedom.offload else []

    def __bool__(self) -> bool:
        return bool(self._stretches or self._groups)

    @cached_property
    def running(self) -> Analysis:
        """That of the graph as it would run with no schedule."""
        if self.graph.stages is None:
            return self.analysis
        return analyse(under(self.graph, Schedule()), habits_of(self.machine))

    @cached_property
    def even_offer(self) -> Offer:
        """For the graph itself, split evenly."""
        return self.offer(Schedule(), None, self.running)

    def offer(self, schedule: Schedule, plan: Planned | None, analysis: Analysis) -> Offer:
        """For a schedule's plan, and the analysis of that plan's graph."""
        rates, order = Rates(self.analysis, self.machine), analysis.order
        if plan:
            rates.learn(plan, analysis)
        times: dict[int, list[int]] = defaultdict(list)
        for op, time in order.times.items():
            origin = op.id if analysis is self.analysis else op.origin
            if origin >= 0 and op.is_repeat == self.graph.ops[origin].is_repeat:
                times[origin].append(time)
        length = max(order.times.values(), default=0) + 2
        nodes = []
        for stretch in self._stretches:
            own = StretchOptions(stretch, rates, self._overlap)
            options = own.uniform(*self.freedom)
            host_limits = [x * self.machine.device_host_bytes for x in _HOST_SHARES]
            options += own.mixes(options, host_limits)
            current = own.of(schedule)
            if not plan:  # An even split's profile leaves no gaps in the heap.
                current = current._replace(device_bytes=current.device_bytes / rates.heap_share)
            span = _span(stretch, times)
            span = _with_ticks(*span, analysis) if stretch.timetable else span
            nodes.append(Node(options, current, *span))
        for paths in self._groups:
            options = leaf_options(paths, rates)
            nodes.append(Node(options, options[paths[0] in schedule.leaves], 0, length))
        return Offer(nodes, length)

    def usual(self, keeps_products: bool, offloads: bool) -> Schedule:
        """The schedule of a `jax.checkpoint` on every layer."""
        rates = Rates(self.analysis, self.machine)
        every = (StretchOptions(x, rates, self._overlap) for x in self._stretches)
        return joined(x.usual(self.freedom.recompute, keeps_products, offloads) for x in every)


def _span(stretch: Stretch, times: dict[int, list[int]]) -> tuple[int, int]:
    """When all that a stretch keeps is in memory."""

    def of(ops: Iterable[Op]) -> list[int]:
        return [time for op in ops for time in times[op.id]]

    if pair := stretch.pair:
        return min(of(pair.forward.ops())), max(of(pair.backward.ops())) + 1
    stop = min(of(op for ops in stretch.needed.values() for op in ops), default=0)
    made = of(x.producer for item in stretch.items for x in values_made(item))
    return max((time for time in made if time < stop), default=stop), stop + 1


def _with_ticks(start: int, stop: int, analysis: Analysis) -> tuple[int, int]:
    """The stages' buffers are made after the loop before the first tick, and outlast the last."""
    loops = (x for x in analysis.graph.root.items if isinstance(x, Control))
    ends = [analysis.order.spans[x][1] + 2 for x in loops]
    return max((x for x in ends if x <= start), default=0), min(x for x in ends if x >= stop)


def _leaf_groups(analysis: Analysis) -> list[list[str]]:
    """The arguments that may live on the host. Those whose paths differ in numbers go together."""
    arguments, batch = analysis.graph.arguments, batch_leaves(analysis)
    groups: dict[object, list[str]] = defaultdict(list)
    for path, op in arguments.items():
        value = op.tensor
        if (
            op not in batch
            and value.shape
            and isinstance(value.dtype, np.dtype)
            and not value.on_host
        ):
            first, *rest = path.split("/")
            groups[first, re.sub(r"\d+", "", "/".join(rest)), value.shape].append(path)
    least = _LEAST_LEAF_SHARE * sum(op.tensor.nbytes for op in arguments.values())
    return [x for x in groups.values() if len(x) * arguments[x[0]].tensor.nbytes > least]
