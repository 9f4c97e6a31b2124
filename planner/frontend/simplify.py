"""Makes the graph the one that XLA will run: nothing dead, and no broadcast kept in memory."""

import dataclasses
from collections.abc import Container

from torusplan.planner.ir.graph import through_ports, upstream
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Op,
    Region,
    Result,
    Role,
    is_regenerated,
)


def remove_dead_ops(root: Region) -> None:
    """Drop the ops and ports that no result or effect needs. The root keeps its arguments."""
    dag = through_ports(root)
    needed = [
        op
        for op in dag
        if op.has_effects or (op.region is root and isinstance(op, Argument | Result))
    ]
    for control in root.controls():
        inside = (item for body in control.bodies for item in body.items)
        dag.add_edges_from((control, item) for item in inside)
        for port in control.ports:
            dag.add_edges_from((op, control) for op in port.ops() if port.role is Role.CONDITION)
    _keep(root, upstream(dag, needed))


def _keep(region: Region, live: Container[Op | Control | None]) -> None:
    region.items = [item for item in region.items if item in live]
    for control in region.items:
        if isinstance(control, Control):
            for port in control.ports:
                port.arguments = [op for op in port.arguments if op in live]
                port.results = [op for op in port.results if op in live]
                port.enter = port.enter if port.enter in live else None
                port.leave = port.leave if port.leave in live else None
            control.ports = [port for port in control.ports if port.ops()]
            for body in control.bodies:
                _keep(body, live)


def regenerate_per_use(region: Region) -> None:
    """Give every use of an iota or a broadcast a copy of its own, free to take any layout."""
    taken: set[Op] = set()
    items: list[Op | Control] = []

    def own_operands(op: Op) -> None:
        for position, value in op.values():
            maker = value.producer
            if is_regenerated(maker) and maker in taken:
                copy = dataclasses.replace(maker, operands=list(maker.operands), results=[])
                own_operands(copy)
                items.append(copy)
                op.operands[position] = copy.add_result(value)
            taken.add(maker)

    for item in region.items:
        for op in item.enters if isinstance(item, Control) else [item]:
            own_operands(op)
        for body in item.bodies if isinstance(item, Control) else []:
            regenerate_per_use(body)
        items.append(item)
    region.items = items
