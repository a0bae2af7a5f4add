"""Prefill workers in the tests' own process, whose turns a test can take itself."""

import threading
import time
from unittest import mock

import fnllm
from fnllm.disagg.kv_producer import KvProducer
from tests import engines, invariants

SIZES = engines.SMALL | {"speculative_tokens": 3, "max_loras": 1}


def options(folder, **changes):
    given = engines.options(folder, **SIZES | changes)
    return {
        k: v for k, v in given.items() if k not in ("num_scheduler_steps", "skip_tokenizer_init")
    }


class Prefill:
    """It serves by itself while `running` is set."""

    def __init__(self, folder, **changes):
        self.running, self._lock = threading.Event(), threading.Lock()
        self.running.set()
        with mock.patch("fnllm.disagg.kv_producer.KvProducer", self._capture):
            self.worker = fnllm.PrefillWorker(folder, **options(folder, **changes))
        self.address, self.core = self.worker.address, self.sender._core

    def _capture(self, *args):
        self.sender = KvProducer(*args)
        self.step, self.sender.step = self.sender.step, self._step_if_running
        return self.sender

    def _step_if_running(self):
        self.running.wait(0.01)
        with self._lock:
            if self.running.is_set():
                self.step()

    def pause(self):
        self.running.clear()
        with self._lock:
            pass

    def assert_clean(self):
        self.pause()
        until(lambda: self.step() or not self.sender.jobs)
        self.step()
        invariants.assert_idle(self.core.model_runner.config.scheduler, self.core.scheduler.state)
        self.running.set()


def until(condition, seconds=120):
    """The limit only ends a test that would hang."""
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def drain(engine):
    updates = []

    def step():
        updates.extend(engine.step(0.01))
        engines.assert_conserved(engine)
        return not engine.busy

    until(step)
    return updates


def assert_clean(engine):
    receiver = engine._core.kv_connector
    until(lambda: receiver.poll() or not any(link.pulls for link in receiver.links))
    assert not receiver._transfers
    assert not receiver._job_of
    engines.assert_clean(engine)


def skip_ahead(core, seconds):
    core._began -= round(seconds * 1e9)
