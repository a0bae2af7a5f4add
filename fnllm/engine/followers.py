"""Lets the first process of a model that spans several make the calls for all of them.

The first process checks each call alone. It sends what reaches its core to the others, which repeat
it on theirs. Submissions and cancels wait for the next step, and go with that step's first round.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from fnllm.core.engine_core import CoreOutputs
from fnllm.engine import call_format
from fnllm.engine.call_format import ArrayType
from fnllm.engine.engine import Engine
from fnllm.engine.inproc_client import InprocClient
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.inputs.weight_version import WeightVersion
from fnllm.models.lora.lora_slots import LoraWeights
from fnllm.models.lora.peft import LoraUpdate
from fnllm.models.weight_formats import any_quantized
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import in_floats, weight_shapes
from fnllm.requests.sequence import Sequence
from fnllm.requests.sequence_builder import SequenceBuilder
from fnllm.runtime import broadcast
from fnllm.runtime.multihost import MultiHost
from fnllm.validation import JsonObject


def hosts_of(engine: Engine) -> MultiHost | None:
    """None unless its model spans processes."""
    client = engine._client
    hosts = client.core.hosts if isinstance(client, InprocClient) else None
    return hosts if isinstance(hosts, MultiHost) else None


def lead(engine: Engine) -> None:
    """From now on this process sends its calls to the others, each of which must `follow`."""
    if not (hosts := hosts_of(engine)) or not hosts.is_first:
        raise InputError(
            "only the first process can make the calls for all; the others must follow it"
        )
    if type(client := engine._client) is InprocClient:
        engine._client = LeaderClient(client, hosts)


def follow(engine: Engine) -> None:
    """Repeats the first process's calls until it closes its Engine, and then closes this one."""
    if not (hosts := hosts_of(engine)) or hosts.is_first:
        raise InputError("only the later processes of a model that spans several follow the first")
    assert isinstance(engine._client, InprocClient)
    with engine, engine._client.lock:
        Follower(engine._client, engine._preparer.sequence_builder, hosts).run()


class LeaderClient(InprocClient):
    """Sends each call to the followers before it makes it. `Follower.run` has the other half."""

    def __init__(self, replaced: InprocClient, hosts: MultiHost) -> None:
        """It takes over the state of `replaced`, and keeps it, since its finalizer closes all."""
        vars(self).update(vars(replaced))
        replaced._open_core, self._replaced, self._hosts = None, replaced, hosts
        # By digest. When they get a new adapter, the followers drop any that has left this.
        self._sent_adapters = weakref.WeakValueDictionary[str, LoraWeights]()

    def _set_deadline(self, choices: list[Sequence]) -> None:
        """The processes use this one's clock, so they need not meet."""
        if (request := choices[0].request) and request.deadline is not None:
            deadline = round(1000 * (self.core.seconds() + request.deadline))
            for choice in choices:
                choice.deadline = deadline

    def _add(self, sequences: list[Sequence]) -> None:
        for _, group in itertools.groupby(sequences, lambda x: id(x.request)):
            first, *others = group
            assert first.request
            request = call_format.encode_request(first.request)
            adapter = first.adapter and self._send_adapter(first.adapter)
            indices = [x.index for x in (first, *others)]
            self._hosts.post(["add", request, adapter, indices, first.deadline])
        super()._add(sequences)

    def _cancel(self, sequences: Iterable[Sequence]) -> None:
        if listed := list(sequences):
            self._hosts.post(["cancel", [x.number for x in listed]])
        super()._cancel(listed)

    def _step(self, timeout: float) -> CoreOutputs:
        self._hosts.post(["step"])
        return super()._step(timeout)

    def _commit_in_flight(self) -> CoreOutputs:
        self._send("commit_in_flight")
        return super()._commit_in_flight()

    def _close(self, error: BaseException | None) -> None:
        try:
            if not error:
                with contextlib.suppress(ConnectionError):  # Then the others have stopped already.
                    self._hosts.check()
                    self._hosts.post(["close"])
                    self._hosts.gather(None)
        finally:
            super()._close(error)

    def check_weights(self, params: PyTree) -> Weights:
        weights = super().check_weights(params)
        for x in jax.tree.leaves(weights):
            if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
                raise InputError("the first process must hold the whole weights, to send them on")
        return weights

    def update_weights(self, weights: Weights, version: WeightVersion) -> None:
        weights = jax.device_get(weights)
        types = call_format.array_types(weights)
        self._send("update_weights", types, any_quantized(weights), version, arrays=weights)
        super().update_weights(weights, version)

    def update_adapter(self, adapter: LoraRequest, continues: bool) -> None:
        self._send("update_adapter", self._send_adapter(adapter), continues)
        super().update_adapter(adapter, continues)

    def rebalance(self, ratio: tuple[float, ...]) -> None:
        self._send("rebalance", ratio)
        super().rebalance(ratio)

    def sleep(self) -> None:
        self._send("sleep")
        super().sleep()

    def wake_up(self) -> None:
        with self.lock:
            self._send("wake_up")
            super().wake_up()

    def warm_up(self, hidden_states: bool) -> None:
        with self.lock:
            self._send("warm_up", hidden_states)
            super().warm_up(hidden_states)

    def identity(self) -> Identity:
        if (known := self.core.known_identity) is not None:
            return known
        with self.lock:
            self._send("identity")
            return super().identity()

    def _send(self, *call: Any, arrays: PyTree = None) -> None:
        """For a call that cannot wait for the next step. It has a round of its own."""
        self.require_open()
        with self.atomic_step():
            self._hosts.post(call)
            self._hosts.gather(None)
            if arrays is not None:
                broadcast.send(self._hosts, jax.tree.leaves(arrays))

    def _send_adapter(self, adapter: LoraRequest) -> JsonObject:
        """Sends its weights unless the followers have them, and returns the rest."""
        if (weights := adapter.weights).digest not in self._sent_adapters:
            types = {name: call_format.array_types(x) for name, x in weights.updates.items()}
            call = "keep_adapter", weights.digest, weights.rank, types, list(self._sent_adapters)
            self._send(*call, arrays=weights.updates)
            self._sent_adapters[weights.digest] = weights
        return call_format.encode_adapter(adapter)


class Follower:
    def __init__(self, client: InprocClient, builder: SequenceBuilder, hosts: MultiHost) -> None:
        self._client, self._core, self._builder, self._hosts = client, client.core, builder, hosts
        self._adapters: dict[str, LoraWeights] = {}  # By digest.
        # Or a slow grammar would hold up the steps of all, and might pass the time limit only here.
        builder.grammars.is_checked_elsewhere = True

    def run(self) -> None:
        core, client = self._core, self._client
        methods: dict[str, Any] = {
            "add": self._add,
            "cancel": self._cancel,
            "step": core.step,
            "commit_in_flight": core.commit_in_flight,
            "update_weights": self._update_weights,
            "keep_adapter": self._keep_adapter,
            "update_adapter": self._update_adapter,
            "rebalance": lambda ratio: core.rebalance(tuple(ratio)),
            "sleep": client.sleep,
            "wake_up": client.wake_up,
            "warm_up": client.warm_up,
            "identity": client.identity,
            "close": client.close,
        }
        while not client.is_closed:
            calls = self._hosts.receive()
            if calls[-1] != ["step"]:  # A step takes part in the round by itself.
                self._hosts.gather(None)
            for name, *arguments in calls:
                methods[name](*arguments)

    def _add(
        self,
        request: JsonObject,
        adapter: JsonObject | None,
        indices: list[int],
        deadline: int | None,
    ) -> None:
        lora = call_format.decode_adapter(adapter, self._adapters) if adapter else None
        choices = self._builder.sequences(call_format.decode_request(request), lora, indices)
        for choice in choices:
            choice.deadline = deadline
        self._core.add(choices)

    def _cancel(self, numbers: list[int]) -> None:
        cancelled = set(numbers)
        self._core.cancel([x for x in self._core.table.requests if x.number in cancelled])

    def _update_weights(
        self, types: list[ArrayType], are_quantized: bool, version: list[int]
    ) -> None:
        model = self._core.model_runner.config.device.model.unsharded
        like = weight_shapes(model if are_quantized else in_floats(model), jnp.float32)
        weights = jax.tree.unflatten(jax.tree.structure(like), call_format.empty_arrays(types))
        broadcast.receive(self._hosts, jax.tree.leaves(weights))
        self._core.update_weights(self._client.check_weights(weights), WeightVersion(*version))

    def _keep_adapter(
        self, digest: str, rank: int, types: dict[str, list[ArrayType]], in_use: list[str]
    ) -> None:
        self._adapters = {x: self._adapters[x] for x in in_use}
        updates = {name: LoraUpdate(*call_format.empty_arrays(x)) for name, x in types.items()}
        broadcast.receive(self._hosts, jax.tree.leaves(updates))
        self._adapters[digest] = LoraWeights(digest, rank, None, updates)

    def _update_adapter(self, adapter: JsonObject, continues: bool) -> None:
        self._core.update_adapter(call_format.decode_adapter(adapter, self._adapters), continues)
