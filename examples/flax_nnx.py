"""Rollout, reward and update as one Flax NNX step, which teaches a model to write digits.

python -m examples.flax_nnx --output flax_nnx.png
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from absl import app, flags, logging
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int32
from matplotlib.figure import Figure

import fnllm

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "flax_nnx.png", "The plot.")
STEPS = flags.DEFINE_integer("steps", 12, "Updates.", lower_bound=1)

PROMPT, BATCH, MAX_TOKENS = "The answer is", 16, 8

Prompts, ByToken = Int32[Array, "batch width"], Float32[Array, "batch length"]


class ActorCritic(nnx.Module):
    """An adapter and a value head. The frozen weights stay outside, or steps would copy them."""

    def __init__(self, model: Any, width: int, rngs: nnx.Rngs) -> None:
        adapter = fnllm.init_adapter(model, rngs.params(), targets=["v_proj", "down_proj"])
        self.model, self.lora = model, nnx.data(jax.tree.map(nnx.Param, adapter))
        self.critic = nnx.Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    @property
    def adapter(self) -> dict[str, dict[str, Array]]:
        return {name: {x: own[x][...] for x in "ab"} for name, own in self.lora.items()}

    def sample(self, weights: Any, prompts: Prompts, key: Array) -> fnllm.Rollout:
        options = {"max_tokens": MAX_TOKENS, "eos_token_ids": [], "adapter": self.adapter}
        seeds = jax.random.bits(key, (len(prompts),))
        return fnllm.rollout(self.model, weights, prompts, seeds, **options)

    def __call__(self, weights: Any, batch: fnllm.Rollout) -> tuple[ByToken, ByToken]:
        """Each token's logprob, and the value of the state that it was sampled in."""
        logprobs, hidden = fnllm.logprobs(
            self.model, weights, batch.tokens, batch.mask, adapter=self.adapter, return_hidden=True
        )
        before = jax.lax.stop_gradient(jnp.roll(hidden, 1, axis=1).astype(jnp.float32))
        length = optax.safe_norm(before, 1, axis=-1, keepdims=True)
        return logprobs, self.critic(before / length)[..., 0]


@nnx.jit
def train_step(
    agent: ActorCritic,
    optimizer: nnx.Optimizer,
    rngs: nnx.Rngs,
    weights: Any,
    prompts: Prompts,
    is_digit: Bool[Array, " vocab"],
) -> Array:
    batch = agent.sample(weights, prompts, rngs.sample())
    reward = jnp.mean(is_digit[batch.tokens], axis=1, where=batch.mask, keepdims=True)

    def loss(agent: ActorCritic) -> Array:
        logprobs, value = agent(weights, batch)
        advantage = jax.lax.stop_gradient(reward - value)
        return jnp.mean((reward - value) ** 2 - advantage * logprobs, where=batch.mask)

    optimizer.update(agent, nnx.grad(loss)(agent))
    return reward.mean()


def main(_: list[str]) -> None:
    (model, weights), rngs = fnllm.load(MODEL.value), nnx.Rngs(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    texts = tokenizer.batch_decode([[x] for x in range(len(weights["embedding"]))])
    is_digit, prompts = np.strings.isdigit(texts), np.array([tokenizer.encode(PROMPT)] * BATCH)
    agent = ActorCritic(model, weights["embedding"].shape[1], rngs)
    optimizer, rewards = nnx.Optimizer(agent, optax.adam(3e-3), wrt=nnx.Param), []
    for step in range(STEPS.value):
        rewards.append(float(train_step(agent, optimizer, rngs, weights, prompts, is_digit)))
        print(f"step {step}: reward {rewards[-1]:.2f}", flush=True)

    figure = Figure(figsize=(6, 3), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="share of digits", ylim=(0, 1.02)).plot(rewards, ".-")
    figure.savefig(OUTPUT.value)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
