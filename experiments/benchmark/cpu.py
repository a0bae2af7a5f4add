"""SmolLM2-135M in float32 on the CPU: throughput beside transformers, and the time to start."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import fnllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
ROUNDS = 3


def throughputs(batches: tuple[int, ...]) -> dict[int, tuple[float, float]]:
    """Tokens a second, prefill included, of fnllm and of transformers. The arms take turns."""
    import torch
    import transformers

    engine = fnllm.Engine(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    params = fnllm.SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
    rng = np.random.default_rng(0)

    def ours(prompts: np.ndarray) -> None:
        engine.generate(prompts, params, progress=False)

    def theirs(prompts: np.ndarray) -> None:
        ids, lengths = torch.tensor(prompts), {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    def rate(arm: Callable[[np.ndarray], None], batch: int) -> float:
        prompts = rng.integers(100, 49_000, (batch, TOKENS))  # New ones, so that none is cached.
        began = time.perf_counter()
        arm(prompts)
        return batch * TOKENS / (time.perf_counter() - began)

    def medians(batch: int) -> tuple[float, float]:
        rounds = [(rate(ours, batch), rate(theirs, batch)) for _ in range(1 + ROUNDS)]
        return tuple(np.median(rounds[1:], axis=0))

    return {batch: medians(batch) for batch in batches}


def start_ups() -> list[tuple[float, float]]:
    """Seconds to the first text of `fnllm generate`, and its peak GiB: cold, then cached."""
    prompt = "--chat", "--prompt", "Why is the sky blue?", "--max_tokens=16", "--seed=0"
    command = [sys.executable, "-m", "fnllm", "generate", "--model", MODEL, *prompt]

    def once(cache: str) -> tuple[float, float]:
        began, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError("fnllm generate failed")
        return seconds, usage.ru_maxrss / 2**20

    with tempfile.TemporaryDirectory() as cache:
        return [once(cache), once(cache)]
