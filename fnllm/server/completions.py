"""`/v1/completions`: its request, and its choices."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import JsonObject, integer
from fnllm.outputs import Update
from fnllm.server import protocol
from fnllm.server.generation_request import GenerationRequest, RequestOptions, Writer, read_options
from fnllm.server.served_models import ServedModels

_Utf8 = codecs.getincrementaldecoder("utf-8")


def read(served: ServedModels, api_key: int, fields: JsonObject) -> GenerationRequest:
    body = protocol.CompletionRequest.read(fields)
    given, echo, logprobs = _listed(body.prompt), body.echo, body.logprobs
    most, model = integer(0 if echo else 1)("max_tokens", body.max_tokens), served.model(body.model)
    options = read_options(
        served, model, api_key, body, prompts=len(given), logprobs=logprobs, max_tokens=most or 1
    )
    if (scores := echo and logprobs is not None) and served.is_encoder_decoder:
        raise InputError("echo cannot go with logprobs: an encoder gives its prompt none")
    prompts = [served.render(x).token_ids for x in given]
    # Each choice repeats them, at no cost to the engine, so a few bytes could ask for gigabytes.
    echoed = scores and sum(map(len, prompts)) * options.params.n * (1 + (logprobs or 0))
    if echoed > (limit := served.max_echo_logprobs):
        raise InputError(f"echo, logprobs and n ask for {echoed} logprobs; the limit is {limit}")
    ends = [_ends(served, x) if scores else [] for x in given]

    def writer(i: int, scored: Update | None) -> Writer:
        choice = _CompletionChoice(served, options)
        if echo:
            text = given[i] if isinstance(given[i], str) else served.decoder.decode(prompts[i])
            choice.echo(text, prompts[i], ends[i], scored)
        if options.return_token_ids:
            choice.opening["prompt_token_ids"] = prompts[i]
        return choice.write

    return GenerationRequest(
        options=options,
        prompts=prompts,
        id_prefix="cmpl",
        head={"object": "text_completion"},
        writer=writer,
        scores=scores,
        generates=most > 0,
        continues=not served.is_encoder_decoder,
    )


def _listed(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    # The library would take these for a conversation.
    if any(isinstance(x, list) and x and isinstance(x[0], dict) for x in prompts):
        raise InputError("prompt must be text or token ids; messages go to /v1/chat/completions")
    return prompts


def _ends(served: ServedModels, prompt: str | list[int]) -> list[int]:
    """Where the tokenizer says that each token of a text ends."""
    if not isinstance(prompt, str):
        return [0] * len(prompt)
    found = served.tokenizer(prompt, return_offsets_mapping=True, verbose=False)
    return [end for _, end in found["offset_mapping"]]


class _CompletionChoice:
    def __init__(self, served: ServedModels, options: RequestOptions) -> None:
        self._spelling, self._spell = served.spelling, options.spell
        self._shows_tokens = bool(options.spell or options.return_token_ids)
        self._text, self._rows = (
            "",
            list[tuple[object, ...]](),
        )  # The prompt's, until they are sent.
        self._at, self._utf8 = 0, _Utf8("replace")
        self._starts_afresh = served.is_encoder_decoder and not options.params.structured_outputs
        self.opening: JsonObject = {}

    def echo(self, text: str, ids: list[int], ends: list[int], scored: Update | None) -> None:
        self._text, self._at = text, len(text)
        if self._spell:
            offsets = list(_offsets(text, map(self._spelling.bytes, ids), ends))
            self._rows = [(self._spell(ids[0]), None, None, 0)]
            self._rows += _rows(self._spell, scored, offsets[1:]) if scored else []

    def write(self, update: Update) -> JsonObject | None:
        text, self._text, logprobs = self._text + update.text, "", None
        if not (text or update.completion or self._shows_tokens):
            return None
        if self._spell:
            own = _rows(self._spell, update, map(self._offset, update.token_ids))
            rows, self._rows = [*self._rows, *own], []
            columns = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            logprobs = {name: [row[i] for row in rows] for i, name in enumerate(columns)}
        opening, self.opening = self.opening, {}
        return {"text": text, "logprobs": logprobs, **opening}

    def _offset(self, token: int) -> int:
        shown = self._spelling.bytes(token, first=self._starts_afresh, hide_special=True)
        offset, self._at = self._at, self._at + len(self._utf8.decode(shown))
        self._starts_afresh = False
        return offset


def _rows(
    spell: Callable[[int], str], update: Update, offsets: Iterable[int]
) -> Iterator[tuple[object, ...]]:
    steps = zip(update.token_ids, update.logprobs, update.top_logprobs, offsets, strict=True)
    for token, logprob, top, offset in steps:
        named: dict[str, float] = {}
        for candidate, value in (*top.items(), (token, logprob)):
            named.setdefault(spell(candidate), value)  # Of two that read alike, the likelier.
        yield spell(token), logprob, named, offset


def _offsets(text: str, tokens: Iterable[bytes], ends: list[int]) -> Iterator[int]:
    """Where each token starts. The tokenizer may have added it, or a space, or normalised it."""
    at = 0
    for piece, end in zip(map(_Utf8("replace").decode, tokens), ends, strict=True):
        yield at
        found = (at + len(x) for x in (piece, piece.removeprefix(" ")) if text.startswith(x, at))
        at = next(found, max(at, end))
