import math
import random

import jax
import numpy as np
import pytest

from fnllm.divergence import NO_CANDIDATE, Limits, ScoredOutput, VerdictKind, judge
from tests.outputs import CASES, PASSING, THREE_WAY, TIE


def arm(steps, greedy=True, width=6):
    """Padded with values that would change the verdict if they were read."""
    tokens, logprobs = np.full(width, 20, np.int32), np.full(width, np.nan, np.float32)
    ids, tops = np.full((width, 3), NO_CANDIDATE, np.int32), np.zeros((width, 3), np.float32)
    for i, (token, top) in enumerate(steps):
        tokens[i], logprobs[i] = token, top[token]
        ids[i, : len(top)], tops[i, : len(top)] = list(top), list(top.values())
    return ScoredOutput(np.int32(len(steps)), tokens, logprobs, np.full(width, greedy), ids, tops)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def kinds(verdict):
    return [VerdictKind(kind).name.lower() for kind in verdict.kind.tolist()]


@pytest.mark.parametrize(
    "run", [judge, jax.jit(judge), jax.jit(jax.vmap(judge))], ids=["numpy", "jit", "vmap"]
)
def test_the_table(run):
    a, b, expected, positions = zip(*CASES.values(), strict=True)
    a, b = stack(map(arm, a)), stack(map(arm, b))
    for verdict in run(a, b), run(b, a):
        assert dict(zip(CASES, kinds(verdict), strict=True)) == dict(
            zip(CASES, expected, strict=True)
        )
        assert verdict.position.tolist() == [-1 if x is None else x for x in positions]
        assert verdict.ok.tolist() == [kind in PASSING for kind in expected]


def test_limits_can_be_mapped_over():
    limits = stack([Limits(), Limits(top=3), Limits(top=3, tolerance=0.1), Limits(top=4)])
    verdict = jax.jit(jax.vmap(judge, (None, None, 0)))(*map(arm, THREE_WAY), limits)
    assert kinds(verdict) == ["outside_top", "near_tie", "confident", "too_few_candidates"]
    assert verdict.gaps.tolist() == [[0.125, 0.125]] * 4


def test_arms_may_differ_in_width():
    verdict = judge(arm(TIE[0], width=3), arm(TIE[1], width=9))
    assert (verdict.kind, verdict.shared, verdict.exact) == (VerdictKind.NEAR_TIE, 2, 2)


def by_the_rules(a, b, greedy, tolerance, max_drift, top):
    def bits(steps):
        return [(token, np.float32(listed[token]).tobytes()) for token, listed in steps]

    if bits(a) == bits(b):
        return "identical"
    for (ours, x), (theirs, y) in zip(a, b, strict=False):
        if ours == theirs:
            if not math.isfinite(x[ours] - y[ours]) or abs(x[ours] - y[ours]) > max_drift:
                return "drift"
        elif not greedy:
            return "sampled"
        elif min(len(x), len(y)) < top:
            return "too_few_candidates"
        elif not all({ours, theirs} <= set(list(listed)[:top]) for listed in (x, y)):
            return "outside_top"
        else:
            near = all(abs(listed[ours] - listed[theirs]) <= tolerance for listed in (x, y))
            return "near_tie" if near else "confident"
    return "close" if len(a) == len(b) else "early_stop"


def draw_case(rng):
    def step():
        ids = rng.sample(range(3), rng.choice([1, 2, 3, 3, 3]))
        values = sorted((-rng.randrange(8) / 8 for _ in ids), reverse=True)
        values[0] = rng.choice([math.nan, -math.inf, -0.0, *values[:1] * 20])
        return ids[0], dict(zip(ids, values, strict=True))

    a = [step() for _ in range(rng.randrange(6))]
    b = [x if rng.random() < 0.6 else step() for x in a] + [step()] * (rng.random() < 0.1)
    limits = Limits(rng.choice([0.25, 0.5]), rng.choice([0.0, 0.25, math.inf]), rng.choice([2, 3]))
    return a, b, rng.random() < 0.9, limits


@pytest.mark.parametrize("run", [judge, jax.jit(judge)], ids=["numpy", "jit"])
def test_random_pairs_follow_the_rules(run):
    rng = random.Random(0)
    cases = [draw_case(rng) for _ in range(1500)]
    expected = [by_the_rules(a, b, greedy, *limits) for a, b, greedy, limits in cases]
    verdict = run(*stack([(arm(a), arm(b, greedy), limits) for a, b, greedy, limits in cases]))
    assert kinds(verdict) == expected
    assert verdict.ok.tolist() == [kind in PASSING for kind in expected]
    assert len(set(expected)) == len(VerdictKind)
