"""Finds the loop over microbatches, the scans of its layers, and what runs around them."""

import functools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from torusplan.planner.frontend.microbatches import LOOP_SCOPE
from torusplan.planner.ir.operations import (
    Argument,
    Control,
    Item,
    Port,
    Region,
    Relay,
    Result,
    Role,
    Value,
    maker_of,
    values_made,
    values_read,
)
from torusplan.planner.keeping.directions import can_repeat
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.rules import rules_for

NO_LOOP = "the step does not call tp.microbatched, or has just one microbatch"


class Parts(NamedTuple):
    """The other items that differ between microbatches: before, between and after the scans."""

    before: list[Item]
    between: list[Item]
    after: list[Item]


def is_by_microbatch(control: Control) -> bool:
    """Whether it makes a trip for each microbatch."""
    return control.kind == "scan" and LOOP_SCOPE in control.annotations.scope


def microbatch_loop(root: Region) -> Control:
    """The one with the most arithmetic.

    Raises:
        ObstacleError: There is none that only adds up its results.
    """
    loops = list(filter(is_by_microbatch, root.controls()))
    if not (outer := [x for x in loops if x.region is root]):
        inner = f"its microbatches run inside a {loops[0].region.path[0]}" if loops else ""
        raise ObstacleError(inner or NO_LOOP)
    if any(x.annotations.is_backward for x in outer):
        raise ObstacleError(
            "the gradient is taken outside tp.microbatched: wrap the gradient function instead"
        )
    loop = max(outer, key=flops_of)
    if acting := next((op for op in loop.ops() if op.has_effects), None):
        raise ObstacleError(f"the {acting.description} has a side effect in each microbatch")
    return loop


def flops_of(*items: Item) -> float:
    """Those of their matrix products, in one call of the program."""
    ops = [op for x in items for op in (x.ops() if isinstance(x, Control) else [x])]
    return sum(rule.useful_flops * op.region.count for op, rule in rules_for(ops).items())


def ports_of(control: Control, role: Role) -> list[Port]:
    """Those that have this role."""
    return [port for port in control.ports if port.role is role]


def entering(port: Port) -> Value:
    """What is given to a port."""
    assert port.enter
    return port.enter.tensor


def made_only_from(given: Iterable[Value], region: Region) -> set[Value]:
    """These values, and all that a region would make again from them and from constants."""
    found = set(given)
    for item in region.items:
        is_plain = can_repeat(item) or isinstance(item, Relay)
        if is_plain and found.issuperset(values_read(item)):
            found.update(values_made(item))
    return found


def needed_for(values: Iterable[Value], region: Region) -> set[Item]:
    """The items of a region that lead to these values."""
    wanted, found = set(values), set[Item]()
    for item in reversed(region.items):
        if not wanted.isdisjoint(values_made(item)):
            found.add(item)
            wanted.update(values_read(item))
    return found


def following(items: Sequence[Item], sources: Iterable[Item]) -> set[Item]:
    """The sources, and all that depends on them."""
    found = set(sources)
    values: set[Value] = set()
    for item in items:
        if item in found or not values.isdisjoint(values_read(item)):
            found.add(item)
            values.update(values_made(item))
    return found


class Layers:
    """The stack of layers in a loop over microbatches.

    Attributes:
        steady: The values of the loop's body that are the same for every microbatch.
        forward: The scan over the layers.
        backward: That of their gradient, if there is one.

    Raises:
        ObstacleError: The body has no such scan.
    """

    def __init__(self, loop: Control) -> None:
        self.loop, (self.body,) = loop, loop.bodies
        inputs = (op.tensor for port in ports_of(loop, Role.INPUT) for op in port.arguments)
        self.steady = made_only_from(inputs, self.body)
        scans = [x for x in self.body.items if isinstance(x, Control) and x.kind == "scan"]
        if not (stacks := list(filter(self._is_stack, scans))):
            raise ObstacleError("each microbatch passes through no stack of alike layers")
        self.forward = max(stacks, key=flops_of)
        if self.forward.params["reverse"]:
            raise ObstacleError(f"the scan at {self.forward.source} runs in reverse")
        self.backward = max(filter(self._is_gradient, scans), key=flops_of, default=None)

    @property
    def count(self) -> int:
        """How many layers there are."""
        return int(self.forward.params["length"])

    @property
    def scans(self) -> list[Control]:
        """The forward one, and any backward one."""
        return [self.forward, *filter(None, [self.backward])]

    @functools.cached_property
    def steady_inside(self) -> set[Value]:
        """The values of a forward layer that are the same for every microbatch."""
        given = (x for x in self.forward.ports if x.role is not Role.CARRY and x.enter)
        own = (op.tensor for x in given if entering(x) in self.steady for op in x.arguments)
        return made_only_from(own, self.forward.bodies[0])

    def stacking(self, value: Value) -> Control | None:
        """The scan, of these two, that stacks a value."""
        port, maker = value.producer.port, maker_of(value)
        is_stack = port is not None and port.role is Role.STACK and maker in self.scans
        return maker if is_stack and isinstance(maker, Control) else None

    def kept_at(self, port: Port) -> Port | None:
        """The forward scan's port that stacks the rows which this one reads."""
        is_kept = port.role is Role.SLICE and self.stacking(entering(port))
        return entering(port).producer.port if is_kept else None

    def sent(self, scan: Control) -> list[Port]:
        """A scan's ports whose operands come from outside the scans, for each microbatch."""
        fed = (x for x in scan.ports if x.enter and not self.kept_at(x))
        return [x for x in fed if x.role is Role.CARRY or entering(x) not in self.steady]

    @functools.cached_property
    def parts(self) -> Parts:
        """What only the last part needs is left to it, so that it need not be kept."""
        last = self.scans[-1]
        before = self._leading_to([self.forward])
        after = following(self.body.items, [last]) - {last} if self.backward else set()
        others = [x for x in self.body.items if self._varies(x)]
        may_wait = self._leading_to(after) - following(self.body.items, [self.forward])
        earlier = [x for x in others if x not in after and x not in may_wait]
        after |= may_wait - self._leading_to([*earlier, *self.scans])
        return Parts(
            [x for x in others if x in before],
            [x for x in others if x not in before and x not in after],
            [x for x in others if x in after],
        )

    def _leading_to(self, items: Iterable[Item]) -> set[Item]:
        return needed_for((x for item in items for x in values_read(item)), self.body)

    def _varies(self, item: Item) -> bool:
        is_own = item in self.scans or isinstance(item, Argument | Result)
        return not is_own and not self.steady.issuperset(values_made(item))

    def _is_stack(self, scan: Control) -> bool:
        """Whether it hands a microbatch on from one set of weights to the next."""
        carried = (entering(x) for x in ports_of(scan, Role.CARRY) if x.enter)
        weighs = any(len(x.shape) > 1 for x in _rows_of(scan, self.steady))
        is_forward = not scan.annotations.is_backward and not scan.leaves[0].is_repeat
        return is_forward and weighs and not self.steady.issuperset(carried)

    def _is_gradient(self, scan: Control) -> bool:
        own = {*values_made(self.forward), *_rows_of(self.forward, self.steady)}
        is_reverse = scan.params["reverse"] and scan.params["length"] == self.count
        is_later = self.body.items.index(scan) > self.body.items.index(self.forward)
        is_backward = scan.annotations.is_backward and is_reverse and is_later
        return is_backward and bool(_rows_of(scan, own))


def _rows_of(scan: Control, among: Container[Value]) -> list[Value]:
    return [entering(x) for x in ports_of(scan, Role.SLICE) if entering(x) in among]
