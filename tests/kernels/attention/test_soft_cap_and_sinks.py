"""Gemma 2's cap on the scores, and gpt-oss's sinks: results, their bits, and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import FP8, AttentionInputs, Backend, Ragged, with_attention_gradient
from fnllm_kernels.attention.work_items import LONGEST_SPLIT_RUN
from tests.kernels.arrays import assert_same_bits, lower_for_cuda, normal, spec
from tests.kernels.attention.test_attention_gradient import PADDING, SCALE, paths_of, tree_of
from tests.kernels.sequences import CAP_AND_SINKS, Sequences, attention

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

CAP, LONG = 3.0, LONGEST_SPLIT_RUN + 1


def test_they_match_reference_with_the_same_bits_in_any_chunk(backend):
    """On a GPU the long run is merged by the first kernel, and the chunk by the second."""
    given = Sequences((200, 9), group=3, kv_heads=2, window=128, **CAP_AND_SINKS)
    given.sinks[0] = -np.inf
    whole, _ = given.check([(0, 200 - LONG, LONG), (1, 0, 1)], backend, tokens=LONG + 1)
    _, chunk = given.check([(1, 8, 1), (0, 197, 2)], backend, tokens=LONG + 1)
    assert_same_bits(chunk, whole[-3:-1])


@pytest.mark.slow
def test_xla_matches_reference():
    given = Sequences((600, 9), group=3, kv_heads=2, window=300, kv_dtype=FP8, **CAP_AND_SINKS)
    given.check([(0, 590, 10), (1, 0, 1)], Backend.XLA)


def reference(sequences, window, soft_cap, q, k, v, sinks):
    out = jnp.zeros((*q.shape[:2], v.shape[2]))
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    for path in paths_of(sequences)[0]:
        scores = SCALE * jnp.einsum("qhd,khd->hqk", q[path], k[path], precision="highest")
        distance = np.subtract.outer(*[np.arange(len(path))] * 2)
        weights = jnp.exp(soft_cap * jnp.tanh(scores / soft_cap))
        weights *= (distance >= 0) & (distance < window)
        weights /= weights.sum(axis=2, keepdims=True) + jnp.exp(sinks)[:, None, None]
        out = out.at[path].set(jnp.einsum("hqk,khd->qhd", weights, v[path], precision="highest"))
    return out


def check_gradients(backend, sequences, window, heads, kv_heads, head_dim):
    tree = tree_of(sequences)
    counts = heads, kv_heads, kv_heads, heads
    *qkv, cotangent = (normal(i, len(tree.end), x, head_dim) for i, x in enumerate(counts))
    cotangent, sinks = tree.without_padding(cotangent), jnp.linspace(1, 5, heads)

    @jax.jit
    def theirs(*qkv):
        wide = (x.astype(jnp.float32) for x in qkv)
        out, pull_back = jax.vjp(lambda *x: reference(sequences, window, CAP, *x), *wide, sinks)
        return out, *pull_back(cotangent.astype(jnp.float32))

    out, *expected = theirs(*qkv)
    value = out.astype(jnp.bfloat16).at[-PADDING:].set(jnp.nan)

    def attend(q, k, v, sinks):
        options = {"scale": SCALE, "window": window, "soft_cap": CAP, "backend": backend}
        return with_attention_gradient(value, AttentionInputs(q, k, v, tree, sinks), **options)

    found = jax.jit(lambda *x: jax.vjp(attend, *x)[1](cotangent))(*qkv, sinks)
    for x, y in zip(found, expected, strict=True):
        assert np.linalg.norm(np.float32(x) - y) < 0.01 * np.linalg.norm(y)


@pytest.mark.slow_if_portable
def test_gradients_over_a_tree(backend):
    if backend is Backend.NATIVE:
        pytest.skip("it has the portable version's derivatives")
    check_gradients(backend, ((70, 0), (60, 33)), window=50, heads=2, kv_heads=1, head_dim=64)


@pytest.mark.slow
def test_they_lower_for_cuda_with_their_gradients():
    tree = tree_of([(55, 0)])
    q, kv = spec(jnp.bfloat16, 64, 64, 64), spec(jnp.bfloat16, 64, 8, 64)
    batch, tables = Ragged(*np.int32([[0], [0], [55]])), np.zeros((1, 1), np.int32)
    options = {"window": 128, "soft_cap": CAP, "backend": Backend.PALLAS}

    def gradients(q, k, v, sinks, arena):
        value = attention(q, arena, np.int32(0), tables, batch, sinks=sinks, **options)

        def attend(q, k, v, sinks):
            inputs = AttentionInputs(q, k, v, tree, sinks)
            return with_attention_gradient(value, inputs, scale=1 / 8, **options)

        return jax.vjp(attend, q, k, v, sinks)[1](value)

    sinks, arena = spec(jnp.float32, 64), spec(jnp.bfloat16, 9, 2, 8, 64, 64)
    assert lower_for_cuda(gradients, q, kv, kv, sinks, arena).count("call @mosaic_gpu") == 4


def test_a_cap_of_zero_and_sinks_by_kv_head_are_refused():
    given = Sequences((1,), soft_cap=0.0)
    with pytest.raises(ValueError, match="soft cap must be positive"):
        given.attend([(0, 0, 1)], Backend.PORTABLE)
    given.soft_cap, given.sinks = None, np.zeros(1, np.float32)
    with pytest.raises(ValueError, match="4 heads need a sink each"):
        given.attend([(0, 0, 1)], Backend.PORTABLE)
