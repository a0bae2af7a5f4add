"""The chunked recurrence on the arena's states, for a batch of runs at a time.

Decodes, with their drafts, fit in one short chunk, and many of them go together. Longer runs go a
few at a time, longest first, in a loop over their chunks.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm_kernels.paging import Arena
from fnllm_kernels.recurrent import chunked, portable
from fnllm_kernels.recurrent.portable import Index, LiveRuns, Rows, State
from fnllm_kernels.recurrent.spec import Recurrence, RecurrentRuns, Rule, Weights
from fnllm_kernels.recurrent.state_layout import state_sheets

CHUNK = 64  # Half as many tokens with a decay for each channel, whose scores take more memory.
LONG_RUNS = 4  # That go together. A lone prompt pays for all of them.
MOST_BYTES = 2**27  # Of the arrays of the runs that go together.

Outputs = Float[Array, "tokens heads*value_dim"]


def plan(given: RecurrentRuns, tokens: int) -> LiveRuns:
    inputs, token = given.replay + given.size, jnp.cumsum(given.size) - given.size
    order = jnp.argsort(-inputs)
    live = jnp.sum(inputs > 0, dtype=jnp.int32)
    return LiveRuns(live, *jax.tree.map(lambda x: x[order], (token, given)))


@functools.partial(jax.jit, static_argnames=("spec", "max_drafts"))
def recur(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    arena: Arena,
    place: Index,
    runs: LiveRuns,
    *,
    max_drafts: int,
) -> tuple[Outputs, Arena]:
    x, weights = x[:, : spec.inputs], jax.tree.map(lambda w: w.astype(jnp.float32), weights)
    sheets = state_sheets(spec, max_drafts, arena.shape[1:], x.dtype)

    def advance_runs(
        start: Index, stop: Index, most: int, chunk: int, carry: tuple[Outputs, Arena]
    ) -> tuple[Outputs, Arena]:
        """The runs from `start` to `stop`, at `most` so many at a time."""
        together = max(min(most, len(runs.token), MOST_BYTES // _run_bytes(spec, chunk)), 1)

        def take_batch(number: Index, carry: tuple[Outputs, Arena]) -> tuple[Outputs, Arena]:
            (out, arena), index = carry, start + number * together + jnp.arange(together)
            token, batch = jax.tree.map(
                lambda y: jnp.where(index < stop, y[index], jnp.zeros_like(y[0])),
                (runs.token, runs.given),
            )
            sheet = batch.sheet[:, None] + place + jnp.arange(sheets)
            # Were this read fused into the write, XLA would copy the arena.
            pages = lax.optimization_barrier(arena[sheet])
            out, pages = _advance(spec, weights, max_drafts, chunk, x, token, batch, pages, out)
            sheet = jnp.where((index < stop)[:, None], sheet, len(arena))
            return out, arena.at[sheet].set(pages, mode="drop")

        return lax.fori_loop(0, -((start - stop) // together), take_batch, carry)

    short = _decode_inputs(max_drafts)
    long = CHUNK // (2 if spec.rule is Rule.CHANNEL_DELTA else 1)
    long = max(min(long, len(x) + max_drafts), short + 1)
    long_runs = jnp.sum(runs.given.replay + runs.given.size > short, dtype=jnp.int32)
    carry = jnp.zeros((len(x), spec.heads * spec.value_dim), x.dtype), arena
    carry = advance_runs(jnp.int32(0), long_runs, LONG_RUNS, long, carry)
    return advance_runs(long_runs, runs.live, len(x), short, carry)


def _decode_inputs(max_drafts: int) -> int:
    """A decode replays drafts, and has a token and new drafts."""
    return 1 + 2 * max_drafts


def _advance(
    spec: Recurrence,
    weights: Weights,
    max_drafts: int,
    chunk: int,
    x: Float[Array, "tokens inputs"],
    token: Int32[Array, " runs"],
    runs: RecurrentRuns,
    pages: Array,
    out: Outputs,
) -> tuple[Outputs, Array]:
    """Writes the outputs of a batch of runs, and returns their new pages.

    Chunks are counted from each run's end, so the last one has all the inputs that are not kept.
    """
    unpack = functools.partial(portable.unpack_page, spec, max_drafts, x.dtype)
    (states, windows), total = jax.vmap(unpack)(pages, runs.fresh), runs.replay + runs.size

    def read(first: Int32[Array, " runs"], count: int) -> Float32[Array, "runs count inputs"]:
        of_run = functools.partial(portable.read_inputs, spec, x, count=count)
        return jax.vmap(of_run)(windows, token, runs, first)

    def take_chunk(number: Index | int, carry: tuple[Outputs, State]) -> tuple[Outputs, State]:
        (out, states), first = carry, total + number * chunk
        index, raw = first[:, None] + jnp.arange(chunk), read(first, spec.history + chunk)
        of_run = functools.partial(_advance_chunk, spec, weights)
        states, y = jax.vmap(of_run)(states, raw, index >= 0, index < runs.keep[:, None])
        new = index - runs.replay[:, None]
        row = jnp.where(new >= 0, token[:, None] + new, len(out))
        return out.at[row].set(y.astype(out.dtype), mode="drop"), states

    if chunk == _decode_inputs(max_drafts):
        out, states = take_chunk(-1, (out, states))
    else:
        out, states = lax.fori_loop(-total.max() // chunk, 0, take_chunk, (out, states))
    windows = read(runs.keep, windows.shape[1]).astype(x.dtype)
    return out, jax.vmap(functools.partial(portable.pack_page, spec))(states, windows, pages)


def _advance_chunk(
    spec: Recurrence,
    weights: Weights,
    state: State,
    raw: Rows,
    is_real: Bool[Array, " chunk"],
    is_kept: Bool[Array, " chunk"],
) -> tuple[State, Float32[Array, "chunk heads*value_dim"]]:
    """One run's state after the kept inputs, and its outputs. `raw` begins with the history."""
    size = len(is_real)
    taps = jnp.stack([raw[i : i + size] for i in range(spec.conv_width)], axis=1)
    inputs = jax.vmap(functools.partial(portable.prepare, spec, weights))(taps)
    # An input of zeros leaves the state alone.
    inputs = jax.tree.map(
        lambda y: jnp.where(is_real[:, None, None], y.reshape(size, spec.heads, -1), 0), inputs
    )
    last_kept = is_kept.sum(keepdims=True, dtype=jnp.int32) - 1
    links = chunked.Links(jnp.tri(size, dtype=bool), jnp.ones((size, 1), bool), last_kept)
    by_head = jax.vmap(functools.partial(chunked.advance_chunk, spec.rule), (0, (1, None)), (0, 1))
    with jax.default_matmul_precision("highest"):
        states, read = by_head(state[:, None], (inputs, links))
    return states[:, 0], portable.output(spec, weights, read, inputs.v).reshape(size, -1)


def _run_bytes(spec: Recurrence, chunk: int) -> int:
    """About the size of one run's copies of its state, its inputs and its scores."""
    scores = chunk * chunk * (4 * spec.heads + spec.decay_channels)
    inputs = 4 * chunk * spec.heads * (spec.key_dim + spec.value_dim)
    return 4 * (4 * spec.heads * spec.key_dim * spec.value_dim + inputs + scores)
