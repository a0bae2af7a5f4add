"""One sequence through the forward pass, with no engine."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.models import forward, placement, rope
from fnllm_kernels import Backend, Ragged, Turns, storage_dtype

PAGE, PAGES, ROW = 16, 32, 1
BACKEND = Backend.PORTABLE


def one(value):
    return np.array([value], np.int32)


class Sequence:
    """Has row 1 of tables that give it its own pages in every pool, in an arena of garbage."""

    def __init__(self, model, weights, tape=0):
        dtype = weights["embedding"].dtype
        layout, (self.placement,) = placement.arrange([model], PAGE, dtype, tape)
        self.tables, sheets = [], 1
        for depth in layout.depths:
            pages = sheets + depth * np.arange(PAGES, dtype=np.int32)
            self.tables.append(np.stack([0 * pages, pages]))
            sheets += depth * PAGES
        shape = sheets, *self.placement.sheet_shape
        self.arena = jnp.full(shape, jnp.nan, dtype).view(storage_dtype(dtype, BACKEND))
        self.weights, self.length = weights, 0

    def feed(self, ids, replay=0, keep=None):
        """The logits after each of `ids`. By default the state keeps them all."""
        runs = Ragged(one(ROW), one(self.length), one(len(ids)))
        turn = one(replay), one(replay + len(ids) if keep is None else keep)
        args = self.weights, self.arena, tuple(self.tables), runs, np.array(ids, np.int32), *turn
        self.arena, logits = _feed(self.placement, *args)
        self.length += len(ids)
        return np.asarray(logits)[:, : self.placement.model.vocab_size]

    def fold(self, count):
        sheet = self.tables[-1][[ROW], 0]
        turns = Turns(sheet, np.array([False]), one(count), one(0), one(count))
        self.arena = _fold(self.placement, BACKEND, self.weights, self.arena, turns)


def logprobs(model, weights, ids):
    every = jax.nn.log_softmax(Sequence(model, weights).feed(ids[:-1]))
    return np.asarray(every)[range(len(ids) - 1), ids[1:]]


_fold = jax.jit(forward.fold, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=0)
def _feed(placed, weights, arena, tables, *batch):
    static = placed.model, BACKEND, weights
    ropes = tuple(jnp.array(rope.table(x, PAGE * PAGES)) for x in forward.ropes(placed.model))
    stream, context = forward.embed(*static, arena, tables, ropes, *batch)
    for (kind, place), own in zip(forward.stack(placed, BACKEND), weights["layers"], strict=True):
        stream = forward.layer(kind, own, place, tables[kind.pool], context, stream)
    return stream.arena, forward.logits(*static, forward.final_norm(*static, context.live, stream))
