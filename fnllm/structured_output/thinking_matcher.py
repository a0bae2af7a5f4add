"""Leaves thinking free until its budget is spent, and starts a grammar where it ends."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tokenizers

from fnllm.inputs.marked_text import AddedTokens, overlap
from fnllm.inputs.thinking_formats import ThinkingFormat, ThinkingPhase
from fnllm.structured_output.grammar_compiler import Grammar, Mask


class MarkedVocabulary:
    """Each token's marked text, and the masks that follow from those."""

    def __init__(
        self, decoder: tokenizers.Tokenizer, lead: list[int], added: AddedTokens, size: int
    ) -> None:
        """A token reads as it does after those of `lead`."""
        skipped = len(decoder.decode(lead))
        decoded = decoder.decode_batch([[*lead, i] for i in range(size)])
        self.texts = [added.marked(i, x[skipped:]) for i, x in enumerate(decoded)]
        self._ids = collections.defaultdict[str, list[int]](list)
        for token, text in enumerate(self.texts):
            self._ids[text].append(token)
        self.added = {self.texts[i]: i for i in added.ids.values() if i < size}
        self.everything = self._mask(range(size))
        self.newline_first = self._mask(i for i, x in enumerate(self.texts) if x.startswith("\n"))
        self.spelling = functools.cache(self._spelling)
        self.overrunning = functools.cache(self._overrunning)

    def _spelling(self, text: str, newlines: int) -> Mask:
        """The tokens that begin `text`, or have it all and then up to so many newlines."""
        full = text + "\n" * newlines
        starts = [full[:n] for n in range(1, len(full) + 1)]
        whole_tags = [self.added[x] for x in starts if x in self.added]
        return self._mask(whole_tags or [i for x in starts for i in self._ids.get(x, ())])

    def _overrunning(self, begun: str, closing: str, newlines: int) -> Mask:
        """The tokens that would finish `closing`, and go on with what no grammar has checked."""
        rests = ((i, (begun + x).partition(closing)[2]) for i, x in enumerate(self.texts))
        return self._mask(i for i, rest in rests if not ("\n" * newlines).startswith(rest))

    def _mask(self, tokens: Iterable[int]) -> Mask:
        allowed = np.zeros(len(self.texts), bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little")


@dataclasses.dataclass
class ThinkingMatcher:
    """It has the methods of llguidance's `LLMatcher` that `TokenMasker` calls.

    It must end the block where `ReasoningParser` does, so both read the same marked text.
    """

    vocabulary: MarkedVocabulary
    format: ThinkingFormat  # Marked.
    grammar: Grammar | None
    headers: tuple[str, ...]  # One of these comes before the answer, if there are any.
    budget: float  # The tokens that are left for thinking.
    phase: ThinkingPhase
    may_open: bool = True
    begun: str = ""  # The part of a mark, or of the gap, that the output ends in.
    answer: Any = None  # The grammar's matcher, while the output may be in the answer.

    def __post_init__(self) -> None:
        self._enter(self.phase)

    def as_grammar(self) -> Grammar:
        eos_ids = self.grammar.eos_ids if self.grammar else ()
        return Grammar(self, self.vocabulary.everything, eos_ids)

    def deep_copy(self) -> "ThinkingMatcher":
        twin = copy.copy(self)
        twin.answer = self.answer and self.answer.deep_copy()
        return twin

    def is_accepting(self) -> bool:
        return bool(self.answer and self.answer.is_accepting())

    def is_error(self) -> bool:
        return bool(self.answer and self.answer.is_error())

    def get_error(self) -> str:
        return self.answer.get_error()

    def consume_token(self, token: int) -> None:
        text = self.begun + self.vocabulary.texts[token]
        if self.phase is ThinkingPhase.START:
            self._start(token, text)
        elif self.phase is ThinkingPhase.THINKING:
            self.budget -= 1
            self._read_to_closing(text)
        elif self.phase is ThinkingPhase.GAP and not text.strip("\n"):
            self._skip_gap(text)
        elif self.format.channel and not self.grammar:  # Thinking may follow any message.
            self._read_to_closing(text)
        else:
            self.phase, self.begun = ThinkingPhase.ANSWER, ""
            if self.answer:
                self.answer.consume_token(token)

    def compute_bitmask(self) -> Mask:
        vocabulary, closing, gap = self.vocabulary, self.format.closing, self.format.gap
        if self.phase is ThinkingPhase.THINKING and self.budget <= 0:
            # A "<" that happens to come last must not make the model spell what is one token.
            begun = "" if closing in vocabulary.added else self.begun
            return vocabulary.spelling(closing[len(begun) :], gap)
        if not self.grammar and (self.may_open or self.phase is not ThinkingPhase.START):
            return vocabulary.everything
        if self.grammar and self.phase is ThinkingPhase.THINKING:
            return self.grammar.spelling & ~vocabulary.overrunning(self.begun, closing, gap)
        mask = np.zeros_like(vocabulary.everything)
        if self.grammar and self.answer:
            bits = np.frombuffer(self.answer.compute_bitmask(), np.uint8, len(mask))
            mask = bits & self.grammar.spelling
        if self.phase is ThinkingPhase.GAP:
            newlines = vocabulary.spelling("", gap - len(self.begun))
            return mask & ~vocabulary.newline_first | newlines
        if self.phase is ThinkingPhase.START:
            for mark in self._openings + self.headers:
                if mark.startswith(self.begun):
                    mask |= vocabulary.spelling(mark[len(self.begun) :], gap)
        return mask

    @property
    def _openings(self) -> tuple[str, ...]:
        return self.format.openings if self.may_open else ()

    def _enter(self, phase: ThinkingPhase) -> None:
        self.phase, self.begun = phase, ""
        is_later = phase is ThinkingPhase.THINKING or (
            phase is ThinkingPhase.START and self.headers
        )
        self.answer = self.grammar.start.deep_copy() if self.grammar and not is_later else None

    def _start(self, token: int, text: str) -> None:
        if opening := next(filter(text.startswith, self._openings), None):
            self._enter(ThinkingPhase.THINKING)
            self._read_to_closing(text.removeprefix(opening))
        elif text in self.headers:
            self._enter(ThinkingPhase.ANSWER)
        else:
            if self.answer and not self.answer.try_consume_tokens([token]):
                self.answer = None
            is_begun = any(x.startswith(text) for x in self._openings + self.headers)
            self.phase, self.begun = (
                (ThinkingPhase.START, text) if is_begun else (ThinkingPhase.ANSWER, "")
            )

    def _read_to_closing(self, text: str) -> None:
        _, closing, rest = text.partition(self.format.closing)
        if not closing:
            self.begun = text[len(text) - overlap(text, self.format.closing) :]
        elif self.format.channel:  # The next message could be more thinking.
            self.may_open = self.budget > 0 and not self.grammar
            self._enter(ThinkingPhase.START)
        else:
            self._enter(ThinkingPhase.GAP)
            self._skip_gap(rest)

    def _skip_gap(self, newlines: str) -> None:
        is_over = len(newlines) >= self.format.gap
        self.phase, self.begun = (
            (ThinkingPhase.ANSWER, "") if is_over else (ThinkingPhase.GAP, newlines)
        )
