"""A request's sampling options, checked when they are made."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.errors import InputError, error_context
from fnllm.option_models import option, options_dataclass, with_changes
from fnllm.sampling import constraints
from fnllm.validation import INT_MAX, as_list, boolean, integer, number, one_of, show

MAX_ALLOWED_TOKENS = 2**20
MAX_BAD_WORDS = 2**16
MAX_BAD_WORD_LENGTH = 64
MAX_BAD_WORD_STRINGS = 4096
MAX_BAD_WORD_TOKENS = 64
MAX_CHOICES = 4096
MAX_HOOK_INPUTS = 256
MAX_HOOK_INPUT_SIZE = 2**16
MAX_LAYERS = 1024
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 300
MAX_STOP_TOKENS = 64
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TEMPERATURE = 1e6


def _items(name: str, value: Any, most: int) -> list[Any]:
    if len(items := as_list(name, value)) > most:
        raise InputError(f"{name} has {len(items)} entries; the limit is {most}")
    return items


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(integer(0)(f"each of {name}", x) for x in _items(name, value, MAX_STOP_TOKENS))


class BadWords(tuple[tuple[int, ...], ...]):
    """A checked copy of the user's lists, which a request's `n` choices share."""


def _bad_words(name: str, value: Any) -> BadWords:
    if isinstance(value, BadWords):
        return value
    each, token = f"each of {name}", integer(0)
    words = [_items(each, x, MAX_BAD_WORD_TOKENS) for x in _items(name, value, MAX_BAD_WORDS)]
    if not all(words):
        raise InputError(f"{each} must have at least one token id")
    return BadWords(tuple(token(f"each id in {name}", x) for x in word) for word in words)


def _bad_word_strings(name: str, value: Any) -> tuple[str, ...]:
    words = _items(name, value, MAX_BAD_WORD_STRINGS)
    if not all(isinstance(x, str) and x.strip() and len(x) <= MAX_BAD_WORD_LENGTH for x in words):
        rule = f"strings of up to {MAX_BAD_WORD_LENGTH} characters that are not blank"
        raise InputError(f"{name} must hold {rule}")
    return tuple(words)


def _allowed_ids(name: str, value: Any) -> tuple[int, ...]:
    if not (ids := _items(name, value, MAX_ALLOWED_TOKENS)):
        raise InputError(f"{name} is empty; leave it unset to allow every token")
    each, token = f"each of {name}", integer(0)
    return tuple(token(each, x) for x in ids)


def _truncation(name: str, value: Any) -> int:
    if not (tokens := integer(-1)(name, value)):
        raise InputError(f"{name} must be at least 1, or -1 for as many as fit")
    return tokens


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = _items(name, [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)
    if not all(isinstance(x, str) and 0 < len(x) <= MAX_STOP_LENGTH for x in strings):
        raise InputError(f"{name} must hold strings of 1 to {MAX_STOP_LENGTH} characters")
    return tuple(strings)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must map token ids to numbers, not {show(value)}")

    def token(key: Any) -> int:
        from_json = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        return integer(0)(f"each token id in {name}", int(key) if from_json else key)

    items = _items(name, value.items(), MAX_LOGIT_BIAS)
    return {token(key): number(-100, 100)(f"each value in {name}", bias) for key, bias in items}


def _layers(name: str, value: Any) -> tuple[int, ...]:
    layer = integer(-MAX_LAYERS, MAX_LAYERS)
    return tuple(layer(f"each of {name}", x) for x in _items(name, value, MAX_LAYERS))


def _hook_inputs(name: str, value: Any) -> dict[str, Any]:
    """As Python's floats and lists, which JSON can hold."""
    if not isinstance(value, Mapping) or not all(isinstance(x, str) for x in value):
        raise InputError(f"{name} must map the names of hooks to inputs, not {show(value)}")

    def numbers(key: str, given: Any) -> Any:
        rule = f"{name}[{show(key)}] must be None, or up to {MAX_HOOK_INPUT_SIZE} finite numbers"
        with error_context(rule), np.errstate(over="ignore"):
            x = np.asarray(given)
            is_numbers = x.dtype.kind not in "OSUc" and x.size <= MAX_HOOK_INPUT_SIZE
            if not is_numbers or not np.isfinite(x.astype(np.float32)).all():
                raise ValueError(f"it is {show(given)}")
        return x.astype(float).tolist()

    items = _items(name, value.items(), MAX_HOOK_INPUTS)
    return {key: None if x is None else numbers(key, x) for key, x in items}


@options_dataclass
class SamplingParams:
    """How to generate for one prompt. A field left at None takes the checkpoint's default."""

    max_tokens: int | None = option(
        None, integer(1), "Most tokens to generate; unset, all that fit."
    )
    min_tokens: int = option(0, integer(0), "Tokens to generate before anything may stop the text.")
    temperature: float | None = option(
        None, number(0, MAX_TEMPERATURE), "Divides the logits; 0 is greedy."
    )
    top_k: int | None = option(None, integer(-1), "Keep this many tokens; 0 or -1 keeps all.")
    top_p: float | None = option(None, number(0, 1), "Keep the fewest tokens with this much mass.")
    min_p: float | None = option(None, number(0, 1), "Drop tokens below this share of the best.")
    presence_penalty: float = option(0.0, number(-2, 2), "Subtracted for a token generated before.")
    frequency_penalty: float = option(0.0, number(-2, 2), "Subtracted for each time it was.")
    repetition_penalty: float | None = option(
        None, number(0.001, 1000), "Scales down the logits of tokens in the prompt or the output."
    )
    logit_bias: Mapping[int, float] | None = option(None, _biases, "Added to logits, by token id.")
    bad_words_ids: Sequence[Sequence[int]] | None = option(
        None, _bad_words, "Sequences of token ids that may not be completed, as in [[5], [7, 8]]."
    )
    bad_words: Sequence[str] | None = option(
        None, _bad_word_strings, 'Words that may not be generated, as in ["cat", "hot dog"].'
    )
    allowed_token_ids: Sequence[int] | None = option(
        None, _allowed_ids, "The only tokens that may be generated, as in [5, 7]."
    )
    truncate_prompt_tokens: int | None = option(
        None, _truncation, "Keep only so many of the prompt's last tokens; -1 keeps all that fit."
    )
    seed: int | None = option(None, integer(-(2**63), 2**64 - 1), "Unset, one is drawn.")
    n: int = option(1, integer(1, MAX_CHOICES), "Completions per prompt.")
    stop: str | Sequence[str] = option((), _strings, "Strings that end the text.")
    stop_token_ids: Sequence[int] = option((), _token_ids, "Tokens that end it, besides EOS.")
    include_stop_str_in_output: bool = option(False, boolean, "Keep what stopped it in the text.")
    ignore_eos: bool = option(False, boolean, "Go on after an EOS token.")
    logprobs: int = option(0, integer(0, MAX_LOGPROBS), "Likeliest tokens to report per position.")
    logprobs_mode: str = option(
        "raw_logprobs",
        one_of("raw_logprobs", "processed_logprobs"),
        "Report the model's own distribution, or the one that was sampled.",
    )
    structured_outputs: Mapping[str, Any] | None = option(
        None,
        constraints.check,
        'The form of the output, as in {"regex": "[0-9]+"}: json, json_object, regex, choice or '
        "grammar.",
    )
    thinking_token_budget: int | None = option(
        None, integer(0), "Most tokens in the thinking block, which is then closed."
    )
    hidden_states: Sequence[int] | None = option(
        None, _layers, "Layers after which to report the residual stream, as in [0, -1]."
    )
    hook_inputs: Mapping[str, Any] | None = option(
        None, _hook_inputs, 'Inputs of the hooks, as in {"steer": 4}; null turns a hook off.'
    )
    logits_processor_index: int | None = option(
        None, integer(0, INT_MAX), "The logits processor's index; unset, the prompt's in its call."
    )

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        if self.structured_outputs and (self.ignore_eos or self.min_tokens):
            raise InputError(
                "structured_outputs cannot go with ignore_eos or min_tokens: "
                "a complete output may allow nothing but EOS"
            )


MASKING_OPTIONS = "bad_words_ids", "bad_words", "allowed_token_ids"  # The host makes their masks.
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """Fills the unset fields from `defaults`, and the rest with values that change nothing."""
    unset = {k: v for k, v in {**NEUTRAL, **defaults}.items() if getattr(params, k) is None}
    return with_changes(params, **unset) if unset else params


def choice_seed(seed: int, index: int) -> int:
    """The seed of one of `n` choices. It fits a double, so that any JSON reader keeps it whole."""
    if index == 0:
        return seed
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11
