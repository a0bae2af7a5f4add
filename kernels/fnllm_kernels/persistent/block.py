"""What a task can reach inside the kernel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import PyTree

from fnllm_kernels import lanes
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.program import Buffer, Handle, Index, Program
from fnllm_kernels.persistent.rings import StageRing


@dataclasses.dataclass(frozen=True)
class Block:
    program: Program
    backend: Backend
    live: Index  # How many tokens are real.
    arena: Ref
    refs: Mapping[str, Sequence[PyTree]]  # By the kind of handle.
    # Of shape [1 + layers, tokens, columns]. The first row holds the first layer's inputs.
    workspaces: Mapping[np.dtype, Ref]
    tiles: StageRing
    inputs: StageRing
    layer: Index | int = 0

    def __getitem__(self, handle: Handle | None) -> Any:
        if handle is None:
            return None
        ref = self.refs[handle.kind][handle.number]
        return ref.at[self.layer] if handle.kind == "stacked" else ref

    def at(
        self, buffer: Buffer, token: Index | int | slice, first: Index | int = 0, size: int = 0
    ) -> Ref:
        """A token's part of this layer's buffer, or `size` elements of it from `first` on."""
        row = self.layer + 1
        if buffer in self.program.carries:
            row, buffer = self.layer, self.program.carries[buffer]
        columns = pl.ds(buffer.column + first, size or buffer.width)
        return self.workspaces[buffer.dtype].at[row, token, columns]

    def row(self, buffer: Buffer, token: Index) -> sync.Read:
        """A token's whole part in `lanes.row_layout`, padded with zeros as by `lanes.load`."""
        layout = lanes.row_layout(buffer.width)
        (size,) = lanes.padded((buffer.width,), layout)
        if size == buffer.width:
            return sync.Read(self.at(buffer, token), layout)
        is_inside = plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout) < buffer.width
        return sync.Read(self.at(buffer, token, size=size), layout, is_inside)

    def await_layer_input(self) -> None:
        """Waits for the residual stream, which follows from the previous layer's attention."""
        residual, *_ = self.program.carries
        sync.poll([sync.Read(self.at(residual, 0, size=1))], self.backend)
