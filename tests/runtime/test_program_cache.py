"""The programs that are stored under a `program_key`, and found without tracing."""

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import fnllm
import fnllm_kernels
from fnllm import arrays
from fnllm.models.layers.mlp import GatedMlp
from fnllm.runtime import compile_cache, model_executables, program_key, scheduler_executables
from fnllm.runtime.aot import Executable, compile_all
from fnllm.scheduler import policies
from tests import engines

CPU = jax.local_devices(backend="cpu")[0]
MASK = np.array([False, False, True, True])


@pytest.fixture
def configure():
    before = {}

    def update(**values):
        for name, value in values.items():
            before.setdefault(name, jax.config.values[name])
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    yield update
    update(**before)


@pytest.fixture
def folder(tmp_path, configure):
    configure(jax_compilation_cache_dir=str(tmp_path), jax_persistent_cache_min_compile_time_secs=0)
    compile_cache.enable()
    return tmp_path


def run(fn=arrays.first, argument=MASK, options=()):
    """The result, and whether the function was traced."""
    with engines.Compilations() as compilations, warnings.catch_warnings(action="error"):
        program = Executable(CPU, dict(options), fn, argument)
        result = program(argument)
        assert program.out_info.shape == result.shape
    return result.tolist(), bool(compilations.traced)


def test_a_stored_program_is_not_traced(folder):
    assert [run(), run()] == [(2, True), (2, False)]


def test_a_program_that_came_from_the_cache_of_jax_is_stored_with_its_code(folder):
    run()
    shutil.rmtree(folder / "programs")
    assert [run(), run()] == [(2, True), (2, False)]


def test_each_input_of_the_compiler_is_in_the_key(folder, monkeypatch):
    run()
    assert run(argument=MASK[1:]) == (1, True)
    assert run(options={"xla_backend_optimization_level": 0}) == (2, True)
    with jax.numpy_rank_promotion("warn"):
        assert run() == (2, True)
    for name in "XLA_FLAGS", "FNLLM_CPU_TARGET":
        with monkeypatch.context() as patch:
            patch.setenv(name, os.environ.get(name, "") + " ")
            assert run() == (2, True)
    assert run() == (2, False)


def test_a_static_argument_is_in_the_key(folder):
    results = [run(functools.partial(arrays.count, axis=x), np.tri(2) > 0) for x in (0, 1, 0)]
    assert results == [([2, 1], True), ([1, 2], True), ([2, 1], False)]


def test_a_function_from_outside_is_never_stored_whatever_its_name(folder):
    for _ in range(2):
        assert run(functools.wraps(arrays.first)(lambda x: 1 + arrays.first(x))) == (3, True)
    assert not list(folder.glob("programs/*"))


def test_a_patch_is_not_hidden_and_does_not_outlive_itself(folder, monkeypatch):
    run()
    with monkeypatch.context() as patch:
        for shift in 1, 2:  # One line of code, and so one name.
            patch.setattr(arrays, "arange", lambda n, shift=shift: np.arange(n) - shift)
            assert run() == (2 - shift, True)
    assert run() == (2, False)
    monkeypatch.setattr(arrays, "OUT_OF_RANGE", 7)
    assert run() == (2, True)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + x[:98:-1]])
def test_a_damaged_entry_is_replaced_without_a_warning(folder, damage):
    run()
    [entry] = folder.glob("programs/*-cache")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [(2, True), (2, False)]


def test_threads_that_share_an_executable_store_it_whole(folder):
    run()
    shutil.rmtree(folder / "programs")  # JAX's own cache still has it.
    compile_all([Executable(CPU, {}, arrays.first, MASK)] * 4, threads=4)
    assert run() == (2, False)


def test_a_folder_that_cannot_be_used_costs_a_warning(folder):
    (folder / "programs").touch()
    with pytest.warns(UserWarning, match="cannot use its cache"):
        assert Executable(CPU, {}, arrays.first, MASK)(MASK) == 2


def test_the_oldest_programs_are_deleted(folder, monkeypatch):
    run()
    [entry] = folder.glob("programs/*-cache")
    monkeypatch.setattr(compile_cache, "PROGRAM_BYTES", int(2.5 * entry.stat().st_size))
    traced = [run(argument=MASK[:n])[1] for n in (1, 2, 3, 3, 1)]
    assert traced == [True, True, True, False, True]
    assert len(list(folder.glob("programs/*-cache"))) == 2


@pytest.mark.parametrize(
    "off",
    [
        {"jax_enable_compilation_cache": False},
        {"jax_compilation_cache_dir": ""},
        {"jax_compilation_cache_max_size": 0},
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_settings_that_turn_off_the_cache_of_jax_turn_it_off(folder, configure, off):
    configure(**off)
    assert [run(), run()] == [(2, True), (2, True)]
    assert not list(folder.rglob("*-cache"))


def test_a_changed_source_is_never_served_nor_stored_under_the_wrong_hash(tmp_path):
    for package in fnllm, fnllm_kernels:
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    source = tmp_path / "fnllm" / "arrays.py"
    script = """if True:
        import pathlib, sys, jax, numpy
        from fnllm import arrays
        from fnllm.runtime import aot, compile_cache
        compile_cache.enable()
        for edited in sys.argv[1:]:
            pathlib.Path(arrays.__file__).write_text(edited)
        mask = numpy.array([False, False, True])
        print(aot.Executable(jax.devices("cpu")[0], {}, arrays.first, mask)(mask))
    """

    def start(*edited):
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", script, *edited]
        result = int(subprocess.check_output(command, cwd=tmp_path, env=env))
        return result, len(list(tmp_path.glob("cache/programs/*-cache")))

    # Only a function that `first` calls differs, and it stays on its line.
    edited = source.read_text().replace("return jnp.arange(", "return -1 + jnp.arange(")
    assert [start(), start(edited), start()] == [(2, 1), (2, 1), (1, 2)]


def reopened(tiny, **changes):
    """What an engine with no program in memory generates, and the functions that it traces."""
    model_executables.shared._alive.clear()
    scheduler_executables.shared._alive.clear()
    with engines.Compilations() as compilations, engines.make(tiny, **changes) as engine:
        [out] = engine.generate([engines.prompt(5)], engines.greedy(1))
    return engines.bits(out), compilations.traced & {"plan_step", "apply_layer", "sample"}


def test_an_engine_traces_only_what_holds_a_users_policy(tiny):
    bits, _ = reopened(tiny)
    assert reopened(tiny) == (bits, set())
    own = fnllm.max_utilization()._replace(order=lambda state, requests: requests.priority)
    assert reopened(tiny, policy=own) == (bits, {"plan_step"})


def test_the_key_tells_options_apart_and_refuses_a_layer_from_outside(engine):
    config = engines.runner(engine).config
    changes = [{"policy": x} for x in policies.POLICIES.values()] + [{"prefix_caching": False}]
    keys = {program_key.of(dataclasses.replace(config.scheduler, **x)) for x in changes}
    assert len(keys) == len(changes) and program_key.of(config.scheduler) in keys

    class Own(GatedMlp):
        pass

    layer = config.device.model.layers[0]
    with pytest.raises(program_key.UncacheableError, match="Own"):
        program_key.of(dataclasses.replace(layer, feed_forward=Own(**vars(layer.feed_forward))))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", engines.COMBINED),
        ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}),
        ("t5", engines.SMALL),
    ],
)
def test_every_built_in_program_has_a_key(checkpoint_of, monkeypatch, family, options):
    """Or a start would be slower, and nothing else would tell."""
    monkeypatch.setattr(Executable, "compile", lambda self: lambda *_: self.out_info)
    with engines.make(checkpoint_of(family), **options) as engine:
        model = engines.runner(engine).executables
        model.forward(8, False)
        if engine.is_encoder_decoder:
            model.encoder(32)
        factories = model.factory, engines.scheduler(engine)._executables.factory
        programs = [x for factory in factories for ref in factory._executables if (x := ref())]
    assert len([x for x in programs if not x._key]) == 1  # The callback that makes the arena.
