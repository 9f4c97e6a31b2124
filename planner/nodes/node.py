"""The node: an immutable, typed value in a graph."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from torusplan.planner.errors import InvalidTypeError
from torusplan.planner.layout import Shape
from torusplan.planner.nodes.checks import DType
from torusplan.planner.nodes.pins import Pin
from torusplan.planner.places import place

Operand: TypeAlias = "Node | complex | np.generic"

_ids = itertools.count()


def _user_source() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return place(frame.f_code.co_filename, frame.f_lineno)


def next_id() -> int:
    """An id above all earlier ones."""
    return next(_ids)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value in a graph. The functions of `torusplan.ops` build them; they compare by identity.

    Attributes:
        kind: The op that made it, such as "matmul".
        sharding: The layout that it is pinned to, if any.
        source: Where it was built, as "file.py:line".
    """

    kind: str
    shape: Shape
    dtype: DType
    inputs: tuple[Node, ...]
    # From the inputs' JAX values to this node's. Variables and gradients have none.
    _compute: Callable[..., Any] | None
    sharding: Pin | None = None
    id: int = dataclasses.field(default_factory=next_id)
    source: str = dataclasses.field(default_factory=_user_source)

    # Makes `numpy_scalar * node` call `__rmul__`, where NumPy would build an array of objects.
    __array_ufunc__: ClassVar[None] = None

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Node({self.kind} #{self.id}, {self.dtype}{list(self.shape)}, {self.source})"

    def __add__(self, other: Operand) -> Node:
        return _binary("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return _binary("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return _binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _binary("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return _binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return _binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return _binary("div", other, self)

    def __lt__(self, other: Operand) -> Node:
        return _binary("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return _binary("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return _binary("less", other, self)

    def __ge__(self, other: Operand) -> Node:
        return _binary("less_equal", other, self)

    # The modules of the ops import this one, so the operators import them late.
    def __neg__(self) -> Node:
        from torusplan.planner.nodes.elementwise import negate

        return negate(self)

    def __matmul__(self, other: Node) -> Node:
        from torusplan.planner.nodes.contractions import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Node) -> Node:
        from torusplan.planner.nodes.contractions import matmul

        return matmul(other, self)

    def __getitem__(self, index: Any) -> Node:
        from torusplan.planner.nodes.indexing import strided_slice

        return strided_slice(self, index)

    def __iter__(self) -> NoReturn:
        raise InvalidTypeError(f"{self} is one node, not a sequence; index it, or put it in a list")

    def __bool__(self) -> bool:
        # Otherwise `if x > 0` and `max(x, y)` would run, and always choose the same way.
        if self.dtype.kind == "b":
            raise InvalidTypeError(f"{self} has no value until it runs; choose with ops.where")
        return True


def _binary(kind: str, a: Operand, b: Operand) -> Node:
    from torusplan.planner.nodes.elementwise import binary

    return binary(kind, a, b)


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, in the order built, so inputs precede their users."""
    found = set(roots)
    pending = list(found)
    while pending:
        for node in pending.pop().inputs:
            if node not in found:
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.id)
