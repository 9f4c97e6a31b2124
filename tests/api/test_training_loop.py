import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import torusplan as tp
from support import distinct, slow_mesh

MESH = slow_mesh(2, 4)
OPTIMIZER = optax.adam(1e-2, eps=1e-3)
BATCH = {"x": distinct(16, 8), "y": distinct(16, 24)}


def init(key):
    params = {"up": jax.random.normal(key, (8, 32)) / 3, "down": jnp.full((32, 24), 0.01)}
    return {"params": params, "moments": OPTIMIZER.init(params), "step": 0}


def loss_of(params, batch):
    return jnp.mean((jnp.tanh(batch["x"] @ params["up"]) @ params["down"] - batch["y"]) ** 2)


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_of)(state["params"], batch)
    updates, moments = OPTIMIZER.update(grads, state["moments"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "moments": moments, "step": state["step"] + 1}, loss


def fresh():
    return init(jax.random.key(0))


@pytest.fixture(scope="module")
def plan():
    shapes = jax.eval_shape(fresh)
    return tp.plan_sharding(step, shapes, BATCH, mesh=MESH, pins={"state/*/up": P(None, "b")})


@pytest.fixture(scope="module")
def donating():
    return tp.plan_sharding(step, fresh(), BATCH, mesh=MESH, donate_argnums=0)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("donate", [(), 0])
def test_20_steps_compile_once_and_reshard_nothing(donate):
    state = expected = jax.device_get(fresh())
    plan = tp.plan_sharding(step, state, BATCH, mesh=MESH, donate_argnums=donate)
    batch = jax.device_put(BATCH, plan.in_shardings[1])
    with compilations() as events:
        state, first = plan(state, batch)
        with jax.transfer_guard("disallow_explicit"):
            for _ in range(19):
                state, loss = plan(state, batch)
    assert len(events) == 1
    assert loss < first
    assert jax.tree.map(lambda x: x.sharding, state) == plan.in_shardings[0]
    for _ in range(20):
        expected, _ = jax.jit(step)(expected, BATCH)
    np.testing.assert_allclose(state["params"]["up"], expected["params"]["up"], atol=1e-4)


def test_state_is_matched_by_tree_position_not_by_shape():
    def swap(state):
        return {"a": state["b"], "b": state["a"]}

    state = {"a": distinct(8, 8), "b": distinct(8, 8, seed=1)}
    plan = tp.plan_sharding(swap, state, mesh=MESH, pins={"state/a": P("a"), "state/b": P("b")})
    assert plan.out_specs == plan.in_specs[0]
    np.testing.assert_array_equal(plan(plan(state))["a"], state["a"])


def test_donated_state_is_found_after_the_loss():
    shapes = jax.eval_shape(fresh)
    plan = tp.plan_sharding(
        lambda batch, state: step(state, batch)[::-1], BATCH, shapes, mesh=MESH, donate_argnums=1
    )
    assert "state as out/1" in plan.report()
    assert plan.out_specs[1] == plan.in_specs[1]


def test_an_update_in_place_that_is_not_returned_is_a_warning():
    # NNX uses JAX's internals, so it may not import until some time after a JAX release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    @nnx.jit
    def decay(model, x):
        model.kernel[...] *= 0.5
        return model(x)

    with pytest.warns(UserWarning, match="changes model/kernel/value in place but does not return"):
        tp.plan_sharding(decay, model, BATCH["x"], mesh=MESH)
    with warnings.catch_warnings(action="error", category=UserWarning):
        plan = tp.plan_sharding(lambda m, x: (m, decay(m, x)), model, BATCH["x"], mesh=MESH)
    np.testing.assert_array_equal(plan(model, BATCH["x"])[0].kernel[...], model.kernel[...] / 2)


def test_nothing_is_consumed_unless_donated(plan, donating):
    state = jax.device_put(fresh(), donating.in_shardings[0])
    plan(state, BATCH)
    tp.plan_sharding(step, state, BATCH, mesh=MESH, donate_argnums=0)
    assert donating.verify(state, BATCH).ok
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))
    donating(state, BATCH)
    assert all(x.is_deleted() for x in jax.tree.leaves(state))


def test_a_deleted_argument_is_named(donating):
    state, _ = donating(fresh(), BATCH)
    donating(state, BATCH)
    for call in (donating, donating.verify):
        with pytest.raises(tp.PlanError, match="state/moments/0/count has been deleted"):
            call(state, BATCH)


def test_donating_an_array_that_had_to_move_leaves_the_original_whole(donating):
    state = fresh()
    before = jax.tree.map(np.array, state)
    for _ in range(2):
        donating(state, BATCH)
    jax.tree.map(np.testing.assert_array_equal, state, before)


def test_one_array_can_be_donated_as_two_leaves():
    plan = tp.plan_sharding(
        lambda s: [s[0] + 1, s[1] * 2],
        [BATCH["x"]] * 2,
        mesh=MESH,
        donate_argnums=0,
        pins={"s": P("a")},
    )
    shared = jax.device_put(BATCH["x"], plan.in_shardings[0][0])
    np.testing.assert_array_equal(plan([shared, shared])[1], 2 * BATCH["x"])


def test_state_can_be_made_already_sharded(plan):
    state = jax.jit(init, out_shardings=plan.in_shardings[0])(jax.random.key(0))
    assert state["params"]["up"].addressable_shards[0].data.shape == (8, 8)
    np.testing.assert_allclose(plan(state, BATCH)[1], step(fresh(), BATCH)[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({**BATCH, "x": BATCH["x"][:8]}, r"batch/x is float32\[8, 8\].*float32\[16, 8\]"),
        ({**BATCH, "y": BATCH["y"].astype("float16")}, r"batch/y is float16\[16, 24\]"),
        ({"x": BATCH["x"]}, "argument 1 was planned as.*'y'"),
        (jax.eval_shape(lambda: BATCH), "batch/x must be an array with data"),
    ],
)
def test_another_batch_is_an_error_not_a_new_plan(plan, batch, message):
    with pytest.raises(tp.PlanError, match=message):
        plan(fresh(), batch)


def test_a_plan_works_inside_jit_and_scan(plan):
    def three_steps(step, state):
        return jax.lax.scan(lambda state, _: step(state, BATCH), state, length=3)[1]

    losses = jax.jit(lambda state: three_steps(plan, state))(fresh())
    np.testing.assert_allclose(losses, three_steps(step, fresh()), rtol=1e-5)
    with pytest.raises(tp.PlanError, match="batch/x"):
        jax.jit(plan)(fresh(), {**BATCH, "x": BATCH["x"][:8]})


def test_evaluation_reuses_the_training_layout(plan):
    state, _ = plan(fresh(), BATCH)
    pins = {"params": plan.in_specs[0]["params"]}
    evaluate = tp.plan_sharding(loss_of, state["params"], BATCH, mesh=plan.mesh, pins=pins)
    assert evaluate.in_shardings[0] == plan.in_shardings[0]["params"]
    assert evaluate.verify(state["params"], BATCH).ok


def test_orbax_restores_into_the_plans_shardings(plan, tmp_path):
    state, _ = plan(fresh(), BATCH)
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        state,
        plan.in_shardings[0],
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    assert jax.tree.map(lambda x: x.sharding, restored) == plan.in_shardings[0]
    assert plan(restored, BATCH)[1] == plan(state, BATCH)[1]


def test_the_lowered_program_takes_the_functions_own_trees(plan):
    state = jax.device_put(fresh(), plan.in_shardings[0])
    compiled = plan.lower().compile()
    assert compiled.input_shardings[0] == plan.in_shardings
    assert compiled.output_shardings == plan.out_shardings
    assert compiled(state, BATCH)[1] == plan(state, BATCH)[1]


def test_a_plan_refuses_to_be_differentiated():
    x = jnp.ones(8)
    plan = tp.plan_sharding(lambda x: (x * jax.lax.stop_gradient(x)).sum(), x, mesh=slow_mesh(2))
    with pytest.raises(tp.PlanError, match="cannot be differentiated"):
        jax.grad(plan)(x)
