"""The tokens that grammars allow, as packed bits, and the processor that applies them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8

from fnllm.arrays import OUT_OF_RANGE, Int, arange, ceil_div
from fnllm.sampling.logits_processors import Processor

EVERY_TOKEN = 0xFF


class Masks(NamedTuple):
    """A row's masks follow one another: that of its next token, then one behind each draft."""

    first: Int32[Array, " rows"]  # `OUT_OF_RANGE` for a row that may sample anything.
    bits: UInt8[Array, "samples bytes"]  # Token 0 is the lowest bit of the first byte.


def blank(rows: int, vocab_size: int, samples: int) -> Masks:
    """NumPy arrays to fill. They forbid nothing."""
    first: Any = np.full(rows, OUT_OF_RANGE, np.int32)
    bits: Any = np.full((samples, ceil_div(vocab_size, 8)), EVERY_TOKEN, np.uint8)
    return Masks(first, bits)


def at(
    masks: Masks, row: Int32[Array, "*n"], drafts: Int32[Array, "*n"]
) -> UInt8[Array, "*n bytes"]:
    """A row's mask behind so many drafts."""
    return masks.bits.at[masks.first[row] + drafts].get(mode="fill", fill_value=EVERY_TOKEN)


def processor(masks: Masks, length: Int32[Array, " rows"]) -> Processor:
    """For rows that know `length` tokens. A logit that is allowed keeps its bits."""

    def apply(
        logits: Float32[Array, " vocab"], tokens: Array, position: Int, row: Int
    ) -> Float32[Array, " vocab"]:
        allowed = (at(masks, row, position - length[row])[:, None] >> arange(8)) & 1
        return jnp.where(allowed.ravel()[: len(logits)], logits, -jnp.inf)

    return apply
