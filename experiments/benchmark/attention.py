"""Paged attention alone: fnllm's kernel against FlashInfer's, on one Hopper GPU.

Both arms attend over `LAYERS` layers in one CUDA graph, and are timed by the host's clock over a
queue of replays. Each layer has keys and values of its own, so none are found in the L2 cache, and
launch overhead is what it would be in a model. Planning is done once a step, and is not timed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

    @property
    def q(self) -> tuple[int, ...]:
        return self.sequences * self.queries, self.heads, self.head_dim

    @property
    def page(self) -> tuple[int, ...]:
        return 1 if self.latent else 2, self.kv_heads, PAGE_SIZE, self.head_dim

    def tables(self) -> np.ndarray:
        pages = self.sequences * -(-self.context // PAGE_SIZE)
        order = np.random.default_rng(0).permutation(pages)
        return order.reshape(self.sequences, -1).astype(np.int32)


class Figures(NamedTuple):
    """Of one layer. Decoding is bound by bytes, and prefill by operations."""

    microseconds: float
    terabytes_per_second: float
    teraflops: float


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


def measure_fnllm(shape: Shape) -> Figures:
    tables = jnp.asarray(shape.tables()) * LAYERS
    q_key, kv_key = jax.random.split(jax.random.key(0))
    qs = [jax.random.normal(key, shape.q, jnp.bfloat16) for key in jax.random.split(q_key, LAYERS)]
    pages = jax.random.normal(kv_key, (tables.size, *shape.page), jnp.bfloat16)
    arena = jnp.repeat(pages, LAYERS, axis=0)
    size = jnp.full(shape.sequences, shape.queries)
    batch = Ragged(jnp.arange(shape.sequences), shape.context - size, size)
    work = jax.jit(plan_attention, static_argnames=("tokens", "heads", "backend"))(
        batch, tokens=shape.q[0], heads=shape.heads, arena=arena, backend=Backend.PALLAS
    )

    @jax.jit
    def step(qs: list[jax.Array], arena: jax.Array, tables: jax.Array, work: Any) -> Any:
        options: dict[str, Any] = {"scale": shape.head_dim**-0.5, "backend": Backend.PALLAS}
        options["value_dim"] = shape.latent
        return [
            paged_attention(q, arena, jnp.int32(layer), tables, work, **options)
            for layer, q in enumerate(qs)
        ]

    return _measure(shape, lambda: step(qs, arena, tables, work), jax.block_until_ready)


def measure_flashinfer(shape: Shape, kernels: str = "fa2") -> Figures:
    """With tensor cores in decode too. The first use of a kernel compiles it."""
    import torch

    def normal(*dimensions: int) -> Any:
        return torch.randn(dimensions, dtype=torch.bfloat16, device="cuda")

    pages = normal(shape.tables().size, *shape.page)
    layers: list[Any] = [(normal(*shape.q), pages.clone()) for _ in range(LAYERS)]
    if shape.latent:  # It takes the rotated parts as views of their own.
        layers = [
            (*q.split(shape.latent, -1), *kv[:, 0, 0].split(shape.latent, -1)) for q, kv in layers
        ]
    wrapper = _plan_flashinfer(shape, kernels)
    wrapper.run(*layers[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [wrapper.run(*arrays) for arrays in layers]
    figures = _measure(shape, graph.replay, lambda _: torch.cuda.synchronize())
    del pages, layers, wrapper, graph, outputs
    torch.cuda.empty_cache()
    return figures


def _plan_flashinfer(shape: Shape, kernels: str) -> Any:
    import flashinfer
    import torch

    def integers(values: Any) -> Any:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    tables, edges = shape.tables(), np.arange(shape.sequences + 1)
    last_page = [(shape.context - 1) % PAGE_SIZE + 1] * shape.sequences
    paging = map(integers, (edges * tables.shape[1], tables.ravel(), last_page))
    arguments = *paging, shape.heads, shape.kv_heads, shape.head_dim, PAGE_SIZE
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    if shape.latent:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=kernels)
        lengths = integers([shape.context] * shape.sequences)
        sizes = shape.heads, shape.latent, shape.head_dim - shape.latent, PAGE_SIZE
        scoring: Any = {"causal": False, "sm_scale": shape.head_dim**-0.5}
        wrapper.plan(integers(edges), *arguments[:2], lengths, *sizes, **scoring, **dtypes)
    elif shape.queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend=kernels
        )
        wrapper.plan(*arguments, **dtypes)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=kernels)
        wrapper.plan(integers(edges * shape.queries), *arguments, causal=True, **dtypes)
    return wrapper


def _measure(shape: Shape, replay: Callable[[], Any], wait: Callable[[Any], Any]) -> Figures:
    seconds = replay_seconds(replay, wait) / LAYERS
    kv_bytes = 2 * shape.sequences * shape.context * math.prod(shape.page) // PAGE_SIZE
    pairs = shape.sequences * shape.queries * (shape.context - (shape.queries - 1) / 2)
    flops = 2 * pairs * shape.heads * (shape.head_dim + (shape.latent or shape.head_dim))
    return Figures(seconds * 1e6, kv_bytes / seconds / 1e12, flops / seconds / 1e12)
