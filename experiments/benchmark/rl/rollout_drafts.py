"""Drafts from other samples of a prompt, in the second epoch of a small GRPO-like workload."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import transformers

import fnllm
from experiments.benchmark.end_to_end.speculation import DRAFTS, MODEL
from experiments.benchmark.tables import Rows

GROUP, MAX_TOKENS = 8, 128
QUESTIONS = (
    "Tom buys 6 boxes of 14 pencils and gives 29 pencils away. How many does he have left?",
    "A cyclist rides 54 km in 3 hours. How long does she take for 90 km at the same speed?",
    "Solve 5x - 8 = 27 for x.",
    "Write a Python function that counts the vowels in a string.",
)
ALL = np.arange(GROUP * len(QUESTIONS))  # The samples of an epoch.
GROUPS = np.split(ALL, len(QUESTIONS))
# The samples of each call, the options of both sides, and the drafts' budget.
ROLLOUTS: dict[str, tuple[list[np.ndarray], dict[str, Any], int | None]] = {
    "2 at a time": (GROUPS, {"max_num_seqs": 2}, None),
    "2 at a time, budget 4": (GROUPS, {"max_num_seqs": 2}, 4),
    "4 at a time": (GROUPS, {"max_num_seqs": 4}, None),
    "32 at once": ([ALL], {}, None),
    "32 at once, budget 128": ([ALL], {}, 128),
    "the same, at temperature 0.7": ([ALL], {"temperature": 0.7}, 128),
}


class Sample(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    drafts: int
    accepted: int


# From the samples' numbers, which give their prompts, and their seeds.
Sampler = Callable[[np.ndarray, np.ndarray], list[Sample]]


def table() -> Rows:
    yield "sampler", "drafts from", "accepted", "tokens per step", "slowest sample", "speed"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": x}] for x in QUESTIONS for _ in range(GROUP)]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    padded = tokenizer(texts, padding=True, return_tensors="np")
    yield from _rollout_rows(padded["input_ids"], padded["attention_mask"], tokenizer.eos_token_id)
    yield from _engine_rows(tokenizer(texts)["input_ids"])


def _rollout_rows(prompts: np.ndarray, mask: np.ndarray, eos: int) -> Rows:
    model, weights = fnllm.load(MODEL)
    rollout = functools.partial(fnllm.rollout, model, max_tokens=MAX_TOKENS, eos_token_ids=[eos])

    @functools.cache
    def first_epoch(temperature: float) -> fnllm.Rollout:
        return rollout(weights, prompts, ALL, prompt_mask=mask, temperature=temperature)

    def sampler(size: int, earlier: Any = None, **options: Any) -> Sampler:
        def arguments(index: np.ndarray, seeds: np.ndarray) -> dict[str, Any]:
            batch = {"prompts": prompts[index], "prompt_mask": mask[index], "seeds": seeds}
            return batch | {"weights": weights, "earlier_rollouts": earlier}

        def sample(index: np.ndarray, seeds: np.ndarray) -> list[Sample]:
            out = jax.device_get(compiled(**arguments(index, seeds)))
            columns = out.tokens, out.logprobs, out.mask, out.drafts, out.accepted_drafts
            rows = zip(*columns, strict=True)
            return [Sample(x[new].tolist(), y[new].tolist(), *n) for x, y, new, *n in rows]

        jitted = jax.jit(functools.partial(rollout, **options))
        compiled = jitted.lower(**arguments(ALL[:size], ALL[:size])).compile()
        return sample

    for name, (calls, options, budget) in ROLLOUTS.items():
        make = functools.partial(sampler, len(calls[0]), **options)
        first = first_epoch(options.get("temperature", 1.0))
        # The same shapes with no tokens, so that both sources run the same program.
        empty = first._replace(prompt_length=0 * first.length, length=0 * first.length)
        drafting = {
            source: make(earlier, speculative_tokens=DRAFTS, speculative_budget=budget)
            for source, earlier in [("its group", empty), ("both epochs", first)]
        }
        yield from _compare(f"`rollout`, {name}", calls, make(), drafting)


def _engine_rows(prompts: list[list[int]]) -> Rows:
    def sampler(**options: Any) -> Sampler:
        def sample(index: np.ndarray, seeds: np.ndarray) -> list[Sample]:
            params = [fnllm.SamplingParams(max_tokens=MAX_TOKENS, seed=x) for x in seeds.tolist()]
            engine.decisions.clear()
            outs = engine.generate([prompts[i] for i in index], params, progress=False)
            counts: dict[Any, Any] = collections.defaultdict(lambda: np.zeros(2, int))
            for x in engine.decisions:
                counts[x.request_id] += x.drafts, x.accepted
            return [Sample(x.token_ids, x.logprobs, *counts[x.request_id]) for x in outs]

        options |= {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 16}
        engine = fnllm.Engine(MODEL, generation_config="none", **options)
        engine.warm_up()
        if "speculative_history" in options:
            sample(ALL, ALL)
            engine.sleep()  # As between training steps. It empties the prefix cache.
            engine.wake_up()
        return sample

    drafting = {
        "its own tokens": sampler(speculative_tokens=DRAFTS),
        "both epochs": sampler(speculative_tokens=DRAFTS, speculative_history=2 * len(ALL)),
    }
    yield from _compare("Engine, 2 at a time", GROUPS, sampler(), drafting)


def _compare(
    name: str, calls: list[np.ndarray], plain: Sampler, drafting: dict[str, Sampler]
) -> Rows:
    """The samplers take turns, with new seeds. Their time is the CPU time of the process."""
    samples, seconds = collections.defaultdict(list), collections.defaultdict[str, float](float)
    for index in calls:
        for source, sample in ({"none": plain} | drafting).items():
            began = time.process_time()
            samples[source] += sample(index, len(ALL) + index)
            seconds[source] += time.process_time() - began
    for source in drafting:
        if [x[:2] for x in samples[source]] != [x[:2] for x in samples["none"]]:
            raise RuntimeError("speculation changed an output")
        counts = [(len(x.tokens), x.drafts, x.accepted) for x in samples[source]]
        tokens, drafts, accepted = np.transpose(counts)
        steps, speed = tokens - accepted, seconds["none"] / seconds[source]
        rate = accepted.sum() / drafts.sum() if drafts.any() else None
        yield name, source, rate, tokens.sum() / steps.sum(), tokens.max() / steps.max(), speed
