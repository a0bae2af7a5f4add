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
from jaxtyping import Array, Float32, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.mosaic import Ref

LAYOUT = plgpu.Layout.WGMMA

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
    body: Callable[[Accumulators], None], initial: Sequence[Sums] | Sequence[tuple[int, int]]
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
        if jax.__version_info__ < (0, 11):
            raise ValueError(
                f"For this GPU or these sizes the pallas kernels need JAX 0.11 or later, not"
                f" {jax.__version__}: with Python 3.12 or later, run pip install -U 'jax[cuda13]'."
            )
        self.values = values

    def add(self, *products: Operands) -> None:
        layout: Any = plgpu.Layout
        # Products with one right operand share its registers.
        distinct = {id(b): b for _, b in products}
        right = {i: plgpu.load(b, layout=layout.MMA_RHS(b.dtype)) for i, b in distinct.items()}

        def add(sums: Sums, a: Any, b: Ref) -> Sums:
            a = (
                a
                if isinstance(jax.typeof(a), jax.core.ShapedArray)
                else plgpu.load(a, layout=LAYOUT)
            )
            a = plgpu.layout_cast(a, layout.MMA_LHS(a.dtype))
            return plgpu.mma(sums, a, right[id(b)])  # type: ignore[attr-defined]

        self.values = [add(x, *pair) for x, pair in zip(self.values, products, strict=True)]

    def wait(self, running: int = 0) -> None:
        """`mma` takes its operands from registers."""

    def loop(self, start: Index, stop: Index, step: Callable[[Array], None]) -> None:
        def carry(i: Array, values: list[Sums]) -> list[Sums]:
            self.values = values
            step(i)
            return self.values

        self.values = lax.fori_loop(start, stop, carry, self.values)
