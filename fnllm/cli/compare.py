"""usage: fnllm compare A B [--baseline C D] [--identical] [--model M] [--json]

A and B are saved runs of the same requests: the output of `fnllm generate`, or OpenAI-style
completion or chat responses with logprobs. Rows pair by id. Each pair is judged up to its first
differing token, which passes only as a near tie; that takes greedy runs with two top logprobs.

The exit status is 0 if every row passes, 1 if one fails, and 2 if one cannot be judged.
"""

import functools
import sys
from pathlib import Path

from absl import flags

from fnllm.cli import compare_files, compare_output, compare_pairs, option_flags
from fnllm.cli.compare_output import row_name
from fnllm.cli.compare_pairs import Pair
from fnllm.cli.vocabulary import Vocabulary
from fnllm.errors import InputError
from fnllm.tools.compare import report
from fnllm.tools.compare.comparison import Comparison, Thresholds

OPERANDS = "A", "B"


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
    baseline = values.baseline and functools.partial(_judge, _read(values.baseline, vocabulary))
    thresholds = report.resolve_thresholds(option_flags.read(values, Thresholds), baseline)
    pairs = _read([a, b], vocabulary)
    judged = _judge(pairs, thresholds)
    summary = report.summarise(list(judged.values()), thresholds)

    data = compare_output.as_data(summary, pairs, vocabulary)
    lines = [compare_output.as_json(data)] if values.json else compare_output.as_lines(data)
    compare_output.print_lines(lines, sys.stdout)
    report.require_judged(judged)  # Last, so that one such row does not hide the others.
    return 0 if summary.ok else 1


def _read(paths: list[str], vocabulary: Vocabulary) -> list[Pair]:
    a, b = paths
    runs = compare_files.read(Path(a)), compare_files.read(Path(b))
    if compare_pairs.in_order(*runs) and any(row.id is not None for run in runs for row in run):
        print(f"fnllm: {a} and {b} share no id, so their rows pair in order", file=sys.stderr)
    return [compare_pairs.align(pair, vocabulary) for pair in compare_pairs.pair(*runs)]


def _judge(pairs: list[Pair], thresholds: Thresholds) -> dict[str, Comparison]:
    return {row_name(x.id, x.choice): compare_pairs.judge(x, thresholds) for x in pairs}
