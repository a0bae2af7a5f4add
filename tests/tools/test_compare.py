import dataclasses
import math

import pytest

from fnllm import InputError, compare
from tests import engines
from tests.outputs import CASES, PASSING, START, THREE_WAY, TIE, completion, fork, sure

OUT = completion(START)


def drifted(by):
    return completion([sure(10), sure(11, -0.125 - by)])


@pytest.mark.parametrize(("a", "b", "kind", "position"), CASES.values(), ids=CASES)
def test_the_table(a, b, kind, position):
    found = compare(completion(a), completion(b))
    assert (found.kind, found.position, found.ok) == (kind, position, kind in PASSING)
    assert compare(completion(a), completion(b), identical=True).ok == (kind == "identical")


def test_a_verdict_is_explained():
    found = compare(completion(TIE[0]), completion([sure(10, -0.25), sure(11), fork(21, 20, 3)]))
    assert (found.kind, found.tokens, found.gaps) == ("confident", (20, 21), (0.125, 3))
    assert (found.compared, found.drift, found.drifts) == (3, 0.125, (0.125, 0))
    assert found.candidates[1] == [(21, -0.75), (20, -3.75), (98, -9.0)]


def test_each_threshold_counts():
    assert compare(*map(completion, TIE), 0.1).kind == "confident"
    assert compare(*map(completion, THREE_WAY), top=3).kind == "near_tie"
    assert compare(OUT, drifted(0.125), max_drift=0.1).kind == "drift"
    assert compare(OUT, drifted(math.inf), max_drift=math.inf).kind == "drift"


def test_bits_beyond_float32_count():
    found = compare(OUT, drifted(1e-12), identical=True)
    assert (found.kind, found.ok, found.position) == ("close", False, 1)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"temperature": 0.7}, "sampled"),
        ({"logprobs": 0}, "needs 2 top logprobs"),
        ({"logprobs": 1}, "needs 2 top logprobs"),
        ({"logprobs_mode": "processed_logprobs"}, "raw_logprobs"),
    ],
)
def test_what_the_tie_rule_cannot_judge_is_still_identical_or_not(params, cause):
    a, b = completion(TIE[0]), completion(TIE[1], **params)
    with pytest.raises(InputError, match=cause):
        compare(a, b)
    with pytest.raises(InputError, match="pair 1 cannot be judged"):
        compare([a, b], [a, a])
    found = compare(a, b, identical=True)
    assert (found.kind, found.ok, found.position) == ("different", False, 2)
    assert compare(b, b).kind == "identical"


def test_top_k_of_one_is_greedy():
    assert compare(*(completion(x, temperature=1, top_k=1) for x in TIE)).kind == "near_tie"


def test_a_failed_completion_never_passes():
    failed = completion(START, "error")
    found = compare(failed, failed, identical=True)
    assert (found.kind, found.ok) == ("error", False)
    assert "not finite" in found.reason


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((OUT, completion(START, prompt=[7])), {"identical": True}, "prompts differ"),
        ((OUT, dataclasses.replace(OUT, logprobs=[])), {}, "lacks logprobs"),
        ((completion([]), completion([])), {}, "no tokens"),
        (([], []), {}, "no tokens"),
        (([OUT], [OUT, OUT]), {}, "equally long"),
        ((OUT, [OUT]), {}, "two Completions"),
        ((OUT, OUT), {"tolerance": math.nan}, "tolerance must be"),
        ((OUT, OUT), {"top": 1}, "top must be"),
        ((OUT, OUT), {"baseline": [OUT]}, "baseline must be"),
        ((OUT, OUT), {"baseline": [[completion(x)] for x in THREE_WAY]}, "raise top"),
        ((OUT, OUT), {"baseline": ([], [])}, "share no token"),
        ((OUT, OUT), {"baseline": ([OUT], [completion(START[:1])])}, "pair 0 is early_stop"),
        ((OUT, OUT), {"baseline": ([OUT], [drifted(math.nan)])}, "not clean"),
        ((OUT, OUT), {"baseline": ([OUT], [OUT]), "identical": True}, "nothing to set"),
    ],
)
def test_bad_input_is_an_error(arguments, options, cause):
    with pytest.raises(InputError, match=cause):
        compare(*arguments, **options)


def test_lists_give_a_report():
    a, b = [OUT, OUT, completion(TIE[0])], [OUT, drifted(0.125), completion(TIE[1])]
    report = compare(a, b)
    assert (report.ok, report.tokens_compared, report.tie_rate) == (True, 7, 1 / 7)
    assert report.counts == {"identical": 1, "close": 1, "near_tie": 1}
    assert report.drift == {"median": 0, "p90": 0.125, "p99": 0.125, "max": 0.125}
    worse = compare([*a, OUT], [*b, drifted(math.nan)])
    assert (worse.ok, worse.rows[3].kind, worse.drift["max"]) == (False, "drift", math.inf)


def test_a_baseline_sets_the_thresholds_that_are_not_given():
    quiet, noisy = ([OUT], [drifted(1 / 64)]), ([OUT], [drifted(0.5)])
    report = compare([OUT], [drifted(0.125)], baseline=quiet)
    assert not report.ok
    assert (report.thresholds.max_drift, report.thresholds.tolerance) == (1 / 32, 1 / 16)
    assert compare(OUT, drifted(0.125), baseline=quiet, max_drift=0.2).ok
    assert compare(OUT, drifted(0.75), baseline=noisy).ok
    ties = [completion(TIE[0])], [completion(TIE[1])]
    assert compare(*ties, baseline=ties).thresholds.tolerance == 0.25


def test_new_lengths_compile_nothing():
    outs = [completion([sure(10)] * length) for length in range(1, 20)]
    with engines.Compilations() as compiled:
        assert compare(outs, outs[::-1]).counts == {"early_stop": 18, "identical": 1}
    assert compiled.count == 0
