"""Steps of published shapes lower for GPUs, through the Pallas kernels alone."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from experiments import lowering, shapes
from experiments.benchmark.end_to_end.quantized import MXFP4
from fnllm_kernels import gpu_target
from tests.marks import builds_mma


def from_script(*flags):
    command = sys.executable, "-m", "experiments.lowering", *flags
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.slow
def test_a_layer_of_the_70b_shape_lowers_for_four_gpus():
    found = lowering.lower("Llama-3.1-70B", devices=4, tokens=256, layers=1)
    assert found["devices"] == 4
    assert found.keys() == {
        "devices",
        "weight_bytes_each",
        "mosaic_gpu",
        "all_gather",
        "all_to_all",
    }


@pytest.mark.slow
def test_the_70b_shape_lowers_for_eight_gpus():
    found = from_script("--shape=Llama-3.1-70B", "--devices=8")
    assert found.pop("devices") == 8
    assert found.pop("weight_bytes_each") == pytest.approx(2 * 70.55e9 / 8, rel=1e-3)
    # A reduction would have an order of its own, and a `dot_general` would be no kernel of ours.
    assert found.keys() == {"mosaic_gpu", "all_gather", "all_to_all"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", ["DeepSeek-R1", "Granite-4.0-H-Tiny", "Kimi-Linear-48B-A3B", "Qwen3.5-35B-A3B"]
)
def test_shares_of_experts_and_latents_suit_the_kernels(shape):
    found = lowering.lower(shape, devices=4, tokens=8, layers=6)
    assert found.keys() == {"devices", "weight_bytes_each", "mosaic_gpu", "all_gather"}


@pytest.mark.slow
def test_a_config_lowers_with_its_weights_as_they_are_stored(tmp_path):
    config = shapes.SHAPES["gpt-oss-20b"] | MXFP4 | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = lowering.lower(tmp_path, devices=1, tokens=64)
    assert "dot_general" not in found
    assert found["weight_bytes_each"] == pytest.approx(3.32e9, rel=0.01)  # 5.6e9 in bfloat16.


@builds_mma
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs ptxas")
@pytest.mark.parametrize(
    "flags",
    [
        "--gpu=sm_80 --shape=Gemma-3-1B --layers=1 --kv_cache_dtype=fp8 --quantization=int8",
        "--gpu=sm_89 --shape=Kimi-Linear-48B-A3B --layers=4",
        "--gpu=sm_100 --shape=Qwen3-30B-A3B --layers=1",
        "--gpu=sm_120 --shape=Llama-3.1-8B --layers=1",
    ],
)
def test_a_step_fits_and_assembles_for_other_gpus(flags):
    found = from_script(*flags.split(), "--assemble")  # Mosaic assembles for one GPU in a process.
    assert found.keys() == {"devices", "weight_bytes_each", "mosaic_gpu"}


@builds_mma
def test_a_kernel_that_needs_too_much_shared_memory_does_not_lower(monkeypatch):
    monkeypatch.setattr(gpu_target, "current", lambda: gpu_target.GPUS["sm_80"])
    with pytest.raises(ValueError, match=f"exceeds available shared memory.*{99 * 1024}"):
        lowering.lower("Llama-3.2-1B", 1, 256, 1, "sm_89")
