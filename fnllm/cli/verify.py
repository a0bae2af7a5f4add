"""usage: fnllm verify --model M [--json]
       fnllm verify --base_url URL [--model NAME] [--identical] [--json]

Runs requests alone, then under each disturbance that the engine has, and prints for each whether it
happened and the verdict. Only `identical` passes, and only if the disturbance happened. Unless they
are given, the engine's sizes are small ones under which every disturbance can be brought about.

With --base_url, it sends fresh prompts to an OpenAI-compatible server one by one, then again for
its cache, then all at once, and judges them as `fnllm compare` does. Near ties pass, unless
--identical is given. The flags from --base_url on are for this, and the engine's are not.
"""

import dataclasses
import json
import os
import sys

from absl import flags

from fnllm.cli import option_flags, verify_server
from fnllm.config.options import EngineOptions
from fnllm.errors import InputError
from fnllm.tools.verify import local

SUMMARY = "Check that a model's outputs are exact, on this machine or a server."


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, a folder, or a server's name for it.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object at the end.", values)
    option_flags.define(values, EngineOptions, only=local.OPTIONS)
    verify_server.define(values)


def run(values: flags.FlagValues) -> int:
    if values.base_url is not None:
        if local := list(option_flags.read(values, EngineOptions)):
            raise InputError(f"--{local[0]} is for a local engine, and cannot go with --base_url")
        return verify_server.run(values)
    if remote := verify_server.given(values):
        raise InputError(f"--{remote[0]} is for a server, and needs --base_url")
    return _run_locally(values)


def _run_locally(values: flags.FlagValues) -> int:
    if values.model is None:
        raise InputError("--model is required, or --base_url for a server")
    # A prefill worker will need its share of a GPU, beside this process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    outcomes = []
    for outcome in local.verify(values.model, **option_flags.read(values, EngineOptions)):
        outcomes.append(outcome)
        print(_line(outcome), file=sys.stderr if values.json else sys.stdout, flush=True)
    passed, failed = (sum(x.ok is ok for x in outcomes) for ok in (True, False))
    report = {"ok": not failed, "disturbances": list(map(dataclasses.asdict, outcomes))}
    print(json.dumps(report) if values.json else f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _line(x: local.Outcome) -> str:
    if x.ok is None:
        return f"{x.disturbance:35} {x.verdict}: {x.reason}"
    happened = "happened" if x.happened else "did not happen"
    notes = [f"{label}: {count}" for label, count in x.evidence.items()]
    if x.differing:
        where = x.reason if x.position is None else f"at token {x.position}"
        notes.append(f"requests that differ: {x.differing}, first {x.request} ({where})")
    elif not x.happened:
        notes.append("sizes that were given as flags may rule it out")
    return f"{x.disturbance:35} {happened:16}{x.verdict:12}{'; '.join(notes)}"
