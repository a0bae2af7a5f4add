"""`fnllm.compare`: the judge, for the Engine's completions."""

import functools
from collections.abc import Sequence
from typing import Any, overload

from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.outputs import Completion
from fnllm.tools.compare import outputs, report
from fnllm.tools.compare.comparison import Comparison, Thresholds, judge
from fnllm.tools.compare.report import Report

Completions = Sequence[Completion]


@overload
def compare(
    out: Completion, other: Completion, tolerance: float | None = None, **options: Any
) -> Comparison: ...
@overload
def compare(
    out: Completions, other: Completions, tolerance: float | None = None, **options: Any
) -> Report: ...
def compare(  # type: ignore[misc]
    out: Completion | Completions,
    other: Completion | Completions,
    tolerance: float | None = None,
    *,
    max_drift: float | None = None,
    top: int | None = None,
    identical: bool = False,
    baseline: tuple[Completions, Completions] | None = None,
) -> Comparison | Report:
    """Judges two completions of one prompt, or two lists of them pair by pair.

    Args:
      tolerance: The widest gap between the two tokens of a near tie: 0.5 nats.
      max_drift: How far the logprob of a shared token may move: 0.25 nats.
      top: Both tokens of a near tie must be among this many of each arm's likeliest: 2.
      identical: Pass only the same tokens and logprob bits. That takes no tie rule, so outputs
        that the rule cannot judge fail with the kind "different" instead of raising.
      baseline: Two runs known to be clean, which set `tolerance` and `max_drift` unless given.

    Raises:
      InputError: If a pair cannot be judged, or there is nothing to compare.
    """
    options = {"tolerance": tolerance, "max_drift": max_drift, "top": top, "identical": identical}
    chosen = {name: value for name, value in options.items() if value is not None}
    if baseline is not None and not (isinstance(baseline, Sequence) and len(baseline) == 2):
        raise InputError(f"baseline must be two lists of Completions, not {show(baseline)}")
    judge_baseline = baseline and functools.partial(_judge_all, *baseline)
    thresholds = report.resolve_thresholds(chosen, judge_baseline)
    rows = _judge_all(out, other, thresholds)
    report.require_judged(rows)
    summary = report.summarise(list(rows.values()), thresholds)
    return summary.rows[0] if isinstance(out, Completion) else summary


def _judge_all(a: Any, b: Any, thresholds: Thresholds) -> dict[str, Comparison]:
    if isinstance(a, Completion) and isinstance(b, Completion):
        return {"pair": judge(_output(a), _output(b), thresholds)}
    for run in a, b:
        if not isinstance(run, Sequence) or not all(isinstance(x, Completion) for x in run):
            raise InputError(f"compare takes two Completions or two lists of them, not {show(run)}")
    if len(a) != len(b):
        raise InputError(f"the lists must be equally long, not of {len(a)} and {len(b)}")
    pairs = enumerate(zip(a, b, strict=True))
    return {f"pair {i}": judge(_output(x), _output(y), thresholds) for i, (x, y) in pairs}


def _output(completion: Completion) -> outputs.ComparedOutput:
    return outputs.from_completion(vars(completion), vars(completion.params))
