"""`forward` and `sample` at whichever of several sizes a plan needs, chosen on the device."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from fnllm.arrays import Int, count, zeros
from fnllm.device.compute import forward
from fnllm.device.decode import Sampled, sample
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models.spec import Weights
from fnllm.sampling.processing import Processor
from fnllm.scheduler.plan import NO_TOKEN, Batch, Progress


def bucketed_step(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    steps: Int,
    *,
    most_steps: int,
    sizes: tuple[int, ...],
    processor: Processor | None,
) -> tuple[DeviceState, Sampled]:
    """A plan of one step or a burst, without drafts. It reports no top tokens.

    Each size is a loop, and only one of them makes trips.
    """

    def due(step: Int | int) -> Batch:
        return batch._replace(size=jnp.where(steps > 1, batch.size > step, batch.size))

    def one(
        size: int, step: Int, carry: tuple[DeviceState, Sampled]
    ) -> tuple[DeviceState, Sampled]:
        decoding = size <= len(batch.row) and size < sizes[-1]  # Few prompts come to such a size.
        device, last, _ = forward(config, weights, carry[0], due(step), size, decoding)
        device, new = sample(config, weights, device, last, processor=processor)
        new = new._replace(top_ids=new.top_ids[..., :0], top_logprobs=new.top_logprobs[..., :0])
        return device, jax.tree.map(lambda x, y: x.at[step, : y.shape[1]].set(y[0]), carry[1], new)

    tokens, carry = count(due(0).size), (device, _nothing(most_steps, len(batch.row)))
    for smaller, size in itertools.pairwise((0, *sizes)):
        trips = steps * ((smaller < tokens) & (tokens <= size))
        carry = lax.fori_loop(jnp.int32(0), trips, functools.partial(one, size), carry)
    return carry


def _nothing(steps: int, runs: int) -> Sampled:
    zero, top = zeros(steps, runs), zeros(steps, runs, 0)
    progress = Progress(zero, zero + NO_TOKEN, zero, zero, zero)
    return Sampled(progress, zero.astype(jnp.float32), top, top.astype(jnp.float32))
