"""Hooks: a user's pure functions of one token's residual stream, which read or edit it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int32

from fnllm.arrays import Int
from fnllm.errors import InputError, error_context
from fnllm.models.spec import Model
from fnllm.models.traced_function import Constants, TracedFunction, trace
from fnllm.models.user_weights import is_traced
from fnllm.validation import as_list, integer, show

MAX_HOOKS = 256
MAX_INPUT_SIZE = 2**16

# From one token's state, its position and its request's input.
HookFn = Callable[[Float32[Array, " width"], Int, Float32[Array, "*input"]], Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """A pure function `(state, position, input)` of one token's residual stream after `layer`.

    Attributes:
      layer: From 0, or from the end if negative.
      edit: Returns the state that the next layer gets.
      read: Returns an array to report for the token. A hook has this or `edit`.
      input: For requests that give none. Those that do must give numbers of this shape.
    """

    layer: int
    _: dataclasses.KW_ONLY
    edit: HookFn | None = None
    read: HookFn | None = None
    input: ArrayLike = 0.0

    def __post_init__(self) -> None:
        given = [x for x in (self.edit, self.read) if x is not None]
        if len(given) != 1 or not callable(given[0]):
            raise InputError("a Hook needs one function, as either edit= or read=")


class HookSpec(NamedTuple):
    """All that is static in a hook."""

    name: str
    layer: int
    edits: bool
    fn: TracedFunction
    input_shape: tuple[int, ...]

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)


class HookArrays(NamedTuple):
    """The rest of a hook, for some sequences."""

    constants: Constants
    input: Float32[Array, "sequences size"]
    active: Int32[Array, " sequences"] | None = None  # 0 for a sequence that turned it off.


def check_hooks(name: str, hooks: object) -> dict[str, Hook]:
    if not isinstance(hooks, Mapping) or not all(
        isinstance(key, str) and isinstance(x, Hook) for key, x in hooks.items()
    ):
        raise InputError(f"{name} must map names to fnllm.Hook objects, not {show(hooks)}")
    if len(hooks) > MAX_HOOKS:
        raise InputError(f"{name} has {len(hooks)} entries; the limit is {MAX_HOOKS}")
    return dict(hooks)


def trace_hooks(
    model: Model, hooks: object, differentiable: bool = False
) -> list[tuple[HookSpec, HookArrays]]:
    """Each with its default input, in the order given."""
    named = {} if hooks is None else check_hooks("hooks", hooks)
    return [_trace_hook(model, name, hook, differentiable) for name, hook in named.items()]


def layer_index(name: str, model: Model, layer: object) -> int:
    """From 0."""
    layers = len(model.layers)
    return integer(-layers, layers - 1)(name, layer) % layers


def layer_indices(model: Model, hidden_states: object) -> dict[int, int]:
    """Each layer as the user numbers it, and from 0."""
    layers = [] if hidden_states is None else as_list("hidden_states", hidden_states)
    indices = [layer_index("each of hidden_states", model, x) for x in layers]
    return dict(zip(map(int, layers), indices, strict=True))


def refuse_unknown_inputs(specs: Sequence[HookSpec], inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"hook_inputs must map the names of hooks to inputs, not {show(inputs)}")
    names = [x.name for x in specs]
    for name in inputs.keys() - set(names):
        known = f"the hooks are: {', '.join(names)}" if names else "there are no hooks"
        raise InputError(f"hook_inputs names {show(name)}, but {known}")


def as_input(name: str, value: Any) -> Any:
    """In float32, and in NumPy unless it is traced."""
    with error_context(f"the input of hook {show(name)} must be a number or an array of them"):
        x = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if x.dtype.kind in "OSUc":
            raise ValueError(f"it is {show(value)}")
        return x.astype(np.float32)


def _trace_hook(
    model: Model, name: str, hook: Hook, differentiable: bool
) -> tuple[HookSpec, HookArrays]:
    title, default = f"hook {show(name)}", as_input(name, hook.input)
    layer = layer_index(f"the layer of {title}", model, hook.layer)
    if not 0 < default.size <= MAX_INPUT_SIZE:
        raise InputError(f"the input of {title} must have 1 to {MAX_INPUT_SIZE} numbers")
    types = ((model.width,), np.float32), ((), np.int32), (default.shape, np.float32)
    function = hook.edit or hook.read
    assert function
    like = (jax.ShapeDtypeStruct(*x) for x in types)
    fn, constants = trace(title, function, *like, differentiable=differentiable)
    if hook.edit and fn.shape != (model.width,):
        raise InputError(f"{title} must return a state of shape ({model.width},), not {fn.shape}")
    if 0 in fn.shape:
        raise InputError(f"{title} returns an empty array, of shape {fn.shape}")
    spec = HookSpec(name, layer, hook.edit is not None, fn, default.shape)
    return spec, HookArrays(constants, default.reshape(1, -1))
