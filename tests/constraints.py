"""Constraints for the tests, and a check of outputs that owes nothing to llguidance."""

import json
import re

import jsonschema

import fnllm

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z ]{8,20}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", None, 3]}},
}
COMPACT = {"json": SCHEMA | {"x-guidance": {"whitespace_flexible": False}}}
# Most tokens fit, so that unconstrained guesses do, but each place has a mask of its own.
LOOSE = {"regex": r"([^0-9][ -~][^a-m]){12}[0-9]"}
# It repeats itself, so that the n-gram drafter has guesses.
REPEATS = {"regex": "(ab-[xy]{2}=;){9}"}
# Each starts with twelve letters. Then the first needs an EOS that it cannot have yet, and the
# second has more ways to go on than llguidance allows.
DEAD_END = {"grammar": "start: /[d-z]{12}/ </s>"}
TOO_WIDE = {
    "grammar": 'start: /[d-z]{12}/ wide "."\nwide: ' + " | ".join(f'"{i}"' for i in range(2500))
}


def constrained(constraint, **more):
    return fnllm.SamplingParams(**{"structured_outputs": constraint, "seed": 0} | more)


def assert_valid(*completions):
    for out in completions:
        assert (out.finish_reason, out.stop_reason) == ("stop", None)
        [(kind, value)] = out.params.structured_outputs.items()
        if kind == "json":
            schema = json.loads(value) if isinstance(value, str) else value
            jsonschema.validate(json.loads(out.text), schema)
        elif kind == "json_object":
            assert isinstance(json.loads(out.text), dict)
        elif kind == "choice":
            assert out.text in value
        else:
            assert re.fullmatch(value, out.text)
