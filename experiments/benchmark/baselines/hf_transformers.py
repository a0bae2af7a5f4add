"""The time that transformers would take over a batch of requests, from the start of that run.

The whole would take minutes. So each batch times its prefill, and a few decode steps right after
it. The rest are counted at that cost, which favours transformers, since contexts only grow.
"""

import statistics
import time
from typing import Any

import numpy as np
import torch
import transformers

from experiments import shapes

STEPS = 6
BATCHES = 1, 4, 8  # A finished request keeps its row, so those of like output lengths go together.


def extrapolated_seconds(
    shape: str, prompts: list[list[int]], outputs: list[int], temperature: float
) -> dict[str, float]:
    model = _model(shape, "bfloat16", do_sample=True, temperature=temperature, top_k=0)

    def in_batches(count: int) -> float:
        batches = np.array_split(np.argsort(outputs), count)
        return sum(_seconds(model, [prompts[i] for i in x], outputs[x[-1]]) for x in batches)

    _seconds(model, prompts[:2], STEPS)
    return {f"batches of {len(prompts) // n}": in_batches(n) for n in BATCHES}


def greedy_seconds(
    shape: str, dtype: str, batches: list[list[list[int]]], steps: int
) -> list[tuple[float, float]]:
    """Each batch's prefill and median decode step: the best of three runs."""
    model = _model(shape, dtype, do_sample=False)
    runs = [[_prefill_and_step(model, x, steps) for _ in range(3)] for x in batches]
    return [(prefill, step) for prefill, step in np.min(runs, axis=1).tolist()]


def _model(shape: str, dtype: str, **generation: Any) -> Any:
    config = transformers.AutoConfig.for_model(**shapes.SHAPES[shape])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.generation_config = transformers.GenerationConfig(**generation, pad_token_id=0)
    return model.eval()


class _Clock(transformers.generation.BaseStreamer):
    """Notes when the prompts go in, and when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _seconds(model: Any, prompts: list[list[int]], tokens: int) -> float:
    prefill, step = _prefill_and_step(model, prompts, STEPS)
    return prefill + (tokens - 1) * step


def _prefill_and_step(model: Any, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    rows, clock = [torch.tensor(x, device=model.device) for x in prompts], _Clock()
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which is slow.
    try:
        model.generate(ids.clamp(0), attention_mask=ids >= 0, max_new_tokens=tokens, streamer=clock)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    prefill, *steps = np.diff(clock.times).tolist()
    return prefill, statistics.median(steps)
