"""Writes nested loops of ops, and makes the ports that their values need to cross between them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torusplan.planner.frontend.builder import Builder
from torusplan.planner.frontend.loader import Loader
from torusplan.planner.hardware.mesh import DeviceMesh
from torusplan.planner.ir.annotations import Annotations
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Enter,
    Leave,
    Op,
    Operand,
    Port,
    Region,
    Relay,
    Role,
    Value,
)
from torusplan.planner.keeping.editing import passed_in, stacked
from torusplan.planner.rules.rule import Shard

_Types = tuple[tuple[tuple[int, ...], Any], ...]


@dataclass(frozen=True)
class Primitive:
    """An op with no operands, as a setting of a traced function. Alike ops give equal ones."""

    key: Hashable
    op: Op = field(compare=False)

    @classmethod
    def of(cls, op: Op) -> "Primitive":
        """It holds no graph, so it can stay in a cache."""
        bare = replace(op, operands=[], results=[], region=Region())
        return cls(op.signature or bare, bare)

    def bind(self, *arrays: Any, **changes: Any) -> Any:
        """Apply it."""
        return Shard(self.op, (), (), {}).bind(*arrays, **changes)


class Scope:
    """A region that is being written. Its ops may read the values of any scope around it.

    It also has variables, which a loop carries if it sets them. One that was never set is zero.

    Attributes:
        staged: The values, of all the scopes, whose first dimension is by stage.
    """

    def __init__(self, builder: Builder, source: str, outer: "Scope | None" = None) -> None:
        self.builder, self.region, self.source, self.outer = builder, builder.region, source, outer
        self.staged: set[Value] = outer.staged if outer else set()
        self._loader: Loader = outer._loader if outer else Loader(None, _ANY_MESH, 1, {}, False)
        self._variables: dict[Hashable, Value] = {}
        self._ports: dict[Hashable, Port] = {}

    def apply(
        self, function: Callable[..., Any], settings: Sequence[Any], *given: Operand
    ) -> Value:
        """Append `function(*settings, *given)`, which gives one array."""
        (made,) = self.inline(traced(function, tuple(settings), types_of(given)), given)
        return self.builder.value(made, self.source)

    def inline(self, jaxpr: Any, given: Sequence[Operand], source: str = "") -> list[Operand]:
        """Append a jaxpr's ops."""
        operands = list(map(self.bring, given))
        return self._loader.inline(self.builder, jaxpr, operands, source or self.source, False)

    def add(self, kind: type[Op], like: Any, *given: Operand, **params: Hashable) -> Value:
        """Append one of the planner's own ops, with one result by stage."""
        if 0 in like.shape:
            return self.by_stage(self.apply(_zeros, (tuple(like.shape), like.dtype)))
        operands = list(map(self.bring, given))
        signature = (kind, tuple(params.items()), types_of(given))
        op = self.builder.add(kind, operands, self.source, params=params, signature=signature)
        return self.by_stage(op.add_result(like))

    def transfer(self, kind: type[Relay], value: Value) -> Value:
        """Append a copy to the host or back."""
        return self.builder.value(self.builder.transfer(kind, value, self.source), self.source)

    def by_stage(self, value: Value) -> Value:
        """The same value, noted as `staged`."""
        self.staged.add(value)
        return value

    def bring(self, operand: Operand) -> Operand:
        """What stands here for an operand of this scope or of one around it."""
        if not isinstance(operand, Value) or operand.producer.region is self.region:
            return operand
        return self._passed_in(Role.INPUT, operand)

    def row(self, whole: Value) -> Value:
        """This trip's row of a value from outside."""
        return self._passed_in(Role.SLICE, whole)

    def lookup(self, table: np.ndarray) -> Value:
        """This trip's row of a table."""
        assert self.outer
        table = np.ascontiguousarray(table, bool if table.dtype == bool else np.int32)
        constant = self.outer.builder.constant(table, jax.typeof(table), self.source)
        assert isinstance(constant, Value)
        return self.by_stage(self.row(constant)) if table.ndim > 1 else self.row(constant)

    def stack(self, row: Value) -> Value:
        """A value of this loop from all of its trips, for the scope around it."""
        return stacked(self.control, self._here(row))

    def get(self, key: Hashable, like: Any, is_staged: bool = True) -> Value:
        """A variable's value, which has the type `like`."""
        if key not in self._variables:
            if self.outer is None:
                value = self.apply(_zeros, (tuple(like.shape), like.dtype))
            else:
                given = self.outer.get(key, like, is_staged)
                self._ports[key] = port = Port(Role.CARRY, given.shape)
                port.enter = Enter([given], self.outer.region, self.source, port=port)
                port.arguments.append(op := Argument([], self.region, self.source, port=port))
                self.region.items.insert(0, op)
                self.control.ports.append(port)
                value = op.add_result(given)
            self._variables[key] = self.by_stage(value) if is_staged else value
        return self._variables[key]

    def set(self, key: Hashable, value: Value) -> None:
        """Give a variable another value."""
        self.get(key, value, value in self.staged)
        self._variables[key] = self._here(value)

    @contextlib.contextmanager
    def loop(
        self, length: int, annotations: Annotations, source: str = "", **params: Any
    ) -> Iterator["Scope"]:
        """The body of a new scan, which follows whatever this scope gets meanwhile."""
        params = {"length": length, "reverse": False, "unroll": 1, **params}
        source = source or self.source
        control = Control("scan", self.region, source, params, annotations=annotations)
        control.bodies.append(Region(self.region.count * length, control))
        inner = Scope(Builder(control.bodies[0]), source, self)
        inner.builder.annotations = annotations._replace(scope="")
        yield inner
        self.region.items.append(control)
        for key, port in inner._ports.items():
            if (last := inner._variables[key]) is port.arguments[0].tensor:
                port.role = Role.INPUT
                continue
            inner.builder.result(port, last, source)
            port.leave = Leave([], self.region, source, port=port)
            self._variables[key] = made = port.leave.add_result(last)
            self.staged.update([made] * (last in self.staged))

    @property
    def control(self) -> Control:
        """That which it is a body of."""
        assert self.region.control
        return self.region.control

    def _here(self, value: Value) -> Value:
        return self.builder.value(self.bring(value), self.source)

    def _passed_in(self, role: Role, value: Value) -> Value:
        assert self.outer
        inside = passed_in(self.control, role, self.outer._here(value))
        return self.by_stage(inside) if role is Role.INPUT and value in self.staged else inside


_ANY_MESH = DeviceMesh((1,))  # No op that is written here names a mesh.


def types_of(operands: Sequence[Operand]) -> _Types:
    """Their shapes and dtypes."""
    return tuple((x.shape, x.dtype) for x in operands)


def with_rows(count: int, like: Any) -> jax.ShapeDtypeStruct:
    """The type of `count` arrays like this one."""
    return jax.ShapeDtypeStruct((count, *like.shape), like.dtype)


@functools.lru_cache(maxsize=4096)
def traced(function: Callable[..., Any], settings: tuple[Any, ...], types: _Types) -> Any:
    """The jaxpr of `function(*settings, *arrays)`."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        arrays = (jax.ShapeDtypeStruct(*x) for x in types)
        return jax.make_jaxpr(functools.partial(function, *settings))(*arrays)


def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return jnp.zeros_like(jax.ShapeDtypeStruct(shape, dtype))
