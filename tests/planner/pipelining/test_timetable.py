"""Every microbatch meets every layer in order, and the idle ticks are those of the closed forms."""

import itertools

import numpy as np
import pytest

from torusplan.planner.ir.stages import Stages, Timetable

TABLES = [
    Timetable(Stages(size, 0, repeats, alternates), count, layers=13)
    for size, count in itertools.product((2, 3, 4, 8), (2, 3, 8, 9, 24))
    for repeats, alternates in ((1, False), (2, False), (3, False), (1, True))
]


def work_of(ticks):
    """The tick of each microbatch, repeat and stage."""
    busy = np.argwhere(ticks.is_busy)
    found = {(ticks.microbatch[t, s], ticks.repeat[t, s], s): t for t, s in busy}
    assert len(found) == len(busy)
    return found


def test_a_microbatch_moves_on_one_stage_in_every_tick():
    for table in TABLES:
        size, _, repeats, *_ = table.stages
        ticks = work_of(table.forward())
        assert len(ticks) == table.microbatches * repeats * size
        for number in range(table.microbatches):
            path = [ticks[number, r, s] for r in range(repeats) for s in range(size)]
            assert set(np.diff(path)) == {1}
        assert max(ticks.values()) == table.ticks - 1


def test_the_bubble_has_the_closed_form_of_each_schedule():
    for table in TABLES:
        size, _, repeats, *_ = table.stages
        for ticks in (table.forward(), *[table.backward()] * table.stages.alternates):
            assert (~ticks.is_busy).mean(0) == pytest.approx([table.bubble] * size)
        if repeats == 1 or table.microbatches % size == 0:
            closed = (size - 1) / (table.microbatches * repeats + size - 1)
            assert table.bubble == pytest.approx(closed)


def test_one_forward_one_backward_overwrites_nothing_that_is_still_needed():
    for table in (x for x in TABLES if x.stages.alternates):
        size, (there, back) = table.stages.size, (table.forward(), table.backward())
        assert table.slots <= 2 * size - 1
        held, stages = np.full((size, table.slots), -99), np.arange(size)
        for trip in range(table.ticks + size - 1):
            if trip < table.ticks:
                held[stages, table.slot(there)[trip]] = there.microbatch[trip]
            if (tick := trip - size + 1) >= 0:
                read = held[stages, table.slot(back)[tick]]
                assert (read == back.microbatch[tick])[back.is_busy[tick]].all()
