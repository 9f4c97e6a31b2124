"""A pipelined plan computes what one device does, and compiles to the collectives that it lists."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stacked_programs import FEATURES, program

import torusplan as tp
from support import distinct, in_form, random_plan, slow_mesh
from torusplan.models import _fused, transformer
from torusplan.planner.ir.stages import SCHEDULES, Stages


def check(plan, arrays):
    assert plan.pipeline
    assert plan.verify(*arrays)
    assert plan.audit().ok


def random_case(features, seed):
    """Random stages, microbatches, layers and schedule."""
    random = np.random.default_rng(seed)
    size, count = int(random.choice([2, 3, 4])), int(random.choice([2, 3, 4, 6, 12]))
    turns = 2 if features in ("no gradient", "offloads") else 3
    repeats = int(random.integers(2, 4)) if seed % turns == 1 else 1
    stages = Stages(size, 0, repeats, seed % turns == 2, bool(random.integers(2)))
    step, arrays = program(features, int(random.integers(size, 3 * size + 1)), count)
    plan = tp.plan_sharding(step, *arrays, mesh=slow_mesh(size, int(random.integers(1, 3))))
    return in_form(plan, stages=stages), arrays


@pytest.mark.parametrize("seed", range(3))
def test_every_schedule_on_a_model_with_all_the_usual_parts(seed):
    check(*random_case("everything", seed))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "feature"), list(enumerate(FEATURES)))
def test_each_difficulty(seed, feature):
    check(*random_case(feature, seed))


@pytest.mark.parametrize("holds_ends", [False, True])
@pytest.mark.parametrize("alternates", [False, True])
def test_what_the_forward_pass_carries_and_counts_is_there_after_the_backward_pass(
    alternates, holds_ends
):
    def loss_of(weights, x):
        def layer(carry, w):
            y = jnp.tanh(carry[0] @ w)
            return (y, carry[1] + jnp.mean(y**2)), None

        y, balance = jax.lax.scan(layer, (x, 0.0), weights)[0]
        return jnp.sum(y**2), balance

    def of_microbatch(weights, x):
        (loss, balance), grads = jax.value_and_grad(loss_of, has_aux=True)(weights, x)
        count = (x > 0).sum()
        return balance, loss / count, grads / count, grads / balance

    arrays, step = (distinct(4, 8, 8), distinct(12, 8)), tp.microbatched(of_microbatch, 1, 6)
    plan = tp.plan_sharding(step, *arrays, mesh=slow_mesh(2))
    assert in_form(plan, stages=Stages(2, 0, 1, alternates, holds_ends)).verify(*arrays)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 9))
def test_any_layouts_inside_the_stages(seed):
    plan, arrays = random_case("everything", seed)
    assert random_plan(plan, seed).verify(*arrays)


@pytest.mark.parametrize(
    ("config", "schedule"),
    [
        (dataclasses.replace(transformer.TINY_GPT3, num_layers=3), "gpipe"),
        (dataclasses.replace(transformer.TINY_MIXTRAL, num_layers=4, scan=True), "1f1b"),
        (dataclasses.replace(transformer.TINY_DEEPSEEK, scan=True), "gpipe"),
        (
            dataclasses.replace(transformer.TINY, num_layers=5, scan=True, attention=_fused.attend),
            "circular",
        ),
    ],
)
@pytest.mark.slow
def test_the_reference_models(config, schedule):
    config = dataclasses.replace(config, microbatches=None)
    arrays, wanted = transformer.init(config), tp.Pipeline(2, microbatches=4, schedule=schedule)
    step = transformer.train_step(config)
    check(tp.plan_sharding(step, *arrays, mesh=slow_mesh(2, 2), pipeline=wanted), arrays)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("option", ["recompute", "offload"])
@pytest.mark.slow
def test_a_tight_limit_is_met_inside_the_stages(schedule, option):
    config = dataclasses.replace(transformer.TINY, num_layers=8, length=64, scan=True)
    config = dataclasses.replace(config, microbatches=4)
    step, arrays = transformer.train_step(config), transformer.init(config)
    mesh = slow_mesh(2, flops=1e9, host_memory_bytes="1GiB", host_bandwidth=1e9)
    options = {"mesh": mesh, "pipeline": tp.Pipeline(schedule=schedule), "donate_argnums": 0}
    roomy = tp.plan_sharding(step, *arrays, **options)
    share = 0.95 if (schedule, option) == ("1f1b", "offload") else 0.6
    limit = int(share * roomy.cost.peak_bytes)
    plan = tp.plan_sharding(step, *arrays, memory_limit=limit, **options, **{option: True})
    assert plan.cost.peak_bytes <= limit
    assert bool(plan.cost.host_bytes) == (option == "offload")
    assert plan.verify(*arrays)
