"""When the planner pipelines, what that is priced at, and what it says when it cannot."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from stacked_programs import program

import torusplan as tp
from support import slow_mesh
from torusplan import ops
from torusplan.cli import main
from torusplan.models import transformer
from torusplan.planner.search.menu import Freedom, Menu

WIDTH = 256


def deep(layers=8, rows=64, count=None, body=lambda x, w: jnp.tanh(x @ w), width=WIDTH):
    def loss_of(weights, x):
        return jnp.mean(lax.scan(lambda x, w: (body(x, w), None), x, weights)[0] ** 2)

    def step(weights, x):
        loss, grads = tp.microbatched(jax.value_and_grad(loss_of), 1, count)(weights, x)
        return weights - grads, loss

    shapes = (layers, width, width), (rows, width)
    return step, *(jax.ShapeDtypeStruct(x, "float32") for x in shapes)


def nodes(link_bandwidth, shape=(2, 1)):
    links = {"link_bandwidth": (link_bandwidth, 1e12), "hop_latency": 0, "launch_latency": 0}
    return tp.Machine(shape, flops=1e9, switch=True, **links)


def reason(plan):
    return plan._planned.pipelining.reason


def test_it_pipelines_across_a_slow_link_unasked():
    plan = tp.plan_sharding(*deep(), mesh=nodes(3e6), donate_argnums=0)
    plain = tp.plan_sharding(*deep(), mesh=nodes(3e6), donate_argnums=0, pipeline=False)
    assert plan.pipeline.stages == 2
    assert plan.in_specs[0][0] == plan.pipeline.axis
    assert plan.cost.step_seconds < 0.9 * plain.cost.step_seconds
    assert (plain.pipeline, plain.cost.bubble_seconds) == (None, 0)
    assert plan.collectives.bytes.max() < WIDTH * WIDTH  # No weight crosses.
    assert plan.cost.model_flops == pytest.approx(plain.cost.model_flops)


def test_over_a_fast_link_the_plan_is_the_one_without_and_is_traced_no_more_often():
    step, *shapes = deep()
    calls, plans = [], []
    for pipeline in (False, True):
        counted = lambda *xs, own=pipeline: (calls.append(own), step(*xs))[1]  # noqa: E731
        plans.append(tp.plan_sharding(counted, *shapes, mesh=nodes(1e12), pipeline=pipeline))
    assert plans[0].fingerprint == plans[1].fingerprint
    assert calls.count(True) == calls.count(False)
    assert "too little to pay for a bubble" in reason(plans[1])


def test_one_slice_is_pipelined_only_if_that_is_allowed():
    mesh = slow_mesh(2, flops=1e9, link_bandwidth=3e6)
    assert tp.plan_sharding(*deep(), mesh=mesh)._planned.pipelining is None
    assert tp.plan_sharding(*deep(), mesh=mesh, pipeline=True).pipeline.stages == 2


def test_the_stages_take_the_slow_axis_of_a_given_mesh():
    machine = tp.Machine((2, 2), flops=1e9, link_bandwidth=(1e12, 3e6))
    mesh = tp.DeviceMesh((2, 2), ("fast", "slow"), machine)
    assert tp.plan_sharding(*deep(), mesh=mesh, pipeline=True).pipeline.axis == "slow"


@pytest.mark.parametrize(("schedule", "repeats"), [("gpipe", 1), ("circular", 2), ("1f1b", 1)])
def test_the_priced_bubble_is_the_closed_form(schedule, repeats):
    wanted = tp.Pipeline(4, None, 8, repeats, schedule)
    plan = tp.plan_sharding(*deep(), mesh=nodes(1e12, (4, 1)), pipeline=wanted)
    ticks, layer_flops = 8 * repeats + 3, 6 * (64 // 8) * WIDTH**2
    assert plan.pipeline == wanted._replace(axis="node")
    assert plan.cost.bubble_seconds / plan.cost.step_seconds == pytest.approx(3 / ticks, rel=0.03)
    assert plan.cost.model_flops == pytest.approx(8 * 8 * layer_flops / 4)
    products = plan.ops.query("op == 'dot_general'").seconds.sum()
    assert products == pytest.approx(ticks * 8 / (4 * repeats) * layer_flops / 1e9)
    assert plan.collectives.query("kind == 'permute'")["count"].sum() == 2 * ticks


def test_one_forward_one_backward_keeps_no_more_for_more_microbatches():
    def kept_bytes(schedule, count):
        wanted, args = tp.Pipeline(microbatches=count, schedule=schedule), deep(32, 256 * count)
        plan = tp.plan_sharding(*args, mesh=nodes(1e9), pipeline=wanted, donate_argnums=0)
        return plan.cost.peak_bytes, plan.audit().compiled_peak_bytes

    growth = {x: np.divide(kept_bytes(x, 12), kept_bytes(x, 4)) for x in ("gpipe", "1f1b")}
    assert growth["gpipe"].min() > 2 > 1.25 > growth["1f1b"].max()


@pytest.mark.parametrize(("schedule", "repeats"), [("gpipe", 1), ("circular", 4), ("1f1b", 1)])
def test_the_choice_of_what_to_keep_knows_what_the_stages_hold(schedule, repeats):
    wanted = tp.Pipeline(2, None, 8, repeats, schedule)
    plan = tp.plan_sharding(*deep(16, 8192), mesh=nodes(1e9), pipeline=wanted, recompute=True)
    menu = Menu(plan._source.unscheduled().graph, plan.mesh.machine, Freedom(True), True)
    (node,) = (x for x in menu.even_offer.nodes if x.current.schedule.policies[0].loop >= 0)
    puts = (op for op in menu.running.graph.ops if op.name == "put_row" and op.params)
    kept = {op.operands[1].producer.origin: op.results[0].nbytes / 2 for op in puts}
    assert node.current.device_bytes == pytest.approx(sum(kept.values()), rel=0.05)


def test_a_fixed_count_of_microbatches_is_kept():
    assert tp.plan_sharding(*deep(count=16), mesh=nodes(3e6)).pipeline.microbatches == 16


@pytest.mark.parametrize(("count", "rows"), [(None, 7), (8, 6), (8, 64)])
def test_the_count_is_that_of_the_call_with_the_layers(count, rows):
    own, *shapes = deep(count=count)

    def step(weights, x):
        return own(weights, x), tp.microbatched(jnp.mean, 0)(x[:rows])

    options = {"mesh": nodes(3e6), "state_argnums": ()}
    plan = tp.plan_sharding(step, *shapes, pipeline=tp.Pipeline(microbatches=8), **options)
    assert plan.pipeline.microbatches == 8
    with pytest.raises(ValueError, match="can be 8 only" if count else "can be 2, 4, 8"):
        tp.plan_sharding(step, *shapes, pipeline=tp.Pipeline(microbatches=3), **options)


def test_it_pipelines_where_nothing_else_fits():
    """Only the layers divide by the devices, and a scan needs those whole."""
    args, options = deep(rows=6, width=255), {"mesh": nodes(1e12), "donate_argnums": 0}
    plan = tp.plan_sharding(*args, memory_limit="3MiB", **options)
    assert plan.pipeline
    assert "no plan without a pipeline was found to fit" in reason(plan)


def test_a_refusal_claims_no_proof_about_pipelines():
    with pytest.raises(tp.InfeasibleError, match="That is with no pipeline") as error:
        tp.plan_sharding(*deep(count=4), mesh=nodes(3e6), memory_limit="1MiB")
    assert not error.value.proven


def printing(x, w):
    jax.debug.print("{}", x[0, 0])
    return x @ w


def until_small(x, w):
    return x @ w * lax.while_loop(lambda s: s > 1, lambda s: s / 2, lax.stop_gradient(x).sum())


def with_rbg(x, w):
    key = jax.random.key(lax.stop_gradient(w)[0, 0].astype("int32"), impl="rbg")
    return x @ w * jax.random.uniform(key, x.shape)


def outside(weights, x):
    def loss_of(weights, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

    return jax.grad(tp.microbatched(loss_of, 1))(weights, x)


def indexed(weights, x):
    def loss_of(weights, x):
        return lax.fori_loop(0, 8, lambda i, x: jnp.tanh(x @ weights[i]), x).mean()

    return tp.microbatched(jax.grad(loss_of), 1)(weights, x)


def one_layer(weights, x):
    gradient = jax.grad(lambda w, x: jnp.square(jnp.tanh(x @ w) @ w).sum())
    return tp.microbatched(gradient, 1)(weights[0], x)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (deep(count=1), "does not call tp.microbatched"),
        (deep(body=printing), "has a side effect"),
        (deep(body=until_small), "the while loop at test_pipeline_choice.py"),
        (deep(body=with_rbg), "use Threefry keys"),
        ((outside, *deep()[1:]), "the gradient is taken outside"),
        ((indexed, *deep()[1:]), "whose xs are the layers' weights"),
        ((one_layer, *deep()[1:]), "alike layers"),
        (deep(body=lambda x, w: x.reshape(64, -1) @ w), "with 2 microbatches the step raises"),
        (deep(layers=1), "its 1 layers are fewer than the stages"),
    ],
)
def test_what_cannot_be_pipelined_is_planned_without_and_says_why(args, words):
    plan = tp.plan_sharding(*args, mesh=nodes(3e6), overlap=False)
    assert plan.pipeline is None
    assert words in " ".join(plan.explain("pipeline").split())
    with pytest.raises(ValueError, match=words):
        tp.plan_sharding(*args, mesh=nodes(3e6), pipeline=tp.Pipeline())


def test_a_graph_of_nodes_is_planned_without():
    y = ops.variable((64, 256), name="x") @ ops.variable((256, 1), name="w")
    y = y + ops.relu(y)
    assert tp.plan_sharding(y, mesh=nodes(1e3)).pipeline is None
    with pytest.raises(ValueError, match=r"does not call tp\.microbatched"):
        tp.plan_sharding(y, mesh=nodes(1e3), pipeline=tp.Pipeline())


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("yes", "must be True, False, None or a tp.Pipeline"),
        (tp.Pipeline(stages=1), "at least 2 stages"),
        (tp.Pipeline(microbatches=0), "a pipeline's microbatches"),
        (tp.Pipeline(schedule="zero bubble"), "one of gpipe, circular, 1f1b"),
        (tp.Pipeline(repeats=2, schedule="1f1b"), "cannot have repeats=2"),
        (tp.Pipeline(stages=3), r"could lie on are: node \(2\)"),
        (tp.Pipeline(axis="stage"), r"could lie on are: node \(2\)"),
        (tp.Pipeline(microbatches=5), "can be 2, 4, 8, 16, 32, 64 only"),
        (tp.Pipeline(repeats=100), "its 8 layers allow no pipeline"),
    ],
)
def test_a_pipeline_that_cannot_be_had_is_refused(wanted, words):
    with pytest.raises(tp.PlanError, match=words):
        tp.plan_sharding(*deep(), mesh=nodes(3e6), pipeline=wanted)


def test_a_forward_pass_alone_cannot_alternate():
    step, arrays = program("no gradient", 4)
    with pytest.raises(ValueError, match="allow no pipeline of any stages, 1f1b"):
        tp.plan_sharding(step, *arrays, mesh=slow_mesh(2), pipeline=tp.Pipeline(schedule="1f1b"))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "pipelines"), [([], True), (["--no-pipeline"], False)])
def test_the_command_line_pipelines_across_nodes(tmp_path, capsys, flags, pipelines):
    file = tmp_path / "ethernet.toml"
    file.write_text('chip = "gpu-h100"\nshape = [2, 1]\nswitch = true\nlink_bandwidth = 3e9\n')
    job = ["llama3-8b", "--machine", str(file), "--batch", "8", "--length", "1024"]
    assert not main(["plan", *job, "--memory", "200GiB", *flags])
    assert ("Pipeline bubble" in capsys.readouterr().out) == pipelines


@pytest.mark.slow
def test_405b_is_pipelined_across_four_slices_and_lowers():
    config = dataclasses.replace(transformer.LLAMA3_405B, scan=True, microbatches=4, batch_size=16)
    step, shapes = transformer.train_step(config), transformer.shapes(config)
    mesh = tp.DeviceMesh((4, 64), ("slice", "chips"), "4 x tpu-v5p:4x4x4")
    wanted = tp.Pipeline(axis="slice", schedule="1f1b")
    plan = tp.plan_sharding(step, *shapes, mesh=mesh, donate_argnums=0, pipeline=wanted)
    assert plan.pipeline.stages == 4
    assert "collective_permute" in plan.stablehlo()
