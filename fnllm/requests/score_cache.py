"""The logprobs of recently scored prefixes, which the KV cache does not hold.

A sequence that is scored whole borrows those of its first pages, and so can reuse their KV. It may
borrow from one that is still running. As with KV, only whole pages match, within one scope.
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


class Scorer(Protocol):
    priority: int

    @property
    def is_scoring(self) -> bool:
        """Whether it still runs, under the weights that it was submitted with."""


class ScoredPage:
    """The scores of one page of tokens. The first token of a sequence has none."""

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
    """One sequence's pages: it borrows the first ones, and fills the others while any are kept."""

    def __init__(self, pages: list[ScoredPage], borrowed: int, page_size: int) -> None:
        self._borrowed, self._size = pages[:borrowed], page_size
        # Weak, or a call with a million sequences would hold all of their pages until it returns.
        self._own = weakref.WeakValueDictionary(enumerate(pages[borrowed:], borrowed))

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
            if page := self._own.get(place):
                own = slice(start - place * size, stop - place * size)
                new = slice(span.start + start - first, span.start + stop - first)
                page.logprob[own], page.top_ids[own] = scores.logprob[new], scores.top_ids[new]
                page.top_logprobs[own] = scores.top_logprobs[new]
                page.is_full |= own.stop == size

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The borrowed logprobs, with the ids and the logprobs of the likeliest tokens."""
        columns = zip(
            *((x.logprob, x.top_ids, x.top_logprobs) for x in self._borrowed), strict=True
        )
        logprob, top_ids, top_logprobs = (np.concatenate(x)[1:] for x in columns)
        return logprob, top_ids, top_logprobs


class ScoreCache:
    def __init__(self, page_size: int) -> None:
        self._size = page_size
        self._pages = collections.OrderedDict[bytes, ScoredPage]()  # The least recent first.

    def share(self, scorer: Scorer, scope: bytes, tokens: list[int]) -> SharedScores:
        size, prefix, keys = self._size, hashlib.blake2b(scope, digest_size=16), []
        for end in range(size, min(len(tokens), MAX_TOKENS) + 1, size):
            prefix.update(array.array("I", tokens[end - size : end]))
            keys.append(prefix.digest())
        pages = []
        # Two tokens are left to compute, as the scheduler would put one ahead of its lender's.
        for key in keys[: (len(tokens) - 2) // size]:
            if not ((page := self._pages.get(key)) and page.will_serve(scorer)):
                break
            pages.append(page)
        borrowed = len(pages)
        pages += [ScoredPage(size, scorer) for _ in keys[borrowed:]]
        for key, page in reversed(list(zip(keys, pages, strict=True))):  # Ends are dropped first.
            old = self._pages.pop(key, None)
            self._pages[key] = old if old and old.is_full else page
        while len(self._pages) * size > MAX_TOKENS:
            self._pages.popitem(last=False)
        return SharedScores(pages, borrowed, size)

    def clear(self) -> None:
        self._pages.clear()
