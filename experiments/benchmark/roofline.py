"""The least time that work could take: its bytes and operations, and the device's own rates."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

import fnllm
from experiments import shapes
from experiments.benchmark.timing import replay_seconds
from fnllm import platforms
from fnllm.tools.simulate import cost_model


def step_bytes(shape: str, batch: int, context: int, experts: float = 0) -> float:
    """What a step must read: every matrix but an untied embedding, and all the keys and values.

    Of a mixture, it reads the router and so many `experts` in each layer.
    """
    c = shapes.SHAPES[shape]
    layer = _layer_weights(shape, experts)
    layer += batch * context * 2 * c["num_key_value_heads"] * c["head_dim"]
    return 2 * (c["num_hidden_layers"] * layer + c["vocab_size"] * c["hidden_size"])


def decode_bytes(shape: str, prompts: Sequence[int], outputs: Sequence[int]) -> float:
    """Of the fewest steps: all requests decode together, from the token that their prefill gave."""
    weights = step_bytes(shape, 0, 0)
    seen = sum(sum(range(n + 1, n + new)) for n, new in zip(prompts, outputs, strict=True))
    return (max(outputs) - 1) * weights + step_bytes(shape, 1, seen) - weights


def prefill_flops(shape: str, prompts: Sequence[int]) -> float:
    """Every token's products and causal attention, and the head for each prompt's last."""
    c, pairs = shapes.SHAPES[shape], sum(n * (n + 1) // 2 for n in prompts)
    attention = 2 * pairs * c["num_attention_heads"] * c["head_dim"]
    layer = sum(prompts) * _layer_weights(shape) + attention
    return 2 * (c["num_hidden_layers"] * layer + len(prompts) * c["vocab_size"] * c["hidden_size"])


def generation_seconds(
    folder: Path,
    engine: fnllm.Engine,
    device: cost_model.Accelerator,
    requests: int,
    prompt: int,
    output: int,
) -> float:
    """For any model, by the simulator's costs: one step of all the prompts, and then decoding."""
    static, profile = engine._core.model_runner.config.device, cost_model.read_profile(folder)
    layout = static.layout
    costs = cost_model.roofline(profile, layout, "bfloat16", device, static.weight_format)

    def seconds(steps: int, tokens: int, seen: int) -> float:
        depths = zip(layout.depths[: layout.paged], layout.spans, strict=False)
        keys = requests * sum(depth * min(seen, span) for depth, span in depths)
        total, pairs = requests * tokens, keys * tokens * (tokens > 1)
        work = 0, 0, steps, requests, total, min(total, profile.sparsity), keys, pairs
        return float(cost_model.on_device(costs._replace(plan=0), cost_model.StepWork(*work)))

    return seconds(1, prompt, prompt // 2) + seconds(output - 1, 1, prompt + output // 2)


def device() -> cost_model.Accelerator:
    """This one's measured rates."""
    side = 2048 if platforms.current().is_cpu else 8192
    return cost_model.Accelerator(matmul_rate(side), read_bandwidth(), memory=0)


def _layer_weights(shape: str, experts: float = 0) -> float:
    c = shapes.SHAPES[shape]
    heads, mlp = c["num_attention_heads"] + c["num_key_value_heads"], 3 * c["intermediate_size"]
    if experts:
        mlp = c["num_experts"] + experts * 3 * c["moe_intermediate_size"]
    return c["hidden_size"] * (2 * heads * c["head_dim"] + mlp)


@functools.cache
def read_bandwidth() -> float:
    """Bytes a second, from summing 4 GiB of random numbers."""
    x, total = jax.random.uniform(jax.random.key(0), (2**15, 2**15)), jax.jit(jnp.sum)
    return x.nbytes / replay_seconds(lambda: total(x), jax.block_until_ready)


def matmul_rate(side: int = 8192) -> float:
    """Operations a second, from XLA's product of two random matrices of the default type."""
    a, b = jax.random.normal(jax.random.key(0), (2, side, side), platforms.current().dtype)
    return 2 * side**3 / replay_seconds(lambda: jnp.inner(a, b), jax.block_until_ready)
