"""FP8 weights and an FP8 KV cache in the Engine, and in what shares its options."""

import json

import jax
import numpy as np
import pytest

import fnllm
from fnllm import cli, identity, step
from fnllm.models.weight_formats import is_quantized
from fnllm_kernels import dequantize
from tests import adapters, engines, meshes, workers
from tests.engine.test_weight_updates import nudged, unversioned
from tests.engines import bits, greedy, prompt
from tests.models import passes
from tests.tools.test_simulate import CROWDED

pytestmark = pytest.mark.slow

WEIGHTS, KV = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
BOTH = WEIGHTS | KV
STEM, PARAMS = prompt(40), greedy(8, temperature=0.8, logprobs=2)


def start(folder, **changes):
    return engines.make(folder, **engines.SMALL | changes)


def sample(engine, **more):
    with engine:
        return unversioned(engine.generate([STEM], PARAMS, **more)[0])


def rounded(folder):
    """A checkpoint's weights as FP8 leaves them, in the engine's dtype."""
    weights = fnllm.load(folder, quantization="fp8")[1]
    dtype = weights["embedding"].dtype
    return jax.tree.map(lambda x: dequantize(x, dtype), weights, is_leaf=is_quantized)


def test_a_crowd_is_exact_and_takes_the_memory_that_was_planned(tiny):
    requests = [(STEM, PARAMS), (STEM[:21] + prompt(9, 1), PARAMS), (prompt(3, 2), PARAMS)] * 2
    with start(tiny, **BOTH) as engine:
        outs = engine.generate(*zip(*requests, strict=True))
        assert any(x.cached_tokens % engines.PAGE for x in outs)
        assert any(x.steps > 1 for x in engine.decisions)
        runner, planned = engines.runner(engine), engine.sizing.device_bytes
        assert runner.device.arena.size == runner.device.arena.nbytes == planned["arena"]
        assert sum(x.nbytes for x in jax.tree.leaves(runner.weights)) == planned["weights"]
        assert is_quantized(runner.weights["head"])
    for out, (ids, params) in zip(outs, requests, strict=True):
        with start(tiny, **BOTH) as alone:
            assert bits(out) == bits(alone.generate([ids], params)[0])


def test_an_update_and_weights_in_memory_are_quantised_as_a_checkpoint_is(tiny, tmp_path):
    model, weights = fnllm.load(tiny, "float32")
    fnllm.save(tmp_path, model, new := nudged(weights))
    updated = start(tiny, **BOTH)
    updated.update_params(new)
    expected = sample(start(tmp_path, **BOTH))
    assert sample(updated) == expected != sample(start(tiny, **BOTH))
    assert sample(start(tiny, weights=new, **BOTH)) == expected


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "t5"])
def test_an_fp8_cache_is_refused_where_the_arena_holds_more(checkpoint_of, model_type):
    with pytest.raises(fnllm.InputError, match="kv_cache_dtype fp8 is not supported"):
        fnllm.Engine(checkpoint_of(model_type), **KV)


def test_other_formats_and_quantised_weights_out_of_place_are_refused(tiny, tmp_path):
    for name in BOTH:
        with pytest.raises(fnllm.InputError, match=f"{name} must be one of"):
            fnllm.Engine(tiny, **{name: "int3"})
    model, weights = fnllm.load(tiny, **WEIGHTS)
    for use in (
        lambda: fnllm.Engine(model, weights=weights, **WEIGHTS),
        lambda: fnllm.save(tmp_path, model, weights),
        lambda: fnllm.logprobs(model, weights, [STEM]),
    ):
        with pytest.raises(fnllm.InputError, match=r"serve fnllm\.step alone"):
            use()


def test_a_plan_counts_the_bytes(tiny, capsys):
    def plan(*flags):
        sizes = "--dtype=bfloat16", "--kv_cache_memory_bytes=3MiB"
        assert cli.main(["plan", f"--model={tiny}", "--json", *sizes, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    wide, narrow = plan(), plan("--quantization=fp8", "--kv-cache-dtype=fp8")
    assert narrow.items() >= BOTH.items() and narrow["pages"] == [2 * wide["pages"][0]]
    assert 0.5 < narrow["device_bytes"]["weights"] / wide["device_bytes"]["weights"] < 0.6


def test_workers_that_differ_in_either_option_are_told_apart(tiny):
    def of(quantization=None, **options):
        model, weights = fnllm.load(tiny, quantization=quantization)
        config = step.configure(model, weights, max_model_len=64, max_num_seqs=1, **options)
        return identity.of_model(config.device, identity.of_weights(config.device, weights))

    for name, value in BOTH.items():
        assert f"differs in {name}" in identity.mismatch(of(), of(**{name: value}))


@pytest.mark.parametrize("model_type", ["qwen3", "t5"])
def test_fp8_weights_give_the_bits_of_a_wide_engine_on_the_rounded_weights(
    checkpoint_of, model_type
):
    folder, sizes = checkpoint_of(model_type), engines.SMALL
    narrow = sample(engines.make(folder, **sizes, **WEIGHTS))
    assert narrow == sample(engines.make(folder, **sizes, weights=rounded(folder)))
    assert narrow != sample(engines.make(folder, **sizes))


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "kimi_linear"])
@pytest.mark.optimized
def test_recurrent_latent_and_expert_layers_give_those_bits_too(checkpoint_of, model_type):
    model, weights = fnllm.load(folder := checkpoint_of(model_type), **WEIGHTS)
    narrow = passes.logprobs(model, weights, STEM).tolist()
    assert narrow == passes.logprobs(model, rounded(folder), STEM).tolist()
    assert narrow != passes.logprobs(*fnllm.load(folder), STEM).tolist()


def test_an_adapter_a_draft_model_and_a_trace(tiny, tmp_path):
    adapter = adapters.write(tmp_path / "adapter", tiny)
    sizes = workers.SIZES | KV | {"draft_model": tiny}
    engine = engines.make(tiny, **sizes, **WEIGHTS, trace=tmp_path / "trace")
    assert is_quantized(engines.runner(engine).weights["draft"]["head"])
    adapted = sample(engine, adapter=adapter)
    wide = engines.make(tiny, **engines.SMALL, **KV, max_loras=1, weights=rounded(tiny))
    assert adapted == sample(wide, adapter=adapter)
    assert fnllm.replay(tmp_path / "trace", with_model=True).ok


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")
def test_an_update_on_a_mesh_is_quantised_as_a_checkpoint_is(checkpoint_of):
    folder = checkpoint_of(meshes.MODEL_TYPE)
    with meshes.start(folder, tensor_parallel_size=2, **BOTH) as engine:
        loaded, weights = jax.device_get(engines.runner(engine).weights), fnllm.load(folder)[1]
        engine.update_params(nudged(weights))
        assert not jax.tree.all(
            jax.tree.map(np.array_equal, engines.runner(engine).weights, loaded)
        )
        engine.update_params(weights)
        assert jax.tree.all(jax.tree.map(np.array_equal, engines.runner(engine).weights, loaded))


def test_a_simulation_reads_fewer_bytes_and_fits_a_trace(tiny, tmp_path):
    def rank(**options):
        return fnllm.simulate(tiny, CROWDED, **options).summary()["rank"]

    wide, narrow = rank(), rank(**BOTH)
    assert narrow["kv_bytes_per_token"] == wide["kv_bytes_per_token"] / 2
    assert narrow["costs"]["weights"] == pytest.approx(wide["costs"]["weights"] / 2)
    with engines.make(tiny, **BOTH, trace=tmp_path / "trace") as engine:
        fnllm.run_workload(engine, CROWDED)
    assert rank(fit=tmp_path / "trace").items() >= BOTH.items()
    with pytest.raises(fnllm.InputError, match="no other kv_cache_dtype"):
        rank(fit=tmp_path / "trace", kv_cache_dtype="auto")
