"""Ray for the tests, on loopback, and ways to step and to kill an Engine's replicas.

FNLLM_TEST_FULL_SIZE runs every kind of model under 2 and 3 replicas, and the cluster's tests with
10,000 rows and 200 streams.
"""

import contextlib
import os
import signal
import tempfile
import time
from unittest import mock

import ray
from ray import cluster_utils

from fnllm.replicas import ray_cluster

FULL_SIZE = bool(os.environ.get("FNLLM_TEST_FULL_SIZE"))
PATIENCE = 600  # Seconds after which a test that hangs fails.
NODE = {"resources": {"TPU": 0}, "dashboard_agent_listen_port": 0}


@contextlib.contextmanager
def cluster(nodes):
    """A head with no CPUs and so many nodes with one each. Child processes can join it."""
    with (
        tempfile.TemporaryDirectory(prefix="ray-") as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
        ray_cluster.on_loopback(),
    ):
        made = cluster_utils.Cluster()
        try:
            made.add_node(num_cpus=0, include_dashboard=False, **NODE)
            for _ in range(nodes):
                made.add_node(num_cpus=1, **NODE)
            yield made
        finally:
            ray.shutdown()
            made.shutdown()


def until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return result


def sessions(engine):
    return {x.replica: x for x in engine._client.sessions}


@contextlib.contextmanager
def held(engine):
    """The replicas step only when `advance` says so, so that a test knows how far they are."""
    engine._client.set_paused(True)
    try:
        yield
    finally:
        engine._client.set_paused(False)


def advance(engine, steps):
    """Returns the updates of those steps."""
    updates = []
    for session in sessions(engine).values():
        for _ in range(steps):
            session.ask("step").result(PATIENCE)
    while more := engine.step(0.2):
        updates += more
    return updates


def kill(engine, replica):
    """Returns once the Engine's thread for that replica has noticed."""
    session = sessions(engine)[replica]
    os.kill(session.description.pid, signal.SIGKILL)
    until(lambda: session.failure)


def await_replicas(engine, count):
    """The Engine hears of a replica's return at its next step or request."""

    def ready():
        engine._client.step()
        return sum(x.is_ready for x in sessions(engine).values()) == count

    until(ready)


def drain(engine):
    updates, end = [], time.monotonic() + PATIENCE
    while engine.busy:
        assert time.monotonic() < end
        updates += engine.step(1)
    return updates
