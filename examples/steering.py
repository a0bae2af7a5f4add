"""Finds a steering vector for sentiment, and plots what each strength of it does to the model.

python -m examples.steering --output steering.png

The vector is the mean residual stream of some glad sentences less that of some gloomy ones. Its
effect is measured on other sentences and other words, beside a random vector of the same length.
"""

import numpy as np
from absl import app, flags
from jaxtyping import Array, Float32
from matplotlib.figure import Figure

import fnllm

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "steering.png", "The plot.")
LAYER = flags.DEFINE_integer("layer", 14, "The layer after which to read and to steer.")

SUBJECTS = "The film", "Our holiday", "This book", "The concert", "My new job", "The garden"
GLAD = "was a delight and I loved it", "made me so happy", "is beautiful, a real joy"
GLOOMY = "was a disaster and I hated it", "made me so miserable", "is ugly, a real pain"
CONTEXTS = "I thought the restaurant was", "The weather today is", "To be honest, the hotel was"
GOOD, BAD = (" great", " excellent", " wonderful"), (" terrible", " awful", " horrible")
NEUTRAL = "Water boils at 100 degrees Celsius at sea level, and freezes at 0 degrees."
STRENGTHS = np.linspace(-2, 2, 9).tolist()
SIZES = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 32}


def mean_state(engine: fnllm.Engine, predicates: tuple[str, ...]) -> Float32[np.ndarray, " width"]:
    """It leaves out each first token, whose state is far longer than any other."""
    texts = [f"{subject} {predicate}." for subject in SUBJECTS for predicate in predicates]
    outs = engine.generate(texts, fnllm.SamplingParams(max_tokens=1, hidden_states=[LAYER.value]))
    return np.vstack([x.hidden_states[LAYER.value][1:] for x in outs]).mean(axis=0)


def steering_hook(vector: Float32[np.ndarray, " width"]) -> fnllm.Hook:
    def steer(state: Float32[Array, " width"], position: Array, strength: Array) -> Array:
        return state + (position > 0) * strength * vector

    return fnllm.Hook(LAYER.value, edit=steer, input=0.0)


def effect(engine: fnllm.Engine, inputs: dict[str, float]) -> tuple[float, float]:
    """The log odds of a good word against a bad one, and the loss on a neutral sentence."""

    def logprob(words: tuple[str, ...]) -> float:
        scores = [engine.score(words, contexts=x, hook_inputs=inputs) for x in CONTEXTS]
        return float(np.mean([sum(word) for context in scores for word in context]))

    [neutral] = engine.score(NEUTRAL, hook_inputs=inputs)
    return logprob(GOOD) - logprob(BAD), -float(np.mean(neutral))


def main(_: list[str]) -> None:
    with fnllm.Engine(MODEL.value, **SIZES) as engine:
        vector = mean_state(engine, GLAD) - mean_state(engine, GLOOMY)
    noise = np.random.default_rng(0).standard_normal(len(vector), np.float32)
    vectors = {
        "sentiment": vector,
        "random": noise * np.linalg.norm(vector) / np.linalg.norm(noise),
    }
    hooks = {name: steering_hook(x) for name, x in vectors.items()}

    with fnllm.Engine(MODEL.value, hooks=hooks, **SIZES) as engine:
        effects = {name: [effect(engine, {name: x}) for x in STRENGTHS] for name in hooks}
        params = [
            fnllm.SamplingParams(max_tokens=16, temperature=0, hook_inputs={"sentiment": x})
            for x in STRENGTHS
        ]
        outs = engine.generate([CONTEXTS[0]] * len(params), params)  # One batch, every strength.
    for strength, (odds, _), out in zip(STRENGTHS, effects["sentiment"], outs, strict=True):
        print(f"strength {strength:+.1f}, log odds {odds:+.2f}: {CONTEXTS[0] + out.text!r}")

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    titles = "log odds of a good word against a bad one", "loss on a neutral sentence, in nats"
    for i, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        for name, measured in effects.items():
            axes.plot(STRENGTHS, [x[i] for x in measured], "o-", label=f"{name} vector")
        axes.set(xlabel=f"strength after layer {LAYER.value}", title=title)
        axes.legend()
    figure.savefig(OUTPUT.value)


if __name__ == "__main__":
    app.run(main)
