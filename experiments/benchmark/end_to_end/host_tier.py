"""The time to the first token after a 4,096-token prefix of the 8B shape, by where its KV is."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

import fnllm
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows

Prompts = Sequence[list[int]]

PREFIX, ROUNDS = 4096, 5
BOTH = "restored while another is recomputed, for both"
# The arena holds two prompts, so every request below that computes or restores one evicts another.
OPTIONS = {"kv_cache_memory_bytes": "1040MiB", "max_model_len": PREFIX + 64}


def table() -> Rows:
    times = first_token_ms()
    yield "the prefix is", "first token, ms", "speed"
    for name, ms in times.items():
        yield name, ms, None if name == BOTH else times["recomputed, with no tier"] / ms


def first_token_ms() -> dict[str, float]:
    prompts = iter(np.random.default_rng(0).integers(0, 100_000, (4 * ROUNDS, PREFIX + 1)).tolist())
    old, older, new, newer = ([next(prompts) for _ in range(ROUNDS)] for _ in range(4))
    with decode_timing.start("Llama-3.1-8B", host_cache_bytes=0, **OPTIONS) as engine:
        _median_ms(engine, computed=old)
        times = {"recomputed, with no tier": _median_ms(engine, computed=new)}
    with decode_timing.start("Llama-3.1-8B", host_cache_bytes="16GiB", **OPTIONS) as engine:
        _median_ms(engine, computed=older + old)
        times["recomputed, evicting to the tier"] = _median_ms(engine, computed=new)
        times["restored from the host"] = _median_ms(engine, cached=old)
        times[BOTH] = _median_ms(engine, newer, older)
        restored = sum(x.restored for x in engine.decisions)
        if restored != 2 * ROUNDS * PREFIX // engine.sizing.page_size:
            raise RuntimeError("a prefix was not restored in full")
        times["found in the arena"] = _median_ms(engine, cached=older[-1:] * ROUNDS)
    return times


def _median_ms(engine: fnllm.Engine, computed: Prompts = (), cached: Prompts = ()) -> float:
    """Each round takes one prompt of each kind that is given."""
    params, times = fnllm.SamplingParams(max_tokens=1, temperature=0), []
    for prompts in zip(*filter(None, (computed, cached)), strict=True):
        began = time.perf_counter()
        outs = engine.generate(prompts, params, progress=False)
        times.append(time.perf_counter() - began)
        if [x.cached_tokens for x in outs] != [0] * bool(computed) + [PREFIX] * bool(cached):
            raise RuntimeError("a prompt was not cached as intended")
    return 1e3 * statistics.median(times)
