"""Attention in PyTorch: paged by FlashInfer, and unpaged by cuDNN or flash SDPA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flashinfer
import numpy as np
import torch
from jaxtyping import BFloat16
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from experiments.benchmark.components.attention import LAYERS, PAGE_SIZE, Shape
from experiments.benchmark.timing import graph_seconds

UNPAGED = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash SDPA": SDPBackend.FLASH_ATTENTION}
WORKSPACE_BYTES = 512 << 20


def paged_microseconds(shape: Shape, kernels: str = "fa2") -> float:
    pages = _normal(shape.tables().size, *shape.page)
    layers: list[Any] = [(_normal(*shape.q), pages.clone()) for _ in range(LAYERS)]
    if shape.latent:  # It takes the rotated parts as views of their own.
        layers = [
            (*q.split(shape.latent, -1), *kv[:, 0, 0].split(shape.latent, -1)) for q, kv in layers
        ]
    return _microseconds(plan(shape, kernels), layers)


def unpaged_microseconds(shape: Shape, kernel: str) -> float:
    kv = shape.q[0], shape.kv_heads, shape.head_dim
    layers = [(_normal(*shape.q), _normal(*kv), _normal(*kv)) for _ in range(LAYERS)]
    return _microseconds(functools.partial(unpaged, kernel, shape.sequences), layers)


def unpaged(
    kernel: str,
    sequences: int,
    q: BFloat16[Tensor, "tokens heads head_dim"],
    k: BFloat16[Tensor, "tokens kv_heads head_dim"],
    v: BFloat16[Tensor, "tokens kv_heads head_dim"],
) -> BFloat16[Tensor, "tokens heads head_dim"]:
    """Causal attention within sequences of one length. It raises if `kernel` cannot run."""
    by_head = (x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(UNPAGED[kernel]):
        out = torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, enable_gqa=True
        )
    return out.transpose(1, 2).flatten(0, 1)


def plan(shape: Shape, kernels: str = "fa2") -> Callable[..., Tensor]:
    """FlashInfer's attention, with tensor cores in decode too. A kernel's first use compiles it."""
    return _plan(shape, shape.tables(), kernels, causal=True)


def plan_cascade(shape: Shape) -> Callable[..., Tensor]:
    """A group attends to its shared pages as one sequence, and each member to its own pages.

    These are the kernels that `MultiLevelCascadeAttentionWrapper` launches, but for its choice of
    fa3 on Hopper, which takes over five minutes to compile. It also zeroes each level's output.
    """
    tables, length = shape.tables(), shape.shared_pages * PAGE_SIZE
    members, pages = shape.group_size, shape.shared_pages
    groups = shape._replace(
        sequences=shape.sequences // members, context=length, queries=members * shape.queries
    )
    shared = _plan(groups, tables[::members, :pages], "fa2", causal=False)
    suffixes = shape._replace(context=shape.context - length)
    own = _plan(suffixes, tables[:, pages:], "fa2", causal=True)

    def run(q: Tensor, cache: Tensor, out: Tensor) -> Tensor:
        _, lse = own(q, cache, out=out, return_lse=True)
        partial = shared(q, cache, out=torch.empty_like(out), return_lse=True)
        flashinfer.merge_state_in_place(out, lse, *partial)
        return out

    return run


def _plan(shape: Shape, tables: np.ndarray, kernels: str, causal: bool) -> Callable[..., Any]:
    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    edges = np.arange(shape.sequences + 1)
    last_page = [(shape.context - 1) % PAGE_SIZE + 1] * shape.sequences
    paging = map(integers, (edges * tables.shape[1], tables.ravel(), last_page))
    arguments = *paging, shape.heads, shape.kv_heads, shape.head_dim, PAGE_SIZE
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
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
        wrapper.plan(integers(edges * shape.queries), *arguments, causal=causal, **dtypes)
    return wrapper.run


def _microseconds(attend: Callable[..., Tensor], layers: Sequence[Any]) -> float:
    return 1e6 * graph_seconds([functools.partial(attend, *arrays) for arrays in layers])


def _normal(*dimensions: int) -> Tensor:
    return torch.randn(dimensions, dtype=torch.bfloat16, device="cuda")
