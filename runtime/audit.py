"""Compares the collectives and memory of a plan with those that the compiler produced."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from torusplan.planner.estimate import Collective
from torusplan.planner.hardware.recovery import groups_of
from torusplan.planner.layout import Shape
from torusplan.planner.units import format_bytes
from torusplan.runtime.hlo import Groups, read_collectives

_Totals = Counter[tuple[str, Groups]]

_ALWAYS_ALLOWED = (
    "Collectives of one kind over the same devices may be combined or split.",
    "Elements may travel in a wider dtype, as bfloat16 does on the CPU.",
)
_AS_ALL_REDUCE = {
    "reduce_scatter": "an all_reduce and a slice, which may be fused into one reduce-scatter",
    "all_gather": "an all_reduce of zeros around each shard",
}
_MOST_PADDING = 0.25


@dataclass(frozen=True)
class Audit:
    """The outcome of `Plan.audit`. It is true if nothing differs.

    Attributes:
        differences: One sentence for each kind and set of device groups whose totals differ.
        rewrites: The compiler's rewrites that do not count as differences.
        planned_elements: Per kind, the elements of the larger per-device buffer, summed over every
            run of every collective. `compiled_elements` is the same for the compiled program.
        planned_peak_bytes: Predicted, per device.
        compiled_peak_bytes: Compiler-estimated: arguments, results and temporaries, less aliases.
    """

    differences: tuple[str, ...]
    rewrites: tuple[str, ...]
    planned_elements: dict[str, int]
    compiled_elements: dict[str, int]
    planned_peak_bytes: int
    compiled_peak_bytes: int

    @property
    def ok(self) -> bool:
        """Whether the compiled collectives are the planned ones."""
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "are the planned ones" if self.ok else "differ from the planned ones:"
        return "\n".join(
            [
                f"The compiled collectives {verdict}",
                *(f"  {difference}" for difference in self.differences),
                f"Peak memory per device: {format_bytes(self.planned_peak_bytes)} predicted, "
                f"{format_bytes(self.compiled_peak_bytes)} compiler-estimated",
                "Rewrites allowed:",
                *(f"  {rewrite}" for rewrite in self.rewrites),
            ]
        )


def audit(
    collectives: Iterable[Collective], peak_bytes: int, mesh_shape: Shape, compiled: Any
) -> Audit:
    """Compare element totals per kind and device groups, in both directions."""
    planned: _Totals = Counter()
    for each in collectives:
        planned[each.kind, _groups(each, mesh_shape)] += each.elements * each.count
    found: _Totals = Counter()
    for seen in read_collectives(compiled.as_text(), int(np.prod(mesh_shape))):
        found[seen.kind, seen.groups] += seen.elements * seen.runs

    missing, extra = planned - found, found - planned
    rewrites = list(_ALWAYS_ALLOWED)
    if _is_for_tpu(compiled):
        rewrites += _excuse_all_reduces(missing, extra)
    differences = tuple(
        f"{kind} over {_describe(groups)}: {planned[kind, groups]} elements planned, "
        f"{found[kind, groups]} compiled"
        for kind, groups in missing + extra
        if groups
    )
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    peak -= memory.alias_size_in_bytes
    return Audit(differences, tuple(rewrites), _by_kind(planned), _by_kind(found), peak_bytes, peak)


def _is_for_tpu(compiled: Any) -> bool:
    """Whether an executable is a TPU's."""
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return any(device.platform == "tpu" for x in shardings[:1] for device in x.device_set)


def _excuse_all_reduces(missing: _Totals, extra: _Totals) -> list[str]:
    """The TPU compiler writes some collectives as an all-reduce, of a buffer that it may pad."""
    excused = []
    for kind, groups in list(missing):
        elements = min(missing[kind, groups], extra["all_reduce", groups])
        if kind in _AS_ALL_REDUCE and elements:
            missing[kind, groups] -= elements
            extra["all_reduce", groups] -= elements
            what = f"{elements} elements of {kind} over {_describe(groups)}"
            excused.append(f"{what} became {_AS_ALL_REDUCE[kind]}.")
            padding = extra["all_reduce", groups]
            if 0 < padding <= _MOST_PADDING * elements and not missing["all_gather", groups]:
                extra["all_reduce", groups] = 0
                moved = _excuse_permutes(extra, groups, padding)
                excused.append(f"They were padded by {padding}, and permutes realign {moved}.")
    return excused


def _excuse_permutes(extra: _Totals, groups: Groups, padding: int) -> int:
    """Padding shifts the shards' edges, so members hand what lies beyond them to a neighbour."""
    group_of = {member: group for group in groups for member in group}
    moved = 0
    for (kind, pairs), elements in list(extra.items()):
        within = kind == "permute" and all(target in group_of[source] for source, target in pairs)
        if within and elements <= 2 * padding:
            moved += extra.pop((kind, pairs))
    return moved


def _groups(collective: Collective, mesh_shape: Shape) -> Groups:
    ids = np.arange(np.prod(mesh_shape)).reshape(mesh_shape)
    rows = groups_of(ids, sorted(collective.axes))
    if collective.kind != "permute":
        return frozenset(map(tuple, rows.tolist()))
    moving = [(source, target) for source, target in collective.pairs if source != target]
    return frozenset((row[a], row[b]) for row in rows.tolist() for a, b in moving)


def _describe(groups: Groups) -> str:
    first = min(groups)
    members = ",".join(map(str, first[:8])) + (",..." if len(first) > 8 else "")
    return f"{len(groups)} group(s) such as devices {{{members}}}"


def _by_kind(totals: _Totals) -> dict[str, int]:
    by_kind: Counter[str] = Counter()
    for (kind, groups), elements in totals.items():
        by_kind[kind] += elements if groups else 0
    return dict(+by_kind)
