"""Owns the device's state, and executes the scheduler's plans there."""

import bisect
import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import loky
import numpy as np
from jaxtyping import Array, Float, PyTree

from fnllm import identity, platforms
from fnllm.arrays import OUT_OF_RANGE
from fnllm.config.static import Config
from fnllm.device import sample_history
from fnllm.device import state as device_state
from fnllm.device.cascade import use_cascade
from fnllm.device.forward import is_persistent, without_draft
from fnllm.device.mask_inputs import MaskInputs
from fnllm.device.pipeline import Activations
from fnllm.device.sampling import Sampled
from fnllm.device.stages import CONDITIONS, Stage, possible_stages
from fnllm.models import mesh
from fnllm.models.lora import lora_slots
from fnllm.models.weight_spec import Weights
from fnllm.requests.readings import FINAL, StepStates
from fnllm.requests.sequence import Sequence
from fnllm.runtime import weight_update
from fnllm.runtime.aot import Compilable, compile_all
from fnllm.runtime.cpu_offload import CpuOffloader, PendingLoad
from fnllm.runtime.flat_buffer import FlatBuffer
from fnllm.runtime.mask_runner import MaskRunner
from fnllm.runtime.model_executables import POOLED_AT_ONCE, model_executables_for, packed_arrivals
from fnllm.runtime.scheduler_runner import SchedulerOutput
from fnllm.sampling.logits_processors import Masks
from fnllm.sampling.tensors import is_simple_greedy
from fnllm.scheduler.decisions import Decisions
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import NO_TOKEN, Batch
from fnllm_kernels import TokenLogprobs

SequenceByRow = Mapping[int, Sequence]


class StepResult(NamedTuple):
    """A committed plan, in NumPy."""

    step: int
    rows: dict[int, int]  # Of each run whose results count.
    decisions: Decisions
    sampled: Sampled
    scores: TokenLogprobs | None
    states: StepStates  # Those that its sequences read.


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
        self.is_masked = False  # Whether some row samples under a token mask.
        self.mask_inputs: FlatBuffer | None = None
        self.masks: Masks | None = None  # Given to a pipeline's last stage. Others make their own.
        self.activations: Activations | None = None  # From the stage before, then for the next.
        self.sampled: FlatBuffer | None = None
        self.scores: TokenLogprobs | None = None
        self.states: dict[int | str | None, Float[Array, "tokens size"]] = {}

    def states_on_host(self) -> StepStates:
        return {key: np.asarray(x) for key, x in self.states.items()}


class ModelRunner:
    """Of a whole model, or of one stage of a pipeline."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        eos_ids: tuple[int, ...],
        transfer_buffer_bytes: int,
        pinned_bytes: int,
        is_alone: bool = True,
        also_compile: Iterable[Compilable] = (),
    ) -> None:
        """`is_alone` says that no other process shares the model.

        `also_compile` are others' executables, to compile side by side with its own.
        """
        self.config, self.eos_ids = config, eos_ids
        self.weights = self.base_weights = weights
        self.executables = executables = model_executables_for(config)
        # The arena waits for the compiler, or their peaks would add.
        compile_all([*also_compile, *executables.needed_at_start])
        stages = possible_stages(config.scheduler)
        if not config.device.model.is_first:  # The drafts come with the activations.
            stages = [x for x in stages if x is not Stage.PROPOSE_DRAFTS]
        self._stages = [(CONDITIONS[x].is_needed, _STAGE_METHODS[x]) for x in stages]
        self.offloader = CpuOffloader(executables, transfer_buffer_bytes, pinned_bytes)
        self.device = self._init(device_state.rope_tables(config.device, config.scheduler))
        self._slots: lora_slots.Slots = {}
        if config.device.adapter_slots:
            self._set_adapters(executables.no_adapters())
        # By row: whether its request needs the whole sampler, and which positions are scored.
        self._needs_full_sampler = np.zeros(config.scheduler.rows, bool)
        self._scored_from, self._scored_until = np.zeros((2, config.scheduler.rows), np.int32)
        self._states_from: dict[int, int] = {}  # Of the rows whose hidden states the host reads.
        self.steps_by_kernel: collections.Counter[str] = collections.Counter()
        self._is_persistent: dict[int, bool] = {}  # By the padded size of a step.
        self.mask_runner = MaskRunner(loky.cpu_count(), platforms.current().is_cpu, is_alone)

    def execute(
        self, step: int, scheduled: SchedulerOutput, sequences: SequenceByRow
    ) -> PendingStep | None:
        """Dispatches a plan without waiting. Returns None if it computes no token."""
        pending = PendingStep(step, scheduled, sequences)
        pending.is_masked = self.mask_runner.masks_any(pending.rows.tolist())
        self.dispatch(pending)
        return None if pending.sampled is None else pending

    def dispatch(self, pending: PendingStep) -> None:
        for is_needed, run_stage in self._stages:
            if is_needed(pending.decisions, pending.scheduled.starting):
                run_stage(self, pending)

    def has_work(self, pending: PendingStep) -> bool:
        return any(x(pending.decisions, pending.scheduled.starting) for x, _ in self._stages)

    def padded_tokens(self, pending: PendingStep) -> int:
        return _round_up(int(pending.batch.size.sum()), self.executables.token_buckets)

    def make_masks(self, pending: PendingStep, inputs: MaskInputs) -> Masks:
        _, samples = self.executables.sample_sizes[self.padded_tokens(pending)]
        masks = self.executables.blank_masks(samples)
        self.mask_runner.fill(masks, pending.rows.tolist(), inputs)
        return masks

    def commit(self, result: StepResult) -> None:
        """A pipeline's first stage hears what the last has sampled. A whole model knows already."""
        if self.config.device.model.is_last:
            return
        sizes, runs = self.config.scheduler, list(result.rows)
        row = np.zeros(sizes.runs, np.int32)
        token = np.full((sizes.results, sizes.runs), NO_TOKEN, np.int32)
        row[runs], token[:, runs] = (
            list(result.rows.values()),
            result.sampled.progress.token[:, runs],
        )
        if (token != NO_TOKEN).any():
            self.device = self.executables.append_sampled(self.device, (row, token))

    def collect(self, pending: PendingStep) -> tuple[Sampled, TokenLogprobs | None, StepStates]:
        """Waits for a step. Returns what it sampled, its scores and its hidden states, in NumPy."""
        assert pending.sampled
        sampled, scores = pending.sampled.on_host().unpack(), pending.scores
        return sampled, scores and jax.device_get(scores), pending.states_on_host()

    def pool(self, sequences: list[Sequence]) -> None:
        """Turns each one's sum of states into its vector. The host's rounding could differ."""
        for task in "embed", "classify":
            own = [(x, x.pooling) for x in sequences if x.pooling and x.pooling.task == task]
            for some in (own[i : i + POOLED_AT_ONCE] for i in range(0, len(own), POOLED_AT_ONCE)):
                pooled = self.executables.blank_pooled()
                for i, (x, params) in enumerate(some):
                    pooled.total[i], pooled.tokens[i] = x.state_sum, len(x.prompt[x.states_from :])
                    pooled.normalize[i], pooled.dimensions[i] = params.normalize, params.dimensions
                pool = self.executables.pool(task)
                vectors = np.asarray(pool(self.weights, pooled, np.int32(len(some))))
                for vector, (x, params) in zip(vectors, some, strict=False):
                    width = params.dimensions if task == "embed" else None
                    x.vector, x.state_sum = vector[:width].copy(), None

    def add_requests(self, new: SequenceByRow, events: list[Arrivals]) -> None:
        """`events` are those that told the scheduler of the same requests."""
        for event in events:
            if self.config.device.history:
                arrived = [new[row].arrival(row) for row in event.row[: event.total].tolist()]
                event = sample_history.with_prompt_keys(event, arrived)
            if not (user := self.config.device.user).is_empty:
                inputs = [new[row].user_inputs for row in event.row[: event.total].tolist()]
                event = event._replace(user_inputs=user.encode(inputs, len(event.row)))
            self.device = self.executables.add_requests(self.device, packed_arrivals(event))
        for row, sequence in new.items():
            self._needs_full_sampler[row] = not is_simple_greedy(sequence.params)
            is_scored = sequence.scored or sequence.given_output
            self._scored_until[row] = sequence.start_length - 1 if is_scored else 0
            self._scored_from[row] = sequence.scores_from
            self._states_from.pop(row, None)
            if sequence.states_from is not None:
                self._states_from[row] = sequence.states_from

    def warm_up(self, also_compile: Iterable[Compilable], prefill_only: bool) -> None:
        compiled, sizes, needed = self.executables, self.config.scheduler, list(also_compile)
        stages = set(possible_stages(sizes))
        if not sizes.gates:  # A worker takes no new weights.
            weights = without_draft(self.base_weights)
            needed += weight_update.executables(self.config.device.model, weights)
            if head := self.config.device.mtp_head:
                needed += weight_update.executables(head, self.base_weights["draft"])
        if prefill_only:
            stages -= {Stage.PROPOSE_DRAFTS, Stage.FORWARD_AND_SAMPLE}
            needed += compiled.for_prefill()
        of_stages = [x for stage in Stage if stage in stages for x in compiled.of_stage(stage)]
        compile_all([*of_stages, *needed], platforms.current().compile_threads)
        self.offloader.pin()

    def update_weights(self, weights: Weights) -> None:
        model, old = self.config.device.model, without_draft(self.base_weights)
        if wide := weight_update.widened(model, weights):
            static, model = self.config.device.with_model(wide), wide
            old = weight_update.allocate(model, static.dtype, static.weight_format)
            self.config = dataclasses.replace(self.config, device=static)
            self.executables = model_executables_for(self.config)
        self.base_weights = self.base_weights | weight_update.overwrite(model, old, weights)
        if head := self.config.device.mtp_head:
            draft = weight_update.copy_lm_head(head, self.base_weights["draft"], model, weights)
            self.base_weights = self.base_weights | {"draft": draft}
        self._set_adapters(self._slots)

    def sleep(self) -> None:
        # Memory that a step in flight still uses would not be free yet.
        self._rope_tables = jax.block_until_ready(self.device).rope_tables
        self._history, self.device = self.device.history, None

    def wake_up(self) -> None:
        if self.device is None:
            self.device = jax.block_until_ready(self._init(self._rope_tables))
            self.device = self.device._replace(history=self._history)
            del self._rope_tables, self._history

    def clear_host_tier(self) -> None:
        self.offloader.clear()

    def checksum(self) -> str:
        return identity.of_weights(self.config.device, self.base_weights)

    @property
    def draft_weights(self) -> Weights:
        return self.base_weights.get("draft", {})

    def close(self) -> None:
        self.mask_runner.close()

    def read_pages(self, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        return self.executables.read_pages(self.device.arena, pool, sheets)

    def write_pages(self, pool: int, sheets: np.ndarray, pages: list[jax.Array]) -> None:
        arena = self.executables.write_pages(self.device.arena, pool, sheets, pages)
        self.device = self.device._replace(arena=arena)

    def _init(self, rope_tables: PyTree) -> PyTree:
        user = self.config.user.first_state(self.config.scheduler.rows)
        return self.executables.init(rope_tables, user)

    def _set_adapters(self, slots: lora_slots.Slots) -> None:
        self._slots, self.weights = slots, lora_slots.attach(self.base_weights, slots)

    def _commit_drafts(self, pending: PendingStep) -> None:
        folded = pending.decisions.folded
        self.device = self.executables.commit_drafts(self.weights, self.device, folded)

    def _offload(self, pending: PendingStep) -> None:
        self.offloader.store(self.device.arena, pending.stores)

    def _start_rows(self, pending: PendingStep) -> None:
        """The loops are the host's, since one on a GPU would make the host wait at every turn."""
        compiled, new_rows = self.executables, pending.scheduled.new_rows.on_host()
        for first in range(0, pending.scheduled.starting, compiled.rows_at_once):
            self.device = compiled.start_rows(self.device, new_rows, np.int32(first))
        # Sources are cached pages and destinations are new, so no copy reads what another wrote.
        for pool, (source, destination) in enumerate(zip(*new_rows.unpack().copies, strict=True)):
            real, at_once = np.flatnonzero(source != OUT_OF_RANGE), compiled.copies_at_once[pool]
            for some in (real[i : i + at_once] for i in range(0, len(real), at_once)):
                self.write_pages(pool, destination[some], self.read_pages(pool, source[some]))

    def _load_adapters(self, pending: PendingStep) -> None:
        for row in np.flatnonzero(pending.decisions.loaded).tolist():
            lora, slot = pending.sequences[row].adapter, pending.decisions.slot[row]
            assert lora
            padded = self.executables.pad_adapter(lora.weights)
            self._set_adapters(self.executables.load_adapter(self._slots, slot, padded))

    def _encode(self, pending: PendingStep) -> None:
        for row in np.flatnonzero(pending.decisions.encoded).tolist():
            source, slot = pending.sequences[row].source, pending.decisions.slot[row]
            ids = np.zeros(_round_up(len(source), self.executables.source_buckets), np.int32)
            ids[: len(source)] = source
            encode = self.executables.encoder(len(ids))
            self.device = encode(self.weights, self.device, ids, np.int32(row), slot)

    def _begin_restore(self, pending: PendingStep) -> None:
        # The batch goes first, or it would queue behind the pages and hold the compute up.
        sharding = mesh.with_shardings(self.executables.place, pending.packed.words).sharding
        words = jax.make_array_from_process_local_data(sharding, pending.packed.words)
        pending.packed = dataclasses.replace(pending.packed, words=words)
        pending.restoring = self.offloader.begin_loads(pending.loads)

    def _propose_drafts(self, pending: PendingStep) -> None:
        runs = _round_up(pending.rows.size, self.executables.draft_buckets)
        propose = self.executables.propose[runs, self._is_greedy(pending)]
        self.device = propose(self.weights, self.device, pending.packed)

    def _forward_and_sample(self, pending: PendingStep) -> None:
        compiled, rows = self.executables, pending.rows
        if pending.decisions.steps > 1:
            runs = _round_up(rows.size, compiled.burst_buckets)
            cascade = use_cascade(self.config.device, runs, pending.decisions)
            self._count_steps(int(pending.decisions.steps), runs, cascade)
            burst = compiled.burst[runs, self._is_greedy(pending), cascade]
            self.device, pending.sampled = burst(self.weights, self.device, pending.packed)
        else:
            self._single_step(pending)
        if pending.sampled:
            pending.sampled.words.copy_to_host_async()  # type: ignore[union-attr]

    def _snapshot(self, pending: PendingStep) -> None:
        self.device = self.executables.snapshot(self.device, pending.snapshots)

    def _finish_restore(self, pending: PendingStep) -> None:
        arena = self.offloader.finish_loads(self.device.arena, pending.restoring)
        self.device = self.device._replace(arena=arena)

    def _compact(self, pending: PendingStep) -> None:
        self.device = self.executables.compact(self.device, pending.compaction)

    def _count_steps(self, steps: int, tokens: int, cascade: bool, by_layer: bool = False) -> None:
        if tokens not in self._is_persistent:
            self._is_persistent[tokens] = is_persistent(self.config.device, self.weights, tokens)
        kernel = "persistent" if self._is_persistent[tokens] and not by_layer else "separate"
        self.steps_by_kernel["cascade" if cascade else kernel] += steps

    def _is_greedy(self, pending: PendingStep) -> bool:
        is_processed = self.config.device.user.processor
        return not (is_processed or self._needs_full_sampler[pending.rows].any())

    def _request_mask_inputs(self, pending: PendingStep) -> None:
        """Goes before the forward pass, so that the host can make masks while that runs."""
        if pending.is_masked and self.config.device.model.is_first:
            pending.mask_inputs = inputs = self.executables.mask_inputs(self.device, pending.packed)
            inputs.words.copy_to_host_async()

    def _readers(self, pending: PendingStep) -> list[Sequence]:
        """The sequences that read some of the step's states."""
        if not self._states_from:
            return []
        ends = pending.decisions.position + pending.decisions.tokens
        rows = (x for x in pending.rows.tolist() if ends[x] > self._states_from.get(x, ends[x]))
        return [pending.sequences[x] for x in rows]

    def _needs_scores(self, pending: PendingStep) -> bool:
        rows, decisions = pending.rows, pending.decisions
        start, end = decisions.position[rows], decisions.position[rows] + decisions.tokens[rows]
        return bool(((start < self._scored_until[rows]) & (end > self._scored_from[rows])).any())

    def _single_step(self, pending: PendingStep) -> None:
        compiled, static, tokens = self.executables, self.config.device, self.padded_tokens(pending)
        size, first = compiled.sample_sizes[tokens], static.model.first_layer
        cascade = use_cascade(static, size[0], pending.decisions)
        readers = self._readers(pending)
        read = {i - first for x in readers if x.readings for i in x.readings.layers.values()}
        layers = sorted(read.intersection(range(len(static.model.layers))))
        self._count_steps(1, tokens, cascade, by_layer=bool(layers))
        forward = (compiled.reading_forward if layers else compiled.forward)(tokens, cascade)
        sample = compiled.sample[*size, self._is_greedy(pending)]
        if pending.is_masked:
            sample = compiled.sample_masked[size]
        self._request_mask_inputs(pending)
        if static.model.is_last and not sample.is_compiled:
            compile_all([forward, sample])
        # Each layer's states leave the device at once, since the memory plan has no room for all.
        args = pending.packed, pending.activations, *((layers, np.array) if layers else ())
        self.device, last, every, readings = forward(self.weights, self.device, *args)
        if every and self._needs_scores(pending):
            pending.scores = compiled.score[tokens](self.weights, self.device, every)
        if readers:
            names = (x.name for x in static.own_hooks.values() if not x.edits)
            pending.states.update(zip(names, readings.hook_outputs, strict=True))
            if every and any(x.pooling for x in readers):
                pending.states[FINAL] = every.states
            jax.copy_to_host_async(list(pending.states.values()))
            pending.states.update(
                zip((first + i for i in layers), readings.hidden_states, strict=True)
            )
        if not static.model.is_last:
            pending.activations = last
            return
        if pending.mask_inputs:
            pending.masks = self.make_masks(pending, pending.mask_inputs.on_host().unpack())
        masks = [pending.masks] * pending.is_masked
        self.device, pending.sampled = sample(self.weights, self.device, last, *masks)
        pending.activations = pending.masks = None
        if compiled.observe:
            self.device = compiled.observe[tokens](self.weights, self.device, every)


_STAGE_METHODS = {
    Stage.COMMIT_DRAFTS: ModelRunner._commit_drafts,
    Stage.OFFLOAD: ModelRunner._offload,
    Stage.START_ROWS: ModelRunner._start_rows,
    Stage.LOAD_ADAPTERS: ModelRunner._load_adapters,
    Stage.ENCODE: ModelRunner._encode,
    Stage.BEGIN_RESTORE: ModelRunner._begin_restore,
    Stage.PROPOSE_DRAFTS: ModelRunner._propose_drafts,
    Stage.FORWARD_AND_SAMPLE: ModelRunner._forward_and_sample,
    Stage.SNAPSHOT: ModelRunner._snapshot,
    Stage.FINISH_RESTORE: ModelRunner._finish_restore,
    Stage.COMPACT: ModelRunner._compact,
}


def _round_up(size: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect.bisect_left(buckets, size)]
