"""An output of any engine, reduced to what the judge reads: fnllm's own, or OpenAI-style."""

import codecs
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.divergence import NO_CANDIDATE, ScoredOutput
from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject, show

Token = int | bytes  # An id, or the token's text where a server gives no more.
Candidates = Sequence[tuple[Token, float]]

_NOUNS = {int: "an integer", str: "text", list: "a list", dict: "an object"}
_REQUIRED: Any = object()
_TOKEN_ID = re.compile(r"token_id:([0-9]+)")
_ESCAPED_BYTES = re.compile(r"bytes:(.*\\x[0-9a-f]{2}.*)", re.DOTALL)
_FAILURES = "error", "abort"

Step = tuple[Token, float, Candidates]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparedOutput:
    tokens: Sequence[Token] = ()
    logprobs: Sequence[float] = ()
    candidates: Sequence[Candidates] = ()  # For each token, best first.
    text: str = ""
    prompt: Sequence[int] | None = None
    greedy: bool | None = None  # None where only the logprobs can tell.
    raw: bool = True
    stopped: bool = False  # By a stop token, which a server may leave out of `tokens`.
    error: str | None = None


def from_completion(fields: Mapping[str, Any], params: Mapping[str, Any]) -> ComparedOutput:
    """From the fields of a `Completion` and of its `SamplingParams`, live or read from a file."""
    tokens, finish, why = fields["token_ids"], fields["finish_reason"], fields["stop_reason"]
    tops = fields["top_logprobs"] or [{}] * len(tokens)
    return ComparedOutput(
        tokens=tokens,
        logprobs=fields["logprobs"],
        candidates=[_ranked(list(top.items())) for top in tops],
        text=fields["text"],
        prompt=fields["prompt_token_ids"],
        greedy=_is_greedy(params),
        raw=params.get("logprobs_mode") != "processed_logprobs",
        stopped=finish == "stop" and not isinstance(why, str),
        error=str(why) if finish == "error" else None,
    )


def _is_greedy(params: Mapping[str, Any]) -> bool | None:
    if params.get("top_k") == 1 or params.get("top_p") == 0:
        return True
    return None if params.get("temperature") is None else params["temperature"] == 0


def _ranked(candidates: Candidates) -> Candidates:
    """Best first, and equals as they were listed. A JSON object need not keep its order."""
    return sorted(candidates, key=lambda candidate: -candidate[1])


def to_scored_output(output: ComparedOutput, numbers: dict[Token, int]) -> ScoredOutput:
    """In NumPy and float64. `numbers`, which both arms share, gains a number for each new token."""

    def number(token: Token) -> int:
        return numbers.setdefault(token, len(numbers))

    shape = len(output.tokens), max(map(len, output.candidates), default=0)
    top_ids, top_logprobs = np.full(shape, NO_CANDIDATE), np.full(shape, -np.inf)
    for i, candidates in enumerate(output.candidates):
        top_ids[i, : len(candidates)] = [number(token) for token, _ in candidates]
        top_logprobs[i, : len(candidates)] = [logprob for _, logprob in candidates]
    tokens = np.array([number(token) for token in output.tokens], int)
    logprobs = np.array(output.logprobs, np.float64)
    if output.greedy is None:
        beaten = logprobs < top_logprobs.max(-1, initial=-np.inf)
        greedy = ~beaten | (top_ids[:, :1] == tokens[:, None]).any(-1)
    else:
        greedy = np.full(len(tokens), output.greedy)
    arrays: Any = np.array(len(tokens)), tokens, logprobs, greedy, top_ids, top_logprobs
    return ScoredOutput(*arrays)


def field(record: JsonObject, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A field of a JSON object. Null counts as absent."""
    if record.get(name) is not None:
        return _checked(name, record[name], kind)
    if default is _REQUIRED:
        raise InputError(f"{name} is missing")
    return default


def of_result(row: JsonObject) -> ComparedOutput:
    """From what `fnllm generate` writes."""
    tops = [x or {} for x in field(row, "top_logprobs", list, [])]
    fields = {
        "token_ids": _each("token_ids", field(row, "token_ids", list), int),
        "logprobs": [_logprob(x) for x in field(row, "logprobs", list)],
        "top_logprobs": [
            {_id(key): _logprob(x) for key, x in top.items()}
            for top in _each("top_logprobs", tops, dict)
        ],
        "text": field(row, "text", str, ""),
        "prompt_token_ids": _prompt(row),
        "finish_reason": field(row, "finish_reason", str, None),
        "stop_reason": row.get("stop_reason"),
    }
    return from_completion(fields, field(row, "params", dict, {}))


def of_response(body: JsonObject) -> Iterator[tuple[int, ComparedOutput]]:
    """Each choice, with its index."""
    if not (choices := _each("choices", field(body, "choices", list), dict)):
        raise InputError("the response has no choices")
    for place, choice in enumerate(choices):
        yield field(choice, "index", int, place), _of_choice(choice, _prompt(body))


def _of_choice(choice: JsonObject, prompt: list[int] | None) -> ComparedOutput:
    if "delta" in choice:
        raise InputError("this is a chunk of a stream; save whole responses, without stream")
    if (finish := field(choice, "finish_reason", str, None)) in _FAILURES:
        return ComparedOutput(error=f"finish_reason is {finish}")
    message, logprobs = field(choice, "message", dict, {}), field(choice, "logprobs", dict, {})
    text = field(choice, "text", str, "") or field(message, "content", str, "")
    steps = list(_legacy_steps(logprobs) if logprobs.get("tokens") else _chat_steps(logprobs))
    if not steps and (text or message.get("tool_calls") or not logprobs):
        ask = "logprobs=2, or for a chat logprobs=true and top_logprobs=2"
        raise InputError(f"a choice has no logprobs; ask the server for {ask}")
    return ComparedOutput(
        tokens=[token for token, _, _ in steps],
        logprobs=[logprob for _, logprob, _ in steps],
        candidates=[_ranked(candidates) for _, _, candidates in steps],
        text=text,
        prompt=_prompt(choice) or prompt,
        stopped=finish == "stop" and not isinstance(choice.get("stop_reason"), str),
    )


def _legacy_steps(logprobs: JsonObject) -> Iterator[Step]:
    tokens, values = field(logprobs, "tokens", list), field(logprobs, "token_logprobs", list)
    tops = field(logprobs, "top_logprobs", list, None) or [None] * len(tokens)
    if not len(tokens) == len(values) == len(tops):
        raise InputError("tokens, token_logprobs and top_logprobs differ in length")
    if values[0] is None:
        raise InputError("the first token has no logprob; save responses without echo")
    for token, value, top in zip(tokens, values, tops, strict=True):
        listed = _checked("each of top_logprobs", top or {}, dict).items()
        yield _token(token), _logprob(value), [(_token(x), _logprob(y)) for x, y in listed]


def _chat_steps(logprobs: JsonObject) -> Iterator[Step]:
    def scored(entry: JsonObject) -> tuple[Token, float]:
        token = _token(entry.get("token"))
        # The bytes tell apart the pieces of a character, which all have the same text.
        if isinstance(token, bytes) and (raw := field(entry, "bytes", list, None)):
            with error_context("bytes"):
                token = bytes(raw)
        return token, _logprob(entry.get("logprob"))

    for part in "content", "refusal":
        for entry in _each(part, field(logprobs, part, list, []), dict):
            top = _each("top_logprobs", field(entry, "top_logprobs", list, []), dict)
            yield *scored(entry), [scored(x) for x in top]


def _token(name: Any) -> Token:
    if match := _TOKEN_ID.fullmatch(_checked("each token", name, str)):
        return int(match[1])
    if match := _ESCAPED_BYTES.fullmatch(name):
        return codecs.decode(match[1], "unicode_escape").encode("latin-1", "backslashreplace")
    return name.encode(errors="surrogatepass")


def _id(key: str) -> int:
    if not key.isdecimal():
        raise InputError(f"the keys of top_logprobs must be token ids, not {show(key)}")
    return int(key)


def _logprob(value: Any) -> float:
    if type(value) not in (int, float):
        raise InputError(f"each logprob must be a number, not {show(value)}")
    return float(value)


def _prompt(record: JsonObject) -> list[int] | None:
    return _each("prompt_token_ids", field(record, "prompt_token_ids", list, []), int) or None


def _each(name: str, values: list[Any], kind: type) -> list[Any]:
    return [_checked(f"each of {name}", value, kind) for value in values]


def _checked(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise InputError(f"{name} must be {_NOUNS[kind]}, not {show(value)}")
    return value
