"""Takes an Engine's requests to the core and their results back, a whole step or none at a time.

Any thread may call it. Of those that wait in `run`, one at a time takes the steps for all.
"""

import abc
import collections
import contextlib
import dataclasses
import itertools
import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from fnllm.core.engine_core import CoreOutputs
from fnllm.device.user_functions import UserFunctions
from fnllm.engine import console
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.memory.memory_plan import MemoryPlan
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Decision, Update
from fnllm.requests.explanation import Explanation
from fnllm.requests.sequence import Sequence
from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.threads import FairLock
from fnllm.validation import show

IDLE_WAIT_SECONDS = 0.05  # An idle step's wait for prefill workers, for which other calls wait too.


class CoreInfo(NamedTuple):
    """What only a core that has started can tell, and that requests are checked against."""

    model: Model
    dtype: np.dtype
    kernels: str
    adapter_slots: int
    adapter_rank: int
    user: UserFunctions
    user_identity: Identity
    sizing: MemoryPlan


@dataclasses.dataclass(eq=False)
class _Call:
    """One call of `run`."""

    unfinished: set[Sequence]
    error: str = ""


class EngineCoreClient(abc.ABC):
    """The core is in this process (`InprocClient`), or there are several (`ReplicaClient`)."""

    def __init__(self, info: CoreInfo, resources: contextlib.ExitStack) -> None:
        self.info, self.is_closed = info, False
        self._release = weakref.finalize(self, resources.close)
        self._submitted: dict[Hashable, set[Sequence]] = {}
        self._updates: list[Update] = []
        self._unread: set[Hashable] = set()  # Finished requests whose last update is among those.
        self._calls: dict[Sequence, _Call] = {}
        self._stepping: _Call | None = None  # The call that takes the steps.
        self._progress = threading.Condition()  # A sequence has finished, or no call is stepping.
        self._why_closed = ""
        self.lock = FairLock()  # For the core, and all that it owns.
        self._ids = map("request-{}".format, itertools.count())

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self._updates)

    def close(self, error: BaseException | None = None) -> None:
        with self.lock:
            was_closed, self.is_closed = self.is_closed, True
            self._submitted, self._updates, self._calls = {}, [], {}
            try:
                if not was_closed:
                    self._close(error)
            finally:
                self._release()

    def require_open(self) -> None:
        if self.is_closed:
            raise InputError(f"the engine is closed{self._why_closed}")

    def require_awake(self) -> None:
        if self.is_sleeping():
            raise InputError("the engine is asleep; call wake_up() first")

    def new_id(self) -> Hashable:
        return next(x for x in self._ids if x not in self._submitted)

    def queue(self, choices: list[Sequence]) -> None:
        """Those of one request."""
        request_id = choices[0].request_id
        with self.lock:
            self.require_awake()
            if request_id in self._submitted or request_id in self._unread:
                raise InputError(f"request_id {show(request_id)} is in use")
            self._set_deadline(choices)
            with self.atomic_step():
                self._add(choices)
                self._submitted[request_id] = set(choices)

    def get_updates(self, timeout: float) -> list[Update]:
        self.require_open()
        end = time.monotonic() + timeout
        # Short waits let time-outs and Ctrl-C in.
        while self._submitted and not self._updates:
            self.step(min(end - time.monotonic(), IDLE_WAIT_SECONDS))
            if not self._awaits_others() or time.monotonic() >= end:
                break
        with self.lock:
            updates, self._updates = self._updates, []
            self._unread.clear()
        return updates

    def cancel(self, request_id: Hashable) -> None:
        with error_context("request_id"):  # An error inside a step would close the engine.
            hash(request_id)
        with self.atomic_step():
            self._cancel(self._submitted.pop(request_id, ()))
            self._updates = [x for x in self._updates if x.request_id != request_id]
            self._unread.discard(request_id)

    def finish_requests(self) -> None:
        """Other threads' requests too. The caller holds the lock, so no new one comes."""
        while self._submitted or self._calls:
            self.step(IDLE_WAIT_SECONDS)

    def commit_in_flight(self) -> None:
        with self.atomic_step():
            self._deliver(self._commit_in_flight())

    def run(self, sequences: list[Sequence], progress: bool | None) -> None:
        call, left = _Call(set(sequences)), len(sequences)
        try:
            with self.lock:
                self.require_awake()
                with self.atomic_step():
                    self._calls |= dict.fromkeys(sequences, call)
                    self._add(sequences)
            with console.progress_bar(len(sequences), progress) as advance:
                while left:
                    self._await_fewer(call, left)
                    if call.error:
                        raise InputError(call.error)
                    advance(left - (left := len(call.unfinished)))
        finally:
            with self._progress:
                self._stepping = None if self._stepping is call else self._stepping
                self._progress.notify_all()
            if call.unfinished:
                self._abandon(call)

    @contextlib.contextmanager
    def atomic_step(self) -> Iterator[None]:
        """Ctrl-C waits. Anything else closes the engine, as half a step would give wrong text."""
        with console.uninterrupted(), self.lock:
            try:
                yield
            except BaseException as error:
                if not self.is_closed:
                    self._why_closed = f", since {type(error).__name__} was raised in mid-step"
                    self.close(error)
                raise

    def step(self, timeout: float = 0) -> None:
        with self.atomic_step():
            self._deliver(self._step(timeout))

    def _deliver(self, outputs: CoreOutputs) -> None:
        updates, finished = outputs
        self._updates += updates
        for sequence in finished:
            self._finish(sequence)
        if finished:
            with self._progress:
                self._progress.notify_all()

    def _await_fewer(self, call: _Call, left: int) -> None:
        """Returns once fewer than `left` of the call's sequences are unfinished."""
        with self._progress:
            self._progress.wait_for(
                lambda: len(call.unfinished) < left or self._stepping in (None, call)
            )
            self._stepping = self._stepping or call
        while len(call.unfinished) == left:
            with self.atomic_step():
                if len(call.unfinished) == left:  # Another thread may have taken steps meanwhile.
                    self._deliver(self._step(IDLE_WAIT_SECONDS))

    def _finish(self, sequence: Sequence) -> None:
        if call := self._calls.pop(sequence, None):
            if sequence.never_admitted and sequence.completion:
                call.error = str(sequence.completion.stop_reason)
            call.unfinished.remove(sequence)
        else:
            self._submitted[sequence.request_id].remove(sequence)
            if not self._submitted[sequence.request_id]:
                del self._submitted[sequence.request_id]
                self._unread.add(sequence.request_id)

    def _abandon(self, call: _Call) -> None:
        with self.atomic_step():
            added = [x for x in call.unfinished if self._calls.pop(x, None)]
            if not self.is_closed:
                self._cancel(added)

    # What each kind of client does in its own way. The caller holds the lock for these.

    @abc.abstractmethod
    def _set_deadline(self, choices: list[Sequence]) -> None:
        """From their request's, which counts from now."""

    @abc.abstractmethod
    def _add(self, sequences: list[Sequence]) -> None: ...

    @abc.abstractmethod
    def _cancel(self, sequences: Iterable[Sequence]) -> None: ...

    @abc.abstractmethod
    def _step(self, timeout: float) -> CoreOutputs: ...

    @abc.abstractmethod
    def _commit_in_flight(self) -> CoreOutputs: ...

    @abc.abstractmethod
    def _close(self, error: BaseException | None) -> None:
        """Before the resources are released."""

    @abc.abstractmethod
    def require_no_workers(self, method: str) -> None: ...

    @abc.abstractmethod
    def check_weights(self, params: PyTree) -> Any:
        """Returns them as `update_weights` takes them."""

    @abc.abstractmethod
    def update_weights(self, weights: Any, version: WeightVersion) -> None: ...

    @abc.abstractmethod
    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None: ...

    @abc.abstractmethod
    def rebalance(self, ratio: tuple[float, ...]) -> None: ...

    @abc.abstractmethod
    def sleep(self) -> None: ...

    # These take the lock themselves if they need it. Most are the Engine's methods.

    @abc.abstractmethod
    def _awaits_others(self) -> bool:
        """Whether the last step had nothing to do but to wait for another process."""

    @abc.abstractmethod
    def wake_up(self) -> None: ...

    @abc.abstractmethod
    def is_sleeping(self) -> bool: ...

    @abc.abstractmethod
    def set_paused(self, paused: bool) -> None:
        """For cores that take their steps without being asked."""

    @abc.abstractmethod
    def warm_up(self, hidden_states: bool) -> None: ...

    @abc.abstractmethod
    def identity(self) -> Identity:
        """The model's parts."""

    @abc.abstractmethod
    def weight_version(self, adapter: LoraRequest | None) -> int: ...

    @abc.abstractmethod
    def read_weights(self, model: hub.ModelName) -> Weights: ...

    @abc.abstractmethod
    def decisions(self) -> collections.deque[Decision]: ...

    @abc.abstractmethod
    def steps_by_kernel(self) -> collections.Counter[str]: ...

    @abc.abstractmethod
    def explain(self, request_id: Hashable, index: int) -> Explanation: ...

    @abc.abstractmethod
    def shadow_report(self) -> ShadowReport: ...

    @abc.abstractmethod
    def kv_pool_ratio(self) -> tuple[float, ...]: ...

    @abc.abstractmethod
    def kv_cache_usage(self) -> tuple[float, ...]: ...
