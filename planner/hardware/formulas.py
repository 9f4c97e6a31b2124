"""What each collective costs a group of devices. docs/cost-model.md states the formulas.

A group is given as spans on `Machine.grid`, whose last axis runs within a chip. All its sibling
groups are taken to run the same collective at the same time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torusplan.planner.hardware.machine import Link, Machine
from torusplan.planner.hardware.placement import Span, grid_coords, index_over, moved_to
from torusplan.planner.hardware.routing import Price, route


class Run(NamedTuple):
    """Evenly spaced members along one physical axis: a ring has 2 ports, a line 1."""

    members: int
    stride: int
    ports: int


class Axis(NamedTuple):
    """A group along one axis of chips, as runs with the nearest neighbours first."""

    number: int
    link: Link
    runs: list[Run]

    @property
    def members(self) -> int:
        return math.prod(run.members for run in self.runs)


class Phases(NamedTuple):
    """An all-gather's time on links, and the share of the buffer that each phase completes."""

    seconds_per_byte: float
    on_torus: float
    on_switches: float


def all_gather(machine: Machine, group: Sequence[Span], one_ring: bool = False) -> Price:
    """An all-gather or a reduce-scatter: over the switches and the torus in turn, then on chip.

    With `one_ring`, each chip uses no more than two of its torus links.
    """
    axes = group_axes(machine, group)
    on_links = gather_phases(axes, one_ring).seconds_per_byte
    on_chip = members_on_chip(machine, group)
    # Devices of one chip that belong to different groups take turns on its links.
    seconds_per_byte = on_links * machine.devices_per_chip / on_chip
    seconds_per_byte += (on_chip - 1) / on_chip / machine.device_memory_bandwidth
    return Price(_latency_seconds(axes), seconds_per_byte)


def all_to_all(machine: Machine, group: Sequence[Span]) -> Price:
    """An all-to-all, which the busiest link of any axis bounds."""
    axes = group_axes(machine, group)
    on_chip = members_on_chip(machine, group)
    on_links = (_buffers_on_busiest_link(axis) / axis.link.achieved_bandwidth for axis in axes)
    seconds_per_byte = max(
        max(on_links, default=0.0) * machine.devices_per_chip,
        (on_chip - 1) / on_chip / machine.device_memory_bandwidth,
    )
    return Price(_latency_seconds(axes), seconds_per_byte)


def permute(machine: Machine, group: Sequence[Span], onto: Sequence[Span]) -> Price:
    """Index i over `group` sends to index i over `onto`, or with no `onto` to the next member."""
    source = grid_coords(machine.grid)
    index = index_over(group, source)
    if onto:
        target = moved_to(onto, source, index)
    else:
        target = moved_to(group, source, (index + 1) % math.prod(span.extent for span in group))
    return messages(machine, source, target)


def messages(machine: Machine, source: NDArray[np.int64], target: NDArray[np.int64]) -> Price:
    """One buffer from each column of grid coordinates in `source` to that of `target`."""
    price = route(machine.shape, machine.links, source[:-1], target[:-1])
    on_chip = bool(np.any(source[-1] != target[-1])) / machine.device_memory_bandwidth
    return Price(price.latency_seconds, max(price.seconds_per_byte, on_chip))


def gather_phases(axes: list[Axis], one_ring: bool) -> Phases:
    """The faster order of the torus and the switches. Whichever goes first moves only its share."""
    torus = [axis for axis in axes if not axis.link.switch]
    switches = [axis for axis in axes if axis.link.switch]
    on_torus, on_switches = _gather_on_torus(torus, one_ring), _gather_on_switches(switches)
    return min(
        Phases(on_switches / _members(torus) + on_torus, 1, 1 / _members(torus)),
        Phases(on_torus / _members(switches) + on_switches, 1 / _members(switches), 1),
    )


def _gather_on_torus(axes: list[Axis], one_ring: bool) -> float:
    """Seconds per byte with every port of every axis busy, or at most two."""
    if not axes:
        return 0.0
    chips = _members(axes)
    rates = [effective_ports(axis.runs) * axis.link.achieved_bandwidth for axis in axes]
    most_rate = 2 * min(axis.link.achieved_bandwidth for axis in axes) if one_ring else math.inf
    shard_seconds = (chips - 1) / min(sum(rates), most_rate)
    if len({axis.link.achieved_bandwidth for axis in axes}) > 1:
        # Fast axes cannot do a slow one's part: a shard from each of its members must cross it.
        crossings = ((axis.members - 1) / rate for axis, rate in zip(axes, rates, strict=True))
        shard_seconds = max(shard_seconds, *crossings)
    return shard_seconds / chips


def _gather_on_switches(axes: list[Axis]) -> float:
    """Seconds per byte on rings through every member, which the narrowest tier paces.

    The members that a faster switch joins pool their links to the slower one, a ring on each.
    """
    chips, rate = 1, math.inf
    for axis in sorted(axes, key=lambda axis: -axis.link.achieved_bandwidth):
        rate = min(rate, chips * axis.link.achieved_bandwidth)
        chips *= axis.members
    return (chips - 1) / chips / rate


def group_axes(machine: Machine, group: Sequence[Span]) -> list[Axis]:
    """The group along each axis of chips that it occupies."""
    axes = []
    for axis, size in enumerate(machine.shape):
        members_at_stride: dict[int, int] = {}
        first = reach = 0
        for stride, extent in sorted((s.stride, s.extent) for s in group if s.axis == axis):
            if stride != reach:  # Spans with no gap between them make one longer run.
                first = stride
            reach = stride * extent
            members_at_stride[first] = reach // first
        runs = [
            Run(members, stride, 2 if machine.wrap[axis] and members * stride == size else 1)
            for stride, members in members_at_stride.items()
        ]
        if runs:
            axes.append(Axis(axis, machine.links[axis], runs))
    return axes


def members_on_chip(machine: Machine, group: Sequence[Span]) -> int:
    """How many of a chip's devices are in one group."""
    return math.prod(span.extent for span in group if span.axis == len(machine.shape))


def _members(axes: list[Axis]) -> int:
    return math.prod(axis.members for axis in axes)


def _latency_seconds(axes: list[Axis]) -> float:
    return sum(_hops_across(axis) * axis.link.latency for axis in axes)


def _hops_across(axis: Axis) -> int:
    if axis.link.switch:
        return 1
    return sum(
        run.stride * (run.members // 2 if run.ports == 2 else run.members - 1) for run in axis.runs
    )


def effective_ports(runs: list[Run]) -> float:
    """The unshared links that would gather as fast as one axis does: `ports / stride` for one run.

    Several runs use the same links, so they take turns: the widest stride first, while the buffer
    is smallest.
    """
    shards, shard_times = 1, 0.0
    for run in reversed(runs):
        shard_times += shards * (run.members - 1) * run.stride / run.ports
        shards *= run.members
    return (shards - 1) / shard_times


def _buffers_on_busiest_link(axis: Axis) -> float:
    if axis.link.switch:
        return (axis.members - 1) / axis.members
    return sum(run.members**2 // 4 / run.members * run.stride / run.ports for run in axis.runs)
