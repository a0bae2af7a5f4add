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
CONFIGS = {config["model_type"]: config for config in (CONFIG, GEMMA)}


def tensors(model_type="qwen3"):
    rng = np.random.default_rng(0)
    shapes = {
        "model.embed_tokens.weight": (VOCAB, 64),
        "lm_head.weight": (VOCAB, 64),
        "model.norm.weight": (64,),
    }
    layer = {
        "input_layernorm": (64,),
        "post_attention_layernorm": (64,),
        "self_attn.q_norm": (64,),
        "self_attn.k_norm": (64,),
        "self_attn.q_proj": (128, 64),
        "self_attn.k_proj": (64, 64),
        "self_attn.v_proj": (64, 64),
        "self_attn.o_proj": (64, 128),
        "mlp.gate_proj": (128, 64),
        "mlp.up_proj": (128, 64),
        "mlp.down_proj": (64, 128),
    }
    norm_mean = 1.3
    if model_type == "gemma3_text":
        layer |= {"pre_feedforward_layernorm": (64,), "post_feedforward_layernorm": (64,)}
        norm_mean -= 1
    for i in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}.weight": shape for name, shape in layer.items()}
    noise = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: norm_mean + x / 4 if x.ndim == 1 else x / 6 for name, x in noise.items()}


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
