"""A layer's operations, and the memory that they use, as they are recorded for one launch."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int32, PyTree

from fnllm_kernels.paging import Arena

if TYPE_CHECKING:
    from fnllm_kernels.persistent.block import Block

Index = Int32[Array, ""]

ROWS = 64  # The height of a `wgmma`, and the keys in a tile.
CHUNK = 1024  # The inputs of each token in a stage of the ring of inputs.
TILE_BYTES = 16 * 1024  # The least size of a stage of the ring of tiles.


class Operation:
    """Work that is cut into tasks. Each of a block's three warpgroups has a method for a task.

    A task may wait for the results of earlier operations alone.
    """

    def __init__(self, program: "Program") -> None:
        program.operations.append(self)

    def tasks(self, block: "Block") -> Index:
        """How many there are, in every layer."""
        raise NotImplementedError

    def stages(self, block: "Block", task: Index) -> tuple[Index | int, Index | int]:
        """How many the task takes of the ring of tiles, and of the ring of inputs."""
        return 0, 0

    def load(self, block: "Block", task: Index) -> None:
        """Fills the ring of tiles with weights, keys or values. This runs ahead of the others."""

    def prepare(self, block: "Block", task: Index) -> None:
        """Waits for activations. Fills the ring of inputs, or does all of a task that has none."""

    def multiply(self, block: "Block", task: Index) -> None:
        """Empties both rings, and stores the results."""


@dataclasses.dataclass(frozen=True)
class PerLayer:
    """Stands for one array of every layer."""

    arrays: tuple[Array, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    def __len__(self) -> int:
        return self.shape[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for an activation. Every layer has its own, which is written once."""

    program: "Program"
    shape: tuple[int, ...]
    dtype: np.dtype
    column: int  # Where each token's elements begin, in its row of the workspace of that dtype.

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "Buffer":
        return dataclasses.replace(self, shape=np.empty(self.shape, bool).reshape(shape).shape)


class Handle(NamedTuple):
    """Names one of the kernel's references."""

    kind: Literal["operand", "stacked", "scratch", "shared"]
    number: int


class View(NamedTuple):
    """How a ring's stages are read and written. A view may reach into the stages that follow."""

    ring: Literal["tiles", "inputs"]
    shape: tuple[int, int]
    dtype: np.dtype
    is_swizzled: bool = True
    # As `wgmma` needs. Otherwise a row is one swizzle wide, and a copy may end within it.
    is_tiled: bool = True


class Program:
    """Where kinds of layers take turns, one of its `layers` is a round of them."""

    def __init__(self, tokens: int, layers: int, arena: Arena, blocks: int) -> None:
        self.tokens, self.layers, self.arena, self.blocks = tokens, layers, arena, blocks
        page_size, head_dim = arena.shape[-2:]
        tile_bytes = max(TILE_BYTES, ROWS * head_dim * arena.itemsize)
        self.stage_bytes = {"tiles": tile_bytes, "inputs": 2 * tokens * CHUNK}
        self.copies_per_tile = max(2, ROWS // page_size)  # At most: a gate and an up, or pages.
        self.streamed_bytes = 0  # The weights that a layer reads for one token.
        self.spare_registers = 0  # Those of a thread that `load` leaves to `multiply`.
        self.operations: list[Operation] = []
        self.carries: dict[Buffer, Buffer] = {}  # From a layer's input to its output.
        self.columns: dict[np.dtype, int] = collections.Counter()
        self.operands: list[PyTree] = []
        self.scratch: list[jax.ShapeDtypeStruct] = []
        self.shared: list[PyTree] = []
        self.views: list[View] = []
        self._reusable: list[int] = []  # Indices of `shared`.

    @contextlib.contextmanager
    def recording_layer(self) -> Iterator[None]:
        """Its operations take over the earlier layers' shared memory, where shapes are equal."""
        self.streamed_bytes, self._reusable = 0, list(range(len(self.shared)))
        yield
        self._reusable = []

    def buffer(self, dtype: DTypeLike, *shape: int) -> Buffer:
        """With that shape for each token."""
        buffer = Buffer(self, (self.tokens, *shape), np.dtype(dtype), self.columns[np.dtype(dtype)])
        self.columns[buffer.dtype] += buffer.width + -buffer.width % 64  # In whole cache lines.
        return buffer

    def carried(self, like: Array) -> Buffer:
        """An input of the layer. It has the memory of the output that `carries` gives it."""
        return Buffer(self, like.shape, like.dtype, column=0)

    def operand(self, value: PyTree) -> Any:
        """Passes arrays to the kernel. Those of a `PerLayer` are copied, so they must be small."""
        if value is None:
            return None
        is_stacked = isinstance(value, PerLayer)
        self.operands.append(jnp.stack(value.arrays) if is_stacked else value)
        return Handle("stacked" if is_stacked else "operand", len(self.operands) - 1)

    def global_memory(self, shape: tuple[int, ...], dtype: DTypeLike) -> Handle:
        """Scratch that all layers use."""
        self.scratch.append(jax.ShapeDtypeStruct(shape, dtype))
        return Handle("scratch", len(self.scratch) - 1)

    def shared_memory(self, shapes: PyTree) -> Handle:
        """Two operations may get the same. Only `multiply`, or a ring's stage, may own it."""
        for number in self._reusable:
            if self.shared[number] == shapes:
                self._reusable.remove(number)
                return Handle("shared", number)
        self.shared.append(shapes)
        return Handle("shared", len(self.shared) - 1)

    def view(
        self,
        ring: Any,
        shape: tuple[int, int],
        dtype: DTypeLike,
        is_swizzled: bool = True,
        is_tiled: bool = True,
    ) -> View:
        view = View(ring, shape, np.dtype(dtype), is_swizzled, is_tiled)
        self.views += [view] * (view not in self.views)
        return view
