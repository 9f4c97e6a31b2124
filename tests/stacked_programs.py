"""Small training steps over a stack of layers, each with a difficulty for a pipeline."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import torusplan as tp

ROWS, LENGTH, WIDTH, WORDS = 12, 4, 8, 16
EVERYTHING = ("tied", "dropout", "balance", "clipped", "mask", "decay", "unit rows")
FEATURES = (
    *EVERYTHING,
    *("carried key", "key of each row", "worst balance", "clipped inside", "shared weight"),
    *("branch by layer", "inner scan", "inner while", "checkpoint", "loss on every layer"),
    *("no gradient", "merged adapter", "two stacks", "bfloat16", "flag and counter", "offloads"),
    *("rolled rows", "loss in a loop", "unrolled", "empty weight", "carry from outside"),
)


def arrays_of(has, layers):
    random = np.random.default_rng(layers)

    def normal(*shape):
        return (random.normal(size=shape) / shape[-1] ** 0.5).astype("float32")

    stack = {"w": normal(layers, WIDTH, WIDTH), "b": normal(layers, WIDTH)}
    stack |= {"none": np.zeros((layers, WIDTH, 0), "float32")} if has("empty weight") else {}
    others = {"table": normal(WORDS, WIDTH)}
    others |= {} if has("tied") else {"head": normal(WIDTH, WORDS)}
    others |= {"shared": normal(WIDTH, WIDTH)} if has("shared weight") else {}
    others |= {"first": normal(2, WIDTH, WIDTH)} if has("two stacks") else {}
    batch = {
        "tokens": random.integers(0, WORDS, (ROWS, LENGTH), "int32"),
        "mask": random.random((ROWS, LENGTH, 1)) < 0.8,
        "seeds": random.integers(0, 99, ROWS, "int32"),
    }
    return {"layers": stack, **others}, batch, jax.random.key(1)


def layer(has, params, batch, carry, row):
    (x, key, (flag, count)), (own, layer_key, number) = carry, row
    w = own["w"].astype(x.dtype)
    if has("merged adapter"):
        w = w + 0.1 * w @ w.T
    y = checkpoint_name(x @ w, "product") + own["b"].astype(x.dtype)
    if has("empty weight"):
        y = y + x @ own["none"] @ own["none"].T
    if has("unit rows"):  # On the zeros of an idle stage this is NaN.
        y = y + x / jnp.linalg.norm(x, axis=-1, keepdims=True)
    if has("shared weight"):
        y = y @ params["shared"]
    if has("branch by layer"):
        y = lax.cond(number % 2, jnp.sin, lambda y: y @ w, y)
    if has("inner scan"):
        y = lax.scan(lambda h, t: (h := jnp.tanh(h @ w + t), h), y[:, 0], y.swapaxes(0, 1))[1]
        y = y.swapaxes(0, 1)
    if has("inner while"):
        y *= lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.cos(s[1])), (0, lax.stop_gradient(y))
        )[1]
    if has("rolled rows"):
        y = y + jnp.roll(y, 1, axis=1)
    if has("carried key"):
        key, layer_key = jax.random.split(key)
    if has("dropout") or has("carried key") or has("key of each row"):
        y = jnp.where(jax.random.bernoulli(layer_key, 0.7, y.shape), y, 0)
    if has("mask"):
        y = jnp.where(batch["mask"], y, 0)
    if has("flag and counter"):
        y, flag, count = jnp.where(flag, y, -y) + count / 8, ~flag, count + 1
    if has("carry from outside"):
        y, flag = jnp.where(flag, y, -y), batch["tokens"][..., None] > 3
    x = x + jnp.tanh(y)
    return (x, key, (flag, count)), (jnp.mean(y.astype("float32") ** 2), x)


def loss_of(has, params, batch, key):
    layers, x = len(params["layers"]["w"]), params["table"][batch["tokens"]]
    if has("two stacks"):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["first"])[0]
    if has("key of each row"):
        key = jax.random.fold_in(key, batch["seeds"].sum())
    body = functools.partial(layer, has, params, batch)
    if has("checkpoint"):
        body = jax.checkpoint(body)
    if has("offloads"):
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=["product"],
            offload_src="device",
            offload_dst="pinned_host",
        )
        body = jax.checkpoint(body, policy=policy)
    carry = x.astype("bfloat16" if has("bfloat16") else x.dtype), key, (batch["mask"], 0)
    rows = params["layers"], jax.random.split(key, layers), jnp.arange(layers)
    if has("unrolled"):
        made = []
        for i in range(layers):
            carry, each = body(carry, jax.tree.map(lambda x, i=i: x[i], rows))
            made.append(each)
        balance, states = map(jnp.stack, zip(*made, strict=True))
    else:
        carry, (balance, states) = lax.scan(body, carry, rows)
    x, _, (flag, count) = carry
    logits = x @ (params["table"].T if has("tied") else params["head"])
    if has("loss in a loop"):
        logits = lax.map(lambda x: x @ params["head"], x)
    wanted = jax.nn.one_hot(jnp.roll(batch["tokens"], 1, 1), WORDS)
    loss = -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * wanted, -1))
    extras = {
        "balance": lambda: 0.1 * balance.mean(),
        "worst balance": lambda: balance.max() ** 2,
        "loss on every layer": lambda: jnp.mean(jnp.sin(states)),
        "decay": lambda: 0.01 * jnp.sum(params["layers"]["w"] ** 2),
        "flag and counter": lambda: flag.mean() * count,
    }
    return loss + sum(extra() for name, extra in extras.items() if has(name))


def clipped(grads):
    norm = jnp.sqrt(sum(jnp.sum(x**2) for x in jax.tree.leaves(grads)))
    return jax.tree.map(lambda x: x * jnp.minimum(1, 0.1 / norm), grads)


def program(features, layers, count=None):
    """A step and its arguments. `features` is one of `FEATURES`, several, or "everything"."""
    features = {"everything": EVERYTHING}.get(features, features)
    has = ({features} if isinstance(features, str) else set(features)).__contains__

    def of_microbatch(params, batch, key):
        loss, grads = jax.value_and_grad(functools.partial(loss_of, has))(params, batch, key)
        return loss, clipped(grads) if has("clipped inside") else grads

    def step(params, batch, key):
        if has("no gradient"):
            return tp.microbatched(functools.partial(loss_of, has), 1, count)(params, batch, key)
        loss, grads = tp.microbatched(of_microbatch, 1, count)(params, batch, key)
        grads = clipped(grads) if has("clipped") else grads
        return jax.tree.map(jnp.subtract, params, grads), loss, grads

    return step, arrays_of(has, layers)
