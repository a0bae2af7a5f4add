"""The simulator's options: the cluster's, and those of the Engine that it follows."""

from collections.abc import Mapping
from typing import TypeVar

from fnllm.config import options as engine_options
from fnllm.config import validators
from fnllm.config.options import DECODE_ONLY, RECEIVING, SHADOW, EngineOptions, PrefillOptions
from fnllm.errors import InputError
from fnllm.memory.memory_plan import FORMATS
from fnllm.option_models import Converted, Options, declared, option, refuse_unknown
from fnllm.tools.simulate.cost_model import DEVICES, Accelerator, Costs
from fnllm.tools.workloads.workload import TrafficOptions
from fnllm.validation import JsonObject, boolean, integer, number, one_of, show, size

Kind = TypeVar("Kind")

MOST_RANKS = 256
# Of one worker, and so open to `prefill_options` too.
OF_WORKER = (
    *("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "host_cache_bytes"),
    *("kv_pool_ratio", "enable_prefix_caching", "policy", "eviction", "overlap"),
    *("enable_rebalancing", "rebalance_min_samples", "rebalance_cooldown", "snapshot_interval"),
    *("snapshot_offsets_from_start", "snapshot_offsets_from_end", "enable_branch_snapshot"),
)
OF_MODEL = *FORMATS, "page_size", "max_model_len", "num_scheduler_steps"
OF_TRANSFERS = "transfer_timeout", *RECEIVING
OF_ENGINE = *OF_MODEL, *OF_WORKER, "prefill_workers", *OF_TRANSFERS, *SHADOW, "trace"


def _settings(name: str, value: object, known: tuple[str, ...]) -> JsonObject:
    settings = validators.assignments(value) if isinstance(value, str) and "=" in value else value
    if not isinstance(settings, Mapping):
        raise InputError(f"{name} must be a dict, or text such as {known[0]}=…, not {show(value)}")
    for key in settings.keys() - set(known):
        raise InputError(f"{name} has no {show(key)}, only: {', '.join(known)}")
    return dict(settings)


def _device(name: str, value: object) -> Accelerator:
    if isinstance(value, Accelerator):
        return value
    if isinstance(value, str) and "=" not in value:
        return DEVICES[one_of(*DEVICES)(name, value.lower())]
    settings = _settings(name, value, Accelerator._fields)
    return Accelerator(
        flops=number(1e6, 1e21)(f"flops of {name}", settings.get("flops")),
        bandwidth=_bandwidth(f"bandwidth of {name}", settings.get("bandwidth")),
        memory=size(1)(f"memory of {name}", settings.get("memory")),
    )


def _bandwidth(name: str, value: object) -> int:
    amount = value.strip().removesuffix("/s") if isinstance(value, str) else value
    if isinstance(amount, str) and amount.endswith("b"):
        raise InputError(f"{name} is in bytes, such as 50GB, but {show(value)} may mean bits")
    return size(1000)(name, amount)


def _costs(name: str, value: object) -> dict[str, float]:
    costs = _settings(name, value, Costs._fields)
    return {key: number(0, 1000)(f"{key} of {name}", x) for key, x in costs.items()}


class Hardware(Options, frozen=True):
    """Of one worker."""

    device: Converted[str | Accelerator, Accelerator] = option(
        "h100", _device, "h100, h200, or flops=1e15,bandwidth=3TB,memory=80GiB."
    )
    pipeline_stages: int = option(1, integer(1, 16), "The devices that share a worker's layers.")
    costs: dict[str, float] | None = option(
        None, _costs, "Seconds to use in place of the model's: turn=1e-3,..."
    )


def _of_prefill(name: str, value: object) -> JsonObject:
    return _settings(name, value, (*OF_WORKER, *declared(Hardware)))


class SimulationOptions(Hardware, frozen=True):
    fit: str = option("", validators.folder, "A trace to fit the costs to, and to take sizes from.")
    ranks: int = option(1, integer(1, MOST_RANKS), "The engines that share the requests.")
    routing: str = option(
        "round_robin",
        one_of("round_robin", "least_loaded", "prefix"),
        "round_robin; least_loaded, by unfinished requests; or prefix, as for replicas.",
    )
    prefill_options: JsonObject | None = option(
        None, _of_prefill, "Those in which the prefill workers differ: pipeline_stages=4,..."
    )
    link_bandwidth: Converted[int | str, int] = option(
        "50GB", _bandwidth, "The bytes that each prefill worker can send in a second."
    )
    jump: bool = option(True, boolean, "Take uneventful decode steps many at a time.")


def parse(keywords: Mapping[str, object]) -> tuple[SimulationOptions, TrafficOptions, JsonObject]:
    """The last is the Engine's keywords, as they were given."""
    rest = {name: x for name, x in keywords.items() if x is not None}
    cluster, traffic = take(SimulationOptions, rest), take(TrafficOptions, rest)
    known = *declared(SimulationOptions), *declared(TrafficOptions), *OF_ENGINE
    for name in rest:
        if (meant := engine_options.ALIASES.get(name, name)) in OF_ENGINE:
            continue
        if meant == "pipeline_parallel_size":
            raise InputError(f"{name} is called pipeline_stages in a simulation")
        if meant in declared(EngineOptions):
            raise InputError(f"{name} cannot be simulated")
        refuse_unknown([name], known)
    for name, cause in without_effect(keywords).items():
        raise InputError(f"{name} has no effect with {cause}")
    if not isinstance(engine_options.parse(rest).prefill_workers, int):
        raise InputError("prefill_workers must be a number in a simulation, not addresses")
    if cluster.fit and ("device" in cluster.given() or "device" in (cluster.prefill_options or {})):
        raise InputError("device has no effect with fit, which gives the costs and the memory")
    return cluster, traffic, {engine_options.ALIASES.get(name, name): x for name, x in rest.items()}


def of_prefill_workers(
    cluster: SimulationOptions, engine_keywords: JsonObject
) -> tuple[PrefillOptions, Hardware]:
    """A rank's options and hardware, but for `prefill_options`."""
    keywords = {name: x for name, x in engine_keywords.items() if name not in DECODE_ONLY}
    keywords |= {name: x for name, x in cluster.given().items() if name in declared(Hardware)}
    keywords |= cluster.prefill_options or {}
    hardware = take(Hardware, keywords)
    hardware = hardware.replace(costs=(cluster.costs or {}) | (hardware.costs or {}))
    return PrefillOptions(**keywords, num_scheduler_steps=1), hardware


def without_effect(keywords: Mapping[str, object]) -> dict[str, str]:
    """The options that are given in vain, and why."""
    causes = {} if keywords.get("ranks") not in (None, 1) else {"routing": "one rank"}
    if not keywords.get("prefill_workers"):
        names = *OF_TRANSFERS, "prefill_options", "link_bandwidth"
        causes |= dict.fromkeys(names, "no prefill_workers")
    if keywords.get("trace") and keywords.get("jump"):
        causes["jump"] = "trace, which needs every step"
    return {name: x for name, x in causes.items() if keywords.get(name) is not None}


def take(kind: type[Kind], keywords: JsonObject) -> Kind:
    """Makes options of the keywords that are theirs, which it removes."""
    return kind(**{name: keywords.pop(name) for name in declared(kind) if name in keywords})
