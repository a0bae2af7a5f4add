"""A prefill and a decode worker of the 8B shape, as two processes on one device."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fnllm
from experiments import shapes
from experiments.benchmark import decode_timing
from experiments.benchmark.end_to_end.adapters import OPTIONS, SHAPE
from experiments.benchmark.tables import Rows

PROMPT, BATCH, ROUNDS = 8192, 32, 5
ONE_TOKEN = fnllm.SamplingParams(max_tokens=1, temperature=0)


def table() -> Rows:
    """The decode worker has no prefix cache, so a repeated prompt costs its transfer alone."""
    yield f"a prompt of {PROMPT} tokens", "measured"
    rng, vocab = np.random.default_rng(0), shapes.SHAPES[SHAPE]["vocab_size"]
    prompts = rng.integers(vocab, size=(ROUNDS + 1, PROMPT + 1)).tolist()
    with _prefill_worker() as address:
        strict = {"kv_load_failure_policy": "fail", "enable_prefix_caching": False}
        with decode_timing.start(SHAPE, prefill_workers=address, **strict, **OPTIONS) as engine:
            [out] = engine.generate(prompts[:1], ONE_TOKEN)
            if engine.score([prompts[0] + out.token_ids])[0][-1:] != out.logprobs:
                raise RuntimeError("the pair did not give the bits of one engine")
            c = shapes.SHAPES[SHAPE]
            size = 4 * PROMPT * c["num_hidden_layers"] * c["num_key_value_heads"] * c["head_dim"]
            for name, cached in ("computed there", 0), ("cached there", PROMPT - 1):
                seconds = statistics.median(_first_token(engine, x, cached)[0] for x in prompts[1:])
                yield f"first token, with the prompt {name}, ms", 1e3 * seconds
            yield "transfer rate, GB/s", size / seconds / 1e9

            yield f"step of {BATCH} decodes, ms", decode_timing.step_ms(engine, BATCH, 512)
            endless = fnllm.SamplingParams(max_tokens=1500, temperature=0, ignore_eos=True)
            waiting = {engine.submit([i, i], endless) for i in range(BATCH)}
            while waiting:
                waiting -= {update.request_id for update in engine.step(0.01)}
            rounds = [_first_token(engine, x, PROMPT - 1) for x in prompts[1:]]
            seconds, tokens = np.sum(rounds, axis=0)
            yield "the same, while a transfer is pending, ms", 1e3 * seconds * BATCH / tokens
            yield "transfer rate meanwhile, GB/s", ROUNDS * size / seconds / 1e9


def _first_token(engine: fnllm.Engine, prompt: list[int], cached: int) -> tuple[float, int]:
    """The seconds that it took, and the tokens that others got meanwhile."""
    began, ours, others = time.perf_counter(), engine.submit(prompt, ONE_TOKEN), 0
    while True:
        for update in engine.step(0.01):
            if update.request_id != ours:
                others += len(update.token_ids)
            elif update.completion and (
                update.token_ids and update.completion.cached_tokens == cached
            ):
                return time.perf_counter() - began, others
            else:
                raise RuntimeError(f"a prompt was not transferred as intended: {update}")


@contextlib.contextmanager
def _prefill_worker() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        options = OPTIONS | {
            "model": shapes.write_config(SHAPE, Path(folder)),
            "load_format": "dummy",
        }
        command = [sys.executable, "-m", "fnllm", "prefill"]
        command += [f"--{name}={value}" for name, value in options.items()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            try:
                yield worker.stdout.readline().strip()
            finally:
                worker.kill()
