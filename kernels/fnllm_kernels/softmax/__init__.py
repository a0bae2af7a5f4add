"""From logits to tokens and logprobs, with every sum over the vocabulary in a fixed order."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from fnllm_kernels.backend import Backend
from fnllm_kernels.softmax import portable
from fnllm_kernels.softmax.spec import Logits, Rating, Samples, SamplingTensors, Seen


def sample(
    logits: Logits,
    rules: SamplingTensors,
    seen: Seen,
    samples: Samples,
    *,
    changed: Logits | None = None,
    top: int,
    backend: Backend,
) -> Rating:
    """Draws a token for each row, from `changed` if that is given.

    Of the `top` likeliest tokens, those that a row's rules do not ask for have a logprob of -inf.
    On a CPU, XLA rounds differently as shapes change: call the portable version under `map_rows`.
    """
    if backend is Backend.PORTABLE:
        rating = portable.sample(logits, changed, rules, seen, samples, top)
    else:
        rating = _pallas().sample(logits, changed, rules, seen, samples, top, backend)
    wanted = jnp.arange(top) < rules.logprobs[samples.row][:, None]
    return rating._replace(
        top_ids=jnp.where(wanted, rating.top_ids, 0),
        top_logprobs=jnp.where(wanted, rating.top_logprobs, -jnp.inf),
    )


def rate(
    logits: Logits, token: Int32[Array, " n"] | None = None, *, top: int = 0, backend: Backend
) -> Rating:
    """The logprobs of `token` and of the `top` likeliest tokens, with the bits that `sample` gives.

    With no `token` it takes the likeliest, as plain greedy rules would.
    """
    if backend in (Backend.PLAIN, Backend.PORTABLE):
        return portable.rate(logits, log_sum_exp(logits, backend=backend), token, top)
    return _pallas().rate(logits, token, top, backend)


def temper(logits: Logits, temperature: Float32[Array, " n"], *, backend: Backend) -> Logits:
    """What `sample` takes processed logprobs of, if nothing but a temperature above 0 is set."""
    if backend in (Backend.PLAIN, Backend.PORTABLE):
        return portable.temper(logits, temperature)
    return _pallas().temper(logits, temperature, backend)


def log_sum_exp(logits: Logits, *, backend: Backend) -> Float32[Array, " n"]:
    """The log of each row's softmax denominator: not finite if the row holds NaN or +inf."""
    if backend is Backend.PLAIN:
        return jax.nn.logsumexp(logits, axis=1)
    if backend is Backend.PORTABLE:
        return portable.log_sum_exp(logits)
    return _pallas().log_sum_exp(logits, backend)


def _pallas() -> Any:
    from fnllm_kernels.softmax import pallas

    return pallas
