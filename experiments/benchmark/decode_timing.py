"""The Engine's decode step, scheduling and streaming included."""

import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fnllm
from experiments import shapes

STEPS, ROUNDS = 16, 7
GREEDY = {"temperature": 0}


@contextlib.contextmanager
def folder_of(shape: str, config: Mapping[str, Any] | None = None) -> Iterator[Path]:
    """With the shape's `config.json`, to which `config` adds fields."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(
            json.dumps({**shapes.SHAPES[shape], **(config or {})})
        )
        yield Path(folder)


def start(shape: str, config: Mapping[str, Any] | None = None, **options: Any) -> fnllm.Engine:
    with folder_of(shape, config) as folder:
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
    group_size: int = 1,
    prefix: int = 0,
) -> Timing:
    """The median over rounds of steps, during which the mean context passes through `context`.

    The requests of each group share their first `prefix` tokens.
    """
    timed, distinct = STEPS * ROUNDS, batch // group_size * prefix + batch * (context - prefix)
    # The first requests decode while the last are still in prefill, so all start short.
    lead = timed // 2 + distinct // engine.sizing.max_num_batched_tokens + 24
    prompts = np.random.default_rng(seed).integers(0, 40_000, (batch, context - lead))
    prompts[:, :prefix] = prompts[::group_size, :prefix].repeat(group_size, axis=0)
    params = fnllm.SamplingParams(max_tokens=2 * (lead + timed), ignore_eos=True, **sampling)
    sequences = {
        engine.submit(x, params, adapter=adapters[i % len(adapters)], coalesce=True): x
        for i, x in enumerate(prompts.tolist())
    }

    def advance(tokens: int) -> np.ndarray:
        """Steps until there are at least so many more, and returns how many each request gained."""
        before = [len(x) for x in sequences.values()]
        while tokens > 0:
            for update in engine.step():
                sequences[update.request_id] += update.token_ids
                tokens -= len(update.token_ids)
        return np.subtract([len(x) for x in sequences.values()], before)

    def one_round() -> tuple[float, int]:
        began = time.perf_counter()
        steps, *others = set(advance(STEPS * batch).tolist())
        if others:
            raise RuntimeError("not every request decoded in every step")
        return 1e3 * (time.perf_counter() - began) / steps, steps

    advance(batch * (lead - timed // 2))
    ms, steps = zip(*(one_round() for _ in range(ROUNDS)), strict=True)
    for request_id in sequences:
        engine.cancel(request_id)
    return Timing(statistics.median(ms), sum(steps), [x[:-1] for x in sequences.values()])
