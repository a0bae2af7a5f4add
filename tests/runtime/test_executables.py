import gc
import weakref
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from fnllm.runtime import executable_cache, weight_update
from fnllm.runtime.aot import Executable, ExecutableFactory
from fnllm.runtime.executable_cache import ExecutableCache
from fnllm.runtime.model_executables import ModelExecutables
from fnllm.runtime.scheduler_executables import SchedulerExecutables
from tests import engines

CPU = jax.local_devices(backend="cpu")[0]


@pytest.mark.parametrize(
    "make", [ModelExecutables, lambda config: SchedulerExecutables(config.scheduler, True)]
)
def test_a_dropped_set_is_freed_without_the_collector(engine, make):
    gc.disable()
    try:
        dropped = weakref.ref(make(engines.runner(engine).config))
        assert dropped() is None
    finally:
        gc.enable()


def double(x):
    return 2 * x


def count_executables():
    return len(CPU.client.live_executables())


def test_a_dropped_program_frees_its_executable_though_its_function_lives():
    program = Executable(CPU, {}, double, np.zeros(3, np.int32))
    program.compile()
    before = count_executables()
    del program
    assert count_executables() < before


class Doubling:
    def __init__(self, size):
        self.factory = ExecutableFactory(CPU, {})
        self.run = self.factory(double, np.zeros(size, np.int32))


def used(cache, size):
    (made := cache(size)).run.compile()
    return weakref.ref(made)


@pytest.fixture
def cache(monkeypatch):
    """With room for two compiled sets, and apart from the sets of other tests."""
    (sample := Doubling(2)).run.compile()
    monkeypatch.setattr(executable_cache, "KERNELS_KEPT", 2 * sample.factory.kernels)
    monkeypatch.setattr(executable_cache, "_recent", type(executable_cache._recent)())
    return ExecutableCache(Doubling)


def test_the_least_recently_used_sets_go_once_their_kernels_pass_the_budget(cache):
    first, second, _, third, _ = (used(cache, x) for x in (2, 3, 2, 4, 5))
    assert second() is None and first() and third()


def test_sets_that_compiled_nothing_cost_nothing(cache):
    first = used(cache, 2)
    for size in range(3, 30):
        cache(size)
    assert first() is cache(2)


def test_a_set_in_use_is_never_compiled_again(cache):
    held = used(cache, 2)()
    for size in range(3, 7):
        used(cache, size)
    with engines.Compilations() as compilations:
        assert cache(2).run(np.int32([1, 2])).tolist() == [2, 4]
    assert compilations.count == 0 and cache(2) is held


def test_the_latest_set_of_each_kind_stays_whatever_its_size(cache, monkeypatch):
    monkeypatch.setattr(executable_cache, "KERNELS_KEPT", 0)
    first, other = used(cache, 2), ExecutableCache(Doubling)
    second = used(other, 2)
    assert first() is cache(2) and second() is other(2)
    cache(3)
    assert first() is None and second()


def test_a_closed_engine_holds_no_programs(tiny):
    with engines.make(tiny) as engine:
        runner = weakref.ref(engines.runner(engine))
        scheduler = weakref.ref(engines.scheduler(engine))
    assert runner() is None and scheduler() is None


def test_an_open_engine_keeps_its_programs_for_new_weights(engine):
    runner = engines.runner(engine)
    needs = runner.config.device.model, runner.base_weights
    before = [weakref.ref(x) for x in weight_update.executables(*needs)]
    weight_update._overwriting.cache_clear()
    assert {x() for x in before} == weight_update.executables(*needs)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_memory_maps_level_off_over_engines_of_several_sizes(qwen3_5, monkeypatch):
    # With less than either set of one engine holds, the level is reached at the second.
    monkeypatch.setattr(executable_cache, "KERNELS_KEPT", 100)
    options = engines.SMALL | {"speculative_tokens": 1, "max_loras": 1, "num_scheduler_steps": 1}
    closed, readings = [], []
    for slots in 2, 3:
        with engines.make(qwen3_5, max_num_seqs=slots, **options) as engine:
            engine.warm_up()
        closed.append(engine)
        readings.append((Path("/proc/self/maps").read_text().count("\n"), count_executables()))
    (maps, executables), (later_maps, later_executables) = readings
    assert later_maps < maps + 500 and later_executables <= executables
