"""The persistent kernel rotates heads as attention takes them, so this only records how.

Attention also stores the keys and values, where its page tables put them.
"""

from typing import NamedTuple

from jaxtyping import Array, Float32, Int32

from fnllm_kernels import lanes
from fnllm_kernels.paging import Arena
from fnllm_kernels.persistent import sync
from fnllm_kernels.persistent.block import Block
from fnllm_kernels.persistent.program import Buffer, Handle, Index, PerLayer
from fnllm_kernels.rotary import pallas
from fnllm_kernels.rotary.pallas import KEYS, QUERIES, Pieces


def rotate_and_store(
    qkv: Buffer,
    qk_scale: PerLayer | None,
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: PerLayer,
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    live: object,
    *,
    eps: float,
    scale_offset: float,
    spare_heads: int,
    norm_values: bool,
) -> tuple["Heads", Arena]:
    operands = map(qkv.program.operand, (qk_scale, cos_sin))
    heads = qkv.shape[1] - 2 * arena.shape[2] - spare_heads
    return Heads(qkv, heads, arena.shape[2], eps, scale_offset, norm_values, *operands), arena


class Heads(NamedTuple):
    """Stands for the rotated queries, and for keys and values that are yet to be stored."""

    qkv: Buffer
    heads: int
    kv_heads: int
    eps: float
    scale_offset: float
    norm_values: bool
    qk_scale: Handle | None
    cos_sin: Handle | None

    def queries(self, block: Block, token: Index, kv_head: Index) -> Pieces:
        group = self.heads // self.kv_heads
        return self._take(block, token, QUERIES, group, [kv_head * group])[0]

    def key_and_value(self, block: Block, token: Index, kv_head: Index) -> list[Pieces]:
        key = self.heads + kv_head
        return self._take(block, token, KEYS, 1, [key, key + self.kv_heads])

    def _take(
        self, block: Block, token: Index, kind: int, count: int, firsts: list[Index]
    ) -> list[Pieces]:
        """So many heads from each of `firsts` on. A second set is values, and is not rotated."""
        head_dim, cos_sin = self.qkv.shape[2], block[self.cos_sin]
        pieces = pallas.count_pieces(head_dim, cos_sin)
        shape = count, head_dim // pieces
        scale = self.qk_scale and block[self.qk_scale].at[kind]
        angles = self.cos_sin and cos_sin.at[token]
        transform = pallas.norm_and_rotation(
            scale, angles, shape, block.backend, self.eps, self.scale_offset
        )
        refs = (block.at(self.qkv, token, x * head_dim, count * head_dim) for x in firsts)
        reads = [sync.Read(x, lanes.matrix_layout(*shape), shape=(count, head_dim)) for x in refs]
        first, *values = (
            [x[:, piece].astype("float32") for piece in pallas.cut(head_dim, pieces)]
            for x in sync.poll(reads, block.backend)
        )
        if self.norm_values:
            values = [pallas.normalize(x, [], shape, block.backend, self.eps) for x in values]
        return [transform(first), *values]
