"""Small random checkpoints in Hugging Face's format, written without torch."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

BOS, EOS, VOCAB = 1, 2, 300
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'ghost' %}{{ raise_exception('no ghosts') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ name | default('assistant') }}:{% endif %}"
)
# The widths are the smallest that the Pallas kernels take, so the tests also run on a GPU.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}

# Sliding, sliding, full. The head stays untied, or greedy decoding would repeat the last token.
GEMMA = CONFIG | {
    "model_type": "gemma3_text",
    "sliding_window": 40,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 1000.0,
    "query_pre_attn_scalar": 48,
}

# Recurrent, attention, recurrent.
QWEN3_5 = CONFIG | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 32,
}
GRANITE = CONFIG | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 4,
    "mamba_d_state": 128,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.9,
}
CONFIGS = {config["model_type"]: config for config in (CONFIG, GEMMA, QWEN3_5, GRANITE)}

NORMS = {"input_layernorm.weight": (64,), "post_attention_layernorm.weight": (64,)}
QK_NORMS = {"self_attn.q_norm.weight": (64,), "self_attn.k_norm.weight": (64,)}
POST_NORMS = {"pre_feedforward_layernorm.weight": (64,), "post_feedforward_layernorm.weight": (64,)}
ATTENTION = {
    "self_attn.q_proj.weight": (128, 64),
    "self_attn.k_proj.weight": (64, 64),
    "self_attn.v_proj.weight": (64, 64),
    "self_attn.o_proj.weight": (64, 128),
}
GATED_ATTENTION = QK_NORMS | ATTENTION | {"self_attn.q_proj.weight": (256, 64)}
MLP = {
    "mlp.gate_proj.weight": (128, 64),
    "mlp.up_proj.weight": (128, 64),
    "mlp.down_proj.weight": (64, 128),
}
SHARED_MLP = {
    "shared_mlp.input_linear.weight": (256, 64),
    "shared_mlp.output_linear.weight": (64, 128),
}
DELTA_NET = {
    "linear_attn.in_proj_qkv.weight": (640, 64),
    "linear_attn.in_proj_z.weight": (128, 64),
    "linear_attn.in_proj_a.weight": (4, 64),
    "linear_attn.in_proj_b.weight": (4, 64),
    "linear_attn.conv1d.weight": (640, 1, 4),
    "linear_attn.A_log": (4,),
    "linear_attn.dt_bias": (4,),
    "linear_attn.norm.weight": (32,),
    "linear_attn.out_proj.weight": (64, 128),
}
MAMBA = {
    "mamba.in_proj.weight": (516, 64),
    "mamba.conv1d.weight": (384, 1, 4),
    "mamba.conv1d.bias": (384,),
    "mamba.A_log": (4,),
    "mamba.dt_bias": (4,),
    "mamba.D": (4,),
    "mamba.norm.weight": (128,),
    "mamba.out_proj.weight": (64, 128),
}
LAYERS = {
    "qwen3": [NORMS | QK_NORMS | ATTENTION | MLP] * 3,
    "gemma3_text": [NORMS | QK_NORMS | ATTENTION | MLP | POST_NORMS] * 3,
    "qwen3_5_text": [NORMS | mixer | MLP for mixer in (DELTA_NET, GATED_ATTENTION, DELTA_NET)],
    "granitemoehybrid": [NORMS | mixer | SHARED_MLP for mixer in (MAMBA, ATTENTION, MAMBA)],
}
# Vectors that are not around the norms' mean. The rates are so slow that a state lasts for hundreds
# of tokens.
MEANS = {"A_log": -6.5, "dt_bias": 0.0, "conv1d.bias": 0.0, "linear_attn.norm.weight": 1.3}


def tensors(model_type="qwen3"):
    rng = np.random.default_rng(0)
    shapes = {
        "model.embed_tokens.weight": (VOCAB, 64),
        "lm_head.weight": (VOCAB, 64),
        "model.norm.weight": (64,),
    }
    for i, layer in enumerate(LAYERS[model_type]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    norm_mean = 1.3 - (model_type in ("gemma3_text", "qwen3_5_text"))

    def draw(name, shape):
        x = rng.standard_normal(shape, np.float32)
        mean = next((mean for end, mean in MEANS.items() if name.endswith(end)), norm_mean)
        return mean + x / 4 if x.ndim == 1 else x / 6

    return {name: draw(name, shape) for name, shape in shapes.items()}


def byte_tokenizer():
    """Ids 0 to 2 are special and 3 to 258 are bytes; the model's last ids have no text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = ["<pad>", "<s>", "</s>", *alphabet, "ab", "abc"]
    vocab = {name: i for i, name in enumerate(names)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b"), ("ab", "c")]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(names[:3])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return made


def write(folder, config=None, weights=None, generation=None, model_type="qwen3"):
    """`config` overrides fields of the family's, as in `{"sliding_window": 24}`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model_type] | (config or {})))
    save_file(tensors(model_type) if weights is None else weights, folder / "model.safetensors")
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": TEMPLATE})
    )
