"""The CPU with default options, beside llama.cpp and transformers, each in its faster dtype."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fnllm
from experiments import shapes
from experiments.benchmark.baselines import llama_cpp as llama
from experiments.benchmark.end_to_end import server
from experiments.benchmark.tables import Rows
from fnllm.models.checkpoint import hub

MODEL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
# The batch, and each request's tokens in and out.
WORK = {
    "1 request, 64 in and 64 out": (1, 64, 64),
    "16 such requests": (16, 64, 64),
    "a prompt of 2,048 tokens": (1, 2048, 1),
}
SHAPES = {"Qwen3-0.6B": None, "Qwen3.5-0.8B": None, "Qwen3-30B-A3B": 2}  # With their layers.

Arm = Callable[[int, int, int], float]  # From some work to its seconds, prefill included.

_rng = np.random.default_rng(0)


def table(llama_cpp: Path) -> Rows:
    yield "tokens/s", "llama.cpp", "transformers", "fnllm", "speed", "over transformers"
    with tempfile.TemporaryDirectory() as folder, fnllm.Engine(MODEL) as engine:
        peers = _llama_arms(llama_cpp, hub.find(MODEL, weights=True), Path(folder))
        generate = [functools.partial(_transformers_generate, x) for x in _transformers_models()]
        for name, work in WORK.items():
            peer, theirs, ours = _rates(work, peers, generate, [_engine_arm(engine)])
            yield name, peer, theirs, ours, ours / peer, ours / theirs


def int8_table(llama_cpp: Path) -> Rows:
    yield "tokens/s", "llama.cpp, Q8_0", "fnllm, int8", "speed"
    with (
        tempfile.TemporaryDirectory() as folder,
        fnllm.Engine(MODEL, quantization="int8") as engine,
    ):
        peers = _llama_arms(llama_cpp, hub.find(MODEL, weights=True), Path(folder), ["q8_0"])
        for name, work in WORK.items():
            peer, ours = _rates(work, peers, [_engine_arm(engine)])
            yield name, peer, ours, ours / peer


def models_table(llama_cpp: Path) -> Rows:
    yield "16 in and 24 out, tokens/s", "llama.cpp", "fnllm", "speed"
    for shape, layers in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                f"--shape={shape}",
                f"--folder={folder}",
                *[f"--layers={layers}"] * bool(layers),
            ]
            subprocess.run([sys.executable, "-m", shapes.__name__, *flags], check=True)
            peers = _llama_arms(llama_cpp, Path(folder), Path(folder))
            name = f"{layers} layers of {shape}" if layers else shape
            with fnllm.Engine(folder, skip_tokenizer_init=True, max_model_len=2048) as engine:
                for batch in 1, 3, 32:
                    peer, ours = _rates((batch, 16, 24), peers, [_engine_arm(engine)])
                    yield f"{name}, batch {batch}", peer, ours, ours / peer


def interfaces_table() -> Rows:
    yield "tokens/s", "baseline", "its rate", "fnllm", "speed"
    model, weights = fnllm.load(MODEL, "bfloat16")  # As the checkpoint has them.

    def rollout(batch: int, prompt: int, output: int) -> float:
        args = model, weights, _prompts(batch, prompt), np.arange(batch, dtype=np.uint32)
        options = {"max_tokens": output, "eos_token_ids": [], "temperature": 0.8}
        return _seconds(lambda: jax.block_until_ready(fnllm.rollout(*args, **options)))

    with fnllm.Engine(MODEL) as engine:

        def score(batch: int, prompt: int, _: int) -> float:
            return _seconds(engine.score, _prompts(batch, prompt), progress=False)

        forward = [functools.partial(_transformers_score, x) for x in _transformers_models()]
        theirs, ours = _rates((5, 150, 1), forward, [score])
        yield "`score`, 5 texts of 150 tokens", "transformers", theirs, ours, ours / theirs
        theirs, ours = _rates((12, 20, 50), [_engine_arm(engine, temperature=0.8)], [rollout])
        yield "`rollout`, 12 of 20 in and 50 out", "`generate`", theirs, ours, ours / theirs
    config = shapes.SHAPES["SmolLM2-135M"] | {"dtype": "bfloat16"}
    for name, theirs, ours in server.throughputs(config, (8, 20), 50, kv_cache_memory_bytes=None):
        yield f"the server, 8 streams of {name}", "`generate`", theirs, ours, ours / theirs


def _rates(work: tuple[int, int, int], *engines: Sequence[Arm]) -> list[float]:
    """Each engine's median rate, of output tokens or else of the prompt's. The engines take turns.

    The first round warms up, and finds the fastest of each engine's arms.
    """
    (batch, prompt, output), fastest = work, [min(x, key=lambda arm: arm(*work)) for x in engines]
    rounds = [[arm(*work) for arm in fastest] for _ in range(ROUNDS)]
    tokens = batch * (output if output > 1 else prompt)
    return [tokens / statistics.median(x) for x in zip(*rounds, strict=True)]


def _llama_arms(
    source: Path, checkpoint: Path, folder: Path, types: Sequence[str] = llama.TYPES
) -> list[Arm]:
    files = (llama.convert(source, checkpoint, type, folder) for type in types)
    return [functools.partial(llama.seconds, source, file) for file in files]


def _engine_arm(engine: fnllm.Engine, temperature: float = 0) -> Arm:
    def arm(batch: int, prompt: int, output: int) -> float:
        params = fnllm.SamplingParams(max_tokens=output, temperature=temperature, ignore_eos=True)
        return _seconds(engine.generate, _prompts(batch, prompt), params, progress=False)

    return arm


def _transformers_models() -> list[Any]:
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    return [load(MODEL, dtype=dtype) for dtype in ("float32", "bfloat16")]


def _transformers_generate(model: Any, batch: int, prompt: int, output: int) -> float:
    import torch

    ids = torch.tensor(_prompts(batch, prompt))
    options = {"min_new_tokens": output, "max_new_tokens": output, "do_sample": False}
    return _seconds(model.generate, ids, attention_mask=torch.ones_like(ids), **options)


def _transformers_score(model: Any, batch: int, prompt: int, _: int) -> float:
    import torch

    ids = torch.tensor(_prompts(batch, prompt))
    with torch.inference_mode():
        return _seconds(model, ids, labels=ids)


def _prompts(batch: int, length: int) -> np.ndarray:
    """New ones each time, so that none is cached."""
    return _rng.integers(100, 49_000, (batch, length))


def _seconds(fn: Callable[..., Any], *args: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    fn(*args, **keywords)
    return time.perf_counter() - began
