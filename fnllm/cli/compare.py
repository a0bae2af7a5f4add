"""usage: fnllm compare A B [--baseline C D] [--identical] [--model M] [--json]

A and B are saved runs of the same requests: the output of `fnllm generate`, or OpenAI-style
completion or chat responses with logprobs. Rows pair by id. Each pair is judged up to its first
differing token, which passes only as a near tie; that takes greedy runs with two top logprobs.

The exit status is 0 if every row passes, 1 if one fails, and 2 if one cannot be judged.
"""

import functools
import itertools
import json
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from absl import flags

from fnllm.cli import option_flags
from fnllm.cli.saved_runs import Pair, Vocabulary, read_pairs
from fnllm.errors import InputError
from fnllm.tools.compare import comparison
from fnllm.tools.compare.comparison import Comparison, Report, Thresholds
from fnllm.tools.compare.outputs import ComparedOutput, Token
from fnllm.validation import JsonObject

OPERANDS = "A", "B"

CONTEXT_TOKENS = 12
CONTEXT_CHARACTERS = 48
CANDIDATES = 5  # In text, unless `top` is more. JSON has them all.


def define(values: flags.FlagValues) -> None:
    option_flags.define(values, Thresholds)
    baseline = "Two clean runs, which set the thresholds not given."
    option_flags.define_pair(values, "baseline", baseline)
    flags.DEFINE_string("model", None, "Whose tokenizer turns token ids into text.", values)
    flags.DEFINE_bool("json", False, "Print the report as JSON.", values)


def run(values: flags.FlagValues, a: str, b: str) -> int:
    if values.baseline is not None and len(values.baseline) != 2:
        raise InputError("--baseline takes two files, as in --baseline C D")
    vocabulary = Vocabulary(values.model)
    read = functools.partial(read_pairs, vocabulary=vocabulary)
    baseline = values.baseline and functools.partial(_judge, read(*values.baseline))
    thresholds = comparison.resolve_thresholds(option_flags.read(values, Thresholds), baseline)
    pairs = read(a, b)
    judged = _judge(pairs, thresholds)
    summary = comparison.summarise(list(judged.values()), thresholds)

    data = as_data(summary, pairs, vocabulary)
    lines = [as_json(data)] if values.json else as_lines(data)
    print_lines(lines, sys.stdout)
    comparison.require_judged(judged)  # Last, so that one such row does not hide the others.
    return 0 if summary.ok else 1


def _judge(pairs: list[Pair], thresholds: Thresholds) -> dict[str, Comparison]:
    return {_row_name(x.id, x.choice): x.judge(thresholds) for x in pairs}


def as_data(report: Report, pairs: list[Pair], vocabulary: Vocabulary) -> JsonObject:
    """What `--json` prints, and what the text is made from."""
    rows = [_row(*both, vocabulary) for both in zip(pairs, report.rows, strict=True)]
    return vars(report) | {"thresholds": vars(report.thresholds), "rows": rows}


def _row(pair: Pair, judged: Comparison, vocabulary: Vocabulary) -> JsonObject:
    names = "kind", "ok", "position", "compared", "drift", "reason"
    row = {"id": pair.id, "index": pair.choice} | {name: getattr(judged, name) for name in names}
    if (at := judged.position) is None:
        return row | {"before": None, "arms": None}

    def token(token: Token, logprob: float) -> JsonObject:
        id = token if isinstance(token, int) else None
        return {"id": id, "text": vocabulary.text([token]), "logprob": logprob}

    [a], [b] = pair.a, pair.b
    before, *after = _context(a, b, at, vocabulary)
    arms = [
        {
            "token": token(x.tokens[at], x.logprobs[at]) if at < len(x.tokens) else None,
            "after": after[i],
            "gap": judged.gaps[i],
            "candidates": [token(*candidate) for candidate in judged.candidates[i]],
        }
        for i, x in enumerate([a, b])
    ]
    return row | {"before": before, "arms": arms}


def _context(a: ComparedOutput, b: ComparedOutput, at: int, vocabulary: Vocabulary) -> list[Any]:
    """What comes before the token `at`, and each arm's text from it on; failing that, the ids."""
    spans = [a.tokens[max(at - CONTEXT_TOKENS, 0) : at]]
    spans += [x.tokens[at : at + CONTEXT_TOKENS] for x in (a, b)]
    if None not in (texts := [vocabulary.text(span) for span in spans]):
        return texts
    if a.text == b.text or a.tokens[at : at + 1] == b.tokens[at : at + 1]:
        # A server may give ids for just those tokens that have no text.
        return [[x if isinstance(x, int) else vocabulary.text([x]) for x in span] for span in spans]
    # With no tokenizer, the texts still show where they part.
    cut = sum(itertools.takewhile(bool, map(operator.eq, a.text, b.text)))
    after = [x.text[cut : cut + CONTEXT_CHARACTERS] for x in (a, b)]
    return [a.text[:cut][-CONTEXT_CHARACTERS:], *after]


def as_json(data: JsonObject) -> str:
    """With null for the numbers that JSON lacks."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def as_lines(data: JsonObject) -> Iterator[str]:
    """Users' text goes through `repr`, so none of it can drive a terminal or fake a line."""
    limits, rows = data["thresholds"], data["rows"]
    for row in rows:
        if row["position"] is not None or not row["ok"]:
            yield from _row_lines(row, max(CANDIDATES, limits["top"]))
            yield ""
    yield "rows: " + ", ".join(f"{number} {kind}" for kind, number in data["counts"].items())
    yield f"tokens compared: {data['tokens_compared']}"
    yield f"tie rate: {data['tie_rate']:.2%} of tokens"
    yield "drift: " + ", ".join(f"{name} {x:.3g}" for name, x in data["drift"].items())
    applied = ", ".join(f"{x} {limits[x]:.3g}" for x in ("tolerance", "max_drift", "top"))
    yield f"thresholds: {applied}" + "; only identical passes" * limits["identical"]
    passed = sum(row["ok"] for row in rows)
    yield f"{'ok' if data['ok'] else 'FAILED'}: {passed} of {len(rows)} rows passed"


def print_lines(lines: Iterable[str], stream: TextIO) -> None:
    """Escapes what the stream's encoding lacks."""
    text, encoding = "\n".join(lines), stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _row_name(id: Any, index: int) -> str:
    return f"row {id!r}" + f", choice {index}" * (index != 0)


def _row_lines(row: JsonObject, most: int) -> Iterator[str]:
    where = "" if row["position"] is None else f" at token {row['position']}"
    verdict = "ok" if row["ok"] else "FAILED"
    yield f"{_row_name(row['id'], row['index'])}: {row['kind']}{where} ({verdict})"
    if row["reason"]:
        yield "  " + "".join(x if x.isprintable() else repr(x)[1:-1] for x in row["reason"])
    if row["arms"]:
        yield f"  before  {row['before']!r}, with drift up to {row['drift']:.3g}"
        for label, arm in zip("AB", row["arms"], strict=True):
            if arm["token"] is None:
                yield f"  {label}       ends here"
                continue
            gap = "" if arm["gap"] is None else f", gap {arm['gap']:.3g}"
            listed = ", ".join(map(_scored, arm["candidates"][:most])) or "none listed"
            yield f"  {label}       {arm['after']!r}"
            yield f"          took {_scored(arm['token'])}{gap}; candidates {listed}"


def _scored(token: JsonObject) -> str:
    label = f"#{token['id']}" if token["text"] is None else repr(token["text"])
    return f"{label} {token['logprob']:.4g}"
