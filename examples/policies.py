"""Runs the policies of admission.py and eviction.py beside the built-in ones.

python -m examples.policies --output policies.png
"""

import itertools

import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import fnllm
from examples.admission import shortest_first
from examples.eviction import by_priority

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "policies.png", "The plot.")
CACHE = flags.DEFINE_string("kv_cache_memory_bytes", "16MiB", "Too little for six prompts.")

LENGTHS = 40, 32, 4, 24, 2, 8


def finishing_steps(engine: fnllm.Engine) -> tuple[list[int], list[list[float]]]:
    """When each of a burst of requests finishes, and its logprobs."""
    for i, length in enumerate(LENGTHS):
        params = fnllm.SamplingParams(max_tokens=length, seed=i, ignore_eos=True)
        engine.submit(f"{i}. Once upon a time", params)
    steps, logprobs = [], []
    for step in itertools.takewhile(lambda _: engine.busy, itertools.count(1)):
        for update in engine.step():
            if update.completion:
                steps.append(step)
                logprobs.append(update.completion.logprobs)
    return steps, sorted(logprobs)


def hits(engine: fnllm.Engine) -> list[int]:
    """The cached tokens of an urgent prompt that recurs between batches of others."""
    rng, found = np.random.default_rng(0), []
    urgent, params = rng.integers(3, 256, 100), fnllm.SamplingParams(max_tokens=1, seed=0)
    for _ in range(3):
        found.append(engine.generate([urgent], params)[0].cached_tokens)
        for prompt in rng.integers(3, 256, (6, 100)):
            engine.submit(prompt, params, priority=1)
        while engine.busy:
            engine.step()
    return found


def main(_: list[str]) -> None:
    sizes = {"max_num_seqs": 2, "max_model_len": 128, "num_scheduler_steps": 1}
    sizes |= {"kv_cache_memory_bytes": CACHE.value, "host_cache_bytes": 0}
    arms = {"built in": {}, "custom": {"policy": shortest_first(), "eviction": by_priority()}}
    figure, outputs = Figure(figsize=(8, 3), layout="constrained"), []
    left, right = figure.subplots(1, 2)
    for name, policies in arms.items():
        with fnllm.Engine(MODEL.value, **sizes, **policies) as engine:
            (steps, logprobs), cached = finishing_steps(engine), hits(engine)
        print(f"{name}: mean finishing step {np.mean(steps):.1f}, cached tokens {cached}")
        left.step([0, *steps], range(len(steps) + 1), where="post", label=name)
        right.plot(["first", "second", "third"], cached, "o-")
        outputs.append(logprobs)
    assert outputs[0] == outputs[1], "no policy can change an output"
    left.set(title="admission", xlabel="step", ylabel="requests finished")
    right.set(title="eviction", xlabel="use of the urgent prompt", ylabel="cached tokens")
    left.legend()
    figure.savefig(OUTPUT.value)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
