"""What is refused before Ray starts, and the request that a replica is sent."""

import dataclasses
import inspect
import pickle
import subprocess
import sys

import pytest

import fnllm
from fnllm import SamplingParams
from tests import engines
from tests.engines import bits, completions, drain, prompt


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data_parallel_size": 0}, "data_parallel_size must be"),
        ({"ray_address": "ray://head:10001"}, "HOST:PORT or auto"),
        ({"ray_num_cpus": 2}, "ray_num_cpus has no effect with data_parallel_size 1"),
        ({"data_parallel_size": 2, "ray_num_gpus": 2}, "ray_num_gpus must be"),
        ({"data_parallel_size": 2, "max_num_seqs": 0}, "max_num_seqs must be"),
        ({"data_parallel_size": 2, "mesh": engines.mesh(2)}, "give tensor_parallel_size"),
    ],
)
def test_bad_options_are_refused(tiny, options, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.Engine(tiny, **options)


def test_the_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "fnllm.replicas.startup", raising=False)
    monkeypatch.delattr("fnllm.replicas.startup", raising=False)
    with pytest.raises(fnllm.InputError, match=r"replicas need ray.*\[ray\]"):
        fnllm.Engine(tiny, data_parallel_size=2)


@pytest.mark.slow
def test_ray_is_not_imported_without_replicas():
    code = "import sys, fnllm.cli.generate, fnllm.cli.serve; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_methods_show_their_own_arguments_and_results():
    assert "data_parallel_size" in inspect.signature(fnllm.AsyncEngine).parameters
    for owner in fnllm.Engine, fnllm.AsyncEngine:
        signature = inspect.signature(owner.generate)
        assert list(signature.parameters)[:3] == ["self", "prompts", "params"]
        assert signature.return_annotation == list[fnllm.Completion]
        assert owner.generate.__doc__.startswith("Completes each prompt")


def test_a_pickled_request_builds_the_same_choices(engine):
    params = SamplingParams(max_tokens=6, n=3, stop="ab", structured_outputs={"regex": "[a-z]+"})
    choices = engine._preparer.submit(prompt(9), params, request_id="first")
    request = dataclasses.replace(pickle.loads(pickle.dumps(choices[0].request)), request_id="copy")
    engine._client.queue(choices)
    engine._client.queue(engine._preparer.sequence_builder.sequences(request, None, [2, 0]))
    done = completions(drain(engine))
    assert len(done) == 5
    assert len({x.seed for x in done.values()}) == 3
    assert [bits(done["copy", i]) for i in (0, 2)] == [bits(done["first", i]) for i in (0, 2)]
