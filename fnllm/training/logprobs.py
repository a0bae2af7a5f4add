"""Logprobs whose value comes from the sampler's kernels, and whose gradient from plain JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32, PyTree

from fnllm import platforms
from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    ceil_div,
    compact_indices,
    count,
    exclusive_cumsum,
    first,
    in_chunks,
    indices_where,
    mask_index,
    up_to_last,
    zeros,
)
from fnllm.config.static import Config
from fnllm.device import forward
from fnllm.device import state as device_state
from fnllm.device.sampling import HEAD_ROWS, by_row
from fnllm.errors import InputError
from fnllm.models import transformer
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor, process
from fnllm.sampling.tensors import GREEDY_BELOW
from fnllm.scheduler.config import SchedulerConfig
from fnllm.training import arguments
from fnllm.training.arguments import Parameters
from fnllm.training.transform_barrier import without_transforms
from fnllm.validation import boolean, integer
from fnllm_kernels import Backend, Logits, Ragged, apply_temperature, log_sum_exp, token_logprobs
from fnllm_kernels.paging import Arena, Tables

Column = Float32[Array, " n"]
Indices = Int32[Array, " n"]
Lengths = Int32[Array, " batch"]
States = Float[Array, "batch length width"]

MAX_NUM_SEQS = 64  # Sequences in a pass. Each needs pages, and perhaps a recurrent state.
# Each tile of logits adds to the whole gradient of the head, so a tile should not be small.
GRADIENT_HEAD_ROWS = 1024


class ScoreInputs(NamedTuple):
    tokens: Int32[Array, "batch length"]
    mask: Bool[Array, "batch length"]
    temperature: Float32[Array, " batch"]
    processor: Processor | None


class Scores(NamedTuple):
    """Unspecified where they were not asked for."""

    logprob: Float32[Array, "batch length"]
    entropy: Float32[Array, "batch length"]
    hidden: States


def logprobs(
    model: Model,
    weights: Weights,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    logits_processor: Processor | None = None,
    adapter: lora_params.Tree | None = None,
    return_entropy: bool = False,
    return_hidden: bool = False,
    dtype: DTypeLike = "auto",
    max_num_batched_tokens: int | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
) -> Any:
    """Each token's logprob after those before it, with the sampler's bits. It is differentiable.

    Args:
      model: From `load`.
      weights: In any floating-point type. They are rounded to `dtype`.
      tokens: Token ids, [batch, length], padded on the right.
      mask: The tokens to score, by default all. The last of them ends its sequence.
      return_entropy: Also return the entropy of the distribution that each came from.
      return_hidden: Also return the final norm's output for every token of each sequence.
      max_num_batched_tokens: The tokens in one pass through the layers, forward or backward.

    The rest are as in `rollout`.

    Returns:
      float32 of the shape of `tokens`, with 0 outside `mask` and for each first token. With
      entropies or hidden states, a tuple in that order. See docs/training.md.
    """
    params = arguments.parameters(model, weights, adapter)
    if model.mesh:
        raise InputError(
            "logprobs needs a model that was loaded without a mesh; an Engine can score"
        )
    tokens = arguments.token_grid("tokens", tokens)
    (batch, length), mask = tokens.shape, arguments.mask("mask", mask, tokens.shape)
    used = mask[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
    tokens, known = arguments.in_vocabulary("tokens", tokens, used, model.vocab_size)
    temperature, allowed = arguments.temperatures(temperature, batch, least=GREEDY_BELOW)
    asked = True, boolean("return_entropy", return_entropy), boolean("return_hidden", return_hidden)

    if max_num_batched_tokens is None:
        max_num_batched_tokens = platforms.current().logprobs_batched_tokens
    budget = min(integer(1)("max_num_batched_tokens", max_num_batched_tokens), batch * length)
    config = arguments.config(
        params,
        model,
        dtype,
        length,
        rows=batch,
        # Enough to fill a pass if sequences are a quarter as long as they could be.
        max_num_seqs=min(1 + ceil_div(4 * budget, length), MAX_NUM_SEQS, batch),
        max_num_batched_tokens=budget,
        page_size=page_size,
        kernels=kernels,
    )
    targets = ScoreInputs(tokens, mask, temperature, arguments.processor(logits_processor))
    results = _logprobs(config, asked, params, targets, known & allowed)
    return results if len(results) > 1 else results[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logprobs(
    config: Config,
    asked: tuple[bool, ...],
    params: Parameters,
    targets: ScoreInputs,
    good: Bool[Array, " batch"],
) -> tuple[Array, ...]:
    model, lengths = config.device.model, up_to_last(targets.mask)
    position = arange(targets.mask.shape[1])
    # XLA would turn a division by a constant temperature into a product, with other bits.
    temperature = lax.optimization_barrier(lax.stop_gradient(targets.temperature))
    targets = targets._replace(mask=targets.mask & (position > 0), temperature=temperature)
    exact = functools.partial(_exact_scores, config, asked[1])
    logprob, entropy, hidden = _with_gradient_of(
        without_transforms(exact, params, targets, lengths),
        _differentiable_scores(config, asked[1], params.unrounded(model), targets),
    )
    hidden = jnp.where((position < lengths[:, None])[..., None], hidden, 0)
    if model.logit_gain != 1:  # The final norm has it folded in.
        hidden = (hidden.astype(jnp.float32) / model.logit_gain).astype(hidden.dtype)
    by_token = (jnp.where(targets.mask, x, 0) for x in (logprob, entropy))
    results = zip((*by_token, hidden), asked, strict=True)
    return tuple(jnp.where(good, x.T, jnp.nan).T for x, wanted in results if wanted)


@jax.custom_jvp
def _with_gradient_of(value: Scores, differentiable: Scores) -> Scores:
    """`value`, with the derivatives of `differentiable`, whose own value is never computed."""
    return value


@_with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Scores, Scores], tangents: tuple[Scores, Scores]) -> Any:
    return _with_gradient_of(*primals), tangents[1]


def _exact_scores(
    config: Config, with_entropy: bool, params: Parameters, targets: ScoreInputs, lengths: Lengths
) -> Scores:
    """Through the step's own kernels. The work follows the tokens, and not the padding."""
    static, weights, mask = config.device, params.rounded(config), targets.mask
    hidden = _exact_hidden_states(config, weights, targets.tokens, lengths)
    head = _head(static.model, static.backend, with_entropy, weights, targets)
    wanted = compact_indices(indices_where(mask.ravel()), mask.size)

    def tile(items: Indices, results: tuple[Array, ...]) -> tuple[Array, ...]:
        place = wanted.at[items].get(mode="fill", fill_value=OUT_OF_RANGE)
        (index, position), real = jnp.divmod(place, mask.shape[1]), place != OUT_OF_RANGE
        new = head(hidden[index, position - 1], index, position, count(real))
        return tuple(x.at[place].set(y, mode="drop") for x, y in zip(results, new, strict=True))

    empty: tuple[Array, ...] = (jnp.zeros(mask.size, jnp.float32),) * 2
    logprob, entropy = in_chunks(count(mask), min(HEAD_ROWS, mask.size), tile, empty)
    return Scores(logprob.reshape(mask.shape), entropy.reshape(mask.shape), hidden)


def _differentiable_scores(
    config: Config, with_entropy: bool, weights: Weights, targets: ScoreInputs
) -> Scores:
    """In plain JAX. Memory follows one pass, and not the batch."""
    static, (batch, length) = config.device, targets.tokens.shape
    layers = functools.partial(
        transformer.uncached_forward, static.model_layouts[0], static.dtype, weights
    )
    head = _head(static.model, Backend.DIFFERENTIABLE, with_entropy, weights, targets)
    stand_in = jnp.argmax(targets.mask.ravel()).astype(jnp.int32)

    def one_pass(index: Int32[Array, " sequences"]) -> Scores:
        hidden = jax.vmap(layers)(targets.tokens[index])

        def tile(place: Indices) -> tuple[Array, Array]:
            which, position = jnp.divmod(place, length)
            # A processor may fail where no token is sampled, and 0 times NaN would spread.
            scored = targets.mask[index[which], position]
            at = jnp.where(scored, index[which] * length + position, stand_in)
            return head(hidden[which, position - 1], *jnp.divmod(at, length))

        by_token = _in_pieces(tile, len(index) * length, GRADIENT_HEAD_ROWS)
        return Scores(*(x.reshape(-1, length) for x in by_token), hidden)  # type: ignore[call-arg]

    # Each sequence of a pass would have a copy of the experts that it uses.
    has_experts = any(x.expert_parameters for x in static.model.costs)
    per_pass = 1 if has_experts else max(config.scheduler.token_budget // length, 1)
    return _in_pieces(one_pass, batch, per_pass)


def _head(
    model: Model, backend: Backend, with_entropy: bool, weights: Weights, targets: ScoreInputs
) -> Callable[..., tuple[Column, Column]]:
    """Gives the logprobs and entropies of some tokens, from the states of those before them."""
    apply_processor = functools.partial(process, targets.processor, model.vocab_size)

    def score_rows(logits: Logits, index: Indices, position: Indices) -> tuple[Column, Column]:
        logits = apply_processor(logits, targets.tokens[index], position, index)
        logits = apply_temperature(logits, targets.temperature[index], backend=backend)
        token = targets.tokens[index, position]
        logprob = token_logprobs(logits, token, backend=backend).logprob
        return logprob, _entropy(backend, logits) if with_entropy else jnp.zeros_like(logprob)

    def score(
        before: Float[Array, "n width"], index: Indices, position: Indices, live: Int | None = None
    ) -> tuple[Column, Column]:
        logits = transformer.logits(model, backend, weights, before, live)
        return by_row(backend, score_rows, live, logits, index, position)

    return score


def _entropy(backend: Backend, logits: Logits) -> Column:
    logprobs = logits - log_sum_exp(logits, backend=backend)[:, None]
    return -jnp.sum(jnp.exp(logprobs) * jnp.where(logprobs == -jnp.inf, 0, logprobs), axis=1)


def _exact_hidden_states(
    config: Config, weights: Weights, tokens: Int32[Array, "batch length"], lengths: Lengths
) -> States:
    """The sequences pass end to end, a budget of tokens at a time."""
    static, sizes = config.device, config.scheduler
    device = device_state.init(static, sizes, device_state.rope_tables(static, sizes))
    sequences = device.sequences._replace(tokens=tokens)
    device = device._replace(tables=_page_tables(sizes), sequences=sequences)

    def one_pass(carry: tuple[Lengths, Arena, States]) -> tuple[Lengths, Arena, States]:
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


def _page_tables(sizes: SchedulerConfig) -> tuple[Tables, ...]:
    """Sequences take turns at the slots' pages, and a window goes round within a slot's."""
    layout, slot = sizes.layout, arange(sizes.rows)[:, None] % sizes.max_num_seqs

    def table(pool: int, pages: int) -> Tables:
        page = slot * pages + arange(sizes.max_pages) % pages
        return sum(sizes.first_units[:pool]) * layout.unit_sheets + page * layout.depths[pool]

    most_pages = layout.most_pages(sizes.max_model_len, sizes.token_budget)
    return tuple(table(pool, pages) for pool, pages in enumerate(most_pages))


def _in_pieces(fn: Callable[[Indices], PyTree], total: int, most: int) -> PyTree:
    """`fn(arange(total))`, in equal pieces that the backward pass computes again one by one."""
    pieces = ceil_div(total, most)
    items = jnp.minimum(arange(pieces * ceil_div(total, pieces)), total - 1).reshape(pieces, -1)
    results = lax.map(jax.checkpoint(fn), items)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], results)
