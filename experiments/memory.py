"""Peak resident memory on the CPU against the plan's, each run in a fresh process.

Every size runs with an empty compilation cache, with the cache that this left, and with an empty
one again and a `warm_up()`. The exit status is 1 if a peak is over 10% from its plan.
"""

import concurrent.futures
import multiprocessing
import os
import resource
import sys
import tempfile

import numpy as np
from absl import app, flags

import fnllm

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
ARENAS = flags.DEFINE_list("arenas", "default,256MiB,1GiB", "Values of kv_cache_memory_bytes.")
TIER = flags.DEFINE_string("host_cache_bytes", None, "The host tier's size; 0 turns it off.")

TOLERANCE = 0.1


def fill(engine: fnllm.Engine) -> None:
    """Samples and scores, and makes more distinct pages than the arena and the tier can keep."""
    plan, rng = engine.sizing, np.random.default_rng(0)
    first, scored = rng.integers(100, 1000, (2, plan.max_num_batched_tokens)).tolist()
    greedy = fnllm.SamplingParams(max_tokens=1, temperature=0)
    engine.generate([first], greedy)
    # These differ in their last token alone, so a whole new page costs a copy and one token.
    stem, pages = scored[: plan.page_size - 1], max(plan.pages) + max(plan.host_pages, default=0)
    engine.generate([[*stem, last] for last in range(pages + plan.max_num_seqs)], greedy)
    if engine.generate([first], greedy)[0].cached_tokens >= plan.page_size:
        raise RuntimeError("the first prompt is still cached, so memory was not filled")
    sampled = fnllm.SamplingParams(max_tokens=2, top_p=0.9, seed=0, n=plan.max_num_seqs)
    engine.generate([first[:4]], sampled)
    engine.score([scored])


def measure(model: str, arena: str | None, tier: str | None, warm: bool) -> tuple[int, int]:
    """The plan's peak and the process's, in bytes."""
    with fnllm.Engine(model, kv_cache_memory_bytes=arena, host_cache_bytes=tier) as engine:
        if warm:
            engine.warm_up()
        fill(engine)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return engine.sizing.peak_bytes, peak * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(arena: str, cache: str, warm: bool) -> tuple[int, int]:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"  # As the Engine sets it.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        size = None if arena == "default" else arena
        return pool.submit(measure, MODEL.value, size, TIER.value, warm).result()


def main(_: list[str]) -> int:
    print("| arena | compilation cache | plan, MiB | peak, MiB | difference |")
    print("| --- | --- | --- | --- | --- |")
    errors = []
    for arena in ARENAS.value:
        with tempfile.TemporaryDirectory() as cache:
            for state, folder in ("empty", "a"), ("filled", "a"), ("empty, with warm_up", "b"):
                planned, peak = in_fresh_process(arena, f"{cache}/{folder}", "warm_up" in state)
                errors.append(peak / planned - 1)
                figures = f"{planned >> 20:,} | {peak >> 20:,} | {errors[-1]:+.1%}"
                print(f"| {arena} | {state} | {figures} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    app.run(main)
