"""What the pictures share: their axes, colours, units and checks."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis

from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidTypeError
from torusplan.planner.base.units import format_shape
from torusplan.planner.hardware.machine import Machine
from torusplan.planner.program.planned import Planned

# Okabe and Ito's colours, which stay distinct under colour blindness.
BLUE, SKY, GREEN = "#0072B2", "#56B4E9", "#009E73"
ORANGE, RED, PINK, YELLOW = "#E69F00", "#D55E00", "#CC79A7", "#F0E442"
GREY, SILVER, PALE = "#666666", "#AAAAAA", "#DDDDDD"
LETTER_WIDTH = 0.62  # Of the font's size, on average.
# What a layout engine may leave of an axes' width, once it has made room for labels.
SURE_SHARE = 0.85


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


def is_narrow(ax: Axes) -> bool:
    """Whether the axes need smaller text, as one cell of a grid does."""
    return size_points(ax)[0] < 250


def wrapped(ax: Axes, lines: Sequence[str], font_points: float) -> str:
    """Literal text that is no wider than the axes."""
    letters = max(30, int(size_points(ax)[0] / font_points / 0.5))
    return literal("\n".join(textwrap.fill(line, letters) for line in lines))


def set_title(ax: Axes, *lines: str) -> None:
    """A title that is no wider than the axes."""
    points = 9 if is_narrow(ax) else 11
    ax.set_title(wrapped(ax, lines, 1.15 * points), fontsize=points)  # Names have wide letters.


def set_caption(ax: Axes, lines: Sequence[str]) -> None:
    """Notes in the place of the horizontal label, for which layout engines leave room."""
    points = 7 if is_narrow(ax) else 9
    ax.set_xlabel(wrapped(ax, lines, points), fontsize=points, loc="left", multialignment="left")


def set_legend(ax: Axes, more: Sequence[Artist] = ()) -> None:
    """A legend in as many columns as fit, in a band above the data. Call it last."""
    handles, labels = ax.get_legend_handles_labels()
    handles, labels = [*handles, *more], [*labels, *(str(x.get_label()) for x in more)]
    width = SURE_SHARE * size_points(ax)[0]
    points = 7 if is_narrow(ax) else 8
    letters = max(12, int(width / points / 0.55) - 3)
    labels = [textwrap.fill(label, letters) for label in labels]
    style = {"handlelength": 1.6, "handletextpad": 0.5, "columnspacing": 1, "framealpha": 1}
    for columns in range(len(labels), 0, -1):
        legend = ax.legend(
            handles, labels, loc="upper left", ncols=columns, fontsize=points, **style
        )
        extent = legend.get_window_extent()
        if extent.width <= SURE_SHARE * ax.bbox.width:
            break
    # Or a layout engine would shrink the axes for it, which makes it stick out further.
    legend.set_in_layout(False)
    band = min(extent.height / ax.bbox.height + 0.02, 0.6)
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(ax.get_ylim())
    ax.set_ylim(top=scale.inverted().transform([bottom + (top - bottom) / (1 - band)])[0])


def bare(ax: Axes) -> None:
    """Hide the frame and the ticks, but not the title or the caption."""
    ax.set(xticks=[], yticks=[], frame_on=False)


def in_seconds(axis: Axis) -> None:
    """Label an axis of seconds."""
    axis.set_major_formatter(ticker.EngFormatter(unit="s"))
    if axis.get_scale() == "log":
        _round_logarithms(axis)
    else:
        axis.set_major_locator(_RoundLocator(binary=False))


def in_bytes(axis: Axis) -> None:
    """Label an axis of bytes, at round binary sizes."""
    axis.set_major_locator(_RoundLocator(binary=True))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda nbytes, _: short_bytes(nbytes))


def in_counts(axis: Axis, counts: Sequence[int]) -> None:
    """Label a logarithmic axis at these counts."""
    axis.set_major_locator(
        ticker.FixedLocator(sorted(set(counts)), nbins=_most_ticks(axis, letters=5))
    )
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
    low, high = axis.get_view_interval()
    subs = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(ticker.LogLocator(subs=subs))
    axis.set_minor_locator(ticker.NullLocator())


def _most_ticks(axis: Axis, letters: int) -> int:
    """The gaps between ticks that leave room for labels of so many letters."""
    space = axis.get_tick_space()  # Along x, it allows a label three times the font's size.
    if isinstance(axis, XAxis):
        space = int(3 * space / (LETTER_WIDTH * (letters + 1)))
    return max(2, min(space, 7))


class _RoundLocator(ticker.Locator):
    """As many round ticks as fit when the axis is drawn."""

    def __init__(self, binary: bool) -> None:
        self._binary = binary

    def __call__(self) -> Sequence[float]:
        assert self.axis
        return self.tick_values(*sorted(self.axis.get_view_interval()))

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        assert isinstance(self.axis, Axis)
        most = _most_ticks(self.axis, letters=len("512 MiB"))
        if self.axis.get_scale() == "log":
            powers = ticker.MaxNLocator(most, integer=True, steps=[1, 2, 5, 10])
            return [2.0**x for x in powers.tick_values(math.log2(vmin), math.log2(vmax))]
        unit = 1024 ** _power_of_1024(vmax) if self._binary else 1
        evenly = ticker.MaxNLocator(most, steps=[1, 2, 5, 10])
        return [unit * x for x in evenly.tick_values(vmin / unit, vmax / unit)]
