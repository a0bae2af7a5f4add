"""The same requests through the library, the batch command, the server and `rollout`.

Each function returns the seconds that they took. Starting the engine or the server is not counted.
"""

import asyncio
import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

import fnllm
from experiments.benchmark.end_to_end import server
from experiments.benchmark.rl.rollout import timed
from experiments.benchmark.sweep.cases import EngineKind, RequestKind
from fnllm.cli.batch import batch_runner, rows
from fnllm.cli.batch.resuming import FormatOneChecker
from fnllm.config import options


class Subject(NamedTuple):
    setup: EngineKind
    folder: Path
    engine: fnllm.Engine
    adapters: list[Path]


class Work(NamedTuple):
    feature: RequestKind
    prompts: Int32[np.ndarray, "requests tokens"]
    output: int

    @property
    def sampling(self) -> dict[str, Any]:
        common = {"max_tokens": self.output, "temperature": 0.8, "ignore_eos": True}
        return common | dict(self.feature.sampling)

    def adapters(self, subject: Subject) -> list[Path | None]:
        used = subject.adapters[: self.feature.adapters] or [None]
        return [used[i % len(used)] for i in range(len(self.prompts))]


def library(subject: Subject, requests: Work) -> float:
    call, prompts = getattr(subject.engine, requests.feature.task), requests.prompts.tolist()
    if requests.feature.task != "generate":
        return timed(call, prompts, progress=False)[1]
    params, adapters = fnllm.SamplingParams(**requests.sampling), requests.adapters(subject)
    outs, seconds = timed(call, prompts, params, adapter=adapters, progress=False)
    if any(len(x.token_ids) != params.max_tokens for x in outs):
        raise RuntimeError("a request ended early, so its time cannot be compared")
    return seconds


def batch_command(subject: Subject, requests: Work) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        lines = (
            json.dumps({"prompt_token_ids": x, "adapter": adapter and str(adapter)})
            for x, adapter in zip(
                requests.prompts.tolist(), requests.adapters(subject), strict=True
            )
        )
        source.write_text("\n".join(lines))
        counts, seconds = timed(
            batch_runner.run,
            lambda *_: contextlib.nullcontext(subject.engine),
            lambda _: rows.RowForm(requests.sampling, False, None),
            source,
            output,
            FormatOneChecker(subject.folder, options.parse({})),
        )
        if counts["failed"]:
            raise RuntimeError(output.read_text()[:1000])
    return seconds


def http(subject: Subject, requests: Work) -> float:
    """A client for each request. Generation is streamed."""

    def body(prompt: list[int], adapter: Path | None) -> dict[str, Any]:
        if requests.feature.task == "embed":
            return {"input": prompt}
        if requests.feature.task == "score":
            return {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        model = {"model": adapter.name} if adapter else {}
        return {"prompt": prompt, "stream": True} | requests.sampling | model

    bodies = list(map(body, requests.prompts.tolist(), requests.adapters(subject)))
    modules = [f"{x.name}={x}" for x in subject.adapters]
    return asyncio.run(server.serve(subject.engine, bodies, lora_modules=modules))[1]


def rollout(subject: Subject, requests: Work) -> float:
    given = requests.sampling | dict(subject.setup.options)
    del given["ignore_eos"]
    args = *_load(subject.folder), requests.prompts, np.arange(len(requests.prompts))
    return timed(fnllm.rollout, *args, eos_token_ids=[], **given)[1]


@functools.lru_cache(1)
def _load(folder: Path) -> tuple[Any, Any]:
    return fnllm.load(folder, load_format="dummy")


INTERFACES = {"library": library, "batch": batch_command, "server": http, "rollout": rollout}


def offering(feature: RequestKind) -> list[str]:
    """The interfaces through which it is timed."""
    lacks = {"batch": feature.task != "generate", "rollout": not feature.in_rollout}
    return [x for x in INTERFACES if not lacks.get(x)]
