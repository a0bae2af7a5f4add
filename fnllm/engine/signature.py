"""Shows the Engine's options as its keywords, to type checkers, editors and `help`."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from jax.sharding import Mesh
from pydantic import Field

from fnllm.config.options import EngineOptions
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.option_models import declared

P = ParamSpec("P")
Init = Callable[..., None]

if TYPE_CHECKING:

    class EngineArguments(EngineOptions, frozen=True):
        model: hub.ModelName | Model = Field(kw_only=False)
        weights: Weights | None = None
        weight_version: int = 0
        mesh: Mesh | None = None
        block_size: int | None = None
else:
    EngineArguments = EngineOptions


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
