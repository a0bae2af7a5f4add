"""Two replicas with a core each, beside one Engine on one core. Everything shares those two."""

import contextlib
import time
from typing import Any

import numpy as np
import psutil

import fnllm
from experiments.benchmark import processes
from experiments.benchmark.end_to_end.cpu import MODEL
from experiments.benchmark.tables import Rows

REQUESTS, PROMPT, OUTPUT, ROUNDS = 64, 16, 32, 5
WORK = {"`generate`": False, "streams, a token at a time": True}


def table() -> Rows:
    yield (
        *("64 requests, 16 tokens in and 32 out", "one Engine, tokens/s", "two replicas, tokens/s"),
        *("ratio", "the Engine's own process, % of a core"),
    )
    [(_, rows)] = processes.in_turn({"replicas": measure}, FNLLM_CPU_THREADS="1")
    yield from rows


def measure() -> list[tuple[str, float, float, float, float]]:
    """The two take turns, since a virtual machine's cores change speed from minute to minute."""
    cores, rng, rows = psutil.Process().cpu_affinity()[:2], np.random.default_rng(0), []
    _pin(cores)  # Ray's processes inherit it.
    with fnllm.Engine(MODEL, data_parallel_size=2) as two, fnllm.Engine(MODEL) as one:

        def turn(streams: bool) -> tuple[float, float, float, float]:
            prompts = rng.integers(100, 40_000, (REQUESTS, PROMPT)).tolist()
            _pin(cores[:1])
            alone, _ = _round(one, prompts, streams)
            _pin(cores)
            rate, share = _round(two, prompts, streams)
            return alone, rate, rate / alone, 100 * share

        two.warm_up()
        turn(streams=False)
        for name, streams in WORK.items():
            turns = [turn(streams) for _ in range(ROUNDS)]
            rows.append((name, *np.median(turns, axis=0).tolist()))
    return rows


def _pin(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(psutil.NoSuchProcess):  # It has just ended.
            psutil.Process(thread.id).cpu_affinity(cores)


def _round(engine: fnllm.Engine, prompts: list[Any], streams: bool) -> tuple[float, float]:
    params = fnllm.SamplingParams(max_tokens=OUTPUT, ignore_eos=True, seed=0)
    began, used = time.perf_counter(), time.process_time()
    if streams:
        for x in prompts:
            engine.submit(x, params)
        tokens = 0
        while engine.busy:
            tokens += sum(len(x.token_ids) for x in engine.step())
    else:
        tokens = sum(len(x.token_ids) for x in engine.generate(prompts, params, progress=False))
    seconds = time.perf_counter() - began
    return tokens / seconds, (time.process_time() - used) / seconds
