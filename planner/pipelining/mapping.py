"""Copies a layer's ops so that they run for all the stages at once, as `jax.vmap` would."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from torusplan.planner.frontend.builder import ControlBuilder
from torusplan.planner.ir.graph import downstream, through_ports
from torusplan.planner.ir.operations import (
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
    readers_in,
    values_made,
    values_read,
)
from torusplan.planner.keeping.editing import Copier
from torusplan.planner.pipelining.layers import entering, ports_of
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.scopes import Primitive, Scope, traced, types_of, with_rows
from torusplan.planner.pipelining.stage_buffers import chosen, spread
from torusplan.planner.rules.opaque import CALLBACKS

_KEYED = ("random_bits", "random_split", "random_fold_in")


class Mapper:
    """Copies the items of one region, of whose values the `firsts` are by stage.

    Only `useful_share` of the work that follows from those is on real data, and counts for MFU.

    Attributes:
        values: What stands for each value of the region. The caller gives those from outside.
    """

    def __init__(
        self, body: Region, firsts: Sequence[Value], size: int, useful_share: float
    ) -> None:
        self._useful_share = useful_share
        self.values: dict[Value, Operand] = {}
        self._size, self._varying = size, _following(body, firsts) if firsts else set()

    def copy(self, items: Iterable[Item], scope: Scope, is_repeat: bool = False) -> None:
        """Append them to a scope."""
        for item in (x for x in items if isinstance(x, Control) or not x.port):
            earlier, around = len(scope.region.items), scope.builder.annotations
            scope.builder.annotations = item.annotations
            if self._varying.isdisjoint(readers_in(item)):
                self._as_it_is(item, scope)
            elif isinstance(item, Control):
                self._control(item, scope)
            else:
                self._op(item, scope)
            ends = item.leaves if isinstance(item, Control) else [item]
            if is_repeat or all(op.is_repeat for op in ends):
                for op in Region(items=scope.region.items[earlier:]).ops():
                    op.is_repeat = True
            scope.builder.annotations = around

    def by_stage(self, value: Value, scope: Scope) -> Value:
        """What stands for a value, with a part for each stage even if they are all the same."""
        found = self.values[value]
        if isinstance(found, Value) and found in scope.staged:
            return found
        return scope.by_stage(scope.apply(spread, [self._size], found))

    def _as_it_is(self, item: Item, scope: Scope) -> Item:
        copier = Copier()
        for old in values_read(item):
            copier.values[old] = scope.builder.value(scope.bring(self.values[old]), item.source)
        scope.region.items.append(new := copier.item(item, scope.region))
        self.values.update(zip(values_made(item), values_made(new), strict=True))
        return new

    def _op(self, op: Op, scope: Scope) -> None:
        _check(op)
        share = op.annotations.mfu_share * self._useful_share
        scope.builder.annotations = op.annotations._replace(mfu_share=share)
        if op.primitive is None:
            new = self._as_it_is(op, scope)
            assert isinstance(new, Op)
            self._lengthen(new)
        else:
            given = [self.values[x] if isinstance(x, Value) else x for x in op.operands]
            earlier, mapped = len(scope.region.items), tuple(x in scope.staged for x in given)
            made = scope.inline(_mapped_jaxpr(op, mapped, given), given, op.source)
            self.values.update(zip(op.results, made, strict=True))
            for new in scope.region.items[earlier:]:
                if isinstance(new, Op) and new.name == op.name:
                    new.origin = op.origin
        for old in op.results:
            self.values[old] = value = scope.builder.value(self.values[old], op.source)
            scope.by_stage(value).names = tuple(dict.fromkeys(value.names + old.names))

    def _lengthen(self, op: Op) -> None:
        """Give one of the planner's own ops a first dimension."""
        for value in op.results:
            value.shape = (self._size, *value.shape)
        if isinstance(op, Constraint):
            op.states = Pin((None, *op.states.dims), op.states.origin)
        if isinstance(op, Roll):
            op.params = {**op.params, "dimension": op.params["dimension"] + 1}
            op.signature = (Roll, tuple(op.params.items()), types_of(op.operands))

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
        for port, op, result in zip(leaving, old.leaves, results, strict=True):
            made = scope.builder.value(result, old.source)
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
        found = self.by_stage(value, scope) if self._varies(port) else self.values[value]
        return scope.bring(found)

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
    dag = through_ports(body)
    for control in body.controls():
        for port in ports_of(control, Role.CONDITION):
            dag.add_edges_from((x, op) for x in port.ops() for op in control.leaves)
    return downstream(dag, (x.producer for x in firsts))


def _check(op: Op) -> None:
    if isinstance(op, ShardMap):
        raise ObstacleError(f"the {op.description} is in a layer, and names every mesh axis itself")
    if op.name in CALLBACKS:
        raise ObstacleError(f"idle stages would give the {op.description} meaningless data")
    is_keyed = op.name in _KEYED and str(op.operands[0].dtype) != "key<fry>"
    if is_keyed or op.name == "rng_bit_generator":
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
