"""Gathers a report's figures from a plan."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from torusplan.planner.analysis.analyser import Analysis, analyse
from torusplan.planner.base.layout import Axes, group_size
from torusplan.planner.frontend.form import AS_WRITTEN
from torusplan.planner.hardware.compiler import habits_of
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.memory import setting_for_more
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.ir.operations import Value
from torusplan.planner.program.estimate import Collective, Cost, buffers_at_peak
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.roofline import Roofline
from torusplan.reports import prose
from torusplan.reports.accuracy import accuracy_of
from torusplan.reports.in_stages import is_buffer, kept_rows, stage_weights
from torusplan.reports.keeping_figures import keeping_of
from torusplan.reports.kernels import kernels_of, unpriced
from torusplan.reports.path_folding import fold_layers, fold_trees
from torusplan.reports.pipeline_figures import pipelining_of
from torusplan.reports.replication import Copied, copied_tensors, why_copied
from torusplan.reports.scheme import axis_uses
from torusplan.reports.subjects import UPDATE, forms_of_arguments, updates_of_state
from torusplan.reports.summary import (
    Collectives,
    Compiler,
    Figures,
    Replicated,
    Search,
    SolvedMesh,
    Spec,
    Summary,
    Tensor,
    Tokens,
)
from torusplan.reports.tokens import count_tokens
from torusplan.runtime.lowering.steps import axis_names
from torusplan.source import Source

_LARGE_SHARE = 0.01  # Of the peak memory.
_ROUNDED = 1 - 1e-9


def _floor_seconds(source: Source, analysis: Analysis, machine: Machine) -> float:
    """On another mesh, a program might need none of the padding that this plan has."""
    every = [analysis]
    if any(source.form):
        every.append(analyse(source.in_form(AS_WRITTEN).graph, habits_of(machine)))
    return float(min(Roofline(x, machine).least_seconds(any(source.freedom)) for x in every))


def summarise(
    source: Source,
    planned: Planned,
    analysis: Analysis,
    premises: Sequence[str],
    fingerprint: str,
) -> Summary:
    """Everything that a report says but for what takes solving, as the baselines do."""
    mesh, machine, solver = planned.network.mesh, planned.network.machine, planned.solver
    forms = forms_of_arguments(analysis)
    floor_seconds = _floor_seconds(source, analysis, machine)
    # A saved plan's step may come from a model that priced some ops lower than this one does.
    if (proven_seconds := planned.cost.step_seconds * (1 - solver.gap)) < floor_seconds * _ROUNDED:
        floor_seconds = proven_seconds
    return Summary(
        fingerprint=fingerprint,
        machine=str(machine),
        mesh=axes_of(mesh),
        memory_limit_bytes=planned.limit_bytes,
        device_memory_bytes=machine.device_memory_bytes,
        device_usable_bytes=machine.device_usable_bytes,
        memory_setting=setting_for_more(machine),
        predicted=figures(planned.cost, planned),
        baselines=(),
        scheme=prose.describe_scheme(axis_uses(planned.program, analysis, mesh.shape, forms), mesh),
        search=Search(
            solver.gap,
            solver.restrictions,
            solver.timed_out,
            floor_seconds,
            solver.bound_seconds,
            solver.ilp,
        ),
        assumptions=tuple(prose.assumptions(source, planned, premises)),
        notes=tuple(prose.notes(source, planned)),
        warnings=tuple(unpriced(analysis.rules)),
        kernels=kernels_of(planned),
        tokens=_tokens(source, planned, analysis),
        accuracy=accuracy_of(planned),
        host_memory_bytes=machine.device_host_bytes,
        keeping=keeping_of(source, planned, analysis, forms),
        compiler=Compiler.of(planned.compiler_options),
        tensors=tuple(_tensors(planned)),
        collectives=grouped(planned.collectives, mesh, subjects(analysis, forms)),
        replicated=_replicated(planned, analysis, forms),
        meshes=tuple(
            SolvedMesh(axes_of(x.mesh), x.step_seconds, x.peak_bytes) for x in planned.alternatives
        ),
        pipelining=pipelining_of(planned),
    )


def figures(cost: Cost, planned: Planned) -> Figures:
    """A cost, on a plan's machine and against its memory limit."""
    peak_flops = cost.step_seconds * planned.network.machine.device_flops
    return Figures(
        fits=planned.has_room_for(cost),
        step_seconds=cost.step_seconds,
        compute_seconds=cost.compute_seconds,
        communication_seconds=cost.communication_seconds,
        exposed_seconds=cost.exposed_seconds,
        ring_communication_seconds=cost.ring_communication_seconds,
        peak_bytes=cost.peak_bytes,
        flops=cost.flops,
        model_flops=cost.model_flops,
        mfu=cost.model_flops / peak_flops if cost.model_flops else None,
        host_bytes=cost.host_bytes,
        transfer_seconds=cost.transfer_seconds,
        exposed_transfer_seconds=cost.exposed_transfer_seconds,
    )


def subjects(analysis: Analysis, forms: Mapping[Value, str]) -> dict[int, str]:
    """What to call the result of each op that is a form of an argument, or updates the state."""
    names = {x: UPDATE + path for x, path in updates_of_state(analysis).items()}
    names.update(forms)
    return {x.producer.id: name for x, name in names.items() if len(x.producer.results) == 1}


def grouped(
    collectives: Iterable[Collective], mesh: DeviceMesh, names: Mapping[int, str]
) -> tuple[Collectives, ...]:
    """Those that count, with alike ones joined, the costliest first."""
    alike: dict[Hashable, list[Collective]] = defaultdict(list)
    for each in collectives:
        if each.charged:
            alike[each.kind, each.axes, each.nbytes, each.source].append(each)
    groups = [
        Collectives(
            group[0].kind,
            axis_names(group[0].axes, mesh),
            group[0].nbytes,
            sum(x.count for x in group),
            sum(x.seconds for x in group),
            sum(x.ring_seconds for x in group),
            group[0].source,
            tuple(x.pattern for x in fold_layers({names.get(x.op, x.tensor): 0 for x in group})),
        )
        for group in alike.values()
    ]
    return tuple(sorted(groups, key=lambda group: -group.seconds))


def named(dims: Iterable[Axes], mesh: DeviceMesh) -> Spec:
    """A layout's axes, by name."""
    return tuple(axis_names(axes, mesh) for axes in dims)


def axes_of(mesh: DeviceMesh) -> tuple[tuple[str, int], ...]:
    """The name and size of each."""
    return tuple(zip(mesh.names, mesh.shape, strict=True))


def _tokens(source: Source, planned: Planned, analysis: Analysis) -> Tokens | None:
    given = source.settings.get("tokens")
    if planned.graph.staging and not given:  # In stages, the rows pass through buffers.
        analysis = analyse(planned.graph.unstaged, habits_of(planned.network.machine))
    found = (given, None) if given else count_tokens(analysis)
    if not found or not planned.cost.step_seconds:
        return None
    rate = found[0] / planned.cost.step_seconds
    return Tokens(found[0], found[1], rate, rate / planned.network.mesh.num_devices)


def _tensors(planned: Planned) -> Iterator[Tensor]:
    mesh = planned.network.mesh
    for path, op in planned.graph.distinct_leaves.items():
        value, layout = op.tensor, planned.program.layout(op, op.tensor)
        spec = named(layout.dims, mesh)
        nbytes = layout.shard_bytes(value.nbytes, mesh.shape)
        role: Literal["argument", "result"] = "argument" if op.results else "result"
        yield Tensor(path, role, str(value.dtype), value.shape, spec, nbytes, value.on_host)


def _replicated(
    planned: Planned, analysis: Analysis, forms: Mapping[Value, str]
) -> tuple[Replicated, ...]:
    """Alike leaves count together, and so do alike values that are all in memory at the peak."""
    graph, mesh = planned.graph, planned.network.mesh
    paths = {op: path for path, op in graph.leaves.items()}
    at_peak = {buffer.value for buffer in buffers_at_peak(planned.program)}
    leaves: dict[str, Copied] = {}
    inner: dict[tuple[str, Hashable], list[Copied]] = defaultdict(list)
    kept, weights = kept_rows(graph), stage_weights(graph)
    for x in copied_tensors(planned, analysis):
        if x.op in paths:
            leaves[paths[x.op]] = x
        elif x.value in kept:
            name = f"the stages' copies of {kept[x.value].producer.description}"
            inner[name, (str(x.value), x.layout)].append(x)
        elif x.op in weights or is_buffer(x.value, graph):
            continue
        elif x.value not in forms:  # A gathered weight is a collective's, and is listed there.
            inner[x.op.description, (str(x.value), x.layout)].append(x)
    kinds = {path: (str(x.value), x.layout, x.op not in graph.pins) for path, x in leaves.items()}
    groups = [
        (fold.name, leaves[fold.paths[0]], len(fold.paths), len(fold.paths))
        for fold in fold_trees(kinds, among=graph.distinct_leaves)
    ]
    groups += [
        (name, alike[0], len(alike), max(1, sum(x.value in at_peak for x in alike)))
        for (name, _), alike in inner.items()
    ]
    return tuple(
        Replicated(
            name,
            str(first.value),
            count,
            axis_names(first.axes, mesh),
            group_size(first.axes, mesh.shape),
            first.nbytes,
            why_copied(first, planned, analysis),
        )
        for name, first, count, at_once in sorted(groups, key=lambda x: -x[3] * x[1].nbytes)
        if at_once * first.nbytes >= _LARGE_SHARE * planned.cost.peak_bytes
    )
