"""Unrolled layers become a pair of scans, which compute what the layers did."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from planner.keeping.programs import random_layer, random_schedule

import torusplan as tp
from support import distinct, slow_mesh
from torusplan.front_ends import load_source
from torusplan.models import _fused, transformer
from torusplan.planner.analysis.analyser import analyse
from torusplan.planner.ir.listing import list_program
from torusplan.planner.ir.operations import Control, Role
from torusplan.planner.keeping.directions import pairs_in
from torusplan.planner.keeping.editing import editable, finished
from torusplan.planner.keeping.unrepeat import unrepeated
from torusplan.planner.pipelining.obstacle import ObstacleError
from torusplan.planner.pipelining.rolling import roll_layers
from torusplan.planner.search.choose import Terms, search
from torusplan.planner.search.space import make_space
from torusplan.source import Call, no_garbage_collection

MESH = slow_mesh(2)
WIDTH = 8
X, KEY = distinct(8, WIDTH), jax.random.key(0)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def body_of(root):
    return next(x for x in root.items if isinstance(x, Control)).bodies[0]


def loaded(step, *args):
    return load_source(step, Call(args, None, recompute=True), MESH, 1, None)


def rolled(step, *args):
    source = loaded(step, *args)
    root = editable(source.graph)
    roll_layers(body_of(root))
    return dataclasses.replace(source, graph=finished(root, source.graph))


def scans(source):
    """The new ones. Those that JAX wrote have origins."""
    controls = (x for x in body_of(source.graph.root).items if isinstance(x, Control))
    return [x for x in controls if x.enters[0].origin < 0]


def lengths(source):
    return [x.params["length"] for x in scans(source)]


def stacked_outside(source):
    items = body_of(source.graph.root).items
    return [x.results[0] for x in items if getattr(x, "name", "") == "stack" and x.origin < 0]


def sliced_weights(scan, source):
    read = {x.enter.tensor for x in scan.ports if x.role is Role.SLICE}
    return {
        x for x in stacked_outside(source) if x in read and x.producer.operands[0].producer.port
    }


@functools.cache
def network():
    return tp.plan_sharding(jnp.sin, X, mesh=MESH)._planned.network


def assert_same_numbers(source, step, *args):
    planned = search(make_space(analyse(source.graph), network()), Terms(2**40))
    found, wanted = tp.Plan(source, planned, ())(*args), jax.jit(step)(*args)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-5), found, wanted)


def check(step, *args, layers):
    source = rolled(step, *args)
    assert lengths(source) == [layers, layers]
    forward, backward = scans(source)
    assert (forward, backward) in pairs_in(body_of(source.graph.root))
    assert (forward.params["reverse"], backward.params["reverse"]) == (False, True)
    for control in source.graph.root.controls():
        if control.kind == "scan":
            assert control.bodies[0].count == control.region.count * control.params["length"]
    assert_same_numbers(source, step, *args)
    return source


def step_of(loss):
    return tp.microbatched(jax.value_and_grad(loss), 1, count=2)


def weights(count):
    return [distinct(WIDTH, WIDTH, seed=i) / 2 for i in range(count)]


def dense(x, w):
    return jnp.tanh(x @ w)


def mlp(params, x):
    return jnp.mean(functools.reduce(dense, params, x) ** 2)


def stack_of(layer):
    """A loss whose layers get their numbers, and an input that has a gradient."""

    def loss(params, x):
        x = x * params[0]
        for number, w in enumerate(params[1]):
            x = layer(x, w, number)
        return jnp.mean(x**2)

    return loss


def scaled(params):
    return distinct(WIDTH) + 2, params


def test_both_scans_slice_one_stack_of_weights():
    step = step_of(stack_of(lambda x, w, _: dense(x, w)))
    source = check(step, scaled(weights(4)), X, layers=4)
    (stack,) = stacked_outside(source)
    assert [sliced_weights(x, source) for x in scans(source)] == [{stack}, {stack}]


def test_a_first_layer_with_no_gradient_for_its_input_stays_outside():
    check(step_of(mlp), weights(4), X, layers=3)


def test_layers_are_not_cut_between_two_readers_of_a_weight():
    def loss(params, x):
        return jnp.mean(functools.reduce(lambda x, w: jnp.sin(dense(x, w) @ w), params, x))

    step = step_of(loss)
    assert len(stacked_outside(check(step, weights(4), X, layers=3))) == 1


def test_without_a_gradient_there_is_one_scan():
    step = tp.microbatched(mlp, 1, count=2)
    source = rolled(step, weights(3), X)
    assert lengths(source) == [3]
    assert_same_numbers(source, step, weights(3), X)


def looping(x, w, _):
    return lax.scan(lambda x, _: (dense(x, w), None), x, length=2)[0]


def dropping(x, w, number):
    return x + dense(x, w) * jax.random.bernoulli(jax.random.fold_in(KEY, number), 0.7, x.shape)


def pinned(x, w, _):
    sharding = jax.NamedSharding(MESH.abstract_mesh, P("a"))
    return lax.with_sharding_constraint(dense(x, w), sharding)


def with_kernel(x, w, number):
    gain = 1 + number % 2
    return tp.kernel(lambda y: jnp.tanh(y * gain), rule="bw->bw")(x @ w)


LAYERS = {
    "alternating": (lambda x, w, i: x + jnp.sin(x @ w) if i % 2 else dense(x, w), 6, 3),
    "after another kind": (lambda x, w, i: dense(x, w) if i else jax.nn.gelu(x @ w), 4, 3),
    "scaled by depth": (lambda x, w, i: x + dense(x, w) / (i + 2), 3, 3),
    "cast": (lambda x, w, _: dense(x, w.astype("bfloat16").astype("float32")), 2, 2),
    "inner scan": (looping, 3, 3),
    "dropout": (dropping, 3, 3),
    "checkpointed dropout": (jax.checkpoint(dropping, static_argnums=2), 3, 3),
    "checkpointed halves": (jax.checkpoint(lambda x, w, _: dense(dense(x, w), w)), 3, 3),
    "constraint": (pinned, 3, 3),
    "kernels that differ in what they close over": (with_kernel, 4, 2),
}


@pytest.mark.parametrize("case", LAYERS)
def test_layers_of_many_kinds(case):
    layer, depth, layers = LAYERS[case]
    source = check(step_of(stack_of(layer)), scaled(weights(depth)), X, layers=layers)
    assert len(stacked_outside(source)) == depth // layers


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_layers_that_share_their_weights(wrap):
    def loss(params, x):
        return stack_of(lambda x, w, _: wrap(dense)(x, w))((params[0], [params[1]] * 3), x)

    check(step_of(loss), scaled(weights(1)[0]), X, layers=3)


@pytest.mark.parametrize("depth", [2, 3])
def test_what_all_layers_make_of_the_data_stays_outside(depth):
    def loss(params, x):
        return stack_of(lambda y, w, _: jnp.tanh(y @ w * jnp.cos(x)))(params, x)

    check(step_of(loss), scaled(weights(depth)), X, layers=depth)


def test_a_chain_of_keys_and_a_running_loss():
    def loss(params, x, key):
        x, total = x * params[0], 0.0
        for w in params[1]:
            key, own = jax.random.split(key)
            x = dense(x, w) * jax.random.bernoulli(own, 0.8, x.shape)
            total += jnp.mean(x**2)
        return total + jnp.sum(jnp.sin(x))

    source = check(step_of(loss), scaled(weights(4)), X, KEY, layers=4)
    assert sorted(x.shape for x in stacked_outside(source)) == [(4,), (4, WIDTH, WIDTH)]


@pytest.mark.parametrize("rows", [lambda w: [w[i] for i in range(4)], jnp.unstack])
def test_rows_of_one_array_are_neither_stacked_nor_joined_again(rows):
    def loss(params, x):
        return stack_of(lambda x, w, _: dense(x, w))((params[0], rows(params[1])), x)

    source = check(step_of(loss), scaled(np.stack(weights(4))), X, layers=4)
    outside = {getattr(x, "name", "") for x in body_of(source.graph.root).items}
    assert outside.isdisjoint({"slice", "pad", "stack", "unstack"})


def test_some_rows_of_one_array():
    step = step_of(lambda w, x: mlp([w[i] for i in range(1, 5)], x))
    assert not stacked_outside(check(step, np.stack(weights(6)), X, layers=3))


@pytest.mark.parametrize("remat", [False, slow(True)])
def test_flax_with_dropout(remat):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)))
            return x + nn.Dense(WIDTH)(nn.Dropout(0.2, deterministic=False)(hidden))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(WIDTH)(x)
            for _ in range(3):
                x = (nn.remat(Block) if remat else Block)()(x)
            return nn.Dense(2)(nn.LayerNorm()(x))

    def loss(params, x, key):
        return jnp.mean(Model().apply(params, x, rngs={"dropout": key}) ** 2)

    shapes = jax.eval_shape(Model().init, KEY, X)
    leaves, tree = jax.tree.flatten(shapes)
    params = tree.unflatten(distinct(*x.shape, seed=i) / 2 for i, x in enumerate(leaves))
    source = check(step_of(loss), params, X, KEY, layers=3)
    assert all(x.dtype == np.float32 for x in stacked_outside(source))


def decoder(name, depth, **options):
    config = getattr(transformer, name)
    return dataclasses.replace(config, num_layers=depth, microbatches=2, **options)


DECODERS = [
    ("TINY", 2, {}, 2),
    ("TINY_GPT3", 3, {"checkpoint": True}, 3),
    slow("TINY_MIXTRAL", 3, {"balance_loss": 0.01}, 3),
    slow("TINY", 5, {"checkpoint": True}, 5),
    slow("TINY", 3, {"query_block": 8, "loss_chunks": 2}, 3),
    slow("TINY", 4, {"lora_rank": 2}, 3),
    slow("TINY", 4, {"lora_rank": 2, "checkpoint": True}, 3),
    slow("TINY", 3, {"attention": _fused.attend}, 3),
    slow("TINY", 2, {"attention": _fused.attend, "checkpoint": True}, 2),
    slow("TINY_GPT3", 4, {}, 4),
    slow("TINY_MIXTRAL", 2, {"balance_loss": 0.01, "checkpoint": True}, 2),
    slow("TINY_DEEPSEEK", 3, {}, 2),
]


@pytest.mark.parametrize(("name", "depth", "options", "layers"), DECODERS)
def test_decoders(name, depth, options, layers):
    config = decoder(name, depth, **options)
    source = check(transformer.train_step(config), *transformer.init(config), layers=layers)
    forward, backward = (sliced_weights(x, source) for x in scans(source))
    assert backward and backward <= forward


@pytest.mark.parametrize("seed", [0, slow(1), slow(2), slow(3)])
def test_a_rolled_graph_can_be_unrepeated_and_scheduled(seed):
    layer = jax.checkpoint(random_layer(seed))
    blocks = [{"up": w, "down": w.T} for w in weights(4)]
    step = step_of(stack_of(lambda x, w, i: layer(x, w, jax.random.fold_in(KEY, i))))
    source = rolled(step, scaled(blocks), X)
    assert lengths(source) == [4, 4]
    assert any(op.is_repeat for op in source.graph.ops)
    assert not any(op.is_repeat and op.name == "dot_general" for op in unrepeated(source.graph).ops)
    schedule = random_schedule(source, seed)._replace(leaves=())
    assert_same_numbers(source.scheduled(schedule), step, scaled(blocks), X)


def printing(x, w, _):
    jax.debug.print("{}", x)
    return dense(x, w)


def mapped(x, w, _):
    specs = {"in_specs": P("a"), "out_specs": P("a")}
    return jax.shard_map(jnp.tanh, mesh=MESH.abstract_mesh, **specs)(x @ w)


def skipping(params, x):
    states = [x * params[0]]
    for w in params[1]:
        states.append(dense(states[-1], w) + states[len(states) // 2])
    return jnp.mean(states[-1])


REFUSALS = {
    "one layer": (stack_of(lambda x, w, _: dense(x, w)), 1, "no two alike layers"),
    "side by side": (lambda p, x: sum(dense(x, w).sum() for w in p[1]), 4, "no two alike layers"),
    "gradients": (lambda p, x: mlp(p[1], x), 2, "alike gradients"),
    "effect": (stack_of(printing), 3, "side effect"),
    "shard_map": (stack_of(mapped), 3, "shard_map"),
    "skips": (skipping, 8, "connected in other ways"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_says_why_and_changes_nothing(case):
    loss, depth, reason = REFUSALS[case]
    graph = loaded(step_of(loss), scaled(weights(depth)), X).graph
    root = editable(graph)
    with pytest.raises(ObstacleError, match=reason):
        roll_layers(body_of(root))
    untouched = finished(editable(graph), graph)
    assert list_program(finished(root, graph)).digest == list_program(untouched).digest


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depth"), [("GPT3_175B", 96), ("LLAMA3_405B", 126)])
def test_every_layer_of_a_large_model_is_found_quickly(name, depth):
    config = decoder(name, depth)
    body = body_of(
        editable(loaded(transformer.train_step(config), *transformer.shapes(config)).graph)
    )
    with no_garbage_collection():
        start = time.process_time()
        roll_layers(body)
        seconds = time.process_time() - start
    assert [x.params["length"] for x in body.items if isinstance(x, Control)] == [depth, depth]
    assert seconds < 5
