"""Logprobs with XLA's own sum over the vocabulary. It cannot sample."""

import jax
from jaxtyping import Array, Float32, Int32

from fnllm_kernels.sampler import portable
from fnllm_kernels.sampler.spec import Logits, TokenLogprobs

apply_temperature = portable.apply_temperature


def token_logprobs(
    logits: Logits, token: Int32[Array, " n"] | None, top: int, live: None
) -> TokenLogprobs:
    return portable.relative_to(logits, log_sum_exp(logits), token, top)


def log_sum_exp(logits: Logits) -> Float32[Array, " n"]:
    return jax.nn.logsumexp(logits, axis=1)
