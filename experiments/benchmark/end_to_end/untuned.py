"""Small decode steps and shared prefixes, at shapes and sizes that no kernel is tuned for.

They show whether a gain carries over from the other tables, so never tune for them.
"""

import fnllm
from experiments.benchmark import decode_timing
from experiments.benchmark.components.attention import PAGE_SIZE, Shape
from experiments.benchmark.end_to_end import prefixes
from experiments.benchmark.end_to_end.prefixes import Workload
from experiments.benchmark.tables import Rows

Case = Shape | Workload  # One decode step, or a whole workload.

CASES: dict[str, list[Case]] = {
    "Qwen2.5-1.5B": [
        Shape(2, 700),
        Shape(12, 1500),
        Shape(180, 5400, shared_pages=78, group_size=60),
        Workload(1, 48, 3000, 40, 96),
        Workload(6, 16, 1536, 0, 160),
    ],
    "SmolLM2-135M": [
        Shape(5, 300),
        Shape(160, 2900, shared_pages=40, group_size=40),
        Workload(4, 40, 2560, 24, 64),
    ],
}
OPTIONS = {"kv_cache_memory_bytes": "6GiB"}  # The second engine must fit after the first.


def baseline() -> dict[tuple[str, Case], tuple[float, float | None]]:
    from experiments.benchmark.baselines import torch_stack

    def ms(shape: str, case: Case) -> tuple[float, float | None]:
        if isinstance(case, Shape) and not case.shared_pages:
            return torch_stack.decode_step_ms(shape, case.sequences, case.context), None
        steps = case.steps() if isinstance(case, Workload) else {case: 1.0}
        paged, cascade = torch_stack.shared_prefix_seconds(shape, steps)
        return 1e3 * paged, 1e3 * cascade

    return {(shape, x): ms(shape, x) for shape, cases in CASES.items() for x in cases}


def table(theirs: dict[tuple[str, Case], tuple[float, float | None]]) -> Rows:
    yield "work", "baseline, ms", "with cascade, ms", "fnllm, ms", "speed", "over cascade"
    for shape, cases in CASES.items():
        with decode_timing.start(shape, **OPTIONS) as engine:
            for seed, case in enumerate(cases):
                if isinstance(case, Workload):
                    name, ms = f"{shape}, {case}", 1e3 * prefixes.seconds(engine, case)
                else:
                    name, ms = f"{shape}, {_describe(case)}", _step_ms(engine, case, seed)
                paged, cascade = theirs[shape, case]
                yield name, paged, cascade, ms, paged / ms, cascade and cascade / ms


def _step_ms(engine: fnllm.Engine, step: Shape, seed: int) -> float:
    sharing = {"group_size": step.group_size, "prefix": step.shared_pages * PAGE_SIZE}
    return decode_timing.step_ms(engine, step.sequences, step.context, seed=seed, **sharing)


def _describe(step: Shape) -> str:
    name = f"a decode step of {step.sequences} x {step.context}"
    prefix = step.shared_pages * PAGE_SIZE
    return f"{name}, in groups of {step.group_size} that share {prefix:,}" if prefix else name
