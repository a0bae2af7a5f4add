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
from collections.abc import Iterator

from absl import flags

from fnllm.cli import compare, option_flags
from fnllm.cli.saved_runs import Pair, Vocabulary
from fnllm.config.options import EngineOptions
from fnllm.errors import InputError
from fnllm.tools.compare import comparison
from fnllm.tools.compare.comparison import Thresholds
from fnllm.tools.verify import local, server_check
from fnllm.tools.verify.http_client import Client
from fnllm.tools.verify.server_check import ServerCheckOptions
from fnllm.validation import JsonObject

_HAPPENED = {True: "happened", False: "did not happen", None: "not told"}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, a folder, or a server's name for it.", values)
    flags.DEFINE_bool("json", False, "Print one JSON object at the end.", values)
    option_flags.define(values, EngineOptions, only=local.OPTIONS)
    flags.DEFINE_string("base_url", None, "A server to check, as http://HOST:PORT/v1.", values)
    flags.DEFINE_string("api_key", None, "Its key. Default: $OPENAI_API_KEY.", values)
    option_flags.define(values, Thresholds)
    option_flags.define(values, ServerCheckOptions)


def run(values: flags.FlagValues) -> int:
    engine_options = option_flags.read(values, EngineOptions)
    thresholds = option_flags.read(values, Thresholds)
    checks = option_flags.read(values, ServerCheckOptions)
    if values.base_url is not None:
        for name in engine_options:
            raise InputError(f"--{name} is for a local engine, and cannot go with --base_url")
        return _verify_server(values, Thresholds(**thresholds), ServerCheckOptions(**checks))
    for name in "api_key", *thresholds, *checks:
        if values[name].present:
            raise InputError(f"--{name} is for a server, and needs --base_url")
    return _verify_locally(values, engine_options)


def _verify_locally(values: flags.FlagValues, engine_options: JsonObject) -> int:
    if values.model is None:
        raise InputError("--model is required, or --base_url for a server")
    # A prefill worker will need its share of a GPU, beside this process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    outcomes = []
    for outcome in local.verify(values.model, **engine_options):
        outcomes.append(outcome)
        print(_outcome_line(outcome), file=sys.stderr if values.json else sys.stdout, flush=True)
    passed, failed = (sum(x.ok is ok for x in outcomes) for ok in (True, False))
    data = {"ok": not failed, "disturbances": list(map(dataclasses.asdict, outcomes))}
    print(json.dumps(data) if values.json else f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _outcome_line(outcome: local.Outcome) -> str:
    name, verdict = outcome.disturbance, outcome.verdict
    if outcome.ok is None:
        return f"{name:35} {verdict}: {outcome.reason}"
    notes = [f"{label}: {count}" for label, count in outcome.evidence.items()]
    if outcome.differing:
        where = outcome.reason if outcome.position is None else f"at token {outcome.position}"
        first = f"{outcome.request} ({where})"
        notes.append(f"requests that differ: {outcome.differing}, first {first}")
    elif not outcome.happened:
        notes.append("sizes that were given as flags may rule it out")
    return f"{name:35} {_HAPPENED[outcome.happened]:16}{verdict:12}{'; '.join(notes)}"


def _verify_server(values: flags.FlagValues, limits: Thresholds, checks: ServerCheckOptions) -> int:
    key = os.environ.get("OPENAI_API_KEY") if values.api_key is None else values.api_key
    client = Client(values.base_url, key, checks.timeout)
    model = server_check.served_model(client) if values.model is None else values.model
    prompts = server_check.fresh_prompts(checks)

    passes, progress = [], sys.stderr if values.json else sys.stdout
    for finished in server_check.run(client, model, prompts, checks, limits):
        passes.append(finished)
        compare.print_lines(_pass_lines(_pass_data(finished)), progress)
    ok, disturbances = all(x.ok for x in passes), list(map(_pass_data, passes))
    data = {"ok": ok, "model": model, "disturbances": disturbances, "prompts": prompts}
    print(compare.as_json(data) if values.json else _summary(passes), flush=True)
    for x in passes:  # Last, as in `compare`, so that one such row does not hide the others.
        rows = zip(x.pairs, x.report.rows if x.report else (), strict=True)
        comparison.require_judged({f"the {x.name} pass's row {id!r}": row for id, row in rows})
    return 0 if ok else 1


def _pass_data(finished: server_check.Pass) -> JsonObject:
    pairs = [Pair(id, 0, [cold], [other]) for id, (cold, other) in finished.pairs.items()]
    details = finished.report and compare.as_data(finished.report, pairs, Vocabulary(None))
    outcome = {"verdict": finished.verdict, "ok": finished.ok, "report": details}
    return {"disturbance": finished.name, **finished.proof._asdict(), **outcome}


def _pass_lines(data: JsonObject) -> Iterator[str]:
    notes = [f"{label}: {count}" for label, count in data["evidence"].items()]
    notes += [data["reason"]] if data["reason"] else []
    happened, details = _HAPPENED[data["happened"]], data["report"]
    yield f"{data['disturbance']:12}{happened:16}{data['verdict']:12}{'; '.join(notes)}"
    if details and details["counts"].keys() != {"identical"}:
        yield from (f"    {line}".rstrip() for line in compare.as_lines(details))


def _summary(passes: list[server_check.Pass]) -> str:
    passed = sum(x.ok for x in passes)
    untold = " and ".join(x.name for x in passes if x.proof.happened is None)
    caveat = f"; the server did not tell whether requests were really {untold}" if untold else ""
    return f"{passed} passed, {len(passes) - passed} failed{caveat}"
