"""Episodes with a calculator, as tokens in and tokens out, with a mask of those to train on.

python -m examples.tool_loop --output tool_loop.png

Text is never tokenized a second time, so a trainer sees the very tokens that were sampled, and each
turn reuses the KV of the one before.
"""

import dataclasses
import operator
import re

import numpy as np
from absl import app, flags, logging
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import fnllm

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "tool_loop.png", "The plot.")
EPISODES = flags.DEFINE_integer("episodes", 8, "How many to run at once.", lower_bound=1)

TEMPERATURE, TURNS = 0.8, 4
SHOTS = (
    "Q: Multiply 12 by 7, then add 5.\nA: 12 * 7 = 84, and 84 + 5 = 89.\n"
    "Q: Multiply 31 by 46, then add 18.\nA: 31 * 46 = 1426, and 1426 + 18 = 1444.\n"
)
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
COLOURS = {"prompt": "lightgrey", "sampled, in the loss": "tab:blue", "tool": "tab:orange"}
PROMPT, SAMPLED, TOOL = range(3)


@dataclasses.dataclass
class Episode:
    seed: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    authors: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)

    def add(self, author: int, tokens: list[int], logprobs: list[float] | None = None) -> None:
        self.tokens += tokens
        self.authors += [author] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)


def calculator(text: str) -> str:
    call = re.search(r"(\d+) *([-+*]) *(\d+) *$", text)
    return f" {OPERATORS[call[2]](int(call[1]), int(call[3]))}" if call else " ?"


def run(engine: fnllm.Engine, episodes: list[Episode]) -> None:
    """The model calls the tool by writing an equals sign."""
    options = {"temperature": TEMPERATURE, "logprobs_mode": "processed_logprobs", "max_tokens": 20}
    for _ in range(TURNS):
        # Randomness goes by position too, so one seed serves a whole episode.
        params = [fnllm.SamplingParams(seed=x.seed, stop=["=", "\n"], **options) for x in episodes]
        outs = engine.generate([x.tokens for x in episodes], params)
        for episode, out in zip(episodes, outs, strict=True):
            episode.add(SAMPLED, out.token_ids, out.logprobs)
            if out.stop_reason == "=":
                result = calculator(out.text)
                episode.add(TOOL, engine.tokenizer.encode(result, add_special_tokens=False))
        episodes = [x for x in episodes if x.authors[-1] == TOOL]


def padded(rows: list[list], fill: float) -> np.ndarray:
    return np.array([row + [fill] * (max(map(len, rows)) - len(row)) for row in rows])


def main(_: list[str]) -> None:
    model, weights = fnllm.load(MODEL.value)
    episodes = [Episode(seed) for seed in range(EPISODES.value)]
    options = {"max_model_len": 512, "kv_cache_memory_bytes": "256MiB", "generation_config": "none"}
    with fnllm.Engine(model, weights=weights, **options) as engine:
        for episode in episodes:
            a, b, c = np.random.default_rng(episode.seed).integers(11, 100, 3)
            question = f"Q: Multiply {a} by {b}, then add {c}.\nA:"
            episode.add(PROMPT, engine.tokenizer.encode(SHOTS + question))
        run(engine, episodes)
    for episode in episodes:
        print(engine.tokenizer.decode(episode.tokens).partition(SHOTS)[2].strip())

    tokens, authors = (
        padded([x.tokens for x in episodes], 0),
        padded([x.authors for x in episodes], -1),
    )
    new = fnllm.logprobs(model, weights, tokens, authors == SAMPLED, temperature=TEMPERATURE)
    ratio = np.exp(new - padded([x.logprobs for x in episodes], 0))
    assert (ratio == 1).all(), "an on-policy ratio is exactly 1"
    print(
        f"{np.sum(authors == SAMPLED)} tokens to train on, {np.sum(authors == TOOL)} from the tool"
    )

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, colours = figure.subplots(), ListedColormap(list(COLOURS.values()))
    axes.imshow(np.ma.masked_less(authors, 0), colours, aspect="auto", vmin=0, vmax=2)
    axes.legend(
        handles=[Patch(color=x, label=name) for name, x in COLOURS.items()], loc="upper left"
    )
    axes.set(xlabel="position", ylabel="episode")
    figure.savefig(OUTPUT.value)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
