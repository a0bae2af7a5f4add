"""One choice as a `ComparedOutput`: fnllm's own, or an OpenAI-style completion's or chat's."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, show
from fnllm.tools.compare import outputs
from fnllm.tools.compare.outputs import Candidates, ComparedOutput, Token

_NOUNS = {int: "an integer", str: "text", list: "a list", dict: "an object"}
_REQUIRED: Any = object()
_TOKEN_ID = re.compile(r"token_id:([0-9]+)")
_ESCAPED_BYTES = re.compile(r"bytes:(.*\\x[0-9a-f]{2}.*)", re.DOTALL)
_FAILURES = "error", "abort"

Step = tuple[Token, float, Candidates]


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
    return outputs.from_completion(fields, field(row, "params", dict, {}))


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
        candidates=[outputs.ranked(candidates) for _, _, candidates in steps],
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
