"""Tables of the Engine's decode step: beside PyTorch, in FP8, with sampling, and at other sizes."""

import functools
from typing import Any

import jax

from experiments.benchmark import decode_timing, roofline, shared_engine
from experiments.benchmark.shared_engine import LARGE, SMALL
from experiments.benchmark.tables import Rows

Step = tuple[str, int, int]  # A shape, a batch and a context.

LARGE_STEPS = (LARGE, 1, 512), (LARGE, 64, 2048)
STEPS = (LARGE, 64, 2048), (SMALL, 256, 1024)
SAMPLED_STEPS = (SMALL, 256, 256), (SMALL, 256, 1024)
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "logprobs": 5}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


def baseline() -> dict[Step, float]:
    from experiments.benchmark.baselines import torch_stack

    return {step: torch_stack.decode_step_ms(*step) for step in STEPS}


def decode_table(theirs: dict[Step, float]) -> Rows:
    bandwidth = roofline.read_bandwidth()
    floor = f"floor at {bandwidth / 1e12:.2f} TB/s, ms"
    yield "decode step", floor, "baseline, ms", "fnllm, ms", "speed"
    for step in STEPS:
        ms, base = _greedy_ms(*step), theirs[step]
        yield _name(step), 1e3 * roofline.step_bytes(*step) / bandwidth, base, ms, base / ms
    ms = _evicting_ms(*step)
    yield "the same, evicting to the host tier", None, None, ms, base / ms


def fp8_table() -> Rows:
    yield "decode step", "bfloat16, ms", "FP8 weights and KV, ms", "speed"
    quantized = [_greedy_ms(*step, **FP8) for step in LARGE_STEPS]
    for step, ms in zip(LARGE_STEPS, quantized, strict=True):
        base = _greedy_ms(*step)
        yield _name(step), base, ms, base / ms


def sampling_table() -> Rows:
    yield "decode step", "greedy, ms", "top-k, top-p and 5 logprobs, ms", "slower by, %"
    for step in SAMPLED_STEPS:
        base = _greedy_ms(*step)
        ms = decode_timing.step_ms(shared_engine.engine(step[0]), *step[1:], sampling=SAMPLING)
        yield _name(step), base, ms, 100 * (ms / base - 1)


def scaling_table() -> Rows:
    on_cpu = jax.default_backend() == "cpu"
    shape, batch, context = step = ("SmolLM2-135M", 4, 256) if on_cpu else (SMALL, 16, 1024)
    arena, length = (2**28, 512) if on_cpu else (5 * 2**29, 2048)
    yield _name(step), "step, ms", "relative"
    first = None
    for name, a, b in ("as it is", 1, 1), ("arena x 10", 10, 1), ("max_model_len x 10", 1, 10):
        sizes = {"kv_cache_memory_bytes": a * arena, "max_model_len": b * length}
        with decode_timing.start(shape, **sizes) as engine:
            ms = decode_timing.step_ms(engine, batch, context)
        first = first or ms
        yield name, ms, ms / first


@functools.cache
def _greedy_ms(shape: str, batch: int, context: int, **options: Any) -> float:
    return decode_timing.step_ms(shared_engine.engine(shape, **options), batch, context)


def _evicting_ms(shape: str, batch: int, context: int) -> float:
    """Follows `_greedy_ms`, whose requests have nearly filled the cache."""
    engine = shared_engine.engine(shape, emptied=False)
    engine.warm_up()  # Which also pins the host tier.
    ms = decode_timing.step_ms(engine, batch, context, seed=1)
    if not any(x.reason == "offloaded" for x in engine.decisions):
        raise RuntimeError("nothing was evicted")
    return ms


def _name(step: Step) -> str:
    return "{}, {} x {}".format(*step)
