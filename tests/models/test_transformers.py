"""Logprobs against transformers' in float32."""

import copy
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from tests import checkpoints, engines
from tests.models import passes

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oracle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = engines.prompt(200)
SIZES = {
    "vocab_size": checkpoints.VOCAB,
    "hidden_size": 96,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 64}
CASES = {
    "llama": ("llama", {"tie_word_embeddings": True}, {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, {}),
    "llama3": (
        "llama",
        {},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ),
    "linear": ("llama", {}, {"rope_type": "linear", "factor": 4.0}),
    "mistral without a window": ("mistral", {"sliding_window": None}, {}),
    "qwen2": ("qwen2", {}, {}),
    "yarn": ("qwen2", {}, {"rope_type": "yarn", **ORIGINAL}),
    "tuned yarn": (
        "qwen2",
        {},
        {
            "rope_type": "yarn",
            "beta_fast": 8.0,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            **ORIGINAL,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {}),
    "qwen3 with biases": ("qwen3", {"head_dim": 32, "attention_bias": True}, {}),
}

WINDOW = 40
SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    },
}
WINDOWED = {
    "gemma3_text": GEMMA,
    "mistral": {"head_dim": 32},
    "ministral": {"head_dim": 16, "layer_types": [FULL, SLIDING]},
    "qwen2": QWEN_WINDOW,
    "qwen3": {"head_dim": 32, **QWEN_WINDOW},
}


def small_config(family, fields, rope):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | rope}
    return transformers.AutoConfig.for_model(
        family,
        **copy.deepcopy(SIZES | rope | fields),
    )


def random_model(family, fields, rope):
    return randomized(small_config(family, fields, rope))


def randomized(config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        adds_one = config.model_type.startswith(("gemma", "qwen3_5")) and "linear_attn" not in name
        is_gain = "norm" in name and not adds_one
        torch.nn.init.normal_(tensor, mean=float(is_gain), std=0.2)
    return model


def logprobs(model, ids):
    with torch.no_grad():
        every = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return every[range(len(ids) - 1), ids[1:]].numpy()


def score(folder):
    return passes.logprobs(*fnllm.load(folder, "float32"), IDS)


@pytest.mark.parametrize("case", CASES)
def test_small_random_checkpoints(tmp_path, case):
    family, fields, rope = CASES[case]
    model = random_model(family, fields, rope)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    expected = logprobs(model, IDS)
    np.testing.assert_allclose(score(tmp_path), expected, atol=1e-3, rtol=0)

    wrong = {} if rope else {"rope_theta": 600.0}
    assert np.abs(logprobs(random_model(family, fields, wrong), IDS) - expected).max() > 0.1


@pytest.mark.parametrize("family", WINDOWED)
def test_sequences_five_windows_long(tmp_path, family):
    def model(window):
        return random_model(family, WINDOWED[family] | {"sliding_window": window}, {})

    model(WINDOW).save_pretrained(tmp_path)
    expected = logprobs(model(WINDOW), IDS)
    np.testing.assert_allclose(score(tmp_path), expected, atol=1e-3, rtol=0)
    for wrong in WINDOW - 1, WINDOW + 1:
        assert np.abs(logprobs(model(wrong), IDS) - expected).max() > 0.1


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma(tmp_path, prefix):
    text = small_config("gemma3_text", GEMMA | {"sliding_window": WINDOW}, {})
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = randomized(config)
    model.save_pretrained(tmp_path)
    file, decoder = tmp_path / "model.safetensors", r"^(model\.)?language_model\.(model\.)?"
    tensors = {re.sub(decoder, prefix, name): x for name, x in load_file(file).items()}
    assert f"{prefix}norm.weight" in tensors and any("vision_tower" in name for name in tensors)
    save_file(tensors, file)
    np.testing.assert_allclose(score(tmp_path), logprobs(model, IDS), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_gemma_with_an_old_config_and_its_own_head(tmp_path):
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    checkpoints.write(tmp_path, scaling, model_type="gemma3_text")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_allclose(score(tmp_path), logprobs(model, IDS), atol=1e-3, rtol=0)


def test_a_stored_head_beats_the_tie_as_it_does_in_transformers(tmp_path):
    checkpoints.write(tmp_path, {"tie_word_embeddings": True})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_allclose(score(tmp_path), logprobs(model, IDS), atol=1e-3, rtol=0)


@pytest.mark.optimized
def test_smollm2_chats_as_it_does_in_transformers():
    messages = [{"role": "user", "content": "Explain in 3 steps why the sky is blue. 天空 🙂"}]
    with fnllm.Engine(SMOL, dtype="float32") as engine:
        [out] = engine.chat(messages, fnllm.SamplingParams(max_tokens=48, temperature=0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0].tolist()
    assert out.prompt_token_ids + out.token_ids == ids
    assert out.text == tokenizer.decode(out.token_ids, skip_special_tokens=True)
    expected = logprobs(model, ids)[len(out.prompt_token_ids) - 1 :]
    np.testing.assert_allclose(out.logprobs, expected, atol=1e-3, rtol=0)
