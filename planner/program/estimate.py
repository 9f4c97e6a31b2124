"""Predicts a program's time and memory from its instructions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torusplan.planner.base.layout import Axes
from torusplan.planner.hardware.collective_prices import permute_pairs
from torusplan.planner.hardware.network import Network
from torusplan.planner.program.instructions import (
    Block,
    Buffer,
    Compute,
    Instruction,
    Move,
    Nested,
    Program,
)
from torusplan.planner.program.replay import Part, Replayer
from torusplan.planner.program.tasks import covered_seconds, own_seconds

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Cost:
    """Predictions for one call, per device. Of a `cond`, the slowest branch counts.

    Attributes:
        compute_seconds: Arithmetic and memory traffic.
        communication_seconds: Collectives, on the machine's own torus.
        ring_communication_seconds: The same collectives, if each group were a flat ring.
        peak_bytes: The most memory in use at once.
        flops: Arithmetic operations.
        hidden_seconds: The communication that runs beside compute; 0 with `overlap=False`.
        model_flops: An even share of the matrix products' operations, each counted once however
            often it is replicated or recomputed.
        host_bytes: The most of its host's memory that a device uses at once.
        transfer_seconds: Copies to and from that memory.
        exposed_transfer_seconds: The part of those that compute waits for.
        bubble_seconds: The part of the step that a pipeline's stage spends with no microbatch. It
            runs its layers then too, so the other figures include that time.
    """

    compute_seconds: float
    communication_seconds: float
    ring_communication_seconds: float
    peak_bytes: int
    flops: float
    hidden_seconds: float = 0.0
    model_flops: float = 0.0
    host_bytes: int = 0
    transfer_seconds: float = 0.0
    exposed_transfer_seconds: float = 0.0
    bubble_seconds: float = 0.0

    @property
    def exposed_seconds(self) -> float:
        """The communication that compute waits for."""
        return self.communication_seconds - self.hidden_seconds

    @property
    def step_seconds(self) -> float:
        """The time of the whole call."""
        return self.compute_seconds + self.exposed_seconds + self.exposed_transfer_seconds


@dataclass(frozen=True)
class Collective:
    """One collective of a program.

    Attributes:
        elements: In the larger per-device buffer, of `nbytes` bytes.
        count: How often it runs in one call, if its branch is taken.
        seconds: For all of those runs, on the torus; `ring_seconds` is on a flat ring.
        pairs: A permute's sources and targets, as indices over `sorted(axes)`.
        charged: False in a `cond` branch other than the slowest.
        rewritten: Whether the compiler makes it an all-reduce, which is what is priced.
        op: The number of the op that makes its tensor, or that it is inside.
        hidden_seconds: The part of `seconds` that compute does not wait for.
    """

    kind: str
    axes: Axes
    elements: int
    nbytes: int
    count: int
    seconds: float
    ring_seconds: float
    source: str
    tensor: str
    pairs: tuple[tuple[int, int], ...] = ()
    charged: bool = True
    rewritten: bool = False
    op: int = 0
    hidden_seconds: float = 0.0


def estimate(
    program: Program, network: Network, overlap: bool, replayer: Replayer | None = None
) -> tuple[Cost, list[Collective]]:
    """The program's cost, and its collectives in order."""
    tally = _Tally(network, replayer or Replayer(network, overlap))
    tally.block(program.root, [Part(program.root, tally.replayer.timing(program.root))], 1)
    charged = [x for x in tally.collectives if x.charged]
    cost = Cost(
        tally.compute_seconds,
        float(sum(x.seconds for x in charged)),
        float(sum(x.ring_seconds for x in charged)),
        int(memory_profile(program).max()),
        tally.flops,
        float(sum(x.hidden_seconds for x in charged)),
        tally.model_flops / network.mesh.num_devices,
        int(memory_profile(program, on_host=True).max()),
        tally.transfer_seconds,
        tally.waited_seconds,
        tally.bubble_seconds,
    )
    return cost, tally.collectives


def memory_profile(program: Program, on_host: bool = False) -> np.ndarray:
    """The bytes in use on one device at each time, or in its share of the host's memory."""
    sized = ((x, x.host_bytes if on_host else x.nbytes) for x in program.buffers)
    rows = [(x.start, x.end + 1, nbytes) for x, nbytes in sized if nbytes]
    starts, stops, sizes = np.array(rows, np.int64).reshape(-1, 3).T
    change = np.zeros(stops.max(initial=0) + 1, np.int64)
    np.add.at(change, starts, sizes)
    np.subtract.at(change, stops, sizes)
    return change.cumsum()


def buffers_at_peak(program: Program) -> list[Buffer]:
    """What is in memory at its fullest, largest first."""
    time = memory_profile(program).argmax()
    live = [x for x in program.buffers if x.nbytes and x.start <= time <= x.end]
    return sorted(live, key=lambda buffer: -buffer.nbytes)


class _Tally:
    """Adds up the instructions of a program."""

    def __init__(self, network: Network, replayer: Replayer) -> None:
        self.network, self.replayer = network, replayer
        self.compute_seconds = self.flops = self.model_flops = 0.0
        self.transfer_seconds = self.waited_seconds = self.bubble_seconds = 0.0
        self.collectives: list[Collective] = []

    def block(self, block: Block, parts: Sequence[Part], outer_runs: int) -> None:
        """`parts` are those of its control, which runs `outer_runs` times."""
        count, exposed = block.region.count, defaultdict[Instruction, float](float)
        counts = dict.fromkeys(block.instructions, 0)
        for part in (x for x in parts if x.block.region is block.region):
            runs = outer_runs * part.trips
            self.waited_seconds += runs * part.timing.host_wait
            for item in part.block.instructions:
                counts[item] += runs
            for item, seconds in part.timing.exposed.items():
                exposed[item] += runs * seconds
        for item, runs in counts.items() if count else ():
            if isinstance(item, Nested):
                self._control(item)
                continue
            task = self.replayer.task(item)
            self.compute_seconds += runs * task.seconds
            self.transfer_seconds += runs * task.host_seconds
            if isinstance(item, Compute):
                if item.rule.flops:
                    self.flops += item.device_flops(self.network.mesh.shape)
                if not item.op.is_repeat:
                    share = item.op.annotations.mfu_share
                    self.model_flops += count * item.rule.useful_flops * share
                if item.strategy.collectives:
                    hidden = runs * task.link_seconds - exposed[item]
                    is_hidden = task.covered_seconds and hidden > _ROUNDING * exposed[item]
                    share = hidden / (runs * task.covered_seconds) if is_hidden else 0.0
                    self.collectives += _inside(item, self.network, runs, share)
            elif isinstance(item, Move) and item.step.kind != "slice":
                seconds = runs * task.link_seconds
                hidden = seconds - exposed[item]
                hidden = hidden if hidden > _ROUNDING * seconds else 0.0
                self.collectives += _of_move(item, self.network, runs, seconds, hidden)

    def _control(self, nested: Nested) -> None:
        if not (table := nested.control.timetable):
            self._bodies(nested)
            return
        seconds, known = self.compute_seconds + self.waited_seconds, len(self.collectives)
        self._bodies(nested)
        seconds = self.compute_seconds + self.waited_seconds - seconds
        seconds += sum(x.seconds - x.hidden_seconds for x in self.collectives[known:] if x.charged)
        self.bubble_seconds += table.bubble * seconds

    def _bodies(self, nested: Nested) -> None:
        parts, runs = self.replayer.parts(nested), nested.control.region.count
        for body in nested.bodies:
            if any(part.block is body for part in parts):
                self.block(body, parts, runs)
            else:
                other = _Tally(self.network, self.replayer)
                other.block(body, [Part(body, self.replayer.timing(body))], runs)
                self.collectives += [replace(x, charged=False) for x in other.collectives]


def _of_move(
    move: Move, network: Network, count: int, seconds: float, hidden_seconds: float
) -> list[Collective]:
    """One collective, or the permutes that go each way round a ring."""
    step, value, mesh_shape = move.step, move.results[0].value, network.mesh.shape
    nbytes, kind = move.sent_bytes(mesh_shape), step.compiled_kind(value.shape, network)
    # A key travels as its 32-bit words.
    is_key = not isinstance(value.dtype, np.dtype)
    elements = nbytes // 4 if is_key else value.size // step.buffer_parts(mesh_shape)
    every = [permute_pairs(mesh_shape, step.axes, step.onto) if step.onto else []]
    if move.ring:
        ring = network.ring(step.axes)
        every = [ring.pairs(mesh_shape, step.axes, way) for way in range(move.ring)]
        pieces = len(ring.order) * move.ring
        kind, count = "permute", count * (len(ring.order) - 1)
        elements, nbytes = elements // pieces, nbytes // pieces
    whole = Collective(
        kind if move.ring else step.kind,
        step.axes,
        elements,
        nbytes,
        count,
        seconds / len(every),
        count * network.ring_seconds(kind, nbytes, step.axes, step.onto) / len(every),
        move.source,
        str(value),
        tuple(every[0]),
        rewritten=kind != step.kind and not move.ring,
        op=value.producer.id,
        hidden_seconds=hidden_seconds / len(every),
    )
    return [whole, *(replace(whole, pairs=tuple(pairs)) for pairs in every[1:])]


def _inside(compute: Compute, network: Network, count: int, share: float) -> Iterator[Collective]:
    """The collectives that an op runs itself. `share` of what its work covers is hidden."""
    op = compute.op
    for own in compute.strategy.collectives:
        price, runs = (own.kind, own.nbytes, own.axes), count * own.repeats
        seconds = count * own_seconds(own, network), runs * network.ring_seconds(*price)
        figures = (own.kind, own.axes, own.elements, own.nbytes, runs, *seconds)
        hidden = share * count * covered_seconds(own, compute.seconds, network)
        where = op.source, f"inside {op.name}"
        yield Collective(*figures, *where, own.pairs, op=op.id, hidden_seconds=hidden)
