"""Changes to the logits before anything else in the sampler: a user's own, and masks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt8

from fnllm import platforms
from fnllm.arrays import OUT_OF_RANGE, Int, arange, ceil_div
from fnllm.errors import InputError
from fnllm_kernels import Logits
from fnllm_kernels.fixed_shape import isolated, map_tiles

# From one sequence's logits, its tokens, the position to fill and the sequence's number.
Processor = Callable[
    [Float32[Array, " vocab"], Int32[Array, " length"], Int, Int], Float32[Array, " vocab"]
]
BatchProcessor = Callable[..., Float32[Array, "rows vocab"]]  # The same, with an axis of rows.
EVERY_TOKEN = 0xFF


def for_batch(processor: Processor, exact: bool = True) -> BatchProcessor:
    """If `exact`, a row's bits do not depend on the batch. A CPU's batch is always one row."""

    def checked(logits: Float32[Array, " vocab"], *rest: Array) -> Float32[Array, " vocab"]:
        if getattr(new := processor(logits, *rest), "shape", None) != logits.shape:
            raise InputError(f"logits_processor must return one array of {len(logits)} logits")
        return new.astype(jnp.float32)

    if not exact:
        return jax.vmap(checked)
    some = functools.partial(isolated, checked)
    return some if platforms.current().is_cpu else functools.partial(map_tiles, some)


def process(
    processor: BatchProcessor,
    vocab_size: int,
    logits: Logits,
    tokens: Int32[Array, "rows length"],
    position: Int32[Array, " rows"],
    index: Int32[Array, " rows"],
) -> Logits:
    """The processor sees neither the vocabulary's padding nor any token from `position` on."""
    known = jnp.where(arange(tokens.shape[1]) < position[:, None], tokens, 0)
    # Behind a barrier, the sampler is compiled alike whatever has changed the logits.
    new = lax.optimization_barrier(processor(logits[:, :vocab_size], known, position, index))
    return jnp.pad(new, ((0, 0), (0, logits.shape[1] - vocab_size)), constant_values=-jnp.inf)


def chain(first: BatchProcessor | None, second: BatchProcessor | None) -> BatchProcessor | None:
    if first is None or second is None:
        return first or second
    return lambda logits, *rest: second(first(logits, *rest), *rest)


class Masks(NamedTuple):
    """The tokens that grammars allow, as packed bits.

    A row's masks follow one another: that of its next token, then one behind each draft.
    """

    first: Int32[Array, " rows"]  # `OUT_OF_RANGE` for a row that may sample anything.
    bits: UInt8[Array, "samples bytes"]  # Token 0 is the lowest bit of the first byte.


def blank_masks(rows: int, vocab_size: int, samples: int) -> Masks:
    """NumPy arrays to fill. They forbid nothing."""
    first: Any = np.full(rows, OUT_OF_RANGE, np.int32)
    bits: Any = np.full((samples, ceil_div(vocab_size, 8)), EVERY_TOKEN, np.uint8)
    return Masks(first, bits)


def mask_at(
    masks: Masks, row: Int32[Array, "*n"], drafts: Int32[Array, "*n"]
) -> UInt8[Array, "*n bytes"]:
    """A row's mask behind so many drafts."""
    return masks.bits.at[masks.first[row] + drafts].get(mode="fill", fill_value=EVERY_TOKEN)


def mask_processor(masks: Masks, length: Int32[Array, " rows"]) -> BatchProcessor:
    """For rows that know `length` tokens. A logit that is allowed keeps its bits."""

    def apply(
        logits: Float32[Array, " vocab"], tokens: Array, position: Int, row: Int
    ) -> Float32[Array, " vocab"]:
        allowed = (mask_at(masks, row, position - length[row])[:, None] >> arange(8)) & 1
        return jnp.where(allowed.ravel()[: len(logits)], logits, -jnp.inf)

    return jax.vmap(apply)
