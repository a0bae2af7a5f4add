"""The backward pass of `mix_experts` on a GPU, as grouped products."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from fnllm_kernels import copies, mosaic, tensor_cores
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.experts import alignment
from fnllm_kernels.experts.pallas import combine
from fnllm_kernels.experts.routing import ExpertChoice, Routing
from fnllm_kernels.matmul import AnyActivation, Groups, grouped_matmul
from fnllm_kernels.matmul.kernel import for_sizes
from fnllm_kernels.matmul.portable import activate
from fnllm_kernels.mosaic import Ref

DEPTH, STAGES = 64, 3  # Two blocks then fit on a multiprocessor.

Rows = Float[Array, "tokens width"]
Biases = tuple[Float[Array, "held parts*inner"] | None, Float[Array, "held width"] | None]


@functools.partial(jax.jit, static_argnames=("routing", "activation", "backend"))
def mix_backward(
    routing: Routing,
    x: Rows,
    choice: ExpertChoice,
    up: Float[Array, "held parts*inner width"],
    down: Float[Array, "held width inner"],
    shared: Rows | None,
    cotangent: Rows,
    activation: AnyActivation,
    backend: Backend,
    biases: Biases = (None, None),
) -> tuple[Rows, ExpertChoice, Array, Array, Rows | None, Biases]:
    """The arguments' cotangents. It computes the first product again, but not the second."""
    size = 2 * DEPTH if choice.expert.size > DEPTH * routing.experts else DEPTH
    groups, token, row = alignment.by_expert(
        choice.expert, len(x), len(down), routing.experts, size
    )
    assert token is not None
    product = functools.partial(grouped_matmul, groups=groups, backend=backend)
    is_held, inputs, outputs = row != alignment.ABSENT, x[token], cotangent[token]
    # A tile's spare rows weigh nothing, and so add nothing to a matrix's gradient.
    own_rows = jnp.zeros(len(token), jnp.float32).at[jnp.where(is_held, row, len(token))]
    weight = own_rows.set(choice.weight[:, :-1], mode="drop")[:, None]

    up_bias, down_bias = biases
    sums = product(inputs, up, bias=up_bias).astype(jnp.float32)
    ungated = up.shape[1] == down.shape[2]
    inner, pull_back = jax.vjp(functools.partial(activate, activation, ungated=ungated), sums)
    d_unweighted = product(outputs, down.swapaxes(1, 2)).astype(jnp.float32)
    d_sums = pull_back(d_unweighted * weight)[0].astype(x.dtype)
    d_inputs = product(d_sums, up.swapaxes(1, 2))
    d_x = combine(d_inputs, row, jnp.ones_like(choice.weight), None, None, backend=backend)

    d_rows = jnp.sum(inner * d_unweighted, axis=1)
    if down_bias is not None:
        own_bias = down_bias[groups.owner].repeat(groups.size, axis=0)
        d_rows += jnp.sum(own_bias.astype(jnp.float32) * outputs, axis=1)
    d_weight = jnp.where(is_held, d_rows[row], 0)
    d_gate, d_shared = jnp.zeros(len(x), jnp.float32), None
    if shared is not None:
        d_gate = jnp.sum(shared.astype(jnp.float32) * cotangent, axis=1)
        d_shared = (choice.weight[:, -1:] * cotangent).astype(x.dtype)
    d_choice = choice._replace(weight=jnp.column_stack([d_weight, d_gate]))
    outer = functools.partial(grouped_outer_product, groups, len(down), backend=backend)
    d_down = outer(outputs, (inner * weight).astype(x.dtype))
    d_biases = (
        None if up_bias is None else _grouped_sum(groups, d_sums, like=up_bias),
        None if down_bias is None else _grouped_sum(groups, outputs * weight, like=down_bias),
    )
    return d_x, d_choice, outer(d_sums, inputs), d_down, d_shared, d_biases


def _grouped_sum(
    groups: Groups, rows: Float[Array, "rows columns"], like: Float[Array, "matrices columns"]
) -> Float[Array, "matrices columns"]:
    """Over each matrix's tiles. It is a product, since a scatter would add with atomics."""
    tiles = rows.reshape(len(groups.owner), groups.size, -1).sum(axis=1, dtype=jnp.float32)
    real = jnp.where((jnp.arange(len(tiles)) < groups.count)[:, None], tiles, 0)
    is_own = jax.nn.one_hot(groups.owner, len(like), dtype=jnp.float32, axis=0)
    return jnp.dot(is_own, real, precision="highest").astype(like.dtype)


def grouped_outer_product(
    groups: Groups,
    matrices: int,
    left: Float[Array, "rows outputs"],
    right: Float[Array, "rows inputs"],
    *,
    backend: Backend,
) -> Float[Array, "matrices outputs inputs"]:
    """`left.T @ right` over each matrix's tiles of rows, which must be in order."""
    sizes = left.shape[1], right.shape[1]
    block = tuple(math.gcd(x + -x % 64, 128) for x in sizes)
    is_real = jnp.arange(len(groups.owner)) < groups.count
    is_before = is_real & (groups.owner < jnp.arange(matrices + 1)[:, None])
    bounds = is_before.sum(axis=1, dtype=jnp.int32) * (groups.size // DEPTH)

    def body(operands: list[Ref], bounds: Ref, out: Ref, stages: list[Ref], filled: Ref) -> None:
        matrix = lax.axis_index("matrix")
        own = [pl.ds(lax.axis_index(x) * n, n) for x, n in zip("ij", block, strict=True)]
        first, steps = bounds[matrix], bounds[matrix + 1] - bounds[matrix]

        def fetch(step: Array) -> None:
            slot, rows = lax.rem(step, STAGES), pl.ds((first + step) * DEPTH, DEPTH)
            for source, columns, stage in zip(operands, own, stages, strict=True):
                copies.load(source.at[rows, columns], stage.at[slot], filled.at[slot])

        def step(sums: tensor_cores.Accumulators, k: Array) -> None:
            slot = lax.rem(k, STAGES)
            plgpu.barrier_wait(filled.at[slot])
            sums.add((stages[0].at[slot].transpose((1, 0)), stages[1].at[slot]))
            sums.wait(running=1)  # The step before is done, so its slot is free.
            pl.when(k + STAGES - 1 < steps)(lambda: fetch(k + STAGES - 1))

        def accumulate(sums: tensor_cores.Accumulators) -> None:
            sums.loop(0, steps, functools.partial(step, sums))

        pl.loop(0, jnp.minimum(steps, STAGES - 1))(fetch)
        [total] = tensor_cores.accumulate(accumulate, [block])
        mosaic.store(out.at[matrix, *own], total.astype(out.dtype))

    swizzled = mosaic.swizzled(left.dtype)
    stages = [plgpu.SMEM((STAGES, DEPTH, x), left.dtype, transforms=swizzled) for x in block]
    padded = [x + -x % 64 for x in sizes]
    kernel = mosaic.launch(
        body,
        name="grouped_outer_product",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((matrices, *padded), left.dtype),
        grid={"matrix": matrices, "i": padded[0] // block[0], "j": padded[1] // block[1]},
        scratch=[stages, plgpu.Barrier(num_arrivals=2, num_barriers=STAGES)],
    )
    with for_sizes(*sizes):
        return kernel([left, right], bounds)[:, : sizes[0], : sizes[1]]
