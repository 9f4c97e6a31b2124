"""Chooses the logical mesh and its placement on a machine.

Solving a mesh of three axes takes ten times as long as one of two. So after the machine's own
shape, meshes of two axes are screened, and only the best of them is tried with a third.
That is skipped if the machine's own shape has three already, and was nearly as fast.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torusplan.planner.anytime import plan_on
from torusplan.planner.choose import Solved, Terms
from torusplan.planner.errors import InfeasibleError
from torusplan.planner.hardware.candidates import candidate_meshes
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.mesh import DeviceMesh, placed_mesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.layout import Axes, group_size, real_axes, single_axes, unions
from torusplan.planner.planned import Alternative
from torusplan.planner.search.analysis import Analysis
from torusplan.planner.search.roofline import Roofline

_WORTHWHILE_GAIN = 0.005  # No mesh is solved that could gain only less.
_CLEAR_LOSS = 0.03  # A mesh that is slower than the best by more than this is well behind.
_UNEVEN_EXCESS = 0.03  # A device may do this much more than an even share of the arithmetic.
_LEAST_REFINED_DEVICES = 32  # On fewer, a third axis helps only where sizes do not divide.
_SCREENED_OPS = 20_000  # The ops of all the meshes screened, within the next two bounds.
_SCREENED = range(2, 7)
_PROBE_BYTES = (2**16, 2**28)
_PROBE_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


def search_meshes(analysis: Analysis, physical: Network, terms: Terms) -> Solved:
    """The best plan on any mesh that was tried, with the others as its alternatives.

    A program with shardings of its own keeps `physical`, the mesh that they were read against.

    Raises:
        InfeasibleError: No plan fitted on any of them.
    """
    machine, cost_model = physical.machine, physical.cost_model
    if any(op.pin or op.name == "shard_map" for op in analysis.graph.ops):
        planned = plan_on(analysis, physical, terms)
        note = "the mesh is the machine's own shape, since the program has shardings of its own"
        solver = replace(planned.solver, restrictions=(*planned.solver.restrictions, note))
        return replace(planned, solver=solver)
    search = _Search(analysis, machine, terms)
    first = (
        physical if _rank(physical) <= 3 else Network(_with_three_axes(physical.mesh), cost_model)
    )
    search.solve(first)
    count = min(max(_SCREENED_OPS // len(analysis.graph.ops), _SCREENED[0]), _SCREENED[-1])
    if search.has_time():
        coarse = (Network(mesh, cost_model) for mesh in candidate_meshes(machine, most_axes=2))
        search.try_some(_varied(list(coarse)), count)
    leader = search.leader
    is_new = _rank(leader) < 3 and (_rank(first) < 3 or search.lost_clearly(first))
    if is_new and (machine.num_devices >= _LEAST_REFINED_DEVICES or not search.splits_evenly()):
        search.try_some(_refinements(leader), 1)
    return search.outcome()


def _with_three_axes(mesh: DeviceMesh) -> DeviceMesh:
    """The same mesh with its last axes joined. The first may lie between slices."""
    axes = real_axes(mesh.shape)
    groups = [*((axis,) for axis in axes[:2]), axes[2:]]
    placement = tuple(sum((mesh.placement[axis] for axis in group), ()) for group in groups)
    names = ["_".join(mesh.names[axis] for axis in group) for group in groups]
    return placed_mesh(mesh.priced_machine, placement, names)


def _refinements(coarse: Network) -> Iterator[Network]:
    """The meshes of three axes that can do all that `coarse` can."""
    for mesh in candidate_meshes(coarse.machine):
        network = Network(mesh, coarse.cost_model)
        if _rank(network) == 3 and covers(network, coarse):
            yield network


def covers(fine: Network, coarse: Network) -> bool:
    """Whether each axis of `coarse` can be some axes of `fine`, with no collective slower there."""
    ours, theirs = real_axes(fine.mesh.shape), real_axes(coarse.mesh.shape)
    for owners in itertools.product(theirs, repeat=len(ours)):
        parts = {a: tuple(x for x, o in zip(ours, owners, strict=True) if o == a) for a in theirs}
        if all(
            group_size(parts[a], fine.mesh.shape) == coarse.mesh.shape[a] for a in theirs
        ) and all(
            _no_slower(fine, sum((parts[axis] for axis in axes), ()), coarse, axes)
            for axes in unions(single_axes(coarse.mesh.shape))
        ):
            return True
    return False


def _no_slower(fine: Network, ours: Axes, coarse: Network, theirs: Axes) -> bool:
    return all(
        fine.seconds(kind, nbytes, ours) <= coarse.seconds(kind, nbytes, theirs) * (1 + 1e-9)
        for kind in _PROBE_KINDS
        for nbytes in _PROBE_BYTES
    )


def _rank(network: Network) -> int:
    return len(real_axes(network.mesh.shape))


def _varied(networks: Sequence[Network]) -> Iterator[Network]:
    """The fastest placement of each shape, the squarest first; then the second fastest."""

    def gather_seconds(network: Network) -> float:
        axes = single_axes(network.mesh.shape)
        return sum(network.seconds("all_gather", _PROBE_BYTES[-1], axis) for axis in axes)

    by_shape: dict[tuple[int, ...], list[Network]] = {}
    for network in sorted(networks, key=gather_seconds):
        by_shape.setdefault(tuple(sorted(network.mesh.shape)), []).append(network)
    # The smaller axis is for tensor parallelism, which seldom pays beyond 16 ways.
    shapes = sorted(by_shape, key=lambda shape: (shape[0] > 16, sum(shape)))
    for tier in itertools.zip_longest(*map(by_shape.__getitem__, shapes)):
        yield from filter(None, tier)


class _Search:
    def __init__(self, analysis: Analysis, machine: Machine, terms: Terms) -> None:
        self._floor_seconds = Roofline(analysis, machine).least_seconds()
        self._analysis, self._terms = analysis, terms
        self._best: Solved | None = None
        self._errors: list[InfeasibleError] = []
        self._tried: dict[Network, Alternative] = {}
        self._pruned = 0
        self._least_seconds = math.inf
        self._timed_out = False

    @property
    def leader(self) -> Network:
        """The best mesh so far; if nothing fits yet, the one that came nearest."""
        if self._best:
            return self._best.network
        pairs = zip(self._errors, self._tried, strict=True)
        return min(pairs, key=lambda pair: pair[0].least_bytes)[1]

    def has_time(self) -> bool:
        """Whether another mesh is likely to be solved by the deadline, judging by the quickest."""
        deadline = self._terms.deadline
        enough = deadline is None or time.monotonic() + self._least_seconds < deadline
        self._timed_out |= not enough
        return enough

    def try_some(self, networks: Iterable[Network], count: int) -> None:
        """Solve the first `count` that could be the best; a clear loser counts twice."""
        bound = self._floor_seconds / (1 - _WORTHWHILE_GAIN)
        if (self._best and self._best.cost.step_seconds <= bound) or not self.has_time():
            return
        for network in networks:
            if any(covers(solved, network) for solved in self._tried):
                self._pruned += 1
                continue
            if not self.has_time():
                return
            self.solve(network)
            count -= 2 if self._best and self.lost_clearly(network) else 1
            if count <= 0:
                return

    def splits_evenly(self) -> bool:
        """Whether a plan fits, and gives each device about an even share of the arithmetic."""
        if self._best is None:
            return False
        whole = sum(x.rule.flops * x.op.region.count for x in self._best.program.computes())
        done = self._best.cost.flops * self._best.network.mesh.num_devices
        return done <= whole * (1 + _UNEVEN_EXCESS)

    def lost_clearly(self, network: Network) -> bool:
        """Whether a mesh is well behind the best, or was not solved."""
        tried = self._tried.get(network)
        seconds = (tried and tried.step_seconds) or math.inf
        return self._best is None or seconds > self._best.cost.step_seconds * (1 + _CLEAR_LOSS)

    def solve(self, network: Network) -> None:
        began = time.monotonic()
        self._solve(network)
        self._least_seconds = min(self._least_seconds, time.monotonic() - began)

    def _solve(self, network: Network) -> None:
        terms = self._terms
        if self._best and self._best.hidden_price:
            terms = replace(terms, hidden_prices=[self._best.hidden_price])
        try:
            planned = plan_on(self._analysis, network, terms)
        except InfeasibleError as error:
            self._errors.append(error)
            self._timed_out |= terms.expired
            self._tried[network] = Alternative(network.mesh, None, None)
            return
        cost = planned.cost
        self._tried[network] = Alternative(network.mesh, cost.step_seconds, cost.peak_bytes)
        self._timed_out |= planned.solver.timed_out
        if not self._best or cost.step_seconds < self._best.cost.step_seconds * (1 - 1e-6):
            self._best = planned

    def outcome(self) -> Solved:
        tried = list(self._tried.values())
        if not self._best:
            error = min(self._errors, key=lambda error: error.least_bytes)
            where = f"{self.leader.mesh.shape}, the nearest of {len(tried)} tried"
            note = f"That is on the mesh {where}; one that was not tried may fit."
            raise InfeasibleError(f"{error}\n{note}", error.least_bytes, error.limit_bytes)
        solver, chosen = self._best.solver, self._best.network.mesh
        note = (
            f"the mesh is the best of {len(tried)} solved and {self._pruned} pruned; "
            "others were not tried"
        )
        tried.sort(key=lambda x: (x.mesh != chosen, x.step_seconds is None, x.step_seconds or 0))
        solver = replace(
            solver, restrictions=(*solver.restrictions, note), timed_out=self._timed_out
        )
        return replace(self._best, solver=solver, alternatives=tuple(tried))
