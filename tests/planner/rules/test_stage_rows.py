"""Each stage reaches its own rows, whether a device holds one stage or several."""

import jax.numpy as jnp
import numpy as np
import pytest

from support import distinct
from torusplan.planner.rules.stage_rows import _added, _put, _taken


@pytest.mark.parametrize("numbers", [[2], [2, 0, 1]])
def test_rows_are_taken_put_and_added(numbers):
    size, numbers = len(numbers), np.array(numbers, "int32")
    buffer, rows, places = distinct(3 * size, 2), distinct(size, 2), 3 * np.arange(size) + numbers
    np.testing.assert_array_equal(_taken(jnp.asarray(buffer), numbers), buffer[places])
    wanted = buffer.copy()
    wanted[places] = rows
    np.testing.assert_array_equal(_put(jnp.asarray(buffer), rows, numbers), wanted)
    wanted[places] += buffer[places]
    np.testing.assert_array_equal(_added(jnp.asarray(buffer), rows, numbers), wanted)


def test_an_idle_stage_adds_nothing_whatever_it_holds():
    rows, numbers = np.array([np.nan, 5], "float32"), np.array([-1, 1], "int32")
    np.testing.assert_array_equal(_added(jnp.ones(4), rows, numbers), [1, 1, 1, 6])
