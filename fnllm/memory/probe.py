"""What the machine says of its memory, and what a container's limits leave of it."""

import contextlib
import ctypes
import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax
import psutil

from fnllm import platforms
from fnllm.errors import InputError, error_context
from fnllm.models.mesh import Device
from fnllm.validation import JsonObject, integer

# Bytes, or why there is no figure: "unknown", "unlimited" or "unused".
Reading = int | str

# Of torchrun, Open MPI, MPICH and Intel MPI, and MVAPICH.
RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
# JAX's name for its share of a GPU, and the older one. It refuses to start with both.
MEMORY_FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
CU_DEVICE_ATTRIBUTE_INTEGRATED = 18


class CgroupFiles(NamedTuple):
    """The files, and the entries of `memory.stat`, in one version of control groups."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


# Past `memory.high` a process is not killed, but with nothing to reclaim it all but stops.
V2 = CgroupFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
V1 = CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryInfo:
    device: str  # JAX's name for the backend.
    integrated: bool = False
    device_memory: Reading = "unknown"  # What the allocator has for the engine, weights included.
    device_reserved: int = 0  # Taken from the host by an integrated GPU's allocator, and unused.
    host_available: Reading = "unknown"
    in_container: bool = False  # Whether a container's limit is what bound `host_available`.
    memlock: Reading = "unused"
    pinned_limit: Reading = "unused"
    local_ranks: int = 1
    process_bytes: int = 0  # Resident, the weights left out.

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def platform(self) -> platforms.Platform:
        return platforms.named(self.device).with_memory(self.device_memory)

    @property
    def shared(self) -> bool:
        """Whether the device's memory is the host's."""
        return self.on_cpu or self.integrated

    def among(self, devices: int, sharers: int = 1) -> "MemoryInfo":
        """For each of a process's devices, which share its limits on pinned memory.

        If `sharers` pipeline stages are on one device, each counts as a device with a part of it.
        """
        limits = {"memlock": self.memlock, "pinned_limit": self.pinned_limit}
        each: Any = {name: x // devices for name, x in limits.items() if isinstance(x, int)}
        own = {"device_memory": self.device_memory, "device_reserved": self.device_reserved}
        each |= {name: x // sharers for name, x in own.items() if isinstance(x, int)}
        return dataclasses.replace(self, local_ranks=self.local_ranks * devices, **each)


def read(device: str | None = None, *, loaded: int = 0, which: Device | None = None) -> MemoryInfo:
    """This machine now, with `loaded` bytes of weights on its first device, or on `which`.

    A kind of `device` that it lacks has no figures.
    """
    device = device or jax.default_backend()
    free, allowed = psutil.virtual_memory().available, cgroup_available()
    machine = MemoryInfo(
        device=device,
        host_available=free if allowed is None else min(free, allowed),
        in_container=allowed is not None and allowed < free,
        local_ranks=_local_ranks(),
        process_bytes=max(psutil.Process().memory_info().rss - loaded * (device == "cpu"), 0),
    )
    if machine.on_cpu:
        return machine
    which = which or jax.local_devices()[0]
    readings = _accelerator(which, loaded) if device == jax.default_backend() else {}
    pinned_limit = _pinned_limit() if device == "gpu" else "unknown"
    return dataclasses.replace(machine, memlock=_memlock(), pinned_limit=pinned_limit, **readings)


@contextlib.contextmanager
def shared_with(others: int) -> Iterator[None]:
    """Has this process, and those that it starts meanwhile, each plan for a share of the machine.

    The accelerator's share binds only a process in which JAX has not started yet.
    """
    shares = {RANK_COUNTS[0]: str(_local_ranks() * (1 + others))}
    if not has_memory_fraction():
        shares[MEMORY_FRACTIONS[0]] = f"{0.9 / (1 + others):.3f}"
    before = {name: os.environ.get(name) for name in shares if others}
    os.environ.update({name: shares[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def has_memory_fraction() -> bool:
    return any(map(os.environ.get, MEMORY_FRACTIONS))


def cgroup_available(root: Path = Path("/")) -> int | None:
    """The least that any control group around this process has left, or None with no limit."""
    return min((x for group in _cgroups(root) for x in _cgroup_room(*group)), default=None)


def _cgroups(root: Path) -> Iterator[tuple[Path, CgroupFiles]]:
    """The folders of this process's groups, and of the ancestors that it can see."""
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)$", _read_text(root / "proc/self/cgroup"), re.M)
    paths = {name: path for names, path in memberships for name in names.split(",")}
    mounts = _read_text(root / "proc/self/mountinfo")
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, point, kind, flags in re.findall(mount, mounts, re.M):
        controller, names = ("", V2) if kind == "cgroup2" else ("memory", V1)
        if controller in paths and (names is V2 or controller in flags.split(",")):
            inner = _within(PurePosixPath(paths[controller]), _unescape(top))
            for folder in inner, *inner.parents:
                yield root / _unescape(point).lstrip("/") / folder, names


def _within(group: PurePosixPath, top: str) -> PurePosixPath:
    """A container's mount may start at its own group, which /proc still names in full."""
    inside = group.is_relative_to(top) and ".." not in group.parts
    return group.relative_to(top) if inside else PurePosixPath()


def _cgroup_room(folder: Path, names: CgroupFiles) -> list[int]:
    entries = re.findall(r"^(\w+) (\d+)$", _read_text(folder / "memory.stat"), re.M)
    stat = {name: int(value) for name, value in entries}
    cache = sum(stat.get(name, 0) for name in names.reclaimable)
    used = max((_read_number(folder / names.usage) or 0) - cache, 0)
    limits = [_read_number(folder / x) for x in names.limits]
    # Version 1 also reports the tightest limit among ancestors, those out of sight included.
    limits.append(stat.get("hierarchical_memory_limit"))
    return [max(limit - used, 0) for limit in limits if limit is not None]


def _read_number(path: Path) -> int | None:
    text = _read_text(path).strip()
    return int(text) if text.isdecimal() else None  # No limit is written "max".


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:  # Not Linux, or a group without the memory controller.
        return ""


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _accelerator(device: Any, loaded: int) -> JsonObject:
    integrated = device.platform == "gpu" and _is_integrated(device.local_hardware_id)
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):  # XLA's `platform` allocator keeps no account.
        return {"integrated": integrated}
    # The arena is one block. Without preallocation it cannot span old regions and a new one.
    taken = max(stats.get("pool_bytes", 0), stats["bytes_in_use"])
    reserved = taken - stats["bytes_in_use"]
    return {
        "integrated": integrated,
        "device_memory": max(reserved, stats["bytes_limit"] - taken) + loaded,
        "device_reserved": reserved if integrated else 0,
    }


def _is_integrated(ordinal: int) -> bool:
    """JAX does not say, so this asks CUDA's driver, which JAX has started."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:  # Another maker's GPU.
        return False
    device, answer = ctypes.c_int(), ctypes.c_int()
    failed = cuda.cuDeviceGet(ctypes.pointer(device), ordinal) or cuda.cuDeviceGetAttribute(
        ctypes.pointer(answer), CU_DEVICE_ATTRIBUTE_INTEGRATED, device
    )
    return not failed and bool(answer.value)


def _memlock() -> Reading:
    if sys.platform == "win32":
        return "unknown"
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return "unlimited" if limit == resource.RLIM_INFINITY else limit


def _pinned_limit() -> int:
    """The cap on XLA's pinned-host allocator, which has no statistics to ask."""
    preallocates = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower()
    gib = _variable("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", least=0)
    return 2**30 * ((16 if preallocates in ("1", "true") else 64) if gib is None else gib)


def _local_ranks() -> int:
    counts = (_variable(name, least=1) for name in RANK_COUNTS)
    return next(filter(None, counts), None) or _slurm_tasks()


def _slurm_tasks() -> int:
    """`srun` lists each node's tasks, and writes 2,2,2,1 as `2(x3),1`."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or "1"
    runs = [re.fullmatch(r"([1-9]\d{0,5})(?:\(x([1-9]\d{0,5})\))?", x) for x in listed.split(",")]
    if not all(runs):
        raise InputError(f"SLURM_STEP_TASKS_PER_NODE must be like 2(x3),1, not {listed!r}")
    tasks = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    node = _variable("SLURM_NODEID", least=0)
    return tasks[node] if node is not None and node < len(tasks) else max(tasks)


def _variable(name: str, least: int) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    with error_context(f"the environment variable {name}"):
        return integer(least, 2**20)("it", int(text))
