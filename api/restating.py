"""Chooses whether to pad a program or to part its fused weights. Each form has its own search."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from torusplan.planner.base.errors import InfeasibleError
from torusplan.planner.base.units import format_seconds
from torusplan.planner.frontend.form import AS_WRITTEN, Form
from torusplan.planner.frontend.unfusing import fused_cuts
from torusplan.planner.search.choose import Terms
from torusplan.planner.search.headroom import wary_seconds
from torusplan.planner.search.plainest import NEAR
from torusplan.planner.search.promising import Losses, padding_to_fit
from torusplan.searching import Found, with_search_of
from torusplan.source import Source

_MESHES_AS_WRITTEN = "the other meshes were solved for the program as written"


def search_forms(
    first: Source,
    search: Callable[[Source], Found],
    on_its_mesh: Callable[[Source], Found],
    terms: Terms,
) -> Found:
    """The plan of the program as written, unless another form is notably faster or alone fits.

    `search` is the whole search. `on_its_mesh` keeps the source's mesh and its microbatches.

    Raises:
        InfeasibleError: No plan was found to fit.
    """
    try:
        best = earliest = search(first)
    except InfeasibleError as error:
        form = padding_to_fit(first.graph.unstaged, first.mesh.shape, terms.limit_bytes)
        if not any(form):
            raise
        try:
            padded = first.in_form(form._replace(stages=first.form.stages))
            return _noted(search(padded), f"{AS_WRITTEN} (no fit)")
        except InfeasibleError as again:
            raise _of_both(error, again, form) from None
    tried = {AS_WRITTEN: format_seconds(earliest[1].cost.step_seconds)}
    for source in _promising(earliest, terms):
        tried[form := source.form.unstaged] = "no fit"
        with contextlib.suppress(InfeasibleError):
            found = on_its_mesh(source)
            tried[form] = format_seconds(found[1].cost.step_seconds)
            if wary_seconds(found[1]) * (1 + NEAR) < wary_seconds(best[1]):
                best = found
    del tried[best[0].form.unstaged]
    planned = with_search_of(earliest[1], best[1], _MESHES_AS_WRITTEN)
    solver = replace(planned.solver, timed_out=planned.solver.timed_out or terms.expired)
    others = "; ".join(f"{form} ({outcome})" for form, outcome in tried.items())
    return _noted((best[0], replace(planned, solver=solver)), others) if tried else best


def _of_both(plain: InfeasibleError, padded: InfeasibleError, form: Form) -> InfeasibleError:
    """The refusal that claims no more than both searches showed, or else the nearer one."""
    error = min(plain, padded, key=lambda x: (x.proven, x.least_bytes or math.inf))
    own, other = (AS_WRITTEN, f"with {form}") if error is plain else (f"with {form}", AS_WRITTEN)
    error.args = (f"{error}\nThat is of the program {own}. None was found {other} either.",)
    return error


def _promising(found: Found, terms: Terms) -> Iterator[Source]:
    source, planned = found
    if terms.expired or not (losses := Losses(planned)).is_notable:
        return
    source, mesh = source.unscheduled(), planned.network.mesh
    stages = source.form.stages
    if fused_cuts(source.graph.unstaged.root):
        yield (source := source.in_form(Form(True, (), stages), mesh))
    for form in losses.paddings(source.graph.unstaged, source.form.unfused):
        if not terms.expired:
            yield source.in_form(form._replace(stages=stages), mesh)


def _noted(found: Found, others: str) -> Found:
    source, planned = found
    how = f"with {form}" if any(form := source.form.unstaged) else form
    note = f"the bound is for the program {how}; its other forms that were solved: {others}"
    solver = replace(planned.solver, restrictions=(*planned.solver.restrictions, note))
    return source, replace(planned, solver=solver)
