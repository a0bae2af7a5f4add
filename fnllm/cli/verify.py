"""usage: fnllm verify --model M [--json]

Runs requests alone, then under each disturbance that the engine has, and prints for each whether it
happened and the verdict. Only `identical` passes, and only if the disturbance happened. Unless they
are given, the engine's sizes are small ones under which every disturbance can be brought about.
"""

import dataclasses
import json
import os
import sys

from absl import flags

from fnllm.analysis import verify
from fnllm.cli import fields
from fnllm.engine.options import Options
from fnllm.errors import InputError

SUMMARY = "Check that a model's outputs are exact on this machine."


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder of safetensors.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object at the end.", values)
    fields.define(values, Options, only=verify.OPTIONS)
    flags.DEFINE_alias("block_size", "page_size", values)


def run(values: flags.FlagValues) -> int:
    if values.model is None:
        raise InputError("--model is required")
    # A prefill worker will need its share of a GPU, beside this process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    outcomes = []
    for outcome in verify.verify(values.model, **fields.read(values, Options)):
        outcomes.append(outcome)
        print(_line(outcome), file=sys.stderr if values.json else sys.stdout, flush=True)
    passed, failed = (sum(x.ok is ok for x in outcomes) for ok in (True, False))
    report = {"ok": not failed, "disturbances": list(map(dataclasses.asdict, outcomes))}
    print(json.dumps(report) if values.json else f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _line(x: verify.Outcome) -> str:
    if x.ok is None:
        return f"{x.disturbance:36}{x.verdict}: {x.reason}"
    happened = "happened" if x.happened else "did not happen"
    notes = [f"{label}: {count}" for label, count in x.evidence.items()]
    if x.differing:
        where = x.reason if x.position is None else f"at token {x.position}"
        notes.append(f"requests that differ: {x.differing}, first {x.request} ({where})")
    elif not x.happened:
        notes.append("sizes that were given as flags may rule it out")
    return f"{x.disturbance:36}{happened:16}{x.verdict:12}{'; '.join(notes)}"
