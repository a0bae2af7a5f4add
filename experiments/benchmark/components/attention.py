"""Paged attention alone: fnllm's kernel against FlashInfer's and cuDNN's, on one Hopper GPU.

All arms attend over `LAYERS` layers in one CUDA graph, and are timed by the host's clock over a
queue of replays. Each layer has keys and values of its own, so none are found in the L2 cache, and
launch overhead is what it would be in a model. Planning is done once a step, and is not timed.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmark.tables import Rows
from experiments.benchmark.timing import replay_seconds
from fnllm_kernels import Backend, Ragged, paged_attention, plan_attention

LAYERS = 16
PAGE_SIZE = 64


class Shape(NamedTuple):
    """A batch of sequences of `context` tokens, of which the last `queries` attend."""

    sequences: int
    context: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    latent: int | None = None  # If the values are so many of the keys' first elements.
    shared_pages: int = 0  # The leading pages that are the same within a group.
    group_size: int = 1  # A group is so many consecutive sequences.

    @property
    def q(self) -> tuple[int, ...]:
        return self.sequences * self.queries, self.heads, self.head_dim

    @property
    def page(self) -> tuple[int, ...]:
        return 1 if self.latent else 2, self.kv_heads, PAGE_SIZE, self.head_dim

    def tables(self) -> np.ndarray:
        groups = self.sequences // self.group_size
        own_pages = -(-self.context // PAGE_SIZE) - self.shared_pages
        pages = groups * self.shared_pages + self.sequences * own_pages
        order = np.random.default_rng(0).permutation(pages).astype(np.int32)
        shared, own = np.split(order, [groups * self.shared_pages])
        shared = shared.reshape(groups, self.shared_pages).repeat(self.group_size, axis=0)
        return np.hstack([shared, own.reshape(self.sequences, own_pages)])


class Figures(NamedTuple):
    """Of one layer. Decoding is bound by bytes, and prefill by operations."""

    microseconds: float
    terabytes_per_second: float
    teraflops: float


COLUMNS = "fnllm, µs", "TB/s", "TFLOP/s", "speed"
SHAPES = {
    "decode 64 x 4096": Shape(64, 4096),
    "decode 256 x 1024": Shape(256, 1024),
    "decode 16 x 8192": Shape(16, 8192),
    "decode 1 x 32768": Shape(1, 32768),
    "prefill 4 x 4096": Shape(4, 4096, queries=4096),
}
# DeepSeek-R1 has 128 heads, which is 16 on each of eight devices.
LATENT_SHAPES = {
    f"{heads} heads, {sequences} x {context}": Shape(sequences, context, 1, heads, 1, 576, 512)
    for heads in (16, 128)
    for sequences, context in [(64, 4096), (256, 1024), (1, 32768)]
}


def baseline() -> dict[str, tuple[float, float | None]]:
    from experiments.benchmark.baselines import torch_attention as theirs

    def unpaged(shape: Shape) -> float | None:
        return theirs.unpaged_microseconds(shape, "cuDNN") if shape.queries > 1 else None

    return {name: (theirs.paged_microseconds(x), unpaged(x)) for name, x in SHAPES.items()}


def latent_baseline() -> dict[str, list[float]]:
    from experiments.benchmark.baselines import torch_attention as theirs

    return {
        name: [theirs.paged_microseconds(shape, kernels) for kernels in ("fa2", "fa3")]
        for name, shape in LATENT_SHAPES.items()
    }


def table(theirs: dict[str, Any]) -> Rows:
    yield "attention, one layer", "FlashInfer fa2, µs", "cuDNN, unpaged, µs", *COLUMNS
    yield from _rows(SHAPES, theirs)


def latent_table(theirs: dict[str, Any]) -> Rows:
    yield "latent decode, one layer", "FlashInfer fa2, µs", "fa3, µs", *COLUMNS
    yield from _rows(LATENT_SHAPES, theirs)


def _rows(shapes: dict[str, Shape], theirs: dict[str, Any]) -> Rows:
    for name, shape in shapes.items():
        ours = measure_fnllm(shape)
        yield name, *theirs[name], *ours, min(filter(None, theirs[name])) / ours.microseconds


def measure_fnllm(shape: Shape) -> Figures:
    tables = jnp.asarray(shape.tables()) * LAYERS
    q_key, kv_key = jax.random.split(jax.random.key(0))
    qs = [jax.random.normal(key, shape.q, jnp.bfloat16) for key in jax.random.split(q_key, LAYERS)]
    pages = jax.random.normal(kv_key, (tables.size, *shape.page), jnp.bfloat16)
    arena = jnp.repeat(pages, LAYERS, axis=0)
    size = jnp.full(shape.sequences, shape.queries)
    batch = Ragged(jnp.arange(shape.sequences), shape.context - size, size)
    static = {"tokens": shape.q[0], "heads": shape.heads, "decoding": shape.queries == 1}
    work = jax.jit(functools.partial(plan_attention, **static, backend=Backend.PALLAS))(
        batch, arena=arena
    )

    @jax.jit
    def step(qs: list[jax.Array], arena: jax.Array, tables: jax.Array, work: Any) -> Any:
        options: dict[str, Any] = {"scale": shape.head_dim**-0.5, "backend": Backend.PALLAS}
        options["value_dim"] = shape.latent
        return [
            paged_attention(q, arena, jnp.int32(layer), tables, work, **options)
            for layer, q in enumerate(qs)
        ]

    seconds = replay_seconds(lambda: step(qs, arena, tables, work), jax.block_until_ready) / LAYERS
    kv_bytes = 2 * shape.sequences * shape.context * math.prod(shape.page) // PAGE_SIZE
    pairs = shape.sequences * shape.queries * (shape.context - (shape.queries - 1) / 2)
    flops = 2 * pairs * shape.heads * (shape.head_dim + (shape.latent or shape.head_dim))
    return Figures(seconds * 1e6, kv_bytes / seconds / 1e12, flops / seconds / 1e12)
