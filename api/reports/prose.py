"""The sentences of a report: what scheme a plan is, what was assumed, and what to look at."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torusplan.planner.base.layout import group_size
from torusplan.planner.base.units import format_bytes
from torusplan.planner.frontend.transfers import NOT_WITH_ORDERED_EFFECTS, can_offload
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.hardware.memory import memory_note
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.ir.einsum_rule import shard_shape
from torusplan.planner.program.planned import Planned
from torusplan.reports import scheme
from torusplan.reports.padding import padding_gains
from torusplan.reports.path_folding import fold_trees
from torusplan.reports.scheme import AxisUse
from torusplan.reports.summary import Scheme
from torusplan.reports.wording import some
from torusplan.source import Source

_MOST_LISTED = 5
_NOTABLE_SHARE = 0.1
_NAMED_SHARE = 0.25
_NOTABLE_BYTES = 2**20  # Padding must save this much of a device, and this share of the peak.
_NOTABLE_PEAK_SHARE = 0.001
_MEANINGS = {
    scheme.PIPELINE: "each runs its own layers, and passes microbatches on to the next",
    scheme.DATA: "the batch is split",
    scheme.FSDP: "the batch is split, and weights are stored split and gathered for use",
    scheme.ZERO: "the batch is split, and so is the state other than the weights",
    scheme.SEQUENCE: "each example is split, as along its tokens",
    scheme.TENSOR: "each device multiplies by its own part of a weight",
    scheme.EXPERT: "each device has its own matrices of a stack of weights",
    scheme.SPLIT: "each device does a part",
    scheme.MANUAL: "as your shard_map says",
    scheme.REPLICATED: "every device does the same work",
}


def describe_scheme(uses: Mapping[int, AxisUse], mesh: DeviceMesh) -> Scheme:
    """A name for the whole plan, and a sentence for each axis. Axes used alike share one."""
    axes: dict[str, list[str]] = defaultdict(list)
    for axis, use in uses.items():
        axes[_use_text(use)].append(f"{mesh.names[axis]} ({mesh.shape[axis]})")
    kinds = {x for use in uses.values() for x, share in use.shares.items() if share >= _NAMED_SHARE}
    named = [kind for kind in _MEANINGS if kind in kinds - {scheme.REPLICATED}]
    sentences = tuple(f"Over {' and '.join(names)}: {text}" for text, names in axes.items())
    name = " + ".join(named) or (scheme.REPLICATED if uses else "one device")
    return Scheme(name, sentences or ("There is nothing to split over.",))


def _use_text(use: AxisUse) -> str:
    notable = {kind: share for kind, share in use.shares.items() if share >= _NOTABLE_SHARE}
    if not notable:
        return "no arithmetic to split."
    parts = [
        f"{kind}{'' if share > 0.995 else f' in {share:.0%} of the work'} ({_MEANINGS[kind]})"
        for kind, share in notable.items()
    ]
    by_batch = notable.keys() & {scheme.DATA, scheme.FSDP, scheme.ZERO}
    is_mixed = by_batch and _NOTABLE_SHARE < use.weights_split < 1 - _NOTABLE_SHARE
    stored = f" {use.weights_split:.0%} of the weights are stored split." if is_mixed else ""
    return f"{'; '.join(parts)}.{stored}"


def assumptions(source: Source, planned: Planned, premises: Sequence[str]) -> Iterator[str]:
    """What the predictions rest on. `premises` say where the machine and the model came from."""
    machine, controls = planned.network.machine, list(source.graph.root.controls())
    overlap = "may run beside independent compute" if planned.overlaps else "and compute are added"
    yield from premises
    if note := memory_note(machine):
        yield note
    yield (
        f"All times are predicted, by the {planned.network.cost_model} cost model. "
        f"Collectives {overlap}, and matrix products reach {machine.matmul_efficiency:.0%} of peak."
    )
    yield from dict.fromkeys(_kernel_schemes(planned))
    if source.ties:
        pairs = Counter(_common_roots(*tie) for tie in source.ties.items())
        ties = [f"{a} as {b}" + (f" ({n} leaves)" if n > 1 else "") for (a, b), n in pairs.items()]
        yield f"State comes back in the layout it went in with: {some(ties, _MOST_LISTED)}."
    if planned.cost.host_bytes or source.freedom.offload:
        yield _host_text(machine)
    for line, trips in {x.source: x.params["trips"] for x in controls if x.kind == "while"}.items():
        yield f"The while loop at {line} is assumed to make {trips} trips; while_trips sets that."
    if any(control.kind == "cond" for control in controls):
        yield "The search pays for every branch of a cond; the prediction counts the slowest."


def _kernel_schemes(planned: Planned) -> Iterator[str]:
    for compute in planned.program.computes():
        kernel = compute.op.params.get("kernel")
        if kernel and (price := getattr(kernel, "price", None)):
            given = zip(compute.rule.labels, compute.strategy.axes, strict=True)
            parts = {x: group_size(y, planned.network.mesh.shape) for x, y in given}
            for variant in (x for x in kernel.variants if x.name == compute.strategy.variant):
                shape = shard_shape(compute.op.operands[0].shape, variant.labels[0], parts)
                yield f"The {kernel.name} {variant.demands(parts[variant.label], shape).scheme}."
            if price.scheme:
                yield price.scheme(parts)


def _host_text(machine: Machine) -> str:
    text = (
        f"Each device has {format_bytes(machine.device_host_bytes)} of its host's memory, which it "
        f"reaches at {machine.device_host_bandwidth / 1e9:.3g} GB/s."
    )
    unset = [x for x in ("host_memory_bytes", "host_bandwidth") if getattr(machine, x) is None]
    if machine.chip or not unset:
        return text
    return (
        f"{text} The machine names no chip, so it is assumed to have a v5p's {' and '.join(unset)}."
    )


def notes(source: Source, planned: Planned) -> Iterator[str]:
    """What the user may want to act on."""
    if planned.solver.timed_out:
        yield "The time limit cut the search short, so another run may choose another plan."
    unknown: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for compute in planned.program.computes():
        if not compute.rule.known:
            op = compute.op
            name = str(op.params.get("kernel", op.name))
            unknown[name, "" if op.title == name else f" for {op.title}"][op.source] = None
    for (name, which), lines in unknown.items():
        places = some(list(lines), _MOST_LISTED)
        yield f"{name} has no sharding rule{which}, so it runs replicated (at {places})."
    gains = {x.path: x for x in padding_gains(source.graph, planned.program, planned.network.mesh)}
    kinds = {x.path: (str(x.value), x[2:]) for x in gains.values()}
    least_bytes = max(_NOTABLE_BYTES, _NOTABLE_PEAK_SHARE * planned.cost.peak_bytes)
    folds = fold_trees(kinds, among=source.graph.arguments)
    saved = {x: sum(gains[path].saved_bytes for path in x.paths) for x in folds}
    notable = (x for x in folds if saved[x] >= least_bytes)
    for fold in sorted(notable, key=lambda x: -saved[x])[:_MOST_LISTED]:
        gain = gains[fold.paths[0]]
        yield (
            f"{fold.name} ({gain.value}) is replicated {gain.copies} times, and no layout "
            f"divides it fully. Padding dimension {gain.dim} to {gain.length} could take it from "
            f"{format_bytes(gain.shard_bytes)} to {format_bytes(gain.padded_bytes)} per device."
        )
    is_barred = source.freedom.offload and not can_offload(source.graph.root)
    yield from dict.fromkeys([*source.graph.notes, *[NOT_WITH_ORDERED_EFFECTS] * is_barred])


def _common_roots(argument: str, result: str) -> tuple[str, str]:
    """Two paths, without the keys that they both end in."""
    ours, theirs = argument.split("/"), result.split("/")
    while len(ours) > 1 and len(theirs) > 1 and ours[-1] == theirs[-1]:
        ours, theirs = ours[:-1], theirs[:-1]
    return "/".join(ours), "/".join(theirs)
