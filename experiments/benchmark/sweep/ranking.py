"""Times each feature through each interface, and ranks them by their distance from the plain path.

The plain path is `Engine.generate` with default options. Its own distance is from the roofline.
"""

import contextlib
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import fnllm
from experiments import shapes
from experiments.benchmark import processes, roofline
from experiments.benchmark.end_to_end import adapters
from experiments.benchmark.sweep import cases, interfaces
from experiments.benchmark.sweep.cases import PLAIN, PREFILL, Size
from experiments.benchmark.tables import Rows, line
from fnllm.tools.simulate import cost_model

WORST, ROUNDS = 10, 2
# Grammars need a real vocabulary. The shapes get its size.
TOKENIZERS = {
    "cpu": ("HuggingFaceTB/SmolLM2-135M-Instruct", 49_152),
    "gpu": ("HuggingFaceTB/SmolLM3-3B", 128_256),
}


class Measurement(NamedTuple):
    setup: str
    feature: str
    interface: str
    size: Size
    seconds: float
    floor: float  # The roofline's seconds for this model's plain path.


def table(seed: int) -> Rows:
    """It prints every row, and keeps the worst. Each engine has a process to itself."""
    yield f"seed {seed}", "interface", "input", "expected, ms", "fnllm, ms", "distance"
    [(_, device)] = processes.in_turn({"the device's rates": roofline.device})
    timings = []
    for name in cases.SETUPS:
        [(_, own)] = processes.in_turn({name: functools.partial(measure, name, seed, device)})
        timings += own
    ranked = rank(timings)
    yield from ranked[:WORST]
    for row in ranked[WORST:]:
        print(line(row, len(row)))


def rank(timings: Sequence[Measurement]) -> list[tuple[str, str, str, float, float, float]]:
    """Another model is expected to be as far from its roofline as the plain one is from its own."""
    plain = {
        (x.feature, x.size): x for x in timings if (x.setup, x.interface) == (PLAIN, "library")
    }

    def row(x: Measurement) -> tuple[str, str, str, float, float, float]:
        decodes = cases.SETUPS[x.setup].features[x.feature].decodes
        reference = plain[PLAIN if decodes else PREFILL, x.size]
        expected = x.floor if x is reference else reference.seconds * x.floor / reference.floor
        name = ", ".join(y for y in (x.setup, x.feature) if y != PLAIN) or PLAIN
        return name, x.interface, str(x.size), 1e3 * expected, 1e3 * x.seconds, x.seconds / expected

    return sorted(map(row, timings), key=lambda x: -x[-1])


def measure(name: str, seed: int, device: cost_model.Accelerator) -> list[Measurement]:
    setup, drawn = cases.SETUPS[name], cases.draw(jax.default_backend(), seed)
    rng, timings = np.random.default_rng(seed), []
    with _started(setup, setup.shape or drawn.shape) as subject:
        for (feature_name, feature), size in itertools.product(setup.features.items(), drawn.sizes):
            work = size if feature.decodes else size._replace(output=1)
            floor = roofline.generation_seconds(subject.folder, subject.engine, device, *work)
            for interface in interfaces.offering(feature):
                run = functools.partial(_run, interface, subject, feature, size, rng)
                timings.append(
                    Measurement(name, feature_name, interface, size, _fastest(run), floor)
                )
    return timings


def _fastest(run: functools.partial[float]) -> float:
    run()  # It may compile.
    return min(run() for _ in range(ROUNDS))


def _run(
    interface: str,
    subject: interfaces.Subject,
    feature: cases.RequestKind,
    size: Size,
    rng: np.random.Generator,
) -> float:
    """On new prompts, so that none is cached."""
    prompts = rng.integers(100, 40_000, size[:2], np.int32)
    requests = interfaces.Work(feature, prompts, size.output)
    return interfaces.INTERFACES[interface](subject, requests)


@contextlib.contextmanager
def _started(setup: cases.EngineKind, shape: str) -> Iterator[interfaces.Subject]:
    tokenizer, vocab_size = TOKENIZERS[platform := jax.default_backend()]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shapes.write_config(shape, Path(scratch, "model"), setup.layers.get(platform))
        config = json.loads((folder / "config.json").read_text())
        config |= {"vocab_size": vocab_size, "dtype": "bfloat16", "quantization_config": None}
        (folder / "config.json").write_text(json.dumps(config))
        slots = range(setup.options.get("max_loras", 0))
        written = [adapters.write(shape, Path(scratch, f"adapter-{i}"), i) for i in slots]
        with fnllm.Engine(
            folder, load_format="dummy", tokenizer=tokenizer, max_model_len=1024, **setup.options
        ) as engine:
            if platform != "cpu":
                engine.warm_up()
            yield interfaces.Subject(setup, folder, engine, written)
