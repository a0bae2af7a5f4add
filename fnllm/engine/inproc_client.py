"""The client of a core in this process, and the start of both."""

import collections
import contextlib
import secrets
from collections.abc import Hashable, Iterable, Mapping

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from fnllm import identity, platforms
from fnllm.config import options
from fnllm.core import model_source, startup
from fnllm.core.engine_core import CoreOutputs, EngineCore
from fnllm.disagg.prefill_worker import start_children
from fnllm.engine.calls import CallPreparer
from fnllm.engine.core_client import CoreInfo, EngineCoreClient
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs import checkpoint_settings
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.memory import planner, probe
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Decision
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence
from fnllm.runtime import aot, compile_cache, weight_update
from fnllm.runtime.shadow_runner import ShadowReport


def start(
    model: hub.ModelName | Model,
    keywords: Mapping[str, object],
    weights: Weights | None = None,
    weight_version: int = 0,
    mesh: Mesh | None = None,
    kind: "type[InprocClient] | None" = None,
) -> tuple["InprocClient", CallPreparer]:
    settings = options.parse(keywords)
    with (
        jax.set_mesh(None),
        contextlib.ExitStack() as on_failure,
        probe.shared_with(settings.children),
    ):
        resources = on_failure.enter_context(contextlib.ExitStack())
        compile_cache.enable()
        with model_source.unchanged(model):
            source = model_source.find(model, settings, weights, mesh)
            source = source._replace(weight_version=weight_version)
            startup.claim_trace_folder(settings.trace)
            find_workers = resources.enter_context(start_children(source, settings, keywords))
            startup.check_devices()
            checkpoint = checkpoint_settings.read(source.name, source.model, settings)
            core, sizing = startup.start(
                source, settings, resources, checkpoint.eos_ids, checkpoint.tokenizer
            )
            client = (kind or InprocClient)(core, sizing, resources)
            seed = core.hosts.gather(secrets.randbits(256))[0]
            preparer = CallPreparer(client, checkpoint, settings, seed)
            core.hosts.require_equal(preparer.identity(None))
        if settings.transfers_kv:
            from fnllm.disagg.kv_consumer import KvConsumer

            consumer = core.kv_connector = KvConsumer(
                core, find_workers(), settings.transfer_host, sizing.link_buffer_bytes
            )
            resources.callback(consumer.close)
            consumer.connect()
        on_failure.pop_all()
    return client, preparer


class InprocClient(EngineCoreClient):
    def __init__(
        self, core: EngineCore, sizing: MemoryPlan, resources: contextlib.ExitStack
    ) -> None:
        device = core.model_runner.config.device
        info = CoreInfo(
            device.model,  # Only the tensors tell whether it has an LM head.
            device.dtype,
            str(device.backend),
            device.adapter_slots,
            device.adapter_rank,
            core.model_runner.config.user,
            identity.of_user_functions(core.model_runner.config.user, device.backend),
            sizing,
        )
        super().__init__(info, resources)
        self._open_core: EngineCore | None = core
        self.history, self._shadow = core.history, core.scheduler.shadow  # They outlive the core.

    @property
    def core(self) -> EngineCore:
        core = self._open_core
        self.require_open()
        assert core
        return core

    def _set_deadline(self, choices: list[Sequence]) -> None:
        if (request := choices[0].request) and request.deadline is not None:
            deadline = self.core.now() + round(1000 * request.deadline)
            for choice in choices:
                choice.deadline = deadline

    def _add(self, sequences: list[Sequence]) -> None:
        self.core.add(sequences)

    def _cancel(self, sequences: Iterable[Sequence]) -> None:
        self.core.cancel(sequences)

    def _step(self, timeout: float) -> CoreOutputs:
        return self.core.step(timeout)

    def _commit_in_flight(self) -> CoreOutputs:
        return self.core.commit_in_flight()

    def _close(self, error: BaseException | None) -> None:
        core, self._open_core = self._open_core, None
        if core and error:
            core.hosts.fail(error)

    def _awaits_others(self) -> bool:
        return bool(self.core.idle and self.core.kv_connector)

    def require_no_workers(self, method: str) -> None:
        if self.core.kv_connector:
            raise InputError(f"{method} cannot reach prefill_workers, which have their own copies")

    def check_weights(self, params: PyTree) -> Weights:
        config = self.core.model_runner.config.device
        weights = weight_update.checked(config.model, params)
        planner.check_update(config, weights)
        return weights

    def update_weights(self, weights: Weights, version: WeightVersion) -> None:
        self.core.update_weights(weights, version)

    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None:
        self.core.update_adapter(adapter, continues)

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        with self.atomic_step():
            self.core.rebalance(ratio)
        while self.core.scheduler.rebalancing:
            self.step()

    def sleep(self) -> None:
        with self.atomic_step():
            self.core.sleep()

    def wake_up(self) -> None:
        with self.lock:
            self.core.collective(self.core.model_runner.wake_up)

    def is_sleeping(self) -> bool:
        return self.core.model_runner.device is None

    def set_paused(self, paused: bool) -> None:
        """This core steps only when it is asked to."""

    def warm_up(self, hidden_states: bool) -> None:
        with self.lock:
            if hidden_states:
                reading = self.core.model_runner.executables.for_reading()
                aot.compile_all(reading, platforms.current().compile_threads)
            self.core.warm_up()

    def identity(self) -> Identity:
        if (known := self.core.known_identity) is not None:
            return known
        with self.lock:
            return self.core.identity()

    def weight_version(self, adapter: LoraRequest | None) -> int:
        return self.core.weight_version(adapter)

    def read_weights(self, model: hub.ModelName) -> Weights:
        return model_source.read_update(model, self.core.model_runner.config.device)

    def decisions(self) -> collections.deque[Decision]:
        return self.core.decision_log.records

    def steps_by_kernel(self) -> collections.Counter[str]:
        with self.lock:
            return self.core.model_runner.steps_by_kernel.copy()

    def explain(self, request_id: Hashable, index: int) -> Explanation:
        with self.lock:
            return self.history.explain(request_id, index)

    def shadow_report(self) -> ShadowReport:
        if self._shadow is None:
            raise InputError("this engine has no shadow option")
        with self.lock:
            rank = self._shadow.report(0, self.history.failed, self.history.unfinished)
        return ShadowReport((rank,))

    def kv_pool_ratio(self) -> tuple[float, ...]:
        with self.lock:
            scheduler = self.core.scheduler
            pools = zip(scheduler.state.pools, scheduler.config.layout.depths, strict=True)
            sheets = [int(pool.size) * depth for pool, depth in pools]
        return tuple(x / sum(sheets) for x in sheets)

    def kv_cache_usage(self) -> tuple[float, ...]:
        with self.lock:
            pools = self.core.scheduler.state.pools
            return tuple(1 - (int(x.num_free) + int(x.num_idle)) / int(x.size) for x in pools)
