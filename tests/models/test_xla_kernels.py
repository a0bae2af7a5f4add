"""Whole models on the XLA kernels, on the default device, beside exact kernels on the CPU."""

import jax
import numpy as np
import pytest

import fnllm
from fnllm.config import static
from fnllm.models.checkpoint import loader
from fnllm_kernels import Backend
from tests import engines
from tests.marks import needs_gpu, on_gpu, slow
from tests.models import passes

FLOAT32, BFLOAT16, FLOAT16 = map(np.dtype, ("float32", "bfloat16", "float16"))
IDS = engines.prompt(24)
# Of the logits' mean error. With TF32, float32's would be about as large as float16's.
TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}


@pytest.mark.parametrize(
    ("device", "dtype", "version", "backend", "words"),
    [
        ("9.0", BFLOAT16, (0, 10, 2), Backend.PALLAS, None),
        ("8.6", FLOAT16, (0, 11, 2), Backend.PALLAS, None),
        ("12.0", BFLOAT16, (0, 12, 1), Backend.PALLAS, None),
        ("8.6", BFLOAT16, (0, 10, 2), Backend.XLA, "pip install -U 'jax[cuda13]'"),
        ("9.0", FLOAT32, (0, 12, 1), Backend.XLA, "needs bfloat16 or float16"),
        ("7.5", FLOAT16, (0, 12, 1), Backend.XLA, "compute capability 8.0 or later"),
        ("gfx942", BFLOAT16, (0, 12, 1), Backend.XLA, "an NVIDIA GPU"),
        ("tpu", BFLOAT16, (0, 10, 2), Backend.XLA, "exactness is not promised"),
        ("cpu", BFLOAT16, (0, 10, 2), Backend.NATIVE, None),
        ("cpu", FLOAT16, (0, 10, 2), Backend.PORTABLE, "needs float32 or bfloat16"),
    ],
)
def test_auto_explains_each_fallback(tiny, monkeypatch, device, dtype, version, backend, words):
    monkeypatch.setattr(jax, "__version_info__", version)
    args = "auto", dtype, loader.read_model(tiny), device
    assert static.choose_backend(*args) is backend
    warning = static.kernel_warning(*args)
    assert words in warning if words else warning is None


def test_asking_for_pallas_on_an_old_jax_names_the_remedy(tiny, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(fnllm.InputError, match=r"JAX 0\.11\.2 or later.*Python 3\.12"):
        static.choose_backend("pallas", BFLOAT16, loader.read_model(tiny), "8.0")


def test_the_pure_api_warns_of_a_fallback_once(tiny, monkeypatch, caplog):
    monkeypatch.setattr(static, "_device_of", lambda _: "tpu")
    static._warn_once.cache_clear()
    model, weights = fnllm.load(tiny, "float16")
    for _ in range(2):
        config = static.configure(model, weights, max_model_len=8, max_num_seqs=1)
    assert (config.device.backend, config.device.dtype) == (Backend.XLA, FLOAT16)
    assert caplog.text.count("exactness is not promised") == 1


def exact_logits(folder, ids):
    with jax.default_device(jax.devices("cpu")[0]):
        model, weights = fnllm.load(folder, "float32")
        return passes.Sequence(model, jax.device_get(weights)).feed(ids)


def on_a_gpu(*values):
    return pytest.param(*values, marks=[needs_gpu, pytest.mark.slow])


@pytest.mark.parametrize(
    ("family", "dtype", "backend"),
    [
        slow("deepseek_v3", "float32", Backend.XLA),
        slow("qwen3", "float16", Backend.PORTABLE),
        on_a_gpu("gemma3_text", "bfloat16", Backend.XLA),
        on_a_gpu("qwen3_5_text", "float16", Backend.XLA),
    ],
)
def test_logits_match_the_exact_kernels(checkpoint_of, monkeypatch, family, dtype, backend):
    expected = exact_logits(folder := checkpoint_of(family), IDS)
    monkeypatch.setattr(passes, "BACKEND", backend)
    sequence = passes.Sequence(*fnllm.load(folder, dtype))
    found = np.concatenate([sequence.feed(x) for x in np.reshape(IDS, (2, -1))])
    assert np.abs(found - expected).mean() < TOLERANCE[dtype] * expected.std()


@pytest.mark.slow
def test_an_engine_says_once_what_it_promises_and_has_the_right_logprobs(tiny, caplog):
    """On a GPU, float32 is enough to get these kernels."""
    sizes = {"max_model_len": 192, "max_num_batched_tokens": 8, "max_num_seqs": 4}
    memory = {"kv_cache_memory_bytes": "2MiB", "host_cache_bytes": 0}
    kernels = "auto" if on_gpu() else "xla"
    with fnllm.Engine(tiny, dtype="float32", kernels=kernels, **sizes, **memory) as engine:
        outs = engine.generate([IDS[:17], IDS[17:19]], engines.greedy(7))
        assert engine.kernels == "xla"
    assert caplog.text.count("exactness is not promised") == 1
    for out in outs:
        ids = [*out.prompt_token_ids, *out.token_ids]
        every = jax.nn.log_softmax(exact_logits(tiny, np.resize(ids, len(IDS))))
        expected = np.asarray(every)[range(len(ids) - 1), ids[1:]][-len(out.token_ids) :]
        np.testing.assert_allclose(out.logprobs, expected, atol=1e-4)


@pytest.mark.slow
def test_rollout_and_logprobs_agree_within_rounding(tiny):
    """On a CPU, the model is shared by two devices."""
    model, weights = fnllm.load(tiny, "float32", mesh=None if on_gpu() else engines.mesh(2))
    options, prompts = {"kernels": "xla", "dtype": "float32"}, np.reshape(IDS[:6], (2, 3))
    out = fnllm.rollout(model, weights, prompts, [0, 1], max_tokens=4, eos_token_ids=[], **options)
    scored = fnllm.logprobs(model, weights, out.tokens, **options)
    assert (out.logprobs[:, 3:] < 0).all()
    np.testing.assert_allclose(scored[:, 3:], out.logprobs[:, 3:], atol=1e-4)
