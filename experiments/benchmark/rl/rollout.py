"""`rollout` beside the Engine, which must give the same bits."""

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

import fnllm
from experiments import shapes
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows
from fnllm.models.checkpoint import loader
from fnllm.models.spec import Model
from fnllm.models.weights import dummy_weights

PROMPTS, GROUP, TEMPERATURE, ROUNDS = 32, 8, 0.8, 3
EOS = 2
# With this bias on EOS, lengths spread as a real model's do, from a few tokens to the limit.
WORKLOADS: dict[str, dict[str, Any]] = {
    "256 tokens in, 512 out": {"max_tokens": 512, "stop_token_ids": []},
    "256 in, 1 to 512 out": {"max_tokens": 512, "stop_token_ids": [EOS], "logit_bias": {EOS: 6.5}},
}


def table() -> Rows:
    yield "256 rollouts", "tokens", "Engine, tokens/s", "rollout, tokens/s", "speed"
    for name, tokens, engine, pure in rollouts():
        yield name, tokens, engine, pure, pure / engine


def rollouts(shape: str = "Qwen3-0.6B") -> Iterator[tuple[str, int, float, float]]:
    """The output tokens of a round, and how many a second the Engine and `rollout` make."""
    model = read_shape(shape)
    weights = dummy_weights(model, jnp.bfloat16)
    sizes = {"kv_cache_memory_bytes": "24GiB", "max_model_len": 1024, "host_cache_bytes": 0}
    with decode_timing.start(shape, **sizes) as engine:
        engine.update_params(weights)
        engine.warm_up()
        for name, options in WORKLOADS.items():
            sample = functools.partial(
                fnllm.rollout, model, eos_token_ids=[], temperature=TEMPERATURE, **options
            )
            ours, theirs = [], []
            for round_ in range(1 + ROUNDS):
                prompts, seeds = requests(round_, PROMPTS, GROUP, 256)
                outs, seconds = timed(_generate, engine, prompts, seeds, **options)
                batch, own_seconds = timed(sample, weights, prompts, seeds)
                if not all(map(np.array_equal, _padded(outs, batch.tokens.shape[1]), batch)):
                    raise RuntimeError("rollout's bits are not the Engine's")
                tokens = int(batch.mask.sum())
                theirs.append(tokens / seconds)
                ours.append(tokens / own_seconds)
            yield name, tokens, statistics.median(theirs[1:]), statistics.median(ours[1:])


def read_shape(shape: str, layers: int | None = None) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        return loader.read_model(shapes.write_config(shape, Path(folder), layers))


def requests(seed: int, groups: int, members: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    prompts = np.repeat(rng.integers(3, 40_000, (groups, length), np.int32), members, axis=0)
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


def timed(fn: Callable[..., Any], *args: Any, **keywords: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(fn(*args, **keywords))
    return result, time.perf_counter() - began
