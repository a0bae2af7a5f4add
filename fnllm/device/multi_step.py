"""`forward` and `sample` as one step, a burst of such steps, and `step`'s choice among them."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fnllm.arrays import Int, arange, count, when, zeros
from fnllm.device.cascade import saves_enough, supports_cascade
from fnllm.device.forward import build_forward, observe
from fnllm.device.sampling import Sampled, sample
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models.hooked_layers import LayerReadings
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import BatchProcessor
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.plan import NO_TOKEN, Batch, RunProgress
from fnllm_kernels import Ragged

Program = Callable[..., tuple[DeviceState, Sampled]]


def forward_and_sample(*args: Any, **keywords: Any) -> tuple[DeviceState, Sampled]:
    """`forward_sample_and_read`, where nothing is read."""
    return forward_sample_and_read(*args, **keywords)[:2]


def forward_sample_and_read(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    tokens: int,
    *,
    decoding: bool = False,
    cascade: bool = False,
    greedy: bool = False,
    processor: BatchProcessor | None = None,
    hidden_states: Collection[int] = (),
) -> tuple[DeviceState, Sampled, Ragged, LayerReadings]:
    forward = build_forward(config, tokens, decoding, cascade=cascade, readable=hidden_states)
    device, last, every, readings = forward(weights, device, batch)
    device, sampled = sample(config, weights, device, last, greedy, processor)
    return observe(config, weights, device, every), sampled, every.runs, readings


def multi_step_decode(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    *,
    runs: int,
    steps: int,
    cascade: bool,
    greedy: bool = False,
    processor: BatchProcessor | None = None,
) -> tuple[DeviceState, Sampled]:
    """A burst. Its length is static, since a GPU would otherwise wait for the host at each step."""

    def body(device: DeviceState, step: Int) -> tuple[DeviceState, Sampled]:
        due = batch._replace(size=(batch.size > step).astype(jnp.int32))
        args = config, weights, device, due, runs
        device, sampled = forward_and_sample(
            *args, decoding=True, cascade=cascade, greedy=greedy, processor=processor
        )
        return device, jax.tree.map(lambda x: x[0], sampled)

    return lax.scan(body, device, arange(steps))


def bucketed_steps(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    decisions: Decisions,
    burst: int,
    buckets: tuple[int, ...],
    processor: BatchProcessor | None,
) -> tuple[DeviceState, Sampled]:
    """For `step`, where only the device knows the size. It has no top tokens.

    It holds a program for each bucket, and runs the smallest that has room for the batch.
    """
    runs, is_burst = len(batch.row), decisions.steps > 1
    size = jnp.where(is_burst, count(batch.size > 0), count(batch.size))
    programs: list[tuple[Array, Program]] = []
    for smaller, bucket in itertools.pairwise([0, *(x for x in buckets if x <= runs)]):
        is_due = is_burst & (smaller < size) & (size <= bucket)
        decode = functools.partial(multi_step_decode, runs=bucket, steps=burst)
        if supports_cascade(config, bucket):
            shares = saves_enough(config, decisions)
            programs.append((is_due & shares, functools.partial(decode, cascade=True)))
            is_due &= ~shares
        programs.append((is_due, functools.partial(decode, cascade=False)))
    # Single steps have no choice of attention. Without drafts they are few, so none is small.
    sizes = (x for x in buckets if x >= runs or config.drafts)
    for smaller, bucket in itertools.pairwise([0, *sizes]):
        cascade = supports_cascade(config, min(runs, bucket))
        single = functools.partial(forward_and_sample, cascade=cascade)
        is_due = ~is_burst & (smaller < size) & (size <= bucket)
        # Few prompts are so short. The decode layout would read a row's KV again for each draft.
        decoding = bucket < buckets[-1] and not config.drafts
        programs.append((is_due, functools.partial(single, tokens=bucket, decoding=decoding)))

    def run(program: Program, carry: tuple[DeviceState, Sampled]) -> tuple[DeviceState, Sampled]:
        device, new = program(config, weights, carry[0], batch, processor=processor)
        new = new._replace(top_ids=new.top_ids[..., :0], top_logprobs=new.top_logprobs[..., :0])
        return device, jax.tree.map(lambda x, y: x.at[: len(y), : y.shape[1]].set(y), carry[1], new)

    carry = device, _nothing_sampled(max(burst, 1 + config.drafts), runs)
    for is_due, program in programs:
        carry = when(is_due, functools.partial(run, program), carry)
    return carry


def _nothing_sampled(results: int, runs: int) -> Sampled:
    zero, top = zeros(results, runs), zeros(results, runs, 0)
    progress = RunProgress(zero, zero + NO_TOKEN, zero, zero, zero)
    return Sampled(progress, zero.astype(jnp.float32), top, top.astype(jnp.float32))
