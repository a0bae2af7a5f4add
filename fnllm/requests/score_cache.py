"""The logprobs of recently scored prefixes, which the KV cache does not hold.

A sequence that is scored whole borrows those of its first blocks, and so can reuse their KV. It may
borrow from one that is still running. Only whole blocks of tokens match, within one scope.
"""

import array
import collections
import hashlib
import weakref
from typing import Protocol

import numpy as np

from fnllm.arrays import ceil_div
from fnllm.sampling.params import MAX_LOGPROBS
from fnllm_kernels import TokenLogprobs

MAX_TOKENS = 2**17  # Which take about 24 MiB.
BLOCK_SIZE = 16  # If it divides the size of a page of KV. If not, a block is as long as a page.


class Scorer(Protocol):
    priority: int
    whole_pages: bool  # Whether its match must end where a page of KV does.

    @property
    def is_scoring(self) -> bool:
        """Whether it still runs, under the weights that it was submitted with."""


class ScoredBlock:
    """The scores of one block of tokens. The first token of a sequence has none."""

    def __init__(self, size: int, scorer: Scorer) -> None:
        self.logprob = np.zeros(size, np.float32)
        self.top_ids = np.zeros((size, MAX_LOGPROBS), np.int32)
        self.top_logprobs = np.zeros((size, MAX_LOGPROBS), np.float32)
        self.is_full, self._scorer = False, weakref.ref(scorer)

    def will_serve(self, borrower: Scorer) -> bool:
        scorer = self._scorer()
        is_coming = scorer and scorer.is_scoring and scorer.priority <= borrower.priority
        return self.is_full or bool(is_coming)


class SharedScores:
    """One sequence's blocks: it borrows the first ones, and fills the others while any are kept."""

    def __init__(self, blocks: list[ScoredBlock], borrowed: int, size: int) -> None:
        self._borrowed, self._size = blocks[:borrowed], size
        # Weak, or a call with a million sequences would hold all of their blocks until it returns.
        self._own = weakref.WeakValueDictionary(enumerate(blocks[borrowed:], borrowed))

    @property
    def borrowed(self) -> int:
        """How many scores it need not compute."""
        return max(len(self._borrowed) * self._size - 1, 0)

    @property
    def have_arrived(self) -> bool:
        return all(x.is_full for x in self._borrowed)

    def fill(self, scores: TokenLogprobs, span: slice, position: int) -> None:
        """`span` has the scores of the tokens that follow those from `position` on."""
        first, size = position + 1, self._size
        end = first + span.stop - span.start
        for place in range(first // size, ceil_div(end, size)):
            start, stop = max(first, place * size), min(end, (place + 1) * size)
            if block := self._own.get(place):
                own = slice(start - place * size, stop - place * size)
                new = slice(span.start + start - first, span.start + stop - first)
                block.logprob[own], block.top_ids[own] = scores.logprob[new], scores.top_ids[new]
                block.top_logprobs[own] = scores.top_logprobs[new]
                block.is_full |= own.stop == size

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The borrowed logprobs, with the ids and the logprobs of the likeliest tokens."""
        columns = zip(
            *((x.logprob, x.top_ids, x.top_logprobs) for x in self._borrowed), strict=True
        )
        logprob, top_ids, top_logprobs = (np.concatenate(x)[1:] for x in columns)
        return logprob, top_ids, top_logprobs


class ScoreCache:
    def __init__(self, page_size: int) -> None:
        self._size = page_size if page_size % BLOCK_SIZE else BLOCK_SIZE
        self._per_page = page_size // self._size
        self._blocks = collections.OrderedDict[bytes, ScoredBlock]()  # The least recent first.

    def share(self, scorer: Scorer, scope: bytes, tokens: list[int]) -> SharedScores:
        size, prefix, keys = self._size, hashlib.blake2b(scope, digest_size=16), []
        for end in range(size, min(len(tokens), MAX_TOKENS) + 1, size):
            prefix.update(array.array("I", tokens[end - size : end]))
            keys.append(prefix.digest())
        blocks = []
        # Two tokens are left to compute, as the scheduler would put one ahead of its lender's.
        for key in keys[: (len(tokens) - 2) // size]:
            if not ((block := self._blocks.get(key)) and block.will_serve(scorer)):
                break
            blocks.append(block)
        if scorer.whole_pages:
            del blocks[len(blocks) - len(blocks) % self._per_page :]
        borrowed = len(blocks)
        blocks += [ScoredBlock(size, scorer) for _ in keys[borrowed:]]
        for key, block in reversed(list(zip(keys, blocks, strict=True))):  # Ends are dropped first.
            old = self._blocks.pop(key, None)
            self._blocks[key] = old if old and old.is_full else block
        while len(self._blocks) * size > MAX_TOKENS:
            self._blocks.popitem(last=False)
        return SharedScores(blocks, borrowed, size)

    def clear(self) -> None:
        self._blocks.clear()
