"""Two pipeline stages, in two processes on one GPU, have the bits of one device."""

import json

import pytest

from experiments.shapes import SHAPES
from tests.marks import needs_gpu
from tests.pipeline import processes

pytestmark = [needs_gpu, pytest.mark.slow]

# A tied head would make each token predict itself.
FOUR = {"num_hidden_layers": 4, "vocab_size": 4096, "tie_word_embeddings": False}
CONFIGS = {
    "dense": SHAPES["Qwen3-0.6B"] | FOUR,
    "hybrid": SHAPES["Qwen3.5-0.8B"] | FOUR | {"full_attention_interval": 4},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_two_processes_have_the_bits_of_one_device(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    # Few sizes of step, since three processes compile them.
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 32}
    processes.check_against_one_device(tmp_path, load_format="dummy", kernels="auto", **sizes)
