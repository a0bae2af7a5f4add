"""What passes between the stages of a pipeline, and how each keeps its account of the rows.

The first stage decides what a batch computes, and the later ones follow it. The last stage samples,
and the first hears of those tokens when their step is committed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from fnllm.arrays import arange, assign, count, mask_index, zeros
from fnllm.device import sample_history
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models import transformer
from fnllm.models.layers.layer import ResidualState
from fnllm.scheduler.plan import NO_TOKEN
from fnllm_kernels import Ragged


class BatchTokens(NamedTuple):
    """`replay` and `keep` are those of `ForwardBatch`."""

    runs: Ragged
    replay: Int32[Array, " runs"]
    keep: Int32[Array, " runs"]
    ids: Int32[Array, " tokens"]

    @property
    def certain(self) -> Int32[Array, " runs"]:
        """Each run's tokens that are no drafts."""
        return self.keep - self.replay


class Activations(NamedTuple):
    """What a stage sends to the next."""

    tokens: BatchTokens
    state: ResidualState
    layer_embeddings: tuple[Float[Array, "tokens size"], ...]  # Of the layers still to come.


def received_shapes(config: DeviceConfig, runs: int, tokens: int) -> Activations:
    """The `ShapeDtypeStruct`s of what this stage gets for a batch that is padded to those sizes."""
    model, per_layer = config.model, config.model.layers[0].embedding

    def blank() -> Activations:
        update, by_run = jnp.zeros((tokens, model.width), config.dtype), zeros(runs)
        state = transformer.without_update(model, update.astype(jnp.float32), update, update[0])
        batch = BatchTokens(Ragged(by_run, by_run, by_run), by_run, by_run, zeros(tokens))
        if not per_layer:
            return Activations(batch, state, ())
        left = len(model.whole.layers) - model.first_layer
        return Activations(
            batch, state, (jnp.zeros((tokens, per_layer.size), config.dtype),) * left
        )

    return jax.eval_shape(blank)


def advance(device: DeviceState, batch: BatchTokens) -> DeviceState:
    """On the first stage: counts a batch as computed, so that a prompt's next chunk can follow."""
    row, computed = (
        mask_index(batch.runs.size > 0, batch.runs.row),
        batch.runs.first + batch.certain,
    )
    sequences = assign(device.sequences, row, computed=computed, drafts=0, accepted=0)
    return device._replace(sequences=sequences)


def follow(device: DeviceState, batch: BatchTokens) -> DeviceState:
    """On a later stage: writes down the batch's tokens, and how many of them are drafts."""
    (row, _, size), flat = batch.runs, transformer.flatten(batch.runs, len(batch.ids))
    place = mask_index(arange(len(batch.ids)) < flat.live, flat.row), flat.position
    sequences = assign(device.sequences, place, tokens=batch.ids)
    sequences = assign(sequences, mask_index(size > 0, row), drafts=size - batch.certain)
    return device._replace(sequences=sequences)


def append_sampled(
    config: DeviceConfig,
    device: DeviceState,
    sampled: tuple[Int32[Array, " runs"], Int32[Array, "results runs"]],
) -> DeviceState:
    """On the first stage: gives rows the tokens that the last has sampled for them."""
    (row, token), sequences = sampled, device.sequences
    real, length = token != NO_TOKEN, sequences.length[row]
    place, new = (mask_index(real, row), length + arange(len(token))[:, None]), count(real, axis=0)
    lengths = {"length": length + new, "computed": length + new - 1, "accepted": new - 1}
    return device._replace(
        sequences=assign(assign(sequences, place, tokens=token), place[0][0], **lengths),
        history=device.history and sample_history.append(device.history, row, length, token),
    )
