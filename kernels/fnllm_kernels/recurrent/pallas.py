"""The recurrence for a GPU, in two launches that update the arena in place.

`prepare` does all that is independent of the state, in parallel over tokens. `scan` then keeps
each tile of the state in registers while a run's inputs go by.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from fnllm_kernels import mosaic
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.paging import Arena
from fnllm_kernels.recurrent import work_items as planning
from fnllm_kernels.recurrent.input_sections import vector_length
from fnllm_kernels.recurrent.prepare import prepare
from fnllm_kernels.recurrent.scan import choose_geometry, scan
from fnllm_kernels.recurrent.spec import Recurrence, RecurrentRuns, Rule, Weights
from fnllm_kernels.recurrent.state_tile import HALVES, VALUES
from fnllm_kernels.recurrent.work_items import PIECE, Work

KEY_DIMS = (32, 64, 128, 256)


def plan(runs: RecurrentRuns, tokens: int, backend: Backend) -> Work:
    with jax.enable_x64(False):  # The kernels read int32 tables.
        return planning.plan(runs, tokens)


@functools.partial(jax.jit, static_argnames=("spec", "max_drafts", "backend"))
def recur(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    arena: Arena,
    place: Int32[Array, ""],
    work: Work,
    *,
    max_drafts: int,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads*value_dim"], Arena]:
    mosaic.require_half_precision(x=x, arena=arena)
    _check_shapes(spec, x.shape[1], math.prod(arena.shape[1:]))
    sheets = jax.new_ref(arena.reshape(len(arena), -1))
    where = sheets, place.astype(jnp.int32)[None], work
    skips = weights["skip"] if spec.rule is Rule.MAMBA2 else None
    geometry = choose_geometry(spec, len(x), len(work.runs))
    prepared = prepare(
        spec, x, weights, *where, max_drafts=max_drafts, spare=geometry.chunk, backend=backend
    )
    out = scan(spec, prepared, skips, *where, tokens=len(x), geometry=geometry, backend=backend)
    return out, jax.freeze(sheets).reshape(arena.shape)


def _check_shapes(spec: Recurrence, columns: int, sheet: int) -> None:
    if spec.key_dim not in KEY_DIMS:
        needs = f"keys of a size in {KEY_DIMS}, not {spec.key_dim}"
    elif spec.value_dim % VALUES:
        needs = f"values whose size is a multiple of {VALUES}, not {spec.value_dim}"
    elif spec.history > PIECE:
        needs = f"a convolution of at most {PIECE + 1} taps, not {spec.conv_width}"
    elif columns % vector_length(spec):
        needs = f"a multiple of {vector_length(spec)} input columns, not {columns}"
    elif sheet % HALVES:
        needs = f"sheets of a multiple of {HALVES} elements, not {sheet}"
    else:
        return
    raise ValueError(f"The Pallas recurrent kernel needs {needs}.")
