"""Finds a row's last tokens in itself and in related samples, and votes on what follows them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from fnllm.arrays import Int, arange, count
from fnllm.device.state import DeviceState
from fnllm.scheduler.plan import NO_TOKEN

LONGEST_MATCH = 4
OWN_WINDOW = 16384  # The tokens that are searched in the row itself,
RELATED_WINDOW = 1024  # and in each related sample, around the row's own position.
# The votes for a token that no match predicts, where a match of n tokens has n² votes. With this
# number, a draft's share of the votes was near its acceptance rate in rollouts of SmolLM2.
UNSEEN_VOTES = 8


class Matches(NamedTuple):
    """The best match in each sequence that was searched."""

    size: Int32[Array, " sequences"]  # In tokens.
    following: Int32[Array, "sequences drafts"]  # `NO_TOKEN` after the sequence's end.


def find_matches(device: DeviceState, row: Int, drafts: int) -> Matches:
    """In the row itself, and then in each related sample."""
    rows, steps = device.sequences, arange(drafts)
    length, back = rows.length[row], arange(LONGEST_MATCH)
    suffix = jnp.where(back < length, rows.tokens[row, length - 1 - back], NO_TOKEN)
    search = functools.partial(_best_match, suffix, length)

    size, after = search(rows.tokens, OWN_WINDOW, 0, row, length)
    # A match that runs into the present repeats.
    own = Matches(
        size[None], rows.tokens[row, after + steps % jnp.maximum(length - after, 1)][None]
    )
    if not device.history:
        return own

    samples, index = device.history.samples, device.history.related[row]
    end = samples.length.at[index].get(mode="fill", fill_value=0)
    # Only their outputs count, since the row has the same prompt.
    in_output = functools.partial(search, samples.tokens, RELATED_WINDOW, rows.prompt_length[row])
    size, after = jax.vmap(in_output)(index, end)
    position = after[:, None] + steps
    tokens = jnp.where(position < end[:, None], samples.tokens[index[:, None], position], NO_TOKEN)
    return jax.tree.map(lambda *x: jnp.concatenate(x), own, Matches(size, tokens))


def vote(
    matches: Matches, shortest: int
) -> tuple[Int32[Array, " drafts"], Float32[Array, " drafts"]]:
    """The likeliest continuation, and an estimate of the chance that it holds up to each token."""
    size, tokens = matches.size[:, None], matches.following
    votes = (size >= shortest) * (tokens != NO_TOKEN) * (size + arange(tokens.shape[1])) ** 2
    # By two matches and a draft. A match votes on a draft if it agreed on all those before.
    differs = tokens[:, None] != tokens
    differences = jnp.cumsum(differs, axis=2, dtype=jnp.int32)
    in_favour, cast = (count((differences == x) * votes, axis=1) for x in (0, differs))
    chance = jnp.cumprod(in_favour.astype(jnp.float32) / (cast + UNSEEN_VOTES), axis=1)
    best = jnp.argmax(chance.sum(axis=1))
    return tokens[best], chance[best]


def _best_match(
    suffix: Int32[Array, " longest"],
    length: Int,
    table: Int32[Array, "sequences max_model_len"],
    window: int,
    first: Int | int,
    index: Int,
    end: Int,
) -> tuple[Int, Int]:
    """Searches one sequence for a row's `suffix`, which has the row's last token first.

    Returns the size of the longest match, and the position after it, from `first` up to `end`.
    Among equals it takes the nearest to `length`, the row's own position.
    """
    window = min(window, table.shape[1])
    start = jnp.maximum(jnp.minimum(length + window // 2, end) - window, 0)
    tokens, place = lax.dynamic_slice(table, (index, start), (1, window))[0], arange(window)
    after = start + place + 1
    matches, size = (first <= after) & (after < end), 0 * place
    for back, token in enumerate(suffix):
        matches &= (place >= back) & (jnp.roll(tokens, back) == token)
        size += matches
    # One maximum finds the size, the distance and the side. An argmax is far slower on a CPU.
    span, offset = 2 * table.shape[1] + 2, after - length
    best = jnp.max(size * span + span - 1 - 2 * abs(offset) - (offset < 0))
    distance, is_before = divmod(span - 1 - best % span, 2)
    return best // span, length + jnp.where(is_before, -distance, distance)
