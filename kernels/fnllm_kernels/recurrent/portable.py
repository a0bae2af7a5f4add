"""A loop over the live runs, around a loop over their inputs whose body has one shape."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from fnllm_kernels.fixed_order import fixed_order_loop, round_to
from fnllm_kernels.paging import Arena
from fnllm_kernels.recurrent.spec import L2_EPS, Recurrence, RecurrentRuns, Rule, Weights
from fnllm_kernels.recurrent.state_layout import matrix_sheets, state_sheets

State = Float32[Array, "heads key_dim value_dim"]
Rows = Float32[Array, "rows inputs"]
Index = Int32[Array, ""]


class LiveRuns(NamedTuple):
    """The runs that have inputs come first, and there are `live` of them."""

    live: Index
    token: Int32[Array, " runs"]
    given: RecurrentRuns


class TokenInputs(NamedTuple):
    """Shaped to broadcast against a `State`."""

    q: Float32[Array, "heads key_dim 1"]
    k: Float32[Array, "heads key_dim 1"]
    v: Float32[Array, "heads 1 value_dim"]
    log_decay: Float32[Array, "heads #key_dim 1"]
    gain: Float32[Array, "heads 1 1"]  # Mamba-2's step, or a delta rule's beta.


def plan(given: RecurrentRuns, tokens: int) -> LiveRuns:
    busy = given.replay + given.size > 0
    (order,) = jnp.nonzero(busy, size=len(busy))
    token = jnp.cumsum(given.size) - given.size
    return LiveRuns(busy.sum(dtype=jnp.int32), *jax.tree.map(lambda x: x[order], (token, given)))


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
) -> tuple[Float[Array, "tokens heads*value_dim"], Arena]:
    tokens, dtype, sheet_shape = len(x), x.dtype, arena.shape[1:]
    x = x[:, : spec.inputs].astype(jnp.float32)
    # XLA would fold the arithmetic on constant weights with other roundings.
    weights = lax.optimization_barrier({name: w.astype(jnp.float32) for name, w in weights.items()})
    sheets = state_sheets(spec, max_drafts, sheet_shape, dtype)

    def take_turn(run: Index, carry: tuple[Array, Arena]) -> tuple[Array, Arena]:
        out, arena = carry
        token, this = jax.tree.map(lambda x: x[run], (runs.token, runs.given))
        page = lax.dynamic_slice_in_dim(arena, this.sheet + place, sheets)
        state, window = unpack_page(spec, max_drafts, dtype, page, this.fresh)
        read = functools.partial(read_inputs, spec, x, window, token, this)
        total = this.replay + this.size

        def step(i: Index, carry: tuple[Array, State, Rows]) -> tuple[Array, State, Rows]:
            out, state, taps = carry
            y, state = _advance(spec, weights, state, taps)
            row = jnp.where(i < this.replay, tokens, token + i - this.replay)
            # Reading a trip ahead keeps the shapes of `x` and `window` out of the arithmetic.
            return out.at[row].set(y), state, read(i + 1, spec.conv_width)

        def scheduler(leg: Index, carry: tuple[Array, State, State]) -> tuple[Array, State, State]:
            """Takes the kept inputs, or the rest. One compiled loop serves both."""
            out, _, before = carry
            start, stop = leg * this.keep, jnp.where(leg == 0, this.keep, total)
            taps = read(start, spec.conv_width)
            out, after, _ = fixed_order_loop(start, stop, step, (out, before, taps))
            return out, jnp.where(leg == 0, after, before), after

        legs = 1 + (this.keep < total).astype(jnp.int32)
        out, state, _ = lax.fori_loop(0, legs, scheduler, (out, state, state))
        page = pack_page(spec, state, read(this.keep, len(window)).astype(dtype), page)
        return out, lax.dynamic_update_slice_in_dim(arena, page, this.sheet + place, 0)

    # The spare last row takes the outputs of replayed inputs.
    out = jnp.zeros((tokens + 1, spec.heads * spec.value_dim), jnp.float32)
    out, arena = lax.fori_loop(0, lax.optimization_barrier(runs.live), take_turn, (out, arena))
    return round_to(out[:tokens], dtype), arena


def unpack_page(
    spec: Recurrence, max_drafts: int, dtype: DTypeLike, page: Arena, fresh: Bool[Array, ""]
) -> tuple[State, Rows]:
    """A run's state and its window of raw inputs, from the layer's sheets of its state page."""
    page, split = jnp.where(fresh, 0, page), matrix_sheets(spec, page.shape[1:], dtype)
    state = _unpack(page[:split], (spec.heads, spec.key_dim, spec.value_dim), jnp.float32)
    window = _unpack(page[split:], (spec.history + max_drafts, spec.inputs), dtype)
    return state, window.astype(jnp.float32)


def pack_page(
    spec: Recurrence, state: State, window: Float[Array, "rows inputs"], like: Arena
) -> Arena:
    split = matrix_sheets(spec, like.shape[1:], window.dtype)
    return jnp.concatenate([_pack(state, like[:split]), _pack(window, like[split:])])


def read_inputs(
    spec: Recurrence,
    x: Float[Array, "tokens inputs"],
    window: Rows,
    token: Index,
    run: RecurrentRuns,
    first: Index,
    count: int,
) -> Rows:
    """Rows of one run's history, its replayed inputs and its tokens, end to end."""
    row, stored = first + jnp.arange(count), spec.history + run.replay
    own = jnp.where((row < stored + run.size)[:, None], x[token + row - stored], 0)
    own = own.astype(jnp.float32)
    return jnp.where((row < stored)[:, None], window[row], own) if len(window) else own


def _advance(
    spec: Recurrence, weights: Weights, state: State, taps: Float32[Array, "conv_width inputs"]
) -> tuple[Float32[Array, " heads*value_dim"], State]:
    q, k, v, log_decay, gain = prepare(spec, weights, taps)
    state *= jnp.exp(log_decay)
    if spec.rule is Rule.MAMBA2:
        state += k * (gain * v)
    else:
        state += k * (gain * (v - jnp.sum(k * state, axis=1, keepdims=True)))
    return output(spec, weights, jnp.sum(q * state, axis=1), v[:, 0]).ravel(), state


def output(
    spec: Recurrence,
    weights: Weights,
    read: Float32[Array, "*tokens heads value_dim"],
    v: Float32[Array, "*tokens heads value_dim"],
) -> Float32[Array, "*tokens heads value_dim"]:
    """From what the queries `read` of the state."""
    if spec.rule is Rule.MAMBA2:
        return read + weights["skip"][:, None] * v
    return read * spec.key_dim**-0.5


def prepare(
    spec: Recurrence, weights: Weights, taps: Float32[Array, "conv_width inputs"]
) -> TokenInputs:
    """The convolution and the gates of one token, which is the last of `taps`."""
    mixed = sum(w * tap[: len(w)] for w, tap in zip(weights["conv"], taps, strict=True))
    mixed = jax.nn.silu(mixed + weights.get("conv_bias", 0))
    qk, v = jnp.split(mixed, [2 * spec.groups * spec.key_dim])
    qk, v = qk.reshape(2, spec.groups, spec.key_dim, 1), v.reshape(spec.heads, 1, spec.value_dim)
    if spec.rule is not Rule.MAMBA2:
        qk *= lax.rsqrt(jnp.sum(qk * qk, axis=2, keepdims=True) + L2_EPS)
    q, k = jnp.repeat(qk, spec.heads // spec.groups, axis=1)

    raw_step, raw_beta = jnp.split(taps[-1, spec.conv_channels :], [spec.decay_channels])
    step = jax.nn.softplus(raw_step + weights["step_bias"]).reshape(spec.heads, -1, 1)
    gain = step if spec.rule is Rule.MAMBA2 else jax.nn.sigmoid(raw_beta)[:, None, None]
    return TokenInputs(q, k, v, -jnp.exp(weights["log_rate"])[:, None, None] * step, gain)


def _unpack(sheets: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Reads the first bits of `sheets` as an array."""
    parts = jnp.dtype(dtype).itemsize // sheets.itemsize
    bits = sheets.ravel()[: math.prod(shape) * parts]
    return lax.bitcast_convert_type(bits.reshape((*shape, parts) if parts > 1 else shape), dtype)


def _pack(x: Array, like: Array) -> Array:
    """Sheets that hold the bits of `x`, then zeros."""
    bits = lax.bitcast_convert_type(x, like.dtype).ravel()
    return jnp.pad(bits, (0, like.size - bits.size)).reshape(like.shape)
