"""The first kernel: the convolution, the norms and the gates, in parallel over tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import gpu_target, lanes, mosaic
from fnllm_kernels.attention.grid import workers
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.intrinsics import fma, reinterpret
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.conv_state import ConvBlock
from fnllm_kernels.recurrent.input_sections import sections, vector_length
from fnllm_kernels.recurrent.spec import L2_EPS, Recurrence, Rule, Weights
from fnllm_kernels.recurrent.state_layout import matrix_sheets
from fnllm_kernels.recurrent.work_items import Run, Tasks, Work

WARPGROUPS = 5  # The most that have registers enough. They take 64 decodes in one round.

Vector = Float32[Array, " width"]


def prepare(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    sheets: Ref,
    place: Int32[Array, "1"],
    work: Work,
    *,
    max_drafts: int,
    spare: int,
    backend: Backend,
) -> Float32[Array, "rows columns"]:
    """Returns each input's q, k, v, decay and gain, and then at least `spare` undefined rows.

    The gain is beta, or Mamba-2's step. A row may end in undefined padding.
    """
    rows = len(x) + len(work.runs) * max_drafts + spare
    alignment = vector_length(spec)
    columns = pl.cdiv(spec.conv_channels + spec.decay_channels + spec.heads, alignment) * alignment

    def body(x: Ref, weights: Ref, place: Ref, pieces: Ref, out: Ref) -> None:
        mosaic.await_inputs(backend)
        tasks = Tasks(pieces, sum(section.parts for section in sections(spec)))
        window = place[0] + matrix_sheets(spec, sheets.shape[1:], x.dtype)

        def visit(task: Array, _: Array) -> None:
            part, piece, *fields = tasks.look_up(task)
            run = Run(*fields)
            locate = functools.partial(
                ConvBlock, spec, max_drafts, x, sheets, run.sheet + window, run, piece
            )
            for section, treat in zip(sections(spec), TREATMENTS, strict=True):
                if section.size:
                    args = PrepareArgs(locate(section, part * section.width), weights, out, backend)
                    pl.when((part >= 0) & (part < section.parts))(functools.partial(treat, args))
                    part -= section.parts

        tasks.share_out(visit)

    return mosaic.launch(
        body,
        name="recurrence_prepare",
        backend=backend,
        approx_math=False,  # A state keeps the errors of its decays.
        out_type=jax.ShapeDtypeStruct((rows, columns), jnp.float32),
        grid=workers(gpu_target.current().multiprocessors, backend),
        warpgroups=WARPGROUPS,
        reduction_scratch_bytes=0,
    )(x, weights, place, work.pieces)


class PrepareArgs(NamedTuple):
    """A `ConvBlock`, with what it takes to prepare it."""

    block: ConvBlock
    weights: Ref
    out: Ref
    backend: Backend

    def keys(self) -> None:
        self._convolve(None if self.block.spec.rule is Rule.MAMBA2 else self._normalize)

    def values(self) -> None:
        self._convolve(None)

    def decays(self) -> None:
        block, spec, log_rate = self.block, self.block.spec, self.weights["log_rate"]
        bias = lanes.load(self.weights["step_bias"].at[block.columns(0)], block.layout)
        if spec.rule is Rule.CHANNEL_DELTA:
            heads = pl.ds(lax.div(block.offset, spec.key_dim), self._by_head.shape[0])
            layout = self._by_head.layout.reduce(1)
            rate = self._spread(jnp.exp(lanes.load(log_rate.at[heads], layout)))
        else:
            rate = jnp.exp(lanes.load(log_rate.at[block.columns(0)], block.layout))

        def visit(i: Array, raw: Vector) -> None:
            step = _softplus(raw + bias)
            self._put(i, jnp.exp(-rate * step))
            if spec.rule is Rule.MAMBA2:
                self._put(i, step, shift=spec.heads)

        block.sweep(1, visit)

    def betas(self) -> None:
        self.block.sweep(1, lambda i, raw: self._put(i, lax.logistic(raw)))

    def _convolve(self, finish: Callable[[Vector], Vector] | None) -> None:
        block, conv = self.block, self.weights["conv"]
        columns = block.columns(block.section.start)
        taps = [lanes.load(conv.at[i, columns], block.layout) for i in range(conv.shape[0])]
        bias = jnp.zeros(block.section.width, jnp.float32)
        if "conv_bias" in self.weights:
            bias = lanes.load(self.weights["conv_bias"].at[columns], block.layout)

        def visit(i: Array, *rows: Vector) -> None:
            x = bias
            for tap, row in zip(taps, rows, strict=True):
                x = fma(tap, row, x, block.layout, self.backend)
            x /= 1 + jnp.exp(-x)
            self._put(i, finish(x) if finish else x)

        block.sweep(len(taps), visit)

    def _normalize(self, x: Vector) -> Vector:
        # A share of epsilon goes with each square, which leaves the sum no product to fuse.
        layout, eps = self.block.layout, jnp.full(x.shape, L2_EPS / self.block.spec.key_dim)
        squares = fma(x, x, eps, layout, self.backend)
        totals = reinterpret(squares, layout, self._by_head, self.backend).sum(axis=1)
        return x * self._spread(lax.rsqrt(totals))

    def _put(self, i: Array, value: Vector, shift: int = 0) -> None:
        block = self.block
        columns = block.columns(block.section.start + shift)
        lanes.store(self.out.at[block.run.row + i, columns], value)

    @property
    def _by_head(self) -> Any:
        """The block's registers as a matrix with a head in each row. One warp holds a row."""
        shape = self.block.section.width // self.block.spec.key_dim, self.block.spec.key_dim
        return plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=lanes.matrix_layout(*shape))

    def _spread(self, x: Float32[Array, " heads"]) -> Vector:
        block, heads = self.block, self._by_head
        flat = plgpu.ShapeDtypeStruct((block.section.width,), jnp.float32, layout=block.layout)
        matrix = plgpu.layout_cast(lax.broadcast_in_dim(x, heads.shape, [0]), heads.layout)
        return reinterpret(matrix, heads.layout, flat, self.backend)


TREATMENTS = (
    PrepareArgs.keys,
    PrepareArgs.values,
    PrepareArgs.decays,
    PrepareArgs.betas,
)  # One for each of the `Sections`.


def _softplus(x: Vector) -> Vector:
    """Mosaic has no `log1p`. Making up for what `1 + small` lost to rounding does as well."""
    small = jnp.exp(-jnp.abs(x))
    rounded = (1 + small) - 1
    log1p = jnp.where(rounded == 0, small, jnp.log(1 + small) * (small / rounded))
    return jnp.maximum(x, 0) + log1p
