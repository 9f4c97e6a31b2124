"""A pipeline's shape, and which stage works on what at each tick."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torusplan.planner.base.errors import InvalidValueError
from torusplan.planner.base.validation import checked_count

GPIPE, CIRCULAR, ONE_BY_ONE = SCHEDULES = ("gpipe", "circular", "1f1b")


class Stages(NamedTuple):
    """How a stack of layers is divided.

    Attributes:
        size: How many stages there are, which is the length of the mesh axis numbered `axis`.
        repeats: How often a microbatch goes round them. Each time it meets other layers.
        alternates: Whether each forward tick is followed by a backward one as soon as can be.
        holds_ends: Whether what follows a pass, such as the head, runs on the stage where that pass
            ends. If not, all the stages may share that work, and its microbatch is sent to them.
    """

    size: int
    axis: int
    repeats: int = 1
    alternates: bool = False
    holds_ends: bool = False

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Stages":
        """From what JSON makes of `_asdict()`."""
        size, repeats = (checked_count(data[x], f"a pipeline's {x}") for x in ("size", "repeats"))
        found = cls(size, int(data["axis"]), repeats, data["alternates"], data["holds_ends"])
        if size < 2 or (found.alternates and repeats > 1):
            raise InvalidValueError(f"there is no pipeline of the form {data}")
        return found

    @property
    def schedule(self) -> str:
        """One of `SCHEDULES`."""
        return ONE_BY_ONE if self.alternates else CIRCULAR if self.repeats > 1 else GPIPE

    def __str__(self) -> str:
        repeats = f" of {self.repeats} repeats" * (self.repeats > 1)
        return f"{self.size} stages ({self.schedule}{repeats})"


class Ticks(NamedTuple):
    """For each tick and stage, what it works on. An idle stage's `microbatch` is out of range."""

    microbatch: np.ndarray
    repeat: np.ndarray
    is_busy: np.ndarray


class Timetable(NamedTuple):
    """In each tick every stage runs one chunk of layers on one microbatch, or on nothing."""

    stages: Stages
    microbatches: int
    layers: int

    @property
    def chunk(self) -> int:
        """The layers that a stage runs in one tick."""
        return math.ceil(self.layers / (self.stages.size * self.stages.repeats))

    @property
    def width(self) -> int:
        """The layers that all the stages together run in one tick."""
        return self.chunk * self.stages.size

    @property
    def places(self) -> int:
        """The layers of all the chunks. Those past the last real one change nothing."""
        return self.width * self.stages.repeats

    @property
    def ticks(self) -> int:
        """Those of one pass. Microbatches go round in groups, of one for each stage."""
        size, repeats = self.stages.size, self.stages.repeats
        groups, last = divmod(self.microbatches - 1, size)
        return (groups + 1) * size * repeats + last

    @property
    def bubble(self) -> float:
        """The share of its ticks in which a stage is idle."""
        return 1 - self.microbatches * self.stages.repeats / self.ticks

    @property
    def useful_share(self) -> float:
        """The share of a stage's work that is neither idle nor on padding."""
        return self.microbatches * self.layers / (self.ticks * self.width)

    @property
    def slots(self) -> int:
        """For how many ticks' work a stage has room to keep what the backward pass needs.

        Idle stages need one too, unless the slots are used in rotation.
        """
        every = self.microbatches * self.stages.repeats + 1
        return min(every, 2 * self.stages.size - 1) if self.stages.alternates else every

    def forward(self) -> Ticks:
        """The forward pass. Unless passes alternate, the backward one is this in reverse."""
        return self._after(np.arange(self.stages.size))

    def backward(self) -> Ticks:
        """The backward pass, if passes alternate. It runs `size - 1` ticks behind."""
        return self._after(np.arange(self.stages.size)[::-1])

    def slot(self, ticks: Ticks) -> np.ndarray:
        """Where what is kept of each piece of work lies."""
        own = ticks.microbatch * self.stages.repeats + ticks.repeat
        if self.slots <= self.microbatches * self.stages.repeats:
            return np.asarray(own % self.slots)
        return np.where(ticks.is_busy, own, self.slots - 1)

    def _after(self, delays: np.ndarray) -> Ticks:
        size = self.stages.size
        turn, position = np.divmod(np.arange(self.ticks)[:, None] - delays, size)
        group, repeat = np.divmod(turn, self.stages.repeats)
        microbatch = group * size + position
        return Ticks(microbatch, repeat, (microbatch >= 0) & (microbatch < self.microbatches))
