"""Steps of published shapes lower for Hopper GPUs, through the Pallas kernels alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from experiments import lowering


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
    command = sys.executable, "-m", "experiments.lowering", "--shape=Llama-3.1-70B", "--devices=8"
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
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
