"""A model is a tuple of layer specs and a pytree of weights whose shapes follow from them."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnllm.arrays import ceil_div
from fnllm_kernels import Activation, Gate, Recurrence, Rule

Weights = dict[str, Any]

VOCAB_TILE = 64
PROJECTION_TILE = 128  # The outputs of the widest tile of the Pallas matmul.


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of a head's first elements, and the rotation's length."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class PositionBias:
    """A learnt term in self attention's scores, for each head and each bucket of distances."""

    buckets: int
    heads: int
    # The bucket of each distance from query to key, with 0 in the middle. The ends serve beyond.
    table: tuple[int, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # The positions that a token sees, its own included. None is all.
    score_scale: float | None = None  # None is `head_dim ** -0.5`.
    gated: bool = False  # By the sigmoid of columns that follow the values in the projection.
    causal: bool = True  # If not, a token sees all of the source.

    @property
    def scale(self) -> float:
        return self.score_scale or self.head_dim**-0.5


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """A recurrence and a gated norm. The projection holds its inputs, padding, then the gate."""

    recurrence: Recurrence
    gate: Gate
    bias: bool = False  # Of the projections in and out.
    conv_bias: bool = False
    # If set, the projection has no decay, and ends in so many columns for it and for the gate. A
    # second product widens each.
    rank: int | None = None

    @property
    def width(self) -> int:
        return self.recurrence.heads * self.recurrence.value_dim

    @property
    def columns(self) -> int:
        inputs, gates = self.recurrence.inputs, self.width
        if self.rank:
            inputs, gates = inputs - self.recurrence.decay_channels, 2 * self.rank
        return ceil_div(inputs + gates, PROJECTION_TILE) * PROJECTION_TILE

    @property
    def norm_groups(self) -> int:
        """Mamba-2 norms the heads of a group together. The others' heads share one scale."""
        sizes = self.recurrence
        return sizes.groups if sizes.rule is Rule.MAMBA2 else sizes.heads


@dataclasses.dataclass(frozen=True)
class GatedMlp:
    width: int
    bias: bool = False
    activation: Activation = Activation.SILU
    fused: bool = False  # Whether checkpoints hold the gate and up matrices as one.


@dataclasses.dataclass(frozen=True)
class ReluMlp:
    width: int


@dataclasses.dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward block, each behind an RMS norm and added to the residual."""

    mixer: Attention | Recurrent
    feed_forward: GatedMlp | ReluMlp
    cross: Attention | None = None  # A block between the two, which attends to the source.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that `load` read, which may be gone by the time its successor is saved."""

    name: str  # On the Hub, or a folder's.
    settings: dict[str, bytes]  # Its config and tokenizer, by file name.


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
    norm_offset: float = 0.0  # Every norm but a gated one multiplies by its weight plus this.
    post_norms: bool = False  # Whether each block's output is normed too, before it is added.
    update_gain: float = 1.0  # Multiplies each block's output.
    logit_gain: float = 1.0
    position_bias: PositionBias | None = None  # One for all the layers.
    # A stack that shares the embedding and has no head. Its input, the user's prompt, is called the
    # source. `context_length` bounds that and the decoder's sequence separately.
    encoder: "Model | None" = None
    decoder_start: int = 0  # With an encoder, the first token of the decoder's sequence.
    origin: Origin | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def padded_vocab(self) -> int:
        """The rows of the embedding and the head, a whole number of kernel tiles."""
        return ceil_div(self.vocab_size, VOCAB_TILE) * VOCAB_TILE


def weight_shapes(model: Model, dtype: DTypeLike) -> Weights:
    """The weights as `ShapeDtypeStruct`s. Matrices are [outputs, inputs]."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    def precise(*shape: int) -> jax.ShapeDtypeStruct:
        """Some checkpoints keep these few in float32. An error in a decay compounds."""
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def linear(outputs: int, inputs: int, bias: bool) -> Weights:
        return {"weight": array(outputs, inputs)} | ({"bias": array(outputs)} if bias else {})

    def attention(mixer: Attention) -> Weights:
        heads = (1 + mixer.gated) * mixer.heads + 2 * mixer.kv_heads
        return {
            "qkv": linear(heads * mixer.head_dim, model.width, mixer.qkv_bias),
            **({"qk_norm": array(2, mixer.head_dim)} if mixer.qk_norm else {}),
            "out": linear(model.width, mixer.heads * mixer.head_dim, mixer.out_bias),
        }

    def recurrent(mixer: Recurrent) -> Weights:
        sizes, is_mamba = mixer.recurrence, mixer.recurrence.rule is Rule.MAMBA2
        widened = {"decay": sizes.decay_channels, "gate": mixer.width}
        return {
            "in": linear(mixer.columns, model.width, mixer.bias),
            **{name: array(size, mixer.rank) for name, size in widened.items() if mixer.rank},
            "recurrence": {
                "conv": array(sizes.conv_width, sizes.conv_channels),
                **({"conv_bias": array(sizes.conv_channels)} if mixer.conv_bias else {}),
                "log_rate": precise(sizes.heads),
                "step_bias": precise(sizes.decay_channels),
                **({"skip": precise(sizes.heads)} if is_mamba else {}),
            },
            "gate_norm": precise(mixer.width if is_mamba else sizes.value_dim),
            "out": linear(model.width, mixer.width, mixer.bias),
        }

    def cross(spec: Attention) -> Weights:
        return {
            "cross_norm": array(model.width),
            "cross_q": linear(spec.heads * spec.head_dim, model.width, spec.qkv_bias),
            "cross_kv": linear(2 * spec.kv_heads * spec.head_dim, model.width, spec.qkv_bias),
            "cross_out": linear(model.width, spec.heads * spec.head_dim, spec.out_bias),
        }

    def feed_forward(mlp: GatedMlp | ReluMlp) -> Weights:
        if isinstance(mlp, ReluMlp):
            up, bias = {"up": linear(mlp.width, model.width, False)}, False
        else:
            up, bias = {"gate_up": linear(2 * mlp.width, model.width, mlp.bias)}, mlp.bias
        return up | {"down": linear(model.width, mlp.width, bias)}

    def layer(spec: Layer) -> Weights:
        mixer = spec.mixer
        post_norms = ("mixer_post_norm", "mlp_post_norm") if model.post_norms else ()
        return {
            "mixer_norm": array(model.width),
            **(attention(mixer) if isinstance(mixer, Attention) else recurrent(mixer)),
            **(cross(spec.cross) if spec.cross else {}),
            "mlp_norm": array(model.width),
            **feed_forward(spec.feed_forward),
            **{name: array(model.width) for name in post_norms},
        }

    def stack(own: Model) -> Weights:
        bias = own.position_bias
        return {
            **({"position_bias": precise(bias.buckets, bias.heads)} if bias else {}),
            "layers": [layer(spec) for spec in own.layers],
            "final_norm": array(model.width),
        }

    return {
        "embedding": array(model.padded_vocab, model.width),
        **({"encoder": stack(model.encoder)} if model.encoder else {}),
        **stack(model),
        **({} if model.tied_head else {"head": array(model.padded_vocab, model.width)}),
    }


# Centres and radii. With these rates and steps a state lasts from a few tokens to a thousand.
_RANGES = {
    "conv": (0, 0.9),
    "gate_norm": (1, 0.25),
    "log_rate": (0, 1.5),
    "skip": (1, 0.25),
    "step_bias": (-4.5, 2),
}


def random_weights(model: Model, dtype: DTypeLike) -> Weights:
    """The same random weights every time, scaled to keep activations near 1. For benchmarks."""
    draw, seeds = jax.jit(_draw, static_argnums=(1, 2, 3)), itertools.count()

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        if path[-1].key in _RANGES:
            return draw(next(seeds), like, *_RANGES[path[-1].key])
        if "norm" in jax.tree_util.keystr(path):
            return draw(next(seeds), like, 1 - model.norm_offset, 1 / 4)
        return draw(next(seeds), like, 0, (3 / like.shape[-1]) ** 0.5)

    return jax.tree.map_with_path(weight, weight_shapes(model, dtype))


def _draw(seed: int, like: jax.ShapeDtypeStruct, centre: float, radius: float) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), like.shape, jnp.float32, -1, 1)
    return (centre + noise * radius).astype(like.dtype)
