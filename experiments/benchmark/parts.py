"""The benchmark's parts, in the order in which they run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.benchmark.components import (
    attention,
    fairness,
    recurrent,
    replicas,
    routing,
    scheduler,
    simulation,
)
from experiments.benchmark.end_to_end import (
    adapters,
    ampere,
    cpu,
    decode,
    experts,
    host_tier,
    hybrid,
    latency,
    nano_vllm,
    pools,
    prefill,
    prefixes,
    quantized,
    server,
    speculation,
    start,
    tracing,
    untuned,
    workers,
    xla_kernels,
)
from experiments.benchmark.rl import rollout, rollout_drafts, training
from experiments.benchmark.sweep import ranking
from experiments.benchmark.tables import Rows

CPU, ANY = ("cpu",), ("cpu", "gpu")


class Part(NamedTuple):
    table: Callable[..., Rows]  # Takes the baseline's result, if there is one, and the paths.
    baseline: Callable[[], Any] | None = None  # Runs PyTorch on the GPU.
    platforms: tuple[str, ...] = ("gpu",)
    paths: tuple[str, ...] = ()  # The flags that name the files it needs.
    seeded: bool = False  # Whether it takes `--seed`.
    shares: bool = False  # Whether it runs in one process with its neighbours that do.
    gpu_target: str = ""  # What its kernels are built for, if not for the GPU itself.


# In this order, each of the shared engines starts once.
PARTS = {
    "attention": Part(attention.table, attention.baseline, shares=True),
    "fp8": Part(decode.fp8_table, shares=True),
    "prefill": Part(prefill.table, prefill.baseline, shares=True),
    "decode": Part(decode.decode_table, decode.baseline, shares=True),
    "sampling": Part(decode.sampling_table, shares=True),
    "nano_vllm": Part(nano_vllm.table, nano_vllm.baseline, shares=True),
    "latency": Part(latency.table, latency.baseline),
    "prefixes": Part(prefixes.table, prefixes.baseline),
    "first_token": Part(prefill.first_token_table, prefill.first_token_baseline),
    "untuned": Part(untuned.table, untuned.baseline),
    "ampere": Part(ampere.table, ampere.baseline, gpu_target=ampere.TARGET),
    "xla": Part(xla_kernels.table, xla_kernels.baseline),
    "start": Part(start.table, platforms=ANY),
    "latent": Part(attention.latent_table, attention.latent_baseline),
    "experts": Part(experts.table),
    "quantized": Part(quantized.table),
    "recurrent": Part(recurrent.table, recurrent.baseline),
    "hybrid": Part(hybrid.table),
    "mtp": Part(hybrid.mtp_table),
    "rebalancing": Part(pools.table),
    "restore": Part(host_tier.table),
    "adapters": Part(adapters.table),
    "workers": Part(workers.table),
    "tracing": Part(tracing.table),
    "rollout": Part(rollout.table),
    "training": Part(training.table, training.baseline),
    "server": Part(server.table),
    "cpu": Part(cpu.table, platforms=CPU, paths=("llama_cpp",)),
    "cpu_int8": Part(cpu.int8_table, platforms=CPU, paths=("llama_cpp",)),
    "cpu_models": Part(cpu.models_table, platforms=CPU, paths=("llama_cpp",)),
    "cpu_interfaces": Part(cpu.interfaces_table, platforms=CPU),
    "fairness": Part(fairness.table, platforms=CPU),
    "replicas": Part(replicas.table, platforms=CPU),
    "speculation": Part(speculation.table, platforms=CPU, paths=("prompts",)),
    "rollout_drafts": Part(rollout_drafts.table, platforms=CPU),
    "sweep": Part(ranking.table, platforms=ANY, seeded=True),
    "scheduler": Part(scheduler.table, platforms=ANY),
    "scaling": Part(decode.scaling_table, platforms=ANY),
    "simulation": Part(simulation.table, platforms=CPU, paths=("azure", "mooncake")),
    "routing": Part(routing.table, platforms=CPU, paths=("mooncake",)),
}
