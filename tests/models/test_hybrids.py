"""Hybrid models against transformers in float32."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from tests.models import passes
from tests.models.test_transformers import IDS, logprobs, randomized, score, small_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oracle

RECURRENT, FULL = "linear_attention", "full_attention"
GRANITE = {
    "layer_types": [RECURRENT, FULL],
    "num_local_experts": 0,
    "shared_intermediate_size": 80,
    "mamba_n_heads": 6,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
    "attention_multiplier": 0.1,
}
MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 0.6}
QWEN = {
    "layer_types": [RECURRENT, FULL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
CASES = {
    "granite": (
        "granitemoehybrid",
        GRANITE | MULTIPLIERS | {"position_embedding_type": "nope", "tie_word_embeddings": True},
        {},
    ),
    "granite with groups, biases and rope": (
        "granitemoehybrid",
        GRANITE
        | {"mamba_n_groups": 3, "mamba_d_conv": 3, "position_embedding_type": "rope"}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True},
        {},
    ),
    "granite with only attention": (
        "granitemoehybrid",
        GRANITE | MULTIPLIERS | {"layer_types": [FULL, FULL], "position_embedding_type": "rope"},
        {},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN, MROPE),
    "qwen3.5 with biases and yarn": (
        "qwen3_5_text",
        QWEN | {"attention_bias": True, "linear_num_key_heads": 6, "tie_word_embeddings": True},
        YARN | {"partial_rotary_factor": 0.5},
    ),
}
THROUGH_THE_ENGINE = "granite", "qwen3.5"  # Each layout compiles a scheduler of its own.


def slowed(model):
    """Spreads the rates, so that some heads remember the whole sequence."""
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(tensor, -6, 1)
    return model


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_small_random_checkpoints(tmp_path, case):
    model = slowed(randomized(small_config(*CASES[case])))
    model.save_pretrained(tmp_path)
    if case in THROUGH_THE_ENGINE:
        actual = score(tmp_path)
    else:
        actual = passes.logprobs(*fnllm.load(tmp_path, "float32"), IDS)
    assert_matches(actual, logprobs(model, IDS))


def test_multimodal_qwen_as_it_is_published(tmp_path):
    text = small_config("qwen3_5_text", QWEN | {"tie_word_embeddings": True}, MROPE)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 96, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    model = slowed(randomized(config, transformers.AutoModelForImageTextToText))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.linear_attn.A_log" in tensors
    assert any(name.startswith("model.visual.") for name in tensors)
    tensors["mtp.layers.0.input_layernorm.weight"] = np.ones(96, "f")
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(tensors, tmp_path / shard, {"format": "pt"})
    (tmp_path / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_matches(score(tmp_path), logprobs(model, IDS))
