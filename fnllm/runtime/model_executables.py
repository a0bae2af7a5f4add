"""The small fixed set of executables that run on the accelerator. Each is compiled on first use."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import PyTree

from fnllm import huge_pages, platforms
from fnllm.arrays import Int
from fnllm.cache.layout import Layout
from fnllm.config.static import Config
from fnllm.device import (
    drafters,
    page_copies,
    pipeline,
    pooling,
    request_state,
    sample_history,
    sampling,
)
from fnllm.device import state as device_state
from fnllm.device.cascade import supports_cascade
from fnllm.device.encoder import build_encoder
from fnllm.device.forward import build_forward, commit_drafts, observe
from fnllm.device.mask_inputs import mask_inputs
from fnllm.device.multi_step import multi_step_decode
from fnllm.device.stages import Stage
from fnllm.device.state import DeviceConfig, DeviceState, HiddenStates
from fnllm.models import mesh, rope
from fnllm.models.lora import lora_slots
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import global_shapes
from fnllm.runtime.aot import Compilable, Executable, ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.layerwise import LayerwiseExecutable, is_layerwise
from fnllm.runtime.scheduler_executables import QUICK_TO_RUN, encode, packed_batch
from fnllm.sampling.logits_processors import blank_masks
from fnllm.scheduler import plan
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrivals
from fnllm_kernels import Ragged
from fnllm_kernels.paging import Arena

# This pass counts the arena once for each kernel that updates it in place, and then recomputes
# small things in every layer to save the memory that it thinks is short. No bit depends on it.
_NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}
POOLED_AT_ONCE = 32


class ModelExecutables:
    """The dicts are keyed by padded sizes, and then by whether every row is simply greedy.

    The last key of a forward pass or a burst says whether it has cascade attention.
    """

    def __init__(self, config: Config) -> None:
        sizes, static, batch = config.scheduler, config.device, packed_batch(config.scheduler)
        self.place, platform = static.model.place, platforms.current()
        self.factory = factory = ExecutableFactory(self.place, _NO_REMATERIALIZATION)
        weights, *draft = (
            global_shapes(x.model, static.dtype, static.weight_format) for x in static.model_layouts
        )
        weights |= {"draft": draft[0]} if draft else {}
        if static.adapter_slots:
            model, rank, dtype = static.model, static.adapter_rank, static.dtype
            per_device = lora_slots.slot_shapes(model, static.adapter_slots, rank, dtype)
            slots = mesh.global_shapes(static.mesh, per_device)
            self.pad_adapter = lambda adapter: lora_slots.padded(adapter, model, rank, dtype)
            blank = self.pad_adapter(lora_slots.LoraWeights("", 0, None, {}))
            self.no_adapters = factory(lambda: jax.tree.map(jnp.zeros_like, per_device))
            self.load_adapter = factory(lora_slots.write, slots, np.int32(0), blank, donate=0)
            weights = lora_slots.attach(weights, slots)
        ropes = device_state.rope_tables(static, sizes, rope.table_shape)
        init = functools.partial(device_state.init, static, sizes)
        given = ropes, static.user.state_types(sizes.rows)
        self.init: Callable[[PyTree, PyTree], PyTree] = (whole := factory(init, *given))
        state, self.needed_at_start = whole.out_info, [whole]
        if platform.is_cpu and not static.mesh:
            rest = factory(lambda *args: init(*args)._replace(arena=None), *given)  # type: ignore[arg-type]
            arena = factory(buffer_callback(_clear, state.arena))
            self.init = lambda *args: rest(*args)._replace(arena=arena())
            self.needed_at_start = [rest, arena]

        def update(
            fn: Callable[..., DeviceState],
            example: Callable[[], PyTree],
            *more: PyTree,
            level: int = 1,
        ) -> Executable:
            """A stage that only moves data, which a CPU runs as fast when less optimised."""
            quick = QUICK_TO_RUN | {"xla_backend_optimization_level": level}
            args = state, jax.eval_shape(example), *more
            options = quick if platform.is_cpu else None
            return factory(functools.partial(fn, static), *args, donate=0, options=options)

        def with_weights(fn: Callable[..., PyTree], *args: PyTree, **keywords: int) -> Executable:
            bound = functools.partial(fn, static, **keywords)
            return factory(bound, weights, state, *args, donate=1)

        def hidden(runs: int, tokens: int) -> HiddenStates:
            states: PyTree = jax.ShapeDtypeStruct((tokens, static.model.width), static.dtype)
            return HiddenStates(Ragged(*[_integers(runs)] * 3), states)

        @functools.cache
        def received(tokens: int) -> pipeline.Activations | None:
            """The shapes of what a forward pass gets from the pipeline stage before it."""
            if static.model.is_first:
                return None
            return pipeline.received_shapes(static, min(tokens, sizes.runs), tokens)

        @functools.cache
        def forward(tokens: int, cascade: bool) -> Executable | LayerwiseExecutable:
            build = functools.partial(build_forward, static, tokens, False, cascade=cascade)
            if is_layerwise(static.backend):
                return LayerwiseExecutable(factory, build, weights, state, batch, received(tokens))
            return factory(build(), weights, state, batch, received(tokens), donate=1)

        @functools.cache
        def reading_forward(tokens: int, cascade: bool) -> LayerwiseExecutable:
            """By layer, so that one set of programs can read any layers, and holds only one's."""
            every = tuple(range(len(static.model.layers)))
            build = functools.partial(
                build_forward, static, tokens, False, cascade=cascade, readable=every
            )
            return LayerwiseExecutable(factory, build, weights, state, batch, received(tokens))

        @functools.cache
        def encoder(tokens: int) -> LayerwiseExecutable:
            args = weights, state, _integers(tokens), np.int32(0), np.int32(0)
            return LayerwiseExecutable(factory, functools.partial(build_encoder, static), *args)

        @functools.cache
        def pool(task: str) -> Executable:
            bound = functools.partial(_pool, static, task)
            return factory(bound, weights, _blank_pooled(static.model.width), np.int32(0))

        def cascades(runs: int) -> tuple[bool, ...]:
            return (False, True) if supports_cascade(static, runs) else (False,)

        self.forward, self.encoder, self.pool = forward, encoder, pool
        self.reading_forward, self.received = reading_forward, received
        self._is_first, self._is_last = static.model.is_first, static.model.is_last
        self.blank_pooled = functools.partial(_blank_pooled, static.model.width)
        self._tasks = ["embed"] * (not static.model.encoder)
        self._tasks += ["classify"] * bool(static.model.labels)
        nobody = encode(sizes, [], ())
        if not static.user.is_empty:
            nobody = nobody._replace(user_inputs=static.user.encode([], len(nobody.row)))
        arrivals = packed_arrivals(
            sample_history.with_prompt_keys(nobody, []) if static.history else nobody
        )
        self.add_requests = update(request_state.add_requests, lambda: arrivals, level=0)
        self.rows_at_once = platform.rows_started_at_once
        start = functools.partial(request_state.start_some_rows, n=self.rows_at_once)
        self.start_rows = update(start, lambda: pack(plan.no_new_rows(sizes)), np.int32(0))
        self.needed_at_start += self.add_requests, self.start_rows
        self.snapshot = update(request_state.copy_pages, lambda: plan.no_copies(sizes, sizes.runs))
        self.compact = update(
            request_state.compact, lambda: plan.no_copies(sizes, sizes.resized_pages)
        )
        if not self._is_last:
            by_result = jax.ShapeDtypeStruct((sizes.results, sizes.runs), jnp.int32)
            sampled = _integers(sizes.runs), by_result
            append = functools.partial(pipeline.append_sampled, static)
            self.append_sampled = factory(append, state, sampled, donate=0)
        self.commit_drafts = with_weights(commit_drafts, _integers(sizes.rows))

        self.copies_at_once, self.read, self.write = copies_at_once(static.layout), [], []
        for depth, count in zip(static.layout.depths, self.copies_at_once, strict=True):
            sheets = _integers(count)
            read = factory(functools.partial(page_copies.read, depth), state.arena, sheets)
            write = factory(page_copies.write, state.arena, sheets, read.out_info, donate=0)
            self.read.append(read)
            self.write.append(write)

        self.token_buckets = token_buckets(sizes.token_budget)
        self.source_buckets = buckets(sizes.max_model_len, smallest=32)
        self.burst_buckets = burst_buckets(sizes) if sizes.burst > 1 else ()
        self.draft_buckets = buckets(min(sizes.draft_budget, sizes.runs)) if sizes.drafts else ()
        runs, both = {x: min(x, sizes.runs) for x in self.token_buckets}, (True, False)
        self._forward_keys = [(x, cascade) for x, n in runs.items() for cascade in cascades(n)]
        self.sample_sizes = {x: (n, static.sampled_rows(n, x)) for x, n in runs.items()}
        samples = set(self.sample_sizes.values())
        self.blank_masks = functools.partial(blank_masks, sizes.rows, static.model.vocab_size)
        self.mask_inputs = factory(lambda *args: pack(mask_inputs(static, *args)), state, batch)
        self.sample = {
            (*size, greedy): with_weights(_packing(sampling.sample), hidden(*size), greedy=greedy)
            for size in samples
            for greedy in both
        }
        self.sample_masked = {
            n: with_weights(
                _packing(sampling.sample_masked),
                hidden(*n),
                jax.eval_shape(functools.partial(self.blank_masks, n[1])),
            )
            for n in samples
        }
        self.burst = {
            (n, x, cascade): with_weights(
                _packing(multi_step_decode),
                batch,
                runs=n,
                steps=sizes.burst,
                greedy=x,
                cascade=cascade,
            )
            for n in self.burst_buckets
            for x in both
            for cascade in cascades(n)
        }
        self.propose = {
            (n, x): with_weights(drafters.propose, batch, runs=n, greedy=x)
            for n in self.draft_buckets
            for x in both
        }
        self.observe = {
            x: with_weights(observe, hidden(n, x)) for x, n in runs.items() if static.observes
        }
        if static.speculation and static.speculation.drafter not in drafters.BUILT_IN:
            # A user's mistake must raise now. In mid-step it would close the engine.
            for table in self.propose, self.sample, self.observe:
                for executable in itertools.islice(table.values(), 1):
                    _ = executable.out_info
        score = functools.partial(sampling.score, static)
        self.score = {x: factory(score, weights, state, hidden(n, x)) for x, n in runs.items()}

    def of_stage(self, stage: Stage) -> Iterator[Compilable]:
        """All that a stage may need. A run may need only a few."""
        match stage:
            case Stage.COMMIT_DRAFTS:
                yield self.commit_drafts
            case Stage.START_ROWS:  # These also serve to offload and to transfer.
                yield from (*self.read, *self.write)
            case Stage.LOAD_ADAPTERS:
                yield self.load_adapter
            case Stage.ENCODE:
                yield from map(self.encoder, self.source_buckets)
            case Stage.PROPOSE_DRAFTS if self._is_first:
                yield from self.propose.values()
            case Stage.FORWARD_AND_SAMPLE:
                yield from itertools.starmap(self.forward, self._forward_keys)
                yield from [self.mask_inputs] * self._is_first
                yield from self._after_forward()
            case Stage.SNAPSHOT:
                yield self.snapshot
            case Stage.COMPACT:
                yield self.compact

    def for_prefill(self) -> list[Compilable]:
        """The executables that a prefill worker computes with."""
        greedy = (x for (*_, is_greedy), x in self.sample.items() if is_greedy)
        forwards = itertools.starmap(self.forward, self._forward_keys)
        if not self._is_last:
            return [*forwards, *self._after_forward()]
        return [*forwards, *greedy, *self.observe.values()]

    def for_reading(self) -> list[Compilable]:
        """The forward passes of the steps that read hidden states."""
        return list(itertools.starmap(self.reading_forward, self._forward_keys))

    def page(self, pool: int) -> jax.ShapeDtypeStruct:
        """A page out of the arena."""
        return mesh.with_shardings(self.place, self.read[pool].out_info[0])

    def read_pages(self, arena: Arena, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        """Copies of up to `copies_at_once` pages."""
        return self.read[pool](arena, np.int32(self._padded(pool, list(sheets))))[: len(sheets)]

    def write_pages(
        self, arena: Arena, pool: int, sheets: np.ndarray, new: list[jax.Array]
    ) -> Arena:
        places = np.int32(self._padded(pool, list(sheets)))
        return self.write[pool](arena, places, self._padded(pool, new))

    def _after_forward(self) -> Iterator[Compilable]:
        if self._is_last:
            for table in self.burst, self.sample, self.sample_masked, self.score, self.observe:
                yield from table.values()
            yield from map(self.pool, self._tasks)
        elif self._is_first:
            yield self.append_sampled

    def _padded(self, pool: int, items: list[PyTree]) -> PyTree:
        """The last copy is made again, as often as it takes to fill an executable's fixed size."""
        return items + items[-1:] * (self.copies_at_once[pool] - len(items))


def packed_arrivals(new: Arrivals) -> FlatBuffer:
    """Without the columns that the scheduler alone reads."""
    return pack(new._replace(has_deadline=None, constrained=None, uncached=None), np)  # type: ignore[arg-type]


def model_executables_for(config: Config) -> ModelExecutables:
    """Engines share their executables, which hold no arrays, whatever their schedulers decide."""
    host_only = ["policy", "eviction", "prefix_caching", "points", "host_pages"]
    host_only += ["burst_slack", "rebalance_after", "gates", "micro_batches"]
    defaults = {name: getattr(SchedulerConfig, name) for name in host_only}
    return shared(Config(dataclasses.replace(config.scheduler, **defaults), config.device))


shared = ExecutableCache(ModelExecutables)


def copies_at_once(layout: Layout) -> tuple[int, ...]:
    """The pages of each pool that leave or enter the arena together. A state is large."""
    return (8,) * (layout.paged + layout.cross) + (1,) * layout.recurrent


def burst_buckets(config: SchedulerConfig) -> tuple[int, ...]:
    """The numbers of rows that bursts are padded to. 32 would be hardly faster than 64."""
    return tuple(x for x in buckets(config.runs) if x != 32 or x == config.runs)


def token_buckets(budget: int) -> tuple[int, ...]:
    """Padding a long prompt costs milliseconds, so there are also sizes halfway between."""
    halfway = (3 * x // 2 for x in buckets(budget, smallest=512))
    return tuple(sorted({*buckets(budget), *(x for x in halfway if x < budget)}))


def buckets(largest: int, smallest: int = 8) -> tuple[int, ...]:
    """The sizes that are padded to: powers of two, and the largest itself."""
    return *(2**i for i in range(largest.bit_length()) if smallest <= 2**i < largest), largest


def _pool(
    config: DeviceConfig, task: str, weights: Weights, pooled: pooling.Pooled, live: Int
) -> jax.Array:
    score = weights["score"] if task == "classify" else None
    return pooling.outputs(config.model, config.backend, config.dtype, score, pooled, live)


def _blank_pooled(width: int) -> PyTree:
    """In NumPy."""
    columns: PyTree = (np.zeros(POOLED_AT_ONCE, x) for x in (np.int32, bool, np.int32))
    total: PyTree = np.zeros((POOLED_AT_ONCE, width), np.float32)
    return pooling.Pooled(total, *columns)


def _clear(context: object, buffer: PyTree) -> None:
    huge_pages.clear(np.asarray(buffer))


def _integers(size: int) -> PyTree:
    return jax.ShapeDtypeStruct((size,), jnp.int32)


def _packing(fn: Callable[..., tuple[DeviceState, sampling.Sampled]]) -> Callable[..., PyTree]:
    @functools.wraps(fn)
    def packing(*args: PyTree, **keywords: int) -> tuple[DeviceState, FlatBuffer]:
        state, sampled = fn(*args, **keywords)
        return state, pack(sampled)

    return packing
