"""Gathers an explanation's figures, by solving again with one tensor in other layouts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.sharding import PartitionSpec

from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.layout import Layout, real_axes
from torusplan.planner.frontend.constraints import leaves_matching
from torusplan.planner.ir.operations import Op, Pin, Value
from torusplan.planner.nodes.node import Node
from torusplan.planner.program.planned import Planned
from torusplan.planner.search.rivals import Comparer, Dims, Rival, Target
from torusplan.reports.differences import changed_traffic
from torusplan.reports.explanation import Answer, Option
from torusplan.reports.in_stages import stage_weights
from torusplan.reports.path_folding import fold_layers
from torusplan.reports.pipeline_figures import pipelining_of
from torusplan.reports.pipeline_sections import exchange_cause
from torusplan.reports.subjects import forms_of_arguments, updates_of_state
from torusplan.reports.summarise import figures, grouped, named, subjects
from torusplan.reports.summary import Collectives
from torusplan.reports.wording import some, spec_text
from torusplan.runtime.lowering.emit import partition_spec
from torusplan.source import Source, with_pins

_SOLVED_OPS = 40_000  # By default, the ops of all the alternatives, within the next two bounds.
_SOLVED = range(3, 9)


class _Subject(NamedTuple):
    """The tensors that a question is about. They have one type and one layout."""

    name: str
    targets: Sequence[Target]
    value: Value
    layout: Layout


def answer(
    tensor: str | Node, most: int | None, source: Source, planned: Planned, comparer: Comparer
) -> Answer:
    """Why a tensor has its layout. At most `most` other layouts are solved."""
    subject, mesh = _subject(tensor, source, planned), planned.network.mesh
    op, dims = subject.targets[0][0], subject.layout.dims
    pins = source.graph.pins_on(op)
    remarks = [_held(pin) for pin in pins[:1]]
    if subject.value.on_host:
        remarks.append("It lives in host memory.")
    remarks += _in_pipeline(subject, planned)
    if source.schedule is not None:
        remarks.append("Every alternative recomputes and offloads the same values as the plan.")
    if pins:
        alike = [op for op, _ in subject.targets]
        layouts, solve = _repinning(subject, source, planned)
    else:
        alike = _alike(subject.targets, comparer)
        layouts = comparer.other_layouts(subject.targets, dims)
        solve = functools.partial(comparer.rival, subject.targets)
    if most is None:
        most = min(max(_SOLVED_OPS // len(source.graph.ops), _SOLVED[0]), _SOLVED[-1])
    rivals = [rival for other in layouts[:most] if (rival := solve(other))]
    own = Rival(dims, planned.cost, planned.cost.peak_bytes, planned.collectives)
    if planned.solver.timed_out and rivals and (finished := solve(dims)) and finished.cost:
        own = finished
        remarks.append("The time limit cut the plan short, so its own layout was solved again too.")
    if not (pins or rivals):
        remarks.append(_why_alone(subject.value, planned))
    before = grouped(own.collectives, mesh, {})

    def option(rival: Rival) -> Option:
        changes = changed_traffic(before, grouped(rival.collectives, mesh, {}))
        return Option(
            named(rival.dims, mesh),
            Layout(rival.dims).shard_bytes(subject.value.nbytes, mesh.shape),
            rival.peak_bytes,
            figures(rival.cost, planned) if rival.cost else None,
            tuple(changes if rival.cost else ()),
        )

    return Answer(
        subject.name,
        str(subject.value),
        len(alike),
        bool(pins),
        tuple(remarks),
        planned.limit_bytes,
        option(own),
        tuple(map(option, rivals)),
        max(0, len(layouts) - most),
        _moving(alike, planned, comparer),
        subject.value.on_host,
    )


def _in_pipeline(subject: _Subject, planned: Planned) -> Iterator[str]:
    staging, pipelining = planned.graph.staging, pipelining_of(planned)
    if not (staging and pipelining and (staged := pipelining.chosen)):
        return
    port, axis = subject.targets[0][0].port, staging.timetable.stages.axis
    if any(x.port is port for own in stage_weights(planned.graph).values() for x in own):
        dims = zip(subject.value.shape, subject.layout.dims, strict=True)
        text = f"It is a weight of the layers, which run in stages over {staged.axis}"
        if cause := exchange_cause(staged):
            yield (
                f"{text}. Since {cause}, it cannot be stored by stage, and each stage gets its own "
                "layers once a step."
            )
        elif any(size == staged.layers and axes[:1] == (axis,) for size, axes in dims):
            yield f"{text}. It is split by stage, so each stage stores its own layers."
        else:
            yield f"{text}. It is split by stage only for use, once a step."
    yield "Every alternative keeps the plan's pipeline."


def _held(pin: Pin) -> str:
    fixed = [str(dim) for dim, axes in enumerate(pin.dims) if axes is not None]
    if len(fixed) == len(pin.dims):
        return f"It is held by {pin.origin}."
    return f"Of its dimensions, {' and '.join(fixed) or 'none'} must be as {pin.origin} says."


def _subject(tensor: str | Node, source: Source, planned: Planned) -> _Subject:
    if not isinstance(tensor, str):
        op, value = source.find(tensor)
        name = getattr(tensor, "name", None) or f"The {value.producer.description}"
        target = (op, op.results.index(value) if op.results else 0)
        return _Subject(name, [target], value, planned.program.layout(op, value))
    found = {path: source.find(path) for path in leaves_matching(source.graph, tensor)}
    kinds = {
        path: f"{x}, {spec_text(named(planned.program.layout(op, x).dims, planned.network.mesh))}"
        for path, (op, x) in found.items()
    }
    folds = fold_layers(kinds)
    if len(folds) > 1:
        examples = [f"{x.paths[0]} ({kinds[x.paths[0]]})" for x in folds]
        raise InvalidValueError(
            f"{tensor!r} matches unlike tensors: ask about one, such as {some(examples, 4)}"
        )
    op, value = next(iter(found.values()))
    targets = [(x, 0) for x, _ in found.values()]
    return _Subject(folds[0].pattern, targets, value, planned.program.layout(op, value))


def _repinning(
    subject: _Subject, source: Source, planned: Planned
) -> tuple[list[Dims], Callable[[Dims], Rival | None]]:
    """The other layouts that `pins=` could give these tensors, and a way to solve for each."""
    mesh, asked = planned.network.mesh, {op for op, _ in subject.targets}
    paths = [path for path, op in source.graph.leaves.items() if op in asked]

    def pinned(spec: PartitionSpec) -> Comparer:
        return Comparer(planned, with_pins(source, dict.fromkeys(paths, spec), mesh).graph)

    def solve(dims: Dims) -> Rival | None:
        return pinned(partition_spec(Layout(dims), mesh)).rival((), dims)

    free = pinned(PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * len(subject.value.shape)))
    return free.other_layouts(subject.targets, subject.layout.dims), solve


def _alike(targets: Sequence[Target], comparer: Comparer) -> list[Op]:
    """The ops of the same kind that share a decision with these, and so change with them."""
    nodes, first = comparer.space.nodes, targets[0][0]
    decisions = {nodes[op] for op, _ in targets}
    return [
        op
        for op, node in nodes.items()
        if node in decisions and (op.name, op.region) == (first.name, first.region)
        if op.port or op.source == first.source
    ]


def _why_alone(value: Value, planned: Planned) -> str:
    shape = planned.network.mesh.shape
    if value.size <= 1 or not real_axes(shape):
        return "It has no other layout: there is nothing to split."
    if not any(size % shape[axis] == 0 for size in value.shape for axis in real_axes(shape)):
        return f"It has no other layout: no axis of the mesh {shape} divides {value.shape} evenly."
    return "The op that makes it allows no other layout."


def _moving(ops: Sequence[Op], planned: Planned, comparer: Comparer) -> tuple[Collectives, ...]:
    """The collectives on these ops' tensors; of an argument, on its forms and its update too."""
    analysis = comparer.analysis
    forms, ports = forms_of_arguments(analysis), {op.port for op in ops}
    paths = {path for path, op in analysis.graph.arguments.items() if op.port in ports}
    related = {**updates_of_state(analysis), **forms}
    makers = {x.producer.id for x, path in related.items() if path in paths}
    makers.update(op.tensor.producer.id for op in ops)
    own = [x for x in planned.collectives if x.op in makers]
    return grouped(own, planned.network.mesh, subjects(analysis, forms))
