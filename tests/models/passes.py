"""Sequences through the forward pass, with no engine."""

import functools

import jax
import numpy as np

import fnllm
from fnllm.arrays import OUT_OF_RANGE, ceil_div
from fnllm.device import encoder, forward, request_state, state
from fnllm.models import kv_layout, mesh, rope, transformer
from fnllm.models.layers import recurrent
from fnllm.models.layers.base import ForwardBatch
from fnllm.runtime.aot import ExecutableFactory
from fnllm.runtime.flat_buffer import pack
from fnllm.runtime.layerwise import LayerwiseExecutable
from fnllm.runtime.model_executables import buckets
from fnllm.scheduler import plan
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrival, encode_arrivals
from fnllm_kernels import Backend, Ragged, RecurrentRuns, storage_dtype

PAGE, PAGES, ROW = 16, 32, 1
BACKEND = Backend.NATIVE if jax.default_backend() == "cpu" else Backend.PORTABLE


def one(value):
    return np.array([value], np.int32)


class Sequence:
    """Has row 1 of tables that give it its own pages in every pool, in an arena of garbage."""

    def __init__(self, model, weights, max_drafts=0):
        dtype = weights["embedding"].dtype
        layout, (self.model_layout,) = kv_layout.arrange([model], PAGE, dtype, max_drafts)
        self.tables, sheets = [], layout.unit_sheets
        for depth in layout.depths:
            pages = sheets + depth * np.arange(PAGES, dtype=np.int32)
            self.tables.append(np.stack([0 * pages, pages]))
            sheets += ceil_div(depth * PAGES, layout.unit_sheets) * layout.unit_sheets
        parts, kv_heads, *rest = self.model_layout.sheet_shape
        shape = sheets, parts, model.devices * kv_heads, *rest
        self.arena = np.full(shape, np.nan, dtype).view(storage_dtype(dtype, BACKEND))
        self.weights, self.length = weights, 0

    def feed(self, ids, replay=0, keep=None):
        """The logits after each of `ids`. By default the state keeps them all."""
        runs = Ragged(one(ROW), one(self.length), one(len(ids)))
        batch = ForwardBatch(runs, one(replay), one(replay + len(ids) if keep is None else keep))
        args = self.weights, self.arena, tuple(self.tables), batch, np.array(ids, np.int32)
        run = _on_mesh if self.model_layout.model.mesh else run_model
        self.arena, logits = run(self.model_layout, *args)
        self.length += len(ids)
        return np.asarray(logits)[:, : self.model_layout.model.vocab_size]

    def commit_drafts(self, count):
        sheet = self.tables[-1][[ROW], 0]
        runs = RecurrentRuns(sheet, np.array([False]), one(count), one(0), one(count))
        self.arena = _commit_drafts(self.model_layout, self.weights, self.arena, runs)


class EncoderDecoder:
    """Two rows on a device, run by the engine's programs in steps of `tokens`."""

    def __init__(self, model, weights, max_model_len, tokens):
        dtype = weights["embedding"].dtype
        layout, model_layouts = kv_layout.arrange([model], PAGE, dtype)
        self.config = state.DeviceConfig(layout, model_layouts, dtype, BACKEND)
        pages = (2 * layout.most_pages(max_model_len, tokens)[0],) * 2
        self.sizes = SchedulerConfig(
            layout=layout,
            pages=pages,
            max_model_len=max_model_len,
            rows=2,
            max_num_seqs=2,
            token_budget=tokens,
        )
        self.weights, self.blank = (
            weights,
            jax.device_get(state.init(self.config, self.sizes, ((),))),
        )
        executable = functools.partial(LayerwiseExecutable, ExecutableFactory(jax.devices()[0], {}))
        build = functools.partial(forward.build_forward, self.config, tokens, False)
        self.forward = executable(build, weights, self.blank, pack(plan.no_batch(self.sizes)))
        self.source_buckets = buckets(max_model_len, smallest=32)

        @functools.cache
        def encoder_of(size):
            args = weights, self.blank, np.zeros(size, np.int32), np.int32(0), np.int32(0)
            return executable(functools.partial(encoder.build_encoder, self.config), *args)

        self._encoder_of = encoder_of

    def encode(self, device, source, row):
        ids = np.zeros(min(x for x in self.source_buckets if x >= len(source)), np.int32)
        ids[: len(source)] = source
        args = self.weights, device, ids, np.int32(row), np.int32(OUT_OF_RANGE)
        return self._encoder_of(len(ids))(*args)

    def start(self, sources, targets, seed=0, garbage=np.nan):
        """A device whose rows have shuffled pages of garbage, and are yet to be encoded."""
        pages = np.random.default_rng(seed).permutation(sum(self.sizes.pages)).astype(np.int32)
        tables = tuple(pages.reshape(2, 2, -1) * self.config.layout.depths[0])
        arena = np.full(self.blank.arena.shape, garbage, self.config.dtype)
        device = self.blank._replace(arena=arena.view(self.blank.arena.dtype), tables=tables)
        new = [
            Arrival(row, target, fnllm.SamplingParams(seed=0), len(target), source=source)
            for row, (source, target) in enumerate(zip(sources, targets, strict=True))
        ]
        return _add_requests(
            self.config, device, encode_arrivals(new, (), 2, 2 * self.sizes.max_model_len)
        )

    def logits(self, sources, targets, chunks=None, **memory):
        """After each token of each row. A step computes up to `chunks[row]` of a row's tokens."""
        device = self.start(sources, targets, **memory)
        for row, source in enumerate(sources):
            device = self.encode(device, source, row)
        lengths = np.array([*map(len, targets), 0][:2], np.int32)
        computed, found = 0 * lengths, ([], [])
        while (size := np.minimum(lengths - computed, chunks or self.sizes.token_budget)).any():
            batch = plan.no_batch(self.sizes)._replace(row=np.int32([0, 1]), size=np.int32(size))
            device = device._replace(sequences=device.sequences._replace(computed=computed))
            device, _, every, _ = self.forward(self.weights, device, pack(batch))
            scores = np.asarray(_logits(self.config.model, BACKEND, self.weights, every.states))
            for row, part in enumerate(np.split(scores, np.cumsum(size))[:2]):
                found[row].append(part[:, : self.config.model.vocab_size])
            computed = np.int32(computed + size)
        return [np.concatenate(parts) for parts in found[: len(targets)]]


def logprobs(model, weights, ids):
    every = jax.nn.log_softmax(Sequence(model, weights).feed(ids[:-1]))
    return np.asarray(every)[range(len(ids) - 1), ids[1:]]


_add_requests = jax.jit(request_state.add_requests, static_argnums=0)
_logits = jax.jit(transformer.logits, static_argnums=(0, 1))
_embed = jax.jit(transformer.embed, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=0)
def _commit_drafts(layout, weights, arena, runs):
    layers = zip(layout.model.layers, weights["layers"], layout.layer_slots, strict=True)
    states = [(x.mixer.recurrence, own, at.offset) for x, own, at in layers if "recurrence" in own]
    return recurrent.commit_drafts(states, arena, runs, layout.max_drafts, BACKEND)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _head(model, backend, weights, *state):
    hidden = transformer.final_norm(model, backend, weights, *state)
    return transformer.logits(model, backend, weights, hidden)


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(layout, *args):
    return mesh.shard_map(layout.model.mesh, functools.partial(run_model, layout))(*args)


def run_model(layout, weights, arena, tables, batch, ids):
    """The arena and the logits. Outside `jit`, layers of one kind compile once."""
    ropes = tuple(rope.table(x, PAGE * PAGES) for x in transformer.ropes(layout.model))
    metadata, state = _embed(layout, BACKEND, weights, arena, tables, ropes, batch, ids)
    layers = transformer.bind_layers(layout, BACKEND)
    arena, state = transformer.run_layers(layers, weights, tables, metadata, arena, state)
    return arena, _head(layout.model, BACKEND, weights, metadata.live, state)
