"""Scores through the step's own kernels. The work follows the tokens, and not the padding."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from fnllm.arrays import (
    OUT_OF_RANGE,
    arange,
    compact_indices,
    count,
    exclusive_cumsum,
    first,
    in_chunks,
    mask_index,
    zeros,
)
from fnllm.config.static import Config
from fnllm.device import forward
from fnllm.device import state as device_state
from fnllm.device.sampling import HEAD_ROWS
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.weight_spec import Weights
from fnllm.scheduler.config import SchedulerConfig
from fnllm.training.inputs import Parameters
from fnllm.training.scores import ScoreInputs, Scores, score_tokens
from fnllm_kernels import Ragged
from fnllm_kernels.paging import Arena, Tables

Lengths = Int32[Array, " batch"]
Hidden = Float[Array, "batch length width"]


def scores(
    config: Config, with_entropy: bool, given: Parameters, targets: ScoreInputs, lengths: Lengths
) -> Scores:
    static, weights, mask = config.device, given.rounded(config), targets.mask
    hidden = _hidden_states(config, weights, targets.tokens, lengths)
    wanted = compact_indices(mask_index(mask.ravel(), arange(mask.size)), mask.size)

    def tile(items: Int32[Array, " n"], results: tuple[Array, ...]) -> tuple[Array, ...]:
        place = wanted.at[items].get(mode="fill", fill_value=OUT_OF_RANGE)
        (index, position), real = jnp.divmod(place, mask.shape[1]), place != OUT_OF_RANGE
        tokens = hidden[index, position - 1], index, position, count(real)
        new = score_tokens(static.model, static.backend, with_entropy, weights, targets, *tokens)
        return tuple(x.at[place].set(y, mode="drop") for x, y in zip(results, new, strict=True))

    empty: tuple[Array, ...] = (jnp.zeros(mask.size, jnp.float32),) * 2
    logprob, entropy = in_chunks(count(mask), min(HEAD_ROWS, mask.size), tile, empty)
    return Scores(logprob.reshape(mask.shape), entropy.reshape(mask.shape), hidden)


def _hidden_states(
    config: Config, weights: Weights, tokens: Int32[Array, "batch length"], lengths: Lengths
) -> Hidden:
    """The sequences pass end to end, a budget of tokens at a time."""
    static, sizes = config.device, config.scheduler
    device = device_state.init(static, sizes, device_state.rope_tables(static, sizes))
    sequences = device.sequences._replace(tokens=tokens)
    device = device._replace(tables=_tables(sizes), sequences=sequences)

    def one_pass(carry: tuple[Lengths, Arena, Hidden]) -> tuple[Lengths, Arena, Hidden]:
        computed, arena, hidden = carry
        row = first(computed < lengths) + arange(sizes.max_num_seqs)
        left = (lengths - computed).at[row].get(mode="fill", fill_value=0)
        size, row = jnp.clip(sizes.token_budget - exclusive_cumsum(left), 0, left), row % sizes.rows
        runs, none = Ragged(row, computed[row], size), zeros(sizes.max_num_seqs)
        batch = ForwardBatch(runs, replay=none, keep=size, lora_slot=none)
        args = weights, device._replace(arena=arena), batch, sizes.token_budget
        after, states = forward.run_model(static, forward.TARGET, *args)
        flat = transformer.flatten(runs, sizes.token_budget)
        place = mask_index(arange(sizes.token_budget) < flat.live, flat.row), flat.position
        bits = states.view(hidden.dtype)
        return computed.at[row].add(size), after.arena, hidden.at[place].set(bits, mode="drop")

    # In the arena's type, which is the one that a scatter is quick for.
    empty = jnp.zeros((*tokens.shape, static.model.width), device.arena.dtype)
    start = zeros(sizes.rows), device.arena, empty
    return lax.while_loop(lambda x: jnp.any(x[0] < lengths), one_pass, start)[2].view(static.dtype)


def _tables(sizes: SchedulerConfig) -> tuple[Tables, ...]:
    """Sequences take turns at the slots' pages, and a window goes round within a slot's."""
    layout, slot = sizes.layout, arange(sizes.rows)[:, None] % sizes.max_num_seqs

    def table(pool: int, pages: int) -> Tables:
        page = slot * pages + arange(sizes.max_pages) % pages
        return sum(sizes.first_units[:pool]) * layout.unit_sheets + page * layout.depths[pool]

    return tuple(
        table(*x) for x in enumerate(layout.most_pages(sizes.max_model_len, sizes.token_budget))
    )
