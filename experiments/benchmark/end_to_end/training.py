"""`rollout` beside the Engine, and one step of full-parameter training. Both check their bits."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnllm
from experiments import shapes
from experiments.benchmark.tables import Rows
from fnllm.models.checkpoint import loader
from fnllm.models.weights import dummy_weights

PROMPTS, GROUP, TEMPERATURE, ROUNDS = 32, 8, 0.8, 3
EOS = 2
# With this bias on EOS, lengths spread as a real model's do, from a few tokens to the limit.
WORKLOADS: dict[str, dict[str, Any]] = {
    "256 tokens in, 512 out": {"max_tokens": 512, "stop_token_ids": []},
    "256 in, 1 to 512 out": {"max_tokens": 512, "stop_token_ids": [EOS], "logit_bias": {EOS: 6.5}},
}


def rollout_table() -> Rows:
    yield "256 rollouts", "tokens", "Engine, tokens/s", "rollout, tokens/s", "speed"
    for name, tokens, engine, pure in rollouts():
        yield name, tokens, engine, pure, pure / engine


def step_table() -> Rows:
    yield "a full-parameter step", "measured"
    yield from full_step().items()


def rollouts(shape: str = "Qwen3-0.6B") -> Iterator[tuple[str, int, float, float]]:
    """The output tokens of a round, and how many a second the Engine and `rollout` make."""
    model, weights, engine = _start(shape, jnp.bfloat16, kv_cache_memory_bytes="24GiB")
    with engine:
        engine.warm_up()
        for name, options in WORKLOADS.items():
            sample = functools.partial(
                fnllm.rollout, model, eos_token_ids=[], temperature=TEMPERATURE, **options
            )
            ours, theirs = [], []
            for round_ in range(1 + ROUNDS):
                prompts, seeds = _requests(round_, 256)
                outs, seconds = _timed(_generate, engine, prompts, seeds, **options)
                batch, own_seconds = _timed(sample, weights, prompts, seeds)
                if not all(map(np.array_equal, _padded(outs, batch.tokens.shape[1]), batch)):
                    raise RuntimeError("rollout's bits are not the Engine's")
                tokens = int(batch.mask.sum())
                theirs.append(tokens / seconds)
                ours.append(tokens / own_seconds)
            yield name, tokens, statistics.median(theirs[1:]), statistics.median(ours[1:])


def full_step(shape: str = "Qwen2.5-1.5B", length: int = 256) -> dict[str, float]:
    """The seconds of each phase in the last of three steps, with float32 weights and Adam."""
    model, weights, engine = _start(shape, jnp.float32, kv_cache_memory_bytes="24GiB")
    optimizer, device = optax.adam(1e-5), jax.devices()[0]

    def loss(weights: Any, tokens: Any, sampled: Any, mask: Any, advantage: Any) -> Any:
        new = fnllm.logprobs(model, weights, tokens, mask, temperature=TEMPERATURE)
        ratio = jnp.exp(new - sampled)
        return -jnp.mean(ratio * advantage[:, None], where=mask), jnp.sum(ratio != 1)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(weights: Any, state: Any, *batch: Any) -> Any:
        grads, off_policy = jax.grad(loss, has_aux=True)(weights, *batch)
        changes, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, changes), state, off_policy

    def in_use() -> float:
        return device.memory_stats()["bytes_in_use"] / 2**30

    state, seconds = optimizer.init(weights), {}
    with engine:
        for step in range(3):
            prompts, seeds = _requests(step, length)
            options: Any = {"max_tokens": length, "stop_token_ids": []}
            outs, seconds["rollout"] = _timed(_generate, engine, prompts, seeds, **options)
            batch = *_padded(outs, 2 * length), np.random.default_rng(step).normal(size=len(outs))
            awake, (_, seconds["sleep"]) = in_use(), _timed(engine.sleep)
            freed = awake - in_use()
            (weights, state, off_policy), seconds["gradient and Adam"] = _timed(
                train, weights, state, *batch
            )
            _, seconds["update_params"] = _timed(engine.update_params, weights)
            _, seconds["wake_up"] = _timed(engine.wake_up)
            if off_policy:
                raise RuntimeError(f"{off_policy} importance ratios are not 1")
        _, moved = jax.jit(loss)(weights, *batch)
    return {f"{name}, ms": 1e3 * x for name, x in seconds.items()} | {
        "in all, ms": 1e3 * sum(seconds.values()),
        "freed by sleep, GiB": freed,
        "peak, GiB": device.memory_stats()["peak_bytes_in_use"] / 2**30,
        "share of ratios that left 1 after the update": float(moved / batch[2].sum()),
    }


def _start(shape: str, dtype: Any, **options: Any) -> tuple[Any, Any, fnllm.Engine]:
    with tempfile.TemporaryDirectory() as folder:
        model = loader.read_model(shapes.write_config(shape, Path(folder)))
        weights = dummy_weights(model, dtype)
        options |= {"skip_tokenizer_init": True, "max_model_len": 1024, "host_cache_bytes": 0}
        return model, weights, fnllm.Engine(folder, weights=weights, **options)


def _requests(seed: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    prompts = np.repeat(rng.integers(3, 40_000, (PROMPTS, length), np.int32), GROUP, axis=0)
    return prompts, rng.integers(2**31, size=len(prompts), dtype=np.int32)


def _generate(engine: fnllm.Engine, prompts: Any, seeds: Any, **options: Any) -> list[Any]:
    options |= {"temperature": TEMPERATURE, "logprobs_mode": "processed_logprobs"}
    params = [fnllm.SamplingParams(seed=x, **options) for x in seeds.tolist()]
    return engine.generate(prompts.tolist(), params, progress=False)


def _padded(outs: list[fnllm.Completion], width: int) -> tuple[np.ndarray, ...]:
    """Tokens, logprobs and masks, as in a `Rollout`."""
    tokens, logprobs, mask = (np.zeros((len(outs), width), x) for x in (np.int32, np.float32, bool))
    for i, out in enumerate(outs):
        new = slice(len(out.prompt_token_ids), len(out.prompt_token_ids) + len(out.token_ids))
        tokens[i, : new.stop] = out.prompt_token_ids + out.token_ids
        logprobs[i, new], mask[i, new] = out.logprobs, True
    return tokens, logprobs, mask


def _timed(fn: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(fn(*args, **keywords))
    return result, time.perf_counter() - began
