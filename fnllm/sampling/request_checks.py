"""Checks a prompt and its options against a model, and settles what was left open."""

import array
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.errors import ContextLengthError, InputError, error_context
from fnllm.option_models import with_changes
from fnllm.sampling.params import SamplingParams, with_defaults
from fnllm.sampling.tensors import MAX_EOS_TOKENS
from fnllm.validation import JsonObject, scalar, show


def require_lm_head(generates: bool) -> None:
    if not generates:
        raise InputError(
            "the model has no LM head, so it cannot generate or score tokens; use classify or embed"
        )


def token_ids(
    name: str, ids: Any, vocab_size: int, longest: int, keep: int | None = None
) -> list[int]:
    """Indexing in JAX does not raise, so nothing out of range may get past here."""
    if hasattr(ids, "__array__"):
        ids = np.asarray(ids).tolist()
    if not isinstance(ids, list | tuple | range):
        raise InputError(f"{name} must be text or a list of token ids, not {show(ids)}")
    if not ids:
        raise InputError(f"{name} is empty")
    ids = ids[-keep:] if keep else ids
    if len(ids) > longest:
        message = f"{name} has {len(ids)} tokens; max_model_len leaves room for {longest}"
        raise ContextLengthError(message, len(ids))
    # The usual prompt passes without a loop in Python, for which the GPU would wait.
    if _are_plain_ids(ids, vocab_size):
        return list(ids)
    _in_vocabulary(name, ids, vocab_size)
    return list(map(int, ids))


def tokens_to_keep(params: object, max_model_len: int, has_encoder: bool = False) -> int | None:
    """How many of a prompt's last tokens are kept, or None for all. `resolve` checks `params`."""
    if not isinstance(params, SamplingParams):
        return None
    if params.truncate_prompt_tokens != -1:
        return params.truncate_prompt_tokens
    room = 0 if has_encoder else params.max_tokens or 1
    if room >= max_model_len:
        raise InputError(
            f"max_tokens leaves no room for a prompt in max_model_len, {max_model_len}"
        )
    return max_model_len - room


def eos_ids(name: str, ids: Sequence[int], vocab_size: int) -> tuple[int, ...]:
    if hasattr(ids, "__array__"):
        with error_context(f"{name} cannot be traced"):
            ids = np.asarray(ids).tolist()
    if not isinstance(ids, Sequence):
        raise InputError(f"{name} must be a list of token ids, not {show(ids)}")
    if len(ids) > MAX_EOS_TOKENS:
        raise InputError(f"{name} has {len(ids)} entries; the limit is {MAX_EOS_TOKENS}")
    _in_vocabulary(name, ids, vocab_size)
    return tuple(map(int, ids))


def resolve(
    params: SamplingParams, defaults: Mapping[str, Any], vocab_size: int, room: int
) -> SamplingParams:
    """Sets every field but `seed`, for a prompt that leaves `room` tokens of the context."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"params must be a SamplingParams, not {show(params)}")
    check_ids(params, vocab_size)
    if params.min_tokens > room:
        message = f"min_tokens is {params.min_tokens}; max_model_len leaves room for {room}"
        raise ContextLengthError(message)
    most = params.max_tokens or max(defaults.get("max_tokens", room), params.min_tokens)
    most = min(most, room)
    # An output that a grammar has completed may allow nothing but EOS.
    least = 0 if params.structured_outputs else min(defaults.get("min_tokens", 0), most)
    settled: JsonObject = {"max_tokens": most, "min_tokens": params.min_tokens or least}
    settled["stop"] = params.stop or defaults.get("stop", ())
    return with_defaults(with_changes(params, **settled), defaults)


def check_ids(params: SamplingParams, vocab_size: int) -> None:
    _in_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size)
    _in_vocabulary("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
    _in_vocabulary("logit_bias", params.logit_bias or (), vocab_size)
    _in_vocabulary("bad_words_ids", itertools.chain(*params.bad_words_ids or ()), vocab_size)


def _are_plain_ids(ids: Sequence[Any], vocab_size: int) -> bool:
    """Whether all are Python's own `int`, and in the vocabulary."""
    try:
        values = np.asarray(array.array("I", ids))  # This also takes bools and NumPy's integers.
        total = sum(ids, 0.0)
    except (TypeError, OverflowError):
        return False
    # Asking each id for its type would take longer than both of these.
    has_bools = any(type(ids[i]) is bool for i in np.flatnonzero(values <= 1).tolist())
    has_numpy_integers = type(total) is not float
    return values.max() < vocab_size and not (has_bools or has_numpy_integers)


def _in_vocabulary(name: str, ids: Iterable[Any], vocab_size: int) -> None:
    for x in map(scalar, ids):
        whole = type(x) is int or (isinstance(x, numbers.Integral) and not isinstance(x, bool))
        if not whole or not 0 <= x < vocab_size:
            raise InputError(f"{name} holds {show(x)}; token ids are from 0 to {vocab_size - 1}")
