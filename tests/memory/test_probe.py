import ctypes
import functools
import os
import resource
import types

import jax
import psutil
import pytest
from jaxlib import xla_client

from fnllm import InputError
from fnllm.config.options import SizeOptions
from fnllm.memory import planner, probe
from fnllm.models.checkpoint import loader
from tests.machines import GIB, MIB

V2 = "30 23 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "35 30 0:31 {top} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "36 30 0:32 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "37 30 0:33 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def v2(limit, used=0, cache=0, high="max"):
    stat = f"anon 1\nfile {used}\nshmem 7\nactive_file {cache // 2}\ninactive_file {cache // 2}"
    return {"max": limit, "high": high, "current": used, "stat": stat}


def v1(limit, used=0, cache=0, inherited=2**63 - 4096):
    stat = f"inactive_file 1\ntotal_inactive_file {cache}\nhierarchical_memory_limit {inherited}"
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


def write_tree(root, mounts, membership, groups, top="/"):
    files = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts.format(top=top)}
    for group, contents in groups.items():
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": x for name, x in contents.items()}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("mounts", "membership", "top", "groups", "left"),
    [
        (V2, "0::/", "/", {"": v2(1000, used=700, cache=200)}, 500),
        (V2, "0::/a/b", "/", {"a/b": v2("max", used=5)}, None),
        (V2, "0::/a/b", "/", {"a": v2(1000, used=900), "a/b": v2(500, used=100)}, 100),
        (V2, "0::/a/b", "/", {"a": v2(1000, used=200), "a/b": v2(500, used=100)}, 400),
        (V2, "0::/a/b", "/", {"a": v2(1000), "a/other": v2(10)}, 1000),
        (V2, "0::/a", "/", {"a": v2("max", used=100, high=300)}, 200),
        (V2, "0::/a", "/", {"a": v2(100, used=150)}, 0),
        (V2, "0::/a b/c:d", r"/a\040b", {"": v2(900), "c:d": v2(300)}, 300),
        (V2, "0::/../elsewhere", "/", {"": v2(900)}, 900),
        (V1, "4:memory:/a\n2:cpu,cpuacct:/b\n0::/", "/", {"memory/a": v1(1000, 700, 200)}, 500),
        (V1, "4:memory:/a/b", "/", {"memory/a": v1(800, 700), "memory/a/b": v1(900, 10)}, 100),
        (V1, "4:memory:/docker/x", "/docker/x", {"memory": v1(1000, 100)}, 900),
        (V1, "4:memory:/pod/x", "/pod/x", {"memory": v1(2**62, 100, inherited=600)}, 500),
        ("", "", "/", {}, None),
    ],
)
def test_what_control_groups_leave(tmp_path, mounts, membership, top, groups, left):
    assert probe.cgroup_available(write_tree(tmp_path, mounts, membership, groups, top)) == left


def test_a_system_without_proc_has_no_container(tmp_path):
    assert probe.cgroup_available(tmp_path) is None


def test_a_small_container_on_a_large_host(tiny, tmp_path, monkeypatch):
    root = write_tree(tmp_path, V2, "0::/", {"": v2(2 * GIB, used=GIB, cache=512 * MIB)})
    monkeypatch.setattr(probe, "cgroup_available", functools.partial(probe.cgroup_available, root))
    host = types.SimpleNamespace(available=256 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    machine, model = probe.read("cpu"), loader.read_model(tiny)
    assert (machine.host_available, machine.in_container) == (1536 * MIB, True)
    plan = planner.plan(model, SizeOptions(max_num_seqs=256), [machine])
    held = plan.host_bytes["process"] + plan.device_bytes["weights"]
    assert plan.bound_by == "host_memory"
    assert plan.peak_bytes - held < 1536 * MIB
    with pytest.raises(InputError, match=r"kv_cache_memory_bytes is 4\.00 GiB, but only"):
        planner.plan(model, SizeOptions(kv_cache_memory_bytes="4GiB"), [machine])


@pytest.fixture(autouse=True)
def environ(monkeypatch):
    """Sets variables, in an environment without those of the tests' own launcher."""
    slurm = "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID"
    xla = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
    for name in *probe.RANK_COUNTS, *slurm, *xla:
        monkeypatch.delenv(name, raising=False)
    return lambda variables: [monkeypatch.setenv(*x) for x in variables.items()]


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": ""}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "2,5"}, 5),
    ],
)
def test_launchers_give_the_local_ranks(environ, variables, ranks):
    environ(variables)
    assert probe.read("cpu").local_ranks == ranks


@pytest.mark.parametrize("name", ["LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE"])
@pytest.mark.parametrize("text", ["0", "many"])
def test_a_bad_count_of_ranks_is_named(environ, name, text):
    environ({name: text})
    with pytest.raises(InputError, match=name):
        probe.read("cpu")


@pytest.fixture
def read_gpu(monkeypatch):
    """Reads a made-up GPU, whose driver says `integrated` or, given None, is missing."""

    def read(stats, integrated=0, memlock=resource.RLIM_INFINITY, loaded=0):
        def get(handle, ordinal):
            handle.contents.value = 100 + ordinal
            return 0

        def attribute(answer, which, handle):
            answer.contents.value = integrated if (which, handle.value) == (18, 103) else 0
            return 0

        def library(name):
            if integrated is None:
                raise OSError(name)
            return types.SimpleNamespace(cuDeviceGet=get, cuDeviceGetAttribute=attribute)

        device = types.SimpleNamespace(
            platform="gpu", local_hardware_id=3, memory_stats=lambda: stats
        )
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(jax, "local_devices", lambda: [device])
            patch.setattr(ctypes, "CDLL", library)
            patch.setattr(resource, "getrlimit", lambda _: (memlock, memlock))
            return probe.read(loaded=loaded)

    return read


@pytest.mark.parametrize(
    ("stats", "memory"),
    [
        ({"bytes_limit": 100, "bytes_in_use": 25, "pool_bytes": 100}, 95),
        ({"bytes_limit": 100, "bytes_in_use": 25, "pool_bytes": 32}, 88),
        ({"bytes_limit": 100, "bytes_in_use": 25}, 95),
        (None, "unknown"),
    ],
)
def test_the_allocator_has_its_largest_block_and_the_weights(read_gpu, stats, memory):
    assert read_gpu(stats, loaded=20).device_memory == memory


@pytest.mark.parametrize(("says", "found"), [(1, (True, 75)), (0, (False, 0)), (None, (False, 0))])
def test_the_driver_says_whether_a_gpu_is_integrated(read_gpu, says, found):
    machine = read_gpu({"bytes_limit": 100, "bytes_in_use": 25, "pool_bytes": 100}, says)
    assert (machine.integrated, machine.device_reserved) == found


def test_only_a_pinned_tier_has_limits_on_pinning(read_gpu, environ):
    assert (probe.read("cpu").memlock, probe.read("cpu").pinned_limit) == ("unused",) * 2
    assert (read_gpu(None).memlock, read_gpu(None).pinned_limit) == ("unlimited", 64 * GIB)
    assert read_gpu(None, memlock=8 * MIB).memlock == 8 * MIB
    environ({"XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "True"})
    assert read_gpu(None).pinned_limit == 16 * GIB
    environ({"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "200"})
    assert read_gpu(None).pinned_limit == 200 * GIB


@pytest.mark.parametrize(
    ("given", "fraction"),
    [
        ({}, 0.3),
        ({"XLA_CLIENT_MEM_FRACTION": "0.2"}, 0.2),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2"}, 0.2),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ""}, 0.3),
    ],
)
def test_workers_share_a_gpu_under_either_name_of_the_memory_fraction(monkeypatch, given, fraction):
    monkeypatch.setattr(os, "environ", dict(given))
    with probe.shared_with(2):
        assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == fraction
    assert os.environ == given
