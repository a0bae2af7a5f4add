"""The built-in drafters. A draft can change the speed, and never a result."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm.arrays import Int, arange, assign, count, mask_index, up_to_last
from fnllm.device import forward, ngram_search, sampling
from fnllm.device.forward import DRAFT
from fnllm.device.state import DeviceConfig, DeviceState, Drafter
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.weight_spec import Weights
from fnllm.scheduler.plan import Batch
from fnllm_kernels import Ragged

ByRun = Int32[Array, " runs"]


def ngram(shortest: int, least_chance: float) -> Drafter:
    """Finds a row's last tokens, at least `shortest`, and drafts what followed them there.

    It searches the row, and other samples of its prompt if the device has a history of those.
    The drafts end where the estimated chance of their acceptance falls to `least_chance`.
    """

    def guess(config: DeviceConfig, device: DeviceState, row: ByRun) -> tuple[Array, ByRun]:
        """Each run's drafts, and how many of them are likely enough."""
        matches = jax.vmap(lambda x: ngram_search.find_matches(device, x, config.drafts))(row)
        tokens, chance = jax.vmap(lambda x: ngram_search.vote(x, shortest))(matches)
        return tokens.T, count(chance > least_chance, axis=1)

    def offer(config: DeviceConfig, device: DeviceState, row: ByRun) -> ByRun:
        return guess(config, device, row)[1]

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        batch: Batch,
        runs: int,
        greedy: bool,
    ) -> DeviceState:
        assert config.speculation
        runs = min(runs, config.speculation.budget)  # A step with more has no room for drafts.
        row, live = forward.live_rows(device, batch, runs)
        (tokens, likely), step = guess(config, device, row), arange(config.drafts)[:, None]
        drafts = live * jnp.minimum(likely, batch.drafts[:runs])
        return write_drafts(device, step < drafts, row, step, tokens)

    return Drafter(offer, propose)


def draft_model() -> Drafter:
    """Decodes with a second model, under the request's own options and random numbers.

    The forward pass runs that model over every batch too, so its cache is always whole.
    """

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

    return Drafter(offer_all, propose)


def offer_all(config: DeviceConfig, device: DeviceState, row: ByRun) -> ByRun:
    return jnp.full_like(row, config.drafts)


NGRAM, DRAFT_MODEL = ngram(shortest=2, least_chance=0), draft_model()
# Among many samples nearly every token has a match, so the vote has to tell which are worth trying.
# It always asks for room: a step with no offer would begin a burst, in which no token is drafted.
NGRAM_WITH_HISTORY = ngram(shortest=1, least_chance=0.2)._replace(offer=offer_all)


def write_drafts(
    device: DeviceState, real: Bool[Array, "*n"], row: ByRun, step: Array, token: Array
) -> DeviceState:
    """Puts drafts behind their rows' known tokens."""
    sequences, row = device.sequences, mask_index(real, row)
    sequences = assign(sequences, (row, sequences.length[row] + step), tokens=token)
    drafts = sequences.drafts.at[row].add(1, mode="drop")
    return device._replace(sequences=sequences._replace(drafts=drafts))
