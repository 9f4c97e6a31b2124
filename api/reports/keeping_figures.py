"""Gathers what a plan keeps, recomputes and offloads, and what each costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torusplan.planner.analysis.analyser import Analysis
from torusplan.planner.frontend.microbatches import open_calls
from torusplan.planner.ir.operations import Control, Op, ToDevice, Value, maker_of
from torusplan.planner.program.clock import runs_of
from torusplan.planner.program.instructions import Compute, Move
from torusplan.planner.program.planned import Planned
from torusplan.planner.program.tasks import transfer_seconds
from torusplan.planner.rules.rule import Work
from torusplan.reports.in_stages import weight_stacks
from torusplan.reports.passes_apart import (
    Waiting,
    first_on_host,
    is_carried,
    names_behind,
    names_of,
    original_of,
    repeating_scan,
    waiting_buffers,
)
from torusplan.reports.path_folding import fold_layers
from torusplan.reports.summary import Activations, Keeping, Microbatches, Treatment
from torusplan.source import Source

LAYER_INPUT, LIGHT_OPS = "the layer's input", "light ops"


def keeping_of(
    source: Source, planned: Planned, analysis: Analysis, forms: Mapping[Value, str]
) -> Keeping | None:
    """None for a plan that keeps everything on the device, and was given no choice about it."""
    calls = microbatches_of(source)
    repeats = [x for x in planned.program.computes() if x.op.is_repeat]
    if not (repeats or calls or planned.cost.host_bytes or any(source.freedom)):
        return None
    link_seconds, waiting = _link_seconds(planned), waiting_buffers(planned.program, analysis)
    rows = [
        *_waiting(waiting, analysis, forms, link_seconds),
        *(_repeated(x, analysis) for x in repeats if x.op.results),
    ]
    if staged := [x.source for x in planned.graph.root.controls() if x.timetable]:
        # The two scans of layers that were unrolled have the lines of their first ops.
        rows = [replace(x, scan=staged[0]) if x.scan in staged else x for x in rows]
    senders = {x.sender for x in waiting}
    leaf_seconds = sum((x for op, x in link_seconds.items() if op not in senders), 0.0)
    return Keeping(*source.freedom, _joined(rows), leaf_seconds, calls)


def microbatches_of(source: Source) -> tuple[Microbatches, ...]:
    """The counts that were left to the planner."""
    calls = open_calls(source.traced.jaxpr) if "microbatches" in source.settings else ()
    return tuple(Microbatches(x.source, x.parts, x.rows, x.axis) for x in calls)


def _link_seconds(planned: Planned) -> dict[Op, float]:
    """The time of the transfers, by the op that first has their value in host memory."""
    totals: dict[Op, float] = defaultdict(float)
    for block in planned.program.root.blocks():
        for item in block.instructions:
            if seconds := runs_of(item, block.region) * transfer_seconds(item, planned.network):
                assert isinstance(item, Compute | Move)
                value = item.results[0].value
                if isinstance(item, Compute) and isinstance(item.op, ToDevice):
                    value = next(item.op.values())[1]
                totals[first_on_host(value)] += seconds
    return totals


def _waiting(
    waiting: Sequence[Waiting],
    analysis: Analysis,
    forms: Mapping[Value, str],
    link_seconds: Mapping[Op, float],
) -> Iterator[Activations]:
    folds = fold_layers(dict.fromkeys(forms.values(), 0))
    patterns = {path: fold.pattern for fold in folds for path in fold.paths}
    values = {original_of(x.value, analysis) for x in waiting}
    stacks = {original_of(x, analysis) for x in weight_stacks(analysis.graph)}
    for buffer, value, scan, sender in waiting:
        names, value = names_of(value, analysis), original_of(value, analysis)
        maker = maker_of(value)
        what = maker.kind if isinstance(maker, Control) else maker.title
        if is_carried(value):
            what = LAYER_INPUT
        elif value in forms and _is_cast(value):
            what = f"a copy of {patterns[forms[value]]}"
        elif value in stacks:
            what = "the stages' copy of the weights"
        row = _row("offloaded" if buffer.value.on_host else "kept", what, names, maker.source, scan)
        yield replace(
            row,
            bytes_per_device=buffer.nbytes + buffer.host_bytes,
            seconds=link_seconds[sender] if sender else 0.0,
            made_from=() if names else names_behind(value, values, analysis),
        )


def _is_cast(value: Value) -> bool:
    return bool(value.producer.port) or value.producer.name == "convert_element_type"


def _repeated(compute: Compute, analysis: Analysis) -> Activations:
    op = compute.op
    names = tuple(dict.fromkeys(x for value in op.results for x in names_of(value, analysis)))
    is_heavy = compute.rule.work in (Work.MATMUL, Work.OTHER)
    what = op.title if is_heavy else LIGHT_OPS
    # A view of a named value adds nothing to it, and may lie on another line.
    names = names if is_heavy or any(x.names for x in op.results) else ()
    row = _row("recomputed", what, names, op.source, repeating_scan(op))
    return replace(row, seconds=op.region.count * compute.seconds)


def _row(
    treatment: Treatment, what: str, names: tuple[str, ...], source: str, scan: Control | None
) -> Activations:
    if scan is None:
        return Activations(treatment, what, names, source)
    first = int(scan.params.get("first", 0))
    count = scan.timetable.layers if scan.timetable else int(scan.params["length"])
    layers = first, first + count - 1
    return Activations(treatment, what, names, source, scan.source, layers)


def _joined(rows: list[Activations]) -> tuple[Activations, ...]:
    """Those that differ only in their figures count together."""
    alike: dict[Activations, list[Activations]] = defaultdict(list)
    for row in rows:
        alike[replace(row, bytes_per_device=0, seconds=0.0)].append(row)
    return tuple(
        replace(
            row,
            bytes_per_device=sum(x.bytes_per_device for x in own),
            seconds=sum(x.seconds for x in own),
        )
        for row, own in alike.items()
    )
