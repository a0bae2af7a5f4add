"""`forward` and `sample` as one body, and the two loops that run it for a plan of several steps."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from fnllm.arrays import Int, arange, count, zeros
from fnllm.device.cascade import supports_cascade
from fnllm.device.forward import build_forward
from fnllm.device.sampling import Sampled, sample
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor
from fnllm.scheduler.plan import NO_TOKEN, Batch, RunProgress


def forward_and_sample(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    tokens: int,
    *,
    decoding: bool = False,
    cascade: bool = False,
    greedy: bool = False,
    processor: Processor | None = None,
) -> tuple[DeviceState, Sampled]:
    forward = build_forward(config, tokens, decoding, cascade=cascade)
    device, last, _ = forward(weights, device, batch)
    return sample(config, weights, device, last, greedy, processor)


def multi_step_decode(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    *,
    runs: int,
    steps: int,
    greedy: bool,
    cascade: bool,
) -> tuple[DeviceState, Sampled]:
    """For the Engine, which knows a plan's size. On a GPU this loop never waits for the host."""

    def body(device: DeviceState, step: Int) -> tuple[DeviceState, Sampled]:
        args = config, weights, device, _at_step(batch, step), runs
        device, sampled = forward_and_sample(*args, decoding=True, cascade=cascade, greedy=greedy)
        return device, jax.tree.map(lambda x: x[0], sampled)

    return lax.scan(body, device, arange(steps))


def bucketed_steps(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    steps: Int,
    max_steps: int,
    buckets: tuple[int, ...],
    processor: Processor | None,
) -> tuple[DeviceState, Sampled]:
    """For `step`, where only the device knows the size. It has no drafts and no top tokens.

    Each bucket has a loop, and only the smallest that holds the batch makes trips.
    """

    def due(step: Int) -> Batch:
        return batch._replace(size=jnp.where(steps > 1, _at_step(batch, step).size, batch.size))

    def body(
        bucket: int, step: Int, carry: tuple[DeviceState, Sampled]
    ) -> tuple[DeviceState, Sampled]:
        decoding = bucket <= len(batch.row) and bucket < buckets[-1]  # Few prompts are so short.
        args = config, weights, carry[0], due(step), bucket
        # Most rollouts draw several samples of each prompt.
        cascade = supports_cascade(config, min(bucket, len(batch.row)))
        device, new = forward_and_sample(
            *args, decoding=decoding, cascade=cascade, processor=processor
        )
        new = new._replace(top_ids=new.top_ids[..., :0], top_logprobs=new.top_logprobs[..., :0])
        return device, jax.tree.map(lambda x, y: x.at[step, : y.shape[1]].set(y[0]), carry[1], new)

    tokens, carry = count(due(zeros()).size), (device, _nothing_sampled(max_steps, len(batch.row)))
    for smaller, bucket in itertools.pairwise((0, *buckets)):
        trips = steps * ((smaller < tokens) & (tokens <= bucket))
        carry = lax.fori_loop(jnp.int32(0), trips, functools.partial(body, bucket), carry)
    return carry


def _at_step(batch: Batch, step: Int) -> Batch:
    """One token for each row that the plan has so many steps for."""
    return batch._replace(size=(batch.size > step).astype(jnp.int32))


def _nothing_sampled(steps: int, runs: int) -> Sampled:
    zero, top = zeros(steps, runs), zeros(steps, runs, 0)
    progress = RunProgress(zero, zero + NO_TOKEN, zero, zero, zero)
    return Sampled(progress, zero.astype(jnp.float32), top, top.astype(jnp.float32))
