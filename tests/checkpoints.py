"""Small random checkpoints in Hugging Face's format, written without torch."""

import itertools
import json

import jax
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from fnllm.models import registry
from fnllm.models.checkpoint import loader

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
# Like Flan-T5. It runs on a CPU alone, so its heads can be small.
T5 = {
    "model_type": "t5",
    "vocab_size": VOCAB,
    "d_model": 64,
    "d_ff": 128,
    "d_kv": 16,
    "num_heads": 3,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "n_positions": 512,
    "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 40,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "decoder_start_token_id": 0,
    "eos_token_id": EOS,
}
# These have four heads and more, so that four devices can share them.
QWEN3_MOE = CONFIG | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "mlp_only_layers": [0],
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_attention_heads": 4,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
LATENT = {name: x for name, x in CONFIG.items() if name != "head_dim"} | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
}
DEEPSEEK = LATENT | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "q_lora_rank": 64,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
}
KIMI = LATENT | {
    "model_type": "kimi_linear",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_heads": 4,
    "num_experts": 8,
    "pad_token_id": 0,
    "bos_token_id": BOS,
}
CONFIGS = {
    config["model_type"]: config
    for config in (CONFIG, GEMMA, QWEN3_5, GRANITE, T5, QWEN3_MOE, QWEN3_5_MOE, DEEPSEEK, KIMI)
}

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
MEANS = {
    "correction_bias": 0.0,
    "A_log": -6.5,
    "dt_bias": 0.0,
    "conv1d.bias": 0.0,
    "linear_attn.norm.weight": 1.3,
}


def t5_tensors(gated=True):
    rng = np.random.default_rng(0)
    ups = dict.fromkeys(["wi_0", "wi_1"] if gated else ["wi"], (128, 64))
    attention = dict.fromkeys("qkv", (48, 64)) | {"o": (64, 48)}
    own, cross = ("SelfAttention", attention), ("EncDecAttention", attention)
    mlp = "DenseReluDense", ups | {"wo": (64, 128)}
    shapes = {"shared": (VOCAB, 64), "lm_head": (VOCAB, 64)}
    for stack, depth, blocks in ("encoder", 2, [own, mlp]), ("decoder", 3, [own, cross, mlp]):
        shapes[f"{stack}.final_layer_norm"] = (64,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = 16, 3
        for i, (j, (block, parts)) in itertools.product(range(depth), enumerate(blocks)):
            shapes[f"{stack}.block.{i}.layer.{j}.layer_norm"] = (64,)
            shapes |= {f"{stack}.block.{i}.layer.{j}.{block}.{x}": parts[x] for x in parts}
    # Scores are not scaled, so queries are small. The embedding holds its own against the updates.
    deviations = {"q": 1 / 32, "relative_attention_bias": 1, "shared": 1}

    def draw(name, shape):
        x = rng.standard_normal(shape, np.float32)
        return 1.3 + x / 4 if x.ndim == 1 else x * deviations.get(name.split(".")[-1], 1 / 6)

    return {f"{name}.weight": draw(name, shape) for name, shape in shapes.items()}


def tensors(model_type="qwen3"):
    if model_type == "t5":
        return t5_tensors()
    shapes = {
        "model.embed_tokens.weight": (VOCAB, 64),
        "lm_head.weight": (VOCAB, 64),
        "model.norm.weight": (64,),
    }
    for i, layer in enumerate(LAYERS[model_type]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return drawn(model_type, shapes)


def tensors_for(folder):
    """Those that fnllm expects. The oracle's tests hold its names to transformers'."""
    sources = jax.tree.leaves(registry.weight_sources(loader.read_model(folder)))
    shapes = {
        x if "lm_head" in x else f"model.{x}": y for own in sources for x, y in own.shapes.items()
    }
    return drawn(json.loads((folder / "config.json").read_text())["model_type"], shapes)


def drawn(model_type, shapes):
    rng, norm_mean = np.random.default_rng(0), 1.3 - model_type.startswith(("gemma3", "qwen3_5"))

    def draw(name, shape):
        x = rng.standard_normal(shape, np.float32)
        mean = next((mean for end, mean in MEANS.items() if name.endswith(end)), norm_mean)
        return mean + x / 4 if x.ndim == 1 or "A_log" in name else x / 6

    return {name: draw(name, shape) for name, shape in shapes.items()}


def byte_tokenizer():
    """Ids 0 to 2 are special and 3 to 258 are bytes; the model's last ids have no text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = ["<pad>", "<s>", "</s>", *alphabet, "ab", "abc"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b"), ("ab", "c")]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(pieces[:3])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return made


def write(folder, config=None, weights=None, generation=None, model_type="qwen3"):
    """`config` overrides fields of the family's, as in `{"sliding_window": 24}`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model_type] | (config or {})))
    if weights is None:
        weights = tensors(model_type) if model_type in ("t5", *LAYERS) else tensors_for(folder)
    save_file(weights, folder / "model.safetensors")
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


def write_any(folder, model_type, config):
    """Like `write`, with the tensors that a changed config calls for."""
    write(folder, config, {}, model_type=model_type)
    save_file(tensors_for(folder), folder / "model.safetensors")
    return folder
