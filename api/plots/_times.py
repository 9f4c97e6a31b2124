"""Step times: against the baselines, and over machines of growing size."""

import textwrap
from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torusplan.plan import Plan
from torusplan.planner.base.errors import InvalidTypeError, InvalidValueError
from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.planner.ir.operations import Op
from torusplan.plots import _canvas
from torusplan.reports.in_stages import stage_scan


def time_breakdown(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """Plot a step's compute, communication and transfers, for the plan and for its baselines.

    Hidden communication runs beside compute, so it is a strip under that part of the bar. A
    pipeline's bubble is a share of the other parts, so it is a strip above them.
    """
    _canvas.planned_of(plan)
    rows = plan.baselines()
    ax = _canvas.canvas(ax, (7.5, 3.6))
    ys, compute = np.arange(len(rows)), rows.compute_seconds.to_numpy()
    exposed = rows.exposed_seconds.to_numpy()
    hidden = rows.communication_seconds.to_numpy() - exposed
    parts = [
        ax.barh(ys, compute, 0.5, color=_canvas.BLUE, label="compute"),
        ax.barh(ys, exposed, 0.5, compute, color=_canvas.ORANGE, label="exposed communication"),
        ax.barh(ys + 0.32, hidden, 0.14, color=_canvas.SKY, label="hidden communication"),
    ]
    if rows.transfer_seconds.any():
        waited, label = rows.exposed_transfer_seconds.to_numpy(), "exposed host transfers"
        parts.append(ax.barh(ys, waited, 0.5, compute + exposed, color=_canvas.PINK, label=label))
    if bubble := plan.cost.bubble_seconds:
        ax.barh(-0.32, bubble, 0.14, color=_canvas.SILVER, label="bubble, within the bar")
    points = 7 if _canvas.is_narrow(ax) else 9
    for y, row in enumerate(rows.itertuples()):
        label = format_seconds(row.step_seconds)
        if not row.fits:
            needs = format_bytes(row.peak_bytes)
            if row.peak_bytes <= plan.memory_limit:
                needs = f"{format_bytes(row.host_bytes)} (host)"
            label += f"\ndoes not fit:\n{needs}"
            for part in parts:
                part[y].set_alpha(0.4)
        colour = "black" if row.fits else _canvas.RED
        ax.annotate(
            label,
            (row.step_seconds, y),
            (4, 0),
            textcoords="offset points",
            va="center",
            fontsize=points,
            in_layout=False,
            color=colour,
        )
    names = [_canvas.literal(textwrap.fill(name, 20)) for name in rows.scheme]
    ax.set_yticks(ys, names, size=points)
    width = _canvas.SURE_SHARE * _canvas.size_points(ax)[0]
    for_bars = max(
        1 - points * (6 if rows.fits.all() else 8) / width, 0.3
    )  # The rest is for the labels.
    ax.set(xlim=(0, rows.step_seconds.max() / for_bars or 1), ylim=(len(rows) - 0.45, -0.45))
    ax.set_xlabel("Predicted time a step")
    _canvas.in_seconds(ax.xaxis)
    _canvas.set_title(ax, f"Step time on {_canvas.name_of(plan.mesh.priced_machine)}")
    _canvas.set_legend(ax)
    return ax


def scaling(plans: "Iterable[Plan] | pd.DataFrame", *, ax: Axes | None = None) -> Axes:
    """Plot step time over the number of devices, against ideal scaling from the fewest.

    The ideal is in proportion to a program's FLOPs over its machine's peak rate, so the batch may
    stay the same or grow. Each size is labelled with the ideal time over its fastest plan's.

    Args:
        plans: Plans, or the rows of `rank_slices` for several sizes, joined by `pandas.concat`.
        ax: Where to draw; by default in a new figure.
    """
    every = _checked_plans(plans)
    fastest: dict[int, Plan] = {}
    for plan in sorted(every, key=lambda x: (x.mesh.num_devices, x.cost.step_seconds)):
        fastest.setdefault(plan.mesh.num_devices, plan)
    sizes, seconds = list(fastest), np.array([x.cost.step_seconds for x in fastest.values()])
    at_peak = np.array([_seconds_at_peak_rate(plan) for plan in fastest.values()])
    ideal = seconds[0] * at_peak / at_peak[0]

    ax = _canvas.canvas(ax)
    ax.loglog(sizes, seconds, "o-", color=_canvas.BLUE, label="plan, and its share of the ideal")
    ax.loglog(sizes, ideal, "--", color=_canvas.GREY, label="ideal scaling")
    slower = [x for x in every if x not in fastest.values()]
    if slower:
        points = [x.mesh.num_devices for x in slower], [x.cost.step_seconds for x in slower]
        ax.plot(*points, "x", color=_canvas.ORANGE, label="slower plan of that size")
    for size, own, best in zip(sizes, seconds, ideal, strict=True):
        ax.annotate(f"{best / own:.0%}", (size, own), (4, 6), textcoords="offset points")
    ax.margins(0.12)
    _canvas.in_counts(ax.xaxis, sizes)
    _canvas.in_seconds(ax.yaxis)
    ax.set(xlabel="Devices", ylabel="Predicted time a step")
    smallest = fastest[sizes[0]].mesh.priced_machine
    _canvas.set_title(ax, f"Scaling from {_canvas.name_of(smallest)}")
    ax.grid(color=_canvas.PALE)
    _canvas.set_legend(ax)
    return ax


def _checked_plans(plans: object) -> list[Plan]:
    if isinstance(plans, pd.DataFrame) and "plan" in plans:
        plans = plans["plan"].dropna()  # A slice on which nothing fits has none.
    if not isinstance(plans, Iterable) or isinstance(plans, pd.DataFrame):
        raise InvalidTypeError(
            f"expected a list of plans or the rows of rank_slices, got a {type(plans).__name__}"
        )
    every = list(plans)
    if not all(_canvas.planned_of(plan).cost.flops for plan in every):
        raise InvalidValueError("a plan does no arithmetic, so it has no ideal time: leave it out")
    if not every:
        raise InvalidValueError("there is no plan to draw: give one for each size of machine")
    return every


def _seconds_at_peak_rate(plan: Plan) -> float:
    """The time of the whole program's arithmetic, if it were split evenly.

    Recomputation that the planner chose is a cost of the machine's size, so it is left out. So
    are a pipeline's idle ticks and padding layers.
    """
    computes, is_chosen = plan._planned.program.computes(), plan._source.freedom.recompute
    needed = (x for x in computes if not (is_chosen and x.op.is_repeat))
    flops = sum(x.op.region.count * x.rule.flops * _useful_share(x.op, plan) for x in needed)
    machine = plan.mesh.priced_machine
    return flops / (machine.num_chips * machine.flops)


def _useful_share(op: Op, plan: Plan) -> float:
    if not (staging := plan._planned.graph.staging):
        return 1.0
    table = staging.timetable
    if stage_scan(op):
        return table.useful_share
    return 1.0 if staging.values.isdisjoint(op.results) else 1 / table.stages.size
