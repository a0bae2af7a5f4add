"""Finds the tool calls in a reply."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fnllm.inputs.marked_text import STAND_IN, AddedTokens, overlap, unmarked
from fnllm.server.tool_calls.arguments import json_object, loosely
from fnllm.server.tool_calls.definitions import NAME
from fnllm.server.tool_calls.formats import SLOT, Format
from fnllm.server.tool_calls.values import Schema, members


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


Piece = str | ToolCall


class StreamParser:
    """Splits a reply's marked text into content and calls as it comes, alike however it is cut.

    What turns out not to be a call is content. Only whitespace is ever dropped: that before a call,
    and that between the last call and the end.
    """

    def __init__(self, format: Format, functions: Mapping[str, Schema], added: AddedTokens) -> None:
        self._format, self._functions, self._added = format, functions, added
        self._opening, self._closing = added.mark(format.opening), added.mark(format.closing)
        self._transitions = _transitions(format, added)
        self._markup = set(STAND_IN.findall(added.mark(_markup(format))))
        self._state = "content" if format.opening else "start"
        self._unread = ""  # What may be the beginning of a mark.
        self._space: list[str] = []  # Held back, in case a call follows.
        self._call: list[str] = []  # Held back, until it is known to be a call or not.
        self._after_call = False

    def feed(self, text: str, last: bool) -> list[Piece]:
        """What the new text completes. Until the `last` call, some is held back."""
        text = STAND_IN.sub(lambda x: x[0] * (x[0] in self._markup), text)
        pieces = [*self._scan(self._unread + text, last), *(self._finish() if last else ())]
        joined: list[Piece] = []
        for kind, group in itertools.groupby(filter(None, pieces), type):
            run: list[Any] = list(group)
            joined += ["".join(run)] if kind is str else run
        return joined

    def _scan(self, text: str, last: bool) -> Iterator[Piece]:
        if self._state == "start" and text.strip():
            self._state = "call" if text.lstrip().startswith("{") else "content"
        position = 0
        while (moves := self._transitions.get(self._state, {})) and (
            mark := re.compile("|".join(map(re.escape, moves))).search(text, position)
        ):
            yield from self._take(text[position : mark.start()])
            yield from self._transition(mark[0], moves[mark[0]])
            position = mark.end()
        rest = text[position:]
        cut = len(rest) - (0 if last else max((overlap(rest, x) for x in moves), default=0))
        self._unread = rest[cut:]
        yield from self._take(rest[:cut])

    def _take(self, text: str) -> Iterator[Piece]:
        if self._state in ("start", "content"):
            yield self._content(text)
        else:
            self._call.append(text)

    def _transition(self, mark: str, state: str) -> Iterator[Piece]:
        if state == "opened":
            yield from self._end_block()
        self._call.append(mark)
        if state == "content":
            yield from self._parse_block()
        self._state = "call" if state == "opened" else state

    def _finish(self) -> Iterator[Piece]:
        yield from self._end_block()
        if not self._after_call:
            yield "".join(self._space)

    def _end_block(self) -> Iterator[Piece]:
        """Any block that lacks its closing tag is left unfinished."""
        yield from [self._content(self._release())] if self._closing else self._parse_block()

    def _parse_block(self) -> Iterator[Piece]:
        text = self._release()
        body = text.removeprefix(self._opening).removesuffix(self._closing)
        try:
            calls, text = _read_block(self._format, body, self._functions, self._added)
        except (KeyError, ValueError, SyntaxError, RecursionError):
            calls = []
        if calls:
            self._space, self._after_call = [], True
        yield from calls
        yield self._content(text)

    def _release(self) -> str:
        text, self._call = "".join(self._call), []
        return text

    def _content(self, text: str) -> str:
        if not (visible := (text := unmarked(text)).rstrip()):
            self._space.append(text)
            return ""
        before, self._space, self._after_call = self._space, [text[len(visible) :]], False
        return "".join(before) + visible


def _transitions(format: Format, added: AddedTokens) -> dict[str, dict[str, str]]:
    """For each state, the marks that matter in it and where they lead. No tag ends a value."""
    if not format.opening:
        return {}
    moves = {"content": {format.opening: "opened"}, "call": {format.opening: "opened"}}
    moves["call"] |= {format.closing: "content"} if format.closing else {}
    for quotes in format.arguments.quotes:
        moves["call"][quotes.opening] = value = f"after {quotes.opening}"
        moves[value] = dict.fromkeys(quotes.escapes, value) | dict.fromkeys(quotes.closings, "call")
    return {state: {added.mark(k): x for k, x in own.items()} for state, own in moves.items()}


def _markup(format: Format) -> str:
    """A text with all the tags of the format."""
    return format.write([("", "", {"": ""})])


def _read_block(
    format: Format, text: str, functions: Mapping[str, Schema], added: AddedTokens
) -> tuple[list[ToolCall], str]:
    """The calls between a block's tags, and the text after them. All must be known and whole."""

    def skip(expected: str | None, position: int) -> re.Match[str] | None:
        pattern = rf"\s*{loosely(expected or '', added)}\s*"
        return None if expected is None else re.compile(pattern).match(text, position)

    calls, match = [], skip(format.before, 0)
    while match:
        read = _read_object if format.key else _read_call
        call, end = read(format, text, match.end(), functions, added)
        calls.append(call)
        if last := skip(format.after, end):
            rest = text[len(text[: last.end()].rstrip()) :]
            if not rest.strip():
                return calls, "" if format.closing else rest
            if format.opening and not format.closing:
                return calls, rest
        match = skip(format.between_calls, end)
    raise ValueError("the block is malformed")


def _read_object(
    format: Format, text: str, start: int, functions: Mapping[str, Schema], added: AddedTokens
) -> tuple[ToolCall, int]:
    """A call that is one JSON object, with its keys in any order."""
    written, end = json_object(text, start)
    fields = members(written)
    name, arguments = json.loads(fields.pop("name")), fields.pop(format.key or "")
    fields.pop("id", None)  # Mistral's own.
    # Llama sometimes repeats the type that it saw in the tool's definition.
    is_call = fields in ({}, {"type": '"function"'}) and arguments.startswith("{")
    if not (is_call and isinstance(name, str) and name in functions):
        raise ValueError("the object is no call")
    return ToolCall(name, arguments), end


def _read_call(
    format: Format, text: str, start: int, functions: Mapping[str, Schema], added: AddedTokens
) -> tuple[ToolCall, int]:
    slots = {"$NAME": f"(?P<name>{NAME.pattern})", "$ID": r"\w+"}
    before, after = format.call.split("$ARGUMENTS")
    words = (slots.get(x) or loosely(x, added) for x in SLOT.split(before) if x.strip())
    head, tail = re.compile(r"\s*".join([*words, ""])), re.compile(rf"\s*{loosely(after, added)}")
    if not (begun := head.match(text, start)):
        raise ValueError("the call has no name")
    arguments, end = format.arguments.read(text, begun.end(), functions[begun["name"]], added)
    if not (ended := tail.match(text, end)):
        raise ValueError("the call has no end")
    return ToolCall(begun["name"], arguments), ended.end()
