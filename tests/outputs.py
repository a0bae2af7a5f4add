"""Made-up outputs for the judge. An output is a list of steps: (token, {token: logprob})."""

import math

import fnllm


def sure(token, logprob=-0.125):
    return token, {token: logprob, 99: -4.0, 98: -5.0}


def fork(token, rival, gap):
    return token, {token: -0.75, rival: -0.75 - gap, 98: -9.0}


def of_logits(logits):
    """The greedy step of a distribution, given best first."""
    total = math.log(sum(map(math.exp, logits.values())))
    return next(iter(logits)), {token: logit - total for token, logit in logits.items()}


def completion(steps, finish_reason="length", prompt=(5, 6), text="", **params):
    params = fnllm.SamplingParams(**{"temperature": 0, "logprobs": 3} | params)
    return fnllm.Completion(
        prompt_token_ids=list(prompt),
        token_ids=[token for token, _ in steps],
        text=text,
        logprobs=[top[token] for token, top in steps],
        top_logprobs=[dict(list(top.items())[: params.logprobs]) for _, top in steps],
        finish_reason=finish_reason,
        stop_reason="the logits were not finite" if finish_reason == "error" else None,
        cached_tokens=0,
        seed=0,
        params=params,
        request_id=0,
        prompt_index=0,
        index=0,
    )


EOS, NAN, INF = 2, math.nan, math.inf
START = [sure(10), sure(11)]
TIE = [*START, fork(20, 21, 0.125)], [*START, fork(21, 20, 0.125)]
THREE_WAY = (
    [(20, {20: -1.0, 22: -1.0, 21: -1.125})],
    [(21, {21: -1.0, 20: -1.125, 22: -1.125})],
)

# Two outputs, their kind, and its position.
CASES = {
    "the same bits": (START, START, "identical", None),
    "the same NaN": ([sure(10, NAN)], [sure(10, NAN)], "identical", None),
    "zeros of either sign": ([sure(10, 0.0)], [sure(10, -0.0)], "close", None),
    "one ulp": (START, [sure(10), sure(11, -0.125 - 2**-26)], "close", None),
    "a drift of exactly 0.25": ([sure(10, -0.3)], [sure(10, -0.55)], "close", None),
    "a drift of more": (START, [sure(10), sure(11, -0.376)], "drift", 1),
    "NaN in one arm": (START, [sure(10, NAN), sure(11)], "drift", 0),
    "-inf in both": ([sure(10, -INF), sure(11)], [sure(10, -INF), sure(11, -0.2)], "drift", 0),
    "drift before a near tie": (TIE[0], [sure(10, -0.8), *TIE[1][1:]], "drift", 0),
    "drift before an early stop": (START, [sure(10, -0.8)], "drift", 0),
    "a proper prefix": (START, START[:1], "early_stop", 1),
    "nothing against something": ([], START, "early_stop", 0),
    "a token that one arm lacks": ([fork(20, 21, 0.1)], [fork(21, 22, 0.1)], "outside_top", 0),
    "a three-way tie": (*THREE_WAY, "outside_top", 0),
    "gaps of 0.1 and 3.0": ([fork(20, 21, 0.1)], [fork(21, 20, 3.0)], "confident", 0),
    "a gap just over 0.5": ([fork(20, 21, 0.5)], [fork(21, 20, 0.50001)], "confident", 0),
    "a gap that is not a number": ([fork(20, 21, 0.1)], [fork(21, 20, NAN)], "confident", 0),
    "logits 26.125 and 26.0, swapped": (
        [*START, of_logits({20: 26.125, 21: 26.0, 22: 20.0})],
        [*START, of_logits({21: 26.125, 20: 26.0, 22: 20.0})],
        "near_tie",
        2,
    ),
    "a gap of exactly 0.5": ([fork(20, 21, 0.5)], [fork(21, 20, 0.5)], "near_tie", 0),
    "0.5 and a rounding": ([(20, {20: -0.6, 21: -1.1})], [fork(21, 20, 0)], "near_tie", 0),
    "garbage after a near tie": (
        [*TIE[0], sure(30), sure(31, -7.0)],
        [*TIE[1], sure(30, NAN), sure(32), sure(33, -INF)],
        "near_tie",
        2,
    ),
    "EOS in a near tie": ([fork(EOS, 21, 0.1)], [fork(21, EOS, 0.1), sure(5)], "near_tie", 0),
    "EOS with confidence": ([fork(EOS, 21, 2)], [fork(21, EOS, 0.1), sure(5)], "confident", 0),
}
PASSING = "identical", "close", "near_tie"
