"""How much is cached of requests that have no row yet, and so no keys in the scheduler's state."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PyTree

from fnllm.arrays import Int, arange, ceil_div, for_each, zeros
from fnllm.cache import prefix_hash
from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.events import Arrival
from fnllm.scheduler.kv_cache.prefix_match import in_whole_pages
from fnllm.scheduler.state import SchedulerState

T = TypeVar("T", bound=Hashable)

HASHED_AT_ONCE = 1024  # Tokens, about.
LOOKED_UP_AT_ONCE = 64  # Requests.


class PrefixExecutables(NamedTuple):
    hash_pages: Executable
    look_up: Executable


def executables(
    config: SchedulerConfig,
    factory: ExecutableFactory,
    state: PyTree,
    unpack: Callable[[PyTree], SchedulerState] = lambda x: x,
) -> PrefixExecutables:
    """`unpack` finds the scheduler's state in `state`."""

    def hash_pages(scope: Array, start: Int, tokens: Array) -> Int32[Array, "pages 4"]:
        terms = prefix_hash.term(scope, start + arange(len(tokens)), tokens)
        return terms.reshape(-1, config.page_size, prefix_hash.WORDS).sum(axis=1, dtype=jnp.int32)

    def look_up(state: PyTree, keys: Array, usable: Array) -> Int32[Array, " n"]:
        found = functools.partial(in_whole_pages, config, unpack(state))
        return for_each(
            usable > 0, lambda i, x: x.at[i].set(found(keys[i], usable[i])), zeros(len(usable))
        )

    def shapes(*each: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x, jnp.int32) for x in each]

    words, n = prefix_hash.WORDS, LOOKED_UP_AT_ONCE
    return PrefixExecutables(
        factory(hash_pages, *shapes((words,), (), (_chunk(config),))),
        factory(look_up, state, *shapes((n, config.max_pages, words), (n,))),
    )


def _chunk(config: SchedulerConfig) -> int:
    return ceil_div(HASHED_AT_ONCE, config.page_size) * config.page_size


class QueuedPrefixes:
    """Hashes each request's prompt once, and keeps the keys for as long as the request lives."""

    def __init__(self, config: SchedulerConfig, compiled: PrefixExecutables) -> None:
        self._config, self._compiled = config, compiled
        self._keys = weakref.WeakKeyDictionary[Hashable, Int32[np.ndarray, "pages 4"]]()

    def forget(self) -> None:
        """Keys depend on the adapter, so they go when one is updated."""
        self._keys.clear()

    def cached(
        self, state: PyTree, requests: Sequence[T], arrival_of: Callable[[T], Arrival]
    ) -> Int32[np.ndarray, " requests"]:
        config, found = self._config, np.zeros(len(requests), np.int32)
        for start in range(0, len(requests), LOOKED_UP_AT_ONCE):
            some = requests[start : start + LOOKED_UP_AT_ONCE]
            keys = np.zeros((LOOKED_UP_AT_ONCE, config.max_pages, prefix_hash.WORDS), np.int32)
            usable = np.zeros(LOOKED_UP_AT_ONCE, np.int32)
            for i, request in enumerate(some):
                if (own := self._keys.get(request)) is None:
                    own = self._keys[request] = self._page_keys(arrival_of(request))
                keys[i, : len(own)], usable[i] = own, len(own) * config.page_size
            tokens = np.asarray(self._compiled.look_up(state, keys, usable))
            found[start : start + len(some)] = tokens[: len(some)]
        return found

    def _page_keys(self, arrival: Arrival) -> Int32[np.ndarray, "pages 4"]:
        """Of the whole pages that it could reuse, as in `Rows.reusable`."""
        length, chunk, scope = len(arrival.prompt), _chunk(self._config), arrival.scope
        reusable = length - 1 - arrival.uncached
        tokens = np.pad(np.asarray(arrival.prompt, np.int32), (0, chunk))
        starts = np.arange(0, reusable, chunk, dtype=np.int32)
        sums = [self._compiled.hash_pages(scope, i, tokens[i : i + chunk]) for i in starts]
        keys = np.cumsum(np.concatenate([scope[None], *sums]), axis=0, dtype=np.int32)
        return keys[1 : 1 + reusable // self._config.page_size]
