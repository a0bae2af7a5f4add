"""Trains a LoRA adapter with GRPO, to name the larger of two numbers.

python -m examples.grpo --output grpo
"""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from absl import app, flags, logging
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure

import fnllm

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "grpo", "The folder for the curve and the adapter.")
STEPS = flags.DEFINE_integer("steps", 30, "Batches of rollouts.", lower_bound=1)
PROMPTS = flags.DEFINE_integer("prompts", 8, "In a batch.", lower_bound=1, upper_bound=1000)
GROUP = flags.DEFINE_integer("group", 4, "Rollouts of each prompt.", lower_bound=2)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Updates on each batch.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 2e-3, "Of Adam.", lower_bound=0)
SEED = flags.DEFINE_integer("seed", 0, "The same seed gives the same curve.", lower_bound=0)

TEMPERATURE, CLIP, MAX_TOKENS, HELD_OUT, EVALUATE_EVERY = 0.8, 0.2, 4, 100, 10

Pairs = Int[np.ndarray, "n 2"]


def question(a: int, b: int) -> str:
    return f"Q: Which is larger, {a} or {b}?\nA:"


def reward(a: int, b: int, answer: str) -> float:
    """1 if the first number in the answer is the right one."""
    return float(re.findall(r"\d+", answer)[:1] == [str(max(a, b))])


def split(rng: np.random.Generator) -> tuple[Pairs, Pairs]:
    """No held-out pair is trained on, in either order."""
    pairs = rng.permuted(rng.permutation(list(itertools.combinations(range(10, 100), 2))), axis=1)
    return pairs[HELD_OUT:], pairs[:HELD_OUT]


def grpo_loss(
    model: Any, weights: Any, adapter: Any, batch: fnllm.Rollout, advantage: Float[Array, " n"]
) -> tuple[Array, Array]:
    """The clipped objective, and how far the importance ratio is from 1."""
    logprobs = fnllm.logprobs(
        model, weights, batch.tokens, batch.mask, temperature=TEMPERATURE, adapter=adapter
    )
    ratio, advantage = jnp.exp(logprobs - batch.logprobs), advantage[:, None]
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return -jnp.mean(gain, where=batch.mask), jnp.abs(ratio - 1).max()


def main(_: list[str]) -> None:
    model, weights = fnllm.load(MODEL.value)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    tokenizer.pad_token = tokenizer.eos_token
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE.value))
    rng = np.random.default_rng(SEED.value)
    training, held_out = split(rng)

    def attempt(adapter: Any, pairs: Pairs, temperature: float) -> tuple[fnllm.Rollout, np.ndarray]:
        prompts = tokenizer([question(*x) for x in pairs], padding=True, return_tensors="np")
        batch = fnllm.rollout(
            model,
            weights,
            prompts.input_ids,
            rng.integers(2**53, size=len(pairs)),
            prompt_mask=prompts.attention_mask,
            max_tokens=MAX_TOKENS,
            eos_token_ids=[tokenizer.eos_token_id],
            temperature=temperature,
            adapter=adapter,
        )
        rows = zip(pairs, *jax.device_get((batch.tokens, batch.mask)), strict=True)
        return batch, np.array([reward(*x, tokenizer.decode(ids[new])) for x, ids, new in rows])

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def update(weights: Any, adapter: Any, state: Any, batch: Any, advantage: Array) -> Any:
        gradient = jax.grad(grpo_loss, argnums=2, has_aux=True)
        grads, off_policy = gradient(model, weights, adapter, batch, advantage)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(adapter, changes), state, off_policy

    adapter = fnllm.init_adapter(model, jax.random.key(SEED.value), rank=8)
    state = optimizer.init(adapter)
    curve: dict[str, dict[int, float]] = {"training": {}, "held out, greedy": {}}

    def evaluate(step: int) -> None:
        curve["held out, greedy"][step] = mean = attempt(adapter, held_out, 0)[1].mean()
        print(f"step {step}: held-out reward {mean:.2f}", flush=True)

    evaluate(0)
    for step in range(1, STEPS.value + 1):
        pairs = np.repeat(rng.choice(training, PROMPTS.value, replace=False), GROUP.value, axis=0)
        batch, rewards = attempt(adapter, pairs, TEMPERATURE)
        groups = rewards.reshape(-1, GROUP.value)
        advantage = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)
        for epoch in range(EPOCHS.value):
            adapter, state, off_policy = update(weights, adapter, state, batch, advantage.ravel())
            assert epoch or off_policy == 0, "an on-policy ratio is exactly 1"
        curve["training"][step] = rewards.mean()
        print(f"step {step}: reward {rewards.mean():.2f}", flush=True)
        if step % EVALUATE_EVERY == 0 or step == STEPS.value:
            evaluate(step)

    fnllm.save_adapter(folder := Path(OUTPUT.value), model, adapter)
    (folder / "curve.json").write_text(json.dumps(curve))
    axes = Figure(figsize=(6, 3), layout="constrained").subplots()
    for name, points in curve.items():
        axes.plot(list(points), list(points.values()), ".-", label=name)
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    axes.legend()
    axes.figure.savefig(folder / "curve.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
