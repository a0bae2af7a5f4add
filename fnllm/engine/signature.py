"""Shows the Engine's options and its methods' arguments to type checkers, editors and `help`."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, get_args, get_origin

from jax.sharding import Mesh
from pydantic import Field

from fnllm.config.options import EngineOptions
from fnllm.engine.calls import PreparedCall
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.option_models import declared
from fnllm.replicas.options import ReplicaOptions

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Init = Callable[..., None]

if TYPE_CHECKING:

    class EngineArguments(EngineOptions, ReplicaOptions, frozen=True):
        model: hub.ModelName | Model = Field(kw_only=False)
        weights: Weights | None = None
        weight_version: int = 0
        mesh: Mesh | None = None
        block_size: int | None = None
else:

    class EngineArguments(ReplicaOptions, EngineOptions, frozen=True): ...


def with_keywords_of(
    options: Callable[P, object],
) -> Callable[[Init], Callable[Concatenate[object, P], None]]:
    """For an `__init__` whose last parameter is `**keywords`."""

    def decorate(init: Init) -> Init:
        *named, _ = inspect.signature(init).parameters.values()
        for name, field in declared(options).items():  # type: ignore[arg-type]
            named.append(Parameter(name, Parameter.KEYWORD_ONLY, default=field.default))
        vars(init)["__signature__"] = inspect.Signature(named)
        return init

    return decorate


def described_as(prepare: Callable[..., object], call: F, owner: str, returns: object = None) -> F:
    """Gives a method the name, the docstring and the arguments of the one that prepares it."""
    signature = inspect.signature(prepare)
    returns = returns or signature.return_annotation
    if get_origin(returns) is PreparedCall:
        [returns] = get_args(returns)
    functools.update_wrapper(call, prepare, ("__name__", "__doc__"))
    call.__qualname__ = f"{owner}.{call.__name__}"
    call.__annotations__ = prepare.__annotations__ | {"return": returns}
    vars(call)["__signature__"] = signature.replace(return_annotation=returns)
    return call
