"""A model is a tuple of layer specs and a pytree of weights whose shapes follow from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnllm.arrays import ceil_div
from fnllm_kernels import Activation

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
    window: int | None = None  # The positions that a token sees, its own included. None is all.
    score_scale: float | None = None  # None is `head_dim ** -0.5`.


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    width: int
    bias: bool = False
    activation: Activation = Activation.SILU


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
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # Every norm multiplies by its weight plus this.
    post_norms: bool = False  # Whether each block's output is normed too, before it is added.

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
        post_norms = ("mixer_post_norm", "mlp_post_norm") if model.post_norms else ()
        return {
            "mixer_norm": array(model.width),
            "qkv": linear(qkv, model.width, mixer.qkv_bias),
            **({"qk_norm": array(2, mixer.head_dim)} if mixer.qk_norm else {}),
            "out": linear(model.width, mixer.heads * mixer.head_dim, mixer.out_bias),
            "mlp_norm": array(model.width),
            "gate_up": linear(2 * mlp.width, model.width, mlp.bias),
            "down": linear(model.width, mlp.width, mlp.bias),
            **{name: array(model.width) for name in post_norms},
        }

    return {
        "embedding": array(model.padded_vocab, model.width),
        "layers": [layer(spec.mixer, spec.feed_forward) for spec in model.layers],
        "final_norm": array(model.width),
        **({} if model.tied_head else {"head": array(model.padded_vocab, model.width)}),
    }


def random_weights(model: Model, dtype: DTypeLike) -> Weights:
    """The same random weights every time, scaled to keep activations near 1. For benchmarks."""
    draw, seeds = jax.jit(_draw, static_argnums=(1, 2, 3)), itertools.count()

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        if "norm" in jax.tree_util.keystr(path):
            return draw(next(seeds), like, 1 - model.norm_offset, 1 / 4)
        return draw(next(seeds), like, 0, (3 / like.shape[-1]) ** 0.5)

    return jax.tree.map_with_path(weight, weight_shapes(model, dtype))


def _draw(seed: int, like: jax.ShapeDtypeStruct, centre: float, radius: float) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), like.shape, jnp.float32, -1, 1)
    return (centre + noise * radius).astype(like.dtype)
