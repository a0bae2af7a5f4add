"""Fits the simulator to one real run, and compares its predictions of others with the Engine.

python -m experiments.prediction --folder F --azure FILE --measure    # on a GPU
python -m experiments.prediction --folder F                           # anywhere
"""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from absl import app, flags

import fnllm
from experiments import shapes

OPTIONS = {
    "kv_cache_memory_bytes": "16GiB",
    "host_cache_bytes": 0,
    "max_model_len": 8192,
    "max_num_seqs": 128,
}
WARM_UP = "synthetic:requests=96,input=8-700,output=4-48,rate=60,seed=9"
FITTED = "synthetic:requests=200,input=32-3072,output=16-512,rate=12,seed=1"
AZURE_REQUESTS = 160
# Each workload, and how it is sent. A smaller model is sent requests faster.
PREDICTED: dict[str, tuple[str, dict[str, Any]]] = {
    "32 clients": ("synthetic:requests=160,input=512-1536,output=64-192", {"concurrency": 32}),
    "Azure's first requests": ("azure.csv", {"rate_scale": 4}),
    "a batch with shared prefixes": (
        "synthetic:requests=256,input=1024,prefix=512,prefixes=4,output=128,seed=2",
        {},
    ),
}
PACE = {"Llama-3.1-8B": 1, "Qwen3-0.6B": 4}


def load(shape: str, keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords | {"rate_scale": keywords.get("rate_scale", 1) * PACE[shape]}


def measure(shape: str, azure: Path) -> None:
    """Leaves a config, two traces and the figures in the working directory."""
    with azure.open() as file:
        Path("azure.csv").write_text("".join(itertools.islice(file, AZURE_REQUESTS + 1)))
    model, figures = shapes.write_config(shape, Path("model")), {}

    def start(trace: str = "") -> fnllm.Engine:
        return fnllm.Engine(
            model, load_format="dummy", skip_tokenizer_init=True, trace=trace, **OPTIONS
        )

    with start() as engine:  # A program's first call is slow, even once it is compiled.
        engine.warm_up()
        fnllm.run_workload(engine, WARM_UP)
    with start("fitted") as engine:
        fnllm.run_workload(engine, FITTED, **load(shape, {}))
    with start("predicted") as engine:
        for name, (workload, keywords) in PREDICTED.items():
            figures[name] = fnllm.run_workload(engine, workload, **load(shape, keywords)).summary()
            Path("measured.json").write_text(json.dumps(figures))


def compare(shape: str) -> None:
    def pair(x: dict[str, Any]) -> tuple[float, float]:
        first = x["latency_seconds"]["time_to_first_token"]["p50"]
        return x["throughput"]["output_tokens_per_second"], 1e3 * first

    print(
        "| workload | tokens/s | predicted | error | median first token, ms | predicted | error |"
    )
    print("|" + " --- |" * 7)
    for name, measured in json.loads(Path("measured.json").read_text()).items():
        workload, keywords = PREDICTED[name]
        predicted = fnllm.simulate("model", workload, fit="fitted", **load(shape, keywords))
        pairs = zip(pair(measured), pair(predicted.summary()), strict=True)
        cells = (f"{x:,.1f} | {y:,.1f} | {y / x - 1:+.1%}" for x, y in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(_: list[str]) -> None:
    given = flags.FLAGS
    if given.measure != bool(given.azure):
        raise app.UsageError("--measure and --azure go together")
    azure = Path(given.azure or "").resolve()
    os.makedirs(given.folder, exist_ok=True)
    os.chdir(given.folder)
    if given.measure:
        measure(given.shape, azure)
    compare(given.shape)


if __name__ == "__main__":
    flags.DEFINE_enum("shape", "Llama-3.1-8B", list(PACE), "The model to imitate.")
    flags.DEFINE_string("folder", None, "For the measurements.", required=True)
    flags.DEFINE_bool("measure", False, "Run the Engine first.")
    flags.DEFINE_string("azure", None, "Azure's conversation trace.")
    app.run(main)
