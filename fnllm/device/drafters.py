"""The built-in drafters. A draft can change the speed, and never a result."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import Int, arange, assign, mask_index, up_to_last
from fnllm.device import forward, sampling
from fnllm.device.forward import DRAFT
from fnllm.device.state import DeviceConfig, DeviceRows, DeviceState, Drafter
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.weight_spec import Weights
from fnllm.scheduler.plan import Batch
from fnllm_kernels import Ragged

ByRun = Int32[Array, " runs"]


def ngram(shortest: int = 2, longest: int = 4, reach: int = 16384) -> Drafter:
    """Finds a row's last tokens earlier in it, and drafts what followed them there.

    It takes the longest match and then the latest, among the last `reach` tokens.
    """

    def distance(sequences: DeviceRows, row: Int) -> Int:
        """How far back the match is, or 0."""
        length, size = sequences.length[row], min(reach, sequences.tokens.shape[1])
        start = jnp.maximum(length - size, 0)
        tokens = lax.dynamic_slice(sequences.tokens, (row, start), (1, size))[0]
        place, last = arange(size), length - 1 - start
        matches, matched = place < last, 0 * place
        for back in range(longest):
            matches &= (place >= back) & (jnp.roll(tokens, back) == tokens[last - back])
            matched += matches
        best = jnp.max(matched * size + place)
        return (best >= shortest * size) * (last - best % size)

    def distances(sequences: DeviceRows, row: ByRun) -> ByRun:
        return jax.vmap(distance, in_axes=(None, 0))(sequences, row)

    def offer(config: DeviceConfig, device: DeviceState, row: ByRun) -> ByRun:
        return (distances(device.sequences, row) > 0) * jnp.int32(config.drafts)

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        batch: Batch,
        runs: int,
        greedy: bool,
    ) -> DeviceState:
        sequences, (row, live) = device.sequences, forward.live_rows(device, batch, runs)
        back, length = distances(sequences, row), sequences.length[row]
        drafts, step = (live & (back > 0)) * batch.drafts[:runs], arange(config.drafts)[:, None]
        # A match that runs into the present repeats.
        tokens = sequences.tokens[row, length - back + step % jnp.maximum(back, 1)]
        return write_drafts(device, step < drafts, row, step, tokens)

    return Drafter(offer, propose)


def draft_model() -> Drafter:
    """Decodes with a second model, under the request's own options and random numbers.

    The forward pass runs that model over every batch too, so its cache is always whole.
    """

    def offer(config: DeviceConfig, device: DeviceState, row: ByRun) -> ByRun:
        return jnp.full_like(row, config.drafts)

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        batch: Batch,
        runs: int,
        greedy: bool,
    ) -> DeviceState:
        sequences, (row, live) = device.sequences, forward.live_rows(device, batch, runs)
        model, params = config.model_layouts[DRAFT].model, forward.weights_of(DRAFT, weights)

        def guess(device: DeviceState, step: Int) -> tuple[DeviceState, None]:
            due = live & (step < batch.drafts[:runs])
            size = due.astype(jnp.int32)
            # The first guess brings the stored state up to date. The others leave it there.
            keep = size * (step == 0) * sequences.accepted[row]
            ragged = Ragged(row, sequences.computed[row] + step, size)
            guessing = ForwardBatch(ragged, keep + size * step, keep, decoding=True)
            device, hidden = forward.run_model(config, DRAFT, weights, device, guessing, len(row))
            states = hidden[jnp.cumsum(size) - 1]
            logits = transformer.logits(model, config.backend, params, states, up_to_last(due))
            token = sampling.choose(config, device, logits, due, row, size * step, greedy).token
            return write_drafts(device, due, row, step, token), None

        return lax.scan(guess, forward.add_pages(device, batch), arange(config.drafts))[0]

    return Drafter(offer, propose)


NGRAM, DRAFT_MODEL = ngram(), draft_model()


def write_drafts(
    device: DeviceState, real: Bool[Array, "*n"], row: ByRun, step: Array, token: Array
) -> DeviceState:
    """Puts drafts behind their rows' known tokens."""
    sequences, row = device.sequences, mask_index(real, row)
    sequences = assign(sequences, (row, sequences.length[row] + step), tokens=token)
    drafts = sequences.drafts.at[row].add(1, mode="drop")
    return device._replace(sequences=sequences._replace(drafts=drafts))
