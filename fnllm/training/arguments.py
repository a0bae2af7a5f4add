"""The arguments that `rollout` and `logprobs` share.

Shapes and options are checked while tracing. A value is refused if it is known by then. One that is
traced cannot raise, so it marks its row as bad.
"""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float32, Int32

from fnllm.config.static import Config, configure, widens
from fnllm.errors import InputError, error_context
from fnllm.models import user_weights
from fnllm.models.checkpoint import loader
from fnllm.models.lora import lora_params, lora_slots
from fnllm.models.lora.peft import LoraUpdate
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import matrix_dtype, weight_shapes
from fnllm.sampling.logits_processors import Processor
from fnllm.sampling.params import MAX_TEMPERATURE

Good = Bool[Array, " batch"]


class Parameters(NamedTuple):
    """As the user holds them, in any floating-point type."""

    weights: Weights
    updates: dict[str, LoraUpdate]  # An adapter's, or none.

    def with_slots(self, model: Model) -> Weights:
        """The weights with the adapter attached, before any rounding."""
        updates = jax.tree.map(lambda x: x.astype(jnp.float32), self.updates)
        return lora_slots.attach(self.weights, lora_slots.single_slot(model, updates))

    def held_model(self, config: Config) -> Model:
        """The model with the type in which an Engine would hold these matrices."""
        model = config.device.model
        if widens(config.device.backend, config.device.dtype):
            return model
        return model.with_matrix_dtype(matrix_dtype(model, self.weights))

    def rounded(self, config: Config) -> Weights:
        """What an Engine would compute with."""
        weights = self.with_slots(config.device.model)
        return user_weights.rounded(self.held_model(config), weights, config.device.dtype)


def parameters(model: Model, weights: Weights, adapter: lora_params.Tree | None) -> Parameters:
    weights = user_weights.checked(model, weights)
    if model.encoder:
        raise InputError("an encoder-decoder model needs an Engine")
    return Parameters(weights, {} if adapter is None else lora_params.updates(model, adapter))


def config(
    params: Parameters, model: Model, dtype: DTypeLike, length: int, **options: Any
) -> Config:
    if not 2 <= length <= model.context_length:
        raise InputError(f"sequences must be 2 to {model.context_length} tokens, not {length}")
    shapes = weight_shapes(model, loader.resolve_dtype(dtype))
    base = configure(model, shapes, max_model_len=length, **options)
    device = dataclasses.replace(base.device, adapter_slots=int(bool(params.updates)))
    return dataclasses.replace(base, device=device)


def array(name: str, value: Any, kinds: str, *shapes: tuple[int, ...]) -> Any:
    """In NumPy unless it is traced. `kinds` are NumPy's letters for the dtypes to accept."""
    with error_context(f"{name} must be one array, padded if its rows differ"):
        x = jnp.asarray(value) if user_weights.is_traced(value) else np.asarray(value)
    kind = "f" if jnp.issubdtype(x.dtype, jnp.floating) else getattr(x.dtype, "kind", "?")
    if kind not in kinds:
        noun = "booleans" if "b" in kinds else "numbers" if "f" in kinds else "integers"
        raise InputError(f"{name} must be {noun}, not {x.dtype}")
    if shapes and x.shape not in shapes:
        raise InputError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {x.shape}")
    return x


def token_grid(name: str, value: Any) -> Any:
    x = array(name, value, "iu")
    if x.ndim != 2 or not x.size:
        raise InputError(f"{name} must have shape (batch, width), not {x.shape}")
    return x


def mask(name: str, value: Any, shape: tuple[int, ...]) -> Bool[Any, "batch width"]:
    return np.ones(shape, bool) if value is None else array(name, value, "biuf", shape) != 0


def in_vocabulary(
    name: str, tokens: Any, used: Bool[Any, "batch width"], vocab_size: int
) -> tuple[Int32[Array, "batch width"], Good]:
    """The tokens, with 0 for those that are unused or unknown, and the rows with none unknown."""
    known = (tokens >= 0) & (tokens <= min(vocab_size - 1, jnp.iinfo(tokens.dtype).max))
    good = require((known | ~used).all(axis=1), name, f"token ids are from 0 to {vocab_size - 1}")
    return (tokens * (known & used)).astype(np.int32), good


def temperatures(value: Any, batch: int, least: float) -> tuple[Float32[Array, " batch"], Good]:
    x = array("temperature", value, "iuf", (), (batch,)).astype(np.float32)
    x = x + np.zeros(batch, np.float32)
    allowed = (x >= least) & (x <= MAX_TEMPERATURE)
    good = require(allowed, "temperature", f"it must be from {least:g} to {MAX_TEMPERATURE:g}")
    return jnp.where(good, x, 1), good


def require(good: Any, name: str, rule: str) -> Good:
    if not user_weights.is_traced(good) and not good.all():
        raise InputError(f"{name} is wrong in row {np.argmin(good)}: {rule}")
    return good


def processor(value: Any) -> Processor | None:
    """As a pytree, so that the arrays in a user's `Partial` can change without a new trace."""
    if value is None:
        return None
    with error_context("logits_processor must be a function of (logits, tokens, position, index)"):
        inspect.signature(value).bind(*range(4))
    if not jax.tree_util.all_leaves([value]):
        return value
    rule = "logits_processor must be hashable, or a pytree such as jax.tree_util.Partial"
    with error_context(rule):
        hash(value)
    return Partial(value)
