"""The sampler's sums over the vocabulary, in a fixed order. Its maxima need none."""

import jax
from jaxtyping import Array, Float32, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.softmax import portable


def log_sum_exp(
    logits: Float32[Array, "rows vocab"], *, backend: Backend
) -> Float32[Array, " rows"]:
    """The log of each row's softmax denominator: not finite if the row holds NaN or +inf."""
    if backend is Backend.PLAIN:
        return jax.nn.logsumexp(logits, axis=1)
    if backend is Backend.PORTABLE:
        return portable.log_sum_exp(logits)
    from fnllm_kernels.softmax import pallas

    return pallas.log_sum_exp(logits, backend=backend)


def cutoff(
    logits: Float32[Array, "rows vocab"],
    top_k: Int32[Array, " rows"],
    top_p: Float32[Array, " rows"],
    *,
    backend: Backend,
) -> Float32[Array, " rows"]:
    """A threshold per row: the tokens that top-k and then top-p keep are those at or above it.

    Each row's largest logit must be 0. Top-k keeps the `top_k` largest; top-p keeps the fewest of
    those that hold `top_p` of their mass. Tokens tied with the last one kept stay too. `top_k = 0`
    and `top_p = 1` keep everything, and skip their search.
    """
    if backend is Backend.PORTABLE:
        return portable.cutoff(logits, top_k, top_p)
    from fnllm_kernels.softmax import pallas

    return pallas.cutoff(logits, top_k, top_p, backend=backend)
