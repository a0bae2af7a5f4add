"""A family from outside the package: examples/own_family.py."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnllm
from examples import own_family
from fnllm.models import registry
from fnllm.models.checkpoint import loader
from fnllm.tools.verify import local
from tests import checkpoints, engines
from tests.tools.test_verify import ALL_ON, BY_NAME, SIZES


def write_config(folder, model_type="snake"):
    config = checkpoints.CONFIG | {"model_type": model_type, "architectures": None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_example_is_short():
    assert len(Path(own_family.__file__).read_text().splitlines()) < 60


def test_an_installed_package_offers_a_family(tmp_path, monkeypatch):
    with pytest.raises(fnllm.InputError, match="model_type 'offered' is not supported"):
        loader.read_model(write_config(tmp_path, "offered"))
    (package := tmp_path / "site" / "snake-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: snake\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[fnllm.families]\noffered = examples.own_family:SNAKE\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(package.parent)])
    assert isinstance(loader.read_model(tmp_path).layers[0].feed_forward, own_family.SnakeMlp)
    assert registry.user_families().keys() & {"offered", "llama", "qwen2"} == {"offered"}


@pytest.mark.slow
def test_it_is_trained_saved_and_exact(tmp_path):
    model, weights = fnllm.load(write_config(tmp_path), load_format="dummy")
    ids = np.array([engines.prompt(80)])

    def loss(weights):
        return fnllm.logprobs(model, weights, ids).sum()

    value_and_grad = jax.jit(jax.value_and_grad(loss))
    value, gradient = value_and_grad(weights)
    for name in "frequency", "sinks":

        def moved(by, name=name):
            first = weights["layers"][0] | {name: weights["layers"][0][name] + by}
            return value_and_grad(weights | {"layers": [first, *weights["layers"][1:]]})[0]

        slope = (moved(0.01) - moved(-0.01)) / 0.02
        np.testing.assert_allclose(gradient["layers"][0][name].sum(), slope, rtol=0.03)

    fnllm.save(tmp_path / "saved", model, weights)
    assert value_and_grad(fnllm.load(tmp_path / "saved")[1])[0] == value

    # The worker is a new process, which has not imported the example.
    rows = [*ALL_ON, BY_NAME["transfer, overlap, speculation"]]
    assert [x for x in local.verify(tmp_path / "saved", rows, **SIZES) if not x.ok] == []
