"""Owns the device's state, and executes the scheduler's plans there."""

import bisect
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from fnllm import platforms
from fnllm.config.static import Config
from fnllm.device import state as device_state
from fnllm.device.forward import without_draft
from fnllm.device.sampling import Sampled
from fnllm.device.stages import CONDITIONS, Stage, possible_stages
from fnllm.device.state import HiddenStates
from fnllm.errors import error_context
from fnllm.models import mesh
from fnllm.models.lora import lora_slots
from fnllm.models.weight_spec import Weights
from fnllm.requests.sequence import Sequence
from fnllm.runtime import weight_update
from fnllm.runtime.aot import Compilable, compile_all
from fnllm.runtime.cpu_offload import CpuOffloader, PendingLoad
from fnllm.runtime.flat_buffer import FlatBuffer, pack
from fnllm.runtime.model_executables import model_executables_for, packed_arrivals
from fnllm.runtime.scheduler_runner import SchedulerOutput
from fnllm.sampling.tensors import is_simple_greedy
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import Batch
from fnllm.structured_output import token_masker
from fnllm_kernels import Backend, TokenLogprobs

SequenceByRow = Mapping[int, Sequence]


class StepResult(NamedTuple):
    """A committed plan, in NumPy."""

    step: int
    rows: dict[int, int]  # Of each run whose results count.
    decisions: Decisions
    sampled: Sampled
    scores: TokenLogprobs | None


class PendingStep:
    """A plan on its way through the stages, and then dispatched and not yet committed."""

    def __init__(self, step: int, scheduled: SchedulerOutput, sequences: SequenceByRow) -> None:
        self.step, self.sequences = step, sequences
        self.scheduled, self.decisions = scheduled, scheduled.decisions
        copies = scheduled.copies.on_host().unpack()
        self.stores, self.snapshots, self.loads, self.compaction = copies
        self.packed = scheduled.batch.on_host()  # The batch, as the executables take it.
        self.batch: Batch = self.packed.unpack()
        self.rows = np.asarray(self.batch.row[self.batch.size > 0])
        self.restoring: list[PendingLoad] = []
        self.sampled: FlatBuffer | None = None
        self.scores: TokenLogprobs | None = None


class ModelRunner:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        eos_ids: tuple[int, ...],
        transfer_buffer_bytes: int,
        pinned_bytes: int,
        also_compile: Iterable[Compilable] = (),
    ) -> None:
        """`also_compile` are others' executables, to compile side by side with its own."""
        self.config, self.eos_ids = config, eos_ids
        self.weights = self.base_weights = weights
        self.executables = executables = model_executables_for(config)
        if config.device.backend is Backend.PALLAS:
            with error_context("the Pallas kernels cannot run this model (kernels=portable can)"):
                executables.check_kernels()
        # The arena waits for the compiler, or their peaks would add.
        compile_all([*also_compile, executables.add_requests, executables.start_rows])
        self._stages = [  # Each stage is the method of its name.
            (CONDITIONS[stage].is_needed, getattr(ModelRunner, f"_{stage.name.lower()}"))
            for stage in possible_stages(config.scheduler)
        ]
        self.offloader = CpuOffloader(executables, transfer_buffer_bytes, pinned_bytes)
        self.device = executables.init(device_state.rope_tables(config.device, config.scheduler))
        self._slots: lora_slots.Slots = {}
        if config.device.adapter_slots:
            self._set_adapters(executables.no_adapters())
        # By row: whether its request needs the whole sampler, and where its scoring ends.
        self._needs_full_sampler = np.zeros(config.scheduler.rows, bool)
        self._scored_until = np.zeros(config.scheduler.rows, np.int32)
        # Of the rows whose tokens the host masks.
        self.token_maskers: dict[int, token_masker.TokenMasker] = {}

    def execute(
        self, step: int, scheduled: SchedulerOutput, sequences: SequenceByRow
    ) -> PendingStep | None:
        """Dispatches a plan without waiting. Returns None if it computes no token."""
        plan = PendingStep(step, scheduled, sequences)
        for is_needed, run_stage in self._stages:
            if is_needed(scheduled.decisions, scheduled.starting):
                run_stage(self, plan)
        return None if plan.sampled is None else plan

    def collect(self, pending: PendingStep) -> tuple[Sampled, TokenLogprobs | None]:
        """Waits for a step. Returns what it sampled and what it scored, in NumPy."""
        assert pending.sampled
        return pending.sampled.on_host().unpack(), pending.scores and jax.device_get(pending.scores)

    def add_requests(self, new: SequenceByRow, events: list[Arrivals]) -> None:
        """`events` are those that told the scheduler of the same requests."""
        for event in events:
            self.device = self.executables.add_requests(self.device, packed_arrivals(event))
        for row, sequence in new.items():
            self._needs_full_sampler[row] = not is_simple_greedy(sequence.params)
            is_scored = sequence.scored or sequence.given_output
            self._scored_until[row] = sequence.start_length - 1 if is_scored else 0
            if sequence.constrained:
                self.token_maskers[row] = sequence.token_masker()

    def warm_up(self, also_compile: Iterable[Compilable], prefill_only: bool) -> None:
        run, sizes, needed = self.executables, self.config.scheduler, list(also_compile)
        stages = set(possible_stages(sizes))
        if sizes.gates:  # A worker copies pages out and in, and takes no new weights.
            stages.add(Stage.OFFLOAD)
        else:
            weights = without_draft(self.base_weights)
            needed += weight_update.executables(self.config.device.model, weights)
        if prefill_only:
            stages -= {Stage.PROPOSE_DRAFTS, Stage.FORWARD_AND_SAMPLE}
            needed += run.for_prefill()
        of_stages = [x for stage in Stage if stage in stages for x in run.of_stage(stage)]
        compile_all([*of_stages, *needed], platforms.current().compile_threads)
        self.offloader.pin()

    def update_weights(self, weights: Weights) -> None:
        model, old = self.config.device.model, without_draft(self.base_weights)
        self.base_weights = self.base_weights | weight_update.overwrite(model, old, weights)
        self._set_adapters(self._slots)

    def sleep(self) -> None:
        # Memory that a step in flight still uses would not be free yet.
        self._rope_tables = jax.block_until_ready(self.device).rope_tables
        self.device = None

    def wake_up(self) -> None:
        if self.device is None:
            self.device = jax.block_until_ready(self.executables.init(self._rope_tables))
            del self._rope_tables

    def write_pages(self, pool: int, sheets: np.ndarray, pages: list[jax.Array]) -> None:
        arena = self.executables.write_pages(self.device.arena, pool, sheets, pages)
        self.device = self.device._replace(arena=arena)

    def _set_adapters(self, slots: lora_slots.Slots) -> None:
        self._slots, self.weights = slots, lora_slots.attach(self.base_weights, slots)

    def _commit_drafts(self, plan: PendingStep) -> None:
        folded = plan.decisions.folded
        self.device = self.executables.commit_drafts(self.weights, self.device, folded)

    def _offload(self, plan: PendingStep) -> None:
        self.offloader.store(self.device.arena, plan.stores)

    def _start_rows(self, plan: PendingStep) -> None:
        new_rows = pack(jax.device_get(plan.scheduled.new_rows), np)
        self.device = self.executables.start_rows(self.device, new_rows)

    def _load_adapters(self, plan: PendingStep) -> None:
        for row in np.flatnonzero(plan.decisions.loaded).tolist():
            lora, slot = plan.sequences[row].adapter, plan.decisions.slot[row]
            assert lora
            padded = self.executables.pad_adapter(lora.weights)
            self._set_adapters(self.executables.load_adapter(self._slots, slot, padded))

    def _encode(self, plan: PendingStep) -> None:
        for row in np.flatnonzero(plan.decisions.encoded).tolist():
            source, slot = plan.sequences[row].source, plan.decisions.slot[row]
            ids = np.zeros(_round_up(len(source), self.executables.source_buckets), np.int32)
            ids[: len(source)] = source
            encode = self.executables.encoder(len(ids))
            self.device = encode(self.weights, self.device, ids, np.int32(row), slot)

    def _begin_restore(self, plan: PendingStep) -> None:
        # The batch goes first, or it would queue behind the pages and hold the compute up.
        sharding = mesh.with_shardings(self.executables.place, plan.packed.words).sharding
        words = jax.make_array_from_process_local_data(sharding, plan.packed.words)
        plan.packed = dataclasses.replace(plan.packed, words=words)
        plan.restoring = self.offloader.begin_loads(plan.loads)

    def _propose_drafts(self, plan: PendingStep) -> None:
        runs = _round_up(plan.rows.size, self.executables.draft_buckets)
        propose = self.executables.propose[runs, self._is_greedy(plan)]
        self.device = propose(self.weights, self.device, plan.packed)

    def _forward_and_sample(self, plan: PendingStep) -> None:
        run, rows = self.executables, plan.rows
        if plan.decisions.steps > 1:
            burst = run.burst[_round_up(rows.size, run.burst_buckets), self._is_greedy(plan)]
            self.device, sampled = burst(self.weights, self.device, plan.packed)
        else:
            mask_inputs = self._request_mask_inputs(plan)
            tokens = _round_up(int(plan.batch.size.sum()), run.token_buckets)
            self.device, last, every = run.forward(tokens)(self.weights, self.device, plan.packed)
            if (plan.decisions.position[rows] < self._scored_until[rows]).any():
                plan.scores = run.score[tokens](self.weights, self.device, every)
            sampled = self._sample(plan, last, mask_inputs)
        sampled.words.copy_to_host_async()
        plan.sampled = sampled

    def _snapshot(self, plan: PendingStep) -> None:
        self.device = self.executables.snapshot(self.device, plan.snapshots)

    def _finish_restore(self, plan: PendingStep) -> None:
        arena = self.offloader.finish_loads(self.device.arena, plan.restoring)
        self.device = self.device._replace(arena=arena)

    def _compact(self, plan: PendingStep) -> None:
        self.device = self.executables.compact(self.device, plan.compaction)

    def _is_greedy(self, plan: PendingStep) -> bool:
        return not self._needs_full_sampler[plan.rows].any()

    def _request_mask_inputs(self, plan: PendingStep) -> FlatBuffer | None:
        """Goes before the forward pass, so that the host can make masks while that runs."""
        if not self.token_maskers or self.token_maskers.keys().isdisjoint(plan.rows.tolist()):
            return None
        mask_inputs = self.executables.mask_inputs(self.device, plan.packed)
        mask_inputs.words.copy_to_host_async()
        return mask_inputs

    def _sample(
        self, plan: PendingStep, last: HiddenStates, mask_inputs: FlatBuffer | None
    ) -> FlatBuffer:
        run, size = self.executables, (len(last.runs.row), len(last.states))
        if mask_inputs is None:
            sample = run.sample[*size, self._is_greedy(plan)]
            self.device, sampled = sample(self.weights, self.device, last)
        else:
            masks, inputs = run.blank_masks(len(last.states)), mask_inputs.on_host().unpack()
            token_masker.fill(masks, self.token_maskers, plan.rows.tolist(), inputs)
            self.device, sampled = run.sample_masked[size](self.weights, self.device, last, masks)
        return sampled


def _round_up(size: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect.bisect_left(buckets, size)]
