"""Chooses a schedule together with the layouts, on one mesh.

One ILP holds the layouts of the program as it stands and every change to its schedule. The program
is then rewritten and priced in full, which corrects the memory that the next choice may spend.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.hardware.compiler import habits_of, heap_share
from torusplan.planner.ir.operations import Op
from torusplan.planner.keeping.schedule import Schedule
from torusplan.planner.program.estimate import memory_profile
from torusplan.planner.program.strategies import Strategy
from torusplan.planner.rules.rule import Work
from torusplan.planner.search.baselines import Choices
from torusplan.planner.search.choose import Solved, Terms, search
from torusplan.planner.search.decisions import Options
from torusplan.planner.search.headroom import HIDDEN_TRANSFER_PRICE, headroom_of, wary_seconds
from torusplan.planner.search.least_memory import LeastMemory
from torusplan.planner.search.menu import Menu, Offer, joined, under
from torusplan.planner.search.pricing import price_space
from torusplan.planner.search.space import Space, make_space
from torusplan.planner.solver import GaveUpError, NoSolutionError, solve

_MOST_ROUNDS = 6
_WORTHWHILE_GAIN = 0.002
_QUICK_OPS = 1000  # A round takes longer for a longer program, so it must gain more.
_CAUTIONS = (0.15, 0.5)  # How much worse than foreseen a change in the peak may be, tried in turn.
_FIRST_MARGIN = 0.002  # Of the limit. It is left free after a miss, and more after each other one.
_NOTABLY_EXPOSED = 0.005
_NOTABLY_UNEVEN = (
    0.1  # Of the limit: what layouts must hold over an even split to be worth trading.
)
_JOINT_EFFORT = 0.05

_Strategies = Mapping[Hashable, Strategy]


class Traded(NamedTuple):
    """A plan for the graph that a schedule makes."""

    schedule: Schedule
    plan: Solved


class _Proposal(NamedTuple):
    """A plan to make next, with its likely step and peak, and the `choices` of an offer's nodes."""

    schedule: Schedule
    strategies: _Strategies
    seconds: float
    aim_bytes: int
    limit_bytes: int
    choices: Choices


def trade(menu: Menu, first: Traded, terms: Terms) -> Traded:
    """The fastest plan found that fits on the mesh of `first`, or else the leanest."""
    best = last = first
    tried, misses, is_joined = {first.schedule: terms.limit_bytes}, 0, False

    def is_new(proposal: _Proposal) -> bool:
        """A schedule is worth another try within less memory, for its layouts can be leaner."""
        return proposal.limit_bytes < tried.get(proposal.schedule, math.inf)

    for _ in range(_MOST_ROUNDS):
        if terms.expired and best.plan.fits:
            solver = replace(best.plan.solver, timed_out=True)
            return best._replace(plan=replace(best.plan, solver=solver))
        offer, plan = menu.offer(last.schedule, last.plan, last.plan.space.analysis), last.plan
        misses += not plan.fits
        for caution in _CAUTIONS:
            if (proposal := _for_its_layouts(offer, plan, caution, misses)).schedule not in tried:
                break
        if plan.fits and not is_joined and _may_trade(offer, plan):
            other = _with_other_layouts(offer, plan, proposal, terms)
            proposal, is_joined = min(proposal, other, key=lambda x: x.seconds), True
        least_gain = _WORTHWHILE_GAIN * max(1, len(plan.graph.ops) / _QUICK_OPS)
        is_gain = proposal.seconds < wary_seconds(best.plan) * (1 - least_gain)
        if not is_new(proposal) or (best.plan.fits and not is_gain):
            break
        tried[proposal.schedule] = proposal.limit_bytes
        last = Traded(proposal.schedule, _followed(menu, proposal, plan, terms))
        best = last if last.plan.beats(best.plan) else best
    return best


def _for_its_layouts(offer: Offer, plan: Solved, caution: float, misses: int) -> _Proposal:
    """The best schedule for the layouts that a plan has."""
    cost, machine = plan.cost, plan.network.machine
    profiles = [memory_profile(plan.program, on_host) for on_host in (False, True)]
    strategies = _strategies(plan.space, plan.solution.choices)
    room = headroom_of(plan)
    margin = misses and _FIRST_MARGIN * 3 ** (misses - 1) * plan.limit_bytes

    def within(
        limit_bytes: int, profile: np.ndarray, saved_seconds: float
    ) -> tuple[bool, _Proposal]:
        aim_bytes = int(limit_bytes - caution * abs(limit_bytes - profile.max()) - margin)
        limits = max(0, aim_bytes), machine.device_host_bytes
        found = solve(offer.beside([profile, profiles[1]], limits))
        options = offer.picked(found.choices)
        schedule, peak_bytes = joined(options), offer.peak_bytes(options, profile)
        seconds = cost.step_seconds - saved_seconds + found.cost - offer.current_seconds
        seconds += HIDDEN_TRANSFER_PRICE * (cost.transfer_seconds - cost.exposed_transfer_seconds)
        seconds += room.lost_seconds(peak_bytes, is_filled=any(schedule))
        return found.feasible, _Proposal(
            schedule, strategies, seconds, aim_bytes, limit_bytes, found.choices[1:]
        )

    every = [within(x, profiles[0], 0.0) for x in room.limits(plan.limit_bytes)]
    if (forgone := plan.program.forgone) and forgone.seconds > _WORTHWHILE_GAIN * cost.step_seconds:
        every.append(within(room.safe_bytes, *forgone))  # This leaves room for all prefetching.
    return min(
        (x for fits, x in reversed(every) if fits), key=lambda x: x.seconds, default=every[0][1]
    )


def _may_trade(offer: Offer, plan: Solved) -> bool:
    """Whether the layouts could gain from more memory, or the schedule from leaner layouts."""
    cost, machine = plan.cost, plan.network.machine
    even_bytes = LeastMemory(plan.space.analysis).on_any_mesh(machine.num_devices)
    is_uneven = (
        cost.peak_bytes - heap_share(machine) * even_bytes > _NOTABLY_UNEVEN * plan.limit_bytes
    )
    is_costly = offer.current_seconds - offer.least_seconds > _WORTHWHILE_GAIN * cost.step_seconds
    is_full = cost.peak_bytes > (1 - _NOTABLY_UNEVEN) * plan.limit_bytes
    is_exposed = cost.exposed_seconds > _NOTABLY_EXPOSED * cost.step_seconds
    return (is_uneven and is_costly) or (is_exposed and (is_full or is_costly))


def _with_other_layouts(offer: Offer, plan: Solved, alone: _Proposal, terms: Terms) -> _Proposal:
    """The best schedule and layouts together, within the same memory as the schedule `alone`."""
    prices, price = plan.prices or price_space(plan.space), plan.hidden_price or 1.0
    layouts = prices.problem(max(0, alone.aim_bytes), price)
    start = (*plan.solution.choices, *alone.choices)
    found = solve(
        offer.joined_to(layouts, plan.network.machine.device_host_bytes),
        time_limit_seconds=terms.seconds_left,
        starts=[start],
        effort=_JOINT_EFFORT,
    )
    certain, hideable = prices.seconds(start)
    before = certain + price * hideable + sum(x.seconds for x in offer.picked(start))
    return alone._replace(
        schedule=joined(offer.picked(found.choices)),
        strategies=_strategies(plan.space, found.choices),
        seconds=alone.seconds + found.cost - before if found.feasible else math.inf,
    )


def _strategies(space: Space, choices: tuple[int, ...]) -> _Strategies:
    """Those of the leaves and the matrix products, by origin. The rest follow from them."""
    ops = [op for op in space.nodes if _is_decisive(op, space)]
    ops.sort(key=lambda op: not op.is_repeat)
    found: dict[Hashable, Strategy] = {}
    for op in ops:
        strategy = space.options[op][choices[space.nodes[op]]]
        found[op.origin] = found[op.origin, op.is_repeat] = strategy
    return found


def _is_decisive(op: Op, space: Space) -> bool:
    is_leaf = (
        op.port is not None and op.region.control is None and op.name in ("argument", "result")
    )
    return is_leaf or space.analysis.rules[op].work is Work.MATMUL


def _followed(menu: Menu, proposal: _Proposal, like: Solved, terms: Terms) -> Solved:
    """A schedule's best plan that has the proposed strategies, on the mesh of another."""
    schedule, strategies = proposal[:2]
    analysis = analyse(under(menu.graph, schedule), habits_of(menu.machine))
    space = make_space(analysis, like.network)
    prices, masks = price_space(space), dict[int, np.ndarray]()
    matching = functools.cache(_matching)
    for op in (op for op in space.nodes if _is_decisive(op, space)):
        if wanted := strategies.get((op.origin, op.is_repeat), strategies.get(op.origin)):
            node = space.nodes[op]
            if (mask := matching(space.options[op], wanted) & masks.get(node, True)).any():
                masks[node] = mask
    later_prices = [x for x in terms.hidden_prices if x >= (like.hidden_price or 0)]
    # Or the layouts would take whatever room the schedule has left on purpose.
    own = replace(terms, limit_bytes=proposal.limit_bytes, hidden_prices=later_prices)
    own = replace(own, whole_bytes=terms.limit_bytes)
    try:
        narrow = prices.only(masks)
        start = solve(narrow.problem(None, like.hidden_price or 1.0), draft=True).choices
        found = search(space, own, narrow, [start])
    except (NoSolutionError, GaveUpError):
        found = search(space, own, prices)
    ilp = found.solver.ilp and replace(found.solver.ilp, exhaustive=False)
    solver = replace(found.solver, ilp=ilp)
    return replace(found, prices=prices, solver=solver, limit_bytes=terms.limit_bytes)


def _matching(options: Options, strategy: Strategy) -> np.ndarray:
    return np.array([options[choice] == strategy for choice in range(len(options))])
