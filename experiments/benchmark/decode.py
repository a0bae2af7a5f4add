"""The Engine's decode step, scheduling and streaming included."""

import collections
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fnllm
from experiments import shapes

STEPS, ROUNDS = 16, 7
GREEDY = {"temperature": 0}


def start(shape: str, **options: Any) -> fnllm.Engine:
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_config(shape, Path(folder))
        return fnllm.Engine(folder, load_format="dummy", skip_tokenizer_init=True, **options)


class Timing(NamedTuple):
    ms: float
    steps: int  # That were timed.
    sequences: list[list[int]]  # What each request has computed, ending with the timed steps.


def step_ms(*args: Any, **options: Any) -> float:
    return time_steps(*args, **options).ms


def time_steps(
    engine: fnllm.Engine,
    batch: int,
    context: int,
    seed: int = 0,
    adapters: Sequence[Path | None] = (None,),
    sampling: Mapping[str, Any] = GREEDY,
) -> Timing:
    """The median over rounds of steps, during which the mean context passes through `context`."""
    timed = STEPS * ROUNDS
    # The first requests decode while the last are still in prefill, so all start short.
    lead = timed // 2 + batch * context // engine.sizing.max_num_batched_tokens + 24
    prompts = np.random.default_rng(seed).integers(0, 40_000, (batch, context - lead))
    params = fnllm.SamplingParams(max_tokens=2 * (lead + timed), ignore_eos=True, **sampling)
    ids = [
        engine.submit(x, params, adapter=adapters[i % len(adapters)]) for i, x in enumerate(prompts)
    ]
    updates: list[fnllm.Update] = []
    while prompts.size + len(updates) < batch * (context - timed // 2):
        updates += engine.step()

    def one_round() -> float:
        began, before = time.perf_counter(), len(updates)
        while len(updates) < before + STEPS * batch:
            updates.extend(engine.step())
        counts = collections.Counter(update.request_id for update in updates[before:])
        if len({counts[request_id] for request_id in ids}) > 1:
            raise RuntimeError("not every request decoded in every step")
        return 1e3 * (time.perf_counter() - began) / counts[ids[0]]

    untimed = len(updates)
    median = statistics.median(one_round() for _ in range(ROUNDS))
    for request_id in ids:
        engine.cancel(request_id)
    sequences = dict(zip(ids, prompts.tolist(), strict=True))
    for update in updates:
        sequences[update.request_id] += update.token_ids
    return Timing(median, (len(updates) - untimed) // batch, [x[:-1] for x in sequences.values()])
