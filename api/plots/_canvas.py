"""What the pictures share: their axes, colours, units and checks."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from torusplan.plan import Plan
from torusplan.planner.errors import InvalidTypeError
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.planned import Planned
from torusplan.planner.units import format_shape

# Okabe and Ito's colours, which stay distinct under colour blindness.
BLUE, SKY, GREEN = "#0072B2", "#56B4E9", "#009E73"
ORANGE, RED, PINK, YELLOW = "#E69F00", "#D55E00", "#CC79A7", "#F0E442"
GREY, PALE = "#666666", "#DDDDDD"
LETTER_WIDTH = 0.62  # Of the font's size, on average.


def canvas(ax: Axes | None, inches: tuple[float, float] = (7, 4)) -> Axes:
    """`ax`, or the only axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot  # Only here, since it picks a backend.

        return pyplot.figure(figsize=inches, layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise InvalidTypeError(f"ax must be one matplotlib Axes, got a {type(ax).__name__}")
    return ax


def planned_of(plan: Plan) -> Planned:
    """The data of a plan."""
    if not isinstance(plan, Plan):
        raise InvalidTypeError(f"expected a Plan from plan_sharding, got a {type(plan).__name__}")
    return plan._planned


def literal(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def clipped(text: str, letters: int) -> str:
    """At most so many letters of a name: its end, which tells a path from its neighbours."""
    return text if len(text) <= letters else f"…{text[1 - letters :]}"


def name_of(machine: Machine) -> str:
    """A machine's name, with its shape unless that is part of it, as in a preset's."""
    name = machine.name
    return name if ":" in name else f"{name} ({format_shape(machine.shape)} chips)"


def size_points(ax: Axes) -> tuple[float, float]:
    """The width and height of the axes, before any layout engine has run."""
    return ax.bbox.width * 72 / ax.figure.dpi, ax.bbox.height * 72 / ax.figure.dpi


def wrapped(ax: Axes, lines: Sequence[str], font_points: float) -> str:
    """Literal text that is no wider than the axes."""
    letters = max(30, int(size_points(ax)[0] / font_points / 0.5))
    return literal("\n".join(textwrap.fill(line, letters) for line in lines))


def set_title(ax: Axes, *lines: str) -> None:
    """A title that is no wider than the axes."""
    ax.set_title(wrapped(ax, lines, 11), fontsize=11)


def set_caption(ax: Axes, lines: Sequence[str]) -> None:
    """Notes in the place of the horizontal label, for which layout engines leave room."""
    ax.set_xlabel(wrapped(ax, lines, 9), fontsize=9, loc="left", multialignment="left")


def bare(ax: Axes) -> None:
    """Hide the frame and the ticks, but not the title or the caption."""
    ax.set(xticks=[], yticks=[], frame_on=False)


def in_seconds(axis: Axis) -> None:
    """Label an axis of seconds."""
    axis.set_major_formatter(ticker.EngFormatter(unit="s"))
    _round_logarithms(axis)


def in_bytes(axis: Axis) -> None:
    """Label an axis of bytes, at round binary sizes."""
    axis.set_major_locator(_BinaryLocator(logarithmic=axis.get_scale() == "log"))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda nbytes, _: short_bytes(nbytes))


def in_counts(axis: Axis, counts: Sequence[int]) -> None:
    """Label a logarithmic axis at these counts."""
    axis.set_major_locator(ticker.FixedLocator(sorted(set(counts)), nbins=8))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter("{x:,.0f}")


def short_bytes(nbytes: float) -> str:
    """A size with no trailing zeros, as for a tick."""
    power = _power_of_1024(nbytes)
    return f"{nbytes / 1024**power:.5g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _power_of_1024(nbytes: float) -> int:
    return min(int(math.log2(max(nbytes, 1))) // 10, 5)


def _round_logarithms(axis: Axis) -> None:
    """Give a logarithmic axis enough labels, even if it spans less than a decade."""
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        subs = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(ticker.LogLocator(subs=subs))
        axis.set_minor_locator(ticker.NullLocator())


class _BinaryLocator(ticker.Locator):
    def __init__(self, logarithmic: bool) -> None:
        self._logarithmic = logarithmic

    def __call__(self) -> Sequence[float]:
        assert self.axis
        return self.tick_values(*sorted(self.axis.get_view_interval()))

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        if self._logarithmic:
            powers = ticker.MaxNLocator(7, integer=True, steps=[1, 2, 5, 10])
            return [2.0**x for x in powers.tick_values(math.log2(vmin), math.log2(vmax))]
        unit = 1024 ** _power_of_1024(vmax)
        evenly = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
        return [unit * x for x in evenly.tick_values(vmin / unit, vmax / unit)]
