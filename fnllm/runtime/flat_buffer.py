"""Many small arrays as one, because each transfer costs more than its bytes."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int32, PyTree


@struct.dataclass
class FlatBuffer:
    """A pytree of 32-bit and 64-bit arrays."""

    words: Int32[Array | np.ndarray, " n"]
    tree: PyTreeDef = struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    def on_host(self) -> "FlatBuffer":
        return FlatBuffer(np.asarray(self.words), self.tree, self.leaves)

    def unpack(self) -> PyTree:
        arrays, end = [], 0
        for shape, dtype in self.leaves:
            start, end = end, end + math.prod(shape) * dtype.itemsize // 4
            arrays.append(self.words[start:end].view(dtype).reshape(shape))
        return self.tree.unflatten(arrays)


def pack(arrays: PyTree, xp: ModuleType = jnp) -> FlatBuffer:
    """`xp` is NumPy outside `jit`."""
    leaves, tree = jax.tree.flatten(arrays)
    words = xp.concatenate([x.ravel().view(jnp.int32) for x in leaves])
    return FlatBuffer(words, tree, tuple((x.shape, x.dtype) for x in leaves))
