"""Two real processes, with a CPU device each, joined by `jax.distributed`."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests import meshes, processes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")


def run(folder, *acts, victim):
    """What each process said of each act. The victim says nothing of the last."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        said = []
        for rank in range(2):
            command = [
                sys.executable,
                "-m",
                "tests.processes",
                *map(str, (port, rank, folder, *acts)),
            ]
            root, env = Path(__file__).parents[2], os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
            child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, cwd=root)
            stack.enter_context(child)
            stack.callback(child.kill)
            lines = (json.loads(x[5:]) for x in child.stdout if x.startswith("said "))
            said.append(itertools.islice(lines, len(acts) - (rank == victim)))
        return [dict(zip(acts, lines, strict=False)) for lines in said]


@pytest.fixture(scope="module")
def folder(checkpoint_of):
    return checkpoint_of(meshes.MODEL_TYPE)


@pytest.fixture(scope="module")
def planned(folder):
    """The acts that end before an engine is compiled."""
    return run(folder, "quotas", "other_options", victim=None)


@pytest.fixture(scope="module")
def said(folder):
    others = "other_options", "other_calls", "other_weights", "leaving:raising", "leaving:quietly"
    return run(folder, "life", "led", *others, "loss:1:SIGSTOP", victim=1)


@pytest.mark.slow
def test_they_have_the_bits_of_the_same_mesh_in_one_process(folder, said):
    first, second = (x["life"] for x in said)
    assert first == second
    alone = meshes.alone(folder, tensor_parallel_size=2, **processes.ONE_SIZE)
    assert first["outs"] == [[x.token_ids, x.logprobs] for x in alone]
    assert first["unseeded"][0] != first["unseeded"][1]
    assert first["versions"] == [1] * 3 + [2] * 6  # One burst came before the update.
    assert 2 * first["held"] == first["all"]


@pytest.mark.slow
def test_one_can_follow_the_calls_of_the_other(said):
    first, second = (x["led"] for x in said)
    together = said[0]["life"]["outs"]
    assert first == {"outs": [*together, together[0]], "version": 1}
    assert "100 tokens in, 20 out" in second["explained"]


@pytest.mark.slow
def test_both_take_the_quotas_of_the_one_with_less_memory(planned):
    (roomy, first), (tight, second) = (x["quotas"] for x in planned)
    assert first == second
    assert first["readings"]["host_available"] == processes.AVAILABLE[1]
    assert first["readings"]["local_ranks"] == 2  # They have found that they share a host.
    for name in "device_quota_bytes", "host_quota_bytes":
        assert 0 < first[name] < tight[name] < roomy[name]


@pytest.mark.slow
def test_options_that_differ_are_refused_at_the_start(planned):
    for own in planned:
        assert "must agree on max_num_seqs, but have 2 and 3" in own["other_options"]["error"]


@pytest.mark.slow
def test_options_calls_and_weights_that_differ_are_refused_by_both(said):
    for own in said:
        assert "must agree on max_num_seqs, but have 2 and 3" in own["other_options"]["error"]
        assert "must make the same calls" in own["other_calls"]["error"]
        assert "must agree on the weights" in own["other_weights"]["error"]


@pytest.mark.slow
def test_one_that_leaves_tells_the_other(said):
    assert said[0]["leaving:quietly"] == {"error": "process 1 has closed its Engine"}
    assert said[0]["leaving:raising"]["error"].startswith("process 1 has failed with InputError")


@pytest.mark.slow
def test_a_silent_peer_ends_the_run(said):
    end = said[0]["loss:1:SIGSTOP"]
    assert end["lost"] == "process 1 is lost: it has been silent for 4 s (peer_timeout)"
    assert not end["busy"]


@pytest.mark.slow
def test_killing_the_coordinator_ends_the_other(folder):
    """`run` reads until a process has said it all or has ended."""
    _, second = run(folder, "other_options", act := "loss:0:SIGKILL", victim=0)
    assert "other_options" in second
    assert act not in second or "process 0 is lost" in second[act]["lost"]
