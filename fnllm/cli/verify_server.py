"""`fnllm verify --base_url`: its flags, and what it prints."""

import os
import sys
from collections.abc import Iterator

from absl import flags

from fnllm.cli import compare_output, option_flags
from fnllm.cli.batch import rows
from fnllm.cli.compare_output import Data
from fnllm.cli.compare_pairs import Pair
from fnllm.cli.vocabulary import Vocabulary
from fnllm.tools.compare import report
from fnllm.tools.compare.comparison import Thresholds
from fnllm.tools.verify import server_passes, server_requests
from fnllm.tools.verify.http_client import Client

_HAPPENED = {True: "happened", False: "did not happen", None: "not told"}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("base_url", None, "A server to check, as http://HOST:PORT/v1.", values)
    flags.DEFINE_string("api_key", None, "Its key. Default: $OPENAI_API_KEY.", values)
    option_flags.define(values, Thresholds)
    option_flags.define(values, server_requests.ServerCheckOptions)


def given(values: flags.FlagValues) -> list[str]:
    """Those of these flags that were given."""
    key = [] if values.api_key is None else ["api_key"]
    return [
        *key,
        *option_flags.read(values, Thresholds),
        *option_flags.read(values, server_requests.ServerCheckOptions),
    ]


def run(values: flags.FlagValues) -> int:
    thresholds = Thresholds(**option_flags.read(values, Thresholds))
    probing = server_requests.ServerCheckOptions(
        **option_flags.read(values, server_requests.ServerCheckOptions)
    )
    key = os.environ.get("OPENAI_API_KEY") if values.api_key is None else values.api_key
    client = Client(values.base_url, key, probing.timeout)
    model = server_requests.served_model(client) if values.model is None else values.model
    prompts = server_requests.fresh_prompts(probing)

    done = []
    for x in server_passes.run(client, model, prompts, probing, thresholds):
        done.append(x)
        compare_output.write(
            "\n".join(_lines(_as_data(x))), sys.stderr if values.json else sys.stdout
        )
    ok = all(x.ok for x in done)
    data = {"ok": ok, "model": model, "disturbances": list(map(_as_data, done)), "prompts": prompts}
    compare_output.write(
        rows.dumps(compare_output.strict(data)) if values.json else _summary(done), sys.stdout
    )
    for x in done:  # Last, as in `compare`, so that one such row does not hide the others.
        found = zip(x.pairs, x.report.rows if x.report else (), strict=True)
        report.require_judged({f"the {x.name} pass's row {id!r}": row for id, row in found})
    return 0 if ok else 1


def _as_data(x: server_passes.Pass) -> Data:
    pairs = [Pair(id, 0, [cold], [other]) for id, (cold, other) in x.pairs.items()]
    found = x.report and compare_output.as_data(x.report, pairs, Vocabulary(None))
    outcome = {"verdict": x.verdict, "ok": x.ok, "report": found}
    return {"disturbance": x.name, **x.proof._asdict(), **outcome}


def _lines(x: Data) -> Iterator[str]:
    notes = [f"{label}: {count}" for label, count in x["evidence"].items()]
    notes += [x["reason"]] if x["reason"] else []
    yield f"{x['disturbance']:12}{_HAPPENED[x['happened']]:16}{x['verdict']:12}{'; '.join(notes)}"
    if x["report"] and x["report"]["counts"].keys() != {"identical"}:
        yield from (f"    {line}".rstrip() for line in compare_output.as_lines(x["report"]))


def _summary(done: list[server_passes.Pass]) -> str:
    passed = sum(x.ok for x in done)
    untold = " and ".join(x.name for x in done if x.proof.happened is None)
    caveat = f"; the server did not tell whether requests were really {untold}" if untold else ""
    return f"{passed} passed, {len(done) - passed} failed{caveat}"
