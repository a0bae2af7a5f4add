"""An embedding's table, and the further embeddings that Gemma 4 gives to each layer."""

import dataclasses
import functools
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

import fnllm_kernels as kernels
from fnllm.arrays import Int, ceil_div
from fnllm.models.layers.base import BlockContext, Cost, Hidden, RmsNorm, bind_kernel
from fnllm.models.partition import Partition, in_order
from fnllm.models.weight_spec import ROW_TILE, Weights, WeightSpec, column_parallel
from fnllm_kernels import Activation, Backend


def table_spec(vocab_size: int, width: int, devices: int) -> WeightSpec:
    """Each device has some of the tokens, in whole tiles."""
    rows, each = (ceil_div(vocab_size, ROW_TILE * n) * ROW_TILE for n in (1, devices))
    return WeightSpec((rows, width), Partition(0, in_order(devices, rows, each)), is_embedding=True)


@dataclasses.dataclass(frozen=True)
class PerLayerEmbedding:
    """A short vector for each token and layer, and the block by which a layer adds its own.

    A vector is the sum of a row of a table and a normed projection of the token's embedding.
    """

    size: int
    norm: RmsNorm
    activation: Activation

    def model_weights(self, vocab_size: int, width: int, layers: int, devices: int) -> Weights:
        return {
            "table": table_spec(vocab_size, layers * self.size, devices),
            "projection": column_parallel(layers * self.size, width, False, None),
            "norm": self.norm.weight(self.size),
        }

    def embed(
        self,
        weights: Weights,
        rows: Float[Array, "tokens layers*size"],
        embedded: Hidden,
        lora_slot: Int32[Array, " tokens"] | None,
        live: Int,
        backend: Backend,
        differentiable: bool,
    ) -> tuple[Float[Array, "tokens size"], ...]:
        """Each layer's vectors, from the tokens' `rows` of the table."""
        bind = functools.partial(bind_kernel, backend=backend, differentiable=differentiable)
        projection = weights["projection"] | {"slot": lora_slot, "dtype": embedded.dtype}
        projected = bind(kernels.matmul, live)(embedded, **projection)
        # (sqrt(size) * row + norm(projection)) / sqrt(2), in the terms of the norm kernel.
        _, vectors = bind(kernels.add_rms_norm, live * (rows.shape[1] // self.size))(
            rows.reshape(-1, self.size).astype(jnp.float32),
            projected.reshape(-1, self.size),
            scale=None,
            update_scale=weights["norm"],
            update_gain=self.size**-0.5,
            total_gain=jnp.full(1, (self.size / 2) ** 0.5, jnp.float32),
            **self.norm.options,
        )
        return jnp.unstack(vectors.reshape(len(rows), -1, self.size), axis=1)

    def weights(self, width: int, devices: int) -> Weights:
        return {
            "embedding_gate": column_parallel(self.size, width, False, None),
            "embedding_out": column_parallel(width, self.size, False, None),
        }

    def shard(self, devices: int) -> Self:
        return self

    def cost(self, width: int) -> Cost:
        return Cost()

    def apply(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        assert context.layer_embedding is not None
        gate = context.linear(x, weights["embedding_gate"], self.activation).astype(jnp.float32)
        gated = kernels.round_to(gate * context.layer_embedding, x.dtype)
        return context.linear(gated, weights["embedding_out"])
