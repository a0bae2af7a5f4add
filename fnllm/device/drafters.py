"""How a drafter is run, and the built-in ones. A draft can change the speed, and never a result."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from fnllm.arrays import Int, arange, assign, count, exclusive_cumsum, mask_index, up_to_last, zeros
from fnllm.device import forward, ngram_search, sampling
from fnllm.device.forward import DRAFT, check_drafter_output
from fnllm.device.state import DeviceConfig, DeviceState, Drafter, Drafts, HiddenStates, offer_all
from fnllm.errors import InputError
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch, Hidden
from fnllm.models.weight_spec import Weights
from fnllm.scheduler.plan import NO_TOKEN, Batch
from fnllm_kernels import Ragged
from fnllm_kernels.persistent import MAX_TOKENS as MAX_PERSISTENT_TOKENS

ByRun = Int32[Array, " runs"]


def propose(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    batch: Batch,
    runs: int,
    greedy: bool,
) -> DeviceState:
    """Puts the drafter's guesses behind the known tokens of the first `runs` rows."""
    assert config.speculation
    runs = min(runs, config.speculation.budget)  # A step with more has no room for drafts.
    row, live = forward.live_rows(device, batch, runs)
    room, step = live * batch.drafts[:runs], arange(config.drafts)
    if len(config.model_layouts) > 1:
        device = forward.add_pages(device, batch)
    result = config.speculation.drafter.propose(config, weights, device, row, room, greedy)
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError("the drafter's propose must return both device and the drafts")
    device = forward.with_drafters_part(config, "propose", device, result[0])
    tokens = check_drafter_output("propose", result[1], (len(row), config.drafts))
    is_token = (tokens >= 0) & (tokens < config.model.vocab_size) & (step < room[:, None])
    drafts = count(jnp.cumsum(~is_token, axis=1) == 0, axis=1)
    device = _write(device, step < drafts[:, None], row[:, None], step, tokens)
    sequences = assign(device.sequences, mask_index(drafts > 0, row), drafts=drafts)
    return device._replace(sequences=sequences)


def ngram(shortest: int, least_chance: float) -> Drafter:
    """Finds a row's last tokens, at least `shortest`, and drafts what followed them there.

    It searches the row, and other samples of its prompt if the device has a history of those.
    The drafts end where the estimated chance of their acceptance falls to `least_chance`.
    """

    def guess(config: DeviceConfig, device: DeviceState, row: ByRun) -> Drafts:
        matches = jax.vmap(lambda x: ngram_search.find_matches(device, x, config.drafts))(row)
        tokens, chance = jax.vmap(lambda x: ngram_search.vote(x, shortest))(matches)
        return jnp.where(chance > least_chance, tokens, NO_TOKEN)

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        row: ByRun,
        room: ByRun,
        greedy: bool,
    ) -> tuple[DeviceState, Drafts]:
        return device, guess(config, device, row)

    def offer(config: DeviceConfig, device: DeviceState, row: ByRun) -> ByRun:
        return count(guess(config, device, row) != NO_TOKEN, axis=1)

    return Drafter(propose, offer)


def draft_model() -> Drafter:
    """Decodes with a second model, under the request's own options and random numbers.

    The forward pass runs that model over every batch too, so its cache is always whole.
    """

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        row: ByRun,
        room: ByRun,
        greedy: bool,
    ) -> tuple[DeviceState, Drafts]:
        sequences = device.sequences

        def guess(device: DeviceState, step: Int) -> tuple[DeviceState, ByRun]:
            size = (step < room).astype(jnp.int32)
            # The first guess brings the stored state up to date. The others leave it there.
            keep = size * (step == 0) * sequences.accepted[row]
            ragged = Ragged(row, sequences.computed[row] + step, size)
            guessing = ForwardBatch(ragged, keep + size * step, keep, decoding=True)
            device, hidden = forward.run_model(config, DRAFT, weights, device, guessing, len(row))
            states = hidden[jnp.cumsum(size) - 1]
            return _sample(config, weights, device, states, row, room, step, greedy)

        device, tokens = lax.scan(guess, device, arange(config.drafts))
        return device, tokens.T

    return Drafter(propose)


def multi_token_prediction() -> Drafter:
    """Decodes with the model's own head, a draft model that also takes hidden states.

    At a position it reads the token after, so it runs over each batch once that is sampled. Its
    state is its output at each row's last computed token, which gives the first draft.
    """

    def init(config: DeviceConfig, rows: int) -> Float[Array, "rows width"]:
        return jnp.zeros((rows, config.model.width), config.dtype)

    def run_head(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        hidden: HiddenStates,
        decoding: bool,
    ) -> tuple[DeviceState, Hidden]:
        (runs, states), none = hidden, zeros(len(hidden.runs.row))
        batch = ForwardBatch(runs, none, runs.size, decoding=decoding)
        return forward.run_model(config, DRAFT, weights, device, batch, len(states), states)

    def observe(
        config: DeviceConfig, weights: Weights, device: DeviceState, hidden: HiddenStates
    ) -> DeviceState:
        runs, decoding = hidden.runs, len(hidden.states) <= MAX_PERSISTENT_TOKENS
        device, states = run_head(config, weights, device, hidden, decoding)
        last = exclusive_cumsum(runs.size) + device.sequences.computed[runs.row] - 1 - runs.first
        kept = device.drafter.at[mask_index(runs.size > 0, runs.row)].set(states[last], mode="drop")
        return device._replace(drafter=kept)

    def propose(
        config: DeviceConfig,
        weights: Weights,
        device: DeviceState,
        row: ByRun,
        room: ByRun,
        greedy: bool,
    ) -> tuple[DeviceState, Drafts]:
        def guess(carry: tuple[DeviceState, Hidden], step: Int) -> tuple[tuple, ByRun]:
            (device, states), is_due = carry, step < room
            runs = Ragged(row, device.sequences.computed[row] + step - 1, is_due.astype(jnp.int32))
            packed = HiddenStates(runs, states[transformer.flatten(runs, len(row)).run])
            device, states = run_head(config, weights, device, packed, decoding=True)
            states = states[jnp.cumsum(runs.size) - 1]
            device, token = _sample(config, weights, device, states, row, room, step, greedy)
            return (device, states), token

        states, steps = device.drafter[row], arange(config.drafts)
        device, first = _sample(config, weights, device, states, row, room, steps[0], greedy)
        (device, _), later = lax.scan(guess, (device, states), steps[1:])
        return device, jnp.column_stack([first, later.T])

    return Drafter(propose, init=init, observe=observe)


NGRAM, DRAFT_MODEL, MTP = ngram(shortest=2, least_chance=0), draft_model(), multi_token_prediction()
# Among many samples nearly every token has a match, so the vote has to tell which are worth trying.
# It always asks for room: a step with no offer would begin a burst, in which no token is drafted.
NGRAM_WITH_HISTORY = ngram(shortest=1, least_chance=0.2)._replace(offer=offer_all)
BUILT_IN = NGRAM, NGRAM_WITH_HISTORY, DRAFT_MODEL, MTP


def _sample(
    config: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    states: Hidden,
    row: ByRun,
    room: ByRun,
    step: Int,
    greedy: bool,
) -> tuple[DeviceState, ByRun]:
    """Each row's draft of that number, which is written down for the next to read."""
    model, params = config.model_layouts[DRAFT].model, forward.weights_of(DRAFT, weights)
    due = step < room
    logits = transformer.logits(model, config.backend, params, states, up_to_last(due))
    token = sampling.choose(config, device, logits, due, row, due * step, greedy).token
    return _write(device, due, row, step, token), token


def _write(
    device: DeviceState, real: Bool[Array, "*n"], row: Array, step: Array, token: Array
) -> DeviceState:
    sequences, row = device.sequences, mask_index(real, row)
    sequences = assign(sequences, (row, sequences.length[row] + step), tokens=token)
    return device._replace(sequences=sequences)
