"""The parts of a page, before they become text or HTML. Every string in them is plain text."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple


class Fact(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    detail: str


class Facts(NamedTuple):
    """Headline figures, side by side."""

    facts: Sequence[Fact]


class Table(NamedTuple):
    """Rows of text.

    Attributes:
        styles: A letter for each column: `t` text, `c` code, `n` number, `p` prose that wraps.
        shown: How many rows to show at once. HTML folds the rest away, and text leaves them out.
        rest: Where a reader of the text finds the rest.
        bars: For each row, a length from 0 to 1 that HTML draws beside the first column.
    """

    header: Sequence[str]
    styles: str
    rows: Sequence[Sequence[str]]
    shown: int | None = None
    rest: str = "the HTML or JSON"
    bars: Sequence[float] = ()

    def compact(self) -> "Table":
        """The table without its empty columns."""
        used = [any(column) for column in zip(*self.rows, strict=True)]
        header, styles, *rows = (
            [*compress(x, used)] for x in (self.header, self.styles, *self.rows)
        )
        return self._replace(header=header, styles="".join(styles), rows=rows)


class Bullets(NamedTuple):
    """A list."""

    items: Sequence[str]


class Code(NamedTuple):
    """A line to paste into a shell."""

    code: str


class Shape(NamedTuple):
    """An SVG path in one colour."""

    colour: str
    path: str


class Strip(NamedTuple):
    """Filled shapes on a band 1000 wide and 100 high, which is stretched to fit.

    Each of the `marks` is a place along the band, and the text that is centred there.
    """

    label: str
    detail: str
    shapes: Sequence[Shape]
    marks: Sequence[tuple[float, str]] = ()


class Chart(NamedTuple):
    """Strips over one horizontal axis, with evenly spaced ticks. `legend` names colours."""

    strips: Sequence[Strip]
    ticks: Sequence[str]
    legend: Sequence[tuple[str, str]] = ()
    tall: bool = False


class Drawing(NamedTuple):
    """Lines, and a path whose every point is a dot. `box` is the left, top, width and height."""

    box: Sequence[int]
    lines: Sequence[Shape]
    dots: str
    legend: Sequence[tuple[str, str]]


Block = str | Facts | Table | Bullets | Code | Chart | Drawing


class Section(NamedTuple):
    """Blocks under a heading. A string is a paragraph. `half` lets HTML put two side by side.

    Only one that is `drawn` may hold pictures, and the text leaves it out.
    """

    title: str
    blocks: Sequence[Block]
    half: bool = False
    drawn: bool = False


class Document(NamedTuple):
    """A whole page."""

    title: str
    subtitle: str
    sections: Sequence[Section]


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that a name cannot break the page."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in plain)
