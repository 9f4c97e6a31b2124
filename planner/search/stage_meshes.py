"""The meshes on which a pipeline could run, each with the axis for its stages."""

import itertools
from collections.abc import Iterator

from torusplan.planner.base.layout import real_axes
from torusplan.planner.hardware.candidates import candidate_meshes
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.mesh import DeviceMesh, outer_axes

_MOST_MESHES = 200


def has_islands(machine: Machine) -> bool:
    """Whether it has several slices or nodes."""
    return any(size > 1 for size in machine.shape[: outer_axes(machine)])


def on_mesh(mesh: DeviceMesh) -> list[tuple[DeviceMesh, int]]:
    """Any axis of a given mesh will do."""
    return [(mesh, axis) for axis in real_axes(mesh.shape)]


def on_machine(machine: Machine) -> Iterator[tuple[DeviceMesh, int]]:
    """The stages lie along the slowest physical axis, and a stage's own devices side by side."""
    joined = [axis for axis, size in enumerate(machine.shape) if size > 1]
    slowest = min(joined, key=lambda axis: machine.links[axis].achieved_bandwidth, default=None)
    every = (x for most in (1, 2, 3) for x in candidate_meshes(machine, most))
    for mesh in dict.fromkeys(itertools.islice(every, _MOST_MESHES)):
        for axis, (span, *more) in ((i, x) for i, x in enumerate(mesh.placement) if x):
            is_far = span.extent * span.stride == machine.grid[span.axis]
            if span.axis == slowest and is_far and not more:
                yield mesh, axis
