"""Attention's derivatives over a prefix tree, against JAX's own attention on whole sequences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import AttentionInputs, Backend, TokenTree, gpu_target, with_attention_gradient
from tests.marks import slow

SCALE, PADDING = 0.2, 9
# Each sequence's length, and how much of it is the previous one's.
SMALL = (150, 0), (170, 128), (20, 16), (1, 0)
LARGE = (700, 0), (800, 640), (300, 64), (1, 0), (513, 0)


def paths_of(sequences):
    """Each sequence's tokens, by their index in the tree."""
    paths, size = [np.arange(0)], 0
    for length, shared in sequences:
        paths.append(np.r_[paths[-1][:shared], size : size + length - shared])
        size += length - shared
    return paths[1:], size


def tree_of(sequences):
    paths, live = paths_of(sequences)
    position, end = (
        np.zeros(live + PADDING, np.int32),
        np.arange(live + PADDING, dtype=np.int32) + 1,
    )
    for path in paths:
        position[path], end[path] = np.arange(len(path)), path[-1] + 1
    return jax.device_put(TokenTree(position, end, np.int32(live)))


def reference(sequences, window, q, k, v):
    out, sides = jnp.zeros((*q.shape[:2], v.shape[2])), window and (window - 1, 0)
    v = jnp.pad(v, ((0, 0), (0, 0), (0, k.shape[2] - v.shape[2])))
    for path in paths_of(sequences)[0]:
        options = {"scale": SCALE, "is_causal": True, "local_window_size": sides}
        with jax.default_matmul_precision("highest"):
            found = jax.nn.dot_product_attention(q[path], k[path], v[path], **options)
        out = out.at[path].set(found[..., : out.shape[2]])
    return out


def check(backend, sequences, window, heads, kv_heads, key_dim, value_dim, dtype=jnp.bfloat16):
    tree, rng = tree_of(sequences), np.random.default_rng(0)
    shapes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim), (heads, value_dim)
    *qkv, cotangent = (jnp.array(rng.standard_normal((len(tree.end), *x)), dtype) for x in shapes)
    cotangent = tree.without_padding(cotangent)

    @jax.jit
    def theirs(*arrays):
        *qkv, cotangent = (x.astype(jnp.float32) for x in arrays)
        out, pull_back = jax.vjp(functools.partial(reference, sequences, window), *qkv)
        return out, *pull_back(cotangent)

    out, *expected = theirs(*qkv, cotangent)
    value = out.astype(dtype).at[-PADDING:].set(jnp.nan)

    def attend(*qkv):
        options = {"scale": SCALE, "window": window, "backend": backend}
        return with_attention_gradient(value, AttentionInputs(*qkv, tree), **options)

    found = jax.jit(lambda: jax.vjp(attend, *qkv)[1](cotangent))()
    for x, y in zip(found, expected, strict=True):
        x = np.asarray(x, np.float32)
        assert np.linalg.norm(x - y) < 0.01 * np.linalg.norm(y)
        np.testing.assert_allclose(x, y, atol=0.03 * abs(y).max())


@pytest.fixture
def version(backend):
    if backend is Backend.NATIVE:
        pytest.skip("it has the portable version's derivatives")
    return backend


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("window", [None, slow(70)])
def test_shared_and_packed_sequences(version, window):
    check(version, SMALL, window, heads=2, kv_heads=1, key_dim=64, value_dim=64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "sizes"),
    [
        (None, (6, 2, 128, 128)),
        (200, (2, 2, 256, 256)),
        (None, (2, 2, 192, 128)),
        (None, (2, 1, 512, 512)),
    ],
)
def test_long_sequences_and_wide_heads(version, window, sizes):
    if version is Backend.INTERPRET or (version is Backend.PORTABLE and not window):
        pytest.skip("only a GPU has tiles that differ for these")
    check(version, LARGE, window, *sizes)


@pytest.mark.parametrize("sizes", [(80, 80, jnp.float16), (400, 400)])
def test_padded_heads_within_a_small_gpus_memory(backend, sizes):
    """The narrower have tiles of 32 columns. The wider leave their rows in global memory."""
    if not backend.is_pallas or (backend is Backend.INTERPRET and sizes[0] > 80):
        pytest.skip("only the Pallas kernel has these tiles, and the interpreter is slow")
    with gpu_target.tracing_for(gpu_target.GPUS["sm_86"]):
        check(
            backend, SMALL if backend is Backend.PALLAS else ((70, 0), (40, 33)), 50, 2, 1, *sizes
        )
