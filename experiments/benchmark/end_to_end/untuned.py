"""Small decode steps and shared prefixes, at shapes and sizes that no kernel is tuned for.

They show whether a gain carries over from the other tables, so never tune for them.
"""

from experiments.benchmark import decode_timing
from experiments.benchmark.end_to_end import prefixes
from experiments.benchmark.end_to_end.prefixes import Workload
from experiments.benchmark.tables import Rows

Case = tuple[int, int] | Workload  # A decode step is a batch and a context.

CASES: dict[str, list[Case]] = {
    "Qwen2.5-1.5B": [
        (2, 700),
        (12, 1500),
        Workload(1, 48, 3000, 40, 96),
        Workload(6, 16, 1536, 0, 160),
    ],
    "SmolLM2-135M": [(5, 300), Workload(4, 40, 2560, 24, 64)],
}
OPTIONS = {"kv_cache_memory_bytes": "6GiB"}  # The second engine must fit after the first.


def baseline() -> dict[tuple[str, Case], tuple[float, float | None]]:
    from experiments.benchmark.baselines import torch_stack

    def ms(shape: str, case: Case) -> tuple[float, float | None]:
        if not isinstance(case, Workload):
            return torch_stack.decode_step_ms(shape, *case), None
        paged, cascade = torch_stack.shared_prefix_seconds(shape, case.steps())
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
                    name = "{}, a decode step of {} x {}".format(shape, *case)
                    ms = decode_timing.step_ms(engine, *case, seed=seed)
                paged, cascade = theirs[shape, case]
                yield name, paged, cascade, ms, paged / ms, cascade and cascade / ms
