"""Owns the device's state, and executes the scheduler's plans there."""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnllm.config.static import Config
from fnllm.device import state as device_state
from fnllm.device.compute import Hidden, without_draft
from fnllm.errors import error_context
from fnllm.models import mesh
from fnllm.models.lora import lora_slots
from fnllm.models.spec import Weights
from fnllm.requests import sequence
from fnllm.runtime import model_executables
from fnllm.runtime import weight_update as in_memory
from fnllm.runtime.aot import Executable, compile_all
from fnllm.runtime.cpu_offload import CpuOffloader
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.scheduler_runner import SchedulerOutput
from fnllm.sampling.rules import is_plain
from fnllm.scheduler.events import Arrivals
from fnllm.structured_output import token_masker
from fnllm_kernels import Backend, Rating

SequenceByRow = Mapping[int, sequence.Sequence]


class PendingStep(NamedTuple):
    """A plan that has been dispatched and not committed."""

    step: int
    packed: FlatBuffer
    batch: Any
    decisions: Any
    sampled: FlatBuffer
    scores: Rating | None


class StepResult(NamedTuple):
    """A committed plan, in NumPy."""

    step: int
    rows: dict[int, int]  # Of each run whose results count.
    decisions: Any
    sampled: Any
    scores: Rating | None


class ModelRunner:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        eos_ids: tuple[int, ...],
        transfer_buffer_bytes: int,
        pinned_bytes: int,
        also_compile: Sequence[Executable] = (),
    ) -> None:
        """`also_compile` are others' executables, to compile side by side with its own."""
        self.config, self.eos_ids = config, eos_ids
        self.weights = self.base_weights = weights
        self.programs = run = model_executables.model_executables_for(config)
        if config.device.backend is Backend.PALLAS:
            with error_context("the Pallas kernels cannot run this model (kernels=portable can)"):
                run.check_kernels()
        # The arena waits for the compiler, or their peaks would add.
        compile_all([*also_compile, run.add_requests, run.move])
        self._tier = CpuOffloader(run, transfer_buffer_bytes, pinned_bytes)
        self.device = run.init(device_state.rope_tables(config.device, config.scheduler))
        self._slots: lora_slots.Slots = {}
        if config.device.adapter_slots:
            self._set_adapters(run.no_adapters())
        # By row: whether its request needs the whole sampler, and where its scoring ends.
        self._needs_full_sampler = np.zeros(config.scheduler.rows, bool)
        self._scored_until = np.zeros(config.scheduler.rows, np.int32)
        self.token_maskers: dict[
            int, token_masker.TokenMasker
        ] = {}  # Of the rows whose tokens the host masks.

    def warm_up(self, also_compile: Sequence[Executable], prefill_only: bool) -> None:
        run, sizes = self.programs, self.config.scheduler
        copying = [*run.read, *run.write] if sizes.host_pages or sizes.gates else []
        rare = [
            *also_compile,
            *[run.compact] * bool(sizes.resized_pages),
            *[run.snapshot] * sizes.snapshots,
            *[run.fold] * (sizes.layout.recurrent and sizes.drafts > 0),
            *([run.load] if sizes.adapter_slots else []),
            *([run.encode] if sizes.layout.cross else []),
            *([] if sizes.gates else in_memory.programs(self.config.device.model, self._own)),
        ]
        # On a CPU the compiler shares memory with the arena, and the plan allows for one program.
        threads = 1 if jax.default_backend() == "cpu" else None
        compile_all(
            [*(run.for_prompts() if prefill_only else run.every_size()), *copying, *rare], threads
        )
        self._tier.pin()

    def clear_offloaded(self) -> None:
        self._tier.clear()

    def update(self, weights: Weights) -> None:
        self.base_weights = self.base_weights | in_memory.overwrite(
            self.config.device.model, self._own, weights
        )
        self._set_adapters(self._slots)

    def sleep(self) -> None:
        # Memory that a step in flight still uses would not be free yet.
        self._rope_tables = jax.block_until_ready(self.device).rope_tables
        self.device = None

    def wake_up(self) -> None:
        if self.device is None:
            self.device = jax.block_until_ready(self.programs.init(self._rope_tables))
            del self._rope_tables

    @property
    def _own(self) -> Weights:
        return without_draft(self.base_weights)

    def add_requests(self, new: SequenceByRow, events: list[Arrivals]) -> None:
        """`events` are those that told the scheduler of the same requests."""
        for event in events:
            self.device = self.programs.add_requests(
                self.device, model_executables.packed_arrivals(event)
            )
        for row, x in new.items():
            self._needs_full_sampler[row] = not is_plain(x.params)
            self._scored_until[row] = x.start_length - 1 if x.scored or x.given_output else 0
            if x.constrained:
                self.token_maskers[row] = x.token_masker()

    def read(self, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        return self.programs.read_pages(self.device.arena, pool, sheets)

    def write(self, pool: int, sheets: np.ndarray, pages: list[jax.Array]) -> None:
        arena = self.programs.write_pages(self.device.arena, pool, sheets, pages)
        self.device = self.device._replace(arena=arena)

    def execute(
        self, step: int, scheduled: SchedulerOutput, sequences: SequenceByRow
    ) -> PendingStep | None:
        """Dispatches a plan without waiting. Returns None if it computes no token."""
        decisions, starts, moves, batch, copies = scheduled
        stores, snapshots, loads, compaction = copies.on_host().unpack()
        if decisions.folded.any():
            self.device = self.programs.fold(self.weights, self.device, decisions.folded)
        if decisions.stored.any():
            self._tier.store(self.device.arena, stores)
        if starts:
            self.device = self.programs.move(self.device, pack(jax.device_get(moves), np))
        self._prepare(decisions, sequences)
        given, arriving = batch.on_host(), []
        if decisions.restored.any():
            # The batch goes first, or it would queue behind the pages and hold the compute up.
            given, arriving = self._send_ahead(given), self._tier.begin_loads(loads)
        pending = self._compute(step, batch, given, decisions)
        if decisions.snapshot.any():
            self.device = self.programs.snapshot(self.device, snapshots)
        if arriving:
            arena = self._tier.finish_loads(self.device.arena, arriving)
            self.device = self.device._replace(arena=arena)
        if decisions.resizing.goal.any():
            self.device = self.programs.compact(self.device, compaction)
        return pending

    def collect(self, pending: PendingStep) -> tuple[Any, Rating | None]:
        """Waits for a step. Returns what it sampled and what it scored, in NumPy."""
        return pending.sampled.on_host().unpack(), pending.scores and jax.device_get(pending.scores)

    def _send_ahead(self, batch: FlatBuffer) -> FlatBuffer:
        sharding = mesh.placed(self.programs.place, batch.words).sharding
        words = jax.make_array_from_process_local_data(sharding, batch.words)
        return dataclasses.replace(batch, words=words)

    def _prepare(self, decisions: Any, sequences: SequenceByRow) -> None:
        """Loads the adapters of rows that start, and then encodes their sources."""
        run, core = self.programs, self.config.device
        for row in np.flatnonzero(decisions.loaded).tolist():
            adapter = sequences[row].adapter
            assert adapter
            padded = lora_slots.padded(adapter.weights, core.model, core.adapter_rank, core.dtype)
            self._set_adapters(run.load(self._slots, decisions.slot[row], padded))
        for row in np.flatnonzero(decisions.encoded).tolist():
            source, slot = sequences[row].source, decisions.slot[row]
            self.device = run.encode(self.weights, self.device, source, row, slot)

    def _set_adapters(self, slots: lora_slots.Slots) -> None:
        self._slots, self.weights = slots, lora_slots.attach(self.base_weights, slots)

    def _compute(
        self, step: int, packed: FlatBuffer, given: FlatBuffer, decisions: Any
    ) -> PendingStep | None:
        """`packed` is the batch as the scheduler made it, and `given` as the device gets it."""
        run, batch = self.programs, packed.on_host().unpack()
        rows = batch.row[batch.size > 0]
        if not rows.size:
            return None
        plain, scores = not self._needs_full_sampler[rows].any(), None
        if decisions.steps > 1:
            burst = run.burst[_round_up(rows.size, run.burst_sizes), plain]
            self.device, sampled = burst(self.weights, self.device, given)
        else:
            if batch.drafts.any():
                propose = run.propose[_round_up(rows.size, run.draft_sizes), plain]
                self.device = propose(self.weights, self.device, given)
            mask_inputs = self._look_ahead(rows, given)
            size = _round_up(batch.size.sum(), run.sizes)
            self.device, last, every = run.forward(size)(self.weights, self.device, given)
            if (decisions.position[rows] < self._scored_until[rows]).any():
                scores = run.score[size](self.weights, self.device, every)
            sampled = self._sample(last, plain, rows, mask_inputs)
        sampled.words.copy_to_host_async()
        return PendingStep(step, packed, batch, decisions, sampled, scores)

    def _look_ahead(self, rows: np.ndarray, batch: FlatBuffer) -> FlatBuffer | None:
        """Goes before `forward`, so that the host can make masks while that runs."""
        if not self.token_maskers or self.token_maskers.keys().isdisjoint(rows.tolist()):
            return None
        mask_inputs = self.programs.mask_inputs(self.device, batch)
        mask_inputs.words.copy_to_host_async()
        return mask_inputs

    def _sample(
        self, last: Hidden, plain: bool, rows: np.ndarray, mask_inputs: FlatBuffer | None
    ) -> FlatBuffer:
        run, size = self.programs, (len(last.runs.row), len(last.states))
        if mask_inputs is None:
            self.device, sampled = run.sample[*size, plain](self.weights, self.device, last)
        else:
            masks = run.blank_masks(len(last.states))
            token_masker.fill(
                masks, self.token_maskers, rows.tolist(), mask_inputs.on_host().unpack()
            )
            self.device, sampled = run.sample_masked[size](self.weights, self.device, last, masks)
        return sampled


def _round_up(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]
