"""Masks the tokens that would complete one of `bad_words_ids`."""

import collections
import functools

import numpy as np

from fnllm.sampling.params import BadWords
from fnllm.structured_output.grammar_compiler import Mask


class BadWordMasks:
    def __init__(self, words: BadWords, vocab_size: int) -> None:
        self._endings = collections.defaultdict[tuple[int, ...], list[int]](list)
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self.context = max(map(len, self._endings))  # The tokens that a mask depends on.
        allowed = np.ones(vocab_size, bool)
        allowed[self._endings.pop((), [])] = False
        self._always = np.packbits(allowed, bitorder="little")

    def after(self, latest: tuple[int, ...]) -> Mask:
        """The tokens that may follow. As in transformers, a word can begin in the prompt."""
        mask = self._always.copy()
        for start in range(len(latest)):
            for token in self._endings.get(latest[start:], ()):
                mask[token // 8] &= 0xFF ^ (1 << token % 8)
        return mask


masks_for = functools.lru_cache(32)(BadWordMasks)
