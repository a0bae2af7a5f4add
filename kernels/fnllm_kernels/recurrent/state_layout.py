"""The room a layer's state takes in the arena: sheets of float32 state, then sheets of window.

The window holds raw inputs in the model's type: the convolution's history, then the draft buffer.
"""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from fnllm_kernels.recurrent.spec import Recurrence


def state_sheets(
    spec: Recurrence, max_drafts: int, sheet_shape: tuple[int, ...], dtype: DTypeLike
) -> int:
    """How many adjacent sheets one layer's state takes, on any backend, in a model of `dtype`."""
    window = (spec.history + max_drafts) * spec.inputs
    return matrix_sheets(spec, sheet_shape, dtype) + -(-window // math.prod(sheet_shape))


def matrix_sheets(spec: Recurrence, sheet_shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """How many of those come before the window."""
    size = 4 * spec.heads * spec.key_dim * spec.value_dim
    return -(-size // (math.prod(sheet_shape) * jnp.dtype(dtype).itemsize))
