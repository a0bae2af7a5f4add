"""A reply into content and tool calls, as its text comes."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from fnllm.server.tool_calls import qwen_xml_parser
from fnllm.server.tool_calls.definitions import functions_of
from fnllm.server.tool_calls.formats import Format, ToolCall, parse

Piece = str | ToolCall


class StreamParser:
    """Gives out the same content and calls however the text is cut.

    What turns out not to be a call is content. Only whitespace is ever dropped: that before a call,
    and that between the last call and the end.
    """

    def __init__(self, format: Format, tools: Any) -> None:
        self._format, self._functions = format, functions_of(tools)
        self._moves = _moves(format)
        self._state = "content" if format.tags else "start"
        self._unread = ""  # What may be the beginning of a mark.
        self._space: list[str] = []  # Held back, in case a call follows.
        self._call: list[str] = []  # Held back, until it is known to be a call or not.
        self._after_call = False

    def feed(self, text: str, last: bool) -> list[Piece]:
        """What the new text completes. Until the `last` call, some is held back."""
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
        while (moves := self._moves.get(self._state, {})) and (
            mark := re.compile("|".join(map(re.escape, moves))).search(text, position)
        ):
            yield from self._take(text[position : mark.start()])
            yield from self._move(mark[0], moves[mark[0]])
            position = mark.end()
        rest = text[position:]
        begun = (n for x in moves for n in range(1, len(x)) if rest.endswith(x[:n]))
        cut = len(rest) - (0 if last else max(begun, default=0))
        self._unread = rest[cut:]
        yield from self._take(rest[:cut])

    def _take(self, text: str) -> Iterator[Piece]:
        if self._state in ("start", "content"):
            yield self._content(text)
        else:
            self._call.append(text)

    def _move(self, mark: str, state: str) -> Iterator[Piece]:
        if state == "opened":  # Any call that was open is left unfinished.
            yield self._content(self._release())
        self._call.append(mark)
        if state == "content":
            yield self._settle()
        self._state = "call" if state == "opened" else state

    def _finish(self) -> Iterator[Piece]:
        yield self._content(self._release()) if self._format.tags else self._settle()
        if not self._after_call:
            yield "".join(self._space)

    def _settle(self) -> Piece:
        text = self._release()
        opening, closing = self._format.tags or ("", "")
        body = text.removeprefix(opening).removesuffix(closing)
        if call := parse(self._format, body, self._functions):
            self._space, self._after_call = [], True
            return call
        return self._content(text)

    def _release(self) -> str:
        text, self._call = "".join(self._call), []
        return text

    def _content(self, text: str) -> str:
        if not (visible := text.rstrip()):
            self._space.append(text)
            return ""
        before, self._space, self._after_call = self._space, [text[len(visible) :]], False
        return "".join(before) + visible


def _moves(format: Format) -> dict[str, dict[str, str]]:
    """For each state, the marks that matter in it and where they lead. No tag ends a value."""
    if not format.tags:
        return {}
    opening, closing = format.tags
    if format.key is None:
        enter, value = qwen_xml_parser.OPEN, {qwen_xml_parser.CLOSE: "call"}
    else:
        # No JSON string spans lines, so a missing quote does not swallow the next call.
        enter, value = '"', {"\\\\": "value", '\\"': "value", '"': "call", "\n": "call"}
    return {
        "content": {opening: "opened"},
        "call": {opening: "opened", closing: "content", enter: "value"},
        "value": value,
    }
