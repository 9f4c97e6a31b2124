"""Gives the baselines the freedom that the plan had, through the policies that people use."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from torusplan.planner.analysis.roles import batch_leaves, state_by_row
from torusplan.planner.frontend.form import AS_WRITTEN
from torusplan.planner.frontend.microbatches import open_calls
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.choose import HIDDEN_PRICES, Terms
from torusplan.planner.search.least_memory import LeastMemory
from torusplan.planner.search.menu import under
from torusplan.planner.search.rivals import Comparer, Priced
from torusplan.planner.search.roofline import Roofline
from torusplan.searching import menu_of
from torusplan.source import Source


class _Form(NamedTuple):
    words: list[str]
    comparer: Comparer


def usual_baselines(
    source: Source, planned: Planned, own: Comparer, seconds: float
) -> dict[str, Priced]:
    """Each scheme under its fastest policy that fits, or none if that takes over `seconds`.

    The microbatches are the plan's, or else there are none. The program is as it was written.
    """
    deadline, sources = time.monotonic() + seconds, list(_with_counts(source.in_form(AS_WRITTEN)))
    if len(sources) == 1 and not any(source.freedom) and not any(source.form):
        return own.baselines(seconds)
    families: dict[int, list[tuple[str, Priced]]] = {}
    for words, each in sources:
        fitted: set[int] = set()
        for form in _forms(each, planned) if any(each.freedom) else [_plain(each, planned, own)]:
            found = form.comparer.baselines(deadline - time.monotonic())
            if not found:
                return {}
            suffix = f" ({', '.join(form.words + words)})" if form.words + words else ""
            for family, (name, priced) in enumerate(found.items()):
                families.setdefault(family, []).append((name + suffix, priced))
                fitted |= {family} if planned.has_room_for(priced.cost) else set()
            if len(fitted | _hopeless(form.comparer, planned)) == len(found):
                break

    def rank(row: tuple[str, Priced]) -> tuple[int, float]:
        cost = row[1].cost
        return (0 if planned.has_room_for(cost) else cost.peak_bytes), cost.step_seconds

    return dict(min(rows, key=rank) for rows in families.values())


def _with_counts(source: Source) -> Iterator[tuple[list[str], Source]]:
    counts = source.settings.get("microbatches", [1])
    is_split = counts[0] > 1 and any(not x.axis for x in open_calls(source.traced.jaxpr))
    yield [f"{counts[0]} microbatches"] * is_split, source.unscheduled()
    if is_split:
        yield [], source.with_counts((1, *counts[1:]))


def _plain(source: Source, planned: Planned, own: Comparer) -> _Form:
    return _Form([], own if source.graph is planned.graph else Comparer(planned, source.graph))


def _forms(source: Source, planned: Planned) -> list[_Form]:
    """Those that may fit, and at least the leanest. The one with the least compute comes first."""
    menu = menu_of(source, Terms(planned.limit_bytes, HIDDEN_PRICES if planned.overlaps else ()))
    policies = {"matmuls saved": (True, False), "layers recomputed": (False, False)}
    policies = policies if menu.freedom.recompute else {}
    policies |= {"layer input offloaded": (False, True)} if menu.freedom.offload else {}
    schedules = {menu.usual(*options): name for name, options in reversed(policies.items())}
    forms = [_Form([], Comparer(planned, source.graph))]
    forms += [
        _Form([name], Comparer(planned, under(menu.graph, schedule)))
        for schedule, name in reversed(schedules.items())
        if schedule.policies
    ]
    if any(op.is_repeat for op in source.graph.ops) and len(forms) > 1:
        forms[0].words.append("checkpoints as written")
    shape, machine = planned.network.mesh.shape, planned.network.machine
    least = [LeastMemory(x.comparer.analysis).on(shape) for x in forms]
    most = max(min(least), planned.limit_bytes)
    return sorted(
        (form for form, nbytes in zip(forms, least, strict=True) if nbytes <= most),
        key=lambda x: (
            "layer input offloaded" in x.words,
            Roofline(x.comparer.analysis, machine).least_seconds(),
        ),
    )


def _hopeless(comparer: Comparer, planned: Planned) -> set[int]:
    """Data parallelism, which is the first family, fits under no policy if the state does not."""
    analysis = comparer.analysis
    batch = batch_leaves(analysis)
    state = set(analysis.graph.arguments.values()).difference(batch, state_by_row(batch, analysis))
    return {0} if sum(op.tensor.nbytes for op in state) > planned.limit_bytes else set()
