"""Copies a graph so that it can be edited, and makes a graph of the copy again."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from torusplan.planner.frontend.simplify import regenerate_per_use, remove_dead_ops
from torusplan.planner.frontend.transfers import place_transfers
from torusplan.planner.ir.graph import Graph, to_networkx
from torusplan.planner.ir.operations import (
    Argument,
    Constraint,
    Control,
    Enter,
    Item,
    Leave,
    Op,
    Operand,
    Port,
    Region,
    Result,
    Role,
    Value,
    readers_in,
)


class Copier:
    """Copies items with all that is inside them.

    Attributes:
        values: What the copies read in place of each value. Any other is read as it is.
    """

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}
        self._ports: dict[Port, Port] = {}

    def item(self, item: Item, region: Region) -> Item:
        """A copy for `region`, which is yet to be put among its items."""
        return self.control(item, region) if isinstance(item, Control) else self._op(item, region)

    def control(self, old: Control, region: Region, trips: int | None = None) -> Control:
        """`trips` gives a scan another length."""
        new = replace(old, region=region, params=dict(old.params), bodies=[])
        new.ports = [self._port(port) for port in old.ports]
        if "behind_barrier" in old.params:
            guarded = [self._ports[x] for x in old.params["behind_barrier"] if x in self._ports]
            new.params = {"behind_barrier": guarded}
        for op in old.enters:
            self._op(op, region)
        for body in old.bodies:
            runs = trips or body.count // max(1, old.region.count)
            new.bodies.append(inner := Region(region.count * runs, new))
            inner.items = [self.item(x, inner) for x in body.items]
        for op in old.leaves:
            self._op(op, region)
        return new

    def _port(self, port: Port) -> Port:
        if port not in self._ports:
            self._ports[port] = Port(port.role, port.shape, donated=port.donated)
        return self._ports[port]

    def _op(self, old: Op, region: Region) -> Op:
        op = copy.copy(old)
        op.region, op.id, op.origin = region, -1, old.origin if old.id < 0 else old.id
        op.operands = [self.values.get(x, x) if isinstance(x, Value) else x for x in old.operands]
        op.results = [Value(x.shape, x.dtype, op, x.on_host, x.names) for x in old.results]
        self.values.update(zip(old.results, op.results, strict=True))
        if old.port:
            op.port = port = self._port(old.port)
            if isinstance(op, Enter):
                port.enter = op
            elif isinstance(op, Leave):
                port.leave = op
            else:
                (port.arguments if op.results else port.results).append(op)
        return op


def editable(graph: Graph) -> Region:
    """A copy of a graph's root, whose ops have that graph's `id`s as their `origin`s."""
    root, copier = Region(), Copier()
    root.items = [copier.item(item, root) for item in graph.root.items]
    return root


def finished(root: Region, graph: Graph, hosted: Collection[str] = ()) -> Graph:
    """The graph of an edited copy of `graph`, with the leaves at the paths `hosted` on the host."""
    remove_dead_ops(root)
    ends: dict[int, Op] = {op.origin: op for op in root.items if isinstance(op, Argument | Result)}
    leaves = {path: ends[op.id] for path, op in graph.leaves.items()}
    place_transfers(root, [op for path in hosted for op in _port_of(leaves[path]).ops()])
    regenerate_per_use(root)
    dag = to_networkx(root)
    copies: dict[int, Op] = {}
    for number, op in enumerate(dag):
        op.id = number
        copies.setdefault(op.origin, op)

    def moved(value: Value) -> Value:
        op = copies.get(value.producer.id) if value.producer in graph.dag else None
        return op.results[value.producer.results.index(value)] if op else value

    pins = {leaves[path]: graph.pins[op] for path, op in graph.leaves.items() if op in graph.pins}
    pins |= {op: graph.pins[graph.ops[op.origin]] for op in dag if isinstance(op, Constraint)}
    return replace(
        graph,
        dag=dag,
        root=root,
        arguments={path: leaves[path] for path in graph.arguments},
        results={path: leaves[path] for path in graph.results},
        labelled={k: moved(x) for k, x in graph.labelled.items() if x.producer.id in copies},
        stated=tuple(moved(x) if isinstance(x, Value) else x for x in graph.stated),
        pins=pins,
    )


def _port_of(op: Op) -> Port:
    assert op.port
    return op.port


def substitute(items: Iterable[Item], values: Mapping[Value, Value]) -> None:
    """Have these items read other values."""
    for op in (op for item in items for op in readers_in(item)):
        operands: list[Operand] = [
            values.get(x, x) if isinstance(x, Value) else x for x in op.operands
        ]
        op.operands = operands


def passed_in(control: Control, role: Role, outer: Value) -> Value:
    """A scan's input, or a row of one, inside its body. It gets a port if it has none."""
    for port in control.ports:
        if port.role is role and port.arguments and port.enter and port.enter.tensor is outer:
            return port.arguments[0].tensor
    (body,), port = control.bodies, Port(role, outer.shape[role is Role.SLICE :])
    port.enter = Enter([outer], control.region, control.source, port=port)
    port.arguments.append(op := Argument([], body, control.source, port=port))
    op.results.append(Value(port.shape, outer.dtype, op, outer.on_host, outer.names))
    control.ports.append(port)
    body.items.insert(0, op)
    return op.tensor


def stacked(control: Control, row: Value) -> Value:
    """A value of a scan's body from all of its trips. It gets a port if it has none."""
    for port in control.ports:
        if port.role is Role.STACK and port.leave and port.results[0].tensor is row:
            return port.leave.tensor
    (body,), port = control.bodies, Port(Role.STACK, row.shape)
    port.results.append(Result([row], body, control.source, port=port))
    port.leave = op = Leave([], control.region, control.source, port=port)
    shape = (control.params["length"], *row.shape)
    op.results.append(Value(shape, row.dtype, op, row.on_host, row.names))
    control.ports.append(port)
    body.items.append(port.results[0])
    return op.tensor
