"""usage: fnllm simulate --model M --workload FILE [--sweep NAME=A,B] [--output FILE] [--json]

Runs a workload through the real scheduler and cache, with a cost model in place of the network.
Only the model's config is read. With --real, an Engine runs the same workload against the clock.
--trace records either kind of run for `fnllm report`. The exit status is 1 if a request failed or
never finished.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator

from absl import flags

from fnllm.cli import option_flags
from fnllm.config import options
from fnllm.config.options import EngineOptions
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.option_models import declared
from fnllm.tools.simulate import api
from fnllm.tools.simulate.options import OF_ENGINE, SimulationOptions, take, without_effect
from fnllm.tools.workloads import formats, results, run_on_engine, synthetic
from fnllm.tools.workloads.results import Results
from fnllm.tools.workloads.workload import TrafficOptions, Workload
from fnllm.validation import JsonObject, literal, show

MOST_RUNS = 1000
_ONLY_REAL = "load_format", "kernels"


def define(values: flags.FlagValues) -> None:
    forms = f"A Mooncake trace (.jsonl), an Azure trace (.csv), or {synthetic.EXAMPLE}."
    sweep = "An option and its values, such as max_num_seqs=64,256. Repeat it for a grid."
    flags.DEFINE_string("model", None, "A Hub name, or a folder with a config.json.", values)
    flags.DEFINE_string("workload", None, forms, values)
    flags.DEFINE_multi_string("sweep", None, sweep, values)
    flags.DEFINE_string("output", None, "A .csv or .parquet file for a row per request.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object for each run.", values)
    flags.DEFINE_bool("real", False, "Run an Engine, which needs the weights.", values)
    option_flags.define(values, TrafficOptions)
    option_flags.define(values, SimulationOptions)
    option_flags.define(values, EngineOptions, only=(*OF_ENGINE, *_ONLY_REAL))


def run(values: flags.FlagValues) -> int:
    for name in "model", "workload":
        if values[name].value is None:
            raise InputError(f"--{name} is missing")
    if values.output is not None:
        results.check_table_path(values.output)
        with contextlib.suppress(OSError):  # Unless both exist, they are not the same.
            if os.path.samefile(values.output, values.workload):
                raise InputError(f"--output is the same file as --workload, {values.workload}")
    given = option_flags.read(values, TrafficOptions) | option_flags.read(values, EngineOptions)
    given |= option_flags.read(values, SimulationOptions)
    labels, workload = _grid(values.sweep or [], given), formats.read(values.workload)
    arms = [given | {name: literal(x) for name, x in label.items()} for label in labels]
    if len(arms) > 1 and "trace" in arms[0] and len({x["trace"] for x in arms}) < len(arms):
        raise InputError("--trace holds one run, so it cannot go with --sweep")
    done: list[Results] = []
    runs = (_measured if values.real else _simulated)(values.model, workload, arms)
    for label, result in zip(labels, runs, strict=True):
        if values.json:
            swept = {"sweep": {name: literal(x) for name, x in label.items()}} if label else {}
            print(json.dumps(swept | result.summary()), flush=True)
        else:
            title = " ".join(f"--{name} {x}" for name, x in label.items())
            print("\n" * bool(done) + f"{title}\n" * bool(title) + str(result), flush=True)
        done.append(result)
    if values.output is not None:
        results.write_tables(values.output, done, labels)
    return int(any({"failed", "missing"} & set(x.table["status"]) for x in done))


def _grid(sweeps: list[str], given: JsonObject) -> list[dict[str, str]]:
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, listed = sweep.partition("=")
        name, choices = name.strip().replace("-", "_"), [x.strip() for x in listed.split(",")]
        if not all(choices):
            raise InputError(f"--sweep must be like max_num_seqs=64,256, not {show(sweep)}")
        if name in ("model", "workload"):
            raise InputError(f"{name} cannot be swept; run the command once for each")
        if name in axes or name in given:
            raise InputError(f"{name} is swept and also given another way")
        axes[name] = choices
    if (runs := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"the sweep has {runs} runs; the limit is {MOST_RUNS}")
    return [dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())]


def _simulated(model: str, workload: Workload, arms: list[JsonObject]) -> Iterator[Results]:
    """A bad arm is refused before the first one runs. An option need not matter in every arm."""
    needed = {name for arm in arms for name in arm.keys() - without_effect(arm).keys()}
    arms = [
        {k: x for k, x in arm.items() if k not in needed & without_effect(arm).keys()}
        for arm in arms
    ]
    return map(api.run, [api.prepare(model, workload, **x) for x in arms])


def _measured(model: str, workload: Workload, arms: list[JsonObject]) -> Iterator[Results]:
    for name in arms[0].keys() & declared(SimulationOptions).keys():
        raise InputError(f"--{name} has no effect with --real")
    loads = [take(TrafficOptions, arm) for arm in arms]
    for arm in arms:
        options.parse(arm)
    for arm, load in zip(arms, loads, strict=True):
        with Engine(model, skip_tokenizer_init=True, **arm) as engine:
            engine.warm_up()
            result = run_on_engine.measure(engine, workload, load)
        yield dataclasses.replace(result, shadow=engine.shadow_report if "shadow" in arm else None)
