"""usage: fnllm plan --model M [--json]
       fnllm plan --device_quota SIZE [--json]

Prints what an Engine would allocate and which limits decide that, from the model's config alone.
The readings are this machine's. Give any of them to plan for another; a flag that describes a GPU
implies --device gpu, and that GPU is taken to be a Hopper.
"""

import dataclasses
import os

import jax
import numpy as np
from absl import flags

from fnllm.arrays import ceil_div
from fnllm.cache.budget import Needs
from fnllm.cli import option_flags
from fnllm.config.options import SizeOptions
from fnllm.config.static import check_kernels, choose_backend
from fnllm.errors import InputError
from fnllm.fields import JsonObject, boolean, integer, one_of, size
from fnllm.memory import planner, probe, quotas
from fnllm.memory.memory_plan import Quotas
from fnllm.memory.probe import MemoryInfo, Reading
from fnllm.models.checkpoint import hub, loader
from fnllm.models.spec import Model
from fnllm.validation import (
    Options,
    option,
)
from fnllm_kernels import Backend

SUMMARY = "Show how an Engine would size its memory."
HOPPER = "9.0"  # The compute capability of a GPU that flags describe.


def _reading(name: str, value: object) -> Reading:
    if value in ("unknown", "unlimited"):
        return str(value)
    return size(0)(f"{name}, unless unknown or unlimited,", value)


def _per_host(name: str, value: object) -> tuple[Reading, ...]:
    return tuple(
        _reading(name, x) for x in (value.split(",") if isinstance(value, str) else [value])
    )


class MachineOptions(Options, frozen=True):
    device: str | None = option(None, one_of("cpu", "gpu"), "cpu or gpu, which sets the defaults.")
    kernels: str = option("auto", check_kernels, "auto is pallas for bfloat16 on Hopper.")
    device_memory: Reading | None = option(
        None,
        _reading,
        "What each device's allocator has, weights included: by default 0.75 of a GPU.",
    )
    device_quota: int | None = option(None, size(1), "The arena's size, taken as given.")
    integrated: bool | None = option(None, boolean, "Whether the GPU shares the host's memory.")
    host_available: tuple[Reading, ...] | None = option(
        None, _per_host, "Once the weights have loaded; or unknown. For two hosts: 440GiB,880GiB."
    )
    memlock: Reading | None = option(None, _reading, "The limit on locked memory; or unlimited.")
    pinned_limit: Reading | None = option(None, _reading, "XLA's cap on pinned host memory.")
    local_ranks: int | None = option(
        None,
        integer(1, 2**20),
        "The devices in use on each host: tensor_parallel_size over the hosts.",
    )

    def model_post_init(self, context: object, /) -> None:
        if self.device == "cpu" and self.of_gpu:
            raise InputError(f"--{self.of_gpu[0]} describes a GPU, not --device cpu")

    @property
    def of_gpu(self) -> list[str]:
        names = "device_memory", "integrated", "memlock", "pinned_limit"
        return [name for name in names if getattr(self, name) is not None]


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder with a config.json.", values)
    flags.DEFINE_bool("json", False, "Print the plan as one JSON object.", values)
    flags.DEFINE_integer("request_length", None, "Count requests of this length.", 1, None, values)
    option_flags.define(values, SizeOptions)
    option_flags.define(values, MachineOptions)


def run(values: flags.FlagValues) -> int:
    sizes, given = (
        option_flags.read(values, SizeOptions),
        MachineOptions(**option_flags.read(values, MachineOptions)),
    )
    if given.device_quota is not None and "kv_cache_memory_bytes" in sizes:
        raise InputError("--device_quota and --kv_cache_memory_bytes are one size; give only one")
    plan = (_without_model if values.model is None else _with_model)(values, sizes, given)
    print(plan.to_json() if values.json else plan)
    return 0


def _with_model(values: flags.FlagValues, sizes: JsonObject, given: MachineOptions) -> Quotas:
    sizes.setdefault("kv_cache_memory_bytes", given.device_quota)
    chosen = SizeOptions(**sizes)
    with probe.shared_with(chosen.children):
        model, machine = loader.read_model(hub.find(values.model)), _machine(given)
    if given.local_ranks is None:
        hosts = len(given.host_available or [None])
        machine = machine.among(ceil_div(chosen.tensor_parallel_size, hosts))
    if (
        not machine.on_cpu
        and machine.device_memory == "unknown"
        and not chosen.kv_cache_memory_bytes
    ):
        raise InputError("the GPU's memory is unknown; give --device_memory or --device_quota")
    machine = planner.after_loading(model, chosen, machine, machine.local_ranks)
    plan = planner.plan(model, chosen, _hosts(machine, given), values.request_length)
    if _backend(model, np.dtype(plan.dtype), machine, given) is Backend.PALLAS:
        planner.check_kernels(model, chosen, machine)
    return plan


def _backend(model: Model, dtype: np.dtype, machine: MemoryInfo, given: MachineOptions) -> Backend:
    is_here = machine.device == jax.default_backend() and not given.of_gpu
    planned = "" if machine.on_cpu else HOPPER
    return choose_backend(given.kernels, dtype, model, None if is_here else planned)


def _without_model(values: flags.FlagValues, sizes: JsonObject, given: MachineOptions) -> Quotas:
    if given.device_quota is None:
        raise InputError("give --model, or --device_quota")
    for name in *sizes, "request_length", "device_memory", "kernels":
        if name != "host_cache_bytes" and values[name].present:
            raise InputError(f"--{name} needs --model")
    tier = SizeOptions(**sizes).host_cache_bytes
    # XLA's cap is a setting of the Engine's process, and no Engine is planned here.
    cap = "unused" if given.pinned_limit is None else given.pinned_limit
    machine = dataclasses.replace(_machine(given), pinned_limit=cap)
    needs = Needs(quotas.as_size(given.device_quota), quotas.as_size(tier))
    quotas.check_tier(hosts := _hosts(machine, given), needs)
    return quotas.decide(hosts, needs)


def _machine(given: MachineOptions) -> MemoryInfo:
    """This machine, less the readings that flags replace."""
    # Else merely asking JAX for its devices could take most of a GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    of_gpu = given.of_gpu or given.device_quota is not None
    machine = probe.read(given.device or ("gpu" if of_gpu else None))
    if given.device_quota is not None:
        machine = dataclasses.replace(machine, device_memory="unknown")
    if given.host_available is not None:
        machine = dataclasses.replace(machine, host_available="unknown", in_container=False)
    names = "device_memory", "integrated", "memlock", "pinned_limit", "local_ranks"
    changes = {name: getattr(given, name) for name in names if name in given.given()}
    return dataclasses.replace(machine, **changes)


def _hosts(machine: MemoryInfo, given: MachineOptions) -> list[MemoryInfo]:
    each = given.host_available or (machine.host_available,)
    return [dataclasses.replace(machine, host_available=x) for x in each]
