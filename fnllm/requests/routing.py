"""Chooses a replica for each request: the one that holds its prefix, unless that is much busier.

The router asks no replica what it has cached. It remembers what it sent to each, and forgets the
least recently used blocks as that replica's cache would. A wrong guess costs only time.
"""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Int32

from fnllm.cache import prefix_hash

Tokens = Sequence[int] | Int32[np.ndarray, " tokens"]
Scope = Int32[np.ndarray, "4"]  # From `prefix_hash.scope`.
RoutingReason = Literal["prefix", "busy", "common", "load"]

# A replica is much busier than the least busy one if it has more than so many times its sequences,
BUSY_RATIO = 1.25
# plus one for every so many tokens that it would save, up to a limit.
TOKENS_PER_EXTRA, MOST_EXTRA = 256, 8
# A prefix is common once the prompts that go on from it have added so many times its length.
COMMON_RATIO = 8
SHORTEST_BLOCK, LONGEST_BLOCK = 16, 512  # Tokens.
# The router remembers so many times what a replica can cache, whose evictions it can only guess.
# To forget a cached prefix costs its prefill, while to remember an evicted one costs little.
REMEMBERED_RATIO = 2
MOST_BLOCKS = 2**16  # Remembered for a replica, in about 15 MB.
_UNSALTED = prefix_hash.scope()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingDecision:
    """Where a request was sent, and why.

    Attributes:
      reason: "prefix" if it went to the longest match. "busy" if that replica was much busier.
        "common" if the match was worth copying to another replica. "load" if the least busy replica
        matched as much as any.
      matched: For each replica, the prompt tokens that the router believed it to hold.
      loads: For each replica, its unfinished sequences. None if it was down.
    """

    replica: int
    reason: RoutingReason
    prompt_tokens: int
    matched: tuple[int, ...]
    loads: tuple[int | None, ...]

    def __str__(self) -> str:
        up = {i: load for i, load in enumerate(self.loads) if load is not None}
        holder = min(up, key=lambda i: (-self.matched[i], up[i]))
        held = f"{self.matched[holder]} of its {self.prompt_tokens} prompt tokens"
        why = {
            "prefix": f"That replica held {held}, and the least busy had {min(up.values())}.",
            "busy": f"Replica {holder} held {held}, but was much busier, with {up[holder]}.",
            "common": f"Replica {holder} held {held}, which is little beside what follows them.",
            "load": "No replica was less busy, or held more of its prompt.",
        }[self.reason]
        sequences = f"{up[self.replica]} unfinished sequence{'s' * (up[self.replica] != 1)}"
        return f"It was sent to replica {self.replica}, which had {sequences}. {why}"


class PrefixRouter:
    """`capacities` has the tokens that each replica can cache: 0 without prefix caching."""

    def __init__(self, capacities: Sequence[int]) -> None:
        self._caches = [_CachedBlocks(REMEMBERED_RATIO * x) for x in capacities]
        self._turns = itertools.count()
        self._last_turn = [-1] * len(capacities)

    def route(
        self, tokens: Tokens, loads: Sequence[int | None], scope: Scope = _UNSALTED
    ) -> RoutingDecision:
        """`loads` has each replica's unfinished sequences: None if it is down. One must be up."""
        keys, ends = _blocks(tokens, scope)
        depths = [cache.match(keys) for cache in self._caches]
        matched = tuple(ends[x] for x in depths)
        up = {i: load for i, load in enumerate(loads) if load is not None}
        by_load = sorted(up, key=lambda i: (up[i], self._last_turn[i]))
        idlest = by_load[0]

        def is_busy(i: int) -> bool:
            extra = min((matched[i] - matched[idlest]) / TOKENS_PER_EXTRA, MOST_EXTRA)
            return up[i] > BUSY_RATIO * up[idlest] + extra

        def is_common(i: int) -> bool:
            added = self._caches[i].added_after(keys[depths[i] - 1]) + ends[-1] - matched[i]
            return added > COMMON_RATIO * matched[i]

        holders = [i for i in by_load if matched[i] > matched[idlest]]
        holders.sort(key=lambda i: -matched[i])
        replica = next((i for i in holders if not (is_busy(i) or is_common(i))), idlest)
        reason: RoutingReason = "load"
        if holders and matched[replica] == matched[holders[0]]:
            reason = "prefix"
        elif holders:
            reason = "busy" if is_busy(holders[0]) else "common"
        self._caches[replica].add(keys, ends)
        self._last_turn[replica] = next(self._turns)
        return RoutingDecision(
            replica=replica,
            reason=reason,
            prompt_tokens=len(tokens),
            matched=matched,
            loads=tuple(loads),
        )

    def record(self, replica: int, tokens: Tokens, scope: Scope = _UNSALTED) -> None:
        """Notes a finished sequence's prompt and output, which a conversation's next turn has."""
        self._caches[replica].add(*_blocks(tokens, scope))

    def forget(self, replica: int | None = None) -> None:
        """Notes that a replica has lost its cache. By default, all of them have."""
        for i in range(len(self._caches)) if replica is None else [replica]:
            self._caches[i] = _CachedBlocks(self._caches[i].capacity)


def _blocks(tokens: Tokens, scope: Scope) -> tuple[list[int], list[int]]:
    """The key of each whole block, and where 0, 1, 2 and more blocks end.

    Later blocks are longer, so that a long prompt has few. The cache's own keys would take a
    compiled program, and a millisecond.
    """
    data = np.asarray(tokens, np.int32).tobytes()
    keys, ends, key, start = [], [0], hash(scope.tobytes()), 0
    while (end := start + min(max(start // 4, SHORTEST_BLOCK), LONGEST_BLOCK)) <= len(tokens):
        keys.append(key := hash((key, data[4 * start : 4 * end])))
        ends.append(start := end)
    return keys, ends


@dataclasses.dataclass(slots=True)
class _BlockUse:
    length: int
    added_after: int = 0  # By the prompts whose match ended with this block.


class _CachedBlocks:
    """What one replica is believed to hold. A block is forgotten before any that precedes it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._tokens = capacity, 0
        self._blocks = collections.OrderedDict[int, _BlockUse]()  # Least recently used first.

    def match(self, keys: list[int]) -> int:
        return bisect.bisect(keys, False, key=lambda key: key not in self._blocks)

    def added_after(self, key: int) -> int:
        return self._blocks[key].added_after

    def add(self, keys: list[int], ends: list[int]) -> None:
        blocks, known = self._blocks, self.match(keys)
        added = ends[-1] - ends[known]
        if known:
            blocks[keys[known - 1]].added_after += added
        for i in reversed(range(known, len(keys))):
            blocks[keys[i]] = _BlockUse(ends[i + 1] - ends[i])
        for key in reversed(keys[:known]):
            blocks.move_to_end(key)
        self._tokens += added
        while self._tokens > self.capacity or len(blocks) > MOST_BLOCKS:
            self._tokens -= blocks.popitem(last=False)[1].length
