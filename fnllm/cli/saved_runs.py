"""Reads two saved runs, and finds each row's counterpart in the other.

A run is fnllm's results, or a server's responses, in any arrangement of JSON.
"""

import collections
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnllm.cli.batch.forms import RowId, row_id
from fnllm.errors import InputError, error_context
from fnllm.inputs import input_processor
from fnllm.models.checkpoint import hub
from fnllm.requests.detokenizer import prefix_tokens
from fnllm.tools.compare import comparison, outputs
from fnllm.tools.compare.comparison import Comparison, Thresholds
from fnllm.tools.compare.outputs import ComparedOutput, Token, field
from fnllm.validation import INT_MAX, JsonObject, show

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte-order marks.
# What servers make up for each response: a prefix and noise, or a UUID.
_SERVER_ID = re.compile(r"(chatcmpl|cmpl)-.+|[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}")


class SavedRow(NamedTuple):
    """One choice of a request, or the error that it got instead."""

    id: RowId | None
    request: int  # Sorts a file's requests into the order in which they were made.
    choice: int
    output: ComparedOutput


Requests = dict[RowId, list[SavedRow]]


class Pair(NamedTuple):
    """All that each run has for one choice of one request. It should be one output each."""

    id: RowId
    choice: int
    a: list[ComparedOutput]
    b: list[ComparedOutput]

    def judge(self, thresholds: Thresholds) -> Comparison:
        for name, found in ("A", self.a), ("B", self.b):
            if not found:
                return Comparison(kind="missing", reason=f"{name} does not have it")
            if len(found) > 1:
                return Comparison(kind="duplicate", reason=f"{name} has it {len(found)} times")
        return comparison.judge(self.a[0], self.b[0], thresholds)


class Vocabulary:
    """The text of token ids: to show them, and to match them with a server's tokens."""

    def __init__(self, model: str | None) -> None:
        self._tokenizer = None if model is None else input_processor.load_tokenizer(hub.find(model))
        self._piece: Callable[[Token], Any] = functools.cache(lambda token: self.text([token]))

    def text(self, tokens: Sequence[Token]) -> str | None:
        """As the tokens read in the middle of a text. None for ids that cannot be decoded."""
        if all(isinstance(x, bytes) for x in tokens):
            return b"".join(tokens).decode(errors="replace")  # type: ignore[arg-type]
        known = all(isinstance(x, int) and 0 <= x <= INT_MAX for x in tokens)
        if self._tokenizer is None or not known:
            return None
        tokenizer = self._tokenizer.backend_tokenizer
        lead = prefix_tokens(tokenizer)
        whole = tokenizer.decode([*lead, *tokens], skip_special_tokens=False)
        return whole[len(tokenizer.decode(lead, skip_special_tokens=False)) :]

    def in_common(
        self, a: ComparedOutput, b: ComparedOutput
    ) -> tuple[ComparedOutput, ComparedOutput]:
        """The two as they are, or both as text if one has ids and the other does not."""
        if len({type(token) for output in (a, b) for token in output.tokens}) < 2:
            return a, b
        if self._tokenizer is None:
            raise InputError(
                "one run has token ids and the other token text; give --model for its tokenizer,"
                " or have the server return ids (vLLM's return_tokens_as_token_ids)"
            )
        return self._as_text(a), self._as_text(b)

    def _as_text(self, output: ComparedOutput) -> ComparedOutput:
        def spell(token: Token) -> bytes:
            # Ids past the tokenizer's size have no text, but still differ from one another.
            text = self._piece(token)
            return (text if text or isinstance(token, bytes) else f"<{token}>").encode()

        return dataclasses.replace(
            output,
            tokens=[spell(x) for x in output.tokens],
            candidates=[[(spell(x), y) for x, y in listed] for listed in output.candidates],
        )


def read_pairs(a: str, b: str, vocabulary: Vocabulary) -> list[Pair]:
    runs = _read(Path(a)), _read(Path(b))
    ours, theirs = map(_by_id, runs)
    if _in_order(*runs):
        if any(row.id is not None for run in runs for row in run):
            print(f"fnllm: {a} and {b} share no id, so their rows pair in order", file=sys.stderr)
        ours, theirs = dict(enumerate(ours.values())), dict(enumerate(theirs.values()))
    else:
        theirs = _respelled(theirs, ours)
    pairs = (x for id in ours | theirs for x in _choices(id, ours.get(id, []), theirs.get(id, [])))
    return [_align(x, vocabulary) for x in pairs]


def _read(path: Path) -> list[SavedRow]:
    rows: list[SavedRow] = []
    for place, record in records(path):
        with error_context(f"{path}, {place}"):
            rows += _rows(record, rows[-1].request if rows else -1)
    if not rows:
        raise InputError(f"{path} holds no rows")
    return rows


def records(path: Path) -> Iterator[tuple[str, Any]]:
    """The JSON documents in a file, with any array taken apart, and where each one is."""
    data = path.read_bytes()
    with error_context(f"{path} is not text in UTF-8 or UTF-16"):
        text = data.decode(json.detect_encoding(data))
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while following := _NOT_BLANK.search(text, end):
        start, line = following.start(), line + text.count("\n", start, following.start())
        with error_context(f"{path}, line {line}: not JSON"):
            document, end = decoder.raw_decode(text, start)
        if isinstance(document, list):
            yield from ((f"item {i} of line {line}", x) for i, x in enumerate(document, 1))
        else:
            yield f"line {line}", document


def _rows(record: Any, previous: int) -> list[SavedRow]:
    if not isinstance(record, dict):
        raise InputError(f"a row must be a JSON object, not {show(record)}")
    id = next((row_id(record[x]) for x in ("custom_id", "id") if record.get(x) is not None), None)
    body, error = _unwrap(record)
    # A batch's results are in the order of finishing, but each names its line of the input.
    line = field(record, "line", int, None)
    request = previous + 1 if line is None else line
    if error is not None:
        return [SavedRow(id, request, 0, ComparedOutput(error=error))]
    if "choices" in body:
        return [SavedRow(id, request, *choice) for choice in outputs.of_response(body)]
    if "token_ids" in body:
        index = field(body, "index", int, 0)
        same_request = line is None and id is None and index > 0
        return [SavedRow(id, previous if same_request else request, index, outputs.of_result(body))]
    raise InputError(
        "the row has neither fnllm's token_ids nor a response's choices, in lower case;"
        f" its fields are {show(list(body))}"
    )


def _unwrap(record: JsonObject) -> tuple[JsonObject, str | None]:
    """The response inside a row of a batch's output, or else the row; and its error, if any."""
    response = record["response"] if isinstance(record.get("response"), dict) else record
    body = field(response, "body", dict, response)
    error = record.get("error") or body.get("error") or (body.get("object") == "error" and body)
    if error:
        return body, str(error.get("message", error) if isinstance(error, dict) else error)
    status = field(response, "status_code", int, 200)
    return body, None if status == 200 else f"HTTP status {status}"


def _in_order(a: list[SavedRow], b: list[SavedRow]) -> bool:
    """Whether ids cannot pair the runs: they share none, and one has none that a user chose."""

    def nameless(rows: list[SavedRow]) -> bool:
        return all(x.id is None or _SERVER_ID.fullmatch(str(x.id)) for x in rows)

    ours, theirs = ({x.id for x in rows} - {None} for rows in (a, b))
    return ours.isdisjoint(theirs) and (nameless(a) or nameless(b))


def _by_id(rows: list[SavedRow]) -> Requests:
    requests = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row.request):
        requests[f"(none, row {row.request})" if row.id is None else row.id].append(row)
    return requests


def _respelled(theirs: Requests, ours: Requests) -> Requests:
    """A `custom_id` must be text, so "7" answers to 7, unless a run uses both."""
    spellings = {str(id): id for id in ours}
    respelled = {spellings.get(str(id), id): rows for id, rows in theirs.items()}
    unambiguous = len(spellings) == len(ours) and len(respelled) == len(theirs)
    return respelled if unambiguous else theirs


def _choices(id: RowId, *runs: list[SavedRow]) -> Iterator[Pair]:
    for index in sorted({row.choice for rows in runs for row in rows}):
        # An error that stands for the whole request stands for each of its choices.
        a, b = (
            [row.output for row in rows if row.choice == index]
            or [row.output for row in rows if row.output.error is not None][:1]
            for rows in runs
        )
        yield Pair(id, index, a, b)


def _align(pair: Pair, vocabulary: Vocabulary) -> Pair:
    """Smooths over the ways in which two engines report the same tokens."""
    if not len(pair.a) == len(pair.b) == 1:
        return pair
    a, b = vocabulary.in_common(*pair.a, *pair.b)
    return pair._replace(a=[_without_unlisted_stop(a, b)], b=[_without_unlisted_stop(b, a)])


def _without_unlisted_stop(output: ComparedOutput, other: ComparedOutput) -> ComparedOutput:
    """Some servers list no final EOS. If both stopped after the same text, the other's goes."""
    alike = output.stopped and other.stopped and output.text == other.text
    if not (alike and other.greedy is None and output.tokens[:-1] == other.tokens):
        return output
    columns = {x: getattr(output, x)[:-1] for x in ("tokens", "logprobs", "candidates")}
    return dataclasses.replace(output, **columns)
