"""The steps to beat, made of the parts that vLLM and SGLang are made of.

Products are cuBLAS's, attention is FlashInfer's or an unpaged kernel, the rest is compiled by
PyTorch, and a step is replayed as one CUDA graph. Nothing here is batch-invariant. It needs a CUDA
build of PyTorch and `flashinfer-python==0.6.8.post1`.
"""

import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import BFloat16, Float32, Int64
from torch import Tensor
from torch.nn import functional

from experiments import shapes
from experiments.benchmark.baselines import torch_attention
from experiments.benchmark.baselines.torch_attention import UNPAGED
from experiments.benchmark.components.attention import PAGE_SIZE, Shape

PAGED, CASCADE = "FlashInfer", "FlashInfer's cascade"
PLANS = {PAGED: torch_attention.plan, CASCADE: torch_attention.plan_cascade}
EPS = 1e-6
ROPE_BASE = 1e6
MIN_ROWS = 8  # For a single row of some shapes, cuBLAS picks a kernel that takes twice as long.


class Layer(NamedTuple):
    attention_scale: BFloat16[Tensor, " width"]
    qkv: BFloat16[Tensor, "all_heads*head_dim width"]
    qkv_bias: BFloat16[Tensor, " all_heads*head_dim"] | None
    head_scale: BFloat16[Tensor, "all_heads head_dim"] | None
    out: BFloat16[Tensor, "width heads*head_dim"]
    ffn_scale: BFloat16[Tensor, " width"]
    gate_up: BFloat16[Tensor, "2*ffn_width width"]
    down: BFloat16[Tensor, "width ffn_width"]
    cache: BFloat16[Tensor, "pages 2 kv_heads page_size head_dim"]


def decode_step_ms(shape: str, batch: int, context: int) -> float:
    """Of one greedy step with random weights. `context` counts the new token."""
    step = Shape(batch, context)
    return _steps_ms(shape, {step: [PAGED]}, replays=10, rounds=7)[step][PAGED]


def prefill_ms(shape: str, batch: int, length: int, rounds: int) -> dict[str, float]:
    """Of one step over whole prompts, with each kind of attention. All write the paged KV."""
    step = Shape(batch, length, length)
    return _steps_ms(shape, {step: [*UNPAGED, PAGED]}, replays=1, rounds=rounds)[step]


def shared_prefix_seconds(shape: str, steps: Mapping[Shape, float]) -> tuple[float, float]:
    """Of steps that each run so many times: with paged attention, and with cascade attention."""
    kernels = {x: [PAGED, CASCADE] if x.shared_pages else [*UNPAGED] for x in steps}
    paged = cascade = 0.0
    for step, ms in _steps_ms(shape, kernels, replays=3, rounds=3).items():
        fastest = min(ms.values())
        paged += steps[step] * ms.get(PAGED, fastest)
        # Prefill is bound by operations, which a cascade does not save, so it may go without.
        cascade += steps[step] * (ms[CASCADE] if step.queries == 1 else fastest)
    return paged / 1e3, cascade / 1e3


@contextlib.contextmanager
def leaving_nothing() -> Iterator[None]:
    yield
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@leaving_nothing()
@torch.no_grad()
def _steps_ms(
    shape: str, kernels: Mapping[Shape, Sequence[str]], **timing: int
) -> dict[Shape, dict[str, float]]:
    """Of each step, given the model's heads, with each of its attention kernels."""
    c = shapes.SHAPES[shape]
    width, ffn_width, head_dim = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    heads, kv_heads = c["num_attention_heads"], c["num_key_value_heads"]
    all_heads = heads + 2 * kv_heads
    # One cache serves every step, since another size would compile its writes again.
    pages = max(int(x.tables().max()) for x in kernels) + 1

    def layer() -> Layer:
        return Layer(
            attention_scale=_random(width, mean=1),
            qkv=_random(all_heads * head_dim, width),
            qkv_bias=_random(all_heads * head_dim) if c["model_type"] == "qwen2" else None,
            head_scale=_random(all_heads, head_dim, mean=1) if c["model_type"] == "qwen3" else None,
            out=_random(width, heads * head_dim),
            ffn_scale=_random(width, mean=1),
            gate_up=_random(2 * ffn_width, width),
            down=_random(width, ffn_width),
            cache=_random(pages, 2, kv_heads, PAGE_SIZE, head_dim, std=1),
        )

    embedding = _random(c["vocab_size"], width)
    head = embedding if c["tie_word_embeddings"] else _random(*embedding.shape)
    layers = [layer() for _ in range(c["num_hidden_layers"])]

    def ms(step: Shape, kernel: str) -> float:
        work = step._replace(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        return _replay_ms(_make_step(embedding, layers, head, work, kernel), **timing)

    return {step: {x: ms(step, x) for x in own} for step, own in kernels.items()}


def _make_step(
    embedding: Tensor, layers: list[Layer], head: Tensor, work: Shape, kernel: str
) -> Callable[[], None]:
    """A step that feeds its tokens to the next one, always at the same positions."""
    batch, rows = work.sequences, work.q[0]
    paged = PLANS[kernel](work) if kernel in PLANS else None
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
            qkv = functional.linear(x, layer.qkv, layer.qkv_bias).view(rows, -1, work.head_dim)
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
