"""How long a plain request takes beside costly requests, and beside as many plain ones."""

import statistics
import time
from typing import NamedTuple

import numpy as np

import fnllm
from experiments.benchmark.end_to_end.cpu import MODEL, ROUNDS
from experiments.benchmark.tables import Rows

PROMPT, OUTPUT, LONG_OUTPUT = 32, 64, 1500
HEAD_START = 32  # The neighbours' tokens by then, in all. An ambiguous grammar slows as it goes.
AMBIGUOUS = {"grammar": "start: x\nx: x x | /[a-z ]/"}

_rng = np.random.default_rng(0)


class Neighbours(NamedTuple):
    requests: int
    n: int = 1
    constraint: dict[str, str] | None = None


def table() -> Rows:
    yield "a plain request beside", "seconds", "beside plain requests, seconds", "ratio"
    with fnllm.Engine(MODEL) as engine:
        one, full_batch = Neighbours(1), Neighbours(engine.sizing.max_num_seqs - 1)
        cases = {
            "the ambiguous grammar, or one plain request": (Neighbours(1, 1, AMBIGUOUS), one),
            "`n=128`, or a full batch": (Neighbours(1, 128), full_batch),
            "`n=128`, or one plain request": (Neighbours(1, 128), one),
            "both at once, or a full batch": (Neighbours(1, 128, AMBIGUOUS), full_batch),
        }
        arms = list({repr(x): x for pair in cases.values() for x in pair}.values())
        # The arms take turns, and the first round compiles.
        _, *rounds = ([seconds_beside(engine, x) for x in arms] for _ in range(1 + ROUNDS))
        medians = [statistics.median(x) for x in zip(*rounds, strict=True)]
    for name, pair in cases.items():
        costly, plain = (medians[arms.index(x)] for x in pair)
        yield name, costly, plain, costly / plain


def seconds_beside(engine: fnllm.Engine, neighbours: Neighbours) -> float:
    """From its submission to its end. A neighbour that ends before that is replaced."""
    no_end = {engine.tokenizer.eos_token_id: -100}
    params = fnllm.SamplingParams(
        max_tokens=LONG_OUTPUT,
        n=neighbours.n,
        seed=0,
        logit_bias=no_end,
        structured_outputs=neighbours.constraint,
    )
    submitted = [engine.submit(_prompt(), params) for _ in range(neighbours.requests)]

    def step() -> list[fnllm.Update]:
        updates = engine.step()
        ended = [x for x in updates if x.completion and x.request_id in submitted and not x.index]
        submitted.extend(engine.submit(_prompt(), params) for _ in ended)
        return updates

    tokens = 0
    while tokens < HEAD_START:
        tokens += sum(len(x.token_ids) for x in step())
    began = time.perf_counter()
    plain = engine.submit(_prompt(), fnllm.SamplingParams(max_tokens=OUTPUT, ignore_eos=True))
    while not any(x.completion and x.request_id == plain for x in step()):
        pass
    seconds = time.perf_counter() - began
    for request_id in submitted:
        engine.cancel(request_id)
    return seconds


def _prompt() -> list[int]:
    return _rng.integers(100, 40_000, PROMPT).tolist()
