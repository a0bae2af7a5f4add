import resource
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from fnllm.runtime import compile_cache


@pytest.fixture(params=[-1, 2**20], ids=["unbounded", "bounded"])
def folder(request, tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_compilation_cache_max_size": request.param,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if request.param > 0:
        pytest.importorskip("filelock")
    before = {name: jax.config.values[name] for name in settings}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(settings)
    compile_cache.enable()
    yield tmp_path
    use(before)


def is_read_from_disk(factor=3):
    """Runs a function that JAX has not seen, so that only the folder can spare the compilation."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        assert jax.jit(lambda x: factor * x)(np.int32(2)).item() == 2 * factor
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_an_entry_that_was_cut_short_is_replaced_without_a_warning(folder, kept):
    assert not is_read_from_disk()
    [entry] = folder.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:kept])
    with warnings.catch_warnings(action="error"):
        assert [is_read_from_disk(), is_read_from_disk()] == [False, True]


def test_a_write_that_fails_leaves_no_part_of_an_entry(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            is_read_from_disk()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [*folder.glob("*-cache"), *folder.glob("*.partial")]
    with warnings.catch_warnings(action="error"):
        assert [is_read_from_disk(), is_read_from_disk()] == [False, True]


def test_the_limit_on_the_cache_size_holds(tmp_path):
    pytest.importorskip("filelock")
    cache = compile_cache.AtomicCache(str(tmp_path), max_size=250)
    for key, size in ("a", 100), ("b", 100), ("c", 100), ("d", 300):
        cache.put(key, bytes(size))
    assert {x.name for x in tmp_path.glob("*-cache")} == {"b-cache", "c-cache"}


def test_a_full_cache_makes_room_for_several_entries_at_once(tmp_path):
    cache, counts = compile_cache.AtomicCache(str(tmp_path), max_size=160), []
    for key, size in enumerate([10] * 20 + [160]):
        cache.put(str(key), bytes(size))
        counts.append(len([*tmp_path.glob("*-cache")]))
    assert counts == [*range(1, 17), 14, 15, 16, 14, 1]
