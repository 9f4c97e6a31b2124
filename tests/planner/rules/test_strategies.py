import gc

import pytest
from jax.extend.core import Primitive

from torusplan.planner.rules import RULES

from . import rows_algebra, rows_along, rows_arithmetic, rows_kernels, rows_movement
from .harness import check

MODULES = rows_arithmetic, rows_movement, rows_algebra, rows_kernels, rows_along
ROWS = [row for module in MODULES for row in module.ROWS]
# JAX exports only some of its primitives, and keeps no list of them.
INSTALLED = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
OWN = {kind.__dataclass_fields__["name"].default for kind in RULES if isinstance(kind, type)}
INSTALLED |= OWN


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.op)
def test_every_strategy_equals_one_device(row):
    if row.name not in INSTALLED:
        pytest.skip("this JAX has no such primitive")
    check(row)


def test_every_rule_has_a_row_and_every_row_a_rule():
    # Only a schedule makes a recall, so tests/planner/keeping runs that one in random layouts.
    # Likewise for a pipeline's ops, and tests/planner/pipelining.
    rewritten = {"recall", "take_row", "put_row", "add_row"}
    assert {row.name for row in ROWS} | rewritten == OWN | {x for x in RULES if isinstance(x, str)}


def test_few_rows_are_skipped():
    assert sum(row.name not in INSTALLED for row in ROWS) < len(ROWS) / 10
