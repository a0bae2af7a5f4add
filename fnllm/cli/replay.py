"""usage: fnllm replay FOLDER [--with_model] [--policy P] [--shadow P] [--json]
       fnllm replay FOLDER --explain REQUEST_ID [--index N] [--json]

Runs the scheduler again on a trace, without the model, and checks every decision or names the first
that differs. Scheduling flags replace the recorded options. The exit status is 1 for a difference.
"""

import dataclasses
import json

from absl import flags

from fnllm.cli import option_flags
from fnllm.config.options import SHADOW, EngineOptions
from fnllm.errors import InputError
from fnllm.tools.replay import api
from fnllm.tracing import explain

OPERANDS = ("FOLDER",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("with_model", False, "Compute the tokens and logprobs again too.", values)
    flags.DEFINE_string("model", None, "Where that model is, if it has moved.", values)
    flags.DEFINE_string("explain", None, "Say where this request waited, and why.", values)
    flags.DEFINE_integer("index", None, "Which of its n choices: 0.", 0, None, values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)
    option_flags.define(values, EngineOptions, only=api.CHANGEABLE + SHADOW, defaults=False)


def run(values: flags.FlagValues, folder: str) -> int:
    changes = option_flags.read(values, EngineOptions)
    if values.explain is not None:
        for name in *changes, "with_model", "model":
            if values[name].present:
                raise InputError(f"--{name} has no effect with --explain")
        explanation = explain.explain(folder, values.explain, values.index or 0)
        print(json.dumps(dataclasses.asdict(explanation)) if values.json else explanation)
        return 0
    if values.index is not None:
        raise InputError("--index has no effect without --explain")
    replay = api.replay(folder, with_model=values.with_model, model=values.model, **changes)
    print(json.dumps(replay.to_dict()) if values.json else replay)
    return 0 if replay.ok else 1
