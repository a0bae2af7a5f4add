"""The decode step to beat, made of the parts that vLLM and SGLang are made of.

Products are cuBLAS's, attention is FlashInfer's, the rest is compiled by PyTorch, and the step is
replayed as one CUDA graph. Nothing here is batch-invariant. It needs a CUDA build of PyTorch and
`flashinfer-python==0.6.8.post1`.
"""

import gc
import statistics
from collections.abc import Callable
from typing import NamedTuple

import flashinfer
import torch
from jaxtyping import BFloat16, Float32, Int64
from torch import Tensor
from torch.nn import functional

PAGE_SIZE = 64
EPS = 1e-6
ROPE_BASE = 1e6
MIN_ROWS = 8  # For a single row of some shapes, cuBLAS picks a kernel that takes twice as long.
WORKSPACE_BYTES = 256 << 20


class Layer(NamedTuple):
    attention_scale: BFloat16[Tensor, " width"]
    qkv: BFloat16[Tensor, "all_heads*head_dim width"]
    head_scale: BFloat16[Tensor, "all_heads head_dim"] | None
    out: BFloat16[Tensor, "width heads*head_dim"]
    ffn_scale: BFloat16[Tensor, " width"]
    gate_up: BFloat16[Tensor, "2*ffn_width width"]
    down: BFloat16[Tensor, "width ffn_width"]
    cache: BFloat16[Tensor, "pages 2 kv_heads page_size head_dim"]


def decode_step_ms(
    *,
    layers: int,
    width: int,
    ffn_width: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    vocab: int,
    qk_norm: bool,
    tied_head: bool,
    batch: int,
    context: int,
) -> float:
    """The milliseconds of one greedy step with random weights. `context` counts the new token."""
    all_heads, pages = heads + 2 * kv_heads, batch * -(-context // PAGE_SIZE)

    def layer() -> Layer:
        return Layer(
            attention_scale=_random(width, mean=1),
            qkv=_random(all_heads * head_dim, width),
            head_scale=_random(all_heads, head_dim, mean=1) if qk_norm else None,
            out=_random(width, heads * head_dim),
            ffn_scale=_random(width, mean=1),
            gate_up=_random(2 * ffn_width, width),
            down=_random(width, ffn_width),
            cache=_random(pages, 2, kv_heads, PAGE_SIZE, head_dim, std=1),
        )

    def build() -> Callable[[], None]:
        with torch.device("cuda"):
            embedding = _random(vocab, width)
            head = embedding if tied_head else _random(vocab, width)
            return _make_step(embedding, [layer() for _ in range(layers)], head, batch, context)

    try:
        with torch.no_grad():
            return _replay_ms(build())
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _make_step(
    embedding: Tensor, layers: list[Layer], head: Tensor, batch: int, context: int
) -> Callable[[], None]:
    """A step that feeds its tokens to the next one, always at the same position."""
    pages, _, kv_heads, _, head_dim = layers[0].cache.shape
    table = torch.randperm(pages).view(batch, -1)
    heads = layers[0].out.shape[1] // head_dim
    attend = _plan_attention(table, context, heads, kv_heads, head_dim)
    attended = torch.zeros(max(batch, MIN_ROWS), heads, head_dim, dtype=torch.bfloat16)
    tokens = torch.randint(len(embedding), (batch,))
    positions = torch.full((batch,), context - 1)
    slots = table[:, -1].contiguous(), positions % PAGE_SIZE
    rope_table, final_scale = _rope_table(context, head_dim), _random(head.shape[1], mean=1)
    zeros = torch.zeros(batch, head.shape[1], dtype=torch.bfloat16)

    def step() -> None:
        residual, update, cos_sin = zeros, embedding[tokens], rope_table[positions]
        for layer in layers:
            residual, x = _add_rms_norm(residual, update, layer.attention_scale)
            qkv = functional.linear(x, layer.qkv).view(batch, -1, head_dim)
            q = _rotate_and_store(qkv, layer.head_scale, cos_sin, layer.cache, *slots)
            attend(q, layer.cache, out=attended[:batch])
            update = functional.linear(attended.flatten(1), layer.out)[:batch]
            residual, x = _add_rms_norm(residual, update, layer.ffn_scale)
            update = functional.linear(_swiglu(functional.linear(x, layer.gate_up)), layer.down)
        _, x = _add_rms_norm(residual, update, final_scale)
        torch.argmax(functional.linear(x, head), dim=-1, out=tokens)

    return step


def _plan_attention(
    table: Int64[Tensor, "batch pages"], context: int, heads: int, kv_heads: int, head_dim: int
) -> Callable[..., Tensor]:
    batch, pages = table.shape
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    starts = torch.arange(batch + 1, dtype=torch.int32) * pages
    in_last_page = torch.full((batch,), (context - 1) % PAGE_SIZE + 1, dtype=torch.int32)
    with torch.device("cpu"):  # FlashInfer plans in host memory.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "HND", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(
            *(starts, table.flatten().int(), in_last_page),
            *(heads, kv_heads, head_dim, PAGE_SIZE),
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )
    return wrapper.run


@torch.compile(dynamic=False, fullgraph=True)
def _add_rms_norm(residual: Tensor, update: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + update
    return total, functional.rms_norm(total, scale.shape, scale, EPS)


@torch.compile(dynamic=False, fullgraph=True)
def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


@torch.compile(dynamic=False, fullgraph=True, options={"combo_kernels": True})
def _rotate_and_store(
    qkv: BFloat16[Tensor, "batch all_heads head_dim"],
    scale: BFloat16[Tensor, "all_heads head_dim"] | None,
    cos_sin: Float32[Tensor, "batch 2 head_dim"],
    cache: BFloat16[Tensor, "pages 2 kv_heads page_size head_dim"],
    page: Int64[Tensor, " batch"],
    offset: Int64[Tensor, " batch"],
) -> BFloat16[Tensor, "batch heads head_dim"]:
    """Rotates every head and then discards the values' result, which fuses into fewer kernels."""
    all_heads, kv_heads = qkv.shape[1], cache.shape[2]
    x = qkv.float()
    if scale is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * scale
    swapped = x.view(len(x), all_heads, 2, -1).flip(-2).flatten(-2)
    rotated = (x * cos_sin[:, :1] + swapped * cos_sin[:, 1:]).to(qkv.dtype)
    is_value = torch.arange(all_heads, device=qkv.device)[:, None] >= all_heads - kv_heads
    q, kv = torch.where(is_value, qkv, rotated).split([all_heads - 2 * kv_heads, 2 * kv_heads], 1)
    cache[page, :, :, offset] = kv.view(len(x), 2, kv_heads, -1)
    return q


def _rope_table(positions: int, head_dim: int) -> Float32[Tensor, "positions 2 head_dim"]:
    """What multiplies each element, and what multiplies its partner in the other half."""
    frequencies = ROPE_BASE ** (-torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.arange(positions)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def _replay_ms(step: Callable[[], None], replays: int = 10, rounds: int = 7) -> float:
    for _ in range(2):  # Compiles, and lets cuBLAS allocate.
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def time_round() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / replays

    return statistics.median(time_round() for _ in range(rounds))


def _random(*shape: int, mean: float = 0, std: float = 0.02) -> BFloat16[Tensor, "*shape"]:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(mean, std)
