"""Chooses the logical mesh and its placement on a machine.

Solving a mesh of three axes takes ten times as long as one of two. So after the machine's own
shape, meshes of two axes are screened, and only the best of them is tried with a third.
That is skipped if the machine's own shape has three already, and was nearly as fast.
If nothing has fitted by then, the shapes that divide the tensors best are solved too.
The fastest plan steers the search, but a plainer mesh that is nearly as fast is chosen over it.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.base.layout import Axes, Shape, group_size, real_axes, single_axes, unions
from torusplan.planner.base.units import format_bytes
from torusplan.planner.hardware.candidates import candidate_meshes
from torusplan.planner.hardware.mesh import DeviceMesh, placed_mesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.operations import Constraint, Value
from torusplan.planner.program.planned import Alternative
from torusplan.planner.search.anytime import plan_on
from torusplan.planner.search.bound import compute_floor_seconds
from torusplan.planner.search.choose import Solved, Terms, rescue
from torusplan.planner.search.least_memory import LeastMemory
from torusplan.planner.search.manual_meshes import manual_axes, manual_shapes, orders
from torusplan.planner.search.plainest import NEAR, plainest
from torusplan.planner.search.refusal import refusal
from torusplan.planner.search.roofline import Roofline

_CLEAR_LOSS = 0.03  # A mesh that is slower than the best by more than this is well behind.
_UNEVEN_EXCESS = 0.03  # A device may do this much more than an even share of the arithmetic.
_LEAST_REFINED_DEVICES = 32  # On fewer, a third axis helps only where sizes do not divide.
_SCREENED_OPS = 20_000  # The ops of all the meshes screened, within the next two bounds.
_SCREENED = range(2, 7)
_TIED_SHAPES = 3
_LEANEST_TRIED = 6
_PROBE_BYTES = (2**16, 2**28)
_PROBE_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


def search_meshes(
    analysis: Analysis,
    physical: Network,
    terms: Terms,
    analyse_for: Callable[[DeviceMesh], Analysis],
    must_fit: bool = True,
) -> Solved:
    """The plan on the plainest mesh that is near the fastest, with the others as alternatives.

    A program with constraints keeps `physical`, the mesh that they were read against. One with a
    `shard_map` is read again for each mesh, by `analyse_for`.

    Raises:
        InfeasibleError: No plan fitted on any of them. Without `must_fit`, the leanest is returned.
    """
    machine, cost_model = physical.machine, physical.cost_model
    # A constraint that holds nothing must still suit the mesh when a saved plan is read again.
    stated = (x.producer for x in analysis.graph.stated if isinstance(x, Value))
    if analysis.graph.pins or any(isinstance(op, Constraint) for op in stated):
        planned = plan_on(analysis, physical, terms)
        whose = "machine's" if physical.mesh == DeviceMesh.from_machine(machine) else "program's"
        note = f"the mesh is the {whose} own shape, since the program has shardings of its own"
        solver = replace(planned.solver, restrictions=(*planned.solver.restrictions, note))
        return replace(planned, solver=solver, was_free_to_move=True)
    manual = manual_shapes(analysis.graph)
    first = physical
    if _rank(physical) > 3 and not manual:
        first = Network(_with_three_axes(physical.mesh), cost_model)
    search = _Search(analysis, first, terms, analyse_for)
    count = min(max(_SCREENED_OPS // len(analysis.graph.ops), _SCREENED[0]), _SCREENED[-1])
    most_axes = 3 if any(len(shape) > 2 for shape in manual) else 2
    search.try_some(_varied(search.networks(most_axes)), count)
    leader = search.best.network
    is_new = _rank(leader) < 3 and (_rank(first) < 3 or search.lost_clearly(first))
    is_new = is_new and not search.all_tie() and (must_fit or search.best.fits)
    if is_new and (machine.num_devices >= _LEAST_REFINED_DEVICES or not search.splits_evenly()):
        finer = (x for x in search.networks(most_axes=3) if _rank(x) == 3 and covers(x, leader))
        search.try_some(finer, 1)
    if must_fit:
        search.try_leanest()
    return search.outcome(must_fit)


def _with_three_axes(mesh: DeviceMesh) -> DeviceMesh:
    """The same mesh with its last axes joined. The first may lie between slices."""
    axes = real_axes(mesh.shape)
    groups = [*((axis,) for axis in axes[:2]), axes[2:]]
    placement = tuple(sum((mesh.placement[axis] for axis in group), ()) for group in groups)
    names = ["_".join(mesh.names[axis] for axis in group) for group in groups]
    return placed_mesh(mesh.priced_machine, placement, names)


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


def _shape(network: Network) -> Shape:
    return tuple(sorted(size for size in network.mesh.shape if size > 1))


def _varied(networks: Iterable[Network]) -> Iterator[Network]:
    """The fastest placement of each shape, the squarest first; then the second fastest."""

    def gather_seconds(network: Network) -> float:
        axes = single_axes(network.mesh.shape)
        return sum(network.seconds("all_gather", _PROBE_BYTES[-1], axis) for axis in axes)

    by_shape: dict[tuple[int, ...], list[Network]] = {}
    priced = {network: gather_seconds(network) for network in networks}
    for network in sorted(priced, key=priced.__getitem__):
        by_shape.setdefault(tuple(sorted(network.mesh.shape)), []).append(network)
    # The smaller axis is for tensor parallelism, which seldom pays beyond 16 ways.
    shapes = sorted(by_shape, key=lambda shape: (shape[0] > 16, sum(shape)))
    for tier in itertools.zip_longest(*map(by_shape.__getitem__, shapes)):
        yield from filter(None, tier)


class _Search:
    """Begins by solving `first`.

    Attributes:
        best: The fastest plan so far; if nothing fits yet, the one that came nearest.
    """

    def __init__(
        self,
        analysis: Analysis,
        first: Network,
        terms: Terms,
        analyse_for: Callable[[DeviceMesh], Analysis],
    ) -> None:
        self._manual, self._analyse_for = manual_shapes(analysis.graph), analyse_for
        self._floor_seconds = Roofline(analysis, first.machine).least_seconds()
        self._analysis, self._first, self._terms = analysis, first, terms
        self._memory = LeastMemory(analysis)
        self._tried: dict[Network, Alternative] = {}
        self._near: dict[DeviceMesh, Solved] = {}
        self._pruned = 0
        self._least_seconds = math.inf
        self._timed_out = False
        self.best = self._solve(first, terms)

    def has_time(self) -> bool:
        """Whether another mesh is likely to be solved by the deadline, judging by the quickest."""
        deadline = self._terms.deadline
        enough = deadline is None or time.monotonic() + self._least_seconds < deadline
        self._timed_out |= not enough
        return enough

    def networks(self, most_axes: int) -> Iterator[Network]:
        """The machine's meshes, for as long as there is time to solve one."""
        for mesh in candidate_meshes(self._first.machine, most_axes, self.has_time):
            yield from (Network(x, self._first.cost_model) for x in orders(mesh, self._manual))

    def try_some(self, networks: Iterable[Network], count: int) -> None:
        """Solve the first `count` that could be the best; a clear loser counts twice."""
        if self._is_settled():
            return
        for network in networks:
            if not self.has_time():
                return
            is_hopeless = self._least_bytes(network) > self._terms.limit_bytes
            if is_hopeless or any(self._covers(solved, network) for solved in self._tried):
                self._pruned += 1
                continue
            self._try(network)
            count -= 2 if self.best.fits and self.lost_clearly(network) else 1
            if count <= 0 or self._is_settled():
                return

    def try_leanest(self) -> None:
        """Until a plan fits, solve one placement of each shape that may need less than the best."""
        if self.best.fits:
            return
        shapes = {_shape(network): network for network in self._tried}
        for network in itertools.chain(_varied(self.networks(2)), self.networks(3)):
            shapes.setdefault(_shape(network), network)
        untried = (network for network in shapes.values() if network not in self._tried)
        for network in sorted(untried, key=self._least_bytes)[:_LEANEST_TRIED]:
            least_bytes = self._least_bytes(network)
            if self.best.fits or least_bytes >= self.best.cost.peak_bytes or not self.has_time():
                return
            self._try(network)
            if least_bytes > self._terms.limit_bytes:  # It was solved only for the error's advice.
                return

    def splits_evenly(self) -> bool:
        """Whether a plan fits, and gives each device about an even share of the arithmetic."""
        best = self.best
        whole = sum(x.rule.flops * x.op.region.count for x in best.program.computes())
        done = best.cost.flops * best.network.mesh.num_devices
        return best.fits and done <= whole * (1 + _UNEVEN_EXCESS)

    def all_tie(self) -> bool:
        """Whether several shapes gave about the same step, and not because none divides the ops."""
        steps = [x.step_seconds or math.inf for x in self._tried.values()]
        is_varied = len(set(map(_shape, self._tried))) >= _TIED_SHAPES
        if not (is_varied and max(steps) <= min(steps) * (1 + NEAR) < math.inf):
            return False
        return compute_floor_seconds(self.best.space) - self._floor_seconds <= NEAR * min(steps)

    def lost_clearly(self, network: Network) -> bool:
        """Whether a mesh is well behind the best, or was not solved."""
        tried = self._tried.get(network)
        seconds = (tried and tried.step_seconds) or math.inf
        return not self.best.fits or seconds > self.best.cost.step_seconds * (1 + _CLEAR_LOSS)

    def outcome(self, must_fit: bool) -> Solved:
        """The chosen plan, with the meshes that were tried."""
        best = self._chosen()
        best = replace(best, solver=replace(best.solver, timed_out=self._timed_out))
        tried, chosen = list(self._tried.values()), best.network.mesh
        least_bytes = self._memory.on_any_mesh(chosen.num_devices)
        where = f"That is on the mesh {chosen.shape}, the nearest of {len(tried)} tried"
        if must_fit and not best.fits and least_bytes > best.limit_bytes:
            even = f"with every tensor split evenly it would still be {format_bytes(least_bytes)}"
            raise refusal(best, True, f"{where}; {even}.")
        if must_fit and not best.fits and not (best := rescue(best, self._terms)[0]).fits:
            raise refusal(best, False, f"{where}; one that was not tried may fit.")
        note = (
            f"the bound is for this mesh alone, of {len(tried)} solved and {self._pruned} pruned; "
            "others were not tried"
        )
        tried.sort(key=lambda x: (x.mesh != chosen, x.step_seconds is None, x.step_seconds or 0))
        solver = replace(best.solver, restrictions=(*best.solver.restrictions, note))
        return replace(best, solver=solver, alternatives=tuple(tried))

    def _chosen(self) -> Solved:
        return self._near[plainest([*self._tried.values()])] if self.best.fits else self.best

    def _is_settled(self) -> bool:
        """Whether no mesh could be enough faster than the chosen one to take its place."""
        chosen = self._chosen()
        return chosen.fits and chosen.cost.step_seconds <= self._floor_seconds * (1 + NEAR)

    def _covers(self, solved: Network, network: Network) -> bool:
        """A `shard_map` cannot exchange its axes, so each must be no slower either."""
        runs = (manual_axes(x.mesh, self._manual) for x in (solved, network))
        pairs = zip(*runs, strict=True)
        return covers(solved, network) and all(_no_slower(solved, a, network, b) for a, b in pairs)

    def _least_bytes(self, network: Network) -> int:
        return self._memory.on(_shape(network))

    def _try(self, network: Network) -> None:
        best, terms = self.best, self._terms
        if best.fits and best.hidden_price:
            terms = replace(terms, hidden_prices=[best.hidden_price])
        if best.fits and best.prices and _rank(network) > max(2, _rank(best.network)):
            # It is slow to solve and less plain, so it is of use only if it is clearly faster.
            certain, hideable = best.prices.seconds(best.solution.choices)
            behind = self._chosen().cost.step_seconds / best.cost.step_seconds
            cost = certain + (best.hidden_price or 1.0) * hideable
            terms = replace(terms, cutoff=cost * behind / (1 + NEAR))
        planned = self._solve(network, terms)
        if network not in self._tried:
            self._pruned += 1
            return
        is_tie = best.fits and planned.cost.step_seconds >= best.cost.step_seconds * (1 - 1e-6)
        if planned.beats(best) and not is_tie:
            self.best = planned

    def _solve(self, network: Network, terms: Terms) -> Solved:
        began = time.monotonic()
        is_read = network is self._first or not self._manual
        analysis = self._analysis if is_read else self._analyse_for(network.mesh)
        planned = plan_on(analysis, network, terms)
        self._least_seconds = min(self._least_seconds, time.monotonic() - began)
        self._timed_out |= planned.solver.timed_out
        cost, found = planned.cost, planned.solution
        if found.bound >= terms.cutoff and found.ilp.status == "not reached":
            return planned
        figures = (cost.step_seconds, cost.peak_bytes) if planned.fits else (None, None)
        self._tried[network] = Alternative(network.mesh, *figures)
        if planned.fits:  # Plans are large, so only those that may yet be chosen are kept.
            near = {**self._near, network.mesh: planned}
            most = min(x.cost.step_seconds for x in near.values()) * (1 + NEAR)
            self._near = {mesh: x for mesh, x in near.items() if x.cost.step_seconds <= most}
        return planned
