"""`/v1/completions`: its request, and its choices."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fnllm.errors import InputError
from fnllm.outputs import Update
from fnllm.server import callers
from fnllm.server.generation import ChoiceWriter, GenerationRequest, sampling_params
from fnllm.server.protocol import CompletionRequest
from fnllm.server.served_models import ServedModels
from fnllm.validation import JsonObject, integer

_Utf8 = codecs.getincrementaldecoder("utf-8")
_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def read(served: ServedModels, api_key: int, fields: JsonObject) -> GenerationRequest:
    body = CompletionRequest.read(fields)
    inputs = listed("prompt", body.prompt)
    max_tokens = integer(0 if body.echo else 1)("max_tokens", body.max_tokens)
    model = served.model(body.model)
    params = sampling_params(served, body, max_tokens or 1, body.logprobs, len(inputs))
    caller = callers.read(api_key, body)
    if (scores := body.echo and body.logprobs is not None) and served.is_encoder_decoder:
        raise InputError("echo cannot go with logprobs: an encoder gives its prompt none")
    if body.echo and params.truncate_prompt_tokens:
        raise InputError("echo cannot go with truncate_prompt_tokens")
    prompts = [served.render(x, params=params).token_ids for x in inputs]
    # Each choice repeats them, at no cost to the engine, so a few bytes could ask for gigabytes.
    echoed = scores and sum(map(len, prompts)) * params.n * (1 + params.logprobs)
    if echoed > (limit := served.options.max_echo_logprobs):
        raise InputError(f"echo, logprobs and n ask for {echoed} logprobs; the limit is {limit}")
    ends = [_token_ends(served, x) if scores else [] for x in inputs]

    def writer(i: int, scored: Update | None) -> ChoiceWriter:
        choice = _CompletionChoice(served, body, prompts[i], bool(params.structured_outputs))
        if body.echo:
            text = inputs[i] if isinstance(inputs[i], str) else served.decoder.decode(prompts[i])
            choice.echo(text, prompts[i], ends[i], scored)
        return choice.write

    return GenerationRequest(
        id=caller.reply_id("cmpl"),
        body=body,
        model=model,
        caller=caller,
        params=params,
        prompts=prompts,
        head={"object": "text_completion"},
        writer=writer,
        has_logprobs=body.logprobs is not None,
        continues=not served.is_encoder_decoder,
        scores=scores,
        generates=max_tokens > 0,
    )


def listed(name: str, prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    # The library would take these for a conversation.
    if any(isinstance(x, list) and x and isinstance(x[0], dict) for x in prompts):
        place = "to /v1/chat/completions" if name == "prompt" else "in the field messages"
        raise InputError(f"{name} must be text or token ids; messages go {place}")
    return prompts


def _token_ends(served: ServedModels, prompt: str | list[int]) -> list[int]:
    """Where the tokenizer says that each token of a text ends."""
    if not isinstance(prompt, str):
        return [0] * len(prompt)
    encoded = served.tokenizer(prompt, return_offsets_mapping=True, verbose=False)
    return [end for _, end in encoded["offset_mapping"]]


class _CompletionChoice:
    def __init__(
        self, served: ServedModels, body: CompletionRequest, prompt: list[int], constrained: bool
    ) -> None:
        self._body, self._bytes = body, served.token_text.bytes
        self._name = served.token_text.namer(body.return_tokens_as_token_ids)
        self._position, self._utf8 = 0, _Utf8("replace")
        self._starts_text = served.is_encoder_decoder and not constrained
        # These three are the prompt's, until they are sent.
        self._text, self._rows = "", list[tuple[object, ...]]()
        self._prompt_ids = {"prompt_token_ids": prompt} if body.return_token_ids else {}

    def echo(self, text: str, ids: list[int], ends: list[int], scored: Update | None) -> None:
        self._text, self._position = text, len(text)
        if self._body.logprobs is not None:
            offsets = list(_offsets(text, map(self._bytes, ids), ends))
            self._rows = [(self._name(ids[0]), None, None, 0)]
            self._rows += _rows(self._name, scored, offsets[1:]) if scored else []

    def write(self, update: Update) -> JsonObject | None:
        text, logprobs = self._text + update.text, None
        if self._body.logprobs is not None:
            rows = [*self._rows, *_rows(self._name, update, map(self._offset, update.token_ids))]
            logprobs = {column: [row[i] for row in rows] for i, column in enumerate(_COLUMNS)}
        choice = {"text": text, "logprobs": logprobs, **self._prompt_ids}
        self._text, self._rows, self._prompt_ids = "", [], {}
        has_news = text or logprobs or update.completion or self._body.return_token_ids
        return choice if has_news else None

    def _offset(self, token: int) -> int:
        shown = self._bytes(token, first=self._starts_text, hide_special=True)
        offset, self._starts_text = self._position, False
        self._position += len(self._utf8.decode(shown))
        return offset


def _rows(
    name: Callable[[int], str], update: Update, offsets: Iterable[int]
) -> Iterator[tuple[object, ...]]:
    steps = zip(update.token_ids, update.logprobs, update.top_logprobs, offsets, strict=True)
    for token, logprob, top, offset in steps:
        by_name: dict[str, float] = {}
        for candidate, value in (*top.items(), (token, logprob)):
            by_name.setdefault(name(candidate), value)  # Of two that read alike, the likelier.
        yield name(token), logprob, by_name, offset


def _offsets(text: str, tokens: Iterable[bytes], ends: list[int]) -> Iterator[int]:
    """Where each token starts. The tokenizer may have added it, or a space, or normalised it."""
    at = 0
    for piece, end in zip(map(_Utf8("replace").decode, tokens), ends, strict=True):
        yield at
        found = (at + len(x) for x in (piece, piece.removeprefix(" ")) if text.startswith(x, at))
        at = next(found, max(at, end))
