import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    FP8,
    Backend,
    gpu_target,
    intrinsics,
    rotate,
    rotate_and_store,
    rotate_and_store_latent,
    storage_dtype,
)
from fnllm_kernels.fp8 import LARGEST
from tests.kernels.arrays import (
    among_nans,
    assert_one_kernel,
    assert_rounds_from,
    assert_same_bits,
    lower_for_cuda,
    normal,
    spec,
)
from tests.marks import needs_hopper

EPS = 1e-6
PAGES, LAYERS, LAYER = 3, 2, 1
AMPERE = gpu_target.GPUS["sm_86"]


@functools.partial(
    jax.jit,
    static_argnums=0,
    static_argnames=("scale_offset", "spare_heads", "norm_values"),
    donate_argnames="arena",
)
def step(backend, qkv, qk_scale, cos_sin, arena, layer, sheet, offset, live, **options):
    args = qkv, qk_scale, cos_sin, arena, layer, sheet, offset
    return rotate_and_store(*args, eps=EPS, live=live, backend=backend, **options)


def cos_and_sin(angles):
    return None if angles is None else np.stack([np.cos(angles), np.sin(angles)], axis=1)


def run(backend, qkv, qk_scale, angles, arena, slots, live, **options):
    """Returns the queries and the new arena, in the types that they came in."""
    cos_sin = cos_and_sin(angles)
    stored = jnp.array(arena.view(storage_dtype(arena.dtype, backend)))
    page, offset = np.divmod(np.asarray(slots, np.int32), arena.shape[3])
    sheet = page * LAYERS
    q, stored = step(backend, qkv, qk_scale, cos_sin, stored, LAYER, sheet, offset, live, **options)
    return np.asarray(q), np.asarray(stored).view(arena.dtype)


def inputs(tokens, heads, kv_heads, head_dim, page_size=16):
    return (
        normal(0, tokens, heads + 2 * kv_heads, head_dim),
        normal(1, 2, head_dim),
        normal(2, tokens, head_dim // 2, dtype=np.float32, scale=3),
        normal(3, PAGES * LAYERS, 2, kv_heads, page_size, head_dim),
    )


def reference(x, scale, angles):
    x = x.astype(np.float64)
    if scale is not None:
        x *= scale.astype(np.float64) / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + EPS)
    if angles is None:
        return x
    real, imaginary, rest = np.split(x, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
    turned = (real + 1j * imaginary) * np.exp(1j * angles[:, None].astype(np.float64))
    return np.concatenate([turned.real, turned.imag, rest], axis=-1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "normed"),
    [(9, 3, 64, 16, False), (14, 2, 64, 48, True), (16, 8, 128, 64, True), (4, 1, 256, 16, True)],
)
def test_matches_float64_and_writes_only_live_slots(
    backend, heads, kv_heads, head_dim, page_size, normed
):
    qkv, qk_scale, angles, arena = inputs(5, heads, kv_heads, head_dim, page_size)
    slots, live = [3 * page_size - 1, 0, page_size + 7, 0, 1], 3
    queries, new = run(backend, qkv, qk_scale if normed else None, angles, arena, slots, live)

    q, k, v = np.split(qkv[:live], [heads, heads + kv_heads], axis=1)
    q_scale, k_scale = qk_scale if normed else (None, None)
    page, offset = np.divmod(slots[:live], page_size)
    written = np.s_[page * LAYERS + LAYER, :, :, offset]
    assert_rounds_from(queries[:live], reference(q, q_scale, angles[:live]))
    assert_rounds_from(new[written][:, 0], reference(k, k_scale, angles[:live]))
    assert_same_bits(new[written][:, 1], v)
    arena[written] = new[written]
    assert_same_bits(new, arena)


def test_scales_around_one_keep_their_precision(backend):
    qkv, qk_scale, angles, arena = inputs(2, 4, 1, 256)
    qk_scale /= 64
    queries, new = run(backend, qkv, qk_scale, angles, arena, [0, 1], 2, scale_offset=1.0)
    q_scale, k_scale = 1 + qk_scale.astype(np.float64)
    assert_rounds_from(queries, reference(qkv[:, :4], q_scale, angles))
    assert_rounds_from(new[LAYER, 0, 0, :2], reference(qkv[:, 4:5], k_scale, angles)[:, 0])


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "pairs"), [(2, 256, 32), (1, 64, 8), (1, 128, 32), (2, 64, 0)]
)
def test_partial_or_no_rotation_and_spare_heads(backend, kv_heads, head_dim, pairs):
    qkv, qk_scale, angles, arena = inputs(2, 4, kv_heads, head_dim)
    angles = angles[:, :pairs] if pairs else None
    wider = np.concatenate([qkv, np.full_like(qkv[:, :4], np.nan)], axis=1)
    queries, new = run(backend, wider, qk_scale, angles, arena, [0, 1], 2, spare_heads=4)
    q, k, v = np.split(qkv, [4, 4 + kv_heads], axis=1)
    keys, values = new[LAYER, :, :, :2].swapaxes(1, 2)
    assert_rounds_from(queries, reference(q, qk_scale[0], angles))
    assert_rounds_from(keys, reference(k, qk_scale[1], angles))
    assert_same_bits(values, v)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "dtype"),
    [
        (4, 2, 80, 10, jnp.bfloat16),
        (6, 1, 96, 24, jnp.float16),
        (4, 2, 128, 48, jnp.bfloat16),
        (3, 1, 32, 4, jnp.bfloat16),
        (4, 4, 496, 248, jnp.float16),
        (0, 2, 144, 0, jnp.bfloat16),  # Cross-attention has no queries here.
    ],
)
def test_takes_any_head_size_and_float16(backend, heads, kv_heads, head_dim, pairs, dtype):
    if not backend.is_pallas:
        pytest.skip("only the Pallas version has layouts")
    qkv, qk_scale, angles, arena = inputs(2, heads, kv_heads, head_dim)
    qkv, arena = qkv.astype(dtype), arena.astype(dtype)
    angles = angles[:, :pairs] if pairs else None
    queries, new = run(backend, qkv, qk_scale, angles, arena, [1, 3], 2)
    q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
    written = np.s_[LAYER, :, :, 1:4:2]
    keys, values = new[written].swapaxes(1, 2)
    assert queries.dtype == dtype
    assert_rounds_from(queries, reference(q, qk_scale[0], angles))
    assert_rounds_from(keys, reference(k, qk_scale[1], angles))
    assert_same_bits(values, v)
    arena[written] = new[written]
    assert_same_bits(new, arena)


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "pairs"),
    [(1, 512, 256), pytest.param(2, 96, 24, marks=pytest.mark.slow)],
)
def test_normed_values(backend, kv_heads, head_dim, pairs):
    qkv, qk_scale, angles, arena = inputs(2, 4, kv_heads, head_dim)
    angles = angles[:, :pairs]
    queries, new = run(backend, qkv, qk_scale, angles, arena, [0, 1], 2, norm_values=True)
    q, k, v = np.split(qkv, [4, 4 + kv_heads], axis=1)
    keys, values = new[LAYER, :, :, :2].swapaxes(1, 2)
    assert_rounds_from(queries, reference(q, qk_scale[0], angles))
    assert_rounds_from(keys, reference(k, qk_scale[1], angles))
    assert_rounds_from(values, reference(v, np.ones(head_dim), None))


def test_the_differentiable_form_has_normed_values():
    qkv, qk_scale, angles, _ = inputs(2, 4, 2, 32)
    plain = functools.partial(rotate, kv_heads=2, eps=EPS, scale_offset=0.0, norm_values=True)
    *_, values = jax.jit(plain)(qkv, qk_scale, cos_and_sin(angles))
    assert_rounds_from(values, reference(qkv[:, 6:], np.ones(32), None))


def test_takes_a_latent_of_any_multiple_of_8_in_float16(backend):
    if not backend.is_pallas:
        pytest.skip("only the Pallas version has layouts")
    shapes = (2, 4, 72), (2, 256), (200,), (1, 1, 1, 16, 248)
    q, projected, scale, arena = (normal(i, *x, dtype=jnp.float16) for i, x in enumerate(shapes))
    angles = normal(4, 2, 24, dtype=np.float32)
    cos_sin = cos_and_sin(angles)
    where = np.int32(0), np.int32([0, 0]), np.int32([1, 3])
    store = functools.partial(rotate_and_store_latent, eps=EPS, live=np.int32(2), backend=backend)
    rotated, new = jax.jit(store)(q, projected, scale, cos_sin, arena, *where)
    _, latent, key = np.split(projected[:, None], [8, 208], axis=2)
    expected = arena.astype(np.float64)
    both = reference(latent, scale, None), reference(key, None, angles)
    expected[0, 0, 0, [1, 3]] = np.concatenate(both, axis=2)[:, 0]
    assert_rounds_from(rotated, reference(q[..., 24:], None, angles))
    assert_rounds_from(new, expected)


def nearest_fp8(x):
    """Too large a number is clipped, and every NaN becomes the positive one."""
    with np.errstate(invalid="ignore"):
        return np.where(x == x, np.clip(x, -LARGEST, LARGEST), np.float32(np.nan)).astype(FP8)


def test_amperes_rounding_to_fp8_is_exact():
    """A tie has no bit in a float32's low half, so these are all the ties and their neighbours."""
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 2**16 - 1])).view("f")
    with gpu_target.tracing_for(AMPERE):
        assert_same_bits(jax.jit(intrinsics.to_fp8)(x), nearest_fp8(x))


@needs_hopper
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(16, 128), (1, 80)])
def test_amperes_fp8_write_gives_hoppers_bits(kv_heads, head_dim):
    """The values are every bfloat16, and the keys are rounded from float32."""
    tokens = -(-(2**16) // (kv_heads * head_dim))
    qkv, _, angles, arena = inputs(tokens, 4, kv_heads, head_dim, page_size=tokens)
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    qkv *= np.resize(2.0 ** np.arange(-12, 10), (tokens, 1, 1)).astype(qkv.dtype)
    qkv[:, -kv_heads:] = values = np.resize(every, (tokens, kv_heads, head_dim))
    args = Backend.PALLAS, qkv, None, angles, arena.astype(FP8), range(tokens), tokens
    with gpu_target.tracing_for(AMPERE):
        _, found = run(*args)
    assert_same_bits(found, run(*args)[1])
    assert_same_bits(found[LAYER, 1].swapaxes(0, 1), nearest_fp8(np.float32(values)))


def test_a_page_past_the_arena_stores_nothing(backend):
    qkv, qk_scale, angles, arena = inputs(1, 4, 2, 64)
    _, new = run(backend, qkv, qk_scale, angles, arena, [PAGES * 16], 1)
    assert_same_bits(new, arena)


def test_a_token_ignores_the_batch_and_its_place_in_it(backend):
    qkv, qk_scale, angles, arena = inputs(1, 8, 4, 128)
    alone, arena_alone = run(backend, qkv, qk_scale, angles, arena, [0], 1)
    for place, tokens in (5, 8), (10, 11):
        batch, batch_angles = among_nans(qkv, place, tokens), among_nans(angles, place, tokens)
        q, new = run(backend, batch, qk_scale, batch_angles, arena, range(tokens), tokens)
        assert_same_bits(q[place], alone[0])
        assert_same_bits(new[LAYER, :, :, place], arena_alone[LAYER, :, :, 0])


def specs(tokens, heads, kv_heads, head_dim, dtype=jnp.bfloat16):
    scalar, per_token = spec(jnp.int32), spec(jnp.int32, tokens)
    return [
        spec(dtype, tokens, heads + 2 * kv_heads, head_dim),
        spec(dtype, 2, head_dim),
        spec(jnp.float32, tokens, 2, head_dim // 2),
        spec(dtype, 8000 * 28, 2, kv_heads, 64, head_dim),
        *(scalar, per_token, per_token, scalar),
    ]


@pytest.mark.parametrize(
    "shape", [(1, 9, 3, 64), (8, 14, 2, 80), (256, 16, 8, 128), (8192, 32, 8, 128), (8, 4, 1, 256)]
)
def test_lowers_to_one_kernel_that_aliases_the_arena(shape):
    program = lower_for_cuda(functools.partial(step, Backend.PALLAS), *specs(*shape))
    assert program.count("stablehlo.custom_call @mosaic_gpu") == 1
    assert program.count("#stablehlo.output_operand_alias<") == 1


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs"), [(16, 4, 256, 32), (2, 1, 64, 8), (32, 8, 64, 0)]
)
def test_partial_or_no_rotation_lowers_with_no_copy(heads, kv_heads, head_dim, pairs):
    args = specs(8, 2 * heads, kv_heads, head_dim)
    args[2] = spec(jnp.float32, 8, 2, pairs) if pairs else None
    pallas = functools.partial(step, Backend.PALLAS, spare_heads=heads)
    assert_one_kernel(lower_for_cuda(pallas, *args))


def test_normed_values_lower_to_one_kernel():
    normed = functools.partial(step, Backend.PALLAS, norm_values=True)
    assert_one_kernel(lower_for_cuda(normed, *specs(8, 8, 2, 256)))


def test_pallas_refuses_what_it_cannot_run():
    with pytest.raises(ValueError, match="`qkv` in bfloat16"):
        step.trace(Backend.PALLAS, *specs(8, 4, 2, 64, jnp.float32))
    with pytest.raises(ValueError, match="in steps of 16, not 72"):
        step.trace(Backend.PALLAS, *specs(8, 4, 2, 72))
    with pytest.raises(ValueError, match="do not match scales"):
        qkv, _, *rest = specs(8, 4, 2, 96)
        step.trace(Backend.PALLAS, qkv, spec(qkv.dtype, 2, 80), *rest)
    with pytest.raises(ValueError, match="do not match"):
        step.trace(Backend.PALLAS, *specs(8, 4, 2, 64)[:3], *specs(8, 4, 2, 128)[3:])
    with pytest.raises(ValueError, match="such as a half or three quarters"):
        args = specs(8, 4, 2, 64)
        step.trace(Backend.PALLAS, *args[:2], spec(jnp.float32, 8, 2, 12), *args[3:])
