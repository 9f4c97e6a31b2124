"""The logical meshes that are worth trying on a machine."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torusplan.planner.checks import checked_count
from torusplan.planner.hardware.machine import Machine, MachineLike, as_machine
from torusplan.planner.hardware.mesh import DeviceMesh, physical_names, placed_mesh
from torusplan.planner.hardware.placement import Placement, Span, divisors

# A mesh as a table: a row for each logical axis, holding its (extent, stride) on each physical one.
_Cell = tuple[int, int]
_Table = tuple[tuple[_Cell, ...], ...]

_ABSENT = (1, 1)


def candidate_meshes(machine: MachineLike, most_axes: int = 3) -> list[DeviceMesh]:
    """Every placed mesh with as many axes as possible, up to `most_axes`.

    Each physical axis goes whole to one mesh axis, or is split between two, as neighbours (`near`)
    times a stride (`far`). Meshes with fewer axes are left out, since a plan can put several axes
    on one dimension; so are mirror images, which differ by an exchange of like physical axes.

    The machine's own shape comes first, whenever it has no more than `most_axes`, and the rest
    follow from the fewest splits to the most.
    """
    machine = as_machine(machine)
    most_axes = checked_count(most_axes, "most_axes")
    pieces = sum(min(len(divisors(size)) - 1, 2) for size in machine.grid)
    placements = sorted(
        map(_placement, _tables(machine, min(most_axes, pieces))),
        key=lambda placement: (*_complexity(machine, placement), placement),
    )
    physical = DeviceMesh.from_machine(machine)
    own = tuple(spans for spans in physical.placement if spans)
    first = [physical] if len(own) <= most_axes else []
    symmetries = _symmetries(machine)
    seen = {_signature(machine, own, symmetries)} if first else set()
    others = []
    for placement in placements:
        if (signature := _signature(machine, placement, symmetries)) not in seen:
            seen.add(signature)
            others.append(placed_mesh(machine, placement, _names(machine, placement)))
    return first + others


def _tables(machine: Machine, rank: int) -> Iterator[_Table]:
    """Every way to share the grid among `rank` logical axes, in no order of those axes."""
    tables: set[_Table] = {((),) * rank}
    for size in machine.grid:
        columns = list(_columns(size, rank))
        tables = {
            tuple(sorted((*row, cell) for row, cell in zip(table, column, strict=True)))
            for table in tables
            for column in columns
        }
    return (table for table in tables if all(set(row) != {_ABSENT} for row in table))


def _columns(size: int, rank: int) -> Iterator[tuple[_Cell, ...]]:
    """Every way to give one physical axis to one logical axis, or to two."""
    splits = [[(near, 1), (size // near, near)] for near in divisors(size)[1:-1]]
    for cells in ([(size, 1)], *splits):
        for rows in itertools.permutations(range(rank), len(cells)):
            taken = dict(zip(rows, cells, strict=True))
            yield tuple(taken.get(row, _ABSENT) for row in range(rank))


def _placement(table: _Table) -> Placement:
    """The spans of a table, with the logical axes in the order of the physical ones."""
    axes = (
        tuple(Span(axis, *cell) for axis, cell in enumerate(row) if cell != _ABSENT)
        for row in table
    )
    return tuple(sorted(axes, key=lambda spans: (spans[0].axis, -spans[0].stride)))


def _complexity(machine: Machine, placement: Placement) -> tuple[int, int]:
    """The spans in all, and the logical axes that mix links of different speeds."""
    speeds = [*(link.bandwidth for link in machine.links), math.inf]
    mixed = sum(len({speeds[span.axis] for span in spans}) > 1 for spans in placement)
    return sum(map(len, placement)), mixed


def _symmetries(machine: Machine) -> list[tuple[int, ...]]:
    """The reorderings of the grid's axes that leave the machine as it was."""
    kinds = [*zip(machine.shape, machine.links, strict=True), None]
    orders: list[tuple[int, ...]] = [()]
    for axis, kind in enumerate(kinds):
        alike = [other for other in range(len(kinds)) if kinds[other] == kind]
        choices = alike if machine.grid[axis] > 1 else [axis]
        orders = [(*order, other) for order in orders for other in choices if other not in order]
    return orders


def _signature(
    machine: Machine, placement: Placement, symmetries: Sequence[Sequence[int]]
) -> tuple[tuple[tuple[int, int, int], ...], ...]:
    """What a placement has in common with its mirror images, and with no other."""
    # Behind a switch, or within a chip, no device is nearer than another.
    on_torus = [*(not link.switch for link in machine.links), False]
    return min(
        tuple(
            sorted(
                tuple(sorted((order[s.axis], s.extent, s.stride * on_torus[s.axis]) for s in spans))
                for spans in placement
            )
        )
        for order in symmetries
    )


def _names(machine: Machine, placement: Placement) -> list[str]:
    """Where each axis lies, such as `x`, `xy`, `x_near` or `x_far_y`."""
    physical = (*physical_names(machine), "core")

    def word(span: Span) -> str:
        if span.extent == machine.grid[span.axis]:
            return physical[span.axis]
        return f"{physical[span.axis]}_{'near' if span.stride == 1 else 'far'}"

    words = ([word(span) for span in spans] for spans in placement)
    return [("" if max(map(len, parts)) == 1 else "_").join(parts) for parts in words]
