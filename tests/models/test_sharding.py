"""A model on a mesh computes what the whole does, and each device holds only its share."""

import itertools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fnllm
from fnllm.models import mesh, partition, user_weights
from fnllm.models.checkpoint import loader, tensors
from fnllm.models.weights import partitions
from tests import checkpoints, engines
from tests.models import passes

IDS = engines.prompt(41)
BIASES = {"attention_bias": True, "num_attention_heads": 4}
CASES = {
    "uneven MLP": ("qwen3", BIASES | {"intermediate_size": 90, "tie_word_embeddings": True}),
    "post norms": ("gemma3_text", BIASES | {"num_key_value_heads": 4}),
    "padded heads": ("qwen3", BIASES | {"num_attention_heads": 9, "num_key_value_heads": 3}),
    "padded groups": ("qwen3", BIASES | {"num_attention_heads": 6, "num_key_value_heads": 2}),
    "uneven experts": ("qwen3_5_moe_text", {}),
    "latents": ("deepseek_v3", {"attention_bias": True, "num_attention_heads": 6}),
    "low-rank gates": ("kimi_linear", {}),
    "norms across devices": (
        "granitemoehybrid",
        BIASES | {"mamba_n_groups": 2, "mamba_proj_bias": True, "num_local_experts": 8},
    ),
}


def write(folder, case):
    return checkpoints.write_any(folder, *CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_four_devices_compute_and_save_what_one_does(tmp_path, case):
    whole = fnllm.load(write(tmp_path, case), "float32")
    shared = fnllm.load(tmp_path, "float32", mesh=engines.mesh(2, 2))
    expected = passes.logprobs(*whole, IDS)
    np.testing.assert_allclose(passes.logprobs(*shared, IDS), expected, atol=1e-4, rtol=0)

    fnllm.save(tmp_path / "saved", *shared)
    saved, stored = (load_file(x / "model.safetensors") for x in (tmp_path / "saved", tmp_path))
    jax.tree.map(np.testing.assert_array_equal, saved, stored)


def test_weights_from_a_device_are_cut_as_those_from_a_file(tmp_path):
    _, weights = fnllm.load(write(tmp_path, "norms across devices"), "float32")
    model, expected = fnllm.load(tmp_path, "float32", mesh=engines.mesh(4))
    held = jax.tree.map(lambda x, own: own.device_put(x, model.mesh), weights, partitions(model))
    jax.tree.map(np.testing.assert_array_equal, held, expected)


def test_a_process_reads_only_the_experts_of_its_devices(checkpoint_of, monkeypatch):
    read, original = [], tensors.FileTensor.read
    monkeypatch.setattr(tensors.FileTensor, "read", lambda x: read.append(x.name) or original(x))
    monkeypatch.setattr(partition, "local_shards", lambda mesh: [2])
    monkeypatch.setattr(partition.Partition, "device_put", lambda *_: None)
    fnllm.load(checkpoint_of("qwen3_moe"), mesh=engines.mesh(4))
    experts = [int(name.split(".")[5]) for name in read if ".experts." in name]
    assert sorted(experts) == sorted([8, 9, 10, 11] * 3)


@pytest.mark.parametrize("tokens", [8, 40, 41])
def test_the_sum_over_devices_has_one_order_at_any_size(tokens):
    devices, rng = mesh.check("mesh", engines.mesh(4)), np.random.default_rng(0)
    terms = rng.standard_normal((4, tokens, 64), np.float32)
    add = jax.jit(mesh.shard_map(devices, lambda own: {"": mesh.all_reduce(own[""][0], 4)}))
    expected = ((terms[0] + terms[1]) + terms[2]) + terms[3]
    np.testing.assert_array_equal(add({"": terms})[""], np.tile(expected, (4, 1)))
    assert (expected != (terms[0] + terms[1]) + (terms[2] + terms[3])).any()
    assert "all_reduce" not in add.lower({"": terms}).as_text()


def test_each_head_is_on_one_device_with_its_kv_head():
    for devices, groups, size in itertools.product(range(1, 9), range(1, 7), range(1, 8)):
        heads, kv_heads = partition.assign_heads(devices, groups * size, groups)
        is_real = heads != partition.PADDING
        assert heads[is_real].tolist() == list(range(groups * size))
        own_group = np.repeat(kv_heads, heads.shape[1] // kv_heads.shape[1], axis=1)
        np.testing.assert_array_equal(own_group[is_real], heads[is_real] // size)


@pytest.mark.parametrize(
    ("model_type", "changes", "devices", "message"),
    [
        ("qwen3", {"rms_norm_eps": 0.0}, 4, "heads of zeros, whose norm needs an epsilon"),
        ("kimi_linear", {"linear_num_heads": 3}, 2, "3 recurrent heads"),
    ],
)
def test_heads_that_padding_cannot_even_out(tmp_path, model_type, changes, devices, message):
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.CONFIGS[model_type] | changes))
    with pytest.raises(fnllm.InputError, match=message):
        fnllm.load(tmp_path, mesh=engines.mesh(devices))


def test_shares_and_whole_weights_are_not_taken_for_each_other(tiny):
    (model, weights), shared = fnllm.load(tiny), fnllm.load(tiny, mesh=engines.mesh(2))
    for mixed in (model, shared[1]), (shared[0], weights):
        with pytest.raises(fnllm.InputError, match="has shape"):
            user_weights.checked(*mixed)
    with pytest.raises(fnllm.InputError, match=r"mesh must be a jax\.sharding\.Mesh"):
        loader.load(tiny, mesh=2)
