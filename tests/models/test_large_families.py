"""Models with experts or latent attention against transformers in float32."""

import json
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from tests.models import passes
from tests.models.test_transformers import IDS, logprobs, randomized, small_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oracle

from tests.models.test_hybrids import (  # noqa: E402  Its names exist only with torch.
    GRANITE,
    MROPE,
    MULTIPLIERS,
    QWEN,
    assert_matches,
    slowed,
)

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
LATENT = EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
}
DEEPSEEK = LATENT | {"q_lora_rank": 28, "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
# In the words of the published config.
KIMI = {name: x for name, x in LATENT.items() if name != "num_experts_per_tok"} | {
    "num_hidden_layers": 3,
    "num_experts": 10,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
    "moe_renormalize": True,
    "mla_use_nope": True,
    "pad_token_id": 0,
    "linear_attn_config": {
        "kda_layers": [1, 2],
        "full_attn_layers": [3],
        "head_dim": 16,
        "num_heads": 3,
        "short_conv_kernel_size": 3,
    },
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
QWEN3_5 = QWEN | EXPERTS | {"num_experts": 64, "shared_expert_intermediate_size": 36}
CASES = {
    "qwen3": ("qwen3_moe", EXPERTS | {"num_experts": 10, "norm_topk_prob": True}, {}),
    "qwen3 with dense layers and raw weights": (
        "qwen3_moe",
        EXPERTS
        | {"num_experts": 7, "num_hidden_layers": 4, "head_dim": 32}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
        {},
    ),
    "deepseek": ("deepseek_v3", DEEPSEEK, YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}),
    "deepseek with whole queries, biases and halves": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False}
        | {"norm_topk_prob": False, "n_shared_experts": 2, "rms_norm_eps": 0.1},
        {},
    ),
    "kimi": ("kimi_linear", KIMI, {}),
    "qwen3.5": ("qwen3_5_moe_text", QWEN3_5, MROPE),
    "granite": (
        "granitemoehybrid",
        GRANITE | MULTIPLIERS | {"num_local_experts": 9, "num_experts_per_tok": 4},
        {},
    ),
}


def random_model(case):
    model = slowed(randomized(small_config(*CASES[case])))
    for name, tensor in model.named_buffers():
        if name.endswith("correction_bias"):
            torch.nn.init.normal_(tensor, std=0.2)
    return model


def ours(folder):
    return passes.logprobs(*fnllm.load(folder, "float32"), IDS)


@pytest.mark.parametrize("case", CASES)
def test_small_random_checkpoints_load_and_save(tmp_path, case):
    model = random_model(case)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_matches(ours(tmp_path), expected := logprobs(model, IDS))

    fnllm.save(tmp_path / "saved", *fnllm.load(tmp_path, "float32"))
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(logprobs(again, IDS), expected, atol=1e-5, rtol=0)


def test_kimis_recurrence_matches_the_one_that_goes_token_by_token(tmp_path):
    model, kimi = random_model("kimi"), transformers.models.kimi_linear.modeling_kimi_linear
    model.save_pretrained(tmp_path)
    by_token = mock.Mock(wraps=kimi.recurrent_kimi_delta_attention)
    with mock.patch.object(kimi, "chunk_kimi_delta_attention", by_token):
        assert_matches(ours(tmp_path), logprobs(model, IDS))
    assert by_token.called


def test_multimodal_qwen_with_its_experts_in_two_tensors(tmp_path):
    model = random_model("qwen3.5")
    config = {"model_type": "qwen3_5_moe", "text_config": model.config.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    own = model.state_dict().items()
    tensors = {x.replace("model.", "model.language_model."): y.numpy() for x, y in own}
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (64, 48, 96)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(ours(tmp_path), logprobs(model, IDS))


def quantise(folder, block):
    """Rewrites the layers' projections in FP8, and returns the values that they then stand for."""
    from safetensors import torch as files

    tensors = files.load_file(folder / "model.safetensors")
    meant = dict(tensors)
    for name in [x for x in tensors if "_proj" in x and x.endswith(".weight")]:
        (rows, columns), (height, width) = tensors[name].shape, block
        scales = 0.01 + 0.1 * torch.rand(-(-rows // height), -(-columns // width))
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        tensors[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"], meant[name] = scales, tensors[name].float() * each
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config["quantization_config"] = scheme | {"weight_block_size": list(block)}
    (folder / "config.json").write_text(json.dumps(config))
    return {name: x.numpy() for name, x in meant.items()}


def test_block_fp8_is_read_as_transformers_reads_it(tmp_path):
    pytest.importorskip("accelerate")
    random_model("qwen3").save_pretrained(tmp_path)
    quantise(tmp_path, (8, 4))
    dequantise = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=dequantise
    )
    assert_matches(ours(tmp_path), logprobs(theirs, IDS))


def test_deepseek_as_it_is_published(tmp_path):
    """In blocks that overhang the matrices, and with a further layer to predict a second token."""
    random_model("deepseek").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    further = {x.replace("layers.1.", "layers.2."): y for x, y in tensors.items() if ".1." in x}
    further["model.layers.2.eh_proj.weight"] = np.ones((96, 192), "f")
    save_file(tensors | further, tmp_path / "model.safetensors")
    meant = quantise(tmp_path, (32, 64))

    fnllm.save(tmp_path / "saved", *fnllm.load(tmp_path, "float32"))
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert saved.keys() == tensors.keys()
    for name, tensor in saved.items():
        np.testing.assert_array_equal(tensor, meant[name])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_matches(ours(tmp_path), logprobs(theirs, IDS))
