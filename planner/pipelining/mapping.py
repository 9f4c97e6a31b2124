"""Copies a layer's ops so that they run for all the stages at once, as `jax.vmap` would."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from torusplan.planner.frontend.builder import ControlBuilder
from torusplan.planner.ir.graph import downstream, to_networkx
from torusplan.planner.ir.operations import (
    TRANSFERS,
    Constraint,
    Control,
    Item,
    Op,
    Operand,
    Pin,
    Port,
    Region,
    Role,
    Roll,
    ShardMap,
    Value,
)
from torusplan.planner.keeping.editing import Copier
from torusplan.planner.pipelining.layers import entering
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Primitive, Scope, traced, types_of, with_rows
from torusplan.planner.rules.opaque import CALLBACKS

_KEYED = ("random_bits", "random_split", "random_fold_in")


def spread(size: int, array: Any) -> Any:
    """A copy for each stage."""
    return jnp.broadcast_to(array, (size, *array.shape))


def chosen(which: Any, *cases: Any) -> Any:
    """For each stage, its own part of the case that it names."""
    return lax.select_n(lax.broadcast_in_dim(which, cases[0].shape, (0,)), *cases)


class Mapper:
    """Copies the items of one layer.

    Attributes:
        values: What stands for each value of the layer. It begins with the arguments.
    """

    def __init__(self, body: Region, scope: Scope, given: Mapping[Value, Value], size: int) -> None:
        self.values: dict[Value, Operand] = dict(given)
        self._size = size
        self._varying = _following(body, [x for x, new in given.items() if new in scope.staged])

    def copy(self, items: Iterable[Item], scope: Scope, is_repeat: bool = False) -> None:
        """Append them to a scope. Transfers are left out, to be placed again."""
        for item in (x for x in items if isinstance(x, Control) or not x.port):
            earlier, around = len(scope.region.items), scope.builder.annotations
            scope.builder.annotations = item.annotations
            if isinstance(item, Control):
                self._control(item, scope)
                is_again = all(op.is_repeat for op in item.leaves)
            else:
                self.values.update(zip(item.results, self._op(item, scope), strict=True))
                is_again = item.is_repeat
            for op in Region(items=scope.region.items[earlier:]).ops():
                op.is_repeat |= is_again or is_repeat
            scope.builder.annotations = around

    def by_stage(self, value: Value, scope: Scope) -> Value:
        """What stands for a value, with a part for each stage even if they are all the same."""
        found = self.values[value]
        if isinstance(found, Value) and found in scope.staged:
            return found
        return scope.by_stage(scope.apply(spread, [self._size], found))

    def _operands(self, op: Op) -> list[Operand]:
        return [self.values[x] if isinstance(x, Value) else x for x in op.operands]

    def _op(self, op: Op, scope: Scope) -> Sequence[Operand]:
        operands = self._operands(op)
        if isinstance(op, TRANSFERS):
            return operands
        mapped = tuple(x in scope.staged for x in operands)
        _check(op, any(mapped))
        if op.primitive is None or not any(mapped):
            made: Sequence[Operand] = self._own(op, operands, scope, any(mapped)).results
        else:
            earlier = len(scope.region.items)
            made = scope.inline(_mapped_jaxpr(op, mapped, operands), operands, op.source)
            for new in scope.region.items[earlier:]:
                if isinstance(new, Op) and new.name == op.name:
                    new.origin = op.origin
        for old, new in zip(op.results, made, strict=True):
            if isinstance(new, Value):
                new.names = tuple(dict.fromkeys(new.names + old.names))
                scope.staged.update([new] * any(mapped))
        return made

    def _own(self, op: Op, operands: list[Operand], scope: Scope, is_mapped: bool) -> Op:
        new = Copier().item(op, scope.region)
        assert isinstance(new, Op)
        new.operands = list(map(scope.bring, operands))
        scope.region.items.append(new)
        for value in new.results if is_mapped else ():
            value.shape = (self._size, *value.shape)
        if is_mapped and isinstance(new, Constraint):
            new.states = Pin((None, *new.states.dims), new.states.origin)
        if is_mapped and isinstance(new, Roll):
            new.params = {**new.params, "dimension": new.params["dimension"] + 1}
            new.signature = (Roll, tuple(new.params.items()), types_of(operands))
        return new

    def _control(self, old: Control, scope: Scope) -> None:
        conditions = [x for x in old.ports if x.role is Role.CONDITION and self._varies(x)]
        if conditions and old.kind == "while":
            raise ObstacleError(
                f"the while loop at {old.source} could make other trips in each stage, or never "
                "end in an idle one"
            )
        if conditions:
            self._every_branch(old, conditions[0], scope)
            return
        params = dict(old.params)
        new = ControlBuilder(scope.builder, old.kind, old.source, params)
        ports = {
            x: new.port(x.role, self._type(x, x.ops()[0].tensor), self._given(x, scope))
            for x in old.ports
        }
        if "behind_barrier" in params:
            params["behind_barrier"] = [ports[x] for x in params["behind_barrier"] if x in ports]
        for body in old.bodies:
            inner = Scope(new.body(body.count // max(1, old.region.count)), old.source, scope)
            ends = [x for x in body.items if isinstance(x, Op) and x.port]
            for op, port in ((x, x.port) for x in ends if x.results and x.port):
                like = self._type(port, op.tensor)
                self.values[op.tensor] = made = inner.builder.argument(ports[port], like, op.source)
                inner.staged.update([made] * self._varies(port))
            self.copy(body.items, inner)
            for op, port in ((x, x.port) for x in ends if x.operands and x.port):
                inner.builder.result(ports[port], self._as_for(port, op.tensor, inner), op.source)
        leaving = [op.port for op in old.leaves if op.port]
        types = [self._type(x, op.tensor) for x, op in zip(leaving, old.leaves, strict=True)]
        types = [
            with_rows(old.params["length"], like) if port.role is Role.STACK else like
            for port, like in zip(leaving, types, strict=True)
        ]
        results = new.finish([ports[x] for x in leaving], types)
        for port, op, made in zip(leaving, old.leaves, results, strict=True):
            assert isinstance(made, Value)
            if self._varies(port):
                is_stack = port.role is Role.STACK
                made = scope.by_stage(scope.apply(_swapped, (), made) if is_stack else made)
            self.values[op.tensor] = made

    def _every_branch(self, old: Control, condition: Port, scope: Scope) -> None:
        """The stages may disagree on a branch, so all are run."""
        for port in old.ports:
            self.values.update({op.tensor: self.values[entering(port)] for op in port.arguments})
        for body in old.bodies:
            self.copy(body.items, scope)
        which = self.by_stage(entering(condition), scope)
        for port in (x for x in old.ports if x.leave):
            assert port.leave
            cases = [self.by_stage(op.tensor, scope) for op in port.results]
            self.values[port.leave.tensor] = scope.by_stage(scope.apply(chosen, (), which, *cases))

    def _varies(self, port: Port) -> bool:
        return not self._varying.isdisjoint(port.ops())

    def _type(self, port: Port, like: Value) -> jax.ShapeDtypeStruct:
        """That of a port's tensor, inside."""
        inside = jax.ShapeDtypeStruct(port.shape, like.dtype)
        return with_rows(self._size, inside) if self._varies(port) else inside

    def _as_for(self, port: Port, value: Value, scope: Scope) -> Operand:
        return scope.bring(
            self.by_stage(value, scope) if self._varies(port) else self.values[value]
        )

    def _given(self, port: Port, scope: Scope) -> Operand | None:
        if port.enter is None:
            return None
        given = self._as_for(port, entering(port), scope)
        is_by_rows = port.role is Role.SLICE and self._varies(port)
        return scope.apply(_swapped, (), given) if is_by_rows else given


def _swapped(array: Any) -> Any:
    return array.swapaxes(0, 1)


def _following(body: Region, firsts: Sequence[Value]) -> set[Op]:
    """The ops, at any depth, that these values reach."""
    dag = to_networkx(body)
    for control in body.controls():
        for port in control.ports:
            feeders = [*port.results, *filter(None, [port.enter])]
            dag.add_edges_from((x, op) for op in port.ops() if op.results for x in feeders)
            if port.role is Role.CONDITION:
                dag.add_edges_from((x, op) for x in feeders for op in control.leaves)
    return downstream(dag, (x.producer for x in firsts))


def _check(op: Op, is_mapped: bool) -> None:
    if isinstance(op, ShardMap):
        raise ObstacleError(f"the {op.description} is in a layer, and names every mesh axis itself")
    if op.name in CALLBACKS:
        raise ObstacleError(f"idle stages would give the {op.description} meaningless data")
    is_keyed = op.name in _KEYED and is_mapped and str(op.operands[0].dtype) != "key<fry>"
    if is_keyed or op.name in ("rng_uniform", "rng_bit_generator"):
        raise ObstacleError(
            f"the {op.description} would draw other numbers in stages: use Threefry keys"
        )


def _mapped_jaxpr(op: Op, mapped: tuple[bool, ...], operands: Sequence[Operand]) -> Any:
    try:
        return traced(_mapped, (Primitive.of(op), mapped), types_of(operands))
    except Exception as error:  # JAX has no one class for a primitive that cannot be mapped.
        reason = str(error).partition("\n")[0]
        raise ObstacleError(f"jax.vmap cannot map the {op.description}: {reason:.200}") from error


def _mapped(primitive: Primitive, mapped: tuple[bool, ...], *arrays: Any) -> Any:
    return jax.vmap(primitive.bind, tuple(0 if x else None for x in mapped))(*arrays)
