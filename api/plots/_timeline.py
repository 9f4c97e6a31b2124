"""When compute, the links and the host's link are busy in one step."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, StepPatch

from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.units import format_seconds
from torusplan.planner.base.validation import checked_figure
from torusplan.plots import _canvas
from torusplan.reports.lanes import Lanes, Load

_COLUMNS = 1000
_HEIGHT = 0.8  # Of a lane that is always busy.
_NAMED_SHARE = 0.12  # Of the width, for a loop to be named.


def timeline(
    plan: Plan, *, start: float = 0.0, stop: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a lane for compute, for the links of each physical axis, and for the host's link.

    A lane's height is the share of the time for which it is busy, so events too short to see
    still add up. A collective that crosses several axes is on the lane of each. A pipeline adds a
    lane for its bubble, whose height is the share of the stages that are idle.

    Args:
        plan: The plan, whose every trip of every loop counts.
        start: The seconds into the step at which to begin, as to see one layer.
        stop: Those at which to end; by default the end of the step.
        ax: Where to draw; by default in a new figure.
    """
    planned = _canvas.planned_of(plan)
    lanes = Lanes(planned)
    start = checked_figure(start, "start", allow_zero=True)
    end = lanes.seconds if stop is None else checked_figure(stop, "stop")
    if start and start >= min(end, lanes.seconds):
        raise InvalidValueError(
            f"start must be before stop and within the step of {format_seconds(lanes.seconds)}, "
            f"but start={start!r} and stop={stop!r}: both are in seconds"
        )
    end = end or 1e-6  # A step may have no work.
    load, edges = Load(lanes, lanes.events), np.linspace(start, end, _COLUMNS + 1)

    names, shares = list(lanes.names), load.shares(start, end, _COLUMNS)
    labels = {_canvas.BLUE: "compute", _canvas.SKY: "hidden", _canvas.ORANGE: "compute waits"}
    if turns := lanes.turns:
        idle = turns.shares(turns.idle, start, end, _COLUMNS)
        names, shares = [*names, "bubble"], np.append(shares, [[idle, 0 * idle]], axis=0)
        labels[_canvas.SILVER] = "idle stages"

    ax = _canvas.canvas(ax, (9, 1.6 + 0.55 * len(names)))
    middles = np.arange(len(names))[::-1]
    for name, middle, (beside, waited) in zip(names, middles, _HEIGHT * shares, strict=True):
        floor = middle - _HEIGHT / 2
        ax.axhspan(floor, floor + _HEIGHT, color=_canvas.PALE, alpha=0.3, lw=0, zorder=0)
        colour = {"compute": _canvas.BLUE, "bubble": _canvas.SILVER}.get(name, _canvas.SKY)
        for low, own, paint in ((floor, beside, colour), (floor + beside, waited, _canvas.ORANGE)):
            # `ax.stairs` would walk every step to find the limits, which takes ten times as long.
            steps = StepPatch(low + own, edges, baseline=low, color=paint, lw=0, gid=name)
            ax.add_artist(steps).set_snap(False)
    ax.set_yticks(middles, names, size=7 if _canvas.is_narrow(ax) else 9)
    ax.set(xlim=(start, end), ylim=(-0.5, len(middles)), xlabel="Predicted time in the step")
    _mark_loops(ax, load, middles[0] + 0.5)
    _canvas.in_seconds(ax.xaxis)
    _canvas.set_title(ax, f"One step on {_canvas.name_of(planned.network.machine)}")
    _canvas.set_legend(ax, [Patch(color=colour, label=x) for colour, x in labels.items()])
    return ax


def _mark_loops(ax: Axes, load: Load, height: float) -> None:
    """Bracket the outermost loops that are wide enough to name."""
    left, right = ax.get_xlim()
    for event, _ in load.inner:
        span = np.clip((event.start, event.start + event.seconds), left, right)
        if event.trips > 1 and span[1] - span[0] > _NAMED_SHARE * (right - left):
            ax.plot(span, (height, height), "|-", color="black", lw=1)
            ax.text(span.mean(), height + 0.06, f"{event.trips} trips", ha="center", size=8)
