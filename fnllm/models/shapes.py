"""The shapes of a model's weights, which follow from its specs, and random weights to fill them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnllm.models.spec import (
    Attention,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Model,
    Recurrent,
    ReluMlp,
    Weights,
)
from fnllm_kernels import Rule


def weight_shapes(model: Model, dtype: DTypeLike) -> Weights:
    """One device's weights as `ShapeDtypeStruct`s. Matrices are [outputs, inputs]."""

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

    def latent(mixer: LatentAttention) -> Weights:
        rank, first = mixer.query_rank, mixer.query_rank or mixer.query_width
        return {
            "in": linear(first + mixer.rank + mixer.rotary_dim, model.width, mixer.bias),
            **({"query_norm": array(rank)} if rank else {}),
            **({"query": linear(mixer.query_width, rank, False)} if rank else {}),
            "latent_norm": array(mixer.rank),
            "kv_up": array(mixer.heads, mixer.key_dim + mixer.value_dim, mixer.rank),
            "out": linear(model.width, mixer.heads * mixer.value_dim, mixer.bias),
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
            "gate_norm": precise(mixer.width * mixer.sharers if is_mamba else sizes.value_dim),
            "out": linear(model.width, mixer.width, mixer.bias),
        }

    def cross(spec: Attention) -> Weights:
        return {
            "cross_norm": array(model.width),
            "cross_q": linear(spec.heads * spec.head_dim, model.width, spec.qkv_bias),
            "cross_kv": linear(2 * spec.kv_heads * spec.head_dim, model.width, spec.qkv_bias),
            "cross_out": linear(model.width, spec.heads * spec.head_dim, spec.out_bias),
        }

    def experts(spec: Experts) -> Weights:
        return {
            "router": array(spec.router_rows, model.width),
            **({"router_bias": precise(spec.router_rows)} if spec.routing.sigmoid else {}),
            "experts": {
                "gate_up": array(spec.held, 2 * spec.width, model.width),
                "down": array(spec.held, model.width, spec.width),
            },
            **(feed_forward(spec.shared) if spec.shared else {}),
        }

    def feed_forward(mlp: FeedForward) -> Weights:
        if isinstance(mlp, Experts):
            return experts(mlp)
        if isinstance(mlp, ReluMlp):
            up, bias = {"up": linear(mlp.width, model.width, False)}, False
        else:
            up, bias = {"gate_up": linear(2 * mlp.width, model.width, mlp.bias)}, mlp.bias
        return up | {"down": linear(model.width, mlp.width, bias)}

    def layer(spec: Layer) -> Weights:
        mixers: Any = {Attention: attention, LatentAttention: latent, Recurrent: recurrent}
        post_norms = ("mixer_post_norm", "mlp_post_norm") if model.post_norms else ()
        return {
            "mixer_norm": array(model.width),
            **mixers[type(spec.mixer)](spec.mixer),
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
        "embedding": array(model.vocab_rows, model.width),
        **({"encoder": stack(model.encoder)} if model.encoder else {}),
        **stack(model),
        **({} if model.tied_head else {"head": array(model.vocab_rows, model.width)}),
    }


# Centres and radii. With these rates and steps a state lasts from a few tokens to a thousand.
_RANGES = {
    "conv": (0, 0.9),
    "gate_norm": (1, 0.25),
    "log_rate": (0, 1.5),
    "router_bias": (0, 0.05),
    "skip": (1, 0.25),
    "step_bias": (-4.5, 2),
}


def count(shapes: Any) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(shapes))


def nbytes(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def idle_parameters(model: Model) -> int:
    """Those of the experts that a token is not sent to."""
    layers = zip(model.layers, weight_shapes(model, jnp.float32)["layers"], strict=True)
    mixtures = [(x.feed_forward, y) for x, y in layers if isinstance(x.feed_forward, Experts)]
    return sum(
        count(own["experts"]) * (x.routing.experts - x.routing.chosen) // x.routing.experts
        for x, own in mixtures
    )


def random_makers(model: Model, dtype: DTypeLike) -> Weights:
    """For each weight, a function that draws it: always the same, with activations near 1."""
    draw, seeds = jax.jit(_draw, static_argnums=(1, 2, 3)), itertools.count()

    def weight(path: Any, like: jax.ShapeDtypeStruct) -> Callable[[], jax.Array]:
        spread: tuple[float, float] = 0, (3 / like.shape[-1]) ** 0.5
        if "norm" in jax.tree_util.keystr(path):
            spread = 1 - model.norm_offset, 1 / 4
        return functools.partial(draw, next(seeds), like, *_RANGES.get(path[-1].key, spread))

    return jax.tree.map_with_path(weight, weight_shapes(model, dtype))


def _draw(seed: int, like: jax.ShapeDtypeStruct, centre: float, radius: float) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), like.shape, jnp.float32, -1, 1)
    return (centre + noise * radius).astype(like.dtype)
