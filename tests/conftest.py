import functools
import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from tests import checkpoints, engines


def configure_jax(**settings):
    """The processes that tests start get them too, and so find this one's cached programs."""
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


configure_jax(jax_num_cpu_devices=int(os.environ.get("JAX_NUM_CPU_DEVICES", "4")))  # For meshes.
if jax.__version_info__ >= (0, 12):
    # Each warpgroup in the Mosaic interpreter holds one of XLA's threads and waits for another.
    os.environ.setdefault("PJRT_NPROC", "16")
# Tracing takes much of a run, and these make it cheaper.
configure_jax(jax_traceback_in_locations_limit=0)
gc.set_threshold(100_000, 20, 100)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """One cache for the workers and their children: a fresh one, unless the caller names it."""
    base = tmp_path_factory.getbasetemp()
    fresh = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    configure_jax(
        jax_compilation_cache_dir=os.environ.get("JAX_COMPILATION_CACHE_DIR", str(fresh)),
        # Small programs too, since every file starts with none in memory.
        jax_persistent_cache_min_compile_time_secs=0.01,
    )


@pytest.fixture(scope="module", autouse=True)
def few_executables():
    """Those that `jax.jit` keeps would use up the process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Qwen3 with a byte-level tokenizer."""
    if engines.CHECKPOINT:
        return Path(engines.CHECKPOINT)
    return checkpoints.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The folder of a small random Gemma 3: two layers with a window of 40, and a full one."""
    return checkpoints.write(tmp_path_factory.mktemp("gemma"), model_type="gemma3_text")


@pytest.fixture(scope="session")
def qwen3_5(tmp_path_factory):
    """A small random Qwen3.5: attention between two layers of the gated delta rule."""
    return checkpoints.write(tmp_path_factory.mktemp("qwen3_5"), model_type="qwen3_5_text")


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """A small random Granite 4.0-H: attention between two Mamba-2 layers."""
    return checkpoints.write(tmp_path_factory.mktemp("granite"), model_type="granitemoehybrid")


@pytest.fixture
def engine(tiny):
    """A fresh engine, which must be left with every page and row free or evictable."""
    with engines.make(tiny) as made:
        yield made
        engines.assert_clean(made)


@pytest.fixture(scope="session")
def reference(tiny):
    return engines.Reference(tiny)


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Gives the folder of a small random checkpoint of a `model_type`."""
    return functools.cache(lambda x: checkpoints.write(tmp_path_factory.mktemp(x), model_type=x))
