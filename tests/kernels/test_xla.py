"""The XLA kernels against the other back ends' references, on the default device.

They promise no bits, so they run only those of the other suites' tests that compare values.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import FP8, Backend, Rule, matmul, round_to
from fnllm_kernels.attention import xla as attention
from fnllm_kernels.recurrent import xla as recurrent
from tests.kernels import test_experts, test_fp8, test_lora, test_matmul, test_sampler
from tests.kernels.arrays import assert_rounds_from, assert_same_bits, lower_for_cuda, normal, spec
from tests.kernels.sequences import Sequences
from tests.kernels.test_recurrent import SMALL, Pool, Run, reference
from tests.marks import slow

XLA, KEYS = Backend.XLA, attention.KEYS
LENGTHS = 75, 9 * KEYS + 2, 1, 3 * KEYS
# Decodes, empty runs, a run over a tile's edge, and a run of several blocks.
RUNS = [(0, 0, 0), (1, 9 * KEYS + 1, 1), (3, 2 * KEYS - 30, 140), (2, 9, 0), (0, 52, 23), (2, 0, 1)]


@pytest.fixture
def small_passes(monkeypatch):
    """A block's tiles then lie in several passes, and a pass has several blocks."""
    monkeypatch.setattr(attention, "MOST_ITEMS", 4)


@pytest.mark.usefixtures("small_passes")
@pytest.mark.parametrize(
    "options",
    [
        {"group": 3, "kv_heads": 2, "page_size": 16},
        slow({"window": KEYS + 5, "page_size": 48, "kv_dtype": FP8}),
        slow({"group": 5, "kv_heads": 2, "seen": (70, KEYS + 3, 1, 600), "reach": 70}),
        slow({"group": 6, "head_dim": 96, "latent": 64}),
    ],
    ids=["plain", "window-fp8", "bias-lengths", "latent"],
)
def test_attention_matches_float64(options):
    sequences = Sequences(LENGTHS, **options)
    if options.keys() & {"window", "seen"}:  # A flat softmax shows one key too many or too few.
        sequences.q = [q / 8 for q in sequences.q]
    sequences.check(RUNS, XLA, tokens=192)


@pytest.mark.usefixtures("small_passes")
def test_a_sequence_with_nan_spoils_only_itself():
    sequences = Sequences(LENGTHS, group=3, kv_heads=2, page_size=16)
    clean = sequences.attend(RUNS, XLA, tokens=192)
    sequences.kv[1][5, 1, :, 0] = sequences.kv[3][5, 0] = np.nan
    for (row, _, _), found, expected in zip(
        RUNS, sequences.attend(RUNS, XLA, tokens=192), clean, strict=True
    ):
        if row in (1, 3):
            assert np.isnan(found).any(axis=-1).all()
        else:
            assert_same_bits(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "dtype"), [(Rule.MAMBA2, np.float16), (Rule.CHANNEL_DELTA, np.float32)]
)
def test_the_recurrence_matches_float64_through_cuts_and_drafts(rule, dtype):
    x, other = (normal(i, 90, SMALL[rule].inputs, dtype=dtype) for i in range(2))
    pool = Pool(XLA, SMALL[rule], max_drafts=3, tokens=192, pages=8, dtype=dtype)
    untouched = pool.pages()[7]
    crowd = [Run(3 + i, other[: 8 + i], fresh=True) for i in range(recurrent.LONG_RUNS)]
    *_, a = pool.run(*crowd, Run(0, other[:2], fresh=True), Run(2, x[:70], fresh=True))
    [b] = pool.run(Run(2, np.concatenate([x[70:73], other[:1]]), drafts=3))
    _, _, c = pool.run(Run(2, x[:0]), Run(0, other[:1]), Run(2, x[73:85], replay=2, drafts=2))
    pool.run(Run(2, x[:0], replay=1))
    [d] = pool.run(Run(2, x[84:]))
    expected = reference(SMALL[rule], pool.weights, x)
    tolerance = 2 * float(jnp.finfo(dtype).eps) + 1e-4
    np.testing.assert_allclose(np.concatenate([a, b[:3], c[:11], d]), expected, tolerance, 1e-4)
    assert_same_bits(pool.pages()[7], untouched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "args"),
    [
        (test_lora.test_matches_float64, (False, 21, 40)),
        (test_experts.test_no_token_is_dropped_when_all_want_the_same_experts, ()),
        (test_sampler.test_samples_agree_with_the_portable_version, ()),
        (test_sampler.test_cutoff_keeps_what_sorting_keeps, (test_sampler.RAGGED,)),
        (test_sampler.test_cutoff_keeps_ties_and_tells_neighbouring_floats_apart, ()),
    ],
    ids=["lora", "experts", "sampler", "cutoff", "ties"],
)
def test_the_other_suites_references_hold(test, args):
    test(XLA, *args)


def test_an_fp8_product_matches_float64():
    x, (weight, bias) = normal(0, 9, 256), test_matmul.weights("gated", 128, 256)
    out = test_matmul.run("gated", XLA, x, weight := test_fp8.uneven(weight), bias)
    assert_rounds_from(out, test_matmul.reference("gated", x, test_fp8.exact(weight), bias))


def test_float32_is_multiplied_in_full():
    product = functools.partial(matmul, dtype=jnp.float32, backend=XLA)
    x, weight = normal(0, 64, 256, dtype=np.float32), normal(1, 256, 256, dtype=np.float32) / 16
    assert "[HIGHEST, HIGHEST]" in lower_for_cuda(product, *[spec(np.float32, 8, 8)] * 2)
    assert_rounds_from(jax.jit(product)(x, weight), np.float64(x) @ np.float64(weight).T)


def test_rounding_to_float16_keeps_subnormal_numbers():
    x = normal(0, 4096, dtype=np.float32) * np.float32(2) ** np.resize(np.arange(-27, 14), 4096)
    x = x.astype(np.float32)
    np.testing.assert_array_equal(jax.jit(round_to, static_argnums=1)(x, np.float16), np.float16(x))
