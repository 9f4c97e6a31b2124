"""What differs between two plans: their figures, layouts and collectives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.reports.blocks import Document, Section, Table
from torusplan.reports.keeping_sections import microbatches_text, total_seconds
from torusplan.reports.page import Page
from torusplan.reports.path_folding import fold_trees
from torusplan.reports.summary import Collectives, Names, Summary, Tensor, to_data
from torusplan.reports.wording import change_text, mesh_text, share_text, some, spec_text

_MOST_ROWS = 30
_MOST_PARTS = 3


@dataclass(frozen=True)
class Traffic:
    """The runs, bytes and seconds of one kind of collective on some axes, before and after."""

    kind: str
    axes: Names
    count: tuple[int, int]
    bytes: tuple[int, int]
    seconds: tuple[float, float]


@dataclass(frozen=True)
class Changed:
    """A leaf whose type, layout or memory differs. It is None in a plan that lacks it."""

    path: str
    before: Tensor | None
    after: Tensor | None


class Diff(Page):
    """What `Plan.diff` returns."""

    def __new__(cls, before: Summary, after: Summary) -> "Diff":
        tensors = list(_changed_tensors(before, after))
        traffic = changed_traffic(before.collectives, after.collectives)
        sections = [
            _figures(before, after),
            _layouts(tensors, after.tensors),
            *_keeping(before, after),
            _collectives(traffic),
        ]
        if before.assumptions != after.assumptions:
            sections.append(_assumptions(before, after))
        data = {
            "before": _headline(before),
            "after": _headline(after),
            "tensors": list(map(to_data, tensors)),
            "collectives": list(map(to_data, traffic)),
        }
        return cls._of(Document("Two plans compared", _verdict(before, after), sections), data)


def changed_traffic(before: Iterable[Collectives], after: Iterable[Collectives]) -> list[Traffic]:
    """The totals that differ, the largest change in time first. Axes count in any order."""
    sides: dict[tuple[str, Names], tuple[list[Collectives], ...]] = defaultdict(lambda: ([], []))
    for side, groups in enumerate((before, after)):
        for group in groups:
            sides[group.kind, tuple(sorted(group.axes))][side].append(group)
    totals = [
        Traffic(
            *key,
            (sum(x.count for x in old), sum(x.count for x in new)),
            (sum(x.count * x.bytes for x in old), sum(x.count * x.bytes for x in new)),
            (sum(x.seconds for x in old), sum(x.seconds for x in new)),
        )
        for key, (old, new) in sides.items()
    ]
    changed = [
        x for x in totals if {change_text(*y) for y in (x.count, x.bytes, x.seconds)} != {"same"}
    ]
    return sorted(changed, key=lambda x: -abs(x.seconds[1] - x.seconds[0]))


def _headline(summary: Summary) -> dict[str, Any]:
    keys = "fingerprint machine mesh memory_limit_bytes predicted scheme keeping"
    keys += " pipelining" * bool(summary.pipelining)
    data = to_data(summary)
    return {key: data[key] for key in keys.split()}


def _verdict(before: Summary, after: Summary) -> str:
    if before.fingerprint == after.fingerprint:
        return "They run the same ops and collectives, in the same layouts."
    old, new = before.predicted, after.predicted
    return (
        f"Predicted step time: {change_text(old.step_seconds, new.step_seconds)}. "
        f"Peak memory: {change_text(old.peak_bytes, new.peak_bytes)}."
    ) + " The pipeline differs." * (_pipeline_text(before) != _pipeline_text(after))


def _pipeline_text(summary: Summary) -> str:
    return str(summary.staged or "none")


def _figures(before: Summary, after: Summary) -> Section:
    rows = [
        ["machine", *(x.machine.partition(" (")[0] for x in (before, after)), ""],
        ["mesh", mesh_text(before.mesh), mesh_text(after.mesh), ""],
        ["scheme", before.scheme.name, after.scheme.name, ""],
        ["MFU", share_text(before.predicted.mfu), share_text(after.predicted.mfu), ""],
    ]
    figures: list[tuple[str, Callable[[Summary], float], Callable[[float], str]]] = [
        ("step time", lambda x: x.predicted.step_seconds, format_seconds),
        ("compute", lambda x: x.predicted.compute_seconds, format_seconds),
        ("communication", lambda x: x.predicted.communication_seconds, format_seconds),
        ("exposed communication", lambda x: x.predicted.exposed_seconds, format_seconds),
        ("peak memory", lambda x: x.predicted.peak_bytes, format_bytes),
        ("memory limit", lambda x: x.memory_limit_bytes, format_bytes),
    ]
    if before.predicted.host_bytes or after.predicted.host_bytes:
        figures += [
            ("host memory", lambda x: x.predicted.host_bytes, format_bytes),
            ("transfers", lambda x: x.predicted.transfer_seconds, format_seconds),
            ("exposed transfers", lambda x: x.predicted.exposed_transfer_seconds, format_seconds),
        ]
    if before.keeping or after.keeping:
        figures.append(("recomputation", _recomputation_seconds, format_seconds))
    if before.staged or after.staged:
        rows.insert(2, ["pipeline", _pipeline_text(before), _pipeline_text(after), ""])
        figures.insert(1, ("bubble", _bubble_seconds, format_seconds))
    for name, figure, text in figures:
        old, new = figure(before), figure(after)
        rows.append([name, text(old), text(new), change_text(old, new)])
    return Section(
        "Predicted, per device", [Table(["", "before", "after", "change"], "tttn", rows)]
    )


def _bubble_seconds(summary: Summary) -> float:
    return summary.staged.bubble_seconds if summary.staged else 0.0


def _recomputation_seconds(summary: Summary) -> float:
    return total_seconds(summary.keeping, "recomputed") if summary.keeping else 0.0


def _keeping(before: Summary, after: Summary) -> Iterator[Section]:
    """A plan whose report has no such part recomputes and offloads nothing."""
    old, new = _treatments(before), _treatments(after)
    rows = [
        [*key, *(some(sorted(x.get(key, ())), _MOST_PARTS) or "neither" for x in (old, new))]
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
    rows.sort(key=lambda row: not row[0].startswith('"'))
    table = Table(["value", "source", "before", "after"], "cctt", rows, _MOST_ROWS)
    if rows:
        yield Section("Values that are recomputed or offloaded differently", [table])
    counts = [x.keeping.microbatches if x.keeping else () for x in (before, after)]
    if counts[0] != counts[1]:
        texts = (", and ".join(map(microbatches_text, x)) or "none chosen" for x in counts)
        yield Section("Microbatches", [f"Before: {next(texts)}.", f"After: {next(texts)}."])


def _treatments(summary: Summary) -> dict[tuple[str, str], set[str]]:
    found = defaultdict(set)
    for x in summary.keeping.activations if summary.keeping else ():
        if x.treatment != "kept":
            where = " in layers {}-{}".format(*x.layers) if x.layers else ""
            found[x.label, x.source].add(x.treatment + where)
    return dict(found)


def _changed_tensors(before: Summary, after: Summary) -> Iterator[Changed]:
    old, new = ({x.path: x for x in summary.tensors} for summary in (before, after))
    for path in {**old, **new}:
        if old.get(path) != new.get(path):
            yield Changed(path, old.get(path), new.get(path))


def _layouts(changed: Sequence[Changed], among: Iterable[Tensor]) -> Section:
    if not changed:
        return Section("Arguments and results", ["All have the same layouts."])
    cells = {x.path: (*_cells(x.before, x.after), *_cells(x.after, x.before)) for x in changed}
    kinds = {x.path: (cells[x.path], x.before and x.before.shape) for x in changed}
    rows = [
        [fold.pattern, fold.numbers, ", ".join(fold.mirrors), *cells[fold.paths[0]]]
        for fold in fold_trees(kinds, among=[x.path for x in among])
    ]
    header = ["path", "layers", "also in", "before", "each", "after", "each"]
    title = f"Arguments and results that differ ({len(changed)})"
    return Section(title, [Table(header, "cttcncn", rows, _MOST_ROWS).compact()])


def _cells(own: Tensor | None, other: Tensor | None) -> tuple[str, str]:
    if own is None:
        return "absent", ""
    kind = "" if other is None or other.type == own.type else f"{own.type} "
    return kind + spec_text(own.spec) + " on the host" * own.on_host, format_bytes(
        own.bytes_per_device
    )


def _collectives(traffic: Sequence[Traffic]) -> Section:
    if not traffic:
        return Section("Collectives", ["Their totals are the same."])
    rows = [
        [
            x.kind,
            "*".join(x.axes),
            " -> ".join(map(str, x.count)),
            " -> ".join(map(format_bytes, x.bytes)),
            " -> ".join(map(format_seconds, x.seconds)),
        ]
        for x in traffic
    ]
    table = Table(["kind", "axes", "runs", "bytes", "predicted time"], "tcttt", rows, _MOST_ROWS)
    return Section("Collectives that differ", [table])


def _assumptions(before: Summary, after: Summary) -> Section:
    sides = (("Only before", before, after), ("Only after", after, before))
    lines = [
        f"{side}: {line}"
        for side, own, other in sides
        for line in own.assumptions
        if line not in other.assumptions
    ]
    return Section("Assumptions that differ", lines)
