"""The norm in the persistent kernel: a task for each token."""

from typing import Any

from fnllm_kernels import lanes
from fnllm_kernels.norm.pallas import add_and_norm
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import Buffer, Index, Operation, PerLayer


def add_rms_norm(
    residual: Buffer,
    update: Buffer,
    scale: PerLayer | None,
    update_scale: PerLayer | None,
    bias: PerLayer | None,
    total_gain: PerLayer | None,
    live: object,
    **options: Any,
) -> tuple[Buffer, Buffer]:
    norm = AddRmsNorm(residual, update, (scale, update_scale, bias), total_gain, options)
    return norm.total, norm.normed


class AddRmsNorm(Operation):
    def __init__(
        self,
        residual: Buffer,
        update: Buffer,
        vectors: tuple[PerLayer | None, ...],
        total_gain: PerLayer | None,
        options: dict[str, Any],
    ) -> None:
        super().__init__(program := residual.program)
        self.terms, self.options = (residual, update), options
        self.vectors = [program.operand(x) for x in vectors]
        self.total_gain = program.operand(total_gain)
        self.total, self.normed = (program.buffer(x.dtype, x.width) for x in (residual, update))

    def tasks(self, block: Block) -> Index:
        return block.live

    def prepare(self, block: Block, token: Index) -> None:
        layout = lanes.row_layout(self.total.width)
        scale, update_scale, bias = (x and lanes.load(block[x], layout) for x in self.vectors)
        weights = scale, update_scale, bias, self.total_gain and block[self.total_gain][0]
        # One after the other, since the update is the last to be ready.
        reads = (block.row(x, token) for x in self.terms)
        x, added = (sync.poll([read], block.backend)[0].astype("float32") for read in reads)
        total, normed = add_and_norm(
            x, added, *weights, self.total.width, **self.options, backend=block.backend
        )
        lanes.store(block.at(self.normed, token), normed)
        lanes.store(block.at(self.total, token), total)
