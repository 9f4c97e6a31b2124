"""What the shardings that a program has of its own cost: when they are kept, and as a baseline."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.base.layout import Shape, group_size
from torusplan.planner.base.units import format_seconds
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.hardware.network import Network
from torusplan.planner.ir.operations import Op, Operand
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.anytime import plan_on
from torusplan.planner.search.choose import HIDDEN_PRICES, Terms, rescue
from torusplan.reports.summarise import axes_of, figures
from torusplan.reports.summary import Baseline, Constraints
from torusplan.reports.wording import change_text, mesh_text, some
from torusplan.searching import as_written, kept_constraints, search_freely
from torusplan.source import Source

_NOTABLE_GAIN = 0.001
_MOST_PLACES = 8


def own_baseline(source: Source, planned: Planned) -> list[Baseline]:
    """Under `constraints="baseline"`, the best plan that keeps to the program's own layout."""
    is_asked = source.settings.get("constraints") == "baseline"
    if not is_asked:
        return []
    source = source.in_form(source.form.unstaged) if source.form.stages else source
    if (written := as_written(source, source.mesh)) is None:
        return []
    graph, mesh = written
    network = Network(mesh, planned.network.cost_model)
    terms = _terms(planned)
    own = plan_on(analyse(graph, habits_of(network.machine)), network, terms)
    own = own if own.fits else rescue(own, terms)[0]
    where = "" if mesh == planned.network.mesh else f", on {mesh_text(axes_of(mesh))}"
    return [Baseline(f"the program's own layout{where}", figures(own.cost, planned))]


def constraints_of(source: Source, planned: Planned) -> Constraints | None:
    """Solve the program again without its constraints, if it has any and they were kept."""
    graph, mesh = planned.graph, planned.network.mesh
    stated = kept_constraints(source)
    # A constraint on a scalar, a constant or a value that nothing reads can only fix the mesh.
    holding = {i: op for i, op in stated.items() if op in graph.pins and op.results[0].size > 1}
    held = holding or (stated if planned.was_free_to_move else {})
    if not held:
        return None
    found = search_freely(source, planned.network, _terms(planned), planned.was_free_to_move)
    free, best = found or (source, planned)  # The plan itself is one that needs no constraints.
    met: dict[Operand, set[Shape]] = defaultdict(set)
    for x in best.program.buffers:
        met[x.value].add(tuple(group_size(axes, best.network.mesh.shape) for axes in x.layout.dims))

    def binds(number: int, op: Op) -> bool:
        """Whether the free plan never splits the value into the parts that were asked for."""
        asked = [None if x is None else group_size(x, mesh.shape) for x in graph.pins[op].dims]
        splits = met.get(free.graph.stated[number], ())
        return bool(splits) and not any(
            all(x in (None, y) for x, y in zip(asked, parts, strict=True)) for parts in splits
        )

    gains = best.cost.step_seconds < planned.cost.step_seconds * (1 - _NOTABLE_GAIN)
    binding = dict.fromkeys(op for number, op in holding.items() if gains and binds(number, op))
    return Constraints(
        count=len(set(held.values())),
        places=tuple(Counter(op.source for op in dict.fromkeys(held.values())).most_common()),
        binding=tuple(Counter(op.source for op in binding).most_common()),
        ignored=figures(best.cost, planned),
        ignored_mesh=axes_of(best.network.mesh),
    )


def constraints_text(constraints: Constraints, step_seconds: float) -> Iterator[str]:
    """How many there are, what ignoring them would gain, and where those are that bind."""
    count, free = constraints.count, constraints.ignored
    them = "it" if count == 1 else "them"
    yield f"The plan keeps the program's {count} sharding constraint{'s' * (count > 1)}."
    if not free.fits or free.step_seconds >= step_seconds * (1 - _NOTABLE_GAIN):
        places = _places(constraints.places)
        yield f"No faster plan was found without {them}, so none binds: {places}."
        return
    yield (
        f'With constraints="ignore" (--constraints ignore), the predicted step is '
        f"{format_seconds(free.step_seconds)} ({change_text(step_seconds, free.step_seconds)}), on "
        f"the mesh {mesh_text(constraints.ignored_mesh)}."
    )
    if bind := sum(n for _, n in constraints.binding):
        yield (
            f"{bind} of them bind{'s' * (bind == 1)}, in that the faster plan has another layout "
            f"there: {_places(constraints.binding)}."
        )
    else:
        yield (
            "No constraint asks for a split that the faster plan lacks. The loss comes from fixing "
            f"the mesh, its axes or where a value is resharded: {_places(constraints.places)}."
        )


def _places(places: tuple[tuple[str, int], ...]) -> str:
    return some([place + (f" ({n})" if n > 1 else "") for place, n in places], _MOST_PLACES)


def _terms(planned: Planned) -> Terms:
    seconds = planned.time_limit_seconds
    deadline = seconds and time.monotonic() + seconds
    return Terms(planned.limit_bytes, HIDDEN_PRICES if planned.overlaps else (), deadline)
