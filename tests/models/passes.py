"""Sequences through the forward pass, with no engine."""

import functools

import jax
import numpy as np

import fnllm
from fnllm.arrays import OUT_OF_RANGE
from fnllm.device import state
from fnllm.models import forward, mesh, placement, rope
from fnllm.runtime.aot import Executable
from fnllm.runtime.encoder_runner import EncoderRunner
from fnllm.runtime.flat_buffer import pack
from fnllm.runtime.layerwise import LayerwiseForward
from fnllm.scheduler import arrivals, plan
from fnllm.scheduler.config import SchedulerConfig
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
        parts, kv_heads, *rest = self.placement.sheet_shape
        shape = sheets, parts, model.devices * kv_heads, *rest
        self.arena = np.full(shape, np.nan, dtype).view(storage_dtype(dtype, BACKEND))
        self.weights, self.length = weights, 0

    def feed(self, ids, replay=0, keep=None):
        """The logits after each of `ids`. By default the state keeps them all."""
        runs = Ragged(one(ROW), one(self.length), one(len(ids)))
        turn = one(replay), one(replay + len(ids) if keep is None else keep)
        args = self.weights, self.arena, tuple(self.tables), runs, np.array(ids, np.int32), *turn
        run = _on_mesh if self.placement.model.mesh else through
        self.arena, logits = run(self.placement, *args)
        self.length += len(ids)
        return np.asarray(logits)[:, : self.placement.model.vocab_size]

    def fold(self, count):
        sheet = self.tables[-1][[ROW], 0]
        turns = Turns(sheet, np.array([False]), one(count), one(0), one(count))
        self.arena = _fold(self.placement, BACKEND, self.weights, self.arena, turns)


class EncoderDecoder:
    """Two rows on a device, run by the engine's programs in steps of `tokens`."""

    def __init__(self, model, weights, max_model_len, tokens):
        dtype = weights["embedding"].dtype
        layout, placements = placement.arrange([model], PAGE, dtype)
        self.config = state.DeviceConfig(layout, placements, dtype, BACKEND)
        pages = (2 * layout.most_pages(max_model_len, tokens)[0],) * 2
        self.sizes = SchedulerConfig(
            layout=layout, pages=pages, max_model_len=max_model_len, rows=2, slots=2, budget=tokens
        )
        self.weights, self.blank = (
            weights,
            jax.device_get(state.init(self.config, self.sizes, ((),))),
        )
        program = functools.partial(Executable, jax.devices()[0], {})
        self.encoding = EncoderRunner(program, self.config, max_model_len, weights, self.blank)
        batch = pack(plan.no_batch(self.sizes))
        self.forward = LayerwiseForward(program, self.config, tokens, weights, self.blank, batch)

    def start(self, sources, targets, seed=0, garbage=np.nan):
        """A device whose rows have shuffled pages of garbage, and are yet to be encoded."""
        pages = np.random.default_rng(seed).permutation(sum(self.sizes.pages)).astype(np.int32)
        tables = tuple(pages.reshape(2, 2, -1) * self.config.layout.depths[0])
        arena = np.full(self.blank.arena.shape, garbage, self.config.dtype)
        device = self.blank._replace(arena=arena.view(self.blank.arena.dtype), tables=tables)
        new = [
            arrivals.Arrival(row, target, fnllm.SamplingParams(seed=0), len(target), source=source)
            for row, (source, target) in enumerate(zip(sources, targets, strict=True))
        ]
        return _add_requests(device, arrivals.encode(new, (), 2, 2 * self.sizes.max_model_len))

    def logits(self, sources, targets, chunks=None, **memory):
        """After each token of each row. A step computes up to `chunks[row]` of a row's tokens."""
        device = self.start(sources, targets, **memory)
        for row, source in enumerate(sources):
            device = self.encoding(self.weights, device, source, row, OUT_OF_RANGE)
        lengths = np.array([*map(len, targets), 0][:2], np.int32)
        computed, found = 0 * lengths, ([], [])
        while (size := np.minimum(lengths - computed, chunks or self.sizes.budget)).any():
            batch = plan.no_batch(self.sizes)._replace(row=np.int32([0, 1]), size=np.int32(size))
            device = device._replace(sequences=device.sequences._replace(computed=computed))
            device, _, every = self.forward(self.weights, device, pack(batch))
            scores = np.asarray(_logits(self.config.model, BACKEND, self.weights, every.states))
            for row, part in enumerate(np.split(scores, np.cumsum(size))[:2]):
                found[row].append(part[:, : self.config.model.vocab_size])
            computed = np.int32(computed + size)
        return [np.concatenate(parts) for parts in found[: len(targets)]]


def logprobs(model, weights, ids):
    every = jax.nn.log_softmax(Sequence(model, weights).feed(ids[:-1]))
    return np.asarray(every)[range(len(ids) - 1), ids[1:]]


_add_requests = jax.jit(state.add_requests)
_logits = jax.jit(forward.logits, static_argnums=(0, 1))
_fold = jax.jit(forward.fold, static_argnums=(0, 1))
_embed = jax.jit(forward.embed, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _head(model, backend, weights, *stream):
    hidden = forward.final_norm(model, backend, weights, *stream)
    return forward.logits(model, backend, weights, hidden)


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(placed, *args):
    return mesh.on_each(placed.model.mesh, functools.partial(through, placed))(*args)


def through(placed, weights, arena, tables, *batch):
    """The arena and the logits. Outside `jit`, layers of one kind compile once."""
    static = placed.model, BACKEND, weights
    ropes = tuple(rope.table(x, PAGE * PAGES) for x in forward.ropes(placed.model))
    stream, context = _embed(*static, arena, tables, ropes, *batch)
    for (kind, place), own in zip(forward.stack(placed, BACKEND), weights["layers"], strict=True):
        stream = forward.layer(kind, own, place, tables[kind.pool], context, stream)
    return stream.arena, _head(*static, context.live, stream)
