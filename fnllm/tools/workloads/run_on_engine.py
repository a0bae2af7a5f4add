"""Replays a workload on a real engine, against the clock."""

import collections
import os
import time
from typing import Any

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.outputs import Completion
from fnllm.sampling.params import NEUTRAL, SamplingParams, with_defaults
from fnllm.tools.workloads import formats
from fnllm.tools.workloads.results import Results, Table, blank_table, refuse_too_long
from fnllm.tools.workloads.workload import TrafficOptions, Workload

# While every request waits for prefill workers, a new one is submitted at most this late.
STEP_TIMEOUT_SECONDS = 0.002


def run_workload(engine: Engine, workload: str | os.PathLike[str], **keywords: Any) -> Results:
    """Measures what `simulate` predicts. A request's id is its place in the workload, from 0.

    The keywords are `rate_scale`, `concurrency`, `ttft_target` and `tpot_target`. Call
    `engine.warm_up()` first, or the times include compilation.
    """
    traffic = TrafficOptions(**keywords)
    return measure(engine, formats.read(workload), traffic)


def measure(engine: Engine, workload: Workload, traffic: TrafficOptions) -> Results:
    """A request counts as sent when it is due and has a place.

    It may be submitted later, as a step cannot be interrupted, and that wait is part of its
    latency, as it would be in a server.
    """
    if engine.busy:
        raise InputError("the engine has other requests, whose results would be lost")
    due, most = workload.time / traffic.rate_scale, traffic.concurrency or len(workload)
    table = blank_table(workload)
    queue = refuse_too_long(table, workload, due, engine.max_model_len)
    table["rank"][list(queue)] = 0
    places = collections.deque([0.0] * min(most, len(queue)))  # When each came free.
    awaiting_first: set[int] = set()  # The requests that have had no token yet.
    start = time.perf_counter()
    while queue or engine.busy:
        now = time.perf_counter() - start
        while queue and places and due[queue[0]] <= now:
            i = queue.popleft()
            table["sent"][i] = max(due[i], places.popleft())
            prompt = workload.prompt(i, engine.vocab_size).tolist()
            engine.submit(prompt, _greedy(workload.output_length[i]), request_id=i)
            awaiting_first.add(i)
        if not engine.busy:
            time.sleep(min(due[queue[0]] - now, 60))
            continue
        updates = engine.step(STEP_TIMEOUT_SECONDS)
        now = time.perf_counter() - start
        for update in updates:
            index: Any = update.request_id
            if index in awaiting_first and update.token_ids:
                awaiting_first.remove(index)
                table["first_token"][index] = now
            if update.completion:
                _record(table, index, update.completion, now)
                table["preemptions"][index] = engine.explain(index).preemptions
                places.append(now)
    return Results(False, table, traffic.latency_target)


def _greedy(tokens: int) -> SamplingParams:
    """Leaves no field for the checkpoint's defaults to fill."""
    params = SamplingParams(max_tokens=tokens, temperature=0, seed=0, ignore_eos=True)
    return with_defaults(params, NEUTRAL)


def _record(table: Table, i: int, completion: Completion, now: float) -> None:
    table["status"][i] = "failed" if completion.finish_reason == "error" else "completed"
    table["finished"][i] = now
    table["output_tokens"][i] = len(completion.token_ids)
    table["cached_tokens"][i] = completion.cached_tokens
