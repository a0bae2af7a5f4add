"""The native kernels give the same bits on any processor, and on weights as they are stored."""

import dataclasses
import json
import os
import platform
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm.memory import probe
from fnllm.models.checkpoint import loader
from fnllm.models.weights import nbytes
from tests import checkpoints, cpu_bits, engines
from tests.marks import slow, slow_but

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as the device")

GOLDEN = json.loads(cpu_bits.GOLDEN.read_text())
RANDOM_WEIGHTS = [*cpu_bits.FAMILIES, "sampler", "narrow types"]
# LLVM splits or joins the vectors, so any processor can run the tiles of AVX-512 and of Arm.
WITH_LANES = """
from fnllm_kernels.native import target
own = target.current()._replace(lanes={}, registers=32)
target.current = lambda: own
"""


@pytest.mark.parametrize("name", [*slow_but("kimi_linear", cpu_bits.FAMILIES), "sampler"])
def test_this_machine_gives_the_golden_bits(name):
    assert cpu_bits.CASES[name]() == GOLDEN[name]


@pytest.mark.slow
@pytest.mark.oracle
def test_smollm2_gives_the_golden_logprobs():
    assert cpu_bits.of_smollm2() == GOLDEN[cpu_bits.SMOL]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("settings", "preamble"),
    [
        ({"FNLLM_CPU_THREADS": "1", "FNLLM_CPU_TARGET": "haswell"}, ""),
        ({"FNLLM_CPU_THREADS": "5"}, WITH_LANES.format(16)),
        ({"FNLLM_CPU_THREADS": "3"}, WITH_LANES.format(4)),
    ],
    ids=["one thread, AVX2", "five threads, 16 lanes", "three threads, 4 lanes"],
)
def test_other_threads_and_instructions_give_them_too(settings, preamble):
    if "FNLLM_CPU_TARGET" in settings and platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    script = f"{preamble}\nimport runpy\nrunpy.run_module('tests.cpu_bits', run_name='__main__')"
    command = [sys.executable, "-c", script, *RANDOM_WEIGHTS]
    found = json.loads(subprocess.check_output(command, env=os.environ | settings))
    assert found == {name: GOLDEN[name] for name in RANDOM_WEIGHTS}


def write_in(folder, dtype, model_type="qwen3", **exceptions):
    """`exceptions` are the dtypes of the tensors whose names have those words."""

    def cast(name, x):
        return x.astype(next((own for word, own in exceptions.items() if word in name), dtype))

    tensors = {name: cast(name, x) for name, x in checkpoints.tensors(model_type).items()}
    return checkpoints.write(folder, weights=tensors, model_type=model_type)


def bits(engine):
    params = fnllm.SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=2)
    return engines.bits(engine.generate([engines.prompt(7)], params)[0])


def held(engine):
    return engines.runner(engine).base_weights


@pytest.mark.parametrize(
    ("dtype", "model_type", "options"),
    [
        slow(jnp.bfloat16, "qwen3", {}),
        slow(np.float16, "granitemoehybrid", {"speculative_tokens": 2}),
        slow(jnp.bfloat16, "t5", {}),
    ],
)
def test_a_narrow_checkpoint_is_not_widened_and_has_the_widened_bits(
    tmp_path, dtype, model_type, options
):
    folder, options = write_in(tmp_path, dtype, model_type), engines.SMALL | options
    _, wide = fnllm.load(folder)
    assert {x.dtype for x in jax.tree.leaves(wide)} == {np.dtype(np.float32)}
    with (
        engines.make(folder, **options) as ours,
        engines.make(folder, weights=wide, **options) as theirs,
    ):
        assert held(ours)["embedding"].dtype == dtype
        assert ours.sizing.device_bytes["weights"] == nbytes(held(ours)) < 0.53 * nbytes(wide)
        assert bits(ours) == bits(theirs)
        assert ours.identity()["weights"] == theirs.identity()["weights"]


@pytest.mark.slow
def test_an_update_widens_the_matrices_only_if_it_has_to(tmp_path):
    folder = write_in(tmp_path, jnp.bfloat16)
    nudged = jax.tree.map(lambda x: x * np.float32(1.001), fnllm.load(folder)[1])
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), nudged)
    with engines.make(folder, **engines.SMALL) as engine:
        for new, dtype in (rounded, jnp.bfloat16), (nudged, np.float32), (rounded, np.float32):
            engine.update_params(new)
            assert held(engine)["embedding"].dtype == dtype
            widened = jax.tree.map(np.float32, new)
            with engines.make(folder, weights=widened, **engines.SMALL) as fresh:
                assert bits(engine)["logprobs"] == bits(fresh)["logprobs"]


@pytest.mark.slow
def test_an_update_with_no_room_to_widen_is_refused_and_changes_nothing(tmp_path, monkeypatch):
    folder = write_in(tmp_path, jnp.bfloat16)
    with engines.make(folder, **engines.SMALL) as engine:
        before, full = bits(engine), dataclasses.replace(probe.read(), host_available=1000)
        monkeypatch.setattr(probe, "read", lambda: full)
        with pytest.raises(fnllm.InputError, match="give the weights in bfloat16"):
            engine.update_params(fnllm.load(folder)[1])
        assert bits(engine) == before


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "steps"), [("native", 8), ("portable", 1)])
def test_a_small_model_decodes_in_bursts_unless_they_are_slow_to_compile(tiny, kernels, steps):
    with engines.make(tiny, num_scheduler_steps=None, kernels=kernels, **engines.SMALL) as engine:
        assert engines.runner(engine).config.scheduler.burst == steps


def test_logprobs_take_narrow_weights_as_they_are(tiny):
    model, narrow = fnllm.load(tiny, "bfloat16")
    score = jax.jit(lambda weights: fnllm.logprobs(model, weights, [engines.prompt(9)]))
    np.testing.assert_array_equal(score(narrow), score(jax.tree.map(np.float32, narrow)))
    head = re.findall(r"(\w+)\[320,64\]", score.lower(narrow).compile().as_text())
    assert set(head) == {"bf16"}


@pytest.mark.slow
@pytest.mark.optimized
def test_the_portable_kernels_are_exact_too(granite):
    options, prompts = {"kernels": "portable"}, [engines.prompt(n, n) for n in (3, 40, 21)]
    params = fnllm.SamplingParams(max_tokens=9, seed=0, top_p=0.9, logprobs=2)
    with engines.make(granite, **engines.SMALL | options) as engine:
        assert engine.kernels == "portable"
        engines.Reference(granite, **options).check(*engine.generate(prompts, params))


@pytest.mark.parametrize(
    ("exceptions", "expected"),
    [({}, "bfloat16"), ({"down_proj": np.float32}, None), ({"norm": np.float32}, "bfloat16")],
)
def test_matrices_stay_narrow_only_if_all_of_them_are(tmp_path, exceptions, expected):
    folder = write_in(tmp_path, jnp.bfloat16, **exceptions)
    model, weights = loader.read(folder, np.dtype(np.float32), None, None, widen=False)
    assert (model.matrix_dtype, weights["embedding"].dtype) == (expected, expected or "float32")
    jax.tree.map(
        np.testing.assert_array_equal, jax.tree.map(np.float32, weights), fnllm.load(folder)[1]
    )
