"""How every page writes meshes, layouts and changes."""

from collections.abc import Iterable, Sequence

from torusplan.planner.base.units import format_seconds
from torusplan.reports.summary import Spec


def mesh_text(mesh: Iterable[tuple[str, int]]) -> str:
    """As in `data=16, model=4`."""
    return ", ".join(f"{name}={size}" for name, size in mesh)


def spec_text(spec: Spec) -> str:
    """As in `[data*model, -]`."""
    if not any(spec):
        return "replicated"
    return f"[{', '.join('*'.join(names) or '-' for names in spec)}]"


def share_text(share: float | None) -> str:
    """A percentage that is rounded to zero only if it is zero."""
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def rate_text(rate: float) -> str:
    """As in `74,100`, or `0.412`."""
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def duration_text(seconds: float) -> str:
    """A time that may be long, as in `41.2 days`."""
    for unit, each in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * each:
            return f"{rate_text(seconds / each)} {unit}"
    return format_seconds(seconds)


def change_text(before: float, after: float) -> str:
    """As in `+3.2%`, or `41.0x` once it has more than doubled."""
    if abs(after - before) <= 1e-9 * before:
        return "same"
    if not before:
        return "new"
    change = after / before - 1
    if change > 1:
        return f"{change + 1:.1f}x"
    if abs(change) < 1e-5:
        return "~0%"
    return f"{change:+.{1 if abs(change) >= 0.001 else 3}%}"


def counted(count: int, thing: str) -> str:
    """As in `1 layer` or `2 layers`."""
    return f"{count} {thing}{'s' * (count != 1)}"


def some(items: Sequence[str], most: int) -> str:
    """The first few of a list, and how many more it has."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
