"""The three operations of latent attention: the products by heads, the store, and attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import Backend, Ragged, head_matmul, rotate_and_store_latent, storage_dtype
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.kernels.sequences import Sequences, attention
from tests.marks import for_pallas

pytestmark = [pytest.mark.slow_if_portable, pytest.mark.usefixtures("faithful_interpreter")]
EPS = 1e-6


def sequences(lengths, heads, latent=128, **more):
    return Sequences(lengths, group=heads, head_dim=latent + 64, latent=latent, **more)


@pytest.mark.parametrize(
    ("heads", "latent", "page_size"),
    [(16, 512, 64), (4, 128, 16), for_pallas(24, 256, 128), for_pallas(128, 128, 32)],
)
def test_a_mixed_batch_matches_reference(backend, heads, latent, page_size):
    runs = [(0, 61, 5 if heads < 64 else 1), (1, 0, 0), (2, 130, 1), (1, 0, 2)]
    sequences((70, 9, 131), heads, latent, page_size=page_size).check(runs, backend, tokens=16)


def test_a_token_has_the_same_bits_split_whole_and_among_neighbours(backend):
    given = sequences((600, 40), heads=8)
    [split] = given.check([(0, 599, 1)], backend)
    _, whole = given.check([(1, 30, 2), (0, 535, 65)], backend, tokens=72, spare_pages=2)
    assert_same_bits(split[0], whole[-1])


def test_a_full_step_has_the_bits_of_its_runs_alone(backend):
    if backend is not Backend.PALLAS:
        pytest.skip("too slow off a GPU")
    for heads in 16, 32, 128:
        given = sequences((5000, 1500, 1200, 64, 513), heads, latent=512)
        runs = [(0, 4997, 3), (1, 900, 600), (2, 1199, 1), (3, 0, 64), (4, 512, 1)]
        together = given.attend(runs, backend, tokens=1024)
        for (row, first, size), out in zip(runs, together, strict=True):
            [alone] = given.check([(row, first + size - 1, 1)], backend, tokens=8)
            assert_same_bits(alone[0], out[-1])


def lower_attention(heads, key_dim, value_dim, parts=1):
    arrays = spec(jnp.bfloat16, 64, heads, key_dim), spec(jnp.bfloat16, 99, parts, 1, 64, key_dim)
    integers = spec(jnp.int32), spec(jnp.int32, 8, 20), Ragged(*[spec(jnp.int32, 8)] * 3)
    run = functools.partial(attention, backend=Backend.PALLAS, value_dim=value_dim)
    return lower_for_cuda(run, *arrays, *integers)


@pytest.mark.parametrize("heads", [4, 128])
def test_attention_lowers_for_cuda_to_two_launches(heads):
    assert lower_attention(heads, 576, 512).count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((640, 512), "up to 576, not 640"),
        ((128, 192), "a part of the key"),
        ((192, 160), "keys of at least 256"),
        ((576, None), "needs `value_dim`"),
        ((128, 64, 2), "and no other"),
    ],
)
def test_attention_refuses_what_it_cannot_do(sizes, message):
    with pytest.raises(ValueError, match=message):
        lower_attention(16, *sizes)


by_heads = jax.jit(head_matmul, static_argnums=2, static_argnames=("transposed", "backend"))
PRODUCTS = [(192, range(128), True), (256, range(128, 256), False)]
PARTS_OF_TILES = [(96, range(64), True), (272, range(96, 160), False)]


@pytest.mark.parametrize(("columns", "rows", "transposed"), PRODUCTS + PARTS_OF_TILES)
def test_each_head_meets_its_own_rows(backend, columns, rows, transposed):
    x, weights = normal(0, 3, 3, columns), normal(1, 3, 256, 256, scale=0.1)
    run = functools.partial(by_heads, transposed=transposed, backend=backend)
    out = run(x, weights, rows, live=3)
    own = weights[:, rows].astype(np.float64)
    own = own if transposed else own.swapaxes(1, 2)
    assert_rounds_from(out, np.einsum("thi,hio->tho", x[..., : own.shape[1]].astype(float), own))
    assert_same_bits(run(among_nans(x, 14, 24), weights, rows, live=17)[14:17], out)


@pytest.mark.parametrize(("columns", "rows", "transposed"), PRODUCTS)
@pytest.mark.parametrize("tokens", [8, 2048])
def test_the_product_by_heads_is_one_launch(tokens, columns, rows, transposed):
    def run(x, weights):
        return head_matmul(x, weights, rows, transposed=transposed, live=0, backend=Backend.PALLAS)

    arrays = spec(jnp.bfloat16, tokens, 128, columns), spec(jnp.bfloat16, 128, 256, 256)
    assert_one_kernel(lower_for_cuda(run, *arrays))


def store(backend, *args):
    return rotate_and_store_latent(*args[:-1], eps=EPS, live=args[-1], backend=backend)


@pytest.mark.parametrize(("heads", "rotates"), [(4, True), (1, True), (2, False)])
def test_the_latent_is_normed_and_its_key_rotated(backend, heads, rotates):
    q, projected, scale = normal(0, 3, heads, 192), normal(1, 3, 256), normal(2, 128)
    arena, angles = normal(3, 4, 1, 1, 16, 192), normal(4, 3, 1, 32, dtype=np.float32) * rotates
    cos_sin = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) if rotates else None
    where = np.int32(1), np.int32([2, 0, 0]), np.int32([15, 3, 4]), np.int32(2)
    stored = arena.view(storage_dtype(arena.dtype, backend))
    args = q, projected, scale, cos_sin, stored, *where
    rotated, stored = jax.jit(store, static_argnums=0)(backend, *args)

    def turn(x):
        low, high = np.split(x.astype(np.float64), 2, axis=-1)
        turned = (low + 1j * high) * np.exp(1j * angles.astype(np.float64))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    latent = projected[:, 64:192].astype(np.float64)
    latent *= scale.astype(np.float64) / np.sqrt((latent**2).mean(axis=1, keepdims=True) + EPS)
    expected = arena.astype(np.float64)
    expected[[3, 1], 0, 0, [15, 3]] = np.hstack([latent, turn(projected[:, None, 192:])[:, 0]])[:2]
    assert_rounds_from(np.asarray(rotated)[:2], turn(q[..., 128:])[:2])
    assert_rounds_from(np.asarray(stored).view(arena.dtype), expected)


def test_the_store_lowers_for_cuda():
    floats = [(64, 128, 192), (64, 2112), (512,)]
    arrays = *(spec(jnp.bfloat16, *x) for x in floats), spec(jnp.float32, 64, 2, 32)
    integers = (spec(jnp.int32, *x) for x in [(), (64,), (64,), ()])
    args = *arrays, spec(jnp.bfloat16, 9, 1, 1, 64, 576), *integers
    program = lower_for_cuda(functools.partial(store, Backend.PALLAS), *args)
    assert program.count("custom_call @mosaic_gpu") == 1
