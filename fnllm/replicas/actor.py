"""The Ray actor that holds one replica."""

import dataclasses
import os
import sys
from typing import Any

import jax
import ray

from fnllm.device.user_functions import UserCode, UserFunctions
from fnllm.engine import inproc_client
from fnllm.errors import InputError
from fnllm.models import registry
from fnllm.models.checkpoint import hub
from fnllm.models.traced_function import TracedFunction
from fnllm.models.weight_spec import Weights
from fnllm.replicas.messages import Command, Description, ReplicaReport, StartArguments
from fnllm.replicas.reporting_client import ReportingClient

CONCURRENT_CALLS = 3  # Of `execute`, `take_report` and `read_weights`.


class ReplicaActor:
    """It is empty until `start`, so that Ray can restart it without knowing the latest state."""

    def __init__(self) -> None:
        self._is_used = False

    def locate(self) -> str:
        """Its node's id. A process that has had an engine ends, and Ray asks the next one."""
        if self._is_used:
            os._exit(1)
        return ray.get_runtime_context().get_node_id()

    def start(self, arguments: StartArguments) -> Description | InputError:
        self._is_used = True
        for name, value in arguments.environment.items():
            os.environ.setdefault(name, value)
        for name, value in arguments.jax_config.items():
            jax.config.update(name, value)
        if arguments.hides_torch:  # transformers would spend seconds importing it.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        for name, family in arguments.families.items():
            registry.register_family(name, family)
        weights: Any = arguments.weights and ray.get(arguments.weights)
        given = arguments.model, arguments.keywords, weights, arguments.weight_version
        try:
            client, preparer = inproc_client.start(*given, kind=ReportingClient)
        except InputError as error:
            return error
        assert isinstance(client, ReportingClient)
        self._client = client
        # Or a slow grammar would hold up the requests behind it, and might be too slow only here.
        preparer.sequence_builder.grammars.is_checked_elsewhere = True
        client.start_stepping(preparer.sequence_builder)
        info = client.info._replace(
            model=client.info.model.unsharded, user=_without_code(client.info.user)
        )
        return Description(info, client.identity(), preparer.identity(None), os.getpid())

    def execute(self, commands: list[Command]) -> list[Any]:
        """Each one's result, or the exception that it has raised and the engine has survived."""
        results = []
        for method, args in commands:
            try:
                results.append(getattr(self._client, method)(*args))
            except Exception as error:
                if self._client.is_closed:
                    raise
                results.append(error)
        return results

    def take_report(self) -> ReplicaReport:
        return self._client.take_report()

    def read_weights(self, model: hub.ModelName) -> Weights | InputError:
        """Apart from `execute`, so that new requests do not wait for it."""
        try:
            return self._client.read_weights(model)
        except InputError as error:
            return error


def _without_code(user: UserFunctions) -> UserFunctions:
    """Enough to check a request's inputs. Traced code cannot be pickled."""

    def shapes(fn: TracedFunction) -> TracedFunction:
        return dataclasses.replace(fn, constant_types=(), call=NotImplemented, rules=None)

    hooks = tuple(x._replace(fn=shapes(x.fn)) for x in user.code.hooks)
    code = UserCode(hooks, user.code.processor and shapes(user.code.processor))
    return UserFunctions(
        code, user.digests, tuple(x._replace(constants=()) for x in user.hook_arrays)
    )
