"""Ops, the values between them, and the regions that nest them.

A region's boundary is made of ops too. `Argument` and `Result` ops stand inside it, `Enter` and
`Leave` ops outside, and those that carry the same tensor across share one `Port`.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torusplan.planner.base.layout import Axes, Layout, Shape
from torusplan.planner.base.number_types import element_bytes
from torusplan.planner.ir.annotations import Annotations
from torusplan.planner.ir.pallas import kernel_name
from torusplan.planner.ir.stages import Timetable


@dataclass(eq=False, slots=True)
class Value:
    """An array that one op produces. `names` are those that `checkpoint_name` gave it."""

    shape: Shape
    dtype: Any
    producer: "Op" = field(repr=False)
    on_host: bool = False
    names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """Elements in the whole array."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in the whole array."""
        return math.ceil(self.size * element_bytes(self.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True)
class Literal:
    """A scalar written into the program, which every device has for free."""

    value: Any
    dtype: Any
    shape: Shape = ()


Operand = Value | Literal


class Use(NamedTuple):
    """Operand number `position` of `op`."""

    op: "Op"
    position: int


class Pin(NamedTuple):
    """A layout that the user demands: the axes of each dimension, or None where it is free."""

    dims: tuple[Axes | None, ...]
    origin: str

    def allows(self, dims: tuple[Axes, ...]) -> bool:
        """Whether a layout with these axes on each dimension is as demanded."""
        return all(wanted in (None, axes) for wanted, axes in zip(self.dims, dims, strict=True))


class OwnCollective(NamedTuple):
    """One that an op runs itself. `pairs` are a permute's, indexed over `sorted(axes)`.

    `cover` is the share of the op's time that can run beside its repeats, and beside no other's.
    """

    kind: str
    axes: Axes
    elements: int
    itemsize: float
    repeats: int
    pairs: tuple[tuple[int, int], ...] = ()
    cover: float = 0.0

    @property
    def nbytes(self) -> int:
        """The larger buffer on one device."""
        return math.ceil(self.elements * self.itemsize)


@dataclass(frozen=True)
class Manual:
    """What a `shard_map` fixes. `shards` counts the devices that are given different data."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    collectives: tuple[OwnCollective, ...]
    shards: int
    while_trips: int


@dataclass(eq=False, slots=True)
class Op:
    """One JAX primitive. The planner's own ops are subclasses.

    Ops with the same `signature` have the same primitive, parameters and operand types.
    `is_repeat` marks forward work that is done again in the backward pass. In a graph that the
    planner has rewritten, `origin` is the `id` of the op that this is a copy of.
    """

    name: str
    operands: list[Operand]
    region: "Region" = field(repr=False)
    source: str
    results: list[Value] = field(default_factory=list)
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)
    primitive: Any = field(default=None, repr=False)
    context: Any = field(default=None, repr=False)
    signature: Hashable = field(default=None, repr=False)
    has_effects: bool = False
    is_repeat: bool = False
    port: "Port | None" = field(default=None, repr=False)
    id: int = -1
    origin: int = -1
    annotations: Annotations = field(default=Annotations(), repr=False)

    def add_result(self, like: Any) -> Value:
        """Append a result with the shape and dtype of `like`."""
        self.results.append(Value(tuple(map(int, like.shape)), like.dtype, self))
        return self.results[-1]

    def values(self) -> Iterator[tuple[int, Value]]:
        """The operands that are not literals, with their positions."""
        return ((i, x) for i, x in enumerate(self.operands) if isinstance(x, Value))

    @property
    def description(self) -> str:
        """What a user would call it: the path of a leaf, or else as in `scan at model.py:12`."""
        control = self.region.control
        if isinstance(self, Leave):
            control = self.port.results[0].region.control
        if self.port and control is None:
            return self.source
        return f"{control.kind if self.port and control else self.title} at {self.source}"

    @property
    def title(self) -> str:
        """The name of its kernel, or else its own."""
        if self.name == "pallas_call":
            return kernel_name(self.params)
        return str(self.params.get("kernel", self.name))

    @property
    def tensor(self) -> Value:
        """The tensor that a boundary op carries."""
        return self.results[0] if self.results else next(self.values())[1]


@dataclass(eq=False, slots=True)
class Boundary(Op):
    """Carries a tensor into or out of a region."""

    port: "Port" = field(repr=False, kw_only=True)


@dataclass(eq=False, slots=True)
class Argument(Boundary):
    """Gives a region's ops a tensor from outside."""

    name: str = field(default="argument", init=False)


@dataclass(eq=False, slots=True)
class Result(Boundary):
    """Takes a tensor out of a region."""

    name: str = field(default="result", init=False)


@dataclass(eq=False, slots=True)
class Enter(Boundary):
    """Reads an operand of a control."""

    name: str = field(default="enter", init=False)


@dataclass(eq=False, slots=True)
class Leave(Boundary):
    """Gives a result of a control."""

    name: str = field(default="leave", init=False)


@dataclass(eq=False, slots=True)
class Constant(Op):
    """An array that the function closes over, which is `params["value"]`."""

    name: str = field(default="constant", init=False)


@dataclass(eq=False, slots=True)
class Constraint(Op):
    """Passes its operand on, in a layout that the program itself `states`."""

    name: str = field(default="pin", init=False)
    states: Pin = field(kw_only=True)


@dataclass(eq=False, slots=True)
class Roll(Op):
    """Moves elements `params["shift"]` places along `params["dimension"]`, round the end."""

    name: str = field(default="roll", init=False)


@dataclass(eq=False, slots=True)
class TakeRow(Op):
    """From a buffer and a number for each stage, gives that row of each stage's part.

    A buffer's first dimension holds the rows of one stage after those of another.
    """

    name: str = field(default="take_row", init=False)


@dataclass(eq=False, slots=True)
class PutRow(Op):
    """From a buffer, a row and a number for each stage, gives the buffer with those rows."""

    name: str = field(default="put_row", init=False)


@dataclass(eq=False, slots=True)
class AddRow(PutRow):
    """Adds the rows to those that are there. A stage whose number is negative adds nothing."""

    name: str = field(default="add_row", init=False)


@dataclass(eq=False, slots=True)
class Relay(Op):
    """Passes its operand on unchanged. One that `waits` stands behind a barrier.

    The compiler can then neither run it sooner, nor take what follows it for an earlier equal op.
    """

    waits: bool = field(default=False, kw_only=True)


@dataclass(eq=False, slots=True)
class Recall(Relay):
    """Gives a kept value to a recomputation."""

    name: str = field(default="recall", init=False)
    waits: bool = field(default=True, kw_only=True)


@dataclass(eq=False, slots=True)
class ToHost(Relay):
    """Copies each shard to the memory of its device's host."""

    name: str = field(default="to_host", init=False)


@dataclass(eq=False, slots=True)
class ToDevice(Relay):
    """Copies each shard back."""

    name: str = field(default="to_device", init=False)


TRANSFERS = (ToHost, ToDevice)


def is_fetched_ahead(op: Op) -> bool:
    """Whether an op fetches a scan's row, which is then done during the trip before."""
    maker = next(op.values())[1].producer if isinstance(op, ToDevice) else None
    return isinstance(maker, Argument) and maker.port.role is Role.SLICE


def relayed(
    kind: Callable[..., Relay], value: Value, region: "Region", source: str, **fields: Any
) -> Value:
    """The result of a new relay, which is yet to be put among the region's items."""
    result = kind([value], region, source, **fields).add_result(value)
    result.on_host, result.names = kind is ToHost, value.names
    return result


@dataclass(eq=False, slots=True)
class ShardMap(Op):
    """A user's own `shard_map`, whose layouts and collectives are as written."""

    name: str = field(default="shard_map", init=False)
    manual: Manual = field(kw_only=True, repr=False)


class Role(enum.Enum):
    """What happens to a tensor at a port."""

    INPUT = enum.auto()  # Goes in as it is, and stays the same on every trip.
    OUTPUT = enum.auto()  # Comes out as it is.
    CARRY = enum.auto()  # Goes in, is replaced on every trip or call, and comes out.
    SLICE = enum.auto()  # Goes in one row per trip.
    STACK = enum.auto()  # Comes out one row per trip.
    CONDITION = enum.auto()  # Picks a branch, or ends a loop.


@dataclass(eq=False)
class Port:
    """One tensor's way across a boundary. All of its ops share a layout.

    `shape` is the one seen inside, so the outer ops of a slice or stack have one more dimension.
    """

    role: Role
    shape: Shape
    arguments: list[Op] = field(default_factory=list)
    results: list[Op] = field(default_factory=list)
    enter: Op | None = None
    leave: Op | None = None
    donated: bool = False

    def ops(self) -> list[Op]:
        """Every op of the port."""
        return [op for op in (self.enter, *self.arguments, *self.results, self.leave) if op]


@dataclass(eq=False)
class Region:
    """A sequence of ops and nested controls that runs `count` times in one call."""

    count: int = 1
    control: "Control | None" = field(default=None, repr=False)
    items: "list[Op | Control]" = field(default_factory=list)

    def ops(self) -> Iterator[Op]:
        """Every op at any depth, in order."""
        for item in self.items:
            yield from [item] if isinstance(item, Op) else item.ops()

    def controls(self) -> Iterator["Control"]:
        """Every control at any depth."""
        for item in self.items:
            if isinstance(item, Control):
                yield item
                for body in item.bodies:
                    yield from body.controls()

    @property
    def path(self) -> tuple[str, ...]:
        """The kinds of the controls around this region, outermost first."""
        return (*self.control.region.path, self.control.kind) if self.control else ()


@dataclass(eq=False)
class Control:
    """A `scan`, `while`, `cond` or `checkpoint`. A while's bodies are its condition and step.

    A scan that is a part of another reads its longer operands from the row `params["first"]`.
    One that runs the layers of a pipeline's stages has their `timetable`.
    """

    kind: str
    region: Region = field(repr=False)
    source: str
    params: Mapping[str, Any]
    bodies: list[Region] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    annotations: Annotations = field(default=Annotations(), repr=False)
    timetable: Timetable | None = None

    @property
    def enters(self) -> list[Op]:
        """The ops that read the control's operands."""
        return [port.enter for port in self.ports if port.enter]

    @property
    def leaves(self) -> list[Op]:
        """The ops that give the control's results."""
        return [port.leave for port in self.ports if port.leave]

    def ops(self) -> Iterator[Op]:
        """Every op from the first `enter` to the last `leave`."""
        yield from self.enters
        for body in self.bodies:
            yield from body.ops()
        yield from self.leaves


Item = Op | Control


def readers_in(item: Item) -> list[Op]:
    """The ops of an item that read values of its region."""
    return item.enters if isinstance(item, Control) else [item]


def values_read(item: Item) -> list[Value]:
    """The values of its region that an item reads."""
    return [value for op in readers_in(item) for _, value in op.values()]


def values_made(item: Item) -> list[Value]:
    """The values that an item gives its region."""
    return [op.results[0] for op in item.leaves] if isinstance(item, Control) else item.results


def maker_of(value: Value) -> Item:
    """The item of its region that gives a value."""
    op = value.producer
    return (op.port.results[0].region.control or op) if isinstance(op, Leave) else op


def is_regenerated(op: Op) -> bool:
    """Whether making the result again costs less than keeping it or sending it."""
    if op.name == "broadcast_in_dim":
        (operand,) = op.operands
        return not isinstance(operand, Value) or operand.size < op.results[0].size
    return op.name == "iota"
