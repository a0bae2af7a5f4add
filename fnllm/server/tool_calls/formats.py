"""How each family of models writes a tool call, and the parser that finds calls in a reply."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fnllm.inputs.chat_template import ChatTemplate
from fnllm.server.tool_calls import qwen_xml_parser
from fnllm.server.tool_calls.definitions import functions_of
from fnllm.server.tool_calls.values import Schema, members


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


Piece = str | ToolCall


@dataclasses.dataclass(frozen=True)
class Format:
    signs: tuple[str, ...]  # A chat template of this format holds them all.
    tags: tuple[str, ...]  # Around each call. Without them, a call is the whole reply.
    key: str | None  # Of the arguments in a call's JSON. None for a call made of XML elements.


_TAGS = "<tool_call>", "</tool_call>"
FORMATS = {
    "qwen3_5": Format((*_TAGS, "<function=", "<parameter="), _TAGS, None),
    "qwen": Format((*_TAGS, '"name"', '"arguments"'), _TAGS, "arguments"),
    "llama3": Format(("<|start_header_id|>", '"name"', '"parameters"'), (), "parameters"),
}


def detect(chat_template: ChatTemplate) -> Format | None:
    """The format that the template asks the model for."""
    template = chat_template.chat_template or ""
    if isinstance(template, Mapping):  # transformers picks among named templates in this order.
        template = template.get("tool_use") or template.get("default", "")
    template = re.sub(r'\\+"', '"', template)
    return next((x for x in FORMATS.values() if all(sign in template for sign in x.signs)), None)


def _parse(format: Format, body: str, functions: Mapping[str, Schema]) -> ToolCall | None:
    """The call that the text between the tags makes, if it is a whole call of a known function."""
    try:
        if format.key is None:
            return ToolCall(*qwen_xml_parser.parse(body, functions))
        fields = members(body)
        name, arguments = json.loads(fields.pop("name")), fields.pop(format.key)
    except (KeyError, ValueError):
        return None
    # Llama sometimes repeats the type that it saw in the tool's definition.
    is_call = fields in ({}, {"type": '"function"'}) and arguments.startswith("{")
    is_known = isinstance(name, str) and name in functions
    return ToolCall(name, arguments) if is_call and is_known else None


class StreamParser:
    """Splits a reply into content and calls as it comes, alike however the text is cut.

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
        if call := _parse(self._format, body, self._functions):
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
