"""A policy-gradient step beside compiled PyTorch. Every importance ratio must be exactly 1."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnllm
from experiments import shapes
from experiments.benchmark.end_to_end import prefixes, rollout
from experiments.benchmark.tables import Rows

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
    """An Engine samples each round's batch under the weights that the last round left."""
    rows, length = step.batch
    options: Any = {"max_loras": 1, "max_lora_rank": step.lora_rank} if step.lora_rank else {}
    options |= {"max_model_len": length, "kv_cache_memory_bytes": "5GiB"}
    dtype, name = (jnp.bfloat16, "policy") if step.lora_rank else (jnp.float32, None)
    model, weights, engine = rollout.start(step.shape, dtype, step.layers, **options)
    trained, frozen = weights, None
    if step.lora_rank:
        trained, frozen = fnllm.init_adapter(model, jax.random.key(0), rank=step.lora_rank), weights
    optimizer, seconds = optax.adam(LEARNING_RATE), []

    def sample(seed: int, trained: Any) -> tuple[np.ndarray, ...]:
        engine.update_params(trained, adapter=name)
        requests = rollout.requests(seed, step.groups, step.members, step.prompt)
        outs = rollout.generate(engine, *requests, name, max_tokens=step.output, ignore_eos=True)
        return *rollout.padded(outs, length), np.random.default_rng(seed).normal(size=rows)

    with engine:
        like = trained, jax.eval_shape(optimizer.init, trained), frozen, *sample(ROUNDS, trained)
        train, state = train_step(model, optimizer).lower(*like).compile(), optimizer.init(trained)
        for seed in range(ROUNDS):
            batch, sampling = rollout.timed(sample, seed, trained)
            args = trained, state, frozen, *batch
            (trained, state, off_policy), training = rollout.timed(train, *args)
            if off_policy:
                raise RuntimeError(f"{off_policy} importance ratios are not 1")
            seconds.append(step.with_rollout * sampling + training)
    memory = train.memory_analysis()
    gib = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30
    return Timing(statistics.median(seconds[1:]), gib)


def train_step(
    model: Any, optimizer: optax.GradientTransformation, **options: Any
) -> Callable[..., Any]:
    """With `frozen` weights, what is trained is an adapter."""

    def loss(
        trained: Any, frozen: Any, tokens: Any, sampled: Any, mask: Any, advantage: Any
    ) -> Any:
        def surrogate(new: Any) -> Any:
            ratio = jnp.exp(new - sampled)
            return -jnp.mean(ratio * advantage[:, None], where=mask), jnp.sum(new != sampled)

        weights, adapter = (frozen, trained) if frozen else (trained, None)
        own = options | {"adapter": adapter, "temperature": rollout.TEMPERATURE}
        return fnllm.fused_loss(surrogate, model, weights, tokens, mask, has_aux=True, **own)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(trained: Any, state: Any, *rest: Any) -> Any:
        grads, off_policy = jax.grad(loss, has_aux=True)(trained, *rest)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(trained, changes), state, off_policy

    return train
