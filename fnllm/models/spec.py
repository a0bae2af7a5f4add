"""A model is a tuple of layer specs and a pytree of weights whose shapes follow from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnllm.arrays import ceil_div

Weights = dict[str, Any]

VOCAB_TILE = 64


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of a head's elements, and the length of the rotation."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    width: int
    bias: bool = False


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward block, each behind an RMS norm and added to the residual."""

    mixer: Attention
    feed_forward: GatedMlp


@dataclasses.dataclass(frozen=True)
class Model:
    """A decoder's structure. It is hashable, so it can be a static argument of `jax.jit`."""

    vocab_size: int
    width: int
    layers: tuple[Layer, ...]
    norm_eps: float
    tied_head: bool
    context_length: int

    @property
    def padded_vocab(self) -> int:
        """The rows of the embedding and the head, a whole number of kernel tiles."""
        return ceil_div(self.vocab_size, VOCAB_TILE) * VOCAB_TILE


def weight_shapes(model: Model, dtype: DTypeLike) -> Weights:
    """The weights as `ShapeDtypeStruct`s. Matrices are [outputs, inputs]."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    def linear(outputs: int, inputs: int, bias: bool) -> Weights:
        return {"weight": array(outputs, inputs)} | ({"bias": array(outputs)} if bias else {})

    def layer(mixer: Attention, mlp: GatedMlp) -> Weights:
        qkv = (mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim
        return {
            "mixer_norm": array(model.width),
            "qkv": linear(qkv, model.width, mixer.qkv_bias),
            **({"qk_norm": array(2, mixer.head_dim)} if mixer.qk_norm else {}),
            "out": linear(model.width, mixer.heads * mixer.head_dim, mixer.out_bias),
            "mlp_norm": array(model.width),
            "gate_up": linear(2 * mlp.width, model.width, mlp.bias),
            "down": linear(model.width, mlp.width, mlp.bias),
        }

    return {
        "embedding": array(model.padded_vocab, model.width),
        "layers": [layer(spec.mixer, spec.feed_forward) for spec in model.layers],
        "final_norm": array(model.width),
        **({} if model.tied_head else {"head": array(model.padded_vocab, model.width)}),
    }


def random_weights(model: Model, dtype: DTypeLike) -> Weights:
    """The same random weights every time, scaled to keep activations near 1. For benchmarks."""
    draw, seeds = jax.jit(_draw, static_argnums=(1, 2)), itertools.count()
    return jax.tree.map_with_path(
        lambda path, like: draw(next(seeds), like, "norm" in jax.tree_util.keystr(path)),
        weight_shapes(model, dtype),
    )


def _draw(seed: int, like: jax.ShapeDtypeStruct, is_norm: bool) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), like.shape, jnp.float32, -1, 1)
    return (1 + noise / 4 if is_norm else noise * (3 / like.shape[-1]) ** 0.5).astype(like.dtype)
