"""Streaming over HTTP beside `Engine.generate`, on one engine and the same requests."""

import asyncio
import contextlib
import gc
import itertools
import json
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

import fnllm
from experiments import shapes
from experiments.benchmark import clients
from experiments.benchmark.tables import Rows

ROUNDS, PROCESSES = 3, 8
ARMS: dict[str, dict[str, Any]] = {"text": {}, "text and logprobs": {"logprobs": 0}}
SIZES = {"kv_cache_memory_bytes": "24GiB", "max_model_len": 1024, "host_cache_bytes": 0}


def table() -> Rows:
    yield "256 clients, 256 tokens in, 512 out", "library, tokens/s", "server, tokens/s", "speed"
    for name, library, streamed in throughputs(shapes.SHAPES["Qwen3-0.6B"]):
        yield name, library, streamed, streamed / library


def throughputs(
    config: dict[str, Any], shape: tuple[int, int] = (256, 256), new: int = 512, **sizes: Any
) -> Iterator[tuple[str, float, float]]:
    """Output tokens a second, the library's and the server's, for prompts of that `shape`."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        _write_tokenizer(Path(folder), config["vocab_size"])
        engine = fnllm.Engine(folder, load_format="dummy", **SIZES | sizes)
    sampling: Any = {"max_tokens": new, "temperature": 0.8, "ignore_eos": True}
    library, served = [], {name: [] for name in ARMS}
    with engine:
        engine.warm_up()
        gc.freeze()  # As `fnllm serve` does.
        for round_ in range(1 + ROUNDS):
            rng = np.random.default_rng(round_)
            prompts = rng.integers(config["vocab_size"], size=shape).tolist()
            params = [fnllm.SamplingParams(seed=i, **sampling) for i in range(len(prompts))]
            began = time.perf_counter()
            outs = engine.generate(prompts, params, progress=False)
            library.append(time.perf_counter() - began)
            for name, more in ARMS.items():
                # The salt keeps one arm from reusing the pages of another.
                fields = sampling | more | {"stream": True, "cache_salt": name}
                bodies = [fields | {"prompt": x, "seed": i} for i, x in enumerate(prompts)]
                replies, seconds = asyncio.run(serve(engine, bodies))
                if replies != [[x.text, x.logprobs if more else []] for x in outs]:
                    raise RuntimeError("the server's bits are not the library's")
                served[name].append(seconds)
    for name, seconds in served.items():
        yield name, *(shape[0] * new / statistics.median(x[1:]) for x in (library, seconds))


async def serve(engine: fnllm.Engine, bodies: list[Any], **more: Any) -> tuple[list[Any], float]:
    from fnllm.server import launcher  # It needs the `server` extra.
    from fnllm.server.options import ServerOptions

    options = ServerOptions(port=0, served_model_name="random", **more)
    with launcher.listen(options) as listener:
        server, port = launcher.Server(engine, options), listener.getsockname()[1]
        running = asyncio.create_task(server.serve([listener]))
        try:
            return await asyncio.to_thread(_ask, port, bodies)
        finally:
            server.should_exit = True
            await running


def _ask(port: int, bodies: list[Any]) -> tuple[list[Any], float]:
    """The replies, and the seconds from before the first connection to after the last byte."""
    command, each = [sys.executable, "-I", clients.__file__], -(-len(bodies) // PROCESSES)
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        shares = [bodies[i : i + each] for i in range(0, len(bodies), each)]
        children = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in shares]

        def exchange(lines: list[Any]) -> None:
            for child, line in zip(children, lines, strict=True):
                print(json.dumps(line), file=child.stdin, flush=True)
            for child in children:
                child.stdout.readline()

        exchange([[port, share] for share in shares])
        began = time.perf_counter()
        exchange(["go"] * len(children))
        seconds = time.perf_counter() - began
        return [x for child in children for x in json.load(child.stdout)], seconds


def _write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level, like Qwen's. Each id has a text of its own: a byte, or a space and a word."""
    words = ("Ġ" + "".join(x) for x in itertools.product(string.ascii_lowercase, repeat=4))
    names = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(names, range(size), strict=False)), [])
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
