"""Searches for a loaded program's plan, with or without the shardings that it has of its own."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from torusplan.planner.analysis.analyser import Analysis, analyse
from torusplan.planner.base.errors import InfeasibleError, InvalidValueError, prefixed
from torusplan.planner.base.units import format_bytes
from torusplan.planner.frontend.constraints import pinned, with_default_pins
from torusplan.planner.frontend.own_layout import own_meshes, own_pins
from torusplan.planner.frontend.user_sharding import (
    has_same_axes,
    mesh_that_suits,
    placed_like,
    program_meshes,
)
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.graph import Graph
from torusplan.planner.ir.operations import Constraint, Op, Value
from torusplan.planner.keeping.schedule import Schedule
from torusplan.planner.search.anytime import plan_on
from torusplan.planner.search.choose import Solved, Terms, fitted, or_mixed_baseline, rescue
from torusplan.planner.search.guessing import first_schedule, guess
from torusplan.planner.search.least_memory import LeastMemory
from torusplan.planner.search.menu import Menu, under
from torusplan.planner.search.mesh_search import search_meshes
from torusplan.planner.search.roofline import Roofline
from torusplan.planner.search.trading import Traded, trade
from torusplan.source import Source

Found = tuple[Source, Solved]
"""A plan, after the program as it was read for that plan's mesh."""

_NOTABLY_WAITING = 0.05  # Of the step.
_EARLIER_FORM = "the other meshes were solved for an earlier choice of what to keep"


def search_source(source: Source, network: Network, terms: Terms, chooses_mesh: bool) -> Found:
    """The best plan found, with the best schedule for it if the planner may choose one."""
    source = source.unscheduled()
    if source.form.stages:  # A tick is short, so the lowest price invites gathers that cannot hide.
        terms = replace(terms, hidden_prices=terms.hidden_prices[-2:])
    menu = any(source.freedom) and menu_of(source, terms)
    if not menu:
        return _search_layouts(source, network, terms, chooses_mesh)

    def unscheduled(best: Solved | None) -> Found | None:
        is_as_written = menu.graph.dag is source.graph.unstaged.dag
        if is_as_written or not _may_win_as_written(source, best, terms):
            return None
        with contextlib.suppress(InfeasibleError):
            read, own = _search_layouts(source, network, terms, chooses_mesh)
            own = fitted(own, terms)
            return (read, own) if best is None or own.beats(best) else None
        return None

    try:
        found = _search_schedules(source, menu, network, terms, chooses_mesh)
    except InfeasibleError:
        if own := unscheduled(None):
            return own
        raise
    return unscheduled(found[1] if found[1].fits else None) or found


def _may_win_as_written(source: Source, best: Solved | None, terms: Terms) -> bool:
    """A schedule runs an op at most twice, so nested checkpoints can need less memory than any.

    So they may fit where none does, or where `best` waits for the host.
    """
    if best and best.cost.exposed_transfer_seconds < _NOTABLY_WAITING * best.cost.step_seconds:
        return False
    machine = source.mesh.priced_machine
    analysis = analyse(source.graph, habits_of(machine))
    if best and Roofline(analysis, machine).least_seconds() >= best.cost.step_seconds:
        return False
    return LeastMemory(analysis).on_any_mesh(machine.num_devices) <= terms.limit_bytes


def _search_schedules(
    source: Source, menu: Menu, network: Network, terms: Terms, chooses_mesh: bool
) -> Found:
    def starting_from(schedule: Schedule, must_fit: bool) -> Found:
        scheduled = source.scheduled(schedule, under(menu.graph, schedule))
        read, first = _search_layouts(scheduled, network, terms, chooses_mesh, must_fit)
        own = menu if read is scheduled else menu_of(read.unscheduled(), terms)
        schedule, best = trade(own, Traded(schedule, first), terms)
        return read.scheduled(schedule, best.graph), with_search_of(first, best)

    found = starting_from(first_schedule(menu, terms.limit_bytes), must_fit=False)
    if found[1].fits:
        return found
    leanest = guess(menu, 0)
    if leanest.peak_bytes > terms.limit_bytes:  # No other mesh could split it better than evenly.
        return found
    return starting_from(leanest.schedule, must_fit=True)


def menu_of(source: Source, terms: Terms) -> Menu:
    """What may be chosen of a program's schedule."""
    overlap = bool(terms.hidden_prices)
    if (source.graph, overlap) not in source.menus:
        menu = Menu(source.graph, source.mesh.priced_machine, source.freedom, overlap)
        source.menus[source.graph, overlap] = menu
    return source.menus[source.graph, overlap]


def with_search_of(first: Solved, later: Solved, caveat: str = _EARLIER_FORM) -> Solved:
    """A plan for another form of a program, on the mesh that the search for `first` chose."""
    if later is first:
        return later
    notes = [x for x in first.solver.restrictions if x not in first.space.restrictions]
    notes += [caveat] * (len(first.alternatives) > 1)
    restrictions = tuple(dict.fromkeys((*later.space.restrictions, *notes)))
    timed_out = first.solver.timed_out or later.solver.timed_out
    return replace(
        later,
        solver=replace(later.solver, restrictions=restrictions, timed_out=timed_out),
        alternatives=first.alternatives,
        was_free_to_move=first.was_free_to_move,
    )


def _search_layouts(
    source: Source, network: Network, terms: Terms, chooses_mesh: bool, must_fit: bool = True
) -> Found:
    habits, sources = habits_of(network.machine), {source.graph: source}
    analysis = analyse(source.graph, habits)
    if not chooses_mesh:
        return source, plan_on(analysis, network, terms)

    @functools.cache
    def analyse_for(mesh: DeviceMesh) -> Analysis:
        other = source.reread(mesh, False)
        other = other if source.schedule is None else other.scheduled(source.schedule)
        sources[other.graph] = other
        return analyse(other.graph, habits)

    best = search_meshes(analysis, network, terms, analyse_for, must_fit)
    return sources[best.graph], best


def search_freely(source: Source, kept: Network, terms: Terms, chooses_mesh: bool) -> Found | None:
    """The plan that `constraints="ignore"` leads to, where they were kept on this network.

    It is None if none was found to fit.
    """
    mesh = kept.mesh
    if chooses_mesh:
        mesh = mesh_that_suits(source.traced.jaxpr, DeviceMesh.from_machine(kept.machine), False)
    free, network = without_constraints(source, mesh), Network(mesh, kept.cost_model)
    try:
        free, best = search_source(free, network, terms, chooses_mesh)
    except InfeasibleError:
        return None
    best = best if best.fits else rescue(best, terms)[0]
    return (free, or_mixed_baseline(best, terms)) if best.fits else None


@contextlib.contextmanager
def blaming_constraints(
    source: Source, network: Network, terms: Terms, chooses_mesh: bool
) -> Iterator[None]:
    """If no plan fits with the program's constraints, say whether one does without them."""
    try:
        yield
    except InfeasibleError as error:
        if not kept_constraints(source):
            raise
        outcome = "there was no time left to try that"
        if not terms.expired:
            outcome = "no plan was found to fit that way either"
            if found := search_freely(source, network, terms, chooses_mesh):
                outcome = f"a plan then FITS, in {format_bytes(found[1].cost.peak_bytes)}"
        error.args = (
            f"{error}\nThe program's own sharding constraints were kept. "
            f'constraints="ignore" (--constraints ignore) drops them: {outcome}.',
        )
        raise


def kept_constraints(source: Source) -> dict[int, Op]:
    """The op of each, by its number among those stated. One that holds no array is among them."""
    ops = {i: x.producer for i, x in enumerate(source.graph.stated) if isinstance(x, Value)}
    return {i: op for i, op in ops.items() if isinstance(op, Constraint) or op in source.own_pins}


def without_constraints(source: Source, mesh: DeviceMesh) -> Source:
    """The program with its own shardings ignored. It keeps the pins that `pins=` gave it."""
    graph, free = source.graph, source.reread(mesh, False)
    given = {
        free.graph.leaves[path]: pin
        for path, op in graph.leaves.items()
        if (pin := graph.pins.get(op))
        and pin != source.own_pins.get(op)
        and (op.results or pin != graph.pins.get(op.tensor.producer))
    }
    return free.repinned(free.graph.with_leaf_pins(given))


def as_written(source: Source, mesh: DeviceMesh) -> tuple[Graph, DeviceMesh] | None:
    """The program held to its constraints and its arguments' shardings, and the mesh for those.

    It is None if the program has neither.
    """
    specs = source.settings.get("own_specs", {})
    theirs = next(iter([*program_meshes(source.traced.jaxpr), *own_meshes(specs)]), None)
    if theirs is not None and theirs.size != mesh.num_devices:
        raise InvalidValueError(
            f"the program's own layout is for {theirs.size} devices, so it cannot be a baseline on "
            f'{mesh.num_devices}: trace it for that many, or pass constraints="ignore"'
        )
    if theirs is not None and not has_same_axes(theirs, mesh):
        own = placed_like(theirs, mesh)
        given = [
            (name, size) for name, size in zip(mesh.names, mesh.shape, strict=True) if size > 1
        ]
        mesh = mesh if given == list(zip(own.names, own.shape, strict=True)) else own
    with prefixed('the program\'s own layout cannot be priced, so pass constraints="ignore"'):
        graph = source.reread(mesh, True).graph
        graph = graph.with_leaf_pins(
            {op: graph.pins[op] for op in graph.arguments.values() if op in graph.pins}
        )
        graph = with_default_pins(pinned(graph, own_pins(specs, graph, mesh), mesh))
    return (graph, mesh) if graph.pins else None
