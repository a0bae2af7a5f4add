"""Replays a workload on a real engine, against the clock."""

import collections
import math
import time
from typing import Any

import numpy as np

from fnllm.analysis.simulation.results import Table, blank_table
from fnllm.analysis.simulation.workload import Workload
from fnllm.engine.engine import Engine
from fnllm.engine.outputs import Completion
from fnllm.fields import integer, number
from fnllm.sampling.params import NEUTRAL, SamplingParams, with_defaults

# While every request waits for prefill workers, a new one is submitted at most this late.
STEP_TIMEOUT_SECONDS = 0.002


def run(
    engine: Engine,
    workload: Workload,
    *,
    vocab_size: int,
    rate_scale: float,
    concurrency: int | None,
) -> Table:
    """Fills a `blank_table`, but for `preemptions`. A request's id is its index.

    A request counts as sent when it is due and has a place. It may be submitted later, as a step
    cannot be interrupted, and that wait is part of its latency, as it would be in a server.
    """
    due = workload.time / number(1e-6, math.inf)("rate_scale", rate_scale)
    most = len(workload) if concurrency is None else integer(1)("concurrency", concurrency)
    table = blank_table(workload)
    fits = workload.input_length + workload.output_length <= engine.max_model_len
    table["status"][~fits], table["sent"][~fits] = "refused", due[~fits]
    table["rank"][fits] = 0

    queue = collections.deque(np.flatnonzero(fits).tolist())
    places = collections.deque([0.0] * min(most, len(queue)))  # When each came free.
    silent: set[int] = set()  # Those that have had no token yet.
    start = time.perf_counter()
    while queue or engine.busy:
        now = time.perf_counter() - start
        while queue and places and due[queue[0]] <= now:
            i = queue.popleft()
            table["sent"][i] = max(due[i], places.popleft())
            prompt = workload.prompt(i, vocab_size).tolist()
            engine.submit(prompt, _greedy(workload.output_length[i]), request_id=i)
            silent.add(i)
        if not engine.busy:
            time.sleep(min(due[queue[0]] - now, 60))
            continue
        updates = engine.step(STEP_TIMEOUT_SECONDS)
        now = time.perf_counter() - start
        for update in updates:
            index: Any = update.request_id
            if index in silent and update.token_ids:
                silent.remove(index)
                table["first_token"][index] = now
            if update.completion:
                _record(table, index, update.completion, now)
                places.append(now)
    return table


def _greedy(tokens: int) -> SamplingParams:
    """Leaves no field for the checkpoint's defaults to fill."""
    params = SamplingParams(max_tokens=tokens, temperature=0, seed=0, ignore_eos=True)
    return with_defaults(params, NEUTRAL)


def _record(table: Table, i: int, completion: Completion, now: float) -> None:
    table["status"][i] = "failed" if completion.finish_reason == "error" else "completed"
    table["finished"][i] = now
    table["output_tokens"][i] = len(completion.token_ids)
    table["cached_tokens"][i] = completion.cached_tokens
