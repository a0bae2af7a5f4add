"""One request's decode step, through an Engine with default options, beside PyTorch."""

import functools
from collections.abc import Callable

from experiments.benchmark import decode_timing, processes, roofline
from experiments.benchmark.shared_engine import LARGE, SMALL
from experiments.benchmark.tables import Rows

SHAPES, CONTEXT = (SMALL, "Llama-3.2-1B", LARGE), 512


def baseline() -> dict[str, float]:
    from experiments.benchmark.baselines import torch_stack

    return {shape: torch_stack.decode_step_ms(shape, 1, CONTEXT) for shape in SHAPES}


def table(theirs: dict[str, float]) -> Rows:
    bandwidth = _in_a_process(roofline.read_bandwidth)
    floor = f"floor at {bandwidth / 1e12:.2f} TB/s, ms"
    yield f"decode step, 1 x {CONTEXT}", floor, "baseline, ms", "fnllm, ms", "speed"
    for shape, base in theirs.items():
        ms = _in_a_process(functools.partial(_step_ms, shape))
        yield shape, 1e3 * roofline.step_bytes(shape, 1, CONTEXT) / bandwidth, base, ms, base / ms


def _step_ms(shape: str) -> float:
    with decode_timing.start(shape) as engine:
        return decode_timing.step_ms(engine, 1, CONTEXT)


def _in_a_process(job: Callable[[], float]) -> float:
    """An Engine with default options takes all the memory that is free."""
    [(_, result)] = processes.in_turn({"a latency measurement": job})
    return result
