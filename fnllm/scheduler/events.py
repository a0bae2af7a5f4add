"""Everything that reaches the scheduler from outside."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from fnllm.arrays import (
    Int,
    arange,
    assign,
    ceil_div,
    count,
    exclusive_cumsum,
    for_each,
    in_chunks,
    mask_index,
)
from fnllm.cache import prefix_hash
from fnllm.sampling import tensors
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler import transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.kv_cache import offload, prefix_cache, rebalancing
from fnllm.scheduler.state import Route, Rows, SchedulerState, Status
from fnllm_kernels import SamplingTensors

# Prompts are read in chunks, so that a short one costs little.
SHORTEST_CHUNK, MOST_CHUNKS = 256, 64
MASK_EVENTS = "mask_late", "mask_ready", "mask_missed"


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
    edits: str = ""  # What stands for the inputs of the hooks that edit its states.
    read_from: int | None = None  # The first position whose state or score is read, if not usual.
    choices: int = 1  # The `n` of its request.

    @property
    def scope(self) -> np.ndarray:
        """All that its keys and values depend on, besides its tokens."""
        edits = [f"edits {self.edits}"] if self.edits else []
        names = self.cache_salt, self.adapter_digest, *map(str, self.source), *edits
        return prefix_hash.scope(*names)

    @property
    def uncached(self) -> int:
        """The tokens before the last that must be computed, as no cache has what they give."""
        if self.read_from is not None:
            return len(self.prompt) - 1 - self.read_from
        return len(self.prompt) - 1 if self.limit == len(self.prompt) else self.given_output


class Arrivals(NamedTuple):
    """The first `total` entries are new requests, in order. Each replaces what its row held."""

    total: Int
    row: Int32[Array, " n"]
    number: Int32[Array, " n"] | None  # In the order of submission. None counts them as they come.
    length: Int32[Array, " n"]
    given_output: Int32[Array, " n"]  # The prompt's last tokens that count as output.
    uncached: Int32[Array, " n"]  # As in `Arrival`.
    whole_pages: Int32[Array, " n"]  # 1 if it may reuse no part of a page.
    limit: Int32[Array, " n"]
    source_length: Int32[Array, " n"]  # Of the encoder's input, if the model has one.
    adapter: Int32[Array, " n"]
    route: Int32[Array, " n"]
    choices: Int32[Array, " n"]
    priority: Int32[Array, " n"]
    deadline: Int32[Array, " n"]
    has_deadline: Bool[Array, " n"]
    constrained: Bool[Array, " n"]
    scope: Int32[Array, "n 4"]
    rules: SamplingTensors
    tokens: Int32[Array, " capacity"]  # The prompts, end to end.
    prompt_key: Int32[Array, "n 4"] | None = None  # For the device's sample history, if any.
    user_inputs: PyTree = None  # The device's `RowInputs`, if it has hooks or a logits processor.


class AdapterChange(NamedTuple):
    """Another adapter for some rows. They must hold no pages, as after `Events.outdated`."""

    rows: Bool[Array, " rows"]
    adapter: Int32[Array, " rows"]
    scope: Int32[Array, "rows 4"]


class Events(NamedTuple):
    """Any of them may be left out. Rows give up their pages first, and arrivals come next."""

    clock: Int | None = None  # Milliseconds from any origin. It may wrap.
    cancelled: Bool[Array, " rows"] | None = None
    arrivals: Arrivals | None = None
    ratio: Float32[Array, " pools"] | None = None  # Shares to rebalance to, unless all are 0.
    stopped: Bool[Array, " rows"] | None = None  # By a stop string: cancelled, but finished.
    received: Bool[Array, " rows"] | None = None  # The transfer's last page is in the arena.
    failed: Bool[Array, " rows"] | None = None  # It never will be.
    flushed: Bool[Array, ""] | None = None  # Forget every cached page that no row holds.
    outdated: Bool[Array, " rows"] | None = None  # Their weights changed: compute them again.
    adapter_change: AdapterChange | None = None
    mask_late: Bool[Array, " rows"] | None = None  # They sample in no step,
    mask_ready: Bool[Array, " rows"] | None = None  # until this. Then they take one without drafts.
    mask_missed: Bool[Array, " rows"] | None = None  # They sampled without it: compute them again.


def encode_arrivals(
    new: Sequence[Arrival], eos_ids: Sequence[int], entries: int, capacity: int
) -> Arrivals:
    """In NumPy, outside `jit`. It pads to `entries` requests and `capacity` prompt tokens."""

    def column(values: Sequence[Any], dtype: type = np.int32, *width: int) -> Any:
        padded: Any = np.zeros((entries, *width), dtype)
        padded[: len(values)] = np.reshape(values, (len(values), *width))
        return padded

    tokens: Any = np.zeros(capacity, np.int32)
    columns, start = tensors.blank(entries), 0
    for i, arrival in enumerate(new):
        prompt_length = len(arrival.prompt) - arrival.given_output
        tensors.encode(columns, i, arrival.params, prompt_length, eos_ids)
        tokens[start : start + len(arrival.prompt)] = array.array("I", arrival.prompt)  # Quickest.
        start += len(arrival.prompt)
    total: Any = np.int32(len(new))
    numbers = [wrap(x.number) for x in new if x.number is not None]
    return Arrivals(
        total=total,
        row=column([x.row for x in new]),
        number=column(numbers) if len(numbers) == len(new) else None,
        length=column([len(x.prompt) for x in new]),
        given_output=column([x.given_output for x in new]),
        uncached=column([x.uncached for x in new]),
        whole_pages=column([x.whole_pages for x in new]),
        limit=column([x.limit for x in new]),
        source_length=column([len(x.source) for x in new]),
        adapter=column([x.adapter for x in new]),
        route=column([x.route for x in new]),
        choices=column([x.choices for x in new]),
        priority=column([x.priority for x in new]),
        deadline=column([wrap(x.deadline or 0) for x in new]),
        has_deadline=column([x.deadline is not None for x in new], bool),
        constrained=column([x.constrained for x in new], bool),
        scope=column([x.scope for x in new], np.int32, prefix_hash.WORDS),
        rules=columns,
        tokens=tokens,
    )


def encode_adapter_change(changed: Sequence[Arrival], rows: int) -> AdapterChange:
    """In NumPy. `changed` are the requests as they would arrive with their new adapter."""
    mask: Any = np.zeros(rows, bool)
    adapter: Any = np.zeros(rows, np.int32)
    scope: Any = np.zeros((rows, prefix_hash.WORDS), np.int32)
    for x in changed:
        mask[x.row], adapter[x.row], scope[x.row] = True, x.adapter, x.scope
    return AdapterChange(mask, adapter, scope)


def wrap(counter: int) -> np.int32:
    return np.int32((counter + 2**31) % 2**32 - 2**31)


def receive(config: SchedulerConfig, state: SchedulerState, events: Events) -> SchedulerState:
    if events.clock is not None:
        state = state._replace(clock=jnp.asarray(events.clock, jnp.int32))
    if events.ratio is not None and state.balance:
        state = rebalancing.force(config, state, jnp.asarray(events.ratio, jnp.float32))
    if events.received is not None:
        state = transfers.end(state, events.received, Status.RECEIVED)
    if events.failed is not None:
        state = transfers.fail(state, events.failed)
    state = _release_rows(config, state, events)
    if events.arrivals is not None:
        state = _add_requests(config, state, events.arrivals)
    if events.adapter_change is not None:
        state = _change_adapters(config, state, events.adapter_change)
    if events.mask_late is not None:
        rows = state.rows
        state = state._replace(rows=rows._replace(mask_late=rows.mask_late | events.mask_late))
    if events.mask_ready is not None:
        ready = mask_index(events.mask_ready, arange(config.rows))
        state = state._replace(rows=assign(state.rows, ready, mask_late=False, offer=0))
    if events.flushed is not None:
        state = prefix_cache.flush(state, events.flushed)
    return state


def _release_rows(config: SchedulerConfig, state: SchedulerState, events: Events) -> SchedulerState:
    """Takes back pages in both tiers, from the rows that leave and from those that must wait."""
    rows, arrivals = state.rows, events.arrivals
    masks = events.cancelled, events.stopped, events.outdated, events.mask_missed
    if arrivals is None and all(x is None for x in masks):
        return state
    present = rows.status != Status.FREE
    cancelled, stopped, outdated, missed = (present & (False if x is None else x) for x in masks)
    leaving, outdated = stopped | cancelled, outdated | missed
    if arrivals is not None:
        replaced = mask_index(arange(len(arrivals.row)) < arrivals.total, arrivals.row)
        leaving = present & leaving.at[replaced].set(True, mode="drop")
    lost = jnp.maximum(rows.outdated, outdated * jnp.maximum(rows.computed, rows.suspended))
    missed = ~leaving & (rows.mask_missed | missed)
    state = state._replace(rows=rows._replace(outdated=~leaving * lost, mask_missed=missed))
    if state.balance:
        state = for_each(stopped, lambda row, x: rebalancing.observe(x, row), state)

    def release(row: Int, state: SchedulerState) -> SchedulerState:
        status = jnp.where(leaving[row], int(Status.FREE), int(Status.WAITING))
        return prefix_cache.release(config, offload.release(config, state, row), row, status)

    return for_each(leaving | outdated, release, state)


def _change_adapters(
    config: SchedulerConfig, state: SchedulerState, change: AdapterChange
) -> SchedulerState:
    """A row's keys depend on its adapter, so its tokens are hashed again."""

    def rehash(row: Int, rows: Rows) -> Rows:
        scope, tokens, length = change.scope[row], rows.tokens[row], rows.length[row]
        rows = assign(rows, row, scope=scope, key=scope)
        return _read_tokens(config, rows, row, scope, tokens, 0, length)

    wanted = jnp.where(change.rows, change.adapter, state.adapters.wanted)
    rows = for_each(change.rows, rehash, state.rows)
    return state._replace(rows=rows, adapters=state.adapters._replace(wanted=wanted))


def _add_requests(config: SchedulerConfig, state: SchedulerState, new: Arrivals) -> SchedulerState:
    order = arange(len(new.row))
    # The rows are free by now. Asking orders this after their release, which spares XLA a copy.
    real = (order < new.total) & (state.rows.status[new.row] == Status.FREE)
    row = mask_index(real, new.row)
    if state.sources is not None:
        state = assign(state, row, sources=new.source_length)
    # The last token is computed here, so a prompt of one must not wait at the transfer gate.
    route = jnp.where((new.route == Route.RECEIVE) & (new.length == 1), int(Route.LOCAL), new.route)
    state = state._replace(
        adapters=state.adapters and assign(state.adapters, row, wanted=new.adapter, skipped=0),
        transfers=state.transfers and assign(state.transfers, row, route=route),
    )
    number = state.arrivals + order if new.number is None else new.number
    rows = assign(
        state.rows,
        row,
        status=Status.WAITING,
        arrived=number,
        choices=new.choices,
        priority=new.priority,
        deadline=new.deadline,
        has_deadline=new.has_deadline,
        constrained=new.constrained,
        mask_late=False,
        prompt_length=new.length,
        uncached=new.uncached,
        whole_pages=new.whole_pages,
        length=new.length,
        limit=new.limit,
        scope=new.scope,
        key=new.scope,
    )

    def read_prompt(i: Int, rows: Rows) -> Rows:
        start, length = exclusive_cumsum(new.length)[i], new.length[i]
        return _read_tokens(config, rows, new.row[i], new.scope[i], new.tokens, start, length)

    rows = lax.fori_loop(0, count(real), read_prompt, rows)
    ahead = jnp.max(number + 1 - state.arrivals, where=real, initial=0)
    return state._replace(rows=rows, arrivals=state.arrivals + ahead)


def _read_tokens(
    config: SchedulerConfig,
    rows: Rows,
    row: Int,
    scope: Int32[Array, "4"],
    source: Int32[Array, " n"],
    start: Int | int,
    length: Int,
) -> Rows:
    """Gives a row that stretch of `source` as its tokens, with their keys."""
    size = config.page_size

    def read(position: Int32[Array, " chunk"], rows: Rows) -> Rows:
        real, tokens = position < length, source[start + position]
        terms = jnp.where(real[:, None], prefix_hash.term(scope, position, tokens), 0)
        per_page = terms.reshape(-1, size, prefix_hash.WORDS).sum(axis=1, dtype=jnp.int32)
        running = rows.key[row] + jnp.cumsum(per_page, axis=0, dtype=jnp.int32)
        rows = assign(rows, (row, position[::size] // size), page_keys=running)
        return assign(assign(rows, (row, position), tokens=tokens), row, key=running[-1])

    pages = max(ceil_div(SHORTEST_CHUNK, size), ceil_div(config.max_pages, MOST_CHUNKS))
    return in_chunks(length, pages * size, read, rows)
