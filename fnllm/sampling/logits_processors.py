"""A user's own change to the logits, before anything else in the sampler."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from fnllm.arrays import Int, arange
from fnllm.errors import InputError
from fnllm_kernels import Logits

# From one sequence's logits, its tokens, the position to fill and the sequence's number.
Processor = Callable[
    [Float32[Array, " vocab"], Int32[Array, " length"], Int, Int], Float32[Array, " vocab"]
]


def process(
    processor: Processor | None,
    vocab_size: int,
    logits: Logits,
    tokens: Int32[Array, "rows length"],
    position: Int32[Array, " rows"],
    index: Int32[Array, " rows"],
) -> Logits:
    """The processor sees neither the vocabulary's padding nor any token from `position` on."""
    if processor is None:
        return logits
    known = jnp.where(arange(tokens.shape[1]) < position[:, None], tokens, 0)
    # Between barriers it is compiled alike, whatever reads the result.
    arguments = lax.optimization_barrier((logits[:, :vocab_size], known, position, index))
    new = jax.vmap(processor)(*arguments)
    if getattr(new, "shape", None) != (len(logits), vocab_size):
        raise InputError(f"logits_processor must return one array of {vocab_size} logits")
    new = lax.optimization_barrier(new.astype(jnp.float32))
    return jnp.pad(new, ((0, 0), (0, logits.shape[1] - vocab_size)), constant_values=-jnp.inf)
