"""What each stage of a pipeline does at each tick."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.units import format_seconds
from torusplan.plots import _canvas
from torusplan.reports.lanes import Lanes
from torusplan.reports.turns import BACKWARD, FORWARD, IDLE, Turns

_COLOURS = {FORWARD: _canvas.BLUE, BACKWARD: _canvas.GREEN, IDLE: _canvas.SILVER}
_HEIGHT = 0.8
_POINTS = 7  # Of a microbatch's number.
_EDGED_POINTS = 3  # A narrower tick would be all edge.


def stages(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """Plot each stage's forward, backward and idle ticks, with the microbatches' numbers.

    The gaps are the work outside the layers, and transfers between stages that are waited for.

    Args:
        plan: A plan that has a pipeline.
        ax: Where to draw; by default in a new figure.
    """
    lanes = Lanes(_canvas.planned_of(plan))
    if not (turns := lanes.turns):
        raise InvalidValueError('this plan has no stages: plan.explain("pipeline") says why')
    size = turns.kinds.shape[1]
    ax = _canvas.canvas(ax, (9, min(2 + 0.4 * size, 9)))
    width, height = (_canvas.SURE_SHARE * x for x in _canvas.size_points(ax))
    points = turns.seconds * width / lanes.seconds
    for kind, colour in _COLOURS.items():
        edge = 0.5 if points.min() >= _EDGED_POINTS else 0
        cells = PolyCollection(_cells(turns, kind), fc=colour, ec="white", lw=edge, gid=kind)
        ax.add_collection(cells).set_snap(False)
    if _HEIGHT * height / (size + 1) >= _POINTS:
        _number(ax, turns, points)
    # The stages run downwards, but the legend makes its room at the top of a rising axis.
    ax.set(xlim=(0, lanes.seconds), ylim=(0.5 - size, 0.5), xlabel="Predicted time in the step")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set_yticks([y for y in ax.get_yticks() if -size < y <= 0])
    ax.yaxis.set_major_formatter(lambda y, _: f"stage {abs(y):.0f}")
    _canvas.in_seconds(ax.xaxis)
    _canvas.set_title(ax, str(plan.pipeline))
    labels = {IDLE: f"idle: {format_seconds(plan.cost.bubble_seconds)} of bubble"}
    shown = (x for x in _COLOURS if (turns.kinds == x).any())
    _canvas.set_legend(ax, [Patch(color=_COLOURS[x], label=labels.get(x, x)) for x in shown])
    return ax


def _cells(turns: Turns, kind: str) -> list[np.ndarray]:
    ticks, stage = np.nonzero(turns.kinds == kind)
    xs = turns.starts[ticks, None] + turns.seconds[ticks, None] * [0, 1, 1, 0]
    ys = _HEIGHT / 2 * np.array([-1, -1, 1, 1]) - stage[:, None]
    return list(np.stack([xs, ys], axis=2))


def _number(ax: Axes, turns: Turns, points: np.ndarray) -> None:
    fits = points >= _POINTS * _canvas.LETTER_WIDTH * len(str(turns.microbatches.max()))
    for tick, stage in np.argwhere((turns.kinds != IDLE) & fits[:, None]):
        middle, text = turns.starts[tick] + turns.seconds[tick] / 2, turns.microbatches[tick, stage]
        ax.text(middle, -stage, text, ha="center", va="center", size=_POINTS, color="white")
