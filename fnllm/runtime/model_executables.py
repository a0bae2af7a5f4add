"""The small fixed set of executables that run on the accelerator. Each is compiled on first use."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnllm.cache.layout import Layout
from fnllm.config.static import Config
from fnllm.device import compute, decode, pages
from fnllm.device import state as device_state
from fnllm.device.mask_inputs import mask_inputs
from fnllm.models import mesh, rope
from fnllm.models.lora import lora_slots
from fnllm.models.spec import Weights
from fnllm.models.trees import held_shapes
from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm.runtime.encoder_runner import EncoderRunner
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.layerwise import LayerwiseForward
from fnllm.runtime.scheduler_executables import encode, packed_batch
from fnllm.sampling import masks
from fnllm.scheduler import plan
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrivals
from fnllm_kernels import Ragged
from fnllm_kernels.paging import Arena

# This pass counts the arena once for each kernel that updates it in place, and then recomputes
# small things in every layer to save the memory that it thinks is short. No bit depends on it.
_NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}


class ModelExecutables:
    def __init__(self, config: Config) -> None:
        sizes, core = config.scheduler, config.device
        batch = packed_batch(sizes)
        self.place = mesh.home(core.mesh)
        self.factory = program = ExecutableFactory(self.place, _NO_REMATERIALIZATION)
        weights, *draft = (
            held_shapes(x.model, core.dtype, core.quantized) for x in core.placements
        )
        weights |= {"draft": draft[0]} if draft else {}
        if core.adapter_slots:
            own = core.model, core.adapter_slots, core.adapter_rank, core.dtype
            slots = mesh.end_to_end(core.mesh, each := lora_slots.slot_shapes(*own))
            nothing = lora_slots.Adapter("", 0, None, {})
            blank = lora_slots.padded(nothing, core.model, core.adapter_rank, core.dtype)
            self.no_adapters = program(lambda: jax.tree.map(jnp.zeros_like, each))
            self.load = program(lora_slots.write, slots, np.int32(0), blank, donate=0)
            weights = lora_slots.attach(weights, slots)
        ropes = device_state.rope_tables(core, sizes, rope.table_shape)
        self.init = program(functools.partial(device_state.init, core, sizes), ropes)
        state = self.init.traced.out_info

        @functools.cache
        def forward(tokens: int) -> Executable | LayerwiseForward:
            if jax.default_backend() == "cpu":
                return LayerwiseForward(program, core, tokens, weights, state, batch)

            def forward(weights: Weights, state: Any, batch: FlatBuffer) -> Any:
                return compute.forward(core, weights, state, batch.unpack(), tokens)

            return program(forward, weights, state, batch, donate=1)

        def propose(runs: int, plain: bool) -> Executable:
            def propose(weights: Weights, state: Any, batch: FlatBuffer) -> Any:
                assert core.speculation
                return core.speculation.drafter.propose(
                    core, weights, state, batch.unpack(), runs, plain
                )

            return program(propose, weights, state, batch, donate=1)

        def sample(runs: int, rows: int, plain: bool) -> Executable:
            def sample(weights: Weights, state: Any, hidden: compute.Hidden) -> Any:
                state, sampled = decode.sample(core, weights, state, hidden, plain)
                return state, pack(sampled)

            return program(sample, weights, state, hidden(runs, rows), donate=1)

        def sample_masked(runs: int, rows: int) -> Executable:
            def sample(weights: Weights, state: Any, hidden: compute.Hidden, given: Any) -> Any:
                state, sampled = decode.sample_masked(core, weights, state, hidden, given)
                return state, pack(sampled)

            given = jax.eval_shape(lambda: self.blank_masks(rows))
            return program(sample, weights, state, hidden(runs, rows), given, donate=1)

        def burst(runs: int, plain: bool) -> Executable:
            def burst(weights: Weights, state: Any, batch: FlatBuffer) -> Any:
                state, sampled = decode.burst(
                    core, weights, state, batch.unpack(), runs=runs, steps=sizes.burst, plain=plain
                )
                return state, pack(sampled)

            return program(burst, weights, state, batch, donate=1)

        def hidden(runs: int, tokens: int) -> compute.Hidden:
            states: Any = jax.ShapeDtypeStruct((tokens, core.model.width), core.dtype)
            return compute.Hidden(Ragged(*[column(runs)] * 3), states)

        def column(size: int) -> Any:
            return jax.ShapeDtypeStruct((size,), jnp.int32)

        def update(fn: Any, example: Any, *args: Any) -> Executable:
            given = jax.eval_shape(lambda: example(*args))
            return program(functools.partial(fn, core), state, given, donate=0)

        def from_host(fn: Any, example: FlatBuffer) -> Executable:
            return program(lambda state, x: fn(state, x.unpack()), state, example, donate=0)

        self.sizes = token_buckets(sizes.budget)
        self.burst_sizes = burst_sizes(sizes) if sizes.burst > 1 else ()
        runs = {tokens: min(tokens, sizes.runs) for tokens in self.sizes}
        score = functools.partial(decode.score, core)
        self.add_requests = from_host(
            device_state.add_requests, packed_arrivals(encode(sizes, [], ()))
        )
        no_moves = jax.eval_shape(lambda: pack(plan.no_moves(sizes)))
        self.move = from_host(functools.partial(device_state.move, core), no_moves)
        self.snapshot = update(device_state.copy, plan.no_copies, sizes, sizes.runs)
        self.compact = update(device_state.compact, plan.no_copies, sizes, sizes.resized_pages)
        self.fold = program(
            functools.partial(compute.fold, core), weights, state, column(sizes.rows), donate=1
        )
        self.copies_at_once, self.read, self.write = copies_at_once(core.layout), [], []
        for depth, sheets in zip(core.layout.depths, map(column, self.copies_at_once), strict=True):
            self.read.append(
                read := program(functools.partial(pages.read, depth), state.arena, sheets)
            )
            self.write.append(
                program(pages.write, state.arena, sheets, read.traced.out_info, donate=0)
            )
        if core.layout.cross:
            self.encode = EncoderRunner(program, core, sizes.max_model_len, weights, state)
        self.forward, both = forward, (True, False)
        samples = {(n, core.sampled_rows(n, tokens)) for tokens, n in runs.items()}
        self.sample = {(*n, p): sample(*n, p) for n in samples for p in both}
        self.blank_masks = functools.partial(masks.blank, sizes.rows, core.model.vocab_size)
        self.sample_masked = {n: sample_masked(*n) for n in samples}
        self.mask_inputs = program(
            lambda x, y: pack(mask_inputs(core, x, y.unpack())), state, batch
        )
        self.burst = {(n, p): burst(n, p) for n in self.burst_sizes for p in both}
        self.draft_sizes = (
            token_buckets(min(sizes.draft_budget, sizes.runs)) if sizes.drafts else ()
        )
        self.propose = {(n, p): propose(n, p) for n in self.draft_sizes for p in both}
        self.score = {n: program(score, weights, state, hidden(runs[n], n)) for n in self.sizes}

    def check_kernels(self) -> None:
        """A kernel refuses a shape as it is traced."""
        smallest: Any = self.forward(self.sizes[0])
        _ = smallest.traced

    def page(self, pool: int) -> jax.ShapeDtypeStruct:
        """A page out of the arena."""
        return mesh.placed(self.place, self.read[pool].traced.out_info[0])

    def read_pages(self, arena: Arena, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        """Copies of up to `copies_at_once` pages."""
        return self.read[pool](arena, np.int32(self._padded(pool, list(sheets))))[: len(sheets)]

    def write_pages(self, arena: Arena, pool: int, sheets: np.ndarray, new: list[Any]) -> Arena:
        places = np.int32(self._padded(pool, list(sheets)))
        return self.write[pool](arena, places, self._padded(pool, new))

    def _padded(self, pool: int, items: list[Any]) -> Any:
        """The last copy is made again, as often as it takes to fill a program's fixed size."""
        return items + items[-1:] * (self.copies_at_once[pool] - len(items))

    def for_prompts(self) -> list[Any]:
        """The programs that a prefill worker computes with."""
        return [*map(self.forward, self.sizes), *(x for k, x in self.sample.items() if k[-1])]

    def every_size(self) -> list[Any]:
        """The programs for computing, of which a run may need only a few."""
        tables: Any = self.burst, self.propose, self.sample, self.sample_masked, self.score
        listed = (x for table in tables for x in table.values())
        return [*map(self.forward, self.sizes), *listed, self.mask_inputs]


def packed_arrivals(new: Arrivals) -> FlatBuffer:
    """Without the flags, which the scheduler alone reads."""
    return pack(new._replace(has_deadline=None, constrained=None), np)  # type: ignore[arg-type]


def model_executables_for(config: Config) -> ModelExecutables:
    """Engines share their executables, which hold no arrays, whatever their schedulers decide."""
    host_only = ["policy", "eviction", "prefix_caching", "points", "host_pages"]
    host_only += ["rebalance_after", "gates"]
    defaults = {name: getattr(SchedulerConfig, name) for name in host_only}
    return shared(Config(dataclasses.replace(config.scheduler, **defaults), config.device))


shared = ExecutableCache(ModelExecutables)


def copies_at_once(layout: Layout) -> tuple[int, ...]:
    """The pages of each pool that leave or enter the arena together. A state is large."""
    return (8,) * (layout.paged + layout.cross) + (1,) * layout.recurrent


def burst_sizes(config: SchedulerConfig) -> tuple[int, ...]:
    """The numbers of rows that bursts are padded to. Up to 64, padding costs next to nothing."""
    return tuple(x for x in token_buckets(config.runs) if x in (8, config.runs) or x >= 64)


def token_buckets(budget: int) -> tuple[int, ...]:
    """The token counts that steps are padded to: powers of two from 8, and the budget itself."""
    return *(2**i for i in range(budget.bit_length()) if 8 <= 2**i < budget), budget
