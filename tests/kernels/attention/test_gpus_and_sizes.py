"""The Pallas attention on each generation of GPU, and at the sizes and types that are not usual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import FP8, Backend, Ragged, gpu_target, mosaic
from fnllm_kernels.attention.work_items import LONGEST_SPLIT_RUN
from fnllm_kernels.gpu_target import GPUS
from tests.kernels.arrays import assert_same_bits, spec
from tests.kernels.sequences import CAP_AND_SINKS, Sequences, attention
from tests.marks import builds_mma, on_gpu

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

FLOAT16 = {"dtype": jnp.float16, "kv_dtype": jnp.float16}
# Hopper takes these with TMA and `wgmma`.
WHOLE_STRIPS = {
    "128": {"group": 4, "kv_heads": 2, "head_dim": 128},
    "64-fp8-window": {"group": 7, "page_size": 16, "kv_dtype": FP8, "window": 200},
    "256-float16": {"group": 12, "head_dim": 256, "page_size": 128, **FLOAT16},
    "192-fp8": {"group": 2, "head_dim": 192, "kv_dtype": FP8},
    "gpt-oss": {"group": 8, "kv_heads": 2, "window": 128, "has_sinks": True},
    "256-soft-cap": {"group": 2, "head_dim": 256, "soft_cap": 3.0},
    "t5": {"group": 1, "kv_heads": 3, "seen": (600, 1, 131), "reach": 70},
}
OTHER_SIZES = {
    "32-bias": {"group": 3, "head_dim": 32, "page_size": 32, "reach": 9},
    "80-float16": {"group": 2, "kv_heads": 2, "head_dim": 80, **FLOAT16},
    "336-fp8-window": {"group": 17, "kv_heads": 2, "head_dim": 336, "kv_dtype": FP8, "window": 200},
    "512": {"group": 2, "head_dim": 512},
    "latent-288": {"group": 5, "head_dim": 288, "latent": 256, "page_size": 16},
    "latent-192-cap-sinks": {"group": 5, "head_dim": 192, "latent": 128, **CAP_AND_SINKS},
    "336-cap-sinks": {"group": 17, "head_dim": 336, **CAP_AND_SINKS},
    "latent-576-float16": {"group": 32, "head_dim": 576, "latent": 512, **FLOAT16},
}
CASES = WHOLE_STRIPS | OTHER_SIZES
LENGTHS, LONG = (600, 30, 140), LONGEST_SPLIT_RUN + 1
# The first run is too long to split, and the others are split. One compilation serves both steps.
WHOLE = [(0, 600 - LONG, LONG), (1, 0, 3), (2, 139, 1)]
SPLIT = [(0, 597, 3), (1, 0, 3), (2, 139, 1)]


def results(given):
    """In both layouts, split or not. They are checked against the reference and each other."""
    whole = given.check(WHOLE, Backend.PALLAS, tokens=72)
    for runs, decoding in (SPLIT, False), (WHOLE, True), (SPLIT, True):
        found = given.attend(runs, Backend.PALLAS, tokens=72, decoding=decoding)
        for ours, theirs in zip(found, whole, strict=True):
            assert_same_bits(ours, theirs[-len(ours) :])
    return np.concatenate(whole)


@pytest.mark.skipif(not on_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("case", CASES)
def test_a_token_has_the_same_bits_in_any_block_and_with_either_instruction(case):
    given = Sequences(LENGTHS, **CASES[case])
    own = results(given)
    if case in WHOLE_STRIPS and gpu_target.current().is_hopper:
        with gpu_target.tracing_for(GPUS["sm_86"]):
            assert_same_bits(results(given), own)


def test_fp8_is_widened_exactly(backend):
    """A first token's result is its value."""
    if backend is not Backend.PALLAS:
        pytest.skip("only a GPU widens with integers")
    given = Sequences((1,), head_dim=256, kv_dtype=FP8)
    given.kv[0][0, 1, 0] = np.arange(256, dtype=np.uint8).view(FP8)
    with gpu_target.tracing_for(GPUS["sm_86"]):
        [[[found, *_]]] = given.attend([(0, 0, 1)], backend, decoding=True)
    np.testing.assert_array_equal(found, given.kv[0][0, 1, 0].astype(np.float32))


@pytest.mark.interpreter
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
@pytest.mark.parametrize("case", ["80-float16", "256-float16", "latent-288", "t5"])
def test_a_small_gpus_tiles_match_reference_in_both_layouts(case):
    given, runs = Sequences(LENGTHS, **CASES[case]), [(1, 0, 3), (2, 129, 2)]
    with gpu_target.tracing_for(GPUS["sm_86"]), jax.default_device(jax.devices("cpu")[0]):
        found = given.check(runs, Backend.INTERPRET)
        turned = given.attend(runs, Backend.INTERPRET, decoding=True)
    assert_same_bits(*map(np.concatenate, (found, turned)))


@builds_mma
@pytest.mark.parametrize(
    ("gpu", "heads", "head_dim", "dtype", "options"),
    [
        ("sm_86", 16, 256, FP8, {"decoding": True, "page_ids": spec(jnp.int32, 8, 20)}),
        ("sm_120", 128, 576, jnp.bfloat16, {"value_dim": 512}),
        ("sm_90", 2, 80, jnp.float16, {"bias": spec(jnp.float32, 257, 2)}),
    ],
)
@pytest.mark.slow
def test_lowers_within_the_shared_memory(gpu, heads, head_dim, dtype, options):
    q = spec(jnp.bfloat16 if dtype == FP8 else dtype, 64, heads, head_dim)
    arena = spec(dtype, 99, 1 if "value_dim" in options else 2, 1, 64, head_dim)
    integers = spec(jnp.int32), spec(jnp.int32, 8, 20), Ragged(*[spec(jnp.int32, 8)] * 3)
    with mosaic.lowering_for(GPUS[gpu]):
        traced = attention.trace(q, arena, *integers, Backend.PALLAS, **options)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == 2 + ("page_ids" in options)
