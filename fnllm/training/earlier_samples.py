"""Brings the `earlier_rollouts` of `rollout` into the sample history, to draft from."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int32

from fnllm import step
from fnllm.arrays import arange, count
from fnllm.cache import prefix_hash
from fnllm.device import sample_history
from fnllm.errors import InputError
from fnllm.models.spec import Model
from fnllm.training import arguments


class EarlierRollouts(Protocol):
    """The fields of a `Rollout` that drafts come from."""

    @property
    def tokens(self) -> ArrayLike: ...
    @property
    def prompt_length(self) -> ArrayLike: ...
    @property
    def length(self) -> ArrayLike: ...


class EarlierSamples(NamedTuple):
    tokens: Int32[Array, "earlier width"]
    prompt_length: Int32[Array, " earlier"]
    length: Int32[Array, " earlier"]


def checked(model: Model, earlier: EarlierRollouts) -> EarlierSamples:
    """A row with a bad value that is traced gets the length 0, so that no draft comes from it."""
    name = "earlier_rollouts"
    if not all(hasattr(earlier, x) for x in EarlierSamples._fields):
        fields = ", ".join(EarlierSamples._fields)
        raise InputError(
            f"{name} must be a Rollout or have its {fields}, not {type(earlier).__name__}"
        )
    tokens = arguments.token_grid(f"{name}.tokens", earlier.tokens)
    batch, width = tokens.shape
    start, end = (
        arguments.array(f"{name}.{x}", getattr(earlier, x), "iu", (batch,))
        for x in ("prompt_length", "length")
    )
    fits = (start >= 0) & (start <= end) & (end <= width)
    good = arguments.require(fits, name, f"it needs 0 <= prompt_length <= length <= {width}")
    used = end[:, None] > np.arange(width)
    tokens, known = arguments.in_vocabulary(f"{name}.tokens", tokens, used, model.vocab_size)
    return EarlierSamples(tokens, start.astype(np.int32), (end * (good & known)).astype(np.int32))


def prompt_keys(
    tokens: Int32[Array, "batch width"], prompt_length: Int32[Array, " batch"]
) -> Int32[Array, "batch 4"]:
    """Equal for equal prompts, however they are padded on the right."""
    position = arange(tokens.shape[1])
    terms = prefix_hash.term(jnp.asarray(prefix_hash.scope()), position, tokens)
    return count((position < prompt_length[:, None])[..., None] * terms, axis=1)


def add_to_history(state: step.State, earlier: EarlierSamples) -> step.State:
    """They are cut or padded to the history's width."""
    history = state.device.history
    assert history
    width = history.samples.tokens.shape[1]
    tokens = jnp.pad(earlier.tokens, ((0, 0), (0, width)))[:, :width]
    keys = prompt_keys(earlier.tokens, earlier.prompt_length)
    finished = sample_history.Samples(tokens, jnp.minimum(earlier.length, width), keys)
    history = sample_history.add_finished(history, finished)
    return state._replace(device=state.device._replace(history=history))
