"""QK norm, RoPE and the write to the arena. A task takes a few tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.native.control import loop, parallel_rows, when
from fnllm_kernels.native.formats import round_to
from fnllm_kernels.native.functions import Term
from fnllm_kernels.native.launch import check_shape, launch, shaped
from fnllm_kernels.native.refs import ALL, Ref, Slice, as_floats, vectors
from fnllm_kernels.native.values import Value, fma, minimum
from fnllm_kernels.norm.native import normalize
from fnllm_kernels.paging import Arena

Heads = Float[Array, "tokens heads head_dim"]
Angles = Float32[Array, "tokens 2 pairs"] | None
PerToken = Int32[Array, " tokens"]
Scalar = Int32[Array, ""]


class _SlotMapping(NamedTuple):
    layer: Ref
    sheet: Ref
    offset: Ref
    live: Ref

    def tokens(self) -> Iterator[Value]:
        return parallel_rows(minimum(self.live[()], self.sheet.length))

    @contextlib.contextmanager
    def slot(self, arena: Ref, token: Value) -> Iterator[Ref]:
        """The token's [parts, kv_heads, head_dim]. Outside the arena, the block is skipped."""
        sheet, offset = self.sheet[token] + self.layer[()], self.offset[token]
        with when((sheet >= 0) & (sheet < arena.length) & (offset >= 0) & (offset < arena.size(3))):
            yield as_floats(arena).at(sheet, ALL, ALL, offset)


def rotate_and_store(
    qkv: Heads,
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Angles,
    arena: Arena,
    layer: Scalar,
    sheet: PerToken,
    offset: PerToken,
    live: Scalar,
    *,
    eps: float,
    scale_offset: float,
    spare_heads: int,
    norm_values: bool,
) -> tuple[Heads, Arena]:
    tokens, all_heads, head_dim = qkv.shape
    heads = all_heads - 2 * arena.shape[2] - spare_heads
    if heads < 0 or arena.shape[1::3] != (2, head_dim):
        raise ValueError(f"An arena of shape {arena.shape} cannot store heads of {qkv.shape}.")
    check_shape("qk_scale", qk_scale, (2, head_dim))
    _check_tokens(tokens, head_dim, cos_sin, sheet, offset)
    inputs = qkv, qk_scale, cos_sin, _SlotMapping(layer, sheet, offset, live)  # type: ignore[arg-type]
    outputs = shaped(qkv.dtype, tokens, heads, head_dim), arena
    options: dict[str, Any] = {"eps": eps, "scale_offset": scale_offset, "norm_values": norm_values}
    q, arena = launch(_rotate_and_store, inputs, outputs, **options)
    return q, arena


def rotate_and_store_latent(
    q: Heads,
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " rank"],
    cos_sin: Angles,
    arena: Arena,
    layer: Scalar,
    sheet: PerToken,
    offset: PerToken,
    live: Scalar,
    *,
    eps: float,
) -> tuple[Heads, Arena]:
    (tokens, heads, query_dim), rotary_dim = q.shape, arena.shape[-1] - len(scale)
    if len(projected) != tokens or query_dim < rotary_dim:
        raise ValueError(f"Queries of shape {q.shape} do not go with {projected.shape}.")
    _check_tokens(tokens, rotary_dim, cos_sin, sheet, offset)
    inputs = q, projected, scale, cos_sin, _SlotMapping(layer, sheet, offset, live)  # type: ignore[arg-type]
    outputs = shaped(q.dtype, tokens, heads, rotary_dim), arena
    rotated, arena = launch(_rotate_and_store_latent, inputs, outputs, eps=eps)
    return rotated, arena


def _rotate_and_store(
    qkv: Ref,
    qk_scale: Ref | None,
    cos_sin: Ref | None,
    slots: _SlotMapping,
    q: Ref,
    arena: Ref,
    *,
    eps: float,
    scale_offset: float,
    norm_values: bool,
) -> None:
    heads, kv_heads, head_dim = q.size(1), arena.size(2), q.size(2)
    for token in slots.tokens():
        own, angles = qkv.at(token), cos_sin and cos_sin.at(token)

        def normed(head: Ref, which: int) -> Term:
            if qk_scale is None:
                return head.__getitem__
            return normalize(head_dim, head.__getitem__, qk_scale.at(which), eps, scale_offset)

        for head in loop(heads):
            _rotate(q.at(token, head), normed(own.at(head), 0), angles, qkv.dtype)
        with slots.slot(arena, token) as slot:
            for head in loop(kv_heads):
                _rotate(slot.at(0, head), normed(own.at(heads + head), 1), angles, qkv.dtype)
                values: Term = own.at(heads + kv_heads + head).__getitem__
                if norm_values:
                    values = normalize(head_dim, values, None, eps)
                _rotate(slot.at(1, head), values, None, qkv.dtype)


def _rotate_and_store_latent(
    q: Ref,
    projected: Ref,
    scale: Ref,
    cos_sin: Ref | None,
    slots: _SlotMapping,
    rotated: Ref,
    arena: Ref,
    *,
    eps: float,
) -> None:
    rotary_dim, rank = rotated.size(2), arena.size(4) - rotated.size(2)
    for token in slots.tokens():
        angles = cos_sin and cos_sin.at(token)
        for head in loop(q.size(1)):
            query = q.at(token, head, Slice(q.size(2) - rotary_dim, rotary_dim))
            _rotate(rotated.at(token, head), query.__getitem__, angles, q.dtype)
        own = projected.at(token, Slice(projected.size(1) - arena.size(4), arena.size(4)))
        latent, key = Slice(0, rank), Slice(rank, rotary_dim)
        with slots.slot(arena, token) as slot:
            normed = normalize(rank, own.at(latent).__getitem__, scale, eps)
            _rotate(slot.at(0, 0, latent), normed, None, q.dtype)
            _rotate(slot.at(0, 0, key), own.at(key).__getitem__, angles, q.dtype)


def _rotate(out: Ref, x: Term, angles: Ref | None, dtype: np.dtype) -> None:
    """It rounds to the model's `dtype` first, even if `out` is narrower still."""
    pairs = angles.size(1) if angles else 0
    for i in vectors(pairs) if angles else ():
        low, high, cos, sin = x(i), x(i.shifted(pairs)), angles[0, i], angles[1, i]  # type: ignore[index]
        out[i] = round_to(fma(low, cos, -high * sin), dtype)
        out[i.shifted(pairs)] = round_to(fma(high, cos, low * sin), dtype)
    for i in vectors(out.size(0) - 2 * pairs):
        out[i.shifted(2 * pairs)] = round_to(x(i.shifted(2 * pairs)), dtype)


def _check_tokens(
    tokens: int, size: int, cos_sin: Angles, sheet: PerToken, offset: PerToken
) -> None:
    if cos_sin is not None:
        check_shape("cos_sin", cos_sin, (tokens, 2, min(cos_sin.shape[-1], size // 2)))
    check_shape("sheet", sheet, (tokens,))
    check_shape("offset", offset, (tokens,))
