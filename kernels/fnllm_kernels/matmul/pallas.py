"""The products for a GPU, as tile schedulers and epilogues of one kernel."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels import gpu_target, mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.matmul import kernel, quantized_operand
from fnllm_kernels.matmul.activations import AnyActivation
from fnllm_kernels.matmul.epilogue import activate
from fnllm_kernels.matmul.groups import Groups
from fnllm_kernels.matmul.lora import Lora, check_lora
from fnllm_kernels.matmul.split_k import lora_shrink
from fnllm_kernels.matmul.tile_scheduler import GroupedTileScheduler, HeadTileScheduler
from fnllm_kernels.matmul.tiles import MEASURED, ROWS, Storage, choose_tiles
from fnllm_kernels.quantized import Matrix, Quantized

# A smaller step has few tiles to skip, and reading `live` would add to its latency.
SKIPS_PADDING_FROM = 1024


@functools.partial(jax.jit, static_argnames=("dtype", "activation", "backend"))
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
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    if jnp.dtype(dtype) not in (*mosaic.HALF_PRECISION, jnp.float32):
        raise ValueError(
            f"The Pallas matmul returns floats of 16 or 32 bits, not {jnp.dtype(dtype)}."
        )
    return _product(x, weight, bias, lora, slot, live, 1, activation, dtype, backend)[0]


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def gated_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"] | Quantized,
    bias: Float[Array, " 2*outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    activation: AnyActivation,
    backend: Backend,
) -> Float[Array, "tokens outputs"]:
    return _product(x, weight, bias, lora, slot, live, 2, activation, x.dtype, backend)[0]


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def gated_matmul_and_sums(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "2*outputs inputs"],
    bias: Float[Array, " 2*outputs"] | None,
    lora: Lora | None,
    slot: Int32[Array, " tokens"] | None,
    live: Int32[Array, ""] | None,
    *,
    activation: AnyActivation,
    backend: Backend,
) -> list[Float[Array, "tokens columns"]]:
    args = x, weight, bias, lora, slot, live
    return _product(*args, 2, activation, x.dtype, backend, keeps_sums=True)


@functools.partial(jax.jit, static_argnames=("activation", "ungated", "backend"))
def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "matrices parts*outputs inputs"] | Quantized,
    groups: Groups,
    *,
    bias: Float[Array, "matrices parts*outputs"] | None = None,
    activation: AnyActivation | None,
    ungated: bool = False,
    backend: Backend,
) -> Float[Array, "tiles*size outputs"]:
    parts, (_, rows, inputs) = 2 if activation and not ungated else 1, weights.shape
    _check(x, weights, bias, parts)
    outputs, tokens = rows // parts, len(groups.owner) * groups.size
    with kernel.for_sizes(outputs, inputs):
        # Shaped for the fewest tiles that there can be, with blocks and stages for the most.
        tiles = choose_tiles(
            groups.least * groups.size,
            outputs,
            inputs,
            parts,
            widths=(groups.size,),
            storage=Storage.of(weights),
        )
        tiles = tiles.for_any_count(parts)
        if backend is Backend.INTERPRET:  # It pays for idle blocks.
            tiles = tiles._replace(blocks=3)
        scheduler = GroupedTileScheduler(
            tiles, tokens, outputs, inputs, matrix_rows=rows, shares_x=len(x) < tokens
        )
        return kernel.scheduled_product(
            "grouped_matmul",
            x,
            weights,
            scheduler,
            bias=None if bias is None else bias.ravel(),
            tables=(groups.owner, groups.count[None]),
            bind=GroupedTileScheduler.reading,
            parts=parts,
            combine=functools.partial(activate, activation),
            backend=backend,
        )


@functools.partial(jax.jit, static_argnames=("rows", "transposed", "backend"))
def head_matmul(
    x: Float[Array, "tokens heads columns"],
    weights: Float[Array, "heads all_rows width"],
    live: Int32[Array, ""] | None,
    *,
    rows: range,
    transposed: bool,
    backend: Backend,
) -> Float[Array, "tokens heads outputs"]:
    mosaic.require_half_precision(x=x, weights=weights)
    (heads, all_rows, width), padded = weights.shape, pad(x)
    inputs, outputs = (len(rows), width) if transposed else (width, len(rows))
    if outputs % (2 * ROWS) or any(n % 64 for n in (inputs, rows.start, all_rows, x.shape[2])):
        # No tile may reach into the next head, so zeros fill each head up to whole tiles.
        spare = (0, -inputs % 64), (0, -outputs % (2 * ROWS))
        own = jnp.pad(
            weights[:, rows.start : rows.stop], ((0, 0), *spare[:: 1 if transposed else -1])
        )
        x = jnp.pad(x[..., :inputs], ((0, 0), (0, 0), spare[0]))
        options = {"rows": range(own.shape[1]), "transposed": transposed, "backend": backend}
        return head_matmul(x, own, live, **options)[..., :outputs]
    scheduler = HeadTileScheduler(
        choose_tiles(len(padded), heads * outputs, inputs, 1, heads=heads),
        len(padded),
        heads * outputs,
        inputs,
        heads=heads,
        x_columns=x.shape[2],
        weight_rows=all_rows,
        first_row=rows.start,
        from_rows=transposed,
    )
    flat = padded.reshape(len(padded), -1)
    product = kernel.scheduled_product("head_matmul", flat, weights, scheduler, backend=backend)
    return product[: len(x)].reshape(len(x), heads, outputs)


def _product(
    x: Array,
    weight: Matrix,
    bias: Array | None,
    lora: Lora | None,
    slot: Array | None,
    live: Array | None,
    parts: int,
    activation: AnyActivation | None,
    dtype: DTypeLike,
    backend: Backend,
    keeps_sums: bool = False,
) -> list[Float[Array, "tokens outputs"]]:
    check_lora(x, weight, lora, slot)
    _check(x, weight, bias, parts)
    padded = pad(x)
    sizes = len(padded), len(weight) // parts, x.shape[1], parts
    tail = None
    if lora is not None and slot is not None:
        # Every slot's ranks become further inputs of the product, zero but for a token's own.
        low = lora_shrink(padded, lora.a, pad(slot), backend)
        tail = kernel.LoraOperands(low, lora.b.reshape(len(weight), -1))
    with kernel.for_sizes(*sizes[1:3]):
        tiles = choose_tiles(*sizes, storage=Storage.of(weight))
        if bias is None and not isinstance(weight, Quantized):  # Those are read `ROWS` at a time.
            measured = MEASURED if gpu_target.current().is_hopper else {}
            tiles = measured.get(sizes, tiles.thinned())
        results = kernel.product(
            padded,
            weight,
            bias,
            tail,
            None if live is None or len(x) < SKIPS_PADDING_FROM else live[None],
            parts=parts,
            combine=functools.partial(activate, activation),
            dtype=dtype,
            tiles=tiles,
            backend=backend,
            keeps_sums=keeps_sums,
        )
    return [result[: len(x)].reshape(len(x), -1) for result in results]


def pad(x: Array) -> Array:
    """To whole tiles of tokens."""
    return jnp.pad(x, [(0, -len(x) % 8)] + [(0, 0)] * (x.ndim - 1)) if len(x) % 8 else x


def _check(x: Array, weight: Matrix, bias: Array | None, parts: int) -> None:
    if isinstance(weight, Quantized):
        quantized_operand.check(weight, parts)
    mosaic.require_half_precision(x=x, weight=None if isinstance(weight, Quantized) else weight)
    (rows, inputs), unit = weight.shape[-2:], 128 // Storage.of(weight).bits  # A copy's 16 bytes.
    if rows % (parts * 8) or inputs % unit:
        raise ValueError(
            f"The Pallas matmul needs inputs in multiples of {unit} and outputs in multiples of 8, "
            f"not {inputs} and {rows / parts:g}."
        )
    if x.shape[1:] != (inputs,):
        raise ValueError(f"A weight of shape {weight.shape} cannot take rows of shape {x.shape}.")
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(f"A weight of shape {weight.shape} cannot take a bias of {bias.shape}.")
