"""What `save` and `save_adapter` write, as fnllm, transformers and PEFT read it."""

import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fnllm
from fnllm.models.checkpoint import saving
from tests import adapters, checkpoints, engines
from tests.marks import slow
from tests.training.batches import trained

IDS = engines.prompt(60)


def assert_same(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found, expected)


@pytest.mark.parametrize("family", checkpoints.CONFIGS)
def test_it_writes_the_tensors_that_were_read(tmp_path, family):
    folder = checkpoints.write(tmp_path / "a", model_type=family, generation={"top_k": 7})
    model, weights = fnllm.load(folder, "float32")
    fnllm.save(tmp_path / "b" / "c", model, weights)
    assert_same(*(load_file(x / "model.safetensors") for x in (tmp_path / "b/c", folder)))
    assert sorted(os.listdir(tmp_path / "b/c")) == sorted(os.listdir(folder))
    assert fnllm.load(tmp_path / "b/c")[0] == model


def test_a_new_checkpoint_replaces_all_of_the_old_one(tmp_path, monkeypatch):
    (checkpoints.write(tmp_path) / "notes.txt").write_text("mine")
    before, (model, weights) = sorted(os.listdir(tmp_path)), fnllm.load(tmp_path, "bfloat16")
    for gain, size, shards in (2, 100_000, range(3, 9)), (3, 10**9, [1]):
        monkeypatch.setattr(saving, "SHARD_BYTES", size)
        fnllm.save(tmp_path, model, new := jax.tree.map(lambda x, gain=gain: x * gain, weights))
        assert len(list(tmp_path.glob("*.safetensors"))) in shards
        assert_same(fnllm.load(tmp_path, "bfloat16")[1], new)
    assert sorted(os.listdir(tmp_path)) == before
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    model, weights = fnllm.load(checkpoints.write(tmp_path))
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    monkeypatch.setattr(saving, "_write_json", full_disk)
    with pytest.raises(fnllm.InputError, match=r"cannot save to .*: no space left"):
        fnllm.save(tmp_path, model, jax.tree.map(lambda x: 2 * x, weights))
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_it_needs_no_source_and_sets_aside_what_would_be_loaded_with_it(tiny, tmp_path, caplog):
    model, weights = fnllm.load(checkpoints.write(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    (adapters.write(tmp_path, tiny) / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", "additional_chat_templates/rag.jinja":
        (tmp_path / name).write_text("mine")
    before = {x.relative_to(tmp_path): x.read_bytes() for x in tmp_path.rglob("*.*")}
    (mine := tmp_path / "notes.txt").write_text("mine")
    fnllm.save(tmp_path, model, weights)
    assert fnllm.load(tmp_path)[0] == model and mine.read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == sorted([*os.listdir(tiny), "notes.txt", "previous-1"])
    assert {x: (tmp_path / "previous-1" / x).read_bytes() for x in before} == before
    assert [x.split()[0] for x in caplog.messages] == [str(tmp_path / "previous-1")]
    assert {x.stat().st_mode for x in tmp_path.glob("*.*")} == {mine.stat().st_mode}


def test_a_tokenizer_beside_an_adapter_stays(tiny, tmp_path):
    (mine := adapters.write(tmp_path, tiny) / "chat_template.jinja").write_text("mine")
    model, _ = fnllm.load(tiny)
    fnllm.save_adapter(tmp_path, model, trained(model))
    assert mine.read_text() == "mine"


def test_the_config_names_no_code_that_was_left_behind(tmp_path):
    code = {"auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
    fnllm.save(tmp_path / "saved", *fnllm.load(checkpoints.write(tmp_path, code)))
    assert "auto_map" not in json.loads((tmp_path / "saved/config.json").read_text())


def test_a_multimodal_checkpoint_is_not_overwritten(tmp_path):
    checkpoints.write(tmp_path, {"text_config": checkpoints.CONFIG})
    with pytest.raises(fnllm.InputError, match="holds a multimodal model"):
        fnllm.save(tmp_path, *fnllm.load(tmp_path))


def test_mistakes_are_named(tiny, tmp_path):
    model, weights = fnllm.load(tiny)
    broken = jax.tree.map(lambda x: x * np.nan, trained(model))
    for call, cause in [
        (lambda: fnllm.save(model, weights, tmp_path), "first result of fnllm.load"),
        (lambda: fnllm.save("", model, weights), "folder must be a path"),
        (lambda: fnllm.save(tmp_path, model, weights | {"head": None}), r"\['head'\] is missing"),
        (
            lambda: fnllm.save(tmp_path, dataclasses.replace(model, origin=None), weights),
            "no config",
        ),
        (lambda: fnllm.save_adapter(tmp_path, model, weights), "not a linear module"),
        (lambda: trained(model, targets=["q_proj", "query"]), "such as: .*q_proj"),
        (lambda: trained(model, rank=0), "rank must be"),
        (lambda: trained(model, targets=3), "targets"),
        (lambda: fnllm.init_adapter(model, 0), "key must be"),
        (lambda: fnllm.save_adapter(tmp_path, model, broken), "not finite"),
    ]:
        with pytest.raises(fnllm.InputError, match=cause):
            call()
    assert not os.listdir(tmp_path)


def test_an_adapter_comes_back_as_it_was(tiny, tmp_path):
    model, _ = fnllm.load(tiny)
    read = fnllm.load_adapter(adapters.write(tmp_path, tiny, rank=4, alpha=8), model)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    b = stored["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    assert_same(read["layers.1.mlp.up_proj"]["b"], 2 * b)
    adapter = read | trained(model, rank=9, targets="0.self_attn.k_proj")
    fnllm.save_adapter(tmp_path, model, adapter)
    assert_same(fnllm.load_adapter(tmp_path, model), adapter)


def test_a_new_adapter_changes_nothing_and_follows_its_key(tiny):
    model, _ = fnllm.load(tiny)
    first, again, other = (
        fnllm.init_adapter(model, jax.random.key(x), rank=2, targets="v_proj") for x in (0, 0, 1)
    )
    assert list(first) == [f"layers.{i}.self_attn.v_proj" for i in range(3)]
    assert_same(first, again)
    assert all(not x["b"].any() and (x["a"] != other[name]["a"]).all() for name, x in first.items())


def multimodal_gemma(folder):
    import transformers

    from tests.models.test_transformers import GEMMA, randomized, small_config

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    text = small_config("gemma3_text", GEMMA | {"sliding_window": 40}, {})
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    randomized(config).save_pretrained(folder)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    ["qwen3", *(slow(x) for x in ("granitemoehybrid", "gemma3"))],
)
def test_transformers_and_peft_compute_the_same_from_them(tmp_path, family, monkeypatch):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    from tests.models.test_transformers import logprobs

    base = tmp_path / "base"
    multimodal_gemma(base) if family == "gemma3" else checkpoints.write(base, model_type=family)
    model, weights = fnllm.load(base, "float32")
    new, adapter = jax.tree.map(lambda x: x * 0.9, weights), trained(model, targets="v_proj")
    adapter |= trained(model, rank=3, targets="o_proj")
    monkeypatch.setattr(saving, "SHARD_BYTES", 300_000)
    fnllm.save(tmp_path / "new", model, new)
    fnllm.save_adapter(tmp_path / "adapter", model, adapter)

    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values())
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for theirs, ours, own in (saved, new, None), (adapted, weights, adapter):
        expected = fnllm.logprobs(model, ours, [IDS], adapter=own, dtype="float32")[0, 1:]
        np.testing.assert_allclose(logprobs(theirs, IDS), expected, atol=1e-3, rtol=0)
    with adapted.disable_adapter():
        assert np.abs(logprobs(adapted, IDS) - expected).max() > 0.05


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "kimi_linear"])
def test_an_adapter_of_every_module_goes_to_peft_and_back(tmp_path, family):
    peft = pytest.importorskip("peft")

    model, _ = fnllm.load(checkpoints.write(tmp_path / "base", model_type=family), "float32")
    fnllm.save_adapter(tmp_path / "ours", model, adapter := trained(model))
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same(fnllm.load_adapter(tmp_path / "theirs", model), adapter)
