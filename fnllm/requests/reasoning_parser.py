"""Splits an output into its reasoning and its content, as it comes."""

import bisect
import itertools
import re
from collections.abc import Mapping
from typing import Any

from fnllm.inputs.marked_text import ADDED, overlap, unmarked
from fnllm.inputs.thinking_formats import ThinkingFormat, ThinkingPhase
from fnllm.requests.detokenizer import IncrementalDetokenizer

_RECIPIENT = re.compile(r" to=([\w.-]+)")


class ReasoningParser:
    """Reads marked text, alike however it is cut. It drops the marks and the newlines by them."""

    def __init__(self, format: ThinkingFormat, phase: ThinkingPhase) -> None:
        """`format` is marked."""
        self._format, self._phase = format, phase
        self._unread = ""  # What may be the beginning of a mark.
        self._newlines = ""  # Held back, in case the reasoning ends with them.
        self.reasoning: str | None = "" if phase is ThinkingPhase.THINKING else None
        self.content = ""  # Marked.
        self._length = 0  # Of all that it has been fed.
        self.block_end: int | None = None  # Where in that the last block ends, if it has ended.

    def feed(self, text: str, last: bool) -> None:
        """Until the `last` call, some is held back."""
        self._unread, self._length = self._unread + text, self._length + len(text)
        while phase := self._read(last):
            self._phase = phase

    def _read(self, last: bool) -> ThinkingPhase | None:
        """Reads what it can in this phase. Returns the next phase, if it has got that far."""
        format, text = self._format, self._unread
        if self._phase is ThinkingPhase.START:
            return self._read_header(last) if format.channel else self._read_opening(last)
        if self._phase is ThinkingPhase.GAP:
            newlines = min(len(text) - len(text.lstrip("\n")), format.gap)
            if newlines == len(text) < format.gap:
                return None
            self._unread = text[newlines:]
            return ThinkingPhase.ANSWER
        if self._phase is ThinkingPhase.ANSWER and not format.channel:
            self.content, self._unread = self.content + text.replace(ADDED, ""), ""
            return None
        text, closing, self._unread = text.partition(format.closing)
        if not closing and (held := overlap(text, format.closing)) and not last:
            text, self._unread = text[:-held], text[-held:]
        if self._phase is ThinkingPhase.THINKING:
            self._add_reasoning(unmarked(text))
            self.block_end = self._length - len(self._unread) if closing else None
        else:
            self.content += text.replace(ADDED, "")
        return (ThinkingPhase.START if format.channel else ThinkingPhase.GAP) if closing else None

    def _read_opening(self, last: bool) -> ThinkingPhase | None:
        text, openings = self._unread, self._format.openings
        if opening := next(filter(text.startswith, openings), None):
            self._unread, self.reasoning = text.removeprefix(opening), ""
            return ThinkingPhase.THINKING
        return self._answer_unless_begun(openings, last)

    def _read_header(self, last: bool) -> ThinkingPhase | None:
        format, text = self._format, self._unread
        starts = format.channel, " to="
        if not text.startswith(starts):
            return self._answer_unless_begun(starts, last)
        header, end, rest = text.partition(format.message)
        if not end:
            return None
        self._unread = rest
        if recipient := _RECIPIENT.search(header):
            self.content += format.call_header.format(recipient[1])
        elif header.startswith(format.opening.removesuffix(format.message)):
            self.reasoning, self._newlines = self.reasoning or "", "\n"
            return ThinkingPhase.THINKING
        return ThinkingPhase.ANSWER

    def _answer_unless_begun(self, marks: tuple[str, ...], last: bool) -> ThinkingPhase | None:
        """None while the unread text could still grow into one of the marks."""
        may_grow = not last and any(x.startswith(self._unread) for x in marks)
        return None if may_grow else ThinkingPhase.ANSWER

    def _add_reasoning(self, text: str) -> None:
        if visible := text.rstrip("\n"):
            before = self.reasoning and self.reasoning + self._newlines
            self.reasoning = before + visible if before else visible.lstrip("\n")
            self._newlines = ""
        self._newlines += text[len(visible) :]


class ReplyDetokenizer(IncrementalDetokenizer):
    """Gives the fields of `Update` and of `Completion` that hold text."""

    def __init__(
        self,
        *args: Any,
        stand_ins: Mapping[int, str],
        parser: ReasoningParser | None = None,
        hides_reasoning: bool = False,
    ) -> None:
        """With `hides_reasoning`, the field `text` is only the content."""
        super().__init__(*args)
        self._stand_ins, self._parser, self._hides_reasoning = stand_ins, parser, hides_reasoning
        self._marks: list[tuple[int, str]] = []  # Where the stand-ins go in the unread text.
        self._is_whole = False
        self._ids: list[int] = []
        self._tokens_read = self._text_read = 0
        self._text_taken = self._reasoning_taken = self._content_taken = 0

    def advance(self, ids: list[int], *, may_stop: bool, last: bool) -> None:
        for end in range(self._tokens_read + 1, len(ids) + 1):
            if stand_in := self._stand_ins.get(ids[end - 1]):
                super().advance(ids[: end - 1], may_stop=may_stop, last=False)
                self._marks.append((self.decoded_length, stand_in))
        super().advance(ids, may_stop=may_stop, last=last)
        self._ids, self._tokens_read, self._is_whole = ids, len(ids), last or bool(self.stopped_by)

    def take(self) -> dict[str, Any]:
        """For an `Update`: what is new since the last call."""
        text, marked = self.text[self._text_taken :], self._unread()
        self._text_taken += len(text)
        if not (parser := self._parser):
            return {"text": text, "content": text, "marked_content": marked}
        parser.feed(marked, self._is_whole)
        reasoning = (parser.reasoning or "")[self._reasoning_taken :]
        marked = parser.content[self._content_taken :]
        self._reasoning_taken += len(reasoning)
        self._content_taken += len(marked)
        return self._fields(text, reasoning, marked) | {"marked_content": marked}

    def whole(self) -> dict[str, Any]:
        """For the `Completion`."""
        if not (parser := self._parser):
            return {"text": self.text, "content": self.text}
        parser.feed(self._unread(), last=True)
        tokens = 0 if parser.reasoning is None else self._tokens_until(parser.block_end)
        return self._fields(self.text, parser.reasoning, parser.content) | {
            "reasoning_tokens": tokens
        }

    def _tokens_until(self, position: int | None) -> int:
        """How many it takes to reach a position in the marked text, or its end."""
        ids, decode, lead = self._ids[: self._tokens_read], self._tokenizer.decode, self._lead
        if position is None:
            return len(ids)
        marks = [0, *itertools.accumulate(len(self._stand_ins.get(x, "")) for x in ids)]

        def length(n: int) -> int:
            return len(decode(lead + ids[:n])) - len(decode(lead)) + marks[n]

        return bisect.bisect_left(range(len(ids)), position, key=length)

    def _fields(self, text: str, reasoning: str | None, marked: str) -> dict[str, Any]:
        content = unmarked(marked)
        text = content if self._hides_reasoning else text
        return {"text": text, "reasoning": reasoning, "content": content}

    def _unread(self) -> str:
        """The marked text that is new."""
        pieces, start = list[str](), self._text_read
        while self._marks and self._marks[0][0] <= len(self.text):
            position, stand_in = self._marks.pop(0)
            pieces += self.text[start:position], stand_in
            start = max(start, position)
        self._text_read = len(self.text)
        return "".join([*pieces, self.text[start:]])
