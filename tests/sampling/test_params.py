import numpy as np
import pytest

from fnllm import InputError, SamplingParams
from fnllm.sampling import request_checks, tensors


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", True),
        ("min_tokens", 11),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_k", 0.5),
        ("top_k", -2),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", {"x": 1}),
        ("logit_bias", dict.fromkeys(range(301), 1)),
        ("seed", 2**64),
        ("n", 0),
        ("stop", ""),
        ("stop", [1]),
        ("stop_token_ids", 5),
        ("stop_token_ids", [-1]),
        ("ignore_eos", 1),
        ("logprobs", 21),
        ("logprobs_mode", "logits"),
    ],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(InputError, match=field):
        SamplingParams(**{"max_tokens": 10, field: value})


def test_values_take_one_form():
    given = SamplingParams(stop="x", logit_bias={"5": 1}, seed=np.int64(3), n=None, top_p=1)
    assert given == SamplingParams(stop=("x",), logit_bias={5: 1.0}, seed=3, n=1, top_p=1.0)
    assert type(given.seed) is int


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.1},
        {"logprobs": 1},
        {"min_tokens": 1},
        {"logit_bias": {1: 1}},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"repetition_penalty": 2},
        {"logprobs_mode": "processed_logprobs"},
    ],
)
def test_each_option_that_the_quick_sampler_lacks_rules_it_out(option):
    assert tensors.is_simple_greedy(SamplingParams(temperature=0, top_k=5))
    assert not tensors.is_simple_greedy(SamplingParams(**{"temperature": 0} | option))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "ids", [[128_000, np.uint16(5)], list(np.uint16([50_000, 40_000])), (7, 0, 1), range(3)]
)
def test_token_ids_of_any_integer_type_become_python_integers(ids):
    checked = request_checks.token_ids("prompt", ids, vocab_size=150_000, longest=8)
    assert checked == list(ids) and {type(x) for x in checked} == {int}
