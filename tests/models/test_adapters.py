"""Adapters from their folders to the forward pass."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnllm
from fnllm.errors import InputError
from fnllm.models.checkpoint import loader
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.lora import lora_slots
from fnllm.models.weights import weight_shapes
from fnllm_kernels import Ragged
from tests import checkpoints, engines
from tests.adapters import write
from tests.models import passes

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
IDS = engines.prompt(33)
EMBEDDING, HEAD = "base_model.model.model.embed_tokens.weight", "base_model.model.lm_head.weight"
TABLE, OUTPUT = map(checkpoints.tensors().get, ("model.embed_tokens.weight", "lm_head.weight"))


@pytest.fixture
def read(tiny):
    return functools.partial(lora_slots.read, model=fnllm.load(tiny)[0], dtype=jnp.float32)


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({name: x for name, x in change(load_file(path)).items() if x is not None}, path)
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def nudged(tensor):
    changed = tensor.copy()
    changed[-1, -1] = np.nextafter(changed[-1, -1], np.inf)
    return changed


def empty_slots(model, slots, rank):
    shapes = lora_slots.slot_shapes(model, slots, rank, jnp.float32)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def logprobs(model, weights, folder, slots=2, rank=8, slot=1):
    """Of `IDS`, with the adapter in `slot`."""
    adapter = lora_slots.padded(
        lora_slots.read(folder, model, jnp.float32), model, rank, jnp.float32
    )
    held = jax.jit(lora_slots.write)(empty_slots(model, slots, rank), slot, adapter)
    weights, sequence = lora_slots.attach(weights, held), passes.Sequence(model, weights)
    runs = Ragged(passes.one(passes.ROW), passes.one(0), passes.one(len(IDS) - 1))
    batch = ForwardBatch(runs, passes.one(0), runs.size, lora_slot=passes.one(slot))
    _, logits = passes.run_model(
        sequence.model_layout,
        weights,
        sequence.arena,
        tuple(sequence.tables),
        batch,
        np.int32(IDS[:-1]),
    )
    return np.asarray(jax.nn.log_softmax(logits))[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize(
    ("config", "rank", "scale"),
    [
        ({}, 4, 2),
        ({"use_rslora": True}, 4, 4),
        ({"rank_pattern": {"k_proj": 2, r"0\..*q_proj": 16}}, 16, 0.5),
        ({"alpha_pattern": {"proj": 1, "^model.layers.0.self_attn.q_proj": 32}}, 4, 8),
        ({"lora_dropout": 0.1, "init_lora_weights": "gaussian", "a_later_option": None}, 4, 2),
        ({"target_modules": r".*\.[qk]_proj"}, 4, 2),
        ({"target_modules": "all-linear"}, 4, 2),
        ({"layers_to_transform": [0, 1, 2], "layers_pattern": "layers"}, 4, 2),
    ],
)
def test_the_scale_is_folded_into_b(tmp_path, tiny, read, config, rank, scale):
    adapter = read(write(tmp_path, tiny, rank=4, alpha=8, targets=["q_proj", "k_proj"], **config))
    stored = load_file(tmp_path / "adapter_model.safetensors")
    a, b = adapter.updates["layers.0.self_attn.q_proj.weight"]
    assert (adapter.rank, len(adapter.updates), adapter.folder) == (rank, 6, tmp_path.resolve())
    np.testing.assert_array_equal(a, stored[A])
    np.testing.assert_array_equal(b, stored[B] * scale)


def test_the_digest_follows_what_an_adapter_computes(tmp_path, tiny, read):
    def digest(change=dict, **options):
        return read(rewrite(write(tmp_path / "other", tiny, **options), change)).digest

    def halved(tensors):
        return {name: x / 2 if "lora_B" in name else x for name, x in tensors.items()}

    first = read(write(tmp_path / "first", tiny)).digest
    assert len(bytes.fromhex(first)) == 16
    assert first == digest() == digest(halved, alpha=16) == digest(alpha=4, use_rslora=True)
    for prefix in "model.language_model.layers", "language_model.model.layers":
        assert first == digest(renamed("model.layers", prefix))
    assert first == digest(renamed("base_model.model.", ""))
    assert first == digest(lambda x: x | {"base_model.model.model.visual.qkv.lora_A.weight": x[A]})
    others = digest(seed=1), digest(alpha=9), digest(targets=["k_proj"]), digest(targets=["v_proj"])
    assert len({first, *others}) == 5


@pytest.mark.parametrize(
    "change",
    [
        renamed(".weight", ".default.weight"),
        renamed(".weight", ".my-sql_2.weight"),
        lambda x: x | {EMBEDDING: TABLE, HEAD: OUTPUT},
        lambda x: x | {EMBEDDING: TABLE.astype("bfloat16")},
        lambda x: x | {EMBEDDING: np.float32(np.float16(TABLE))},
        lambda x: x | {EMBEDDING: TABLE[:-3]},
        lambda x: x | {HEAD.replace("weight", "modules_to_save.default.weight"): OUTPUT},
    ],
)
def test_an_adapters_name_and_unchanged_embeddings_change_nothing(tmp_path, tiny, read, change):
    assert read(write(tmp_path, tiny)) == read(rewrite(tmp_path, change))


def test_a_tied_head_is_compared_with_the_embedding(tmp_path):
    weights = {k: x for k, x in checkpoints.tensors().items() if k != "lm_head.weight"}
    tied = checkpoints.write(tmp_path / "tied", {"tie_word_embeddings": True}, weights)
    read = functools.partial(lora_slots.read, model=fnllm.load(tied)[0], dtype=jnp.float32)
    folder = write(tmp_path / "adapter", tied)
    assert read(folder) == read(rewrite(folder, lambda x: x | {HEAD: TABLE}))
    assert_refused(read, rewrite(folder, lambda x: x | {HEAD: OUTPUT}), "lm_head.weight differs")


def test_embeddings_are_not_taken_on_trust(tmp_path, tiny):
    rewrite(write(tmp_path, tiny), lambda x: x | {EMBEDDING: TABLE})
    with pytest.raises(InputError, match=r"cannot compare .*not read from a checkpoint"):
        fnllm.load_adapter(tmp_path, loader.read_model(tiny))


@pytest.mark.oracle
@pytest.mark.parametrize("trained", [None, ["embed_tokens", "lm_head"]])
def test_reads_what_peft_saves_beside_an_adapter(tmp_path, tiny, read, trained):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    import transformers
    from safetensors import torch as torch_files

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    fields = {"target_modules": ["q_proj"], "init_lora_weights": False, "modules_to_save": trained}
    theirs = peft.get_peft_model(base, peft.LoraConfig(**fields))
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    path = tmp_path / "adapter_model.safetensors"
    assert EMBEDDING in load_file(path)
    saved = read(tmp_path)
    own = {k: x.detach().clone() for k, x in theirs.named_parameters() if x.requires_grad}
    torch_files.save_file(own, path)
    assert (read(tmp_path), len(saved.updates)) == (saved, 3)
    theirs.get_input_embeddings().weight.data[5] += 1
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_refused(read, tmp_path, "differs from the base model's.*merge_and_unload")


def test_a_config_saved_on_windows(tmp_path, tiny, read):
    plain, path = read(write(tmp_path, tiny)), tmp_path / "adapter_config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read(tmp_path) == plain


def test_tensors_in_bfloat16(tmp_path, tiny, read):
    rewrite(write(tmp_path, tiny), functools.partial(jax.tree.map, lambda x: x.astype("bfloat16")))
    stored = load_file(tmp_path / "adapter_model.safetensors")
    _, b = read(tmp_path).updates["layers.0.self_attn.q_proj.weight"]
    np.testing.assert_array_equal(b, np.float32(stored[B]) * 2, strict=True)


def assert_refused(read, folder, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(folder)
    assert str(folder) in str(refusal.value) and "\n" not in str(refusal.value)


UNSUPPORTED = {
    "peft_type": "IA3",
    "use_dora": True,
    "bias": "lora_only",
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [0],
    "layer_replication": [[0, 2], [1, 3]],
    "alora_invocation_tokens": [5],
    "target_parameters": ["mlp.up_proj.weight"],
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "arrow_config": {"top_k": 3},
    "a_later_variant": True,
}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        *[({key: value}, f"{key} .*is not supported") for key, value in UNSUPPORTED.items()],
        *[
            ({"init_lora_weights": init}, f"{init}.* base weights")
            for init in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")
        ],
        ({"r": 8}, r"lora_A has shape \(4, 64\), but .* imply \(8, 64\)"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS' is not supported"),
        ({"r": 0}, "r must be an integer"),
        ({"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "use_rslora must be one of"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json: missing \\)"),
        ({"target_modules": ["proj"]}, "does not target it"),
        ({"exclude_modules": ["1.self_attn.q_proj"]}, "layers.1.* does not target it"),
        ({"layers_to_transform": 0}, "layers.1.* does not target it"),
    ],
)
def test_refuses_a_config(tmp_path, tiny, read, config, cause):
    assert_refused(read, write(tmp_path, tiny, targets=["q_proj"], **config), cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (renamed("layers.0", "layers.3"), "layers.3.self_attn.q_proj is not a linear module"),
        (renamed("model.layers.0.self_attn.q_proj", "lm_head"), "lm_head is not a linear module"),
        (renamed(A, "model.embed_tokens.lora_embedding_A"), "embed_tokens.* is not the lora_A"),
        (lambda x: x | {f"{Q}.lora_magnitude_vector": x[A]}, "lora_magnitude_vector is not"),
        (lambda x: x | renamed("model.layers", "language_model.layers")(x), "stored twice"),
        (lambda x: x | renamed("base_model.model.", "")(x), "stored twice"),
        (lambda x: x | {"base_model.model.score.weight": x[A]}, "score.weight is not"),
        (lambda x: x | {B: None}, "q_proj.lora_B is missing"),
        (lambda x: x | {B: x[B][:64]}, r"lora_B has shape \(64, 4\)"),
        (lambda x: x | {A: x[A].astype(np.int8)}, "is I8"),
        (lambda x: x | {A: x[A] * np.nan}, "lora_A has values that are not finite"),
        (lambda x: x | {B: x[B] + 3e38}, "lora_B has values that are not finite"),  # Once scaled.
        (lambda x: {}, "no LoRA tensors"),
        (lambda x: x | renamed(".weight", ".sql.weight")(x), "adapters .'default', 'sql'.; save"),
        (lambda x: x | {EMBEDDING: nudged(TABLE)}, "embed_tokens.weight differs.*merge_and_unload"),
        (lambda x: x | {HEAD: nudged(OUTPUT)}, "lm_head.weight differs.*merge_and_unload"),
        (lambda x: x | {EMBEDDING: np.tile(TABLE, (2, 1))}, "has shape.*merge_and_unload"),
    ],
)
def test_refuses_tensors(tmp_path, tiny, read, change, cause):
    assert_refused(read, rewrite(write(tmp_path, tiny, targets=["q_proj"]), change), cause)


def test_refuses_files(tmp_path, tiny, read):
    assert_refused(read, tiny, "holds a model, not an adapter.*give it as the model")
    assert_refused(read, tmp_path, "cannot read .*adapter_config.json")
    path = write(tmp_path, tiny) / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert_refused(read, tmp_path, "cannot read adapter_model.safetensors")
    shutil.move(path, tmp_path / "adapter_model.bin")
    assert_refused(read, tmp_path, "adapter_model.bin is a pickle")


def test_a_slot_takes_ranks_up_to_its_own(tmp_path, tiny, read):
    adapter = read(write(tmp_path, tiny, rank_pattern={"up_proj": 9}))
    with pytest.raises(InputError, match="has rank 9; the slots take 8"):
        lora_slots.padded(adapter, loader.read_model(tiny), 8, jnp.float32)


def test_a_write_replaces_one_slot_and_is_traced_once(tmp_path, tiny, read):
    model, traces = loader.read_model(tiny), []
    large, small = (
        lora_slots.padded(read(write(tmp_path, tiny, **options)), model, 8, jnp.float32)
        for options in ({"rank": 8}, {"rank": 2, "targets": ["1.mlp.up_proj"]})
    )
    put = jax.jit(lambda *args: traces.append(None) or lora_slots.write(*args))
    slots = jax.device_put(empty_slots(model, 3, 8))
    for slot, adapter in (0, large), (2, large), (0, small):
        slots = put(slots, np.int32(slot), adapter)
    for path, (a, b) in jax.device_get(slots).items():
        np.testing.assert_equal((a[0], b[:, 0], a[2], b[:, 2]), (*small[path], *large[path]))
        assert not a[1].any() and not b[:, 1].any()
    assert len(traces) == 1


def test_attach_adds_to_the_models_own_products(tiny):
    model = loader.read_model(tiny)
    own, slots = weight_shapes(model, jnp.float32), empty_slots(model, 1, 4)
    attached = lora_slots.attach(own | {"draft": own}, slots)
    assert attached["layers"][2]["down"]["lora"] is slots["layers/2/down"]
    assert len(jax.tree.leaves(attached)) == 2 * len(jax.tree.leaves(own)) + 2 * 4 * 3
    assert attached["draft"] == own == weight_shapes(model, jnp.float32)


def test_logprobs_ignore_the_slot_and_the_padding(tmp_path, tiny):
    score = functools.partial(logprobs, *fnllm.load(tiny, "float32"), write(tmp_path, tiny, rank=7))
    np.testing.assert_array_equal(score(), score(slots=5, rank=32, slot=3))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("tiny", {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {r"1\.mlp\.up_proj": 3}}),
        ("tiny", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [0, 2]}),
        ("qwen3_5", {"use_rslora": True}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
    ],
)
def test_matches_peft(request, tmp_path, name, config):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    import transformers

    folder = name if "/" in name else request.getfixturevalue(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    fields = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    theirs = peft.get_peft_model(base, peft.LoraConfig(**fields)).eval().requires_grad_(False)

    def score():
        every = theirs(torch.tensor([IDS[:-1]])).logits[0].log_softmax(-1)
        return every[range(len(IDS) - 1), IDS[1:]].numpy()

    before = score()
    for key, tensor in theirs.named_parameters():
        if "lora_B" in key:
            tensor.normal_(std=0.05)
    theirs.save_pretrained(tmp_path)
    expected = score()
    assert abs(expected - before).mean() > 0.05
    actual = logprobs(*fnllm.load(folder, "float32"), tmp_path)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
