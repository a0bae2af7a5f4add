"""SmolLM2-135M on the CPU, beside transformers and llama.cpp, each in both dtypes."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fnllm
from experiments.benchmark.tables import Rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES, TOKENS, ROUNDS = (1, 16), 64, 3
DTYPES, ENGINES = ("float32", "bfloat16"), ("llama.cpp", "transformers", "fnllm")

Arm = Callable[[np.ndarray], float]  # From prompts to seconds, prefill included.


def table(llama_cpp: Path) -> Rows:
    """`speed` is of fnllm's better dtype over transformers' better one. The arms take turns."""
    rng = np.random.default_rng(0)

    def rate(arm: Arm, batch: int) -> float:
        # The prompts are new, so that none is cached.
        return batch * TOKENS / arm(rng.integers(100, 49_000, (batch, TOKENS)))

    columns = (f"{engine}, {dtype}" for dtype in DTYPES for engine in ENGINES)
    yield f"{TOKENS} in, {TOKENS} out, tokens/s", *columns, "speed"
    with tempfile.TemporaryDirectory() as folder:
        arms = [_arms(dtype, llama_cpp, Path(folder)) for dtype in DTYPES]
        for batch in BATCHES:
            rounds = [[[rate(x, batch) for x in own] for own in arms] for _ in range(1 + ROUNDS)]
            rates = np.median(rounds[1:], axis=0)
            _, theirs, ours = rates.max(axis=0)
            yield f"batch {batch}", *rates.flat, ours / theirs


def _arms(dtype: str, programs: Path, folder: Path) -> tuple[Arm, Arm, Arm]:
    import torch
    import transformers

    from experiments.benchmark.baselines import llama_cpp

    engine = fnllm.Engine(MODEL, dtype=dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    file = llama_cpp.write(model, dtype, folder / f"{dtype}.gguf")
    params = fnllm.SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)

    def llama(prompts: np.ndarray) -> float:
        return llama_cpp.seconds(programs, file, dtype, *prompts.shape)

    def theirs(prompts: np.ndarray) -> float:
        ids, lengths = torch.tensor(prompts), {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        mask = torch.ones_like(ids)
        return _seconds(model.generate, ids, attention_mask=mask, do_sample=False, **lengths)

    return (
        llama,
        theirs,
        functools.partial(_seconds, engine.generate, params=params, progress=False),
    )


def _seconds(fn: Callable[..., Any], *args: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    fn(*args, **keywords)
    return time.perf_counter() - began
