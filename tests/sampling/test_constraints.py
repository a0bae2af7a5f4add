import dataclasses
import functools
import json
import time

import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm.sampling.constraints import MAX_CONSTRAINT_BYTES
from fnllm.sampling.logits_processors import Masks, blank_masks, mask_processor


def constrained(constraint, **more):
    return fnllm.SamplingParams(structured_outputs=constraint, **more)


def nested(levels, times):
    return functools.reduce(lambda x, _: {"anyOf": [x] * times}, range(levels), {})


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "integer"}},
        {"json": '{"type": "integer"}'},
        {"json": {}},
        {"json_object": True},
        {"regex": "é" * (MAX_CONSTRAINT_BYTES // 2)},
        {"choice": ["a", ""]},
        {"grammar": 'start: "a"'},
    ],
)
def test_a_constraint_is_kept_as_given_and_survives_json(constraint):
    params = constrained(constraint)
    assert params.structured_outputs == constraint
    assert fnllm.SamplingParams(**json.loads(json.dumps(dataclasses.asdict(params)))) == params


def test_a_schema_is_copied_once():
    schema = {"enum": [1]}
    params = constrained({"json": schema})
    schema["enum"].append(2)
    assert params.structured_outputs == {"json": {"enum": [1]}}
    assert dataclasses.replace(params, seed=1).structured_outputs is params.structured_outputs


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ("a+", "exactly one of json, json_object, regex, choice, grammar"),
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"xml": "a"}, "exactly one of"),
        ({"json": "{"}, "json is not JSON"),
        ({"json": {"const": {1}}}, "json is not JSON"),
        ({"json": {"const": float("nan")}}, "json is not JSON"),
        (
            {"json": '{"default":' + "[" * 256 + "]" * 256 + "}"},
            "more deeply than the limit of 256",
        ),
        ({"json": nested(5000, 1)}, "json is not JSON|limit of"),
        ({"json": [1]}, "must be a JSON Schema object"),
        ({"json": None}, "must be a JSON Schema object"),
        ({"json_object": False}, "json_object must be"),
        ({"regex": 1}, "regex must be a string"),
        ({"regex": "\ud800"}, "regex is not valid text"),
        ({"choice": "ab"}, "list of one or more strings"),
        ({"choice": []}, "list of one or more strings"),
        ({"choice": ["a", 1]}, "list of one or more strings"),
    ],
)
def test_a_malformed_constraint_is_refused(constraint, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        constrained(constraint)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("json", lambda: nested(20, 10)),  # No disk could hold its text.
        ("json", lambda: json.dumps({"title": "a" * MAX_CONSTRAINT_BYTES})),
        ("regex", lambda: "é" * (MAX_CONSTRAINT_BYTES // 2) + "a"),
        ("choice", lambda: ["a" * 1000] * 10**6),
        ("grammar", lambda: " " * 10**7),
    ],
)
def test_an_oversized_constraint_is_refused_at_once(kind, make):
    value, began = make(), time.process_time()
    with pytest.raises(fnllm.InputError, match=f"{kind} is larger than the limit of 65536 bytes"):
        constrained({kind: value})
    assert time.process_time() - began < 1


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 1}])
def test_options_that_hold_eos_back_are_refused(option):
    with pytest.raises(fnllm.InputError, match="cannot go with ignore_eos or min_tokens"):
        constrained({"regex": "a"}, **option)


def test_the_processor_takes_the_mask_of_its_row_and_position():
    given, logits = blank_masks(rows=2, vocab_size=11, samples=3), jnp.arange(11.0)
    given.first[1], given.bits[1:] = 1, [[0b101, 0], [0, 0b100]]
    apply = mask_processor(Masks(*map(jnp.asarray, given)), jnp.array([4, 7]))

    def allowed(position, row):
        result = np.asarray(apply(logits[None], None, np.array([position]), np.array([row])))
        return result[result > -np.inf].tolist()

    assert (allowed(7, 1), allowed(8, 1)) == ([0, 2], [10])
    assert allowed(4, 0) == allowed(5, 0) == list(range(11))
