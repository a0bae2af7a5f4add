"""What the sampler takes and gives, and the arithmetic that its versions share."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, UInt32

Logits = Float32[Array, "n vocab"]
# For each token: twice the times it was generated, plus 1 if the prompt has it.
TokenCounts = Int32[Array, "rows vocab"]

BLOCK = 64  # A vocabulary is a whole number of these.
INFINITY_BITS = 0x7F800000
HOPELESS = -26.0  # Noise lies between -2.9 and 22.9, and the peak's scaled logit is 0.


class SamplingTensors(NamedTuple):
    """Sampling options, a row per request. A list of ids is padded with ids past the vocabulary."""

    temperature: Float32[Array, " rows"]  # 0 is greedy.
    top_k: Int32[Array, " rows"]  # 0 keeps all.
    top_p: Float32[Array, " rows"]
    log_min_p: Float32[Array, " rows"]
    presence_penalty: Float32[Array, " rows"]
    frequency_penalty: Float32[Array, " rows"]
    repetition_penalty: Float32[Array, " rows"]
    bias_ids: Int32[Array, "rows max_bias"]
    bias: Float32[Array, "rows max_bias"]
    stop_ids: Int32[Array, "rows max_stops"]
    min_length: Int32[Array, " rows"]  # Nothing stops a sequence shorter than this.
    seed: UInt32[Array, "rows 2"]
    processed: Int32[Array, " rows"]  # 1 if logprobs are of the distribution that is sampled.
    logprobs: Int32[Array, " rows"]  # How many of the likeliest tokens to report.


class SamplePositions(NamedTuple):
    """Where each row of logits belongs."""

    row: Int32[
        Array, " n"
    ]  # Of `SamplingTensors` and `TokenCounts`, and within them even for padding.
    position: Int32[Array, " n"]  # Negative for padding, whose results mean nothing.
    drafted: Int32[Array, "n drafts"]  # A list of the tokens before it that `TokenCounts` lacks.


class TokenLogprobs(NamedTuple):
    """The likeliest tokens come best first, and lowest id first among equals.

    An id means nothing where its logprob is -inf, and nothing does in a row that is not `finite`.
    """

    token: Int32[Array, " n"]
    logprob: Float32[Array, " n"]
    top_ids: Int32[Array, "n top"]
    top_logprobs: Float32[Array, "n top"]
    finite: Bool[Array, " n"]


def penalize(x: Array, seen: Array, repetition: Array, frequency: Array, presence: Array) -> Array:
    generated = seen >> 1
    x = jnp.where(seen > 0, jnp.where(x > 0, x / repetition, x * repetition), x)
    x -= frequency * generated.astype(jnp.float32)
    return x - jnp.where(generated > 0, presence, 0)


def unless_neutral(scaled: Array, logits: Array, temperature: Array) -> Array:
    """At temperature 1 processed logprobs have the raw ones' bits, which the shift would change."""
    return jnp.where(temperature == 1, logits, scaled)


def uniform(bits: UInt32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Large noise comes from uniforms near 0, where float32 keeps all 32 bits apart."""
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
