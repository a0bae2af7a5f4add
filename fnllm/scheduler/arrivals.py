"""Builds the arrays that bring new requests in. Plain NumPy, for use outside `jit`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fnllm.cache import prefix_hash
from fnllm.sampling import tensors
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.events import Arrivals
from fnllm.scheduler.state import Route


class Arrival(NamedTuple):
    row: int
    prompt: Sequence[int]
    params: SamplingParams
    limit: int  # The length to stop at. The prompt's own length asks for scoring alone.
    priority: int = 0
    deadline: int | None = None  # On the clock of `Events`.
    cache_salt: str = ""
    source: Sequence[int] = ()  # The encoder's input. `prompt` is then the decoder's.
    adapter: int = 0  # Its number,
    adapter_digest: str = ""  # and what stands for its contents.
    route: Route = Route.LOCAL
    constrained: bool = False
    given_output: int = 0  # The last tokens of `prompt` that count as output.
    whole_pages: bool = False  # Whether it may reuse no part of a page.
    number: int | None = None  # In the order of submission, if that is not the order of arrival.

    @property
    def scope(self) -> np.ndarray:
        """All that its keys and values depend on, besides its tokens."""
        return prefix_hash.scope(self.cache_salt, self.adapter_digest, *map(str, self.source))


def encode(new: Sequence[Arrival], eos_ids: Sequence[int], entries: int, capacity: int) -> Arrivals:
    """Pads to `entries` requests and `capacity` prompt tokens."""

    def column(values: Sequence[Any], dtype: type = np.int32, *width: int) -> Any:
        padded: Any = np.zeros((entries, *width), dtype)
        padded[: len(values)] = np.reshape(values, (len(values), *width))
        return padded

    tokens: Any = np.zeros(capacity, np.int32)
    columns, start = tensors.blank(entries), 0
    for i, arrival in enumerate(new):
        prompt_length = len(arrival.prompt) - arrival.given_output
        tensors.encode(columns, i, arrival.params, prompt_length, eos_ids)
        tokens[start : start + len(arrival.prompt)] = arrival.prompt
        start += len(arrival.prompt)
    total: Any = np.int32(len(new))
    numbers = [wrap(x.number) for x in new if x.number is not None]
    return Arrivals(
        total=total,
        row=column([x.row for x in new]),
        number=column(numbers) if len(numbers) == len(new) else None,
        length=column([len(x.prompt) for x in new]),
        given_output=column([x.given_output for x in new]),
        whole_pages=column([x.whole_pages for x in new]),
        limit=column([x.limit for x in new]),
        source_length=column([len(x.source) for x in new]),
        adapter=column([x.adapter for x in new]),
        route=column([x.route for x in new]),
        priority=column([x.priority for x in new]),
        deadline=column([wrap(x.deadline or 0) for x in new]),
        has_deadline=column([x.deadline is not None for x in new], bool),
        constrained=column([x.constrained for x in new], bool),
        scope=column([x.scope for x in new], np.int32, prefix_hash.WORDS),
        rules=columns,
        tokens=tokens,
    )


def wrap(counter: int) -> np.int32:
    return np.int32((counter + 2**31) % 2**32 - 2**31)
