import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from experiments import shapes
from fnllm.models import transformer
from fnllm.models.checkpoint import loader
from fnllm.models.layers.attention import Attention
from fnllm.models.spec import Pooling
from fnllm.models.weights import dummy_weights, weight_shapes
from tests import adapters, checkpoints
from tests.checkpoints import CONFIG, CONFIGS, GEMMA, GRANITE, QWEN3_5, VOCAB

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"
SCALES, BYTES = f"{UP}_scale_inv", np.ones((128, 64), ml_dtypes.float8_e4m3fn)
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
DEEPSEEK = CONFIGS["deepseek_v3"]
SLIDING, FULL = "sliding_attention", "full_attention"


def assert_same(folder, other):
    (model, weights), (expected_model, expected) = fnllm.load(folder), fnllm.load(other)
    assert model == expected_model
    jax.tree.map(np.testing.assert_array_equal, weights, expected)


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return loader.read_model(folder)


def shard(folder):
    tensors = checkpoints.tensors()
    (checkpoints.write(folder) / "model.safetensors").unlink()
    homes = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file(
            {name: tensors[name] for name in homes if homes[name] == file},
            folder / file,
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_tensors_are_fused_padded_and_cast(tiny):
    _, weights = fnllm.load(tiny, "bfloat16")
    stored = {k: v.astype(ml_dtypes.bfloat16) for k, v in checkpoints.tensors().items()}
    np.testing.assert_array_equal(weights["layers"][1]["gate_up"]["weight"][128:], stored[UP])
    np.testing.assert_array_equal(weights["head"][:VOCAB], stored[HEAD])
    assert weights["head"].shape == (320, 64)


def test_shards_and_a_stray_file(tiny, tmp_path):
    save_file({UP: np.zeros((128, 64), "f")}, shard(tmp_path) / "stray.safetensors")
    assert_same(tmp_path, tiny)


def test_a_missing_shard_is_named(tmp_path):
    (shard(tmp_path) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(fnllm.InputError, match="model-00002-of-00002"):
        fnllm.load(tmp_path)


@pytest.mark.parametrize(("head", "tied"), [("absent", True), ("equal", True), ("other", False)])
def test_a_config_that_ties_the_head(tmp_path, head, tied):
    tensors = checkpoints.tensors()
    if head == "absent":
        del tensors[HEAD]
    if head == "equal":
        tensors[HEAD] = tensors[EMBEDDING].copy()
    model, weights = fnllm.load(checkpoints.write(tmp_path, {"tie_word_embeddings": True}, tensors))
    assert (model.tied_head, "head" not in weights) == (tied, tied)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_decoder_of_a_multimodal_checkpoint(tiny, tmp_path, prefix):
    tensors = {k.replace("model.", prefix): v for k, v in checkpoints.tensors().items()}
    checkpoints.write(tmp_path, weights=tensors | {"vision_tower.layers.0.weight": np.ones(3, "f")})
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llava", "text_config": CONFIG})
    )
    assert_same(tmp_path, tiny)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0}},
        {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10_000.0}}},
    ],
)
def test_other_ways_to_give_rope(tiny, tmp_path, rope):
    config = {k: v for k, v in CONFIG.items() if k != "rope_theta"} | rope
    (checkpoints.write(tmp_path) / "config.json").write_text(json.dumps(config))
    assert_same(tmp_path, tiny)


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        (GEMMA, [40, 40, None]),
        (GEMMA | {"layer_types": [FULL, SLIDING, FULL]}, [None, 40, None]),
        ({"model_type": "mistral"}, [7, 7, 7]),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 3),
        ({"model_type": "mistral", "layer_types": [FULL, SLIDING, FULL]}, [None, 7, None]),
        ({"model_type": "llama"}, [None] * 3),
        ({"use_sliding_window": True, "max_window_layers": 1}, [None, 7, 7]),
        ({"use_sliding_window": False, "max_window_layers": 1}, [None] * 3),
    ],
)
def test_which_layers_have_a_window(tmp_path, config, windows):
    model = described(tmp_path, CONFIG | {"sliding_window": 7} | config)
    assert [layer.mixer.window for layer in model.layers] == windows


@pytest.mark.parametrize("named", [{"model_type": "gemma3_text"}, {}])
def test_a_sparse_gemma_config_gets_the_familys_defaults(tmp_path, named):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    model = described(tmp_path, {"model_type": "gemma3", "text_config": text | named})
    assert (model.vocab_size, model.context_length, model.tied_head) == (262208, 131072, True)
    assert [i for i, x in enumerate(model.layers) if not x.mixer.window] == [5, 11, 17, 23, 29]
    local, whole = model.layers[0].mixer, model.layers[5].mixer
    assert (local.heads, local.kv_heads, local.head_dim, local.score_scale) == (8, 4, 256, 1 / 16)
    assert local.rope.frequencies[64] == pytest.approx(1e4**-0.5)
    assert whole.rope.frequencies[64] == pytest.approx(1e6**-0.5 / 8)


def test_gemmas_norms_are_kept_as_stored(tmp_path):
    _, weights = fnllm.load(checkpoints.write(tmp_path, model_type="gemma3_text"), "bfloat16")
    stored = checkpoints.tensors("gemma3_text")["model.layers.1.post_attention_layernorm.weight"]
    loaded = weights["layers"][1]["mixer_post_norm"]
    np.testing.assert_array_equal(loaded, stored.astype(ml_dtypes.bfloat16))


def test_gemmas_random_norms_have_gains_near_one(tmp_path):
    model = described(tmp_path, GEMMA)
    gains = dummy_weights(model, np.float32)["final_norm"] + model.layers[0].norm.offset
    assert 0.2 < np.abs(gains - 1).max() <= 0.25


def test_decays_keep_their_precision_in_bfloat16(tmp_path):
    _, weights = fnllm.load(checkpoints.write(tmp_path, model_type="granitemoehybrid"), "bfloat16")
    loaded, stored = weights["layers"][2]["recurrence"], checkpoints.tensors("granitemoehybrid")
    for ours, theirs in ("log_rate", "A_log"), ("step_bias", "dt_bias"), ("skip", "D"):
        np.testing.assert_array_equal(loaded[ours], stored[f"model.layers.2.mamba.{theirs}"])


@pytest.mark.parametrize(
    ("shape", "attending", "pairs", "billions"),
    [
        ("Granite-4.0-H-Micro", [5, 15, 25, 35], [], 3.2),
        ("Qwen3.5-0.8B", [3, 7, 11, 15, 19, 23], [32], 0.75),
        ("Qwen3.5-9B", [3, 7, 11, 15, 19, 23, 27, 31], [32], 8.95),
    ],
)
def test_published_hybrids(tmp_path, shape, attending, pairs, billions):
    model = loader.read_model(shapes.write_config(shape, tmp_path))
    mixers = [layer.mixer for layer in model.layers]
    assert [i for i, x in enumerate(mixers) if isinstance(x, Attention)] == attending
    assert [len(rope.frequencies) for rope in transformer.ropes(model)] == pairs
    size = sum(x.size for x in jax.tree.leaves(weight_shapes(model, np.float32)))
    assert size == pytest.approx(billions * 1e9, rel=0.01)


def test_a_config_saved_on_windows(tiny, tmp_path):
    text = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    (checkpoints.write(tmp_path) / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert_same(tmp_path, tiny)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"model_type": "mamba"}, {}, "model_type 'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "'hqq' is not supported"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, {}, "spiral"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "'dynamic' is not"),
        ({"rope_theta": 0.0}, {}, "rope_theta must be"),
        ({"rms_norm_eps": -1.0}, {}, "rms_norm_eps must be"),
        ({"hidden_act": "mish"}, {}, "hidden_act"),
        ({"layer_types": [SLIDING] * 3}, {}, "has no sliding_window"),
        ({"layer_types": ["chunked_attention"] * 3}, {}, "'chunked_attention' are not"),
        ({"layer_types": [FULL] * 2}, {}, "num_hidden_layers"),
        (GEMMA | {"sliding_window": 0}, {}, "sliding_window must be"),
        (GEMMA | {"query_pre_attn_scalar": 0}, {}, "query_pre_attn_scalar must be"),
        (GEMMA | {"rms_norm_eps": 0.0}, {}, "rms_norm_eps must be"),
        (GEMMA | {"hidden_activation": "mish"}, {}, "hidden_activation must be"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, {}, "no soft cap on attention"),
        (GEMMA | {"use_bidirectional_attention": True}, {}, "bidirectional attention is not"),
        (GEMMA, {}, "no tensor layers.0.pre_feedforward_layernorm"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor other than 1"),
        ({"layer_types": ["linear_attention", FULL, FULL]}, {}, "'linear_attention' are not"),
        (GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 5}, {}, "from 1 to 4"),
        (GRANITE | {"layer_types": ["mamba"] * 3}, {}, "no attention layer"),
        (GRANITE | {"time_step_limit": [0.0, 5.0]}, {}, "limit on the time step"),
        (GRANITE | {"position_embedding_type": "alibi"}, {}, "position_embedding_type must be"),
        (GRANITE | {"normalization_function": "layernorm"}, {}, "normalization_function must be"),
        (GRANITE | {"hidden_act": "gelu_pytorch_tanh"}, {}, "hidden_act must be"),
        (GRANITE | {"mamba_n_groups": 3}, {}, r"mamba_n_groups \(3\) must divide mamba_n_heads"),
        (GRANITE | {"mamba_d_conv": 0}, {}, "mamba_d_conv must be"),
        (GRANITE | {"logits_scaling": 0}, {}, "logits_scaling must be"),
        (GRANITE | {"attention_multiplier": 0}, {}, "attention_multiplier must be"),
        (GRANITE, {}, "no tensor layers.0.shared_mlp"),
        (DEEPSEEK | {"scoring_func": "softmax"}, {}, "scoring_func must be"),
        (DEEPSEEK | {"topk_method": "greedy"}, {}, "topk_method must be"),
        (DEEPSEEK | {"n_group": 7}, {}, r"n_group \(7\) must divide"),
        (DEEPSEEK | {"topk_group": 9}, {}, "topk_group must be"),
        (DEEPSEEK | {"n_routed_experts": 2**20}, {}, "n_routed_experts must be"),
        (DEEPSEEK | {"kv_lora_rank": 0}, {}, "kv_lora_rank must be"),
        (CONFIGS["kimi_linear"] | {"mla_use_nope": False}, {}, "mla_use_nope must be"),
        (CONFIGS["kimi_linear"] | {"use_grouped_topk": False}, {}, "use_grouped_topk must be"),
        (QWEN3_5 | {"layer_types": ["linear_attention"] * 3}, {}, "no attention layer"),
        (QWEN3_5 | {"layer_types": [SLIDING] * 3}, {}, "'sliding_attention' are not"),
        (QWEN3_5 | {"attn_output_gate": False}, {}, "attention without its gate"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, {}, "output_gate_type must be"),
        (QWEN3_5 | {"partial_rotary_factor": 0.05}, {}, "would rotate 3 elements"),
        ({"num_hidden_layers": 2}, {}, "no place for tensor model.layers.2"),
        ({"num_hidden_layers": 0}, {}, "num_hidden_layers"),
        ({"vocab_size": 299}, {}, r"shape \(300, 64\), but config.json implies \(299, 64\)"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, {}, "no tensor score.weight"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, {}, "Classification', but of this"),
        ({}, {"norm.weight": np.ones(64, "f")}, "norm.weight is stored twice"),
        ({}, {HEAD: None}, "no tensor lm_head.weight"),
        ({}, {UP: np.zeros((128, 64), np.int8)}, "up_proj.weight is I8: quantised"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1]}},
            {},
            "two sizes",
        ),
        ({}, {UP: BYTES, SCALES: np.ones((4, 2), "f")}, "up_proj.weight is F8_E4M3"),
        (FP8, {UP: BYTES}, "need their scales"),
        (FP8, {UP: BYTES, SCALES: np.ones((2, 4), "f")}, r"scale_inv has shape \(2, 4\)"),
    ],
)
def test_what_cannot_be_loaded_is_refused_in_one_line(tmp_path, config, tensors, cause):
    tensors = {k: v for k, v in (checkpoints.tensors() | tensors).items() if v is not None}
    with pytest.raises(fnllm.InputError, match=cause) as raised:
        fnllm.load(checkpoints.write(tmp_path, config, tensors))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("tied", "has_head"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize(
    "name",
    [
        *("score.weight", "classifier.weight", "qa_outputs.bias", "v_head.summary.weight"),
        *("lm_head.bias", "projector.0.weight", "model.unheard_of"),
    ],
)
def test_no_head_is_dropped(tmp_path, name, tied, has_head):
    tensors = {k: v for k, v in checkpoints.tensors().items() if has_head or k != HEAD}
    tensors[name] = np.ones((2, 64), "f")
    with pytest.raises(fnllm.InputError, match=f"no place for tensor {name}: .*no other head"):
        fnllm.load(checkpoints.write(tmp_path, {"tie_word_embeddings": tied}, tensors))


def with_modules(folder, pooling, *more):
    kinds, paths = ["Transformer", "Pooling", *more], ["", "1_Pooling", *more]
    listed = zip(kinds, paths, strict=True)
    modules = [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in listed]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def saved_again(folder):
    """The model, once it is seen to be saved as it was read."""
    model, weights = fnllm.load(folder)
    fnllm.save(folder / "saved", model, weights)
    assert_same(folder / "saved", folder)
    assert (
        load_file(folder / "saved/model.safetensors").keys()
        == load_file(folder / "model.safetensors").keys()
    )
    assert (model.generates, "head" in weights) == (False, False)
    return model


def test_a_classifier(tmp_path):
    tensors = checkpoints.tensors() | {"score.weight": np.eye(2, 64, dtype="f")}
    del tensors[HEAD]
    config = {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": 7}
    config |= {"id2label": {"1": "good", "0": "bad"}}
    model = saved_again(checkpoints.write(tmp_path, config, tensors))
    assert (model.labels, model.pad_token_id) == (("bad", "good"), 7)


@pytest.mark.parametrize(
    ("name", "prefix", "modules", "pooling"),
    [
        ("Qwen3Model", "", None, None),
        ("Qwen3Model", "", [{"pooling_mode": "mean"}], Pooling("mean", normalize=False)),
        (
            *("Qwen3ForCausalLM", "model."),
            [{"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "Normalize"],
            Pooling("last"),
        ),
    ],
)
def test_an_embedding_model(tmp_path, name, prefix, modules, pooling):
    own = {k.replace("model.", prefix): x for k, x in checkpoints.tensors().items() if k != HEAD}
    checkpoints.write(tmp_path, {"architectures": [name]}, own)
    assert saved_again(with_modules(tmp_path, *modules) if modules else tmp_path).pooling == pooling


@pytest.mark.parametrize(
    ("config", "modules", "cause"),
    [
        ({}, [{}, "Dense"], "lists the modules Transformer, Pooling, Dense"),
        ({}, [{"pooling_mode_max_tokens": True}], "the pooling 'max_tokens'"),
        ({}, [{"pooling_mode": ["mean", "cls"]}], "the pooling 'mean and cls'"),
        ({}, [{"include_prompt": False}], "include_prompt is false"),
        ({"is_causal": False}, [{}], "bidirectional attention"),
        ({"architectures": ["Qwen3BidirectionalModel"]}, [{}], "bidirectional attention"),
    ],
)
def test_an_embedding_that_would_be_wrong_is_refused(tmp_path, config, modules, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.load(with_modules(checkpoints.write(tmp_path, config, {}), *modules))


def test_kimi_k2_is_read_and_saved_as_deepseek(tmp_path):
    text = DEEPSEEK | {"model_type": "kimi_k2"}
    model = described(tmp_path, {"model_type": "kimi_k25", "text_config": text})
    assert model == described(tmp_path, DEEPSEEK)


def test_kimi_k25_as_transformers_saves_it(tmp_path):
    plain = checkpoints.write(tmp_path / "plain", model_type="deepseek_v3")
    tensors = load_file(plain / "model.safetensors")
    tensors = {f"language_model.{k}".replace(".layers.", ".blocks."): x for k, x in tensors.items()}
    config = {"model_type": "kimi_k25", "text_config": DEEPSEEK}
    assert_same(checkpoints.write(tmp_path, config, tensors), plain)


def test_towers_mtp_layers_and_buffers_are_skipped(tiny, tmp_path):
    skipped = "model.visual.blocks.0.attn.qkv.weight", "multi_modal_projector.linear_1.weight"
    skipped += "audio_tower.conv1.weight", "mtp.fc.weight", "model.rotary_emb.inv_freq"
    skipped += "model.embed_tokens.embed_scale", "model.vision_embedder.pos_embedding"
    tensors = checkpoints.tensors() | {x: np.ones(3, "f") for x in skipped}
    checkpoints.write(tmp_path, {"architectures": ["Qwen3ForCausalLM"]}, tensors)
    assert_same(tmp_path, tiny)


def test_an_adapter_given_as_the_model_names_its_base(tiny, tmp_path):
    adapters.write(tmp_path, tiny, base_model_name_or_path="some/base")
    for start in fnllm.load, fnllm.Engine:
        with pytest.raises(fnllm.InputError, match=r"an adapter, not a model.*some/base.*adapter="):
            start(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = checkpoints.write(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(fnllm.InputError, match=name):
        fnllm.load(tmp_path)


def test_weights_in_another_format_are_named(tmp_path):
    (checkpoints.write(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(fnllm.InputError, match=r"model\.safetensors is missing.*pytorch_model"):
        fnllm.load(tmp_path)


def test_a_folder_that_is_not_there_is_named(tmp_path):
    with pytest.raises(fnllm.InputError, match="missing' is not a folder"):
        fnllm.load(tmp_path / "missing")


def test_an_integer_dtype_is_refused(tiny):
    with pytest.raises(fnllm.InputError, match="dtype must be"):
        fnllm.load(tiny, "int8")
