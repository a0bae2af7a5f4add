"""The small fixed set of executables that run on the accelerator. Each is compiled on first use."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fnllm.device import compute, pages
from fnllm.device import state as device_state
from fnllm.engine.host_programs import encode, packed_batch
from fnllm.engine.layered import LayeredForward
from fnllm.engine.packing import Packed, pack
from fnllm.engine.program import Program
from fnllm.models import rope
from fnllm.models.forward import ropes as ropes_of
from fnllm.models.spec import Weights, weight_shapes
from fnllm.scheduler import plan
from fnllm.scheduler.config import SchedulerConfig
from fnllm.step import Config
from fnllm_kernels import Ragged

COPIES_AT_ONCE = 8  # Pages, to or from the host tier.
# This pass counts the arena once for each kernel that updates it in place, and then recomputes
# small things in every layer to save the memory that it thinks is short. No bit depends on it.
_NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}


class Programs:
    def __init__(self, config: Config) -> None:
        sizes, core = config.scheduler, config.device
        batch = packed_batch(sizes)
        program = functools.partial(Program, jax.devices()[0], _NO_REMATERIALIZATION)
        weights = weight_shapes(core.model, core.dtype)
        ropes = tuple(rope.table_shape(x, sizes.max_model_len) for x in ropes_of(core.model))
        self.init = program(functools.partial(device_state.init, core, sizes), ropes)
        state = self.init.traced.out_info

        @functools.cache
        def forward(tokens: int) -> Program | LayeredForward:
            if jax.default_backend() == "cpu":
                return LayeredForward(program, core, tokens, weights, state, batch)

            def forward(weights: Weights, state: Any, batch: Packed) -> Any:
                return compute.forward(core, weights, state, batch.unpack(), tokens)

            return program(forward, weights, state, batch, donate=1)

        def sample(runs: int, plain: bool) -> Program:
            def sample(weights: Weights, state: Any, hidden: compute.Hidden) -> Any:
                state, sampled = compute.sample(core, weights, state, hidden, plain)
                return state, pack(jax.tree.map(lambda x: x[None], sampled))

            return program(sample, weights, state, hidden(runs, runs), donate=1)

        def burst(runs: int, plain: bool) -> Program:
            def burst(weights: Weights, state: Any, batch: Packed) -> Any:
                state, sampled = compute.burst(
                    core, weights, state, batch.unpack(), runs=runs, steps=sizes.burst, plain=plain
                )
                return state, pack(sampled)

            return program(burst, weights, state, batch, donate=1)

        def hidden(runs: int, tokens: int) -> compute.Hidden:
            column: Any = jax.ShapeDtypeStruct((runs,), jnp.int32)
            states: Any = jax.ShapeDtypeStruct((tokens, core.model.width), core.dtype)
            return compute.Hidden(Ragged(column, column, column), states)

        self.sizes = step_sizes(sizes.budget)
        self.burst_sizes = sorted({min(8, sizes.runs), sizes.burst_runs}) if sizes.burst > 1 else []
        runs = {tokens: min(tokens, sizes.runs) for tokens in self.sizes}
        score = functools.partial(compute.score, core)
        self.enrol = program(device_state.enrol, state, encode(sizes, [], ()), donate=0)
        moves, compaction = jax.eval_shape(
            lambda: (plan.no_moves(sizes), plan.no_copies(sizes, sizes.resized_pages))
        )
        self.move = program(functools.partial(device_state.move, core), state, moves, donate=0)
        compact = functools.partial(device_state.compact, core)
        self.compact = program(compact, state, compaction, donate=0)
        sheets = jax.ShapeDtypeStruct((COPIES_AT_ONCE,), jnp.int32)
        reads = (functools.partial(pages.read, depth) for depth in core.layout.depths)
        self.read = [program(read, state.arena, sheets) for read in reads]
        self.write = [
            program(pages.write, state.arena, sheets, read.traced.out_info, donate=0)
            for read in self.read
        ]
        self.forward = forward
        self.sample = {(n, p): sample(n, p) for n in set(runs.values()) for p in (True, False)}
        self.burst = {(n, p): burst(n, p) for n in self.burst_sizes for p in (True, False)}
        self.score = {n: program(score, weights, state, hidden(runs[n], n)) for n in self.sizes}

    def every_size(self) -> list[Any]:
        """The programs for computing, of which a run may need only a few."""
        tables: Any = self.burst, self.sample, self.score
        return [*map(self.forward, self.sizes), *(x for table in tables for x in table.values())]


def programs_for(config: Config) -> Programs:
    """Engines share their executables, which hold no arrays, whatever their schedulers decide."""
    host_only = "policy", "eviction", "prefix_caching", "host_pages", "rebalance_after"
    defaults = {name: getattr(SchedulerConfig, name) for name in host_only}
    return shared(Config(dataclasses.replace(config.scheduler, **defaults), config.device))


shared = functools.lru_cache(maxsize=32)(Programs)


def step_sizes(budget: int) -> tuple[int, ...]:
    """The token counts that steps are padded to: powers of two from 8, and the budget itself."""
    return *(2**i for i in range(budget.bit_length()) if 8 <= 2**i < budget), budget
