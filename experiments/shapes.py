"""Published model shapes, to run with random weights.

As a script, it has transformers write a checkpoint in which every tensor is random.
"""

import json
from pathlib import Path
from typing import Any

from absl import app, flags

_GRANITE = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "num_hidden_layers": 40,
    "layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)],
    "mamba_d_state": 128,
    "max_position_embeddings": 131072,
    "position_embedding_type": "nope",
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 10_000_000.0,
    "partial_rotary_factor": 0.25,
}
SHAPES: dict[str, dict[str, Any]] = {
    "DeepSeek-R1": {
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "Flan-T5-Base": {
        "model_type": "t5",
        "vocab_size": 32128,
        "d_model": 768,
        "d_ff": 2048,
        "d_kv": 64,
        "num_heads": 12,
        "num_layers": 12,
        "num_decoder_layers": 12,
        "n_positions": 512,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "decoder_start_token_id": 0,
    },
    "Gemma-2-2B": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "tie_word_embeddings": True,
    },
    "Gemma-4-26B-A4B": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "num_hidden_layers": 30,  # The last is always global.
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262144,
    },
    "GPT-2": {"model_type": "gpt2", "n_layer": 12},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "Granite-4.0-H-Micro": {
        **_GRANITE,
        "hidden_size": 2048,
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "mamba_n_heads": 64,
        "attention_multiplier": 0.015625,
        "logits_scaling": 8,
    },
    "Granite-4.0-H-Tiny": {
        **_GRANITE,
        "hidden_size": 1536,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "attention_multiplier": 0.0078125,
        "logits_scaling": 6,
    },
    "Kimi-Linear-48B-A3B": {
        "model_type": "kimi_linear",
        "vocab_size": 163840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "moe_intermediate_size": 1024,
        "num_hidden_layers": 27,
        "layer_types": [
            "full_attention" if i % 4 == 3 or i == 26 else "linear_attention" for i in range(27)
        ],
        "first_k_dense_replace": 1,
        "num_attention_heads": 32,
        "linear_num_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "kv_lora_rank": 512,
        "max_position_embeddings": 1048576,
    },
    "Llama-3.1-70B": {
        **_LLAMA,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    "Llama-3.1-8B": {
        **_LLAMA,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "Llama-3.2-1B": {
        **_LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
    "Nemotron-3-Nano-30B-A3B": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262144,
    },
    "Pythia-14m": {
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
    },
    "Qwen2.5-1.5B": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": True,
    },
    "Qwen2.5-7B": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": False,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": True,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": False,
    },
    "Qwen3.5-0.8B": {
        **_QWEN3_5,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-9B": {
        **_QWEN3_5,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "Qwen3.5-35B-A3B": {
        **_QWEN3_5,
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "max_position_embeddings": 8192,
        "rope_theta": 100_000.0,
        "tie_word_embeddings": True,
    },
}


def write_config(shape: str, folder: Path, layers: int | None = None) -> Path:
    """With `layers`, the model ends after so many."""
    config = dict(SHAPES[shape])
    for depth in config.keys() & {
        "num_hidden_layers",
        "n_layer",
        "num_layers",
        "num_decoder_layers",
    }:
        config[depth] = layers or config[depth]
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    if layers and "hybrid_override_pattern" in config:  # One layer must have attention.
        config["hybrid_override_pattern"] = "ME" * (layers - 1) + "*E"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def distribution(config: Any, name: str, inputs: int) -> tuple[float, float]:
    """The mean and deviation of a tensor's elements."""
    family = config.model_type
    # With these rates and steps a state lasts from a few tokens to a thousand.
    vectors = {"A_log": (0, 0.8), "dt_bias": (-4.5, 1.2), "D": (1, 0.2)}
    if own := vectors.get(name.rpartition(".")[2]):
        return own
    if family in ("granitemoehybrid", "gemma4_text") and name == "model.norm.weight":
        # Mixed signs keep a token from predicting itself through the tied head.
        return 0, getattr(config, "logits_scaling", 3)
    if ("norm" in name or "ln_" in name or name.endswith("scale")) and "bias" not in name:
        adds_one = family.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        return 1 - adds_one, 0.2
    # The head is wider, to spread the logits. Gemma scales its embedding up, so with a wider tied
    # head every token would predict itself.
    is_wide = ("embed" in name or "lm_head" in name) and not family.startswith("gemma")
    return 0, (3 if is_wide else 1) * inputs**-0.5


def main(_: list[str]) -> None:
    import torch
    import transformers

    folder = write_config(flags.FLAGS.shape, Path(flags.FLAGS.folder), flags.FLAGS.layers)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.named_parameters():
        torch.nn.init.normal_(tensor, *distribution(config, name, tensor.shape[-1]))
    model.save_pretrained(folder)


if __name__ == "__main__":
    flags.DEFINE_enum("shape", None, list(SHAPES), "The model to imitate.", required=True)
    flags.DEFINE_string("folder", None, "Where to write it.", required=True)
    flags.DEFINE_integer("layers", None, "Keep only the first so many.", lower_bound=1)
    app.run(main)
