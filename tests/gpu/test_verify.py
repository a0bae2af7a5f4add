"""On a GPU, `verify` finds no difference for any kind of layer, whatever `FNLLM_GPU_TARGET` is."""

import json

import pytest

from experiments.shapes import SHAPES
from fnllm.tools.verify import local
from tests.marks import needs_gpu

pytestmark = [needs_gpu, pytest.mark.slow]

TWO = {"num_hidden_layers": 2, "vocab_size": 4096}
UNTIED = {"tie_word_embeddings": False}  # Or each token predicts itself, and no draft is rejected.
CONFIGS = {
    "dense": SHAPES["Qwen3-0.6B"] | TWO,
    "windows": SHAPES["Gemma-3-1B"] | TWO | UNTIED | {"sliding_window_pattern": 2},
    "hybrid": SHAPES["Qwen3.5-0.8B"] | TWO | UNTIED | {"full_attention_interval": 2},
    "latent": SHAPES["DeepSeek-R1"]
    | TWO
    | {"hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 256}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32, "num_attention_heads": 16},
    "t5": SHAPES["Flan-T5-Base"] | {"num_layers": 1, "num_decoder_layers": 1, "vocab_size": 4096},
    "gemma4": SHAPES["Gemma-4-26B-A4B"] | TWO | UNTIED | {"num_experts": 32},
    "gpt_oss": SHAPES["gpt-oss-20b"] | TWO,
    "nemotron_h": SHAPES["Nemotron-3-Nano-30B-A3B"]
    | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 32, "vocab_size": 4096},
    "int4": SHAPES["Qwen3-0.6B"] | TWO,
    "odd": SHAPES["Qwen3-0.6B"]
    | TWO
    | {"hidden_size": 1000, "intermediate_size": 1376, "head_dim": 80},
}
OPTIONS = {"odd": {"dtype": "float16"}, "int4": {"quantization": "int4"}}


def outcomes(name, folder):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return local.verify(folder, load_format="dummy", kernels="pallas", **OPTIONS.get(name, {}))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_disturbance_leaves_the_bits(tmp_path, name):
    assert {x.verdict for x in outcomes(name, tmp_path)} - {"not applicable"} == {"identical"}
