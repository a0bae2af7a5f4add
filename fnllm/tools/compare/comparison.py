"""`fnllm.compare`: the verdict on each pair of outputs and on a run, and their thresholds."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from fnllm import divergence
from fnllm.divergence import Limits, Verdict, VerdictKind
from fnllm.errors import InputError
from fnllm.option_models import option, options_dataclass
from fnllm.outputs import Completion
from fnllm.tools.compare import outputs
from fnllm.tools.compare.outputs import Candidates, ComparedOutput, Token
from fnllm.validation import boolean, integer, number, show

MARGIN = 2  # Another clean run will go somewhat beyond the worst that the baseline happened to see.
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}

Completions = Sequence[Completion]


@options_dataclass
class Thresholds:
    tolerance: float = option(
        Limits().tolerance, number(0, math.inf), "The widest gap of a near tie, in nats."
    )
    max_drift: float = option(
        Limits().max_drift, number(0, math.inf), "How far a shared token's logprob may move."
    )
    top: int = option(Limits().top, integer(2), "Both tokens of a tie must be among this many.")
    identical: bool = option(False, boolean, "Pass only the same tokens and logprob bits.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """How two outputs differ. docs/exactness.md lists the kinds.

    Attributes:
      position: The first token that drifts too far or differs; with `identical=True`, the first
        whose bits differ. None if there is none.
      compared: The shared tokens, and the first differing one.
      drift: The largest of `drifts`.
      drifts: For each shared token, how far apart its logprobs are; inf if one is not finite.
      tokens: Each arm's token at `position`, or None where it has ended.
      candidates: Each arm's likeliest tokens there with their logprobs, best first.
      gaps: How far apart each arm has those two tokens, where they differ and it lists both.
      reason: Why the rules did not apply, where they did not.
    """

    kind: str
    ok: bool = False
    position: int | None = None
    compared: int = 0
    drift: float = 0.0
    drifts: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    tokens: tuple[Token | None, ...] = (None, None)
    candidates: tuple[Candidates, ...] = ((), ())
    gaps: tuple[float | None, ...] = (None, None)
    reason: str | None = None


def judge(a: ComparedOutput, b: ComparedOutput, thresholds: Thresholds) -> Comparison:
    """Never raises: a pair that cannot be judged has the kind "unjudged", and a reason."""
    for name, output in ("A", a), ("B", b):
        if output.error is not None:
            return Comparison(kind="error", reason=f"{name} failed: {output.error}")
        if not len(output.tokens) == len(output.logprobs) == len(output.candidates):
            return Comparison(kind="unjudged", reason=f"{name} lacks logprobs for each token")
    if None not in (a.prompt, b.prompt) and a.prompt != b.prompt:
        return Comparison(kind="unjudged", reason="the prompts differ")
    numbers: dict[Token, int] = {}
    scored = outputs.to_scored_output(a, numbers), outputs.to_scored_output(b, numbers)
    limits = Limits(thresholds.tolerance, thresholds.max_drift, thresholds.top)
    verdict = divergence.judge(*scored, limits)
    comparison = _explain(a, b, verdict, thresholds.identical)
    if reason := _why_unjudged(VerdictKind(int(verdict.kind)), a.raw and b.raw, thresholds.top):
        # That they are not identical is certain, even where the rules can say no more.
        kind = "different" if thresholds.identical else "unjudged"
        return dataclasses.replace(comparison, kind=kind, ok=False, reason=reason)
    return comparison


def _why_unjudged(kind: VerdictKind, raw: bool, top: int) -> str | None:
    if kind != VerdictKind.IDENTICAL and not raw:
        return "the outputs differ, and the rules need raw_logprobs, not processed_logprobs"
    if kind == VerdictKind.SAMPLED:
        return "sampled outputs differ, and the tie rule is for runs at temperature 0"
    if kind == VerdictKind.TOO_FEW_CANDIDATES:
        return f"the tokens differ, and the tie rule needs {top} top logprobs"
    return None


def _explain(a: ComparedOutput, b: ComparedOutput, verdict: Verdict, identical: bool) -> Comparison:
    kind, shared = VerdictKind(int(verdict.kind)), int(verdict.shared)
    not_as_demanded = identical and kind != VerdictKind.IDENTICAL
    at = int(verdict.exact if not_as_demanded else verdict.position)
    forked = shared < min(len(a.tokens), len(b.tokens))
    # The same NaN in both arms is identical, so it has not drifted.
    drifts = (
        (0.0,) * shared if kind == VerdictKind.IDENTICAL else tuple(verdict.drift[:shared].tolist())
    )
    gaps = verdict.gaps.tolist() if forked and at == shared else [math.nan] * 2
    return Comparison(
        kind=kind.name.lower(),
        ok=bool(verdict.ok) and not not_as_demanded,
        position=None if at < 0 else at,
        compared=shared + forked,
        drift=max(drifts, default=0.0),
        drifts=drifts,
        tokens=tuple(x.tokens[at] if 0 <= at < len(x.tokens) else None for x in (a, b)),
        candidates=tuple(x.candidates[at] if 0 <= at < len(x.tokens) else () for x in (a, b)),
        gaps=tuple(None if math.isnan(gap) else gap for gap in gaps),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """How two runs differ.

    Attributes:
      ok: Whether every row passed.
      counts: The rows of each kind that occurred.
      tokens_compared: The shared tokens, and each row's first differing one.
      tie_rate: Near ties per token compared.
      drift: The "median", "p90", "p99" and "max" over all shared tokens, in nats.
      thresholds: Those that were applied.
      rows: A `Comparison` for each pair, in order.
    """

    ok: bool
    counts: dict[str, int]
    tokens_compared: int
    tie_rate: float
    drift: dict[str, float]
    thresholds: Thresholds
    rows: Sequence[Comparison] = dataclasses.field(repr=False)


# Judges a run under the given thresholds. The keys name its rows in messages.
Run = Callable[[Thresholds], Mapping[str, Comparison]]


def summarise(rows: Sequence[Comparison], thresholds: Thresholds) -> Report:
    ok, compared = all(row.ok for row in rows), sum(row.compared for row in rows)
    if ok and not compared:
        raise InputError("there are no tokens to compare")
    counts = collections.Counter(row.kind for row in rows)
    drifts = [drift for row in rows for drift in row.drifts] or [0.0]
    # Interpolating would turn an infinite drift into NaN.
    spread = np.quantile(drifts, list(_QUANTILES.values()), method="inverted_cdf")
    return Report(
        ok=ok,
        counts=dict(counts.most_common()),
        tokens_compared=compared,
        tie_rate=counts["near_tie"] / max(compared, 1),
        drift=dict(zip(_QUANTILES, spread.tolist(), strict=True)),
        thresholds=thresholds,
        rows=rows,
    )


def require_judged(rows: Mapping[str, Comparison]) -> None:
    if names := [name for name, row in rows.items() if row.kind == "unjudged"]:
        others = f" (nor can {len(names) - 1} more)" * (len(names) > 1)
        raise InputError(f"{names[0]} cannot be judged{others}: {rows[names[0]].reason}")


def resolve_thresholds(given: Mapping[str, Any], baseline: Run | None) -> Thresholds:
    """The thresholds that were given; the rest from the baseline, or else the defaults."""
    thresholds = Thresholds(**given)
    if baseline is None:
        return thresholds
    if thresholds.identical or given.keys() >= {"tolerance", "max_drift"}:
        raise InputError("a baseline has nothing to set with identical, or with both thresholds")
    rows = baseline(Thresholds(tolerance=math.inf, max_drift=math.inf, top=thresholds.top))
    for name, row in rows.items():
        if not row.ok:
            why = f": {row.reason}" if row.reason else ""
            why += "; if that is a three-way tie, raise top" * (row.kind == "outside_top")
            raise InputError(f"the baseline is not clean, since its {name} is {row.kind}{why}")
    if not any(row.drifts for row in rows.values()):
        raise InputError("the baseline's runs share no token, so they show nothing about drift")
    drift = max(row.drift for row in rows.values())
    gap = max(gap or 0.0 for row in rows.values() for gap in row.gaps)
    # Ties are too rare to bound the gap alone. Two tokens that each drift can close twice as much.
    learnt = {"max_drift": MARGIN * drift, "tolerance": MARGIN * max(gap, 2 * drift)}
    return Thresholds(**{**learnt, **given})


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
    thresholds = resolve_thresholds(chosen, judge_baseline)
    rows = _judge_all(out, other, thresholds)
    require_judged(rows)
    summary = summarise(list(rows.values()), thresholds)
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


def _output(completion: Completion) -> ComparedOutput:
    return outputs.from_completion(vars(completion), vars(completion.params))
