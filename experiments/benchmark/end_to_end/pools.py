"""Throughput of the Gemma-3-1B shape in a tight quota, as short requests give way to long ones."""

import time

import numpy as np

import fnllm
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows

PHASES = (256, 128, 128), (64, 7168, 1024)  # Requests, and their tokens in and out.
# The window pool's shares. The first suits the short phase, where no request outgrows the window.
FIXED = 22 / 26, 0.5, 0.4, 0.3
OPTIONS = {"kv_cache_memory_bytes": "1GiB", "max_model_len": 8192, "kv_pool_ratio": (22, 4)}


def table() -> Rows:
    yield "window pool's share", "at the end", "output tokens/s", "speed"
    fixed = decode_timing.start("Gemma-3-1B", enable_rebalancing=False, **OPTIONS)
    automatic = decode_timing.start("Gemma-3-1B", **OPTIONS)
    fixed.warm_up()
    expected = first = None
    for share in (*FIXED, None):
        engine = automatic if share is None else fixed
        if share is not None:
            engine.rebalance((share, 1 - share))
        name = "rebalancing" if share is None else f"fixed at {share:.2f}"
        outs, seconds = _run(engine, salt=name)
        expected = expected or outs
        if not fnllm.compare(expected, outs, identical=True).ok:
            raise RuntimeError(f"{name} changed an output")
        rate = sum(len(x.token_ids) for x in outs) / seconds
        first = first or rate
        yield name, engine.kv_pool_ratio[0], rate, rate / first


def _run(engine: fnllm.Engine, salt: str) -> tuple[list[fnllm.Completion], float]:
    """All requests are queued at the start, the short ones first."""
    rng, prompts, params = np.random.default_rng(0), [], []
    for requests, given, new in PHASES:
        prompts += rng.integers(0, 200_000, (requests, given)).tolist()
        greedy = fnllm.SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, seed=0)
        params += [greedy] * requests
    began = time.perf_counter()
    outs = engine.generate(prompts, params, cache_salt=salt, progress=False)
    return outs, time.perf_counter() - began
