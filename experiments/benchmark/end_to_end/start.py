"""The time from a new process to its first token: cold, and then from the compile cache."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import jax
import numpy as np

import fnllm
import fnllm_kernels
from experiments import shapes
from experiments.benchmark import first_token, shared_engine
from experiments.benchmark.end_to_end import cpu
from experiments.benchmark.tables import Rows

STARTS = "cold", "from the compile cache"


class Run(NamedTuple):
    seconds: float  # To the first byte of output.
    peak_gibibytes: float
    output: bytes


def table() -> Rows:
    for package in fnllm, fnllm_kernels:  # pip writes bytecode, but not for an editable install.
        compileall.compile_dir(package.__path__[0], quiet=1)
    return (
        _real_weights() if jax.default_backend() == "cpu" else _random_weights(shared_engine.LARGE)
    )


def _real_weights() -> Rows:
    yield "a new process", "first text, s", "peak memory, GiB"
    prompt = "--chat", "--prompt", "Why is the sky blue?", "--max_tokens=16", "--seed=0"
    commands = [("generate", "--model", cpu.MODEL, *prompt)] * len(STARTS) + [("--help",)]
    rounds = []
    for _ in range(cpu.ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([_run(cache, "-m", "fnllm", *command)[:2] for command in commands])
    *starts, (help_seconds, _) = np.median(rounds, axis=0).tolist()
    for name, figures in zip(STARTS, starts, strict=True):
        yield f"`fnllm generate`, {name}", *figures
    yield "`fnllm --help`", help_seconds


def _random_weights(shape: str) -> Rows:
    yield f"a new process, {shape}", "first token, s", "making weights, s", "the rest, s"
    with tempfile.TemporaryDirectory() as folder:
        model = shapes.write_config(shape, Path(folder, "model"))
        for name in STARTS:
            run = _run(folder, "-m", first_token.__name__, str(model))
            weights = float(run.output)
            yield name, run.seconds, weights, run.seconds - weights


def _run(cache: str, *arguments: str) -> Run:
    """Runs Python with JAX's default memory settings, and with its caches in `cache`."""
    ours = "JAX_COMPILATION_CACHE", "XLA_PYTHON_CLIENT"
    env = {name: x for name, x in os.environ.items() if not name.startswith(ours)}
    env["HF_HOME"] = str(huggingface_hub.constants.HF_HOME)  # It would move with the others.
    env |= {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=env) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - began
        output = first + process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"this failed: {' '.join(arguments)}")
    return Run(seconds, usage.ru_maxrss / 2**20, output)
