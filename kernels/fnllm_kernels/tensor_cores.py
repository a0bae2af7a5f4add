"""How a warpgroup multiplies tiles: with `wgmma` on Hopper, and with `mma` on other GPUs.

Both keep float32 sums in registers of one layout, and take 16 inputs at a time, in order. A left
operand is in those registers or in swizzled shared memory, and a right one is in the latter. An
operand in shared memory may be transposed.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import intrinsics, mosaic
from fnllm_kernels.dispatch import MMA_JAX, Backend, jax_too_old
from fnllm_kernels.mosaic import Ref

LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT = LAYOUT.reduce(1)  # Of one number for each row.

Sums = Float32[Array, "rows columns"]
Operands = tuple[Ref | Array, Ref]
Index = Int32[Array, ""] | int


class Accumulators(Protocol):
    """Sums under way. Add to them in `loop`, but in no other loop or branch."""

    def add(self, *products: Operands) -> None:
        """Starts to add a product to each sum."""

    def wait(self, running: int = 0) -> None:
        """Until no more than the last so many products still read their operands."""

    def loop(self, start: Index, stop: Index, step: Callable[[Array], None]) -> None: ...


def accumulate(
    body: Callable[[Accumulators], None], initial: Sequence[Sums] | Sequence[tuple[int, ...]]
) -> list[Sums]:
    """The sums after `body`. They start from those values, or as zeros of those shapes."""
    is_zero = isinstance(initial[0], tuple)
    if not mosaic.uses_hopper_instructions():
        sums = _Mma([mosaic.full(x, 0, LAYOUT) if is_zero else x for x in initial])
        body(sums)
        return sums.values
    if not is_zero:
        return pl.run_state(lambda refs: body(_Wgmma(refs)))(list(map(plgpu.ACC.init, initial)))

    def from_zero(*refs: Ref) -> list[Sums]:
        body(_Wgmma(refs))
        return [ref[...] for ref in refs]

    return pl.run_scoped(from_zero, *(plgpu.ACC(x, jnp.float32) for x in initial))  # type: ignore[arg-type]


def multiply(
    *products: Operands,
    onto: Sequence[Sums] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Sums]:
    """Each product, added `onto` a sum if those are given. `meanwhile` runs beside them."""

    def body(sums: Accumulators) -> None:
        sums.add(*products)
        meanwhile()

    return accumulate(body, onto or [(a.shape[0], b.shape[1]) for a, b in products])


def along_rows(x: Float[Array, " rows"], shape: tuple[int, ...]) -> Float[Array, "rows columns"]:
    """Repeats each row's number."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), LAYOUT)


class _Wgmma:
    def __init__(self, refs: Sequence[Ref]) -> None:
        self.refs = refs

    def add(self, *products: Operands) -> None:
        for ref, operands in zip(self.refs, products, strict=True):
            plgpu.wgmma(ref, *operands)

    def wait(self, running: int = 0) -> None:
        plgpu.wgmma_wait(running)

    def loop(self, start: Index, stop: Index, step: Callable[[Array], None]) -> None:
        pl.loop(start, stop)(step)


class _Mma:
    def __init__(self, values: list[Any]) -> None:
        if jax.__version_info__ < MMA_JAX:
            raise ValueError(f"For this GPU or these sizes {jax_too_old()}")
        self.values = values

    def add(self, *products: Operands) -> None:
        # Products with one right operand share its registers.
        right = {key: _right_operand(b) for key, b in {id(b): b for _, b in products}.items()}
        self.values = [
            plgpu.mma(sums, _left_operand(a), right[id(b)])  # type: ignore[attr-defined]
            for sums, (a, b) in zip(self.values, products, strict=True)
        ]

    def wait(self, running: int = 0) -> None:
        """`mma` takes its operands from registers."""

    def loop(self, start: Index, stop: Index, step: Callable[[Array], None]) -> None:
        def carry(i: Array, values: list[Sums]) -> list[Sums]:
            self.values = values
            step(i)
            return self.values

        self.values = lax.fori_loop(start, stop, carry, self.values)


def _left_operand(a: Ref | Array) -> Array:
    layout = plgpu.Layout.MMA_LHS(a.dtype)  # type: ignore[attr-defined]
    if not isinstance(a, jax.Array):
        return plgpu.load(a, layout=layout)  # type: ignore[call-arg]
    # The two layouts give each lane the same elements in the same order.
    like = plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout=layout)
    return intrinsics.reinterpret(plgpu.layout_cast(a, LAYOUT), LAYOUT, like, Backend.PALLAS)


def _right_operand(b: Ref) -> Array:
    return plgpu.load(b, layout=plgpu.Layout.MMA_RHS(b.dtype))  # type: ignore[attr-defined, call-arg]
