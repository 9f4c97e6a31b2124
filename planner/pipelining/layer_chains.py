"""Picks the items of each pass among which layers repeat, leaving out what would hide that."""

from collections.abc import Sequence

from torusplan.planner.ir.operations import (
    Argument,
    Item,
    Op,
    Region,
    Role,
    Value,
    is_regenerated,
    maker_of,
    values_read,
)
from torusplan.planner.keeping.directions import is_repeated
from torusplan.planner.pipelining.layer_rows import placed_row
from torusplan.planner.pipelining.layers import following
from torusplan.planner.pipelining.likeness import Likeness
from torusplan.planner.pipelining.periods import Chain, Run


def chains_of(body: Region, likeness: Likeness) -> tuple[Chain, list[Run], Chain]:
    """The forward pass, its runs with the best first, and the backward pass."""
    arguments = [x for x in body.items if isinstance(x, Argument)]
    data = following(body.items, (x for x in arguments if x.port.role is Role.SLICE))
    weighted = following(body.items, (x for x in arguments if x.port.role is Role.INPUT))
    marked = [x for x in body.items if x.annotations.is_backward or is_repeated(x)]
    late = following(body.items, marked)
    # Each reader has its own copy of a broadcast, but the first one's may stand anywhere.
    items = [x for x in body.items if not (isinstance(x, Op) and (x.port or is_regenerated(x)))]

    forward = Chain([x for x in items if x in data and x not in late], likeness)
    runs = forward.runs()
    # What all layers compute alike from the data, such as a mask, is left only in the first.
    shared = _shared(forward, runs[0]) if runs else set()
    for kept in (
        [x for x in forward.items if x not in shared],
        [x for x in forward.items if x in weighted],
    ):
        others = (other := Chain(kept, likeness)).runs()
        if others and (not runs or others[0].negated_items < runs[0].negated_items):
            forward, runs = other, others

    sums = _sums(body, marked, data)
    varying = (x for x in items if x in data or (x in weighted and x.annotations.is_backward))
    return forward, runs, Chain([x for x in varying if x in late and x not in sums], likeness)


def _shared(chain: Chain, run: Run) -> set[Item]:
    """What is read over more than one period of a run, with its ancestors."""
    wanted = set()
    for value, readers in chain.readers.items():
        inside = [x for x in readers if x < run.start - run.negated_items]
        if inside and inside[-1] - inside[0] >= run.period:
            wanted.add(value)
    found = set()
    while wanted:
        if (maker := maker_of(wanted.pop())) not in found:
            found.add(maker)
            wanted.update(values_read(maker))
    return found


def _sums(body: Region, marked: Sequence[Item], data: set[Item]) -> set[Item]:
    """The ops that put the layers' gradients of one array together, which differ by layer."""
    ops = [x for x in body.items if isinstance(x, Op)]
    sliced = {x.operands[0].shape for x in ops if x.name == "slice" and x not in data}
    found: set[Item] = set()
    for op in ops:
        if op.name == "pad" and op.results[0].shape in sliced and placed_row(op):
            found |= {op, maker_of(values_read(op)[0])}
        elif op.name == "add_any" and not found.isdisjoint(map(maker_of, values_read(op))):
            found.add(op)
    needed: set[Value] = set()
    for item in reversed(marked):
        if isinstance(item, Op) and item.name == "add_any" and item.results[0] not in needed:
            found.add(item)
        else:
            needed.update(values_read(item))
    return found
