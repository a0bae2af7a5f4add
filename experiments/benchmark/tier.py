"""The time to the first token after a 4,096-token prefix of the 8B shape, by where its KV is."""

import statistics
import time

import numpy as np

import fnllm
from experiments.benchmark import decode

PREFIX, ROUNDS = 4096, 7
# The arena holds two prompts, so every request below that computes or restores one evicts another.
OPTIONS = {"kv_cache_memory_bytes": "1040MiB", "max_model_len": PREFIX + 64}


def first_token_ms() -> dict[str, float]:
    prompts = np.random.default_rng(0).integers(0, 100_000, (2 + 2 * ROUNDS, PREFIX + 1)).tolist()
    old, new = prompts[: 2 + ROUNDS], prompts[2 + ROUNDS :]
    with decode.start("Llama-3.1-8B", host_cache_bytes=0, **OPTIONS) as engine:
        _median_ms(engine, old, cached=0)
        times = {"recomputed, with no tier": _median_ms(engine, new, cached=0)}
    with decode.start("Llama-3.1-8B", host_cache_bytes="16GiB", **OPTIONS) as engine:
        _median_ms(engine, old, cached=0)
        times["recomputed, evicting to the tier"] = _median_ms(engine, new, cached=0)
        times["restored from the host"] = _median_ms(engine, old[:ROUNDS], cached=PREFIX)
        restored = [x.restored for x in engine.decisions if x.reason == "started"][-ROUNDS:]
        if restored != [PREFIX // engine.sizing.page_size] * ROUNDS:
            raise RuntimeError("a prefix was not restored in full")
        times["found in the arena"] = _median_ms(engine, [old[0]] * ROUNDS, cached=PREFIX)
    return times


def _median_ms(engine: fnllm.Engine, prompts: list[list[int]], cached: int) -> float:
    params, times = fnllm.SamplingParams(max_tokens=1, temperature=0), []
    for prompt in prompts:
        began = time.perf_counter()
        [out] = engine.generate([prompt], params, progress=False)
        times.append(time.perf_counter() - began)
        if out.cached_tokens != cached:
            raise RuntimeError(f"{out.cached_tokens} tokens were cached, not {cached}")
    return 1e3 * statistics.median(times)
