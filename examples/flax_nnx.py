"""Rollout, reward and update as one Flax NNX step, which teaches a model to write digits.

python -m examples.flax_nnx --output flax_nnx.png
"""

import functools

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
from fnllm.integrations.flax_nnx import CausalLM

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
OUTPUT = flags.DEFINE_string("output", "flax_nnx.png", "The plot.")
STEPS = flags.DEFINE_integer("steps", 12, "Updates.", lower_bound=1)

PROMPT, BATCH, MAX_TOKENS = "The answer is", 16, 8
TRAINED = nnx.Any(nnx.LoRAParam, nnx.PathContains("critic"))  # The base weights stay frozen.

Prompts, ByToken = Int32[Array, "batch width"], Float32[Array, "batch length"]


class ActorCritic(nnx.Module):
    """A language model with an adapter, and a value head."""

    def __init__(self, name: str, rngs: nnx.Rngs) -> None:
        model, weights = fnllm.load(name)
        adapter = fnllm.init_adapter(model, rngs.params(), targets=["v_proj", "down_proj"])
        self.actor, width = CausalLM(model, weights, adapter=adapter), weights["embedding"].shape[1]
        self.critic = nnx.Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, batch: fnllm.Rollout) -> tuple[ByToken, ByToken]:
        """Each token's logprob, and the value of the state that it was sampled in."""
        logprobs, hidden = self.actor.logprobs(batch.tokens, batch.mask, return_hidden=True)
        before = jax.lax.stop_gradient(jnp.roll(hidden, 1, axis=1).astype(jnp.float32))
        length = optax.safe_norm(before, 1, axis=-1, keepdims=True)
        return logprobs, self.critic(before / length)[..., 0]


# Without donation, each step would copy the frozen weights too.
@functools.partial(nnx.jit, donate_argnums=(0, 1))
def train_step(
    agent: ActorCritic,
    optimizer: nnx.Optimizer,
    rngs: nnx.Rngs,
    prompts: Prompts,
    is_digit: Bool[Array, " vocab"],
) -> Array:
    seeds = jax.random.bits(rngs.sample(), (len(prompts),))
    batch = agent.actor.rollout(prompts, seeds, max_tokens=MAX_TOKENS, eos_token_ids=[])
    reward = jnp.mean(is_digit[batch.tokens], axis=1, where=batch.mask, keepdims=True)

    def loss(agent: ActorCritic) -> Array:
        logprobs, value = agent(batch)
        advantage = jax.lax.stop_gradient(reward - value)
        return jnp.mean((reward - value) ** 2 - advantage * logprobs, where=batch.mask)

    optimizer.update(agent, nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))(agent))
    return reward.mean()


def main(_: list[str]) -> None:
    agent = ActorCritic(MODEL.value, rngs := nnx.Rngs(0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    texts = tokenizer.batch_decode([[x] for x in range(len(agent.actor.weights["embedding"]))])
    is_digit, prompts = np.strings.isdigit(texts), np.array([tokenizer.encode(PROMPT)] * BATCH)
    optimizer, rewards = nnx.Optimizer(agent, optax.adam(3e-3), wrt=TRAINED), []
    for step in range(STEPS.value):
        rewards.append(float(train_step(agent, optimizer, rngs, prompts, is_digit)))
        print(f"step {step}: reward {rewards[-1]:.2f}", flush=True)

    figure = Figure(figsize=(6, 3), layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="share of digits", ylim=(0, 1.02)).plot(rewards, ".-")
    figure.savefig(OUTPUT.value)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
