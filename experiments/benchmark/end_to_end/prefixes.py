"""Requests that share a prefix, end to end, beside FlashInfer's paged and cascade attention."""

import statistics
import time
from typing import NamedTuple

import numpy as np

import fnllm
from experiments.benchmark import decode_timing
from experiments.benchmark.components.attention import PAGE_SIZE, Shape
from experiments.benchmark.shared_engine import SMALL
from experiments.benchmark.tables import Rows

ROUNDS, TEMPERATURE = 3, 0.8
CONTEXTS = 5  # At which the baseline's decode step is timed.


class Workload(NamedTuple):
    """With no tokens of their own, the members of a group are samples of one prompt."""

    groups: int
    members: int
    prefix: int
    own: int
    output: int

    def __str__(self) -> str:
        groups, members, prefix, own, output = self
        if not own:
            return f"{groups} prompts of {prefix:,}, {members} samples of {output} each"
        prefixes = "one prefix" if groups == 1 else f"{groups} prefixes"
        return (
            f"{groups * members} requests behind {prefixes} of {prefix:,}, {own} in, {output} out"
        )

    def steps(self) -> dict[Shape, float]:
        """The fewest steps that share whole pages, and how many times each counts."""
        pages, prompt = self.prefix // PAGE_SIZE, self.prefix + self.own
        shared, decodes = pages * PAGE_SIZE, self.output - 1
        batch = Shape(
            self.groups * self.members, prompt, shared_pages=pages, group_size=self.members
        )
        steps = {Shape(self.groups, shared, shared): 1.0}
        if prompt > shared:
            steps[batch._replace(queries=prompt - shared)] = 1
        # A step's time is about linear in its context, so a stretch costs what its middle does.
        for stretch in np.array_split(prompt + 1 + np.arange(decodes), min(CONTEXTS, decodes)):
            steps[batch._replace(context=round(stretch.mean()))] = len(stretch)
        return steps


WORKLOADS = Workload(1, 256, 4096, 64, 128), Workload(32, 8, 2048, 0, 256)


def baseline() -> dict[Workload, tuple[float, float]]:
    from experiments.benchmark.baselines import torch_stack

    return {x: torch_stack.shared_prefix_seconds(SMALL, x.steps()) for x in WORKLOADS}


def table(theirs: dict[Workload, tuple[float, float]]) -> Rows:
    yield SMALL, "baseline, s", "with cascade, s", "fnllm, s", "speed", "over cascade"
    with decode_timing.start(SMALL) as engine:
        for workload, (paged, cascade) in theirs.items():
            # On an 80 GB card, the rounds of both workloads would spill to the host tier.
            engine.sleep()
            engine.wake_up()
            ours = seconds(engine, workload)
            yield str(workload), paged, cascade, ours, paged / ours, cascade / ours


def seconds(engine: fnllm.Engine, workload: Workload) -> float:
    """The median time of `generate`, with new prefixes in each round."""
    groups, members, prefix, own, output = workload
    rng, page = np.random.default_rng(workload), engine.sizing.page_size
    requests, n = (members, 1) if own else (1, members)
    params = fnllm.SamplingParams(
        n=n, max_tokens=output, temperature=0 if own else TEMPERATURE, ignore_eos=True, seed=0
    )

    def once() -> float:
        prefixes = rng.integers(engine.vocab_size, size=(groups, prefix)).repeat(requests, axis=0)
        suffixes = rng.integers(engine.vocab_size, size=(groups * requests, own))
        prompts = np.hstack([prefixes, suffixes]).tolist()
        began = time.perf_counter()
        outs = engine.generate(prompts, params, progress=False)
        elapsed = time.perf_counter() - began
        hits = sum(x.cached_tokens >= prefix - page for x in outs)
        if hits != groups * (members - 1) or any(len(x.token_ids) != output for x in outs):
            raise RuntimeError("the requests did not do the intended work")
        return elapsed

    once()  # Compiles only the sizes that this workload reaches.
    return statistics.median(once() for _ in range(ROUNDS))
