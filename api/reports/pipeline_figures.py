"""Gathers what a report says of a plan's pipeline, or of why it has none."""

from collections.abc import Iterable

from torusplan.planner.ir.stages import Timetable
from torusplan.planner.pipelining.choices import Trial, Verdict
from torusplan.planner.program.estimate import Collective
from torusplan.planner.program.planned import Planned
from torusplan.reports.in_stages import is_unrolled, stage_weights
from torusplan.reports.summary import Pipelining, Staged

_INHERITED = Verdict("it keeps the pipeline of the plan that it was made from")


def pipelining_of(planned: Planned) -> Pipelining | None:
    """None if no pipeline was considered."""
    staging = planned.graph.staging
    if not (staging or planned.pipelining):
        return None
    verdict = planned.pipelining or _INHERITED
    trials = tuple(
        Trial(x.name, x.step_seconds and float(x.step_seconds), x.is_solved) for x in verdict.trials
    )
    return Pipelining(verdict.reason, trials, staging and _staged(planned, staging.timetable))


def _staged(planned: Planned, table: Timetable) -> Staged:
    graph, stages = planned.graph, table.stages
    crossing = [x for x in planned.collectives if x.charged and stages.axis in x.axes]
    ticks = {x.region for x in graph.root.controls() if x.timetable}
    own = {x.op.id for x in planned.program.computes() if x.strategy.collectives}
    shifts = {x for x in own if graph.ops[x].region in ticks}
    handed = [x for x in crossing if x.op in shifts and x.kind == "permute"]
    others = [x for x in crossing if x.op not in shifts or x.kind != "permute"]
    return Staged(
        stages=stages.size,
        axis=planned.network.mesh.names[stages.axis],
        microbatches=table.microbatches,
        repeats=stages.repeats,
        schedule=stages.schedule,
        layers=table.layers,
        padding_layers=table.places - table.layers,
        unrolled=any(is_unrolled(*x) for x in stage_weights(graph).items()),
        holds_ends=stages.holds_ends,
        ticks=table.ticks,
        idle_share=table.bubble,
        bubble_seconds=float(planned.cost.bubble_seconds),
        slots=table.slots if _has_backward_ticks(planned) else 0,
        permute_seconds=_seconds(handed),
        exposed_permute_seconds=_exposed_seconds(handed),
        other_seconds=_seconds(others),
        exposed_other_seconds=_exposed_seconds(others),
    )


def _has_backward_ticks(planned: Planned) -> bool:
    return any(x.timetable and x.annotations.is_backward for x in planned.graph.root.controls())


def _seconds(collectives: Iterable[Collective]) -> float:
    return float(sum(x.seconds for x in collectives))


def _exposed_seconds(collectives: Iterable[Collective]) -> float:
    return max(0.0, float(sum(x.seconds - x.hidden_seconds for x in collectives)))
