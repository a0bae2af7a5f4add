"""From logits to tokens and logprobs, with every sum over the vocabulary in a fixed order."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from fnllm_kernels.dispatch import NATIVE, PALLAS, PORTABLE_OR_XLA, Backend, Kernel
from fnllm_kernels.sampler.spec import (
    Logits,
    SamplePositions,
    SamplingTensors,
    TokenCounts,
    TokenLogprobs,
)

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE_OR_XLA,
        Backend.XLA: PORTABLE_OR_XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
    },
)


def sample(
    logits: Logits,
    rules: SamplingTensors,
    seen: TokenCounts,
    samples: SamplePositions,
    *,
    changed: Logits | None = None,
    top: int,
    backend: Backend,
) -> TokenLogprobs:
    """Draws a token for each row, from `changed` if that is given.

    Of the `top` likeliest tokens, those that a row's rules do not ask for have a logprob of -inf.
    On a CPU, XLA rounds differently as shapes change: call the portable version under `map_rows`.
    """
    result = KERNEL.get("sample", backend)(logits, changed, rules, seen, samples, top)
    wanted = jnp.arange(top) < rules.logprobs[samples.row][:, None]
    return result._replace(
        top_ids=jnp.where(wanted, result.top_ids, 0),
        top_logprobs=jnp.where(wanted, result.top_logprobs, -jnp.inf),
    )


def token_logprobs(
    logits: Logits,
    token: Int32[Array, " n"] | None = None,
    *,
    top: int = 0,
    live: Int32[Array, ""] | None = None,
    backend: Backend,
) -> TokenLogprobs:
    """The logprobs of `token` and of the `top` likeliest tokens, with the bits that `sample` gives.

    With no `token` it takes the likeliest, as plain greedy rules would. Rows from `live` on are
    unspecified.
    """
    return KERNEL.get("token_logprobs", backend)(logits, token, top, live)


def apply_temperature(
    logits: Logits, temperature: Float32[Array, " n"], *, backend: Backend
) -> Logits:
    """What `sample` takes processed logprobs of, if nothing but a temperature above 0 is set."""
    return KERNEL.get("apply_temperature", backend)(logits, temperature)


def kept_by_truncation(
    logits: Logits, rules: SamplingTensors, *, backend: Backend
) -> Bool[Array, "n vocab"]:
    """The tokens that `sample` keeps under each row's top-k, top-p and min-p.

    A row's rules must have a temperature above 0, and nothing that adjusts the logits.
    """
    return KERNEL.get("kept_by_truncation", backend)(logits, rules)


def log_sum_exp(logits: Logits, *, backend: Backend) -> Float32[Array, " n"]:
    """The log of each row's softmax denominator: not finite if the row holds NaN or +inf."""
    return KERNEL.get("log_sum_exp", backend)(logits)
