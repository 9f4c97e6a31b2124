"""The arrays that a decoder's steps take, as trees of unallocated leaves."""

import dataclasses

import jax

from torusplan.models import _leaves
from torusplan.models._config import Config
from torusplan.models._leaves import Tree


def training(config: Config) -> tuple[Tree, Tree]:
    """The state and the batch."""
    params = _params(config)
    moments = _leaves.zeros_like(params)
    count = _leaves.full(value=0, dtype="int32")
    tokens = _leaves.integers(config.batch_size, config.length, below=config.vocab_size)
    state = {"params": params, "mu": moments, "nu": moments, "count": count}
    return state, {"tokens": tokens, "targets": tokens}


def inference(config: Config, num_tokens: int) -> tuple[Tree, Tree, Tree]:
    """An empty cache, the weights in the compute dtype, and tokens."""
    shape = (config.batch_size, config.length, config.num_kv_heads, config.head_width)
    empty = _leaves.full(*shape, value=0, dtype=config.dtype)
    cache = {
        "layers": _repeat({"keys": empty, "values": empty}, config),
        "position": _leaves.full(value=0, dtype="int32"),
    }
    params = jax.tree.map(lambda p: dataclasses.replace(p, dtype=config.dtype), _params(config))
    return cache, params, _leaves.integers(config.batch_size, num_tokens, below=config.vocab_size)


def _repeat(layer: Tree, config: Config) -> Tree:
    """One layer's leaves for every layer: stacked for a scan, or else in a list."""
    if not config.scan:
        return [layer] * config.num_layers
    return jax.tree.map(
        lambda leaf: dataclasses.replace(leaf, shape=(config.num_layers, *leaf.shape)), layer
    )


def _params(config: Config) -> Tree:
    width = config.width
    params = {"layers": _repeat(_layer(config), config), **_norm("final_norm", config)}
    is_gpt = config.style == "gpt"
    if is_gpt:
        rows = config.num_positions or config.length
        params["positions"] = _leaves.normal(rows, width, fan_in=width)
    if is_gpt if config.tied_embedding is None else config.tied_embedding:
        # The embedding is also the head, so it takes a head's scale.
        params["embedding"] = _leaves.normal(config.vocab_size, width, fan_in=width)
    else:
        params["embedding"] = _leaves.normal(config.vocab_size, width)
        params["head"] = _leaves.normal(width, config.vocab_size, fan_in=width)
    return params


def _layer(config: Config) -> Tree:
    width, ffn_width = config.width, config.ffn_width
    query_width = config.num_heads * config.head_width
    kv_width = config.num_kv_heads * config.head_width
    experts = (config.num_experts,) if config.num_experts else ()
    matrices = {
        "wq": (width, query_width),
        "wk": (width, kv_width),
        "wv": (width, kv_width),
        "wo": (query_width, width),
        "w_up": (*experts, width, ffn_width),
        "w_down": (*experts, ffn_width, width),
    }
    if config.style == "llama":
        matrices["w_gate"] = matrices["w_up"]
    if experts:
        matrices["router"] = (width, *experts)
    layer = _norm("attention_norm", config) | _norm("ffn_norm", config)
    if config.qk_norm:
        layer |= dict.fromkeys(("wq_norm", "wk_norm"), _leaves.full(config.head_width, value=1))
    biased = {
        **dict.fromkeys(("wq", "wk", "wv"), config.qkv_bias),
        **dict.fromkeys(("w_gate", "w_up", "w_down"), config.ffn_bias),
        "wo": config.output_bias,
    }
    for name, shape in matrices.items():
        layer[name] = _leaves.normal(*shape, fan_in=shape[-2])
        if config.style == "gpt" or biased.get(name):
            layer[f"{name}_bias"] = _leaves.full(shape[-1], value=0)
    return layer


def _norm(name: str, config: Config) -> dict[str, _leaves.Leaf]:
    leaves = {name: _leaves.full(config.width, value=1)}
    if config.style == "gpt":
        leaves[f"{name}_bias"] = _leaves.full(config.width, value=0)
    return leaves
