"""Dimension-order routing of one message per device."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torusplan.planner.hardware.machine import Link

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]
Loads = _Floats
"""What crosses each link, indexed by physical axis, direction, and then a chip's coordinates.

On a torus axis, a chip stands for its link to the next chip: direction 0 is towards that one, and 1
is back. On a switch, it stands for its own link: 0 is what it sends, and 1 what it receives.
"""


class Price(NamedTuple):
    """A time that is linear in the larger per-device buffer."""

    latency_seconds: float
    seconds_per_byte: float

    def times(self, factor: float) -> "Price":
        """The price of `factor` such collectives in a row."""
        return Price(self.latency_seconds * factor, self.seconds_per_byte * factor)


def route(shape: tuple[int, ...], links: Sequence[Link], source: _Ints, target: _Ints) -> Price:
    """Send a message from each column of chip coordinates in `source` to that of `target`.

    The price is the slowest path's latency, and the time of the busiest directed link. Messages
    cross axis 0 first, then axis 1, and so on, the short way round a ring. Where both ways are as
    short, half goes each way, as the closed forms of the other collectives assume.
    """
    latency_seconds = np.zeros(source.shape[1])
    seconds_per_byte = 0.0
    for link, (hops, messages) in zip(links, _legs(shape, links, source, target), strict=True):
        latency_seconds += hops * link.latency
        seconds_per_byte = max(seconds_per_byte, float(messages.max()) / link.achieved_bandwidth)
    return Price(float(latency_seconds.max()), seconds_per_byte)


def loads(shape: tuple[int, ...], links: Sequence[Link], source: _Ints, target: _Ints) -> Loads:
    """The messages that `route` puts on every directed link."""
    return np.stack([messages for _, messages in _legs(shape, links, source, target)])


def _legs(
    shape: tuple[int, ...], links: Sequence[Link], source: _Ints, target: _Ints
) -> Iterator[tuple[_Ints, _Floats]]:
    """For each axis, the hops of each message, and the messages by direction and chip."""
    here = source.copy()
    for axis, link in enumerate(links):
        if link.switch:
            yield _through_switch(shape, here, axis, target[axis])
        else:
            yield _along_torus(shape, here, axis, target[axis], link.wraps)
        here[axis] = target[axis]


def _through_switch(
    shape: tuple[int, ...], here: _Ints, axis: int, end: _Ints
) -> tuple[_Ints, _Floats]:
    moves = here[axis] != end
    there = here.copy()
    there[axis] = end
    ports = (np.ravel_multi_index(tuple(chips), shape) for chips in (here, there))
    messages = np.array([np.bincount(port, moves, math.prod(shape)) for port in ports], float)
    return moves.astype(np.int64), messages.reshape(2, *shape)


def _along_torus(
    shape: tuple[int, ...], here: _Ints, axis: int, end: _Ints, wraps: bool
) -> tuple[_Ints, _Floats]:
    start, size = here[axis], shape[axis]
    across = (*shape[:axis], 1, *shape[axis + 1 :])
    line = np.ravel_multi_index(tuple(here), across, mode="clip")
    ahead, behind = (end - start) % size, (start - end) % size
    forward_share = (1 + np.sign(behind - ahead if wraps else end - start)) / 2

    def on_links(first: _Ints, length: _Ints, share: _Floats) -> _Floats:
        """The load when each message adds `share` to `length` links of its line, from `first`."""
        # Two laps per line let a path run past the end; folding them closes the ring.
        begin, slots = line * 2 * size + first, 2 * math.prod(shape)
        steps = np.bincount(begin, share, slots) - np.bincount(begin + length, share, slots)
        by_line = steps.cumsum().reshape(*across, 2, size).sum(axis=-2)
        return np.asarray(by_line.swapaxes(axis, -1)[..., 0], float)

    messages = [on_links(start, ahead, forward_share), on_links(end, behind, 1 - forward_share)]
    return np.where(forward_share > 0, ahead, behind), np.stack(messages)
