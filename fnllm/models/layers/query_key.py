"""What some families do to queries and keys before RoPE, outside the rotary kernel."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from fnllm.models import mesh
from fnllm.models.layers.base import BlockContext, Hidden, RmsNorm
from fnllm.models.partition import Indices, assign_heads
from fnllm.models.weight_spec import Weights
from fnllm_kernels import round_to


@dataclasses.dataclass(frozen=True)
class FullQkNorm:
    """One norm over all the queries, and one over all the keys. Its heads are of all devices."""

    norm: RmsNorm
    heads: int
    kv_heads: int

    def weights(self, head_dim: int) -> Weights:
        queries, keys = self.heads * head_dim, self.kv_heads * head_dim
        return self.norm.weights("q_norm", queries) | self.norm.weights("k_norm", keys)

    def apply(
        self, weights: Weights, context: BlockContext, q: Hidden, k: Hidden
    ) -> tuple[Hidden, Hidden]:
        def normed(x: Hidden, scale: Array, heads: Indices) -> Hidden:
            if context.devices == 1:
                return context.rms_norm(self.norm, x, scale)
            gathered = mesh.all_gather(x, context.devices).reshape(len(x), heads.size, -1)
            first_copies = [np.argmax(heads == i) for i in range(heads.max() + 1)]
            whole = gathered[:, np.array(first_copies)]
            whole = context.rms_norm(self.norm, whole.reshape(len(x), -1), scale)
            # A head of padding gets the last head's elements. Its values or outputs are zero.
            own = jnp.asarray(heads, jnp.int32)[mesh.axis_index(context.devices)]
            return whole.reshape(len(x), len(first_copies), -1)[:, own].reshape(x.shape)

        q_heads, kv_heads = assign_heads(context.devices, self.heads, self.kv_heads)
        return normed(q, weights["q_norm"], q_heads), normed(k, weights["k_norm"], kv_heads)


@dataclasses.dataclass(frozen=True)
class QueryScaling:
    """Sharpens attention far into a sequence: a factor for the queries of each `period` tokens."""

    period: int
    factors: tuple[float, ...] = dataclasses.field(repr=False)

    def apply(self, position: Int32[Array, " tokens"], q: Hidden) -> Hidden:
        factor = jnp.array(self.factors, jnp.float32)[position // self.period]
        return round_to(q * factor[:, None], q.dtype)
