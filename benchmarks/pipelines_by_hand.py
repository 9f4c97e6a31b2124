"""GPipe as one would write it by hand, for the training step of `torusplan.models.transformer`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from torusplan.models import _decoder, _optimizers, transformer

# On a CPU, stacking a value for the backward pass can take longer than making it again.
POLICIES = {
    "keeps all": jax.checkpoint_policies.everything_saveable,
    "keeps products": jax.checkpoint_policies.dots_saveable,
}


def gpipe(config, mesh, microbatches, policy):
    """A step that donates its state, and the shardings of that state and of the batch.

    Each device of a mesh of one axis holds a run of the scanned layers, and their Adam moments.
    All hold the batch, the embedding and the head. Those two run once, outside the loop, so that
    no stage waits for another's extra work.
    """
    (axis,), stages = mesh.axis_names, mesh.size
    onwards = [(i, i + 1) for i in range(stages - 1)]

    @functools.partial(jax.checkpoint, policy=POLICIES[policy], prevent_cse=False)
    def layer(x, weights):
        return _decoder._layer(x, weights, None, config, config.kinds[0])[0], None

    def own_loss(params, batch):
        """The loss on the last stage, and 0 on the others."""
        stage = lax.axis_index(axis)

        def tick(received, fed):
            x, _ = lax.scan(layer, jnp.where(stage == 0, fed, received), params["layers"])
            return lax.ppermute(x, axis, onwards), x

        x = _decoder._embed(params, batch["tokens"], None, config)
        parts = x.reshape(microbatches, -1, *x.shape[1:])
        padded = jnp.pad(parts, [(0, stages - 1), (0, 0), (0, 0), (0, 0)], "edge")
        _, made = lax.scan(tick, jnp.zeros_like(parts[0]), padded)
        logits = _decoder.logits_of(params, made[stages - 1 :].reshape(x.shape), config)
        wanted = jax.nn.one_hot(batch["targets"], config.vocab_size)
        loss = -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * wanted, axis=-1))
        return jnp.where(stage == stages - 1, loss, 0)

    def on_stage(state, batch):
        loss, grads = jax.value_and_grad(own_loss)(state["params"], batch)
        layers = grads.pop("layers")
        loss, grads = lax.psum((loss, grads), axis)
        return _optimizers.updated(state, {**grads, "layers": layers}, config), loss

    def spec_of(path, _):
        return P(axis) if jax.tree_util.DictKey("layers") in path else P()

    specs = jax.tree.map_with_path(spec_of, transformer.shapes(config))
    step = jax.shard_map(
        on_stage, mesh=mesh, in_specs=specs, out_specs=(specs[0], P()), check_vma=False
    )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.jit(step, donate_argnums=0), shardings
