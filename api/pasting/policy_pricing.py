"""Prices a program whose scan over layers has one `jax.checkpoint` policy."""

from collections.abc import Sequence
from typing import NamedTuple

from torusplan.pasting.layer_policy import INPUT_NAME, PRODUCTS, LayerPolicy, candidates
from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.ir.operations import Item, Op, values_made
from torusplan.planner.keeping.directions import Pair
from torusplan.planner.keeping.schedule import Policy, Schedule, item_number, value_number
from torusplan.planner.keeping.stretches import find_stretches
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.choose import Terms, search
from torusplan.planner.search.menu import base_graph, under
from torusplan.planner.search.space import make_space
from torusplan.reports.passes_apart import is_carried
from torusplan.reports.summary import Activations
from torusplan.source import Source


class Chosen(NamedTuple):
    """A policy. If it could be priced, `source` and `plan` are the program's under it.

    Attributes:
        scan: The line of the scan whose body it is for; None if the layers are not in one.
        is_nearest: False if a policy nearer to the plan was not found to fit.
    """

    policy: LayerPolicy
    scan: str | None
    source: Source
    plan: Planned
    is_priced: bool = False
    is_nearest: bool = True


def choose_policy(
    rows: Sequence[Activations], source: Source, plan: Planned, terms: Terms
) -> Chosen:
    """The nearest to the plan that fits, or else the nearest."""
    scan, policies = rows[0].scan, list(candidates(rows))
    tried: list[Chosen] = []
    for policy in policies if source.schedule else ():
        if not (own := under_policy(source, source.schedule or Schedule(), policy, scan)):
            break
        space = make_space(analyse(own.graph, habits_of(plan.network.machine)), plan.network)
        tried.append(Chosen(policy, scan, own, search(space, terms), True, not tried))
        if tried[-1].plan.fits:
            return tried[-1]
    return tried[0] if tried else Chosen(policies[0], scan, source, plan)


def under_policy(
    source: Source, rest: Schedule, policy: LayerPolicy, scan: str | None
) -> Source | None:
    """The program with a policy for the scan at a line, and `rest` elsewhere.

    It is None if no scan there is open to a schedule.
    """
    graph, own = base_graph(source.unscheduled().graph, source.freedom), {}
    for stretch in find_stretches(graph):
        if stretch.pair and stretch.pair.forward.source == scan:
            loop = item_number(stretch.pair.forward)
            redone = sorted(item_number(x) for x in stretch.repeatable if not _saves(policy, x))
            own[loop] = Policy(loop, stretch.trips, tuple(redone), _hosted(policy, stretch.pair))
    if not own:
        return None
    others = (x for x in rest.policies if x.loop not in own)
    schedule = rest._replace(policies=(*others, *own.values()))
    return source.scheduled(schedule, under(graph, schedule))


def _saves(policy: LayerPolicy, item: Item) -> bool:
    names = {name for value in values_made(item) for name in value.names}
    is_dot = policy.usual == "dots" and isinstance(item, Op) and item.name in PRODUCTS
    is_named = not names.isdisjoint(policy.saved + policy.offloaded)
    return is_named or is_dot or policy.usual == "everything"


def _hosted(policy: LayerPolicy, pair: Pair) -> tuple[tuple[int, int], ...]:
    values = [x for item in pair.forward.bodies[0].items for x in values_made(item)]
    hosted = [x for x in values if set(x.names) & set(policy.offloaded)]
    if INPUT_NAME in policy.offloaded:
        hosted += sorted(filter(is_carried, values), key=lambda x: -x.nbytes)[:1]
    return tuple(sorted(set(map(value_number, hosted))))
