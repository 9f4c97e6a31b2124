"""The parts of a report on what is kept, recomputed and offloaded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.reports.blocks import Bullets, Section, Table
from torusplan.reports.path_folding import fold_trees
from torusplan.reports.summary import Activations, Keeping, Microbatches, Summary, Treatment
from torusplan.reports.wording import change_text, some

_TREATMENTS = get_args(Treatment)
_NOTABLE_SHARE = 0.05  # Of what one part of a program treats alike.
_NEGLIGIBLE_SHARE = 0.002  # Of the peak, or of the step.
_MOST_LINES = 3
_MOST_NAMES = 8
_MOST_ARGUMENTS = 4
_MOST_ROWS = 20


def keeping_sections(summary: Summary) -> Iterator[Section]:
    """There are none for a plan that keeps everything and had no choice."""
    keeping = summary.keeping
    if keeping and (sentences := list(_sentences(summary, keeping))):
        rows = list(_rows(summary, keeping.activations))
        header = ["layers", "", "source", "per device", "time", "values"]
        tables = [Table(header, "ttcnnc", rows, _MOST_ROWS).compact()] * bool(rows)
        yield Section("Kept, recomputed and offloaded (predicted)", [Bullets(sentences), *tables])
    if summary.frontier:
        yield _frontier(summary)


def total_bytes(keeping: Keeping, treatment: Treatment) -> int:
    """What the values that are treated so take of a device, or of its share of the host."""
    return sum(x.bytes_per_device for x in keeping.activations if x.treatment == treatment)


def total_seconds(keeping: Keeping, treatment: Treatment) -> float:
    """The time of their recomputation, or of their transfers."""
    return sum(x.seconds for x in keeping.activations if x.treatment == treatment)


def microbatches_text(call: Microbatches) -> str:
    """As in `4 microbatches of 8 for the 32 rows at train.py:12`."""
    one, many, units = ("microbatch", "microbatches", "rows")
    if call.axis:
        one, many, units = ("chunk", "chunks", "positions")
    return (
        f"{call.count} {many if call.count > 1 else one} of {call.rows // call.count} for the "
        f"{call.rows} {units} at {call.source}"
    )


def _sentences(summary: Summary, keeping: Keeping) -> Iterator[str]:
    if keeping.activations:
        chooser = "The planner chose what to recompute" if keeping.recompute else None
        seconds = total_seconds(keeping, "recomputed")
        yield (
            f"{chooser or 'Recomputation is as the program is written'}"
            + (f": it takes {format_seconds(seconds)} of compute" if seconds else ": there is none")
            + f". {format_bytes(total_bytes(keeping, 'kept'))} of values are kept on each device "
            "for the backward pass."
        )
    if nbytes := total_bytes(keeping, "offloaded"):
        yield (
            f"{format_bytes(nbytes)} of values wait for it in host memory. Their transfers take "
            f"{format_seconds(total_seconds(keeping, 'offloaded'))}."
        )
    if hosted := [x for x in summary.tensors if x.on_host]:
        paths = [x.path for x in summary.tensors]
        sizes = {x.path: x.bytes_per_device for x in hosted}
        folds = fold_trees(dict.fromkeys(sizes, 0), among=paths)
        folds.sort(key=lambda fold: -sum(sizes[path] for path in fold.paths))
        kinds = " and ".join(dict.fromkeys(f"{x.role}s" for x in hosted))
        yield (
            f"{format_bytes(sum(sizes.values()))} of {kinds} live in host memory, and their "
            f"transfers take {format_seconds(keeping.leaf_transfer_seconds)}: "
            f"{some([x.name for x in folds], _MOST_ARGUMENTS)}."
        )
    if keeping.offload and not summary.predicted.host_bytes:
        yield "Nothing is offloaded."
    if keeping.microbatches:
        calls = ", and ".join(map(microbatches_text, keeping.microbatches))
        yield f"{'The plan runs' if summary.staged else 'The planner chose'} {calls}."


def _rows(summary: Summary, activations: Sequence[Activations]) -> Iterator[list[str]]:
    """For each part of a scan and each treatment, the costliest lines, and a row for the rest."""
    groups: dict[tuple[bool, str, tuple[int, ...], int], list[Activations]] = defaultdict(list)
    for x in activations:
        groups[not x.scan, x.scan or "", x.layers or (), _TREATMENTS.index(x.treatment)].append(x)
    own, scans = summary.predicted, {x.scan for x in activations} - {None}
    for (_, scan, layers, _), group in sorted(groups.items()):
        is_timed = group[0].treatment == "recomputed"
        costs: dict[str, float] = defaultdict(float)
        for x in group:
            costs[x.source] += _cost(x)
        total = sum(costs.values())
        if total < _NEGLIGIBLE_SHARE * (own.step_seconds if is_timed else own.peak_bytes):
            continue
        lines = sorted(costs, key=lambda line: -costs[line])
        shown = [x for x in lines[:_MOST_LINES] if costs[x] >= _NOTABLE_SHARE * total]
        shown = lines if len(lines) == len(shown) + 1 else shown
        part = "-".join(map(str, dict.fromkeys(layers))) + f" at {scan}" * (len(scans) > 1)
        outside = "outside" if summary.staged else "no scan"
        head = [part if scan else outside * bool(scans), group[0].treatment]
        for line in shown:
            yield [*head, line, *_cells([x for x in group if x.source == line])]
        if rest := [x for x in group if x.source not in shown]:
            yield [*head, f"{len(lines) - len(shown)} other lines", *_cells(rest)]


def _cost(row: Activations) -> float:
    return row.seconds if row.treatment == "recomputed" else row.bytes_per_device


def _cells(rows: Sequence[Activations]) -> list[str]:
    nbytes, seconds = sum(x.bytes_per_device for x in rows), sum(x.seconds for x in rows)
    costs: dict[str, float] = defaultdict(float)
    for x in rows:
        costs[x.label] += _cost(x)
    named = any(x.names for x in rows)
    return [
        format_bytes(nbytes) if nbytes else "",
        format_seconds(seconds) if seconds else "",
        some(sorted(costs, key=lambda x: -costs[x]), _MOST_NAMES if named else _MOST_LINES),
    ]


def _frontier(summary: Summary) -> Section:
    step_seconds, has_host = (
        summary.predicted.step_seconds,
        any(x.host_bytes for x in summary.frontier),
    )
    rows = [
        [
            format_bytes(x.peak_bytes),
            format_bytes(x.host_bytes) * has_host,
            format_seconds(x.step_seconds),
            "this plan" if x.is_plan else change_text(step_seconds, x.step_seconds),
        ]
        for x in summary.frontier
    ]
    table = Table(["memory", "host memory", "step", "against plan"], "nnnn", rows).compact()
    held = "layouts, pipeline" if summary.staged else "layouts"
    note = (
        f"The other rows are rough estimates, for this plan's {held} and microbatches. "
        "plan.what_if(memory_limit=...) plans one in full."
    )
    return Section("Time against memory (estimated)", [table, note])
