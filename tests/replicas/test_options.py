"""What is refused before Ray starts, and the request that a replica is sent."""

import dataclasses
import inspect
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import types

import psutil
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
    ],
)
def test_bad_options_are_refused(tiny, options, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.Engine(tiny, **options)


@pytest.mark.slow
def test_the_replicas_own_options_are_checked_before_ray_starts(tiny):
    pytest.importorskip("ray")
    with pytest.raises(fnllm.InputError, match="max_num_seqs must be"):
        fnllm.Engine(tiny, data_parallel_size=2, max_num_seqs=0)
    with pytest.raises(fnllm.InputError, match="give tensor_parallel_size"):
        fnllm.Engine(tiny, data_parallel_size=2, mesh=engines.mesh(2))


def test_the_missing_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "fnllm.replicas.startup", raising=False)
    monkeypatch.delattr("fnllm.replicas.startup", raising=False)
    with pytest.raises(fnllm.InputError, match=r"replicas need ray.*\[ray\]"):
        fnllm.Engine(tiny, data_parallel_size=2)


@pytest.mark.slow
def test_rays_settings_are_undone_and_no_other_variable_is(monkeypatch):
    pytest.importorskip("ray")
    from ray._private import worker
    from ray._private.runtime_env import uv_runtime_env_hook

    from fnllm.replicas import ray_cluster

    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "x.py"])
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with ray_cluster.on_loopback():
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert worker._maybe_modify_runtime_env(None, True) is None  # So uv installs nothing.
        monkeypatch.setenv("OF_ANOTHER_THREAD", "1")
    ray_cluster.reset_auth_token_state()
    assert dict(os.environ) == before | {"OF_ANOTHER_THREAD": "1"}


STOPPED = """
import psutil, time
from fnllm.replicas import ray_cluster

with ray_cluster.connected(""):
    print(*(x.pid for x in psutil.Process().children(recursive=True)), flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
def test_sigterm_leaves_nothing_of_the_private_ray():
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        command, variables = [sys.executable, "-c", STOPPED], os.environ | {"RAY_TMPDIR": folder}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as child:
            started = [psutil.Process(int(x)) for x in child.stdout.readline().split()]
            child.terminate()
        assert (child.returncode, os.listdir(folder)) == (143, [])
    _, left = psutil.wait_procs(started, 30)
    assert started and all(x.status() == psutil.STATUS_ZOMBIE for x in left)


@pytest.mark.slow
def test_a_start_ends_if_a_lost_replica_is_not_placed_again():
    pytest.importorskip("ray")
    from fnllm.replicas import startup

    unplaced = types.SimpleNamespace(is_unplaced_for=lambda seconds: True)
    with pytest.raises(ConnectionError, match=r"in 3 s \(ray_timeout\)"):
        startup._await_sessions([unplaced], queue.SimpleQueue(), 3)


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


def test_an_id_is_in_use_until_its_last_update_is_read_or_dropped(engine):
    for free in engine.step, lambda: engine.cancel("own"):
        engine.submit([5], engines.greedy(1), request_id="own")
        engine.generate([[6]], engines.greedy(9))  # Its steps finish the other request too.
        with pytest.raises(fnllm.InputError, match="'own' is in use"):
            engine.submit([5], request_id="own")
        free()
    engine.cancel(engine.submit([5], request_id="own"))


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
