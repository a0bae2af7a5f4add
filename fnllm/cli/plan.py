"""usage: fnllm plan --model M [--json]
       fnllm plan --device_quota SIZE [--json]

Prints what an Engine would allocate and which limits decide that, from the model's config alone.
The readings are this machine's. Give any of them to plan for another; a flag that describes a GPU
implies --device gpu, and that GPU is taken to be one that the Pallas kernels run on.
"""

import dataclasses
import os

import jax
from absl import flags

from fnllm.arrays import ceil_div
from fnllm.cache.sizing_rules import Needs
from fnllm.cli import option_flags
from fnllm.config.options import SizeOptions
from fnllm.config.static import KERNELS_HELP, check_kernels, choose_backend, kernel_warning, widens
from fnllm.errors import InputError
from fnllm.memory import planner, probe
from fnllm.memory.memory_plan import Quotas
from fnllm.memory.probe import MemoryInfo, Reading
from fnllm.models.checkpoint import hub, loader
from fnllm.option_models import Options, option
from fnllm.validation import JsonObject, boolean, integer, one_of, size
from fnllm_kernels import Backend
from fnllm_kernels.dispatch import CPU, HOPPER_CAPABILITY

_OF_GPU = "device_memory", "integrated", "memlock", "pinned_limit"


def _reading(name: str, value: object) -> Reading:
    if value in ("unknown", "unlimited"):
        return str(value)
    return size(0)(f"{name}, unless unknown or unlimited,", value)


def _per_host(name: str, value: object) -> tuple[Reading, ...]:
    hosts = value.split(",") if isinstance(value, str) else [value]
    return tuple(_reading(name, x) for x in hosts)


class MachineOptions(Options, frozen=True):
    device: str | None = option(None, one_of("cpu", "gpu"), "cpu or gpu, which sets the defaults.")
    kernels: str = option("auto", check_kernels, KERNELS_HELP)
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
        "The devices in use on each host: those of all the stages, over the hosts.",
    )

    def model_post_init(self, context: object, /) -> None:
        if self.device == "cpu" and self.of_gpu:
            raise InputError(f"--{self.of_gpu[0]} describes a GPU, not --device cpu")

    @property
    def of_gpu(self) -> list[str]:
        return [name for name in _OF_GPU if getattr(self, name) is not None]


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder with a config.json.", values)
    flags.DEFINE_bool("json", False, "Print the plan as one JSON object.", values)
    flags.DEFINE_integer("request_length", None, "Count requests of this length.", 1, None, values)
    option_flags.define(values, SizeOptions)
    option_flags.define(values, MachineOptions)


def run(values: flags.FlagValues) -> int:
    sizes = option_flags.read(values, SizeOptions)
    target = MachineOptions(**option_flags.read(values, MachineOptions))
    if target.device_quota is not None and "kv_cache_memory_bytes" in sizes:
        raise InputError("--device_quota and --kv_cache_memory_bytes are one size; give only one")
    plan = (_without_model if values.model is None else _with_model)(values, sizes, target)
    print(plan.to_json() if values.json else plan)
    return 0


def _with_model(values: flags.FlagValues, sizes: JsonObject, target: MachineOptions) -> Quotas:
    sizes.setdefault("kv_cache_memory_bytes", target.device_quota)
    options = SizeOptions(**sizes)
    name = hub.at_revision(values.model, options.revision)
    with probe.shared_with(options.children):
        model, machine = loader.read_model(hub.find(name), options.quantization), _machine(target)
    if target.local_ranks is None:
        hosts = len(target.host_available or [None])
        devices = options.tensor_parallel_size * options.pipeline_parallel_size
        machine = machine.among(ceil_div(devices, hosts))
    is_known = machine.on_cpu or machine.device_memory != "unknown"
    if not (is_known or options.kv_cache_memory_bytes):
        raise InputError("the GPU's memory is unknown; give --device_memory or --device_quota")
    is_here = machine.device == jax.default_backend() and not target.of_gpu
    device = None if is_here else CPU if machine.on_cpu else HOPPER_CAPABILITY
    dtype = planner.shape_of(model, options, machine).dtype
    backend = choose_backend(target.kernels, dtype, model, device)
    model = model if widens(backend, dtype) else loader.unwidened(model, name)
    machine = planner.after_loading(model, options, machine, machine.local_ranks)
    plan = planner.plan(model, options, _hosts(machine, target), values.request_length, backend)
    if backend is Backend.PALLAS:
        planner.check_kernels(model, options, machine)
    warning = kernel_warning(target.kernels, dtype, model, device)
    return dataclasses.replace(plan, warnings=(*plan.warnings, warning)) if warning else plan


def _without_model(values: flags.FlagValues, sizes: JsonObject, target: MachineOptions) -> Quotas:
    if target.device_quota is None:
        raise InputError("give --model, or --device_quota")
    for name in *sizes, "request_length", "device_memory", "kernels":
        if name != "host_cache_bytes" and values[name].present:
            raise InputError(f"--{name} needs --model")
    tier = SizeOptions(**sizes).host_cache_bytes
    # XLA's cap is a setting of the Engine's process, and no Engine is planned here.
    cap = "unused" if target.pinned_limit is None else target.pinned_limit
    machine = dataclasses.replace(_machine(target), pinned_limit=cap)
    needs = Needs(planner.as_size(target.device_quota), planner.as_size(tier))
    planner.check_tier(hosts := _hosts(machine, target), needs)
    return planner.decide_quotas(hosts, needs)


def _machine(target: MachineOptions) -> MemoryInfo:
    """This machine, less the readings that flags replace."""
    # Else merely asking JAX for its devices could take most of a GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    of_gpu = target.of_gpu or target.device_quota is not None
    machine = probe.read(target.device or ("gpu" if of_gpu else None))
    if target.device_quota is not None:
        machine = dataclasses.replace(machine, device_memory="unknown")
    if target.host_available is not None:
        machine = dataclasses.replace(machine, host_available="unknown", in_container=False)
    changes = {name: x for name, x in target.given().items() if name in (*_OF_GPU, "local_ranks")}
    return dataclasses.replace(machine, **changes)


def _hosts(machine: MemoryInfo, target: MachineOptions) -> list[MemoryInfo]:
    each = target.host_available or (machine.host_available,)
    return [dataclasses.replace(machine, host_available=x) for x in each]
