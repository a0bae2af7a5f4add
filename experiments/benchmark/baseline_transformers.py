"""The time that transformers would take over a batch of requests, from the start of that run.

The whole would take minutes. So each setting times the prefill of all the prompts, and a few decode
steps right after it. The rest are counted at that cost per token, which favours transformers, since
contexts only grow.
"""

import statistics
import time
from typing import Any

import numpy as np
import torch
import transformers

from experiments import shapes

STEPS = 10
CONTINUOUS_STEPS = 64  # The first requests decode while the last are still being queued.
PROMPTS_AT_ONCE, BLOCK = 4, 16
PATIENCE_SECONDS = 30


def extrapolated_seconds(
    shape: str, prompts: list[list[int]], outputs: list[int], temperature: float
) -> dict[str, float]:
    config = transformers.AutoConfig.for_model(**shapes.SHAPES[shape])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, temperature=temperature, top_k=0, pad_token_id=0
    )
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, which is slow.
    try:
        _static(model, prompts[:2])
        prefill, step = _static(model, prompts)
        static = prefill + step * (max(outputs) - 1)  # A finished request keeps its row.
        torch.cuda.empty_cache()
        prefill, step = _continuous(model, prompts)
        continuous = prefill + step * (statistics.mean(outputs) - 1)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    return {"one static batch": static, "continuous batching": continuous}


class _Clock(transformers.generation.BaseStreamer):
    """Notes when the prompts go in, and when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _static(model: Any, prompts: list[list[int]]) -> tuple[float, float]:
    """The seconds of the prefill and of a step."""
    rows, clock = [torch.tensor(x, device=model.device) for x in prompts], _Clock()
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left")
    model.generate(ids.clamp(0), attention_mask=ids >= 0, max_new_tokens=STEPS, streamer=clock)
    prefill, *steps = np.diff(clock.times).tolist()
    return prefill, statistics.median(steps)


def _continuous(model: Any, prompts: list[list[int]]) -> tuple[float, float]:
    """Likewise. The last call finds the prompts cached, so all the requests decode together."""
    config = transformers.ContinuousBatchingConfig(
        block_size=BLOCK,
        num_blocks=2 * sum(len(x) + CONTINUOUS_STEPS + BLOCK for x in prompts) // BLOCK,
        max_batch_tokens=PROMPTS_AT_ONCE * max(map(len, prompts)),
        max_requests_per_batch=len(prompts),
    )
    with model.continuous_batching_context_manager(
        continuous_batching_config=config, timeout=PATIENCE_SECONDS
    ) as manager:
        began = time.perf_counter()
        for i in range(0, len(prompts), PROMPTS_AT_ONCE):  # It caches little of a prompt it splits.
            _token_times(manager, prompts[i : i + PROMPTS_AT_ONCE], 1)
        prefill = time.perf_counter() - began
        times = _token_times(manager, prompts, CONTINUOUS_STEPS)
    all_decoding = max(x[0] for x in times)
    together = [x for x in min(times, key=max) if x >= all_decoding]
    if len(together) < STEPS // 2:
        raise RuntimeError("the requests did not decode together")
    return prefill, statistics.median(np.diff(together).tolist())


def _token_times(manager: Any, prompts: list[list[int]], tokens: int) -> list[list[float]]:
    manager.add_requests(prompts, max_new_tokens=tokens, record_timestamps=True)
    times = []
    for _ in prompts:
        result = manager.get_result(timeout=PATIENCE_SECONDS)
        if result is None or result.error:
            raise RuntimeError(f"continuous batching failed: {result and result.error}")
        times.append(result.timestamps)
    return times
