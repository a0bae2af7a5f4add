"""A model's slices, their arenas and their sizes, with no engine."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import fnllm
from experiments import shapes
from fnllm import cli
from fnllm.models import mesh
from fnllm.models.checkpoint import loader, tensors
from fnllm.models.kv_layout import arrange, of_slice
from tests import checkpoints, engines
from tests.pipeline import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.write(tmp_path_factory.mktemp("hybrid"), "hybrid")


@pytest.mark.parametrize(
    ("layers", "stages", "sizes"), [(4, 4, [1] * 4), (5, 2, [3, 2]), (10, 4, [2, 3, 3, 2])]
)
def test_spare_layers_go_to_the_stages_before_the_last(tiny, layers, stages, sizes):
    model = loader.read_model(tiny)
    parts = dataclasses.replace(model, layers=model.layers[:1] * layers).slices(stages)
    assert [len(x.layers) for x in parts] == sizes
    assert [x.first_layer for x in parts] == [0, *itertools.accumulate(sizes[:-1])]
    assert ["embedding" in x.weight_specs for x in parts] == [x is parts[0] for x in parts]
    assert ["head" in x.weight_specs for x in parts] == [x is parts[-1] for x in parts]


def test_a_stage_reads_only_its_own_tensors(tiny, monkeypatch):
    names, read = [], tensors.FileTensor.read
    monkeypatch.setattr(tensors.FileTensor, "read", lambda x: names.append(x.name) or read(x))
    loader.read(tiny, np.dtype("float32"), None, None, part=lambda x: x.slices(3)[1])
    assert {x for x in names if not x.startswith("model.layers.1.")} == {"model.norm.weight"}
    assert len(names) == 1 + len(checkpoints.LAYERS["qwen3"][1])


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("name", ["Gemma-3-1B", "Gemma-4-26B-A4B", "Qwen3.5-0.8B", "DeepSeek-R1"])
def test_a_stage_has_room_for_its_part_of_every_page(tmp_path, name, stages):
    model = loader.read_model(shapes.write_config(name, tmp_path))
    layout, [whole] = arrange([model], 64, "bfloat16")
    arenas = [of_slice(x, layout, whole, "bfloat16")[0] for x in model.slices(stages)]
    for pool, depth in enumerate(layout.depths):
        held = [x.starts[pool] + i for x in arenas for i in range(x.depths[pool])]
        assert held == list(range(len(held)))
        assert len(held) == depth or pool == layout.paged  # A state ends in padding.
        for own in (x for x in arenas if x.depths[pool]):
            sheets = np.arange(0, 3 * layout.unit_sheets, depth)
            firsts = own.own_sheets(pool, sheets)
            assert np.diff(firsts).min() >= own.depths[pool]
            lasts = firsts + own.depths[pool] - 1
            assert (lasts // own.unit_sheets == sheets // layout.unit_sheets).all()


def test_neighbours_share_devices_if_there_are_too_few():
    count = jax.device_count()
    ids = [[x.id for x in own.devices] for own in mesh.of_pipeline(2 * count, 1, None)]
    assert ids == [[x.id] for x in jax.devices() for _ in range(2)]


def test_the_plan_sizes_each_stage(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The command sets it.
    model = shapes.write_config("Llama-3.1-70B", tmp_path)
    flags = f"plan --model {model} --device_memory 60GiB --host_available 900GiB --kernels xla"
    assert cli.main(flags.split()) == 2
    assert cli.main([*flags.split(), "--pipeline_parallel_size=4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    weights = [x["weights"] for x in plan["pipeline_stages"]]
    assert round(sum(weights) / 2e9, 1) == 70.6
    assert plan["device_bytes"]["weights"] == max(weights) == weights[0] > weights[1]
    page = 64 * 20 * 2 * 8 * 128 * 2  # Tokens, a stage's layers, and the bytes of one token.
    assert {x["arena"] for x in plan["pipeline_stages"]} == {plan["pages"][0] * page}
    assert 0.9 * 60 * 2**30 < sum(plan["device_bytes"].values()) < 60 * 2**30


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pipeline_parallel_size": 5}, "the model has only 4 layers"),
        ({"num_scheduler_steps": 2}, "num_scheduler_steps must be 1"),
        ({"draft_model": "itself"}, "draft_model cannot go with pipeline_parallel_size"),
        ({"drafter": fnllm.Drafter(print)}, "drafter cannot go with pipeline_parallel_size"),
        ({"transfer_host": "127.0.0.1"}, "transfer_host has no effect"),
        ({"tensor_parallel_size": 512}, "tensor_parallel_size is 512, but JAX has"),
        ({"mesh": 3}, "the mesh has 3 devices, but 2 stages of 1 device"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(folder, changes, cause):
    changes = {k: folder if x == "itself" else x for k, x in changes.items()}
    changes |= {"mesh": engines.mesh(changes["mesh"])} if "mesh" in changes else {}
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.Engine(folder, **{"pipeline_parallel_size": 2} | changes)


def test_an_encoder_is_refused(checkpoint_of):
    with pytest.raises(fnllm.InputError, match="an encoder-decoder model cannot have a pipeline"):
        fnllm.Engine(checkpoint_of("t5"), pipeline_parallel_size=2)
