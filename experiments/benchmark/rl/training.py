"""A policy-gradient step beside compiled PyTorch. Every importance ratio must be exactly 1."""

import functools
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

import fnllm
from experiments import shapes
from experiments.benchmark.end_to_end import prefixes
from experiments.benchmark.rl import rollout
from experiments.benchmark.tables import Rows
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import dummy_weights

ROUNDS, LEARNING_RATE = 3, 1e-5  # The first round is not timed.


class Step(NamedTuple):
    """Groups of samples of one prompt each, of which the output tokens are scored."""

    shape: str
    groups: int
    members: int
    prompt: int
    output: int
    layers: int | None = None
    lora_rank: int = 0
    with_rollout: bool = False

    @property
    def batch(self) -> tuple[int, int]:
        return self.groups * self.members, self.prompt + self.output


DENSE = "Qwen2.5-1.5B"
STEPS = {
    "gradient and Adam, 256 x 512": Step(DENSE, 256, 1, 256, 256),
    "gradient and Adam, 16 x 8,192": Step(DENSE, 16, 1, 4096, 4096),
    "a whole step, 32 prompts of 1,024, 8 samples of 256": Step(
        DENSE, 32, 8, 1024, 256, with_rollout=True
    ),
    "LoRA of rank 16, 256 x 512": Step(DENSE, 256, 1, 256, 256, lora_rank=16),
    "3 layers of Qwen3-30B-A3B, 256 x 512": Step("Qwen3-30B-A3B", 256, 1, 256, 256, layers=3),
}


class Timing(NamedTuple):
    seconds: float
    gib: float  # The trainer's peak, with its weights and the optimiser's state.


def baseline() -> dict[str, list[Timing]]:
    """With a bfloat16 copy of the weights, and then with autocast."""
    from experiments.benchmark.baselines import torch_stack, torch_trainer

    def timings(step: Step) -> list[Timing]:
        sampling = 0.0
        if step.with_rollout:
            work = prefixes.Workload(step.groups, step.members, step.prompt, 0, step.output)
            sampling = min(torch_stack.shared_prefix_seconds(step.shape, work.steps()))
        # Under autocast, transformers' experts fall back to a slow loop in float32.
        modes = [False] if "num_experts" in shapes.SHAPES[step.shape] else [False, True]
        found = (torch_trainer.time_step(step, autocast) for autocast in modes)
        return [Timing(sampling + seconds, gib) for seconds, gib in found]

    return {name: timings(step) for name, step in STEPS.items()}


def table(theirs: dict[str, list[Timing]]) -> Rows:
    peers = "PyTorch, s", "with autocast, s"
    yield "work", *peers, "fnllm, s", "speed", "PyTorch's least, GiB", "fnllm, GiB"
    for name, step in STEPS.items():
        ours, (seconds, gib) = time_step(step), zip(*theirs[name], strict=True)
        yield (
            name,
            *(*seconds, None)[:2],
            ours.seconds,
            min(seconds) / ours.seconds,
            min(gib),
            ours.gib,
        )


def time_step(step: Step) -> Timing:
    """Each round samples its batch under the weights that the last round left."""
    model, optimizer = rollout.read_shape(step.shape, step.layers), optax.adam(LEARNING_RATE)
    sample, train = sample_step(step, model), train_step(model, optimizer)
    trained, frozen = initial_weights(step, model)
    state, seconds = optimizer.init(trained), []
    for seed in range(ROUNDS):
        requests = rollout.requests(seed, step.groups, step.members, step.prompt)
        batch, sampling = rollout.timed(sample, trained, frozen, *requests)
        advantage = np.random.default_rng(seed).standard_normal(step.batch[0], np.float32)
        args = trained, state, frozen, batch, advantage
        if not seed:
            train = train.lower(*args).compile()
        (trained, state, off_policy), training = rollout.timed(train, *args)
        if off_policy or batch.mask.sum() != step.batch[0] * step.output:
            raise RuntimeError(f"{off_policy} importance ratios of {batch.mask.sum()} are not 1")
        seconds.append(step.with_rollout * sampling + training)
    memory = train.memory_analysis()
    gib = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30
    return Timing(statistics.median(seconds[1:]), gib)


def initial_weights(step: Step, model: Model) -> tuple[PyTree, Weights | None]:
    """What is trained, and the frozen weights if that is an adapter."""
    if not step.lora_rank:
        return dummy_weights(model, jnp.float32), None
    adapter = fnllm.init_adapter(model, jax.random.key(0), rank=step.lora_rank)
    return adapter, dummy_weights(model, jnp.bfloat16)


def sample_step(step: Step, model: Model) -> Any:
    @jax.jit
    def sample(trained: PyTree, frozen: Weights | None, prompts: Array, seeds: Array) -> Any:
        options = {"max_tokens": step.output, "eos_token_ids": [], **_policy(trained, frozen)}
        return fnllm.rollout(model, prompts=prompts, seeds=seeds, **options)

    return sample


def train_step(model: Model, optimizer: optax.GradientTransformation, **options: Any) -> Any:
    def loss(
        trained: PyTree, frozen: Weights | None, batch: fnllm.Rollout, advantage: Array
    ) -> Any:
        def surrogate(new: Array) -> tuple[Array, Array]:
            terms = jnp.exp(new - batch.logprobs) * advantage[:, None]
            return -jnp.mean(terms, where=batch.mask), jnp.sum(new != batch.logprobs)

        given = {"tokens": batch.tokens, "mask": batch.mask, **_policy(trained, frozen)}
        return fnllm.fused_loss(surrogate, model, has_aux=True, **given, **options)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(trained: PyTree, state: optax.OptState, *rest: PyTree) -> Any:
        grads, off_policy = jax.grad(loss, has_aux=True)(trained, *rest)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(trained, changes), state, off_policy

    return train


def _policy(trained: PyTree, frozen: Weights | None) -> dict[str, Any]:
    weights, adapter = (frozen, trained) if frozen else (trained, None)
    return {"weights": weights, "adapter": adapter, "temperature": rollout.TEMPERATURE}
