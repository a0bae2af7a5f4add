"""`simulate`: sizes the workers, and runs a workload through them."""

import concurrent.futures
import dataclasses
import functools
import os

import numpy as np

from fnllm.config.options import EngineOptions
from fnllm.core import startup
from fnllm.engine import console
from fnllm.errors import InputError, error_context
from fnllm.memory import probe
from fnllm.memory.memory_plan import readable
from fnllm.models import weight_formats
from fnllm.models.checkpoint import hub
from fnllm.models.kv_layout import arrange
from fnllm.models.weights import nbytes, weight_shapes
from fnllm.runtime import compile_cache
from fnllm.runtime.shadow_report import RankReport, ShadowReport
from fnllm.tools.simulate import calibrate, cost_model, model_profile, options, worker_config
from fnllm.tools.simulate.cluster import Cluster, ClusterConfig
from fnllm.tools.simulate.options import SimulationOptions
from fnllm.tools.simulate.worker import Worker, compile_for
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.workloads import formats
from fnllm.tools.workloads.results import Results, Table
from fnllm.tools.workloads.traffic import TrafficOptions
from fnllm.tools.workloads.workload import Workload
from fnllm.tracing.reader import Trace

QUICK_TOKENS = 50_000  # A workload that generates fewer is over before its programs are optimised.


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Checked and sized, and ready to run."""

    workload: Workload
    own: SimulationOptions
    load: TrafficOptions
    engine: EngineOptions
    rank: WorkerConfig
    prefill: WorkerConfig | None
    fit_error: float | None


def simulate(
    model: hub.ModelName,
    workload: str | os.PathLike[str],
    *,
    progress: bool | None = None,
    **keywords: object,
) -> Results:
    """Runs a workload through the real scheduler and cache, with a cost model for the network.

    Args:
      model: A Hub name or a folder. Only its config is read.
      workload: A Mooncake trace, an Azure trace, or text such as `synthetic:requests=8,...`.
      progress: Whether to show a bar. By default, only to a person.
      **keywords: The options of docs/simulation.md.
    """
    return run(prepare(model, formats.read(workload), **keywords), progress)


def prepare(model: hub.ModelName, workload: Workload, /, **keywords: object) -> Simulation:
    own, load, given = options.parse(keywords)
    startup.check_devices()
    compile_cache.enable()
    profile, fitted, error = model_profile.read(model), None, None
    if own.fit:
        with error_context("fit"):
            trace = Trace(own.fit)
            given = worker_config.options_from_trace(trace, given)
            fitted, error = _fit(trace, profile)
    build = functools.partial(worker_config.build, profile, workload, fitted=fitted)
    rank, prefill = build(engine := EngineOptions(**given), own), None
    if engine.prefill_workers:
        with error_context("a prefill worker"):
            theirs, hardware = options.of_prefill_workers(own, given)
            prefill = build(theirs, hardware)
        # Left to themselves, the roles may have found room for different lengths.
        shared = min(x.config.max_model_len for x in (rank, prefill))
        rank = build(engine.replace(max_model_len=shared), own)
        prefill = build(theirs.replace(max_model_len=shared), hardware)
    need = own.ranks * rank.host_bytes + engine.children * (prefill or rank).host_bytes
    if isinstance(free := probe.read("cpu").host_available, int) and need > free:
        raise InputError(
            f"the schedulers' tables would take {readable(need)}, but {readable(free)} is free; "
            "give fewer workers, or a lower kv_cache_memory_bytes, max_model_len or max_num_seqs"
        )
    return Simulation(workload, own, load, engine, rank, prefill, error)


def run(x: Simulation, progress: bool | None = None) -> Results:
    quick = bool(np.sum(x.workload.output_length) < QUICK_TOKENS)

    def start(role: WorkerConfig | None, count: int) -> list[Worker]:
        if role is None:
            return []
        programs = compile_for(role, quick)
        return [Worker(role, programs, x.workload, x.own.jump) for _ in range(count)]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        counts = x.own.ranks, x.engine.children
        ranks, prefill = pool.map(start, (x.rank, x.prefill), counts)
    rules = ClusterConfig(
        load=x.load,
        routing=x.own.routing,
        link_bandwidth=x.own.link_bandwidth,
        recomputes=x.engine.kv_load_failure_policy != "fail",
    )
    cluster = Cluster(x.workload, ranks, prefill, rules)
    with console.progress_bar(len(x.workload), progress) as advance:
        cluster.run(advance)
    details = {
        "ranks": len(ranks),
        "routing": rules.routing,
        "steps": sum(int(y.state.turns) for y in (*ranks, *prefill)),
        "jumped_steps": sum(int(y.state.jumped) for y in ranks),
        "fit_error": x.fit_error,
        "rank": x.rank.describe(),
    }
    if x.prefill:
        link = {"workers": len(prefill), "link_bandwidth": rules.link_bandwidth}
        details |= {"prefill": link | x.prefill.describe(), "transfers": cluster.transfers}
    shadow = x.rank.shadow and _shadow_report(ranks, cluster.table)
    return Results(True, cluster.table, x.load.latency_target, details, shadow)


def _fit(trace: Trace, profile: model_profile.ModelProfile) -> tuple[cost_model.Costs, float]:
    config, dtype = trace.config, trace.header.sizing["dtype"]
    if config.drafts:
        raise InputError("the run had speculative_tokens, which cannot be simulated")
    if trace.header.options["tensor_parallel_size"] > 1:
        raise InputError("the run had a tensor_parallel_size above 1, which cannot be fitted")
    format = weight_formats.named(trace.header.sizing["quantization"])
    weights = nbytes(weight_shapes(profile.model, dtype, format))
    layout, _ = arrange([profile.model], config.page_size, dtype, fp8=config.layout.fp8)
    recorded = trace.header.sizing["device_bytes"]["weights"]
    if layout != config.layout or weights != recorded:
        raise InputError(f"the trace is of {trace.header.model}, which is another model")
    start = cost_model.roofline(profile, config.layout, dtype, cost_model.DEFAULT_DEVICE, format)
    return calibrate.fit(trace, profile.sparsity, start)


def _shadow_report(ranks: list[Worker], table: Table) -> ShadowReport:
    def report(i: int, rank: Worker) -> RankReport:
        assert rank.shadow
        status = table["status"][table["rank"] == i].tolist()
        return rank.shadow.report(i, status.count("failed"), status.count("missing"))

    return ShadowReport(tuple(report(*x) for x in enumerate(ranks)))
