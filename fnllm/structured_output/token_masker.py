"""Follows sequences through their grammars and bad words, and makes their masks."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnllm.structured_output.grammar_compiler import NO_TOKEN_FITS, Grammar, Mask, error_message

FAILED = "structured_outputs failed"


class BadWordMasks:
    """Masks the tokens that would complete a bad word, and any that are not among those allowed."""

    def __init__(
        self,
        words: tuple[tuple[int, ...], ...],
        vocab_size: int,
        allowed_ids: tuple[int, ...] | None = None,
        options: str = "bad_words_ids",
    ) -> None:
        self.options = options  # Which the words and the ids came from.
        self._endings = collections.defaultdict[tuple[int, ...], list[int]](list)
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self.context = max(map(len, self._endings), default=0)  # The tokens that a mask depends on.
        allowed = np.full(vocab_size, allowed_ids is None)
        allowed[list(allowed_ids or ())] = True
        allowed[self._endings.pop((), [])] = False
        self._always = np.packbits(allowed, bitorder="little")

    def after(self, latest: tuple[int, ...]) -> Mask:
        """The tokens that may follow. As in transformers, a word can begin in the prompt."""
        mask = self._always.copy()
        for start in range(len(latest)):
            for token in self._endings.get(latest[start:], ()):
                mask[token // 8] &= 0xFF ^ (1 << token % 8)
        return mask


bad_word_masks = functools.lru_cache(32)(BadWordMasks)


class _MaskState(NamedTuple):
    """A point in the output. A failure allows no token, so the device ends the row there."""

    matcher: Any  # None without a grammar.
    latest: tuple[int, ...]  # The tokens that a bad word could begin with.
    mask: Mask

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)


class TokenMasker:
    """One sequence's way through a grammar, past bad words, or both.

    Drafts are tried on copies of the matcher, and never rolled back: llguidance's errors are
    permanent, and its limits count only work that it has not cached. So a rejected draft could
    otherwise bring a failure about, or put one off.
    """

    def __init__(
        self,
        grammar: Grammar | None,
        stop_ids: Sequence[int],
        bad_words: BadWordMasks | None = None,
        prompt: Sequence[int] = (),
    ) -> None:
        self._grammar, self._bad_words = grammar, bad_words
        self._stops = {*(grammar.eos_ids if grammar else ()), *stop_ids}
        self._generated = 0
        self._state = self._mask_state(grammar and grammar.start.deep_copy(), prompt)
        self._ahead: list[tuple[int, _MaskState]] = []  # Each draft, and where it leads.

    def allows(self, token: int) -> bool:
        return self._state.allows(token)

    def advance(self, generated: int, latest: list[int]) -> None:
        """Catches up with an output of so many tokens, which ends in `latest`."""
        assert 0 <= generated - self._generated <= len(latest)
        for token in latest[len(latest) - (generated - self._generated) :]:
            if self._ahead and self._ahead[0][0] == token:
                _, self._state = self._ahead.pop(0)
            else:
                self._state, self._ahead = self._after(self._state, token), []
        self._generated = generated

    def masks(self, drafts: list[int]) -> list[Mask]:
        """For the next token, and behind each draft for as long as the output could go on."""
        state, self._ahead = self._state, []
        for token in drafts:
            if token in self._stops or not state.allows(token):
                break
            copy = state._replace(matcher=state.matcher and state.matcher.deep_copy())
            self._ahead.append((token, state := self._after(copy, token)))
        return [self._state.mask, *(state.mask for _, state in self._ahead)]

    @property
    def failure(self) -> str:
        """Why the last of those masks is empty."""
        if not (matcher := (self._ahead[-1][1] if self._ahead else self._state).matcher):
            assert self._bad_words
            return f"{self._bad_words.options} allows no token"
        return f"{FAILED}: {error_message(matcher) if matcher.is_error() else NO_TOKEN_FITS}"

    def _after(self, state: _MaskState, token: int) -> _MaskState:
        if state.matcher:
            state.matcher.consume_token(token)
        return self._mask_state(state.matcher, (*state.latest, token))

    def _mask_state(self, matcher: Any, tokens: Sequence[int]) -> _MaskState:
        if not self._bad_words:
            return _MaskState(matcher, (), self._grammar_mask(matcher))
        latest = tuple(tokens[max(len(tokens) - self._bad_words.context, 0) :])
        mask = self._bad_words.after(latest)
        return _MaskState(matcher, latest, mask & self._grammar_mask(matcher) if matcher else mask)

    def _grammar_mask(self, matcher: Any) -> Mask:
        assert self._grammar
        spelling = self._grammar.spelling
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(spelling)) & spelling
        if matcher.is_error():
            return np.zeros_like(mask)
        if matcher.is_accepting():
            for token in self._stops:
                mask[token // 8] |= 1 << token % 8
        return mask
