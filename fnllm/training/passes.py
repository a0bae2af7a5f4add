"""The loops over a batch's passes, forward and backward. Only one pass's activations exist."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, PyTree

from fnllm.arrays import Int, arange, count, in_chunks, mask_index, pick
from fnllm.models import transformer
from fnllm.models.hooks import HookArrays
from fnllm.models.layers.base import Hidden
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor
from fnllm.training import packing
from fnllm.training.hidden_states import PassConfig, embed, hidden_states
from fnllm.training.packing import PackedPass, PlaceList, Sequences
from fnllm.training.scoring import Head, Scores, ScoringConfig, Targets, score
from fnllm_kernels import Backend

Carry = TypeVar("Carry")
Places = Int32[Array, " n"]
Range = tuple[Int, Int]  # Of sequences.

_OUTSIDE_THE_PASS = "embedding", "head", "score"


@dataclasses.dataclass(frozen=True)
class LogprobsConfig:
    passes: PassConfig
    scoring: ScoringConfig
    dtype: np.dtype
    head_rows: int
    with_hidden: bool
    mesh: jax.sharding.Mesh | None  # For data parallelism.
    with_logprobs: bool = True


class Trainable(NamedTuple):
    """All that can be differentiated, by where it is used."""

    embedding: Float[Array, "vocab width"] | None  # None if the head's matrix serves.
    layers: Weights  # With the final norm, any further embeddings, and an adapter's slots.
    head: Head
    hooks: tuple[HookArrays, ...]

    @staticmethod
    def of(
        model: Model, weights: Weights, processor: Processor | None, hooks: tuple[HookArrays, ...]
    ) -> "Trainable":
        layers = {name: x for name, x in weights.items() if name not in _OUTSIDE_THE_PASS}
        embedding = None if model.tied_head else weights["embedding"]
        return Trainable(embedding, layers, Head(weights[model.head_name], processor), hooks)

    def weights(self, model: Model) -> Weights:
        return self.layers | {"embedding": self.embedding} | {model.head_name: self.head.matrix}


class ScoringBatch(NamedTuple):
    tokens: Int32[Array, "batch length"]
    temperature: Float32[Array, " batch"]
    candidates: Int32[Array, "places candidates"] | None
    sequences: Sequences

    def targets(self, place: Places) -> Targets:
        length, tokens = self.tokens.shape[1], self.tokens.ravel()
        row, position = place // length, self.sequences.position[place]
        sequence = tokens[(place - position)[:, None] + arange(length)]
        candidates = pick(self.candidates, place)
        return Targets(tokens[place], sequence, position, row, self.temperature[row], candidates)


class Progress(NamedTuple):
    """The carry of `backward`. Scores and cotangents have a row for each token of the batch."""

    scores: Scores
    cotangents: Scores
    gradient: PyTree[Trainable]  # In float32, with None for each leaf that is not differentiated.


def blank_scores(config: LogprobsConfig, batch: ScoringBatch) -> Scores:
    def blank(is_wanted: object, *shape: int) -> Array | None:
        return jnp.zeros((batch.tokens.size, *shape), jnp.float32) if is_wanted else None

    candidates = 0 if batch.candidates is None else batch.candidates.shape[1]
    return Scores(
        logprob=blank(config.with_logprobs),
        entropy=blank(config.scoring.with_entropy),
        hidden=blank(config.with_hidden or config.passes.readings, config.passes.state_size),
        candidates=blank(candidates, candidates),
        top_ids=blank(config.scoring.top, config.scoring.top),
        top_logprobs=blank(config.scoring.top, config.scoring.top),
    )


def forward(
    config: LogprobsConfig, params: Trainable, batch: ScoringBatch, own: Range, differentiable: bool
) -> Scores:
    """The scores of a range of sequences. `differentiable` allows forward mode."""

    def one_pass(this: PackedPass, scores: Scores) -> Scores:
        ids = batch.tokens.ravel()[this.places]
        embedded = embed(config.passes, params.weights(config.passes.model), ids, config.dtype)
        hooks = params.hooks, this.places // batch.tokens.shape[1]
        args = config.passes, this, params.layers, ids, embedded
        hidden = hidden_states(*args, *hooks, differentiable)
        return _write_scores(config, params.head, batch, this, hidden, scores, differentiable)

    return _fold_passes(config, batch, own, one_pass, blank_scores(config, batch))


def backward(
    config: LogprobsConfig,
    params: Trainable,
    batch: ScoringBatch,
    own: Range,
    start: Progress,
    loss_gradient: Callable[[Scores], Scores] | None = None,
) -> Progress:
    """Adds to the gradient. Each pass goes forward and then at once backward.

    With `loss_gradient`, a pass first writes its scores, and takes its cotangents from those.
    """

    def one_pass(this: PackedPass, progress: Progress) -> Progress:
        (scores, cotangents, total), ids = progress, batch.tokens.ravel()[this.places]
        embedded = embed(config.passes, params.weights(config.passes.model), ids, config.dtype)

        def layers(own: tuple[Weights, tuple[HookArrays, ...]], embedded: Hidden) -> Hidden:
            (weights, hooks), row = own, this.places // batch.tokens.shape[1]
            return hidden_states(config.passes, this, weights, ids, embedded, hooks, row, True)

        own, own_total = ((x.layers, x.hooks) for x in (params, total))
        hidden, pull_back = _vjp(layers, own, embedded, own_total)
        if loss_gradient:
            scores = _write_scores(config, params.head, batch, this, hidden, scores, True)
            new = loss_gradient(scores)
            cotangents = within(batch, (this.first, this.stop), new, cotangents)
        args = batch, this, hidden, scores.logprob, cotangents, total.head
        head, cotangent = _head_backward(config, params.head, *args)
        (layers_total, hooks), cotangent = pull_back(cotangent.astype(hidden.dtype))
        total = total._replace(layers=layers_total, head=head, hooks=hooks)
        return Progress(scores, cotangents, _embedding_backward(config, ids, cotangent, total))

    return _fold_passes(config, batch, own, one_pass, start)


def within(batch: ScoringBatch, own: Range, inside: Scores, outside: Scores) -> Scores:
    """`inside` at the places of a range of sequences, and `outside` elsewhere."""
    is_inside = (own[0] <= batch.sequences.number) & (batch.sequences.number < own[1])

    def select(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_inside, range(1, x.ndim)), x, y)

    return jax.tree.map(select, inside, outside)


def _fold_passes(
    config: LogprobsConfig,
    batch: ScoringBatch,
    own: Range,
    fn: Callable[[PackedPass, Carry], Carry],
    carry: Carry,
) -> Carry:
    def advance(state: tuple[Int, Carry]) -> tuple[Int, Carry]:
        this = packing.next_pass(config.passes.sizes, batch.sequences, state[0], own[1])
        return this.stop, fn(this, state[1])

    return lax.while_loop(lambda state: state[0] < own[1], advance, (own[0], carry))[1]


class _Chunk(NamedTuple):
    """Items of a `PlaceList`. Padding repeats the first, since a processor may fail elsewhere."""

    place: Places
    is_real: Array
    state: Places  # In the pass, the hidden state that each item needs.


def _fold_chunks(
    config: LogprobsConfig,
    batch: ScoringBatch,
    this: PackedPass,
    fn: Callable[[_Chunk, Carry], Carry],
    carry: Carry,
    *,
    scored: bool,
) -> Carry:
    """Over the pass's scored tokens, which need the state before their own, or over all."""
    sequences, sizes = batch.sequences, config.passes.sizes
    listed: PlaceList = sequences.scored if scored else sequences.used
    first, stop = listed.starts[this.first], listed.starts[this.stop]

    def visit(items: Places, carry: Carry) -> Carry:
        is_real = first + items < stop
        place = listed.places[first + is_real * items]
        position = sequences.position[place] - scored
        state = this.index_of(sequences.number[place], position, sizes.page_size)
        return fn(_Chunk(place, is_real, state), carry)

    return in_chunks(stop - first, config.head_rows if scored else sizes.tokens, visit, carry)


@jax.named_scope("scores")
def _write_scores(
    config: LogprobsConfig,
    head: Head,
    batch: ScoringBatch,
    this: PackedPass,
    hidden: Hidden,
    scores: Scores,
    differentiable: bool,
) -> Scores:
    def write(chunk: _Chunk, every: PyTree, new: PyTree) -> PyTree:
        place = mask_index(chunk.is_real, chunk.place)
        return jax.tree.map(lambda x, y: x.at[place].set(y, mode="drop"), every, new)

    def write_logprobs(chunk: _Chunk, scores: Scores) -> Scores:
        args = (
            _head_input(config, hidden[chunk.state]),
            batch.targets(chunk.place),
            count(chunk.is_real),
        )
        return write(chunk, scores, score(config.scoring, head, *args, differentiable))

    def write_states(chunk: _Chunk, states: Array) -> Array:
        return write(chunk, states, hidden[chunk.state].astype(jnp.float32))

    fold, states = functools.partial(_fold_chunks, config, batch, this), scores.hidden
    states = None if states is None else fold(write_states, states, scored=False)
    if config.with_logprobs:
        scores = fold(write_logprobs, scores._replace(hidden=None), scored=True)
    return scores._replace(hidden=states)


@jax.named_scope("head_backward")
def _head_backward(
    config: LogprobsConfig,
    head: Head,
    batch: ScoringBatch,
    this: PackedPass,
    hidden: Hidden,
    logprob: Float32[Array, " places"] | None,
    cotangents: Scores,
    total: Head,
) -> tuple[Head, Float32[Array, "tokens width"]]:
    """`total` with this pass's gradient added, and the cotangent of `hidden`."""

    def read(chunk: _Chunk, every: PyTree) -> PyTree:
        place = mask_index(chunk.is_real, chunk.place)
        return jax.tree.map(lambda x: x.at[place].get(mode="fill", fill_value=0), every)

    def from_logprobs(chunk: _Chunk, carry: tuple[Head, Array]) -> tuple[Head, Array]:
        def scores(head: Head, before: Hidden) -> Scores:
            targets, live = batch.targets(chunk.place), count(chunk.is_real)
            known = pick(logprob, chunk.place)
            return score(
                config.scoring, head, _head_input(config, before), targets, live, True, known
            )

        _, pull_back = _vjp(scores, head, hidden[chunk.state], carry[0])
        total, found = pull_back(read(chunk, cotangents._replace(hidden=None)))
        return total, carry[1].at[chunk.state].add(found.astype(jnp.float32))

    def from_states(chunk: _Chunk, cotangent: Array) -> Array:
        return cotangent.at[chunk.state].add(read(chunk, cotangents.hidden))

    fold = functools.partial(_fold_chunks, config, batch, this)
    cotangent = jnp.zeros(hidden.shape, jnp.float32)
    if cotangents.hidden is not None:
        cotangent = fold(from_states, cotangent, scored=False)
    if not config.with_logprobs:
        return total, cotangent
    return fold(from_logprobs, (total, cotangent), scored=True)


def _head_input(config: LogprobsConfig, states: Float[Array, "n state_size"]) -> Hidden:
    return states[:, : config.passes.model.width].astype(config.dtype)


def _embedding_backward(
    config: LogprobsConfig, ids: Places, cotangent: Hidden, total: Trainable
) -> Trainable:
    """In float32, since a token may come thousands of times in a pass."""
    model = config.passes.model
    weights = total.weights(model)
    if (table := weights["embedding"]) is None:
        return total
    look_up = functools.partial(transformer.look_up, model, Backend.DIFFERENTIABLE)
    _, pull_back = jax.vjp(lambda x: look_up(x, ids, jnp.float32), table)
    table += pull_back(cotangent.astype(jnp.float32))[0]
    return Trainable.of(model, weights | {"embedding": table}, total.head.processor, total.hooks)


def _vjp(
    fn: Callable[[Carry, Hidden], PyTree], params: Carry, x: Hidden, total: Carry
) -> tuple[PyTree, Callable[[PyTree], tuple[Carry, Hidden]]]:
    """`jax.vjp` for the parameters that `total` has. Pulling back adds their gradient to it."""

    def each(fn: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        return jax.tree.map(fn, *trees, is_leaf=lambda leaf: leaf is None)

    def of_active(active: Carry, x: Hidden) -> PyTree:
        return fn(each(lambda own, other: other if own is None else own, active, params), x)

    def add(cotangent: PyTree) -> tuple[Carry, Hidden]:
        gradient, of_x = pull_back(cotangent)
        return jax.tree.map(lambda a, b: a + b.astype(jnp.float32), total, gradient), of_x

    active = each(lambda own, value: None if own is None else value, total, params)
    result, pull_back = jax.vjp(of_active, active, x)
    return result, add
