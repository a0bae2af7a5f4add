"""The verdict on one pair of outputs, with what explains it."""

import dataclasses
import math

from fnllm import divergence
from fnllm.divergence import Limits, Verdict, VerdictKind
from fnllm.fields import boolean, integer, number
from fnllm.tools.compare.outputs import Candidates, ComparedOutput, Token, to_scored_output
from fnllm.validation import option, options_dataclass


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
    limits = Limits(thresholds.tolerance, thresholds.max_drift, thresholds.top)
    verdict = divergence.judge(to_scored_output(a, numbers), to_scored_output(b, numbers), limits)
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
