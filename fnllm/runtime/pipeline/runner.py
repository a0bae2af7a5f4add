"""Stands in for a `ModelRunner`, and gives each plan to that of every stage in this process."""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from fnllm import identity
from fnllm.cache.layout import LayoutSlice
from fnllm.config.static import Config
from fnllm.device.mask_inputs import MaskInputs
from fnllm.device.sampling import Sampled
from fnllm.device.state import DeviceState
from fnllm.models.checkpoint import checksum
from fnllm.models.weight_spec import Weights
from fnllm.requests.readings import StepStates
from fnllm.requests.sequence import Sequence
from fnllm.runtime import weight_update
from fnllm.runtime.aot import Compilable
from fnllm.runtime.model_executables import ModelExecutables, copies_at_once
from fnllm.runtime.model_runner import ModelRunner, PendingStep, SequenceByRow, StepResult
from fnllm.runtime.pipeline import pages
from fnllm.runtime.pipeline.links import Arrays, PipelineLinks, Shards
from fnllm.runtime.scheduler_runner import SchedulerOutput
from fnllm.sampling.logits_processors import Masks
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.plan import RunProgress
from fnllm.threads import in_background
from fnllm_kernels import TokenLogprobs

T = TypeVar("T")

CLOSE_SECONDS = 5  # For a stage to finish, which may wait for a process that has gone.


class PipelineExecutables(NamedTuple):
    """What others ask of `ModelExecutables`, for all the stages of this process."""

    config: Config
    by_stage: list[ModelExecutables]

    @property
    def copies_at_once(self) -> tuple[int, ...]:
        return copies_at_once(self.config.device.layout)

    def page(self, pool: int) -> jax.ShapeDtypeStruct:
        """A whole page, on the first stage's devices."""
        own, depth = self.by_stage[0].page(pool), self.config.device.layout.depths[pool]
        return jax.ShapeDtypeStruct((depth, *own.shape[1:]), own.dtype, sharding=own.sharding)

    def for_reading(self) -> list[Compilable]:
        return [x for stage in self.by_stage for x in stage.for_reading()]


class Dispatched(NamedTuple):
    """A plan on one stage."""

    pending: PendingStep
    sent: Shards


class PipelineRunner:
    """A stage does its work in order, on another thread, so that none waits for a later one.

    Stages that share devices also share that order, or their collectives could deadlock.
    """

    def __init__(
        self,
        config: Config,
        runners: Mapping[int, ModelRunner],
        devices: tuple[Mesh, ...],
        links: PipelineLinks,
    ) -> None:
        """`config` is the whole model's. `runners` are this process's, by rank."""
        self.config, self.runners, self._devices, self._links = config, runners, devices, links
        self._first, self._last_rank = runners[min(runners)], len(devices) - 1
        self.eos_ids, self.mask_runner = self._first.eos_ids, self._first.mask_runner
        self.draft_weights: Weights = {}
        self._latest: dict[Mesh, Future] = {}  # The work that was last given to those devices.
        self._batches, self._thread = itertools.count(), threading.local()
        self._in_flight: dict[int, dict[int, Future[Dispatched]]] = {}  # By step and rank.

    @property
    def device(self) -> DeviceState | None:
        """None while the engine sleeps."""
        return self._first.device

    @property
    def executables(self) -> PipelineExecutables:
        return PipelineExecutables(self.config, [x.executables for x in self.runners.values()])

    @property
    def steps_by_kernel(self) -> collections.Counter[str]:
        return self._first.steps_by_kernel

    def add_requests(self, new: SequenceByRow, events: list[Arrivals]) -> None:
        if events:
            copies = {row: copy.copy(x) for row, x in new.items()}  # The originals will change.
            for rank in self.runners:
                self._submit(rank, ModelRunner.add_requests, copies, events)

    def execute(
        self, step: int, scheduled: SchedulerOutput, sequences: SequenceByRow
    ) -> PendingStep | None:
        whole = PendingStep(step, scheduled, dict(sequences))
        if not self._first.has_work(whole):
            return None
        loading = np.flatnonzero(whole.decisions.loaded).tolist()  # Their adapters may be updated.
        whole.sequences = {**whole.sequences, **{x: copy.copy(sequences[x]) for x in loading}}
        whole.is_masked = self.mask_runner.masks_any(whole.rows.tolist())
        batch, masks, by_rank = next(self._batches), None, dict[int, Future[Dispatched]]()
        for rank in range(len(self._devices)):
            if rank == self._last_rank and whole.is_masked:
                masks = self._make_masks(whole, by_rank)
            if rank in self.runners:
                args = rank, batch, whole, by_rank.get(rank - 1), masks
                by_rank[rank] = self._submit(rank, self._dispatch, *args)
        if not whole.rows.size:
            return None
        self._in_flight[step] = by_rank
        return whole

    def collect(self, pending: PendingStep) -> tuple[Sampled, TokenLogprobs | None, StepStates]:
        """Every process gets what the last stage has sampled, and the states that any has read."""
        own: dict[object, Arrays] = {}
        states: dict[object, Arrays] = {}
        for rank, dispatched in self._in_flight.pop(pending.step).items():
            on_stage = dispatched.result().pending
            states |= {key: [x] for key, x in on_stage.states_on_host().items()}
            if rank == self._last_rank:
                sampled, scores, _ = self.runners[rank].collect(on_stage)
                own = {"sampled": jax.tree.leaves(sampled), "scores": jax.tree.leaves(scores)}
        own = self._links.share(own)
        if any(pending.sequences[x].states_from is not None for x in pending.rows.tolist()):
            states = self._links.share(states)
        columns = len(RunProgress._fields)
        progress, rest = RunProgress._make(own["sampled"][:columns]), own["sampled"][columns:]
        scores = TokenLogprobs._make(own["scores"]) if own["scores"] else None
        return Sampled._make([progress, *rest]), scores, {k: x for k, [x] in states.items()}  # type: ignore[misc]

    def commit(self, result: StepResult) -> None:
        if 0 in self.runners:
            self._submit(0, ModelRunner.commit, result)

    def pool(self, sequences: list[Sequence]) -> None:
        def vectors() -> Arrays:
            self._submit(self._last_rank, ModelRunner.pool, sequences).result()
            return [np.asarray(x.vector) for x in sequences]

        if sequences:
            shared = self._links.share_from(self._last_rank, vectors)
            for x, vector in zip(sequences, shared, strict=True):
                x.vector, x.state_sum = vector, None

    def warm_up(self, also_compile: Iterable[Compilable], prefill_only: bool) -> None:
        self._on_each(ModelRunner.warm_up, list(also_compile), prefill_only)

    def update_weights(self, weights: Weights) -> None:
        self._on_each(lambda x: x.update_weights(x.config.device.model.own(weights)))
        if wide := weight_update.widened(self.config.device.model, weights):
            device = self.config.device.with_model(wide)
            self.config = dataclasses.replace(self.config, device=device)

    def sleep(self) -> None:
        self._on_each(ModelRunner.sleep)

    def wake_up(self) -> None:
        """All the stages or none."""
        with contextlib.ExitStack() as undo:
            for runner in self.runners.values():
                runner.wake_up()
                undo.callback(runner.sleep)
            undo.pop_all()

    def clear_host_tier(self) -> None:
        self._on_each(ModelRunner.clear_host_tier)

    def checksum(self) -> str:
        """That of the whole model. A weight that several stages hold counts on the first."""
        first = self.config.device.model.slices(len(self._devices))[0]
        on_first, own = first.weight_specs.keys() - {"layers"}, {}
        for rank, runner in self.runners.items():
            static = runner.config.device
            copies = {x: y for x, y in static.model.weight_specs.items() if rank and x in on_first}
            weights = runner.base_weights | jax.tree.map(lambda _: None, copies)
            own[rank] = [checksum.to_sums(identity.of_weights(static, weights))]
        return checksum.from_sums([x for [x] in self._links.share(own).values()])

    def read_pages(self, pool: int, sheets: np.ndarray) -> list[jax.Array]:
        """Whole pages, as a single stage would have them."""
        layouts, like = self._holders(pool), self.executables.page(pool)
        reads = [
            self._submit(rank, ModelRunner.read_pages, pool, x.own_sheets(pool, sheets))
            for rank, x in layouts.items()
        ]
        by_stage = jax.device_put([x.result() for x in reads], like.sharding)
        starts = tuple(x.starts[pool] for x in layouts.values())
        joined = [pages.join(len(like), starts, x) for x in zip(*by_stage, strict=True)]
        return jax.device_put(joined, like.sharding)

    def write_pages(self, pool: int, sheets: np.ndarray, whole: list[jax.Array]) -> None:
        for rank, layout in self._holders(pool).items():
            parts = [pages.part(layout.starts[pool], layout.depths[pool], x) for x in whole]
            parts = jax.device_put(parts, self.runners[rank].executables.page(pool).sharding)
            self._submit(
                rank, ModelRunner.write_pages, pool, layout.own_sheets(pool, sheets), parts
            )

    def close(self) -> None:
        """A thread that is still inside JAX when Python exits would abort the process."""
        has_all = len(self.runners) == len(self._devices)
        if not hasattr(self._thread, "is_of_stage"):  # Garbage collection may call it on any.
            concurrent.futures.wait(self._latest.values(), None if has_all else CLOSE_SECONDS)
        self.mask_runner.close()

    def _dispatch(
        self,
        runner: ModelRunner,
        rank: int,
        batch: int,
        whole: PendingStep,
        before: Future[Dispatched] | None,
        masks: Masks | None,
    ) -> Dispatched:
        own = pages.in_own_sheets(_layout(runner), whole.scheduled)
        pending = PendingStep(whole.step, own, whole.sequences)
        pending.is_masked, pending.masks = whole.is_masked, masks
        if pending.rows.size and rank:
            like = runner.executables.received(runner.padded_tokens(pending))
            kept = before.result().sent if before else {}
            pending.activations = self._links.receive(rank, batch, like, kept)
            kept.clear()
        runner.dispatch(pending)
        activations, pending.activations = pending.activations, None
        return Dispatched(
            pending, self._links.send(rank, batch, activations) if activations else {}
        )

    def _make_masks(self, whole: PendingStep, by_rank: dict[int, Future[Dispatched]]) -> Masks:
        """In every process, since each follows the grammars. The first stage has the drafts."""

        def inputs() -> Arrays:
            packed = by_rank[0].result().pending.mask_inputs
            assert packed
            return list(packed.on_host().unpack())

        return self._first.make_masks(whole, MaskInputs._make(self._links.share_from(0, inputs)))

    def _holders(self, pool: int) -> dict[int, LayoutSlice]:
        layouts = {rank: _layout(x) for rank, x in self.runners.items()}
        return {rank: x for rank, x in layouts.items() if x.depths[pool]}

    def _submit(self, rank: int, fn: Callable[..., T], *args: object) -> Future[T]:
        """Calls `fn` with that stage's runner. An error fails all the work that follows it."""
        before, runner = self._latest.get(self._devices[rank]), self.runners[rank]

        def work() -> T:
            self._thread.is_of_stage = True
            if before:
                before.result()
            return fn(runner, *args)

        self._latest[self._devices[rank]] = future = in_background(work)
        return future

    def _wait(self) -> None:
        for future in self._latest.values():
            future.result()

    def _on_each(self, fn: Callable[..., object], *args: object) -> None:
        """On this thread, once the stages have dispatched all that they were given."""
        self._wait()
        for runner in self.runners.values():
            fn(runner, *args)


def _layout(runner: ModelRunner) -> LayoutSlice:
    layout = runner.config.device.layout
    assert isinstance(layout, LayoutSlice)
    return layout
