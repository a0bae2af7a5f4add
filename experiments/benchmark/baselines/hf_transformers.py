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
    config = transformers.AutoConfig.for_model(**shapes.SHAPES[shape])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, temperature=temperature, top_k=0, pad_token_id=0
    )

    def in_batches(count: int) -> float:
        batches = np.array_split(np.argsort(outputs), count)
        return sum(_seconds(model, [prompts[i] for i in x], outputs[x[-1]]) for x in batches)

    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which is slow.
    try:
        _seconds(model, prompts[:2], STEPS)
        return {f"batches of {len(prompts) // n}": in_batches(n) for n in BATCHES}
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


class _Clock(transformers.generation.BaseStreamer):
    """Notes when the prompts go in, and when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _seconds(model: Any, prompts: list[list[int]], tokens: int) -> float:
    rows, clock = [torch.tensor(x, device=model.device) for x in prompts], _Clock()
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
    model.generate(ids.clamp(0), attention_mask=ids >= 0, max_new_tokens=STEPS, streamer=clock)
    prefill, *steps = np.diff(clock.times).tolist()
    return prefill + (tokens - 1) * statistics.median(steps)
