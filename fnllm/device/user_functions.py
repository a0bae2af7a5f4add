"""A user's hooks and logits processor: their arrays on the device, and each request's inputs."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from fnllm.errors import InputError
from fnllm.models import hooks, user_weights
from fnllm.models.hooks import HookArrays, HookSpec
from fnllm.models.spec import Model
from fnllm.models.traced_function import Constants, TracedFunction, trace
from fnllm.sampling.logits_processors import BatchProcessor, for_batch
from fnllm.validation import show

UNPROCESSED = -1  # The index of a request whose sample no one reads.


class RowInputs(NamedTuple):
    hook_inputs: tuple[Float32[Array, "rows size"], ...]
    active: tuple[Int32[Array, " rows"], ...]  # As in `HookArrays`.
    processor_index: Int32[Array, " rows"]


class UserState(NamedTuple):
    hook_constants: tuple[Constants, ...]
    processor_constants: Constants
    rows: RowInputs

    @property
    def hook_arrays(self) -> tuple[HookArrays, ...]:
        return tuple(map(HookArrays, self.hook_constants, self.rows.hook_inputs, self.rows.active))


class RequestInputs(NamedTuple):
    """One request's, on the host."""

    hook_inputs: tuple[np.ndarray | None, ...] = ()  # None for a hook that is off.
    edits: str = ""  # A digest of the inputs that its KV depends on, if there are any.
    processor_index: int = UNPROCESSED


class UserCode(NamedTuple):
    """What the compiled programs depend on."""

    hooks: tuple[HookSpec, ...] = ()
    processor: TracedFunction | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.hooks or self.processor)

    @property
    def readers(self) -> list[HookSpec]:
        return [x for x in self.hooks if not x.edits]

    def encode(self, requests: Sequence[RequestInputs], rows: int) -> RowInputs:
        """In NumPy, padded to so many rows."""
        inputs: Any = tuple(np.zeros((rows, x.input_size), np.float32) for x in self.hooks)
        active: Any = tuple(np.zeros(rows, np.int32) for _ in self.hooks)
        index: Any = np.zeros(rows, np.int32)
        for row, request in enumerate(requests):
            index[row] = request.processor_index
            for i, value in enumerate(request.hook_inputs):
                if value is not None:
                    inputs[i][row], active[i][row] = value, 1
        return RowInputs(inputs, active, index)

    def state_types(self, rows: int) -> UserState | None:
        if self.is_empty:
            return None
        own: Any = self.processor.constant_types if self.processor else ()
        of_hooks: Any = tuple(x.fn.constant_types for x in self.hooks)
        return UserState(of_hooks, own, jax.eval_shape(lambda: self.encode([], rows)))

    def bound_processor(self, state: UserState) -> BatchProcessor | None:
        """It takes the rows, and gives the user's function the index of each one's request."""
        if not self.processor:
            return None
        own = for_batch(functools.partial(self.processor.call, state.processor_constants))

        def process(logits: Array, tokens: Array, position: Array, row: Array) -> Array:
            index = state.rows.processor_index[row]
            new = own(logits, tokens, position, index)
            return jnp.where(index[:, None] == UNPROCESSED, logits, new)

        return process


@dataclasses.dataclass(frozen=True)
class UserFunctions:
    """The code with its arrays, which are in NumPy. The digests stand for them."""

    code: UserCode = dataclasses.field(default_factory=UserCode)
    digests: tuple[tuple[str, str], ...] = ()  # By option.
    hook_arrays: tuple[HookArrays, ...] = dataclasses.field(default=(), compare=False)
    processor_constants: Constants = dataclasses.field(default=(), compare=False)

    def first_state(self, rows: int) -> UserState | None:
        if self.code.is_empty:
            return None
        constants = tuple(x.constants for x in self.hook_arrays)
        return UserState(constants, self.processor_constants, self.code.encode([], rows))

    def inputs(self, given: Mapping[str, Any] | None, index: int = UNPROCESSED) -> RequestInputs:
        """Given a request's `hook_inputs`, and its index for the logits processor."""
        specs, given = self.code.hooks, given or {}
        hooks.refuse_unknown_inputs(specs, given)
        values = [
            _checked(spec, given[spec.name]) if spec.name in given else np.ravel(arrays.input)
            for spec, arrays in zip(specs, self.hook_arrays, strict=True)
        ]
        edits = [
            (x.name, y) for x, y in zip(specs, values, strict=True) if x.edits and y is not None
        ]
        return RequestInputs(tuple(values), _digest(edits) if edits else "", index)

    def active_readers(self, inputs: RequestInputs) -> list[HookSpec]:
        pairs = zip(self.code.hooks, inputs.hook_inputs, strict=True)
        return [spec for spec, value in pairs if not spec.edits and value is not None]


def trace_functions(
    model: Model, max_model_len: int, given_hooks: object, processor: Any
) -> UserFunctions:
    """It copies the arrays that they close over, so a later change to those has no effect."""
    traced = hooks.trace_hooks(model, given_hooks)
    specs, arrays = tuple(x for x, _ in traced), tuple(x for _, x in traced)
    if user_weights.is_traced(arrays):
        raise InputError("hooks close over a traced array; only rollout and logprobs take those")
    arrays, digests = jax.tree.map(np.array, arrays), {}
    fn, constants = None, Constants()
    if specs:
        described = ((x.name, x.layer, x.edits, x.fn.code) for x in specs)
        digests["hooks"] = _digest(zip(described, arrays, strict=True))
    if processor is not None:
        types = ((model.vocab_size,), np.float32), ((max_model_len,), np.int32)
        like = (jax.ShapeDtypeStruct(*x) for x in (*types, ((), np.int32), ((), np.int32)))
        fn, constants = trace("logits_processor", processor, *like)
        if fn.shape != (model.vocab_size,):
            raise InputError(f"logits_processor must return one array of {model.vocab_size} logits")
        constants = jax.tree.map(np.array, constants)
        digests["logits_processor"] = _digest([(fn.code, constants)])
    return UserFunctions(UserCode(specs, fn), tuple(digests.items()), arrays, constants)


def _checked(spec: HookSpec, value: object) -> np.ndarray | None:
    if value is None:
        return None
    if (x := hooks.as_input(spec.name, value)).shape != spec.input_shape:
        shapes = f"{spec.input_shape}, not {x.shape}"
        raise InputError(f"the input of hook {show(spec.name)} must have shape {shapes}")
    return x.ravel()


def _digest(parts: Iterable[tuple[object, Any]]) -> str:
    """Each part is a description, whose `repr` counts, and a pytree of arrays."""
    total = hashlib.blake2b(digest_size=16)
    for description, arrays in parts:
        total.update(ascii(description).encode())
        for x in jax.tree.leaves(arrays):
            total.update(x.tobytes())
    return total.hexdigest()
