"""Published model shapes, to run with random weights.

As a script, it has transformers write a checkpoint in which every tensor is random.
"""

import json
from pathlib import Path
from typing import Any

from absl import app, flags

SHAPES: dict[str, dict[str, Any]] = {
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
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 500_000.0,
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


def write_config(shape: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    return folder


def main(_: list[str]) -> None:
    import torch
    import transformers

    folder = write_config(flags.FLAGS.shape, Path(flags.FLAGS.folder))
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Gemma adds 1 to its norms' weights. It also scales its embedding up, so with a wider tied head
    # every token would predict itself.
    norm_mean, head_gain = (0, 1) if config.model_type == "gemma3_text" else (1, 3)
    for name, tensor in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(tensor, mean=norm_mean, std=0.2)
        else:  # The head is wider, to spread the logits.
            gain = head_gain if "embed" in name or "lm_head" in name else 1
            torch.nn.init.normal_(tensor, std=gain * tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)


if __name__ == "__main__":
    flags.DEFINE_enum("shape", None, list(SHAPES), "The model to imitate.", required=True)
    flags.DEFINE_string("folder", None, "Where to write it.", required=True)
    app.run(main)
