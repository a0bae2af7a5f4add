"""A small random checkpoint of each family, written by transformers, against it in float32."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from fnllm.models.checkpoint import loader
from tests import adapters, checkpoints, engines
from tests.models import passes
from tests.models.test_transformers import FULL, IDS, SLIDING, logprobs, small_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oracle

from tests.models.test_hybrids import QWEN, slowed  # noqa: E402  Its names exist only with torch.

IDS_IN_VOCAB = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOWS = {"sliding_window": 40, "layer_types": [SLIDING, FULL]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
MHA = {"num_key_value_heads": 6}
ROUTED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
ROUTED |= {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
GEMMA4 = {
    "sliding_window": 40,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
NEMOTRON = ROUTED | {
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "moe_shared_expert_intermediate_size": 40,
}
# The model_type, the fields that differ from `small_config`'s, and those of RoPE.
CASES = {
    "gpt2": ("gpt2", MHA | {"scale_attn_by_inverse_layer_idx": True}, {}),
    "gpt_neox": ("gpt_neox", MHA, {"partial_rotary_factor": 0.25}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, {}),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo3", WINDOWS | {"rope_parameters": None, "rope_scaling": YARN}, {}),
    "gemma2": (
        "gemma2",
        WINDOWS | {"head_dim": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
        {},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | WINDOWS
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 3}
        | {"enable_moe_block": True, "num_experts": 9, "top_k_experts": 3}
        | {"moe_intermediate_size": 24, "hidden_size_per_layer_input": 0},
        {},
    ),
    "gemma4 with shared KV": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": checkpoints.VOCAB},
        {},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | WINDOWS | {"attention_k_eq_v": True}, {}),
    "gpt_oss": (
        "gpt_oss",
        WINDOWS | {"head_dim": 16, "num_local_experts": 9, "num_experts_per_tok": 3},
        YARN | {"truncate": False},
    ),
    "glm4_moe": (
        "glm4_moe",
        ROUTED | {"use_qk_norm": True, "attention_bias": True},
        {"partial_rotary_factor": 0.5},
    ),
    "mixtral": ("mixtral", {"sliding_window": 40}, {}),
    "ministral3": (
        "ministral3",
        {"head_dim": 16},
        YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    ),
    "qwen3_next": (
        "qwen3_next",
        QWEN
        | {"num_experts": 9, "num_experts_per_tok": 3, "mlp_only_layers": [1]}
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 36},
        {"partial_rotary_factor": 0.25},
    ),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M*EM-", "num_hidden_layers": 5},
        {},
    ),
    "nemotron_h with latent experts": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "*E", "moe_latent_size": 40, "mlp_bias": True},
        {},
    ),
}
_GAINS = "norm", "ln_", "scale", "scalar"


def config_of(case, **changes):
    family, fields, rope = CASES[case]
    return small_config(family, IDS_IN_VOCAB | fields | changes, rope)


def random_model(config):
    """Every weight is random, the learnt buffers too."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    adds_one = config.model_type in ("gemma2", "qwen3_next")
    for name, tensor in model.state_dict().items():
        is_gain = any(x in name for x in _GAINS) and not name.endswith("bias")
        is_gain &= not adds_one or "linear_attn" in name
        torch.nn.init.normal_(tensor, mean=float(is_gain), std=0.2)
    return slowed(model).eval()


def from_folder(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("case", CASES)
def test_it_loads_and_saves(tmp_path, case):
    theirs = random_model(config_of(case))
    theirs.save_pretrained(tmp_path / "theirs")
    expected, loaded = logprobs(theirs, IDS), fnllm.load(tmp_path / "theirs", "float32")
    np.testing.assert_allclose(passes.logprobs(*loaded, IDS), expected, atol=1e-3, rtol=0)

    fnllm.save(tmp_path / "ours", *loaded)
    saved = logprobs(from_folder(tmp_path / "ours"), IDS)
    np.testing.assert_allclose(saved, expected, atol=1e-5, rtol=0)


def test_nemotrons_embedding_as_earlier_transformers_saved_it(tmp_path):
    random_model(config_of("nemotron_h with latent experts")).save_pretrained(tmp_path)
    expected = fnllm.load(tmp_path)[1]["embedding"]
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, file)
    np.testing.assert_array_equal(fnllm.load(tmp_path)[1]["embedding"], expected)


def test_an_adapter_may_have_the_projections_that_shared_kv_leaves_unused(tmp_path):
    config_of("gemma4 with shared KV").save_pretrained(tmp_path / "shared")
    config_of("gemma4 with shared KV", num_kv_shared_layers=0).save_pretrained(tmp_path / "own")
    folder = adapters.write(tmp_path / "adapter", tmp_path / "own", targets=["k_proj"])
    adapter = fnllm.load_adapter(folder, loader.read_model(tmp_path / "shared"))
    assert sorted(adapter) == [f"layers.{i}.self_attn.k_proj" for i in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["olmo3", "gemma4 with shared KV", "nemotron_h"])
def test_four_devices_compute_what_transformers_does(tmp_path, case):
    theirs = random_model(config_of(case))
    theirs.save_pretrained(tmp_path)
    found = passes.logprobs(*fnllm.load(tmp_path, "float32", mesh=engines.mesh(4)), IDS)
    np.testing.assert_allclose(found, logprobs(theirs, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention must be"),
        ("gpt2", {"num_key_value_heads": 2}, "num_key_value_heads must be"),
        ("gpt_neox", {"num_key_value_heads": 2}, "num_key_value_heads must be"),
        ("mixtral", WINDOWS, "sliding_window in all layers"),
        ("ministral3", WINDOWS, "sliding_window in all layers"),
        ("gemma4 with experts", {"use_bidirectional_attention": "all"}, "use_bidirectional"),
        ("gemma4 with experts", {"num_kv_shared_layers": 1}, "no layer of type 'full_attention'"),
        ("nemotron_h", {"hybrid_override_pattern": "M*E-M"}, "layer 3 is of type 'mlp'"),
        ("nemotron_h", {"time_step_limit": [0.0, 1.0]}, "a limit on the time step"),
        ("olmo2", {"rms_norm_eps": 0.0}, "rms_norm_eps must be"),
    ],
)
def test_what_the_layers_cannot_compute_is_refused(tmp_path, case, changes, message):
    (tmp_path / "config.json").write_text(config_of(case, **changes).to_json_string())
    with pytest.raises(fnllm.InputError, match=message):
        loader.read_model(tmp_path)
