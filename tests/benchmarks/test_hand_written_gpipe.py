"""The rival in benchmarks/pipelines.py counts only if it takes the model's own step."""

import dataclasses
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

from torusplan.models import transformer

gpipe = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/pipelines_by_hand.py"))["gpipe"]


@pytest.mark.parametrize(
    ("stages", "microbatches", "policy"), [(2, 4, "keeps all"), (4, 2, "keeps products")]
)
def test_it_gives_the_state_and_loss_of_one_device(stages, microbatches, policy):
    config = dataclasses.replace(transformer.TINY, num_layers=4, scan=True)
    arguments = transformer.init(config)
    mesh = jax.sharding.Mesh(jax.devices()[:stages], ("x",))
    step, shardings = gpipe(config, mesh, microbatches, policy)
    expected = jax.jit(transformer.train_step(config))(*arguments)
    found = step(*jax.device_put(arguments, shardings))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)
