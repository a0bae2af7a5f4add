"""How paged keys and values, and a ragged batch over them, are laid out."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped

from fnllm_kernels.dispatch import Backend
from fnllm_kernels.fp8 import FP8, to_fp8

# A sheet is one layer's part of a page. A page's sheets are adjacent. Its parts are keys and
# values, or one latent key whose start is the value.
Arena = Shaped[Array, "sheets parts kv_heads page_size head_dim"]
Tables = Int32[Array, "rows max_pages"]  # The first sheet of each page.


class Ragged(NamedTuple):
    """Runs of consecutive tokens, one per sequence, packed end to end. Any run may be empty."""

    row: Int32[Array, " runs"]  # The sequence's row in the page tables.
    first: Int32[Array, " runs"]  # The position of the run's first token.
    size: Int32[Array, " runs"]


class TokenTree(NamedTuple):
    """Whole sequences packed end to end, each without the prefix that it shares with the last.

    That is a prefix tree in depth-first order, so the tokens that see one token are adjacent.
    """

    position: Int32[Array, " tokens"]  # In the token's sequences. It is 0 for padding.
    end: Int32[Array, " tokens"]  # Token `i` is seen by the tokens from `i` up to `end[i]`.
    live: Int32[Array, ""]  # How many tokens are real. The others see only themselves.

    def without_padding(self, x: Float[Array, "tokens ..."]) -> Float[Array, "tokens ..."]:
        """With zeros in place of unspecified rows, whose NaNs would reach every gradient."""
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < self.live, x, 0)


def window_start(position: Int32[Array, "*shape"], window: int | None) -> Int32[Array, "*shape"]:
    """The first position that a token attends to."""
    return jnp.zeros_like(position) if window is None else jnp.maximum(position + 1 - window, 0)


def storage_dtype(dtype: DTypeLike, backend: Backend) -> np.dtype:
    """The arena's element type for keys and values of `dtype`."""
    # XLA's CPU backend converts a whole narrow array to scatter into it, so store raw bits.
    if backend in (Backend.PORTABLE, Backend.NATIVE, Backend.XLA) and dtype != jnp.float32:
        return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")
    return np.dtype(dtype)


def to_stored(x: Float[Array, "*shape"], arena: Arena) -> Shaped[Array, "*shape"]:
    """As a portable kernel writes keys and values. An arena of bytes holds FP8."""
    return lax.bitcast_convert_type(to_fp8(x) if arena.itemsize == 1 else x, arena.dtype)


def from_stored(bits: Shaped[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """The way back, to FP8 or to the `dtype` that they came in."""
    return lax.bitcast_convert_type(bits, FP8 if bits.itemsize == 1 else dtype)
