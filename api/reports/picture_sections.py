"""The report's pictures, as sections of shapes that only its HTML shows."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from torusplan.planner.base.units import format_bytes, format_seconds
from torusplan.reports.blocks import Bullets, Chart, Drawing, Section, Shape, Strip
from torusplan.reports.loads import SPOKES
from torusplan.reports.pictures import Lane, Links, Timeline, Traffic
from torusplan.reports.summary import Summary
from torusplan.reports.turns import BACKWARD, FORWARD, IDLE, Turns, turns_of

# Okabe and Ito's colours, as in the plots. Those of traffic are viridis, the darkest busiest.
_BLUE, _SKY, _ORANGE, _RED, _IDLE = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#88888844"
_BY_LOAD = ("#FDE725", "#7AD151", "#22A884", "#2A788E", "#414487")
_BY_KIND = {FORWARD: _BLUE, BACKWARD: "#009E73", IDLE: "#AAAAAA"}
_TICKS = (0, 0.25, 0.5, 0.75, 1)
_WIDTH = 1000  # Of a strip, in its own units.
_PITCH = 100  # From one chip to the next, in the drawing's units.
_SAME = 0.01
_COLUMNS = 400
_MOST_STAGES = 16
_MOST_CELLS = 300  # In a strip. More would be too narrow to see.
_DIGIT_WIDTH = 9  # In a strip's units.
_GAP = 1  # Likewise, to tell a cell from the next.
_TIMELINE = (
    "A lane's height is the share of the time for which it is busy. A collective that crosses "
    "several axes is on the lane of each."
)


def picture_sections(summary: Summary) -> Iterator[Section]:
    """None for a report that was saved without pictures."""
    if not (pictures := summary.pictures):
        return
    turns = None
    if summary.staged and pictures.ticks:
        turns = turns_of(summary.staged.timetable, pictures.ticks)
        blocks = _stages(turns, pictures.timelines[0].seconds)
        yield Section("Stages over the step (predicted)", blocks, drawn=True)
    if pictures.timelines:
        blocks = [block for x in pictures.timelines for block in _timeline(x, summary, turns)]
        yield Section("Timeline (predicted)", [*blocks, _TIMELINE], drawn=True)
    if pictures.memory.peak_bytes:
        yield Section("Memory over the step (predicted)", _memory(summary), half=True, drawn=True)
    title = "Traffic on the links (predicted)"
    yield Section(title, _traffic(pictures.traffic), half=True, drawn=True)


def _stages(turns: Turns, seconds: float) -> list[str | Chart]:
    size, is_crowded = turns.kinds.shape[1], len(turns.starts) > _MOST_CELLS
    shown = np.unique(np.linspace(0, size - 1, _MOST_STAGES).round().astype(int))
    strips = [(_shares if is_crowded else _cells)(turns, x, seconds) for x in shown]
    legend = [(colour, kind) for kind, colour in _BY_KIND.items() if (turns.kinds == kind).any()]
    text = "The gaps are the work outside the layers, and transfers that the stages wait for."
    text += " The numbers are microbatches." * any(x.marks for x in strips)
    text += " The ticks are too many to draw, so a height is a share of the time." * is_crowded
    text += f" Only {len(shown)} of the {size} stages are drawn." * (len(shown) < size)
    return [Chart(strips, _times(seconds), legend), text]


def _cells(turns: Turns, stage: int, seconds: float) -> Strip:
    lefts, widths = (_WIDTH * x / seconds for x in (turns.starts, turns.seconds))
    widths, digits = np.maximum(widths - _GAP, widths / 2), len(str(turns.microbatches.max()))
    paths, marks = dict.fromkeys(_BY_KIND, ""), []
    own = turns.kinds[:, stage], turns.microbatches[:, stage]
    for left, width, kind, number in zip(lefts, widths, *own, strict=True):
        paths[kind] += f"M{left:.4g} 0h{width:.3g}V100h-{width:.3g}z"
        if kind != IDLE and width >= digits * _DIGIT_WIDTH:
            marks.append((float(left + width / 2), str(number)))
    shapes = [Shape(_BY_KIND[kind], path) for kind, path in paths.items() if path]
    return Strip(f"stage {stage}", "", shapes, marks)


def _shares(turns: Turns, stage: int, seconds: float) -> Strip:
    every = (turns.shares(turns.kinds[:, stage] == x, 0, seconds, _COLUMNS) for x in _BY_KIND)
    percents = [np.rint(100 * x).tolist() for x in every]
    return Strip(f"stage {stage}", "", _stacked(percents, list(_BY_KIND.values())))


def _times(seconds: float) -> list[str]:
    return [format_seconds(x * seconds) if x else "0" for x in _TICKS]


def _timeline(timeline: Timeline, summary: Summary, turns: Turns | None) -> tuple[str, Chart]:
    def strip(lane: Lane) -> Strip:
        colours = _BLUE if lane is timeline.lanes[0] else _SKY, _ORANGE
        busy = f"busy {format_seconds(lane.busy_seconds)}" if lane.busy_seconds else "idle"
        return Strip(lane.name, busy, _stacked((lane.beside, lane.waited), colours))

    ticks, strips = _times(timeline.seconds), list(map(strip, timeline.lanes))
    if timeline.loop:
        text = (
            f"One trip of the {timeline.loop} that starts {format_seconds(timeline.start_seconds)} "
            f"into the step, which makes {timeline.trips:,} in a step:"
        )
        return text, Chart(strips, ticks)
    legend = [(_BLUE, "compute"), (_SKY, "hidden beside compute"), (_ORANGE, "compute waits")]
    if turns and summary.staged:
        idle = np.rint(100 * turns.shares(turns.idle, 0, timeline.seconds, _COLUMNS)).tolist()
        bubble = format_seconds(summary.staged.bubble_seconds)
        strips.append(Strip("bubble", bubble, _stacked([idle], [_BY_KIND[IDLE]])))
        legend.append((_BY_KIND[IDLE], "share of the stages that are idle"))
    text = "The whole step:"
    if abs(timeline.seconds - summary.predicted.step_seconds) > _SAME * timeline.seconds:
        text = "The whole step, as this release predicts it. The other figures are the saved ones:"
    return text, Chart(strips, ticks, legend)


def _memory(summary: Summary) -> list[str | Chart]:
    assert summary.pictures
    peak, kinds = summary.pictures.memory.peak_bytes, summary.pictures.memory.kinds
    limit, colours = summary.memory_limit_bytes, (_BLUE, _SKY, _ORANGE)
    in_view = limit <= 2 * peak  # Any higher, and it would flatten the rest.
    top = max(limit, peak) if in_view else peak
    shapes = _stacked([[x * peak / top for x in own] for own in kinds.values()], colours)
    legend = list(zip(colours, kinds, strict=False))
    if in_view:
        shapes.append(Shape(_RED, f"M0 {100 - 100 * limit / top:.4g}h{_WIDTH}v1.5H0z"))
        legend.append((_RED, f"limit: {format_bytes(limit)}"))
    strip = Strip(format_bytes(top), "at the top", shapes)
    far = "" if in_view else f" The limit of {format_bytes(limit)} is far above."
    text = (
        f"One device's memory as the ops run, with a peak of {format_bytes(peak)}.{far} A loop's "
        "body appears once."
    )
    return [Chart([strip], ["first op", "last op"], legend, tall=True), text]


def _stacked(series: Sequence[Sequence[float]], colours: Sequence[str]) -> list[Shape]:
    """Percentages as areas on top of each other. The highest is painted first."""
    shapes: list[Shape] = []
    tops: list[float] = []
    for values, colour in zip(series, colours, strict=False):
        if any(values):
            tops = [a + b for a, b in itertools.zip_longest(tops, values, fillvalue=0)]
            steps, done = [], 0
            for top, run in itertools.groupby(tops):
                done += len(list(run))
                steps.append(f"V{100 - top:.3g}H{_WIDTH * done / len(tops):.4g}")
            shapes.insert(0, Shape(colour, f"M0 100{''.join(steps)}V100z"))
    return shapes


def _traffic(traffic: Traffic) -> list[str | Drawing | Bullets]:
    places = {(x, y) for links in traffic.axes for x, y, _ in _chips(links)}
    if not places:
        return list(traffic.notes)
    lines: dict[str, list[str]] = defaultdict(list)
    for links in traffic.axes:
        for x, y, share in _chips(links):
            level = min(max(share - 1, 0) * len(_BY_LOAD) // 100, len(_BY_LOAD) - 1)
            lines[_BY_LOAD[level] if share else _IDLE] += _lines(links, x, y)
    columns, rows = (max(along) + 1 for along in zip(*places, strict=True))
    box = (-0.6, 0.4 - rows, columns + 0.2, rows + 0.2)
    bounds = [traffic.most_bytes * (i + 1) / len(_BY_LOAD) for i in range(len(_BY_LOAD))]
    drawing = Drawing(
        [round(_PITCH * x) for x in box],
        [Shape(colour, "".join(own)) for colour, own in lines.items()],
        "".join(f"M{_PITCH * x} {-_PITCH * y}h0" for x, y in sorted(places)),
        [(x, f"up to {format_bytes(n)}") for x, n in zip(_BY_LOAD, bounds, strict=True)],
    )
    text = "A link's colour is for the bytes that one step sends the busier way over it."
    axes = Bullets([f"{x.arrow or 'Not drawn:'} {x.text}" for x in traffic.axes])
    return [drawing, axes, " ".join([text, *traffic.notes])]


def _chips(links: Links) -> Iterator[tuple[int, int, int]]:
    for x, column in enumerate(links.shares):
        yield from ((x, y, share) for y, share in enumerate(column))


def _lines(links: Links, x: int, y: int) -> list[str]:
    """The link that leaves one chip. A wraparound link is a stub at both ends."""

    def line(step: tuple[float, float], start: float, stop: float) -> str:
        ends = ((x + at * step[0], -y - at * step[1]) for at in (start, stop))
        return "M" + "L".join(f"{_PITCH * a:.0f} {_PITCH * b:.0f}" for a, b in ends)

    if links.arrow not in ("→", "↑"):
        return [line(SPOKES[links.arrow], 0, 1)] if links.arrow in SPOKES else []
    is_across = links.arrow == "→"
    step, at, size = (
        ((1, 0), x, len(links.shares)) if is_across else ((0, 1), y, len(links.shares[x]))
    )
    if at < size - 1:
        return [line(step, 0, 1)]
    return [line(step, 0, 0.45), line(step, -at, -at - 0.45)] if links.wraps else []
