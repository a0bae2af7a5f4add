"""The recurrence alone, on one Hopper GPU, beside flash-linear-attention's chunked kernels.

Each arm runs `LAYERS` layers in one CUDA graph, and is timed by the host's clock over a queue of
replays. Each layer has inputs and states of its own, so none are found in the L2 cache. fnllm's
time includes the convolution and the gates; the chunked kernels are given their results.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from experiments.benchmark.tables import Rows
from experiments.benchmark.timing import graph_seconds, replay_seconds
from fnllm_kernels import (
    Backend,
    Recurrence,
    RecurrentRuns,
    Rule,
    plan_recurrence,
    recur,
    state_sheets,
)

LAYERS = 16
RUNS = 256  # Most are empty, as in an engine.
BATCH = 64
PROMPT = 2048  # A step's part of it.


class Shape(NamedTuple):
    layer: Recurrence
    sheet: tuple[int, ...]

    @property
    def state_bytes(self) -> int:
        return 4 * self.layer.heads * self.layer.key_dim * self.layer.value_dim


SHAPES = {
    "Qwen3.5-9B": Shape(Recurrence(Rule.DELTA, 32, 16, 128, 128, 4), (2, 4, 64, 256)),
    "Granite-4.0-H-Micro": Shape(Recurrence(Rule.MAMBA2, 64, 1, 128, 64, 4), (2, 8, 64, 64)),
    "Kimi-Linear": Shape(Recurrence(Rule.CHANNEL_DELTA, 32, 32, 128, 128, 4), (2, 4, 64, 256)),
}


def measure_fnllm(shape: Shape, sequences: int, size: int) -> float:
    """A layer's seconds for `size` more tokens of each sequence."""
    layer, tokens = shape.layer, sequences * size
    sheets = state_sheets(layer, 0, shape.sheet, jnp.bfloat16)
    keys = iter(jax.random.split(jax.random.key(0), LAYERS + 5))

    def normal(*dimensions: int) -> jax.Array:
        return jax.random.normal(next(keys), dimensions, jnp.bfloat16)

    xs = [normal(tokens, -(-layer.inputs // 64) * 64) for _ in range(LAYERS)]
    weights = {
        "conv": normal(layer.conv_width, layer.conv_channels),
        "log_rate": normal(layer.heads),
        "step_bias": normal(layer.decay_channels),
    }
    if layer.rule is Rule.MAMBA2:
        weights |= {"conv_bias": normal(layer.conv_channels), "skip": normal(layer.heads)}

    @functools.partial(jax.jit, static_argnums=0)
    def plan(fresh: bool) -> Any:
        run = jnp.arange(RUNS)
        sizes = jnp.where(run < sequences, size, 0)
        turns = RecurrentRuns(run * LAYERS * sheets, jnp.full(RUNS, fresh), 0 * run, sizes, sizes)
        return plan_recurrence(turns, tokens=tokens, backend=Backend.PALLAS)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(arena: jax.Array, xs: list[jax.Array], weights: Any, work: Any) -> Any:
        outputs = []
        for i, x in enumerate(xs):
            place = jnp.int32(i * sheets)
            y, arena = recur(
                layer, x, weights, arena, place, work, max_drafts=0, backend=Backend.PALLAS
            )
            outputs.append(y)
        return arena, outputs

    arena = jnp.zeros((sequences * LAYERS * sheets, *shape.sheet), jnp.bfloat16)
    arena, _ = step(arena, xs, weights, plan(True))
    work = plan(False)

    def replay() -> jax.Array:
        nonlocal arena
        arena, _ = step(arena, xs, weights, work)
        return arena

    return replay_seconds(replay, jax.block_until_ready) / LAYERS


def measure_chunked(shape: Shape) -> float:
    """A layer's seconds for `PROMPT` tokens. The first use of a kernel tunes it, for minutes."""
    import torch

    seconds = graph_seconds([_chunked(shape.layer) for _ in range(LAYERS)])
    torch.cuda.empty_cache()
    return seconds


def copy_bandwidth() -> float:
    """Bytes read and written per second, by an update in place."""
    update = jax.jit(jnp.negative, donate_argnums=0)
    x = jax.random.normal(jax.random.key(0), (2**29,), jnp.float32)

    def replay() -> jax.Array:
        nonlocal x
        x = update(x)
        return x

    return 2 * x.nbytes / replay_seconds(replay, jax.block_until_ready)


def baseline() -> dict[str, float]:
    return {name: measure_chunked(shape) for name, shape in SHAPES.items()}


def table(theirs: dict[str, float]) -> Rows:
    copy = copy_bandwidth()
    yield (
        "recurrent layer",
        f"decode of {BATCH}, µs",
        "state moved, TB/s",
        f"of a copy's {copy / 1e12:.2f} TB/s",
        "prefill, ns a token",
        "chunked, ns a token",
    )
    for name, shape in SHAPES.items():
        decode, prefill = measure_fnllm(shape, BATCH, 1), measure_fnllm(shape, 1, PROMPT)
        rate = 2 * BATCH * shape.state_bytes / decode
        per_token = (1e9 * seconds / PROMPT for seconds in (prefill, theirs[name]))
        yield name, decode * 1e6, rate / 1e12, rate / copy, *per_token


def _chunked(layer: Recurrence) -> Callable[[], Any]:
    import torch

    def normal(*dimensions: int) -> Any:
        return torch.randn(1, PROMPT, *dimensions, dtype=torch.bfloat16, device="cuda")

    # `chunk_simple_gla` shares no keys between heads.
    groups = layer.heads if layer.rule is Rule.MAMBA2 else layer.groups
    q, k = (torch.nn.functional.normalize(normal(groups, layer.key_dim), dim=-1) for _ in range(2))
    channels = (layer.key_dim,) if layer.rule is Rule.CHANNEL_DELTA else ()
    log_decay = torch.nn.functional.logsigmoid(normal(layer.heads, *channels).float())
    arguments = [q, k, normal(layer.heads, layer.value_dim), log_decay]
    if layer.rule is not Rule.MAMBA2:
        arguments.append(normal(layer.heads).sigmoid())
    state = torch.randn(1, layer.heads, layer.key_dim, layer.value_dim, device="cuda")

    from fla import ops

    kernel = {
        Rule.MAMBA2: ops.chunk_simple_gla,
        Rule.DELTA: ops.chunk_gated_delta_rule,
        Rule.CHANNEL_DELTA: ops.chunk_kda,
    }[layer.rule]
    return functools.partial(kernel, *arguments, initial_state=state, output_final_state=True)
