"""XLA's own product, on tiles of one shape, since it picks its order of summation by shape."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.fixed_order import fixed_order_loop, map_rows, round_to
from fnllm_kernels.matmul import activations
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import GROUP, Lora, check_lora
from fnllm_kernels.quantized import Matrix, Quantized, dequantize

TILE = 8

_OPS = activations.Ops(jnp.exp, jnp.where, jax.nn.silu, jax.nn.gelu)


def matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"] | Quantized,
    bias: Float[Array, " outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    dtype: DTypeLike,
    activation: AnyActivation | None = None,
) -> Float[Array, "tokens outputs"]:
    check_lora(x, weight, lora, slot)
    tiles, wide = _tiles(x), dequantized_for(x, weight)
    sums = map_rows(lambda tile: _multiply(wide, tile[0])[None], _busy(tiles, live), tiles)
    if lora is not None and slot is not None:
        sums = lax.map(lambda tile: _adapt(lora, *tile), (tiles, _tiles(slot, len(lora.a)), sums))
    product = sums.reshape(-1, len(weight))[: len(x)]
    product = product if bias is None else product + bias
    if activation:
        rows = jnp.int32(len(x)) if live is None else live
        product = map_rows(functools.partial(activate, activation, ungated=True), rows, product)
    return round_to(product, dtype)


def gated_matmul(*args: Any, activation: AnyActivation) -> Float[Array, "tokens outputs"]:
    return gated_matmul_and_sums(*args, activation=activation)[0]


def gated_matmul_and_sums(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"] | Quantized,
    bias: Float[Array, " 2*outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    activation: AnyActivation,
) -> tuple[Float[Array, "tokens outputs"], Float[Array, "tokens 2*outputs"]]:
    sums = matmul(x, weight, bias, lora, slot, live, dtype=jnp.float32)
    gated = map_rows(functools.partial(activate, activation), live, sums)
    return round_to(gated, x.dtype), sums.astype(x.dtype)


def grouped_matmul(
    x: Float[Array, "tiles*size inputs"],
    weights: Float[Array, "matrices parts*outputs inputs"] | Quantized,
    groups: Groups,
    *,
    activation: AnyActivation | None,
    bias: Float[Array, "matrices parts*outputs"] | None = None,
    ungated: bool = False,
) -> Float[Array, "tiles*size outputs"]:
    def one(tile: Float[Array, "1 size inputs"], owner: Int32[Array, "1"]) -> Array:
        own = dequantize(jax.tree.map(lambda part: part[owner[0]], weights), x.dtype)
        sums = _multiply(lax.optimization_barrier(own), tile[0])
        if bias is not None:
            sums += jnp.asarray(bias)[owner]
        if activation:  # By rows, since XLA's last few elements of a loop may round differently.
            sums = map_rows(lambda y: activate(activation, y, ungated), jnp.int32(TILE), sums)
        return round_to(sums, x.dtype)[None]

    tiles = x.reshape(len(groups.owner), TILE, -1)
    return map_rows(one, groups.count, tiles, groups.owner).reshape(len(x), -1)


def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    live: Int32[Array, ""] | None,
    *,
    rows: range,
    transposed: bool,
) -> Float[Array, "tokens heads outputs"]:
    x, weights = head_operands(x, weights, rows, transposed)

    def one(tile: Float[Array, "1 tile heads inputs"]) -> Array:
        return jax.vmap(_multiply, in_axes=(0, 1), out_axes=1)(weights, tile[0])[None]

    tiles, weights = _tiles(x), lax.optimization_barrier(weights)
    sums = map_rows(one, _busy(tiles, live), tiles)
    return round_to(lax.collapse(sums, 0, 2)[: len(x)], x.dtype)


def head_operands(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    rows: range,
    transposed: bool,
) -> tuple[Float[Array, "tokens heads inputs"], Float[Array, "heads outputs inputs"]]:
    own = weights[:, rows.start : rows.stop]
    own = own.swapaxes(1, 2) if transposed else own
    return x[..., : own.shape[2]], own


def activate(
    activation: AnyActivation, sums: Float32[Array, "rows parts*outputs"], ungated: bool = False
) -> Float32[Array, "rows outputs"]:
    if ungated:
        return activations.apply(activation, sums, _OPS)
    gate, up = jnp.split(sums, 2, axis=-1)
    return activations.gate(activation, gate, up, _OPS)


def dequantized_for(
    x: Float[Array, "*matrices tokens inputs"], weight: Matrix
) -> Float[Array, "*matrices outputs inputs"]:
    """Made to depend on `x`, or XLA would widen every layer's first and hold them all.

    The barrier keeps that within a loop, and the select keeps it in order.
    """
    if not isinstance(weight, Quantized):
        return weight
    values, _ = lax.optimization_barrier((weight.values, x))
    bits = jnp.where(x[(0,) * x.ndim] < -jnp.inf, 0, values.view(f"u{values.itemsize}"))
    return dequantize(dataclasses.replace(weight, values=bits.view(values.dtype)), x.dtype)


def _multiply(
    weight: Float[Array, "outputs inputs"], tile: Float[Array, "tile inputs"]
) -> Float32[Array, "tile outputs"]:
    # With the weights on the left XLA reads them where they lie, instead of repacking them. The
    # barriers keep it from folding the padding or the transpose into the product.
    product = lax.dot_general(
        weight,
        lax.optimization_barrier(tile),
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return lax.optimization_barrier(product).T


def _adapt(
    lora: Lora,
    tile: Float[Array, "tile inputs"],
    slot: Int32[Array, " tile"],
    sums: Float32[Array, "tile outputs"],
) -> Float32[Array, "tile outputs"]:
    """Visits the tile's slots a group of ranks at a time, so no shape follows the slots' sizes."""
    (slots, rank, inputs), outputs = lora.a.shape, len(lora.b)
    groups = rank // GROUP
    used = (slot[:, None] == jnp.arange(slots, dtype=jnp.int32)).any(axis=0)
    used_first = jnp.argsort(~used).astype(jnp.int32)

    def add(i: Int32[Array, ""], sums: Array) -> Array:
        which = used_first[i // groups]
        first = which * rank + i % groups * GROUP
        a = lax.dynamic_slice_in_dim(lora.a.reshape(-1, inputs), first, GROUP, axis=0)
        b = lax.dynamic_slice_in_dim(lora.b.reshape(outputs, -1), first, GROUP, axis=1)
        a, b = lax.optimization_barrier((a, b))
        update = _multiply(b, round_to(_multiply(a, tile), tile.dtype))
        return jnp.where(slot[:, None] == which, sums + update, sums)

    return fixed_order_loop(jnp.int32(0), used.sum(dtype=jnp.int32) * groups, add, sums)


def _busy(tiles: Array, live: Int32[Array, ""] | None) -> Int32[Array, ""]:
    return jnp.int32(len(tiles)) if live is None else -(-live // TILE)


def _tiles(x: Array, padding: int = 0) -> Array:
    widths = [(0, -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=padding).reshape(-1, TILE, *x.shape[1:])
