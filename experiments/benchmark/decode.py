"""The Engine's decode step, scheduling and streaming included, and the floor beneath it."""

import collections
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fnllm
from experiments import shapes

STEPS, ROUNDS = 16, 7
PREFILL_TOKENS = 2048


def start(shape: str, **options: Any) -> fnllm.Engine:
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_config(shape, Path(folder))
        return fnllm.Engine(folder, load_format="dummy", skip_tokenizer_init=True, **options)


def step_ms(
    engine: fnllm.Engine,
    batch: int,
    context: int,
    seed: int = 0,
    adapters: Sequence[Path | None] = (None,),
) -> float:
    """The median over rounds of steps, during which the mean context passes through `context`."""
    timed = STEPS * ROUNDS
    # The first requests decode while the last are still in prefill, so all start short.
    lead = timed // 2 + batch * context // PREFILL_TOKENS + 24
    prompts = np.random.default_rng(seed).integers(0, 40_000, (batch, context - lead))
    params = fnllm.SamplingParams(max_tokens=2 * (lead + timed), temperature=0, ignore_eos=True)
    ids = [
        engine.submit(x, params, adapter=adapters[i % len(adapters)]) for i, x in enumerate(prompts)
    ]
    tokens = prompts.size
    while tokens < batch * (context - timed // 2):
        tokens += len(engine.step())

    def one_round() -> float:
        began, counts = time.perf_counter(), collections.Counter()
        while counts.total() < STEPS * batch:
            counts.update(update.request_id for update in engine.step())
        if any(counts[request_id] != STEPS for request_id in ids):
            raise RuntimeError("not every request decoded in every step")
        return 1e3 * (time.perf_counter() - began) / STEPS

    median = statistics.median(one_round() for _ in range(ROUNDS))
    for request_id in ids:
        engine.cancel(request_id)
    return median


def step_bytes(shape: str, batch: int, context: int) -> int:
    """What a step must read: every matrix but an untied embedding, and all the keys and values."""
    c = shapes.SHAPES[shape]
    kv = 2 * c["num_key_value_heads"] * c["head_dim"]
    per_input = 2 * c["num_attention_heads"] * c["head_dim"] + kv + 3 * c["intermediate_size"]
    layer = c["hidden_size"] * per_input + batch * context * kv
    return 2 * (c["num_hidden_layers"] * layer + c["vocab_size"] * c["hidden_size"])


def read_bandwidth() -> float:
    """Bytes a second, from summing 4 GiB of random numbers."""
    x, total = jax.random.uniform(jax.random.key(0), (2**15, 2**15)), jax.jit(jnp.sum)
    total(x).block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready([total(x) for _ in range(100)])
    return 100 * x.nbytes / (time.perf_counter() - began)
