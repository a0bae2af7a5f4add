"""128-bit keys for prefixes.

A prefix's key is its scope plus a pseudo-random term for each (position, token) in it. Being a sum,
it extends by one token or by a whole prompt without a sequential pass.
"""

import hashlib

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from fnllm_kernels.threefry import threefry

WORDS = 4
Key = Int32[Array, "*batch 4"]


def scope(*names: str) -> Int32[np.ndarray, "4"]:
    """The key of the empty prefix. Prefixes under different names never match."""
    digest = hashlib.blake2b(ascii(names).encode(), digest_size=4 * WORDS).digest()
    return np.frombuffer(digest, "<i4")


def term(scope: Key, position: Int32[Array, "*batch"], token: Int32[Array, "*batch"]) -> Key:
    """What a token at a position adds to the key of the prefix before it."""
    operands = scope[..., :2], scope[..., 2:], position[..., None], token[..., None]
    # With the short axis first, a CPU hashes many tokens in each instruction.
    *key, x, y = (
        jnp.moveaxis(x, -1, 0).astype(jnp.uint32) for x in jnp.broadcast_arrays(*operands)
    )
    words = lax.optimization_barrier(threefry(key, x, y))  # Or XLA would hash as it transposes.
    return jnp.moveaxis(jnp.concatenate(words), 0, -1).astype(jnp.int32)


def equal(a: Key, b: Key) -> Bool[Array, "*batch"]:
    return jnp.all(a == b, axis=-1)
