"""A plan's report: first the verdict, then the layouts, the collectives and the copies."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.planner.program.planned import SCHEDULE_AS_CHOSEN
from torusplan.planner.search.plainest import NEAR
from torusplan.reports.blocks import Bullets, Code, Document, Fact, Facts, Section, Table
from torusplan.reports.keeping_sections import keeping_sections
from torusplan.reports.own_shardings import constraints_text
from torusplan.reports.page import Page
from torusplan.reports.path_folding import fold_trees
from torusplan.reports.picture_sections import picture_sections
from torusplan.reports.pipeline_sections import bubble_fact, pipeline_section
from torusplan.reports.summary import (
    Accuracy,
    Baseline,
    Collectives,
    Compiler,
    Figures,
    Serving,
    Summary,
    Tensor,
    Tokens,
    to_data,
)
from torusplan.reports.wording import change_text, mesh_text, rate_text, share_text, some, spec_text

_MOST_TENSORS = 40
_MOST_COLLECTIVES = 10
_MOST_REPLICATED = 8
_NOTABLY_FASTER = 0.999
_NOTICEABLE_GAP = 0.01
_ROUNDING = 1e-9
_TIE = 1e-6
_RING_NOTE = "A flat ring is closed and shares no link, so it can beat the group's real links."
_LEGEND = (
    "[a*b, -] splits dimension 0 over the axes a and b, and leaves dimension 1 whole. A row's "
    "bytes add up its layers, and the trees that it is also in."
)
_CUT_LEGEND = (
    "An axis is named for where it lies: x_near is neighbouring chips along the physical axis x, "
    "and x_far strides from one such group to the next."
)


class Report(Page):
    """What `Plan.report` returns."""

    summary: Summary

    def __new__(cls, summary: Summary) -> "Report":
        devices = f"{summary.num_devices} device{'s' * (summary.num_devices > 1)}"
        title = f"Plan for {devices} ({mesh_text(summary.mesh)})"
        document = Document(title, f"Machine: {summary.machine}", list(_sections(summary)))
        data = to_data(replace(summary, pictures=None))
        del data["pictures"]  # They are rounded, and only for drawing.
        if not summary.pipelining:
            del data["pipelining"]
        report = cls._of(document, data)
        report.summary = summary
        return report


def _sections(summary: Summary) -> Iterator[Section]:
    if summary.warnings:
        yield Section("Warning", [Bullets(summary.warnings)])
    yield Section("Predicted for one step, per device", [_facts(summary)])
    if summary.constraints:
        text = constraints_text(summary.constraints, summary.predicted.step_seconds)
        yield Section("The program's own constraints", [" ".join(text)])
    yield Section(f"Scheme: {summary.scheme.name}", [Bullets(summary.scheme.axes)], half=True)
    yield _baselines(summary)
    yield from _namesakes(summary)
    if summary.pipelining:
        yield pipeline_section(summary.pipelining)
    yield from keeping_sections(summary)
    yield Section("Assumptions", [Bullets(summary.assumptions)], half=True)
    yield _search(summary)
    if summary.notes:
        yield Section("Notes", [Bullets(summary.notes)])
    yield from picture_sections(summary)
    for role, title in (("argument", "Arguments"), ("result", "Results, other than state")):
        if tensors := [x for x in summary.tensors if x.role == role]:
            yield Section(title, [_tensors(tensors), *([_LEGEND] if role == "argument" else [])])
    if summary.kernels:
        yield _kernels(summary)
    yield _collectives(summary)
    yield _replicated(summary)
    if len(summary.meshes) > 1:
        yield _meshes(summary)
    if summary.compiler and summary.compiler.options:
        yield _compiler(summary.compiler)


def _facts(summary: Summary) -> Facts:
    own, limit, search = summary.predicted, summary.memory_limit_bytes, summary.search
    memory = f"{format_bytes(own.peak_bytes)} of {format_bytes(limit)}"
    fits = "yes" if own.fits else "NO"
    whole = summary.device_memory_bytes
    usable = summary.device_usable_bytes or whole
    if own.peak_bytes > usable:
        fits = "only the limit" if own.fits else fits
        has = "a device has" if usable == whole else "a program gets"
        memory += f", but {has} {format_bytes(usable)}"
    if summary.memory_setting and limit >= usable:
        memory += f"; {summary.memory_setting} gives more"
    communication = (
        f"of {format_seconds(own.communication_seconds)}; "
        f"{format_seconds(own.ring_communication_seconds)} on flat rings"
    )
    flops = f"of bf16 peak; {own.model_flops:.3g} model FLOPs"
    compute = f"{format_seconds(own.compute_seconds)} of compute"
    gap, floor = summary.floor_gap, f"no plan takes under {format_seconds(search.floor_seconds)}"
    which = "on this mesh" + " that keep the constraints" * bool(summary.constraints)
    which += ", in this pipeline" * bool(summary.staged)
    if (keeping := summary.keeping) and (keeping.recompute or keeping.offload):
        which += ", with these values recomputed and offloaded"
    if search.bound_seconds is not None and search.gap <= gap + _ROUNDING:
        gap, floor = search.gap, f"at most, of the candidates {which}; {floor} on any"
    floor += _with_these_microbatches(summary)
    return Facts(
        [
            Fact("Fits", fits, memory),
            *([_host_memory(summary)] if own.host_bytes else []),
            Fact("Step time", format_seconds(own.step_seconds), compute),
            *([bubble_fact(summary.staged, own.step_seconds)] if summary.staged else []),
            *([_accuracy(summary.accuracy)] if summary.accuracy else []),
            *(_serving(summary.serving) if summary.serving else []),
            *([_tokens(summary.tokens)] if summary.tokens else []),
            Fact("MFU", share_text(own.mfu), "no matrix products" if own.mfu is None else flops),
            Fact("Exposed communication", format_seconds(own.exposed_seconds), communication),
            *([_transfers(own)] if own.transfer_seconds else []),
            Fact("From the optimum", f"{gap:.2%}", floor),
        ]
    )


def _with_these_microbatches(summary: Summary) -> str:
    """Each microbatch reads the weights again, so fewer could have a lower floor."""
    calls = summary.keeping.microbatches if summary.keeping else ()
    return ", with these microbatches" * any(x.count > 1 for x in calls)


def _host_memory(summary: Summary) -> Fact:
    whole = summary.host_memory_bytes
    detail = f"of {format_bytes(whole)}, a device's share" if whole else ""
    return Fact("Host memory", format_bytes(summary.predicted.host_bytes), detail)


def _transfers(own: Figures) -> Fact:
    detail = f"of {format_seconds(own.transfer_seconds)} to and from the host"
    return Fact("Exposed transfers", format_seconds(own.exposed_transfer_seconds), detail)


def _accuracy(accuracy: Accuracy) -> Fact:
    def span(percents: tuple[int, int]) -> str:
        return " to ".join(f"{x:+}%" if x else "0%" for x in dict.fromkeys(percents))

    if accuracy.error_percent is None:
        return Fact("Error of such times", "unknown", accuracy.about)
    detail = f"predicted against {accuracy.basis}, in {accuracy.about}"
    if accuracy.left_out_percent is None:
        return Fact("Error of such times", span(accuracy.error_percent), detail)
    fitted = f"{detail}, each left out of the fit; {span(accuracy.error_percent)} as fitted"
    return Fact("Error of such times", span(accuracy.left_out_percent), fitted)


def _serving(serving: Serving) -> Iterator[Fact]:
    first, later = serving.first_token_seconds, serving.next_token_seconds
    what = "one prompt" if serving.prompts == 1 else f"{serving.prompts:,} prompts"
    what += f" of {serving.prompt_tokens:,} tokens" + " each" * (serving.prompts > 1)
    what += " beside this plan's weights and cache" * (later is not None)
    if first is None:
        yield Fact("Time to first token", "unknown", f"no prefill was found to fit {what}")
    else:
        yield Fact("Time to first token", format_seconds(first), f"to prefill {what}")
    if later:
        rate = f"{rate_text(1 / later)} tokens a second for each sequence"
        yield Fact("Time per later token", format_seconds(later), rate)


def _tokens(tokens: Tokens) -> Fact:
    each = f"in all; {rate_text(tokens.per_second_per_device)} per device"
    where = f", looked up from {tokens.counted}" if tokens.counted else ""
    detail = f"{each}; {tokens.count:,} a step{where}"
    return Fact("Tokens a second", rate_text(tokens.per_second), detail)


def _namesakes(summary: Summary) -> Iterator[Section]:
    """A baseline that is slower though it has the plan's own name needs explaining."""
    for x in summary.baselines:
        name = re.split(r" over | \(", x.scheme.removeprefix("nearest to "))[0]
        is_slower = summary.predicted.step_seconds < x.predicted.step_seconds * _NOTABLY_FASTER
        if name == summary.scheme.name and is_slower and x.differences:
            yield Section(f'This plan against the baseline "{x.scheme}"', [Bullets(x.differences)])


def _baselines(summary: Summary) -> Section:
    own = summary.predicted
    schemes = [Baseline("this plan", own), *summary.baselines]
    has_host = any(x.predicted.host_bytes for x in schemes)
    rows = [
        [
            x.scheme,
            format_seconds(x.predicted.step_seconds),
            "" if x is schemes[0] else change_text(own.step_seconds, x.predicted.step_seconds),
            format_bytes(x.predicted.peak_bytes),
            *[format_bytes(x.predicted.host_bytes)] * has_host,
            "yes" if x.predicted.fits else "NO",
        ]
        for x in schemes
    ]
    seconds = [x.predicted.step_seconds for x in schemes]
    bars = [each / (max(seconds) or 1) for each in seconds]
    header = ["scheme", "step", "against plan", "memory", *["host"] * has_host, "fits"]
    table = Table(header, f"tnnn{'n' * has_host}t", rows, bars=bars)
    is_chosen = SCHEDULE_AS_CHOSEN in summary.search.restrictions
    or_why = ", or passed it over to leave the compiler more room" * is_chosen
    why = ", with no pipeline" if summary.staged else f": the search missed it{or_why}"
    warnings = [
        f"{x.scheme} is predicted to be faster{why}."
        for x in summary.baselines
        if x.predicted.fits and x.predicted.step_seconds < own.step_seconds * _NOTABLY_FASTER
    ]
    if summary.staged and summary.baselines:
        warnings.insert(0, "No baseline is pipelined.")
    if not summary.baselines:
        warnings.append("The time limit left no time to price baselines; a loaded plan does so.")
    if any(x.scheme.startswith("nearest") for x in summary.baselines):
        warnings.append('"Nearest to": the sizes or pins rule that scheme out on this mesh.')
    if any(x.scheme.startswith("the program's own") for x in summary.baselines):
        warnings.append(
            "The program's own layout keeps its constraints and its arguments' shardings, and is "
            "the best plan found between them. The compiler may choose worse."
        )
    own_mesh = any(x.scheme.startswith("the program's own layout, on") for x in summary.baselines)
    return Section(
        "Against baselines" + " on the same mesh" * (not own_mesh), [table, *warnings], half=True
    )


def _search(summary: Summary) -> Section:
    """Where the search proved less than the floor does, or recorded no bound, the floor stands."""
    search, floor_gap = summary.search, summary.floor_gap
    ilp = f"{search.ilp}. " if search.ilp else ""
    if search.bound_seconds is None or floor_gap + _ROUNDING < search.gap:
        claim = f"No plan saves over {floor_gap:.2%} of the step, even with free communication"
        claim += f"{_with_these_microbatches(summary)}."
        return Section("How near the optimum", [ilp + claim], half=True)
    if search.ilp and search.ilp.status == "optimal" and search.gap > _NOTICEABLE_GAP:
        ilp += "The ILP's costs only approximate the step, so a gap remains. "
    claim = (
        f"Proven within {search.gap:.2%} of the best candidate that fits: none has a predicted "
        f"step under {format_seconds(search.bound_seconds)}. The proof assumes that:"
    )
    return Section("How near the optimum", [ilp + claim, Bullets(search.restrictions)], half=True)


def _tensors(tensors: Sequence[Tensor]) -> Table:
    """A row per parameter, in the order of paths; the smallest go last if there are too many."""
    by_path = {x.path: x for x in tensors}
    folds = fold_trees({x.path: (x.type, x.spec, x.on_host) for x in tensors}, among=by_path)
    sizes = {x: len(x.paths) * by_path[x.paths[0]].bytes_per_device for x in folds}
    largest = set(sorted(folds, key=lambda fold: -sizes[fold])[:_MOST_TENSORS])
    rows = [
        [
            fold.pattern,
            fold.numbers,
            ", ".join(fold.mirrors),
            by_path[fold.paths[0]].type,
            spec_text(by_path[fold.paths[0]].spec),
            format_bytes(sizes[fold]),
            "host" * by_path[fold.paths[0]].on_host,
        ]
        for fold in sorted(folds, key=lambda fold: fold not in largest)
    ]
    header = ["path", "layers", "also in", "type", "layout", "per device", "lives on"]
    return Table(header, "cttccnt", rows, _MOST_TENSORS, "plan.tensors").compact()


def _kernels(summary: Summary) -> Section:
    rows = [
        [
            x.name,
            str(x.count),
            f"{x.flops:.3g}",
            format_seconds(x.seconds),
            x.source,
            x.priced_by or "NOT PRICED",
        ]
        for x in summary.kernels
    ]
    header = ["kernel", "runs", "FLOPs", "time", "source", "priced by"]
    table = Table(header, "cnnncp", rows, _MOST_COLLECTIVES)
    return Section("Kernels, costliest first (predicted totals per device)", [table])


def _collectives(summary: Summary) -> Section:
    table = collectives_table(summary.collectives) if summary.collectives else "None."
    title = "Collectives, costliest first (predicted totals)"
    if any(x.seconds > 1.01 * x.ring_seconds for x in summary.collectives[:_MOST_COLLECTIVES]):
        return Section(title, [table, _RING_NOTE])
    return Section(title, [table])


def collectives_table(collectives: Sequence[Collectives]) -> Table:
    """A row for each group."""
    rows = [
        [
            x.kind,
            "*".join(x.axes),
            format_bytes(x.bytes),
            str(x.count),
            format_seconds(x.seconds),
            format_seconds(x.ring_seconds),
            x.source,
            some(x.tensors, 1),
        ]
        for x in collectives
    ]
    header = ["kind", "axes", "buffer", "runs", "torus", "ring", "source", "tensor"]
    return Table(header, "tcnnnncc", rows, _MOST_COLLECTIVES, "plan.collectives")


def _replicated(summary: Summary) -> Section:
    title = "Large tensors that stay replicated"
    if not summary.replicated:
        return Section(title, ["None takes 1% of the peak memory."])
    rows = [
        [
            x.name,
            str(x.count),
            x.type,
            f"{x.copies} over {'*'.join(x.axes)}",
            format_bytes(x.bytes_per_device),
            x.reason,
        ]
        for x in summary.replicated
    ]
    header = ["tensor", "count", "type", "copies", "per device, each", "reason"]
    return Section(title, [Table(header, "cnctnp", rows, _MOST_REPLICATED)])


def _meshes(summary: Summary) -> Section:
    own, seconds = summary.meshes[0], summary.predicted.step_seconds
    rows = [
        [
            mesh_text(x.mesh),
            "no fit found" if x.step_seconds is None else format_seconds(x.step_seconds),
            "" if x is own or x.step_seconds is None else change_text(seconds, x.step_seconds),
            "" if x.peak_bytes is None else format_bytes(x.peak_bytes),
        ]
        for x in summary.meshes
    ]
    table = Table(["mesh", "step", "against plan", "memory"], "tnnn", rows)
    legend = [_CUT_LEGEND] * any("_near" in mesh for mesh, *_ in rows)
    return Section("Meshes solved (predicted)", [table, *_passed_over(summary), *legend])


def _compiler(compiler: Compiler) -> Section:
    text = (
        f"The predictions assume these options of the {compiler.platform.upper()} compiler, which "
        "the plan sets when it compiles. Inside a jit of your own, or for an export, pass "
        "compiler_options=plan.compiler_options to jax.jit, or start Python with this line."
    )
    return Section("Compiler options", [text, Code(compiler.environment)])


def _passed_over(summary: Summary) -> Iterator[str]:
    own = summary.predicted.step_seconds
    seconds, mesh = min((x.step_seconds or own, x.mesh) for x in summary.meshes)
    if seconds < own * (1 - _TIE):
        yield (
            f"The mesh {mesh_text(mesh)} is faster ({change_text(own, seconds)}), but was passed "
            f"over. Within {NEAR:.0%} of the fastest, the search takes the mesh with fewer axes, "
            "then the one that cuts fewer physical axes, then the lower peak."
        )
