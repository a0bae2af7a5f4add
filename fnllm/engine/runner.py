"""Owns the device's state, and carries out the scheduler's plans there."""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnllm.configuration import Config
from fnllm.device import state as device_state
from fnllm.device.compute import Hidden, without_draft
from fnllm.engine import guides, programs, sequence
from fnllm.engine import weights as in_memory
from fnllm.engine.host_tier import HostTier
from fnllm.engine.packing import Packed, pack
from fnllm.engine.program import compile_all
from fnllm.engine.scheduling import Scheduler
from fnllm.engine.sizing import Sizing
from fnllm.errors import blame
from fnllm.models import adapters, mesh
from fnllm.models.spec import Weights
from fnllm.sampling.rules import is_plain
from fnllm_kernels import Backend, Rating

Seated = Mapping[int, sequence.Sequence]


class Flight(NamedTuple):
    """A plan that has been dispatched and not committed."""

    step: int
    packed: Packed
    batch: Any
    decisions: Any
    sampled: Packed
    scores: Rating | None


class Landed(NamedTuple):
    """A committed plan, in NumPy."""

    step: int
    rows: dict[int, int]  # Of each run whose results count.
    decisions: Any
    sampled: Any
    scores: Rating | None


class Runner:
    def __init__(
        self,
        config: Config,
        scheduler: Scheduler,
        weights: Weights,
        eos_ids: tuple[int, ...],
        sizing: Sizing,
    ) -> None:
        self.config, self.scheduler, self._eos_ids = config, scheduler, eos_ids
        self.weights = self.base_weights = weights
        self.programs = run = programs.programs_for(config)
        if config.device.backend is Backend.PALLAS:
            with blame("the Pallas kernels cannot run this model (kernels=portable can)"):
                run.check_kernels()
        # The arena waits for the compiler, or their peaks would add.
        compile_all([*scheduler.programs, run.enrol, run.move])
        scheduler.start()
        self._tier = HostTier(run, sizing.transfer_buffer_bytes, sizing.pinned_bytes)
        self.device = run.init(device_state.rope_tables(config.device, config.scheduler))
        self._slots: adapters.Slots = {}
        if config.device.adapter_slots:
            self._set_adapters(run.no_adapters())
        # By row: whether its request needs the whole sampler, and where its scoring ends.
        self._elaborate = np.zeros(config.scheduler.rows, bool)
        self._scored_until = np.zeros(config.scheduler.rows, np.int32)
        self.guides: dict[int, guides.Guide] = {}  # Of the rows whose tokens the host masks.

    @property
    def control(self) -> Any:
        return self.scheduler.control

    def warm_up(self, prefill_only: bool = False) -> None:
        run, sizes = self.programs, self.config.scheduler
        copying = [*run.read, *run.write] if sizes.host_pages or sizes.gates else []
        rare = (
            [self.scheduler.host.order]
            + [run.compact] * bool(sizes.resized_pages)
            + [run.snapshot] * sizes.snapshots
            + [run.fold] * (sizes.layout.recurrent and sizes.drafts > 0)
            + [self.scheduler.host.holdings] * bool(sizes.gates)
            + ([run.load] if sizes.adapter_slots else [])
            + ([run.encode] if sizes.layout.cross else [])
            + (
                []
                if sizes.gates
                else [
                    self.scheduler.host.flush,
                    *in_memory.programs(self.config.device.model, self._own),
                ]
            )
        )
        # On a CPU the compiler shares memory with the arena, and the plan allows for one program.
        threads = 1 if jax.default_backend() == "cpu" else None
        compile_all(
            [*(run.for_prompts() if prefill_only else run.every_size()), *copying, *rare], threads
        )
        self._tier.pin()

    def flush(self) -> None:
        """Forgets all that is cached, in both tiers."""
        self.scheduler.flush()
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

    def enrol(self, seated: Seated) -> None:
        new = [x.arrival(row) for row, x in seated.items()]
        names = [x.request_id for x in seated.values()]
        for encoded in self.scheduler.enrol(new, names, self._eos_ids):
            self.device = self.programs.enrol(self.device, programs.packed_arrivals(encoded))
        for arrival in new:
            self._elaborate[arrival.row] = not is_plain(arrival.params)
        for row, x in seated.items():
            self._scored_until[row] = x.start_length - 1 if x.scored or x.given_output else 0
            if x.constrained:
                self.guides[row] = x.guide()

    def read(self, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        return self.programs.read_pages(self.device.arena, pool, sheets)

    def write(self, pool: int, sheets: np.ndarray, pages: list[jax.Array]) -> None:
        arena = self.programs.write_pages(self.device.arena, pool, sheets, pages)
        self.device = self.device._replace(arena=arena)

    def final_state(self, row: int) -> tuple[int, int]:
        """The position of the state that a row just finished with, and whether it was kept."""
        states = self.control.states
        return int(np.array(states.final)[row]), int(np.array(states.final_why)[row])

    @property
    def rebalancing(self) -> bool:
        return bool(self.control.balance and self.control.balance.active)

    def launch(self, step: int, clock: int, seated: Seated) -> tuple[Any, Flight | None]:
        """Schedules a step and dispatches it without waiting. Returns the decisions too."""
        report, moves, batch, copies = self.scheduler.schedule(clock)
        decisions, starts = report.unpack()
        stores, snapshots, loads, compaction = copies.on_host().unpack()
        if decisions.folded.any():
            self.device = self.programs.fold(self.weights, self.device, decisions.folded)
        if decisions.stored.any():
            self._tier.store(self.device.arena, stores)
        if starts:
            self.device = self.programs.move(self.device, pack(jax.device_get(moves), np))
        self._prepare(decisions, seated)
        given, arriving = batch.on_host(), []
        if decisions.restored.any():
            # The batch goes first, or it would queue behind the pages and hold the compute up.
            given, arriving = self._send_ahead(given), self._tier.begin_loads(loads)
        flight = self._compute(step, batch, given, decisions)
        if decisions.snapshot.any():
            self.device = self.programs.snapshot(self.device, snapshots)
        if arriving:
            arena = self._tier.finish_loads(self.device.arena, arriving)
            self.device = self.device._replace(arena=arena)
        if decisions.resizing.goal.any():
            self.device = self.programs.compact(self.device, compaction)
        return decisions, flight

    def land(self, flight: Flight) -> Landed:
        """Waits for a plan's results, and commits them."""
        sampled = flight.sampled.on_host().unpack()
        runs = self.scheduler.commit(flight.packed, sampled.progress)
        scores = flight.scores and jax.device_get(flight.scores)
        rows = dict(zip(runs, flight.batch.row[runs].tolist(), strict=True))
        return Landed(flight.step, rows, flight.decisions, sampled, scores)

    def _send_ahead(self, batch: Packed) -> Packed:
        sharding = mesh.placed(self.programs.place, batch.words).sharding
        words = jax.make_array_from_process_local_data(sharding, batch.words)
        return dataclasses.replace(batch, words=words)

    def _prepare(self, decisions: Any, seated: Seated) -> None:
        """Loads the adapters of rows that start, and then encodes their sources."""
        run, core = self.programs, self.config.device
        for row in np.flatnonzero(decisions.loaded).tolist():
            adapter = seated[row].adapter
            assert adapter
            padded = adapters.padded(adapter.weights, core.model, core.adapter_rank, core.dtype)
            self._set_adapters(run.load(self._slots, decisions.slot[row], padded))
        for row in np.flatnonzero(decisions.encoded).tolist():
            source, slot = seated[row].source, decisions.slot[row]
            self.device = run.encode(self.weights, self.device, source, row, slot)

    def _set_adapters(self, slots: adapters.Slots) -> None:
        self._slots, self.weights = slots, adapters.attach(self.base_weights, slots)

    def _compute(self, step: int, packed: Packed, given: Packed, decisions: Any) -> Flight | None:
        """`packed` is the batch as the scheduler made it, and `given` as the device gets it."""
        run, batch = self.programs, packed.on_host().unpack()
        rows = batch.row[batch.size > 0]
        if not rows.size:
            return None
        plain, scores = not self._elaborate[rows].any(), None
        if decisions.steps > 1:
            burst = run.burst[_round_up(rows.size, run.burst_sizes), plain]
            self.device, sampled = burst(self.weights, self.device, given)
        else:
            if batch.drafts.any():
                propose = run.propose[_round_up(rows.size, run.draft_sizes), plain]
                self.device = propose(self.weights, self.device, given)
            outlook = self._look_ahead(rows, given)
            size = _round_up(batch.size.sum(), run.sizes)
            self.device, last, every = run.forward(size)(self.weights, self.device, given)
            if (decisions.position[rows] < self._scored_until[rows]).any():
                scores = run.score[size](self.weights, self.device, every)
            sampled = self._sample(last, plain, rows, outlook)
        sampled.words.copy_to_host_async()
        return Flight(step, packed, batch, decisions, sampled, scores)

    def _look_ahead(self, rows: np.ndarray, batch: Packed) -> Packed | None:
        """Goes before `forward`, so that the host can make masks while that runs."""
        if not self.guides or self.guides.keys().isdisjoint(rows.tolist()):
            return None
        outlook = self.programs.outlook(self.device, batch)
        outlook.words.copy_to_host_async()
        return outlook

    def _sample(
        self, last: Hidden, plain: bool, rows: np.ndarray, outlook: Packed | None
    ) -> Packed:
        run, size = self.programs, (len(last.runs.row), len(last.states))
        if outlook is None:
            self.device, sampled = run.sample[*size, plain](self.weights, self.device, last)
        else:
            masks = run.blank_masks(len(last.states))
            guides.fill(masks, self.guides, rows.tolist(), outlook.on_host().unpack())
            self.device, sampled = run.sample_masked[size](self.weights, self.device, last, masks)
        return sampled


def _round_up(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]
