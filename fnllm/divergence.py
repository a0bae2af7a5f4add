"""Judges where two outputs part: a rounding difference, or a fault.

`judge` is pure, and takes any leading batch axes. On JAX arrays it runs under `jit` and `vmap`. On
NumPy arrays it stays in NumPy, so float64 keeps its bits and a new length compiles nothing.
"""

import enum
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

NO_CANDIDATE = -1
# Logits exactly 0.5 apart can have logprobs a rounding further apart, and must still pass.
_ROUNDING = 1 + 2**-20


class VerdictKind(enum.IntEnum):
    """The first that applies is the verdict."""

    IDENTICAL = 0  # The same tokens and logprob bits.
    DRIFT = 1  # On the shared prefix, logprobs are too far apart, or not finite.
    CLOSE = 2  # The same tokens.
    EARLY_STOP = 3  # One is a proper prefix of the other.
    SAMPLED = 4  # Cannot be judged: the tie rule is for greedy runs.
    TOO_FEW_CANDIDATES = 5  # Cannot be judged: an arm lists fewer than `top`.
    OUTSIDE_TOP = 6  # One of the two tokens is not among an arm's `top`.
    CONFIDENT = 7  # An arm has them more than `tolerance` apart.
    NEAR_TIE = 8


class Limits(NamedTuple):
    tolerance: Float[ArrayLike, "*#batch"] = 0.5
    max_drift: Float[ArrayLike, "*#batch"] = 0.25
    top: Int[ArrayLike, "*#batch"] = 2


class ScoredOutput(NamedTuple):
    """An output with its raw logprobs. Whatever lies past `length` is ignored."""

    length: Int[Array, "*batch"]
    tokens: Int[Array, "*batch width"]
    logprobs: Float[Array, "*batch width"]
    greedy: Bool[Array, "*batch width"]  # Whether each token was picked rather than drawn.
    top_ids: Int[Array, "*batch width k"]  # Best first, padded with `NO_CANDIDATE`.
    top_logprobs: Float[Array, "*batch width k"]


class Verdict(NamedTuple):
    kind: Int[Array, "*batch"]
    ok: Bool[Array, "*batch"]
    position: Int[Array, "*batch"]  # The first to drift too far, or else to differ; -1 for none.
    shared: Int[Array, "*batch"]  # The leading tokens that are the same.
    exact: Int[Array, "*batch"]  # The leading tokens whose logprob bits are the same too.
    drift: Float[Array, "*batch width"]  # 0 past the shared prefix, and inf where not finite.
    gaps: Float[Array, "*batch 2"]  # Between the two tokens in each arm; NaN where unknown.


@np.errstate(invalid="ignore", over="ignore")
def judge(a: ScoredOutput, b: ScoredOutput, limits: Limits = Limits()) -> Verdict:  # noqa: B008
    """Compares two arms up to their first differing token, and no further."""
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in (*a, *b, *limits)) else np
    tolerance, max_drift, top = map(xp.asarray, limits)
    width = min(a.tokens.shape[-1], b.tokens.shape[-1])
    place, shorter = xp.arange(width), xp.minimum(a.length, b.length)

    def leading(mask: Bool[Array, "*batch width"]) -> Int[Array, "*batch"]:
        return xp.where(mask, width, place).min(-1, initial=width)

    agree = (a.tokens[..., :width] == b.tokens[..., :width]) & (place < shorter[..., None])
    shared = leading(agree)
    same_bits, drift = _drift(xp, a.logprobs[..., :width], b.logprobs[..., :width])
    drift = xp.where(place < shared[..., None], drift, 0)
    exact = leading(agree & same_bits)
    steady = leading(xp.isfinite(drift) & (drift <= max_drift[..., None] * _ROUNDING))

    same_tokens = (shared == a.length) & (shared == b.length)
    greedy, listed, within, gaps = _fork(xp, a, b, shared, top)
    rules = {
        VerdictKind.IDENTICAL: same_tokens & (exact == shared),
        VerdictKind.DRIFT: steady < shared,
        VerdictKind.CLOSE: same_tokens,
        VerdictKind.EARLY_STOP: shared == shorter,
        VerdictKind.SAMPLED: ~greedy.all(-1),
        VerdictKind.TOO_FEW_CANDIDATES: ~listed.all(-1),
        VerdictKind.OUTSIDE_TOP: ~within.all(-1),
        VerdictKind.CONFIDENT: ~(
            xp.isfinite(gaps).all(-1) & (gaps.max(-1) <= tolerance * _ROUNDING)
        ),
    }
    kind = xp.select(list(rules.values()), list(map(int, rules)), int(VerdictKind.NEAR_TIE))
    ok = (
        (kind == VerdictKind.IDENTICAL)
        | (kind == VerdictKind.CLOSE)
        | (kind == VerdictKind.NEAR_TIE)
    )
    position = xp.where(kind == VerdictKind.DRIFT, steady, xp.where(same_tokens, -1, shared))
    return Verdict(kind, ok, position, shared, exact, drift, gaps)


def _drift(
    xp: ModuleType, x: Float[Array, "*shape"], y: Float[Array, "*shape"]
) -> tuple[Bool[Array, "*shape"], Float[Array, "*shape"]]:
    """Whether the bits are the same, which `==` gets wrong for NaN and -0, and the distance."""
    dtype = xp.promote_types(xp.result_type(x, y), xp.float32)
    x, y = (xp.asarray(z, dtype) for z in (x, y))
    bits = f"uint{8 * dtype.itemsize}"
    return x.view(bits) == y.view(bits), xp.where(xp.isfinite(x - y), abs(x - y), xp.inf)


def _fork(
    xp: ModuleType,
    a: ScoredOutput,
    b: ScoredOutput,
    at: Int[Array, "*batch"],
    top: Int[Array, "*#batch"],
) -> tuple[Array, ...]:
    """For each arm, along a last axis: was it greedy up to the token `at`, does it list `top`
    candidates there, are both arms' tokens among those, and how far apart does it have them?"""

    def here(arm: ScoredOutput) -> Bool[Array, "*batch width"]:
        return xp.arange(arm.tokens.shape[-1]) == at[..., None]

    tokens = [xp.where(here(arm), arm.tokens, 0).sum(-1)[..., None, None] for arm in (a, b)]

    def examine(arm: ScoredOutput) -> tuple[Array, ...]:
        later = xp.arange(arm.tokens.shape[-1]) > at[..., None]
        real = here(arm)[..., None] & (arm.top_ids != NO_CANDIDATE)
        best = real & (xp.arange(arm.top_ids.shape[-1]) < top[..., None, None])
        hits, axes = [real & (arm.top_ids == token) for token in tokens], (-2, -1)
        x, y = (xp.where(hit, arm.top_logprobs, -xp.inf).max(axes, initial=-xp.inf) for hit in hits)
        return (
            (arm.greedy | later).all(-1),
            best.sum(axes) >= top,
            (hits[0] & best).any(axes) & (hits[1] & best).any(axes),
            xp.where(hits[0].any(axes) & hits[1].any(axes), abs(x - y), xp.nan),
        )

    return tuple(xp.stack(pair, -1) for pair in zip(examine(a), examine(b), strict=True))
