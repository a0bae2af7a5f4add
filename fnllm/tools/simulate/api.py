"""`simulate`: sizes the workers, and runs a workload through them."""

import concurrent.futures
import contextlib
import functools
import os

from fnllm.config.options import EngineOptions
from fnllm.core import startup
from fnllm.engine import console
from fnllm.errors import InputError, error_context
from fnllm.memory import probe
from fnllm.memory.memory_plan import readable
from fnllm.models.checkpoint import hub
from fnllm.runtime import compile_cache
from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.tools.simulate import calibrate, cost_model, options, worker_config
from fnllm.tools.simulate.cluster import Cluster, Simulation
from fnllm.tools.simulate.worker import SimWorker, start_workers
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tools.simulate.worker_trace import WorkerTrace
from fnllm.tools.workloads import formats
from fnllm.tools.workloads.results import Results, Table
from fnllm.tools.workloads.workload import Workload
from fnllm.tracing.reader import Trace

QUICK_TOKENS = 50_000  # A workload that generates fewer is over before its programs are optimised.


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
    cluster, traffic, engine_keywords = options.parse(keywords)
    startup.check_devices()
    compile_cache.enable()
    profile, fitted, fit_error = cost_model.read_profile(model), None, None
    if cluster.fit:
        with error_context("fit"):
            trace = Trace(cluster.fit)
            engine_keywords = worker_config.options_from_trace(
                trace, engine_keywords, cluster.pipeline_stages
            )
            fitted, fit_error = calibrate.fit(trace, profile)
    build = functools.partial(worker_config.build, profile, workload, fitted=fitted)
    rank, prefill = build(engine := EngineOptions(**engine_keywords), cluster), None
    if engine.prefill_workers:
        with error_context("a prefill worker"):
            prefill_options, hardware = options.of_prefill_workers(cluster, engine_keywords)
            prefill = build(prefill_options, hardware)
        # Left to themselves, the roles may have found room for different lengths.
        shared = min(x.config.max_model_len for x in (rank, prefill))
        rank = build(engine.replace(max_model_len=shared), cluster)
        prefill = build(prefill_options.replace(max_model_len=shared), hardware)
    need = cluster.ranks * rank.host_bytes + engine.children * (prefill or rank).host_bytes
    if isinstance(free := probe.read("cpu").host_available, int) and need > free:
        raise InputError(
            f"the schedulers' tables would take {readable(need)}, but {readable(free)} is free; "
            "give fewer workers, or a lower kv_cache_memory_bytes, max_model_len or max_num_seqs"
        )
    return Simulation(model, workload, cluster, traffic, engine, rank, prefill, fit_error)


def run(simulation: Simulation, progress: bool | None = None) -> Results:
    workload, chosen = simulation.workload, simulation.options
    quick = bool(workload.output_length.sum() < QUICK_TOKENS)

    def start(role: WorkerConfig | None, traces: list[WorkerTrace | None]) -> list[SimWorker]:
        return start_workers(role, traces, workload, jump=chosen.jump, quick=quick) if role else []

    with contextlib.ExitStack() as resources:
        traces = _open_traces(simulation, resources)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            ranks, prefill = pool.map(start, (simulation.rank, simulation.prefill), traces)
        cluster = Cluster(simulation, ranks, prefill)
        with console.progress_bar(len(workload), progress) as advance:
            cluster.run(advance)
    details = {
        "ranks": len(ranks),
        "routing": chosen.routing,
        "steps": sum(int(x.state.steps) for x in (*ranks, *prefill)),
        "jumped_steps": sum(int(x.state.jumped_steps) for x in ranks),
        "fit_error": simulation.fit_error,
        "rank": simulation.rank.describe(),
    }
    if simulation.prefill:
        link = {"workers": len(prefill), "link_bandwidth": chosen.link_bandwidth}
        details |= {"prefill": link | simulation.prefill.describe(), "transfers": cluster.transfers}
    shadow = simulation.rank.shadow and _shadow_report(ranks, cluster.table)
    return Results(True, cluster.table, simulation.traffic.latency_target, details, shadow)


def _open_traces(
    simulation: Simulation, resources: contextlib.ExitStack
) -> tuple[list[WorkerTrace | None], list[WorkerTrace | None]]:
    """Of the ranks, and of the prefill workers. A lone rank has the folder itself."""
    root, ranks = simulation.engine.trace, simulation.options.ranks

    def open_trace(role: WorkerConfig | None, name: str) -> WorkerTrace | None:
        if not (root and role):
            return None
        startup.claim_trace_folder(folder := os.path.join(root, name))
        trace = WorkerTrace(folder, simulation.model, role)
        resources.callback(trace.close)
        return trace

    startup.claim_trace_folder(root)
    return (
        [open_trace(simulation.rank, f"rank-{i}" if ranks > 1 else "") for i in range(ranks)],
        [open_trace(simulation.prefill, f"prefill-{i}") for i in range(simulation.engine.children)],
    )


def _shadow_report(ranks: list[SimWorker], table: Table) -> ShadowReport:
    reports = []
    for i, rank in enumerate(ranks):
        assert rank.shadow
        status = table["status"][table["rank"] == i].tolist()
        reports.append(rank.shadow.report(i, status.count("failed"), status.count("missing")))
    return ShadowReport(tuple(reports))
