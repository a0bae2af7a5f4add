"""Logprobs with XLA's own sum over the vocabulary, for their derivatives. It cannot sample."""

import jax
from jaxtyping import Array, Float32

from fnllm_kernels.sampler.spec import Logits


def apply_temperature(logits: Logits, temperature: Float32[Array, " n"]) -> Logits:
    """It does not subtract the peak, which changes no logprob."""
    return logits * (1 / temperature)[:, None]


def log_sum_exp(logits: Logits) -> Float32[Array, " n"]:
    return jax.nn.logsumexp(logits, axis=1)
