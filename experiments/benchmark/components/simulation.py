"""The simulator's time and memory on whole public traces, and its hit rates beside plain counts."""

import collections
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments import shapes
from experiments.benchmark.tables import Rows

SHAPE, TOKEN_BYTES = "Llama-3.1-8B", 2**17
BLOCK_TOKENS = 512
LRU_BLOCKS = 850, 10_000
SYNTHETIC = "synthetic:requests={},input=256-2048,output=32-256,rate=10"
SIZES = 400, 4000, 40_000


def table(azure: Path, mooncake: Path) -> Rows:
    yield "workload", "requests", "seconds", "GiB", "prefix hits, %", "by a plain count, %"
    yield "Azure", *simulate(azure)
    yield "Mooncake", *simulate(mooncake)
    figures = simulate(mooncake, "--kv_cache_memory_bytes=13TB")
    yield "Mooncake, an ample cache", *figures, lru_hits(mooncake, math.inf)
    for blocks in LRU_BLOCKS:
        size = f"--kv_cache_memory_bytes={blocks * BLOCK_TOKENS * TOKEN_BYTES}"
        figures = simulate(mooncake, size, "--concurrency=1")
        yield f"one at a time, {blocks:,} blocks", *figures, lru_hits(mooncake, blocks)
    with tempfile.TemporaryDirectory() as cache:
        simulate(SYNTHETIC.format(SIZES[0]), cache=cache)
        for requests in SIZES:
            yield "synthetic, compiled already", *simulate(SYNTHETIC.format(requests), cache=cache)


def simulate(workload: Path | str, *flags: str, cache: str | None = None) -> tuple[float, ...]:
    """The whole command in a new process, which compiles afresh unless it is given a cache."""
    with tempfile.TemporaryDirectory() as folder:
        model = shapes.write_config(SHAPE, Path(folder))
        command = [sys.executable, "-m", "fnllm", "simulate", "--json", *flags]
        command += [f"--model={model}", f"--workload={workload}"]
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache or folder, "JAX_PLATFORMS": "cpu"}
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
            assert process.stdout
            found = json.load(process.stdout)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    seconds = time.perf_counter() - began
    return found["completed"], seconds, peak, 100 * found["prefix_hit_rate"]


def lru_hits(mooncake: Path, blocks: float) -> float:
    """The share of prompt tokens in leading blocks that an LRU cache of ids holds, in percent."""
    cache, hits, total = collections.OrderedDict[int, None](), 0, 0
    for row in map(json.loads, mooncake.read_text().splitlines()):
        ids, length = row["hash_ids"], row["input_length"]
        found = next((i for i, x in enumerate(ids) if x not in cache), len(ids))
        hits, total = hits + min(found * BLOCK_TOKENS, length), total + length
        for x in reversed(ids):  # A prompt's end goes before its start.
            cache[x] = None
            cache.move_to_end(x)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return 100 * hits / total
