"""The steps to beat, made of the parts that vLLM and SGLang are made of.

Products are cuBLAS's, attention is FlashInfer's or an unpaged kernel, the rest is compiled by
PyTorch, and a step is replayed as one CUDA graph. Nothing here is batch-invariant. It needs a CUDA
build of PyTorch and `flashinfer-python==0.6.8.post1`.
"""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import BFloat16, Float32, Int64
from torch import Tensor
from torch.nn import functional

from experiments import shapes
from experiments.benchmark.baselines import torch_attention
from experiments.benchmark.baselines.torch_attention import UNPAGED
from experiments.benchmark.components.attention import PAGE_SIZE, Shape

PAGED = "FlashInfer"
EPS = 1e-6
ROPE_BASE = 1e6
MIN_ROWS = 8  # For a single row of some shapes, cuBLAS picks a kernel that takes twice as long.


class Layer(NamedTuple):
    attention_scale: BFloat16[Tensor, " width"]
    qkv: BFloat16[Tensor, "all_heads*head_dim width"]
    head_scale: BFloat16[Tensor, "all_heads head_dim"] | None
    out: BFloat16[Tensor, "width heads*head_dim"]
    ffn_scale: BFloat16[Tensor, " width"]
    gate_up: BFloat16[Tensor, "2*ffn_width width"]
    down: BFloat16[Tensor, "width ffn_width"]
    cache: BFloat16[Tensor, "pages 2 kv_heads page_size head_dim"]


def decode_step_ms(shape: str, batch: int, context: int) -> float:
    """Of one greedy step with random weights. `context` counts the new token."""
    return _steps_ms(shape, batch, context, 1, [PAGED], replays=10, rounds=7)[PAGED]


def prefill_ms(shape: str, batch: int, length: int) -> dict[str, float]:
    """Of one step over whole prompts, with each kind of attention. All write the paged KV."""
    return _steps_ms(shape, batch, length, length, [*UNPAGED, PAGED], replays=1, rounds=3)


@contextlib.contextmanager
def _leaving_nothing() -> Iterator[None]:
    yield
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@_leaving_nothing()
@torch.no_grad()
def _steps_ms(
    shape: str, batch: int, context: int, queries: int, kernels: Sequence[str], **timing: int
) -> dict[str, float]:
    c = shapes.SHAPES[shape]
    width, ffn_width, head_dim = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    work = Shape(
        batch, context, queries, c["num_attention_heads"], c["num_key_value_heads"], head_dim
    )
    all_heads = work.heads + 2 * work.kv_heads

    def layer() -> Layer:
        return Layer(
            attention_scale=_random(width, mean=1),
            qkv=_random(all_heads * head_dim, width),
            head_scale=_random(all_heads, head_dim, mean=1) if c["model_type"] == "qwen3" else None,
            out=_random(width, work.heads * head_dim),
            ffn_scale=_random(width, mean=1),
            gate_up=_random(2 * ffn_width, width),
            down=_random(width, ffn_width),
            cache=_random(work.tables().size, *work.page, std=1),
        )

    embedding = _random(c["vocab_size"], width)
    head = embedding if c["tie_word_embeddings"] else _random(*embedding.shape)
    layers = [layer() for _ in range(c["num_hidden_layers"])]
    return {x: _replay_ms(_make_step(embedding, layers, head, work, x), **timing) for x in kernels}


def _make_step(
    embedding: Tensor, layers: list[Layer], head: Tensor, work: Shape, kernel: str
) -> Callable[[], None]:
    """A step that feeds its tokens to the next one, always at the same positions."""
    batch, rows = work.sequences, work.q[0]
    paged = torch_attention.plan(work) if kernel == PAGED else None
    with torch.device("cuda"):
        attended = torch.zeros(max(rows, MIN_ROWS), *work.q[1:], dtype=torch.bfloat16)
        tokens = torch.randint(len(embedding), (rows,))
        own = torch.arange(work.context - work.queries, work.context)
        positions, table = own.repeat(batch), torch.tensor(work.tables(), dtype=torch.int64)
        slots = table[:, own // PAGE_SIZE].flatten(), positions % PAGE_SIZE
        rope_table = _rope_table(work.context, work.head_dim)
        zeros = torch.zeros(rows, head.shape[1], dtype=torch.bfloat16)
    final_scale, last = _random(head.shape[1], mean=1), slice(work.queries - 1, None, work.queries)

    def attend(layer: Layer, qkv: Tensor, cos_sin: Tensor) -> Tensor:
        q, k = _rotate_and_store(qkv, layer.head_scale, cos_sin, layer.cache, *slots, not paged)
        if not paged:
            return torch_attention.unpaged(kernel, batch, q, k, qkv[:, -work.kv_heads :])
        paged(q, layer.cache, out=attended[:rows])
        return attended

    def step() -> None:
        residual, update, cos_sin = zeros, embedding[tokens], rope_table[positions]
        for layer in layers:
            residual, x = _add_rms_norm(residual, update, layer.attention_scale)
            qkv = functional.linear(x, layer.qkv).view(rows, -1, work.head_dim)
            update = functional.linear(attend(layer, qkv, cos_sin).flatten(1), layer.out)[:rows]
            residual, x = _add_rms_norm(residual, update, layer.ffn_scale)
            update = functional.linear(_swiglu(functional.linear(x, layer.gate_up)), layer.down)
        _, x = _add_rms_norm(residual, update, final_scale)
        torch.argmax(functional.linear(x[last], head), dim=-1, out=tokens[:batch])

    return step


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
    qkv: BFloat16[Tensor, "tokens all_heads head_dim"],
    scale: BFloat16[Tensor, "all_heads head_dim"] | None,
    cos_sin: Float32[Tensor, "tokens 2 head_dim"],
    cache: BFloat16[Tensor, "pages 2 kv_heads page_size head_dim"],
    page: Int64[Tensor, " tokens"],
    offset: Int64[Tensor, " tokens"],
    with_keys: bool,
) -> tuple[BFloat16[Tensor, "tokens heads head_dim"], Tensor | None]:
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
    return q, kv[:, :kv_heads] if with_keys else None


def _rope_table(positions: int, head_dim: int) -> Float32[Tensor, "positions 2 head_dim"]:
    """What multiplies each element, and what multiplies its partner in the other half."""
    frequencies = ROPE_BASE ** (-torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.arange(positions)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def _replay_ms(step: Callable[[], None], replays: int, rounds: int) -> float:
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
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(mean, std)
