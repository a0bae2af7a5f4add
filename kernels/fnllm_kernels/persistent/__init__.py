"""One launch for all the layers of a small step, also known as a megakernel.

On `Backend.PERSISTENT` a kernel's entry point launches nothing. It adds an operation to a
`Program`, and returns a `Buffer` that stands for its result. `kernel.py` then runs that program
once for each layer. The operations are in each kernel's `persistent.py`. They call the routines of
the separate kernels, and give their bits.
"""

from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, BFloat16, Float32, Int32, PyTree

from fnllm_kernels import gpu_target
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.paging import Arena

HEAD_SIZES = 64, 128, 256
MAX_TOKENS = 16
MAX_GROUP = 16  # The query heads of a KV head, which must fit the decode layout of attention.
MAX_LAYERS = 32  # Each matrix takes 128 bytes of a launch's 32 KiB of parameters.

Carry = tuple[Float32[Array, "tokens width"], BFloat16[Array, "tokens width"]]
LayerFn = Callable[[Carry, PyTree], Carry]


def scan_layers(
    layer: LayerFn | Sequence[LayerFn],
    carry: Carry,
    per_layer: Sequence[PyTree],
    arena: Arena,
    *,
    live: Int32[Array, ""],
    blocks: int | None = None,
    backend: Backend,
) -> tuple[Carry, Arena]:
    """Calls `layer` with each item of `per_layer` in turn, as `lax.scan` does, in one launch.

    Several functions take turns, as layers with and without a window do. The kernel has the code
    of each, and `per_layer` must hold whole rounds of them.

    `layer` may only reshape its activations and pass them to kernels on `Backend.PERSISTENT`, which
    update `arena`. No run of tokens may read a page that another writes. Rows from `live` on are
    unspecified. `blocks` changes speed alone, and defaults to one for each multiprocessor.
    """
    from fnllm_kernels.persistent import kernel
    from fnllm_kernels.persistent.program import PerLayer, Program

    if len(carry[0]) > MAX_TOKENS or len(per_layer) > MAX_LAYERS:
        raise ValueError(
            f"The persistent kernel takes up to {MAX_TOKENS} tokens and {MAX_LAYERS} layers, "
            f"not {len(carry[0])} and {len(per_layer)}."
        )
    kinds = layer if isinstance(layer, Sequence) else [layer]
    rounds, rest = divmod(len(per_layer), len(kinds))
    if rest:
        raise ValueError(f"{len(per_layer)} layers are not whole rounds of {len(kinds)} kinds.")
    program = Program(len(carry[0]), rounds, arena, blocks or gpu_target.current().multiprocessors)
    inputs: PyTree = tuple(program.carried(x) for x in carry)
    outputs = inputs
    for i, kind in enumerate(kinds):
        own = jax.tree.map(lambda *each: PerLayer(each), *per_layer[i :: len(kinds)])
        with program.recording_layer():
            outputs = kind(outputs, own)
    program.carries = dict(zip(inputs, outputs, strict=True))
    return kernel.run(program, carry, live, backend)
