"""A copy of each row. For a gather in a loop, XLA would first widen all of a bfloat16 table."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from fnllm_kernels.native.control import parallel_rows
from fnllm_kernels.native.launch import launch, shaped
from fnllm_kernels.native.refs import Ref, copy
from fnllm_kernels.native.values import clip


def embed(
    table: Float[Array, "vocab width"], ids: Int32[Array, " tokens"], dtype: DTypeLike
) -> Float[Array, "tokens width"]:
    if table.ndim != 2 or not len(table) or ids.ndim != 1:
        raise ValueError(f"A table of shape {table.shape} has no rows for ids of {ids.shape}.")
    return launch(_embed, (table, ids.astype("int32")), (shaped(dtype, len(ids), table.shape[1]),))[
        0
    ]


def _embed(table: Ref, ids: Ref, out: Ref) -> None:
    for token in parallel_rows(ids.length):
        copy(out.at(token), table.at(clip(ids[token], 0, table.length - 1)))
