"""Hybrid models through the Engine, with their recurrence's share and the cost of drafts."""

from typing import Any

from experiments.benchmark import decode_timing
from experiments.benchmark.components import recurrent
from experiments.benchmark.end_to_end import prefill
from experiments.benchmark.tables import Rows

LAYERS = {"Qwen3.5-9B": 24, "Granite-4.0-H-Micro": 36}  # The recurrent ones.
PROMPT, PROMPTS = 4096, 8  # Several are queued, so that the host's delays do not count.
OPTIONS = {"kv_cache_memory_bytes": "10GiB", "host_cache_bytes": 0, "max_model_len": 2 * PROMPT}
OPTIONS |= {"enable_rebalancing": False, "num_scheduler_steps": 4}
DRAFTING: dict[str, Any] = {"drafter": "mtp", "speculative_tokens": 3}


def table() -> Rows:
    yield "shape", "prefill, ms", "recurrence, ms", "its share", "decode step at 64 x 1024, ms"
    for shape in LAYERS:
        with decode_timing.start(shape, **OPTIONS) as engine:
            each = prefill.prefill_ms(engine, PROMPTS, PROMPT) / PROMPTS
            step = decode_timing.step_ms(engine, 64, 1024)
        recurrence = recurrence_ms(shape)
        yield shape, each, recurrence, recurrence / each, step


def mtp_table(shape: str = "Qwen3.5-9B", context: int = 512, **options: Any) -> Rows:
    """Random weights reject the drafts, so each token is one step that drafts and verifies."""
    yield f"{shape}, 1 x {context}", "step, ms", "in plain steps"
    plain, sizes = None, {"kv_cache_memory_bytes": "4GiB", "max_model_len": 2048} | options
    for name, drafting in ("plain", {}), ("3 predicted tokens", DRAFTING):
        with decode_timing.start(shape, host_cache_bytes=0, **sizes, **drafting) as engine:
            ms = decode_timing.step_ms(engine, 1, context)
        plain = plain or ms
        yield name, ms, ms / plain


def recurrence_ms(shape: str) -> float:
    step = recurrent.measure_fnllm(recurrent.SHAPES[shape], 1, recurrent.PROMPT)
    return 1e3 * LAYERS[shape] * step * PROMPT / recurrent.PROMPT
