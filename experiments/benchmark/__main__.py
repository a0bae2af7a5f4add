"""Measures fnllm beside its baselines, and prints the tables of docs/performance.md.

python -m experiments.benchmark    # the parts that suit this machine
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # The experts take 57 GiB.

import jax
import numpy as np
from absl import app, flags

from experiments import prediction, shapes
from experiments.benchmark import (
    adapters,
    attention,
    decode,
    experts,
    hybrid,
    pools,
    recurrent,
    scheduler,
    simulation,
    speculation,
    tier,
    tracing,
    training,
    workers,
)

Table = Iterator[tuple[Any, ...]]
DECODES = {"Llama-3.1-8B": [(1, 512), (64, 2048)], "Qwen3-0.6B": [(1, 512), (256, 1024)]}


def decode_table() -> Table:
    from experiments.benchmark import baseline

    def baseline_ms(shape: str, batch: int, context: int) -> float:
        c = shapes.SHAPES[shape]
        return baseline.decode_step_ms(
            layers=c["num_hidden_layers"],
            width=c["hidden_size"],
            ffn_width=c["intermediate_size"],
            heads=c["num_attention_heads"],
            kv_heads=c["num_key_value_heads"],
            head_dim=c["head_dim"],
            vocab=c["vocab_size"],
            qk_norm=c["model_type"] == "qwen3",
            tied_head=c["tie_word_embeddings"],
            batch=batch,
            context=context,
        )

    # PyTorch goes first, because it gives its memory back.
    theirs = {(x, *size): baseline_ms(x, *size) for x, sizes in DECODES.items() for size in sizes}
    bandwidth = decode.read_bandwidth()
    yield (
        "decode step",
        f"floor at {bandwidth / 1e12:.2f} TB/s, ms",
        "baseline, ms",
        "fnllm, ms",
        "speed",
    )
    for shape, sizes in DECODES.items():
        with decode.start(shape, kv_cache_memory_bytes="36GiB") as engine:
            for size in sizes:
                floor = 1e3 * decode.step_bytes(shape, *size) / bandwidth
                ms, base = decode.step_ms(engine, *size), theirs[shape, *size]
                yield "{}, {} x {}".format(shape, *size), floor, base, ms, base / ms
            if shape == "Qwen3-0.6B":  # Its last row has nearly filled the cache.
                ms = decode.step_ms(engine, *size, seed=1)
                if not any(x.reason == "offloaded" for x in engine.decisions):
                    raise RuntimeError("nothing was evicted")
                yield "the same, evicting to the host tier", floor, base, ms, base / ms


def attention_table() -> Table:
    theirs = {name: attention.measure_flashinfer(x) for name, x in attention.SHAPES.items()}
    yield "attention", "FlashInfer, µs", "fnllm, µs", "fnllm, TB/s", "fnllm, TFLOP/s", "speed"
    for name, shape in attention.SHAPES.items():
        ours, base = attention.measure_fnllm(shape), theirs[name].microseconds
        yield name, base, *ours, base / ours.microseconds


def latent_table() -> Table:
    theirs = {
        name: [attention.measure_flashinfer(shape, x).microseconds for x in ("fa2", "fa3")]
        for name, shape in attention.LATENT_SHAPES.items()
    }
    yield "latent decode", "fa2, µs", "fa3, µs", "fnllm, µs", "TB/s", "TFLOP/s", "speed"
    for name, shape in attention.LATENT_SHAPES.items():
        ours = attention.measure_fnllm(shape)
        yield name, *theirs[name], *ours, min(theirs[name]) / ours.microseconds


def experts_table() -> Table:
    bandwidth = decode.read_bandwidth()
    floor = f"floor at {bandwidth / 1e12:.2f} TB/s, ms"
    yield experts.SHAPE, "experts touched", "GB read", floor, "fnllm, ms", "of bandwidth, %"
    for step in experts.steps():
        least, name = 1e3 * step.bytes / bandwidth, f"{step.batch} x {experts.CONTEXT}"
        yield name, step.experts, step.bytes / 1e9, least, step.ms, 100 * least / step.ms


def recurrent_table() -> Table:
    return recurrent.table()


def hybrid_table() -> Table:
    yield "shape", "prefill, ms", "recurrence, ms", "its share", "decode step at 64 x 1024, ms"
    for shape in hybrid.LAYERS:
        with hybrid.start(shape) as engine:
            prefill, step = hybrid.prefill_ms(engine), decode.step_ms(engine, 64, 1024)
        recurrence = hybrid.recurrence_ms(shape)
        yield shape, prefill, recurrence, recurrence / prefill, step


def speculation_table() -> Table:
    yield "task", "plain, tokens/s", "with drafts, tokens/s", "speed", "accepted"
    for name, plain, drafting, accepted in speculation.arms(Path(PROMPTS.value)):
        yield name, plain, drafting, drafting / plain, accepted


def scheduler_table() -> Table:
    yield "schedule + commit", "mean, ms", "median, ms", "slowest, ms"
    for device in dict.fromkeys([jax.devices("cpu")[0], jax.devices()[0]]):
        for name, per_call in {"a call per step": 1, "16 steps under scan": 16}.items():
            sizes = {"pages": 100_000, "max_model_len": 4096, "steps": 1024}
            ms = scheduler.step_times(device, **sizes, per_call=per_call)
            yield f"{device.device_kind}, {name}", ms.mean(), np.median(ms), ms.max()
    ms = scheduler.step_times(jax.devices("cpu")[0], **sizes, per_call=1, host_pages=100_000)
    yield "cpu, two calls a step, with a host tier as large", ms.mean(), np.median(ms), ms.max()


def scaling_table() -> Table:
    on_cpu = jax.default_backend() == "cpu"
    shape, batch, context = ("SmolLM2-135M", 4, 256) if on_cpu else ("Qwen3-0.6B", 16, 1024)
    arena, length = (2**28, 512) if on_cpu else (5 * 2**29, 2048)
    yield f"{shape}, {batch} x {context}", "step, ms", "relative"
    first = None
    for name, a, b in ("as it is", 1, 1), ("arena x 10", 10, 1), ("max_model_len x 10", 1, 10):
        with decode.start(
            shape, kv_cache_memory_bytes=a * arena, max_model_len=b * length
        ) as engine:
            ms = decode.step_ms(engine, batch, context)
        first = first or ms
        yield name, ms, ms / first


def rebalancing_table() -> Table:
    yield "window pool's share", "at the end", "output tokens/s", "speed"
    first = None
    for name, share, rate in pools.arms():
        first = first or rate
        yield name, share, rate, rate / first


def restore_table() -> Table:
    times = tier.first_token_ms()
    yield "the prefix is", "first token, ms", "speed"
    for name, ms in times.items():
        yield name, ms, times["recomputed, with no tier"] / ms


def adapters_table() -> Table:
    yield "decode step", "base model, ms", f"over {adapters.ADAPTERS} adapters, ms", "speed"
    for context, base, ms in adapters.steps_ms():
        yield f"{adapters.SHAPE}, {adapters.BATCH} x {context}", base, ms, base / ms


def workers_table() -> Table:
    yield f"a prompt of {workers.PROMPT} tokens", "measured"
    yield from workers.measure()


def tracing_table() -> Table:
    yield "shape", "no trace, tokens/s", "with a trace, tokens/s", "cost, %"
    for shape in tracing.ROUNDS:
        plain, traced = tracing.throughputs(shape, **prediction.OPTIONS)
        yield shape, plain, traced, 100 * (1 - traced / plain)


def rollout_table() -> Table:
    yield "256 rollouts", "tokens", "Engine, tokens/s", "rollout, tokens/s", "speed"
    for name, tokens, engine, pure in training.rollouts():
        yield name, tokens, engine, pure, pure / engine


def training_table() -> Table:
    yield "a full-parameter step", "measured"
    yield from training.full_step().items()


def server_table() -> Table:
    from experiments.benchmark import server

    yield "256 clients, 256 tokens in, 512 out", "library, tokens/s", "server, tokens/s", "speed"
    for name, library, streamed in server.throughputs(shapes.SHAPES["Qwen3-0.6B"]):
        yield name, library, streamed, streamed / library


def simulation_table() -> Table:
    return simulation.table(Path(AZURE.value), Path(MOONCAKE.value))


def cpu_table() -> Table:
    from experiments.benchmark import cpu

    yield "64 in, 64 out", "transformers, tokens/s", "fnllm, tokens/s", "speed"
    for batch, (ours, theirs) in cpu.throughputs((1, 16)).items():
        yield f"batch {batch}", theirs, ours, ours / theirs


def start_table() -> Table:
    from experiments.benchmark import cpu

    yield "start", "first text, s", "peak memory, GiB"
    for name, figures in zip(("cold", "from the compile cache"), cpu.start_ups(), strict=True):
        yield name, *figures


TABLES = {
    table.__name__.removesuffix("_table"): table
    for table in (
        decode_table,
        attention_table,
        latent_table,
        experts_table,
        recurrent_table,
        hybrid_table,
        speculation_table,
        start_table,
        cpu_table,
        scheduler_table,
        scaling_table,
        rebalancing_table,
        restore_table,
        adapters_table,
        workers_table,
        tracing_table,
        rollout_table,
        training_table,
        server_table,
        simulation_table,
    )
}
PARTS = flags.DEFINE_multi_enum("part", None, list(TABLES), "A table to make; repeat for several.")
PROMPTS = flags.DEFINE_string("prompts", None, "JSON Lines with MT-Bench's `turns`.")
AZURE = flags.DEFINE_string("azure", None, "Azure's conversation trace, as CSV.")
MOONCAKE = flags.DEFINE_string("mooncake", None, "Mooncake's conversation trace, as JSON Lines.")
READERS = {"prompts": "speculation", "azure": "simulation", "mooncake": "simulation"}


@flags.multi_flags_validator(["part", *READERS], f"each file goes with its --part: {READERS}")
def has_files(given: dict[str, Any]) -> bool:
    return all((part in (given["part"] or ())) == bool(given[x]) for x, part in READERS.items())


def main(_: list[str]) -> None:
    on_gpu = ["decode", "attention", "latent", "experts", "recurrent", "hybrid", "rebalancing"]
    on_gpu += ["restore", "adapters", "workers", "tracing", "rollout", "training", "server"]
    own = ["start", "cpu"] if jax.default_backend() == "cpu" else on_gpu
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}")
    for part in PARTS.value or [*own, "scheduler", "scaling"]:
        rows = TABLES[part]()
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
        for name, *figures in rows:
            cells = (f"{x:,}" if isinstance(x, int) else f"{x:.2f}" for x in figures)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
