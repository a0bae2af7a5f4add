"""The kernels of the GPUs other than Hopper, built for 99 KB of shared memory, beside PyTorch."""

from experiments.benchmark import decode_timing, shared_engine
from experiments.benchmark.end_to_end import decode, prefill
from experiments.benchmark.tables import Rows

TARGET = "sm_86"


def baseline() -> list[float]:
    from experiments.benchmark.baselines import torch_stack

    steps = [torch_stack.decode_step_ms(*step) for step in decode.LARGE_STEPS]
    return [*steps, min(prefill.baseline().values())]


def table(theirs: list[float]) -> Rows:
    yield f"{shared_engine.LARGE}, built for {TARGET}", "baseline, ms", "fnllm, ms", "speed"
    *steps, whole = theirs
    for (shape, batch, context), base in zip(decode.LARGE_STEPS, steps, strict=True):
        ms = decode_timing.step_ms(shared_engine.engine(shape), batch, context)
        yield f"decode step, {batch} x {context}", base, ms, base / ms
    ms = prefill.prefill_ms(shared_engine.engine(prefill.SHAPE), prefill.BATCH, prefill.LENGTH)
    yield f"prefill, {prefill.BATCH} x {prefill.LENGTH}", whole, ms, whole / ms
