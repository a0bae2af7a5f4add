"""Sampling options as arrays, a row per request."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnllm.arrays import OUT_OF_RANGE
from fnllm.errors import InputError
from fnllm.sampling.params import (
    MAX_LOGIT_BIAS,
    MAX_STOP_TOKENS,
    NEUTRAL,
    SamplingParams,
    with_defaults,
)
from fnllm_kernels import SamplingTensors

MAX_EOS_TOKENS = 16
GREEDY_BELOW = 1e-20  # Lower temperatures would be lost to float32.


def blank(rows: int) -> SamplingTensors:
    """NumPy columns, for `encode` to fill."""

    def column(dtype: type, *width: int, fill: int = 0) -> Any:
        return np.full((rows, *width), fill, dtype)

    floats = "temperature top_p log_min_p presence_penalty frequency_penalty repetition_penalty"
    return SamplingTensors(
        **{name: column(np.float32) for name in floats.split()},
        top_k=column(np.int32),
        bias_ids=column(np.int32, MAX_LOGIT_BIAS, fill=OUT_OF_RANGE),
        bias=column(np.float32, MAX_LOGIT_BIAS),
        stop_ids=column(np.int32, MAX_STOP_TOKENS + MAX_EOS_TOKENS, fill=OUT_OF_RANGE),
        min_length=column(np.int32),
        seed=column(np.uint32, 2),
        processed=column(np.int32),
        logprobs=column(np.int32),
    )


def encode(
    rules: Any, row: int, params: SamplingParams, prompt_length: int, eos_ids: Sequence[int]
) -> None:
    """Writes one request into `blank` columns."""
    settled: Any = with_defaults(params, {})
    greedy = settled.temperature < GREEDY_BELOW
    if settled.seed is None and not greedy:
        raise InputError("seed must be set unless temperature is 0")
    rules.temperature[row] = 0 if greedy else settled.temperature
    rules.top_k[row] = 0 if greedy else max(settled.top_k, 0)
    rules.top_p[row] = 1 if greedy else settled.top_p
    rules.log_min_p[row] = np.log(settled.min_p) if settled.min_p else -np.inf
    rules.presence_penalty[row] = settled.presence_penalty
    rules.frequency_penalty[row] = settled.frequency_penalty
    rules.repetition_penalty[row] = settled.repetition_penalty
    bias = settled.logit_bias or {}
    rules.bias_ids[row, : len(bias)] = list(bias)
    rules.bias[row, : len(bias)] = list(bias.values())
    stops = [*settled.stop_token_ids, *(() if settled.ignore_eos else eos_ids)]
    rules.stop_ids[row, : len(stops)] = stops
    rules.min_length[row] = prompt_length + settled.min_tokens
    rules.seed[row] = divmod((settled.seed or 0) % 2**64, 2**32)
    rules.processed[row] = settled.logprobs_mode == "processed_logprobs"
    rules.logprobs[row] = settled.logprobs


def is_simple_greedy(params: SamplingParams) -> bool:
    """Whether the best raw logit is the answer, and its logprob all that is asked for."""
    settled: Any = with_defaults(params, {})
    penalized = settled.presence_penalty or settled.frequency_penalty
    return (
        settled.temperature < GREEDY_BELOW
        and not (penalized or settled.logit_bias or settled.min_tokens or settled.logprobs)
        and settled.repetition_penalty == NEUTRAL["repetition_penalty"]
        and settled.logprobs_mode == "raw_logprobs"
    )
