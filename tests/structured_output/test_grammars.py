"""Grammars and their masks, without a model."""

import json
import subprocess
import sys
import threading
import weakref

import jsonschema
import numpy as np
import pytest

import fnllm
from fnllm.inputs import input_processor
from fnllm.structured_output import grammar_compiler
from fnllm.structured_output.token_masker import TokenMasker
from tests import checkpoints
from tests.checkpoints import EOS, VOCAB
from tests.constraints import TOO_WIDE

TOKENIZER = checkpoints.byte_tokenizer()
NAMED = TOKENIZER.get_vocab_size()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("tokenizer"))
    return input_processor.load_tokenizer(folder)


@pytest.fixture
def compiler(tokenizer):
    return grammar_compiler.GrammarCompiler(tokenizer, VOCAB, (EOS,))


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def tokens_of(mask):
    return set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())


def allowed(grammar, text="", stop_ids=()):
    guide = TokenMasker(grammar, stop_ids)
    guide.advance(len(ids(text)), ids(text))
    return tokens_of(*guide.masks([]))


def test_every_token_that_fits_is_allowed(compiler):
    assert allowed(compiler.get({"regex": "abc"})) == {*ids("a"), *ids("ab"), *ids("abc")}


def test_each_eos_and_stop_token_is_allowed_only_once_the_output_is_complete(tokenizer):
    [x], [y] = ids("x"), ids("y")
    grammar = grammar_compiler.GrammarCompiler(tokenizer, VOCAB, (EOS, x, 299)).get(
        {"regex": "[xy]{2,}"}
    )
    assert allowed(grammar, "y", [1]) == {y}
    assert allowed(grammar, "yy", [1]) == {y, EOS, x, 299, 1}


@pytest.mark.parametrize("vocab_size", [NAMED - 1, NAMED, VOCAB])
def test_only_ids_that_both_model_and_tokenizer_have_are_allowed(tokenizer, vocab_size):
    grammar = grammar_compiler.GrammarCompiler(tokenizer, vocab_size, (EOS,)).get(
        {"grammar": "start: <[*]>"}
    )
    assert allowed(grammar) == set(range(min(vocab_size, NAMED))) - {EOS}


def test_a_choice_may_hold_any_character(compiler):
    choice = '"\\/\n\0\x7f\u2028😀'
    assert allowed(compiler.get({"choice": [choice]}), choice) == {EOS}


def test_text_that_looks_like_a_special_token_is_spelt_out(compiler):
    assert allowed(compiler.get({"choice": ["x</s>"]}), "x") == set(ids("<"))


@pytest.mark.parametrize("constraint", [{"json_object": True}, {"json": {"type": "object"}}])
def test_whitespace_in_json_is_bounded(compiler, constraint):
    grammar, blanks = compiler.get(constraint), set(ids(" \t\n\r"))
    assert blanks <= allowed(grammar, "{" + " " * 19)
    assert allowed(grammar, "{" + " " * 20) == set(ids('"}'))
    assert not blanks & allowed(grammar)
    assert allowed(grammar, "{}") == {EOS}


def test_a_schema_may_have_its_own_rule_for_whitespace(compiler):
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": False}}
    assert allowed(compiler.get({"json": schema}), "{") == set(ids('"}'))


@pytest.mark.parametrize(
    ("bounds", "barred", "near"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.00001"),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.001}, "1", "1.0000001"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1", "-1.00001"),
    ],
)
def test_an_exclusive_bound_is_not_reached(compiler, bounds, barred, near):
    grammar = compiler.get({"json": {"anyOf": [{"type": "number"} | bounds]}})
    assert EOS not in allowed(grammar, barred) and EOS in allowed(grammar, near)


def accepts(grammar, value):
    text = (
        np.format_float_positional(value, trim="-") if type(value) is float else json.dumps(value)
    )
    matcher, tokens = grammar.start.deep_copy(), ids(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("type", ["number", "integer"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0.5, "maximum": 5, "exclusiveMaximum": True},
        {"minimum": 0.5, "maximum": 5, "exclusiveMaximum": False},
        {"minimum": 0, "exclusiveMinimum": False, "maximum": 0.5},
        {"minimum": 1, "exclusiveMinimum": True, "maximum": 3},
        {"minimum": -0.5, "maximum": 1, "exclusiveMinimum": True, "exclusiveMaximum": True},
        {"exclusiveMinimum": True, "maximum": 1.5},
    ],
)
def test_a_boolean_exclusive_bound_has_the_meaning_of_draft_4(compiler, type, bounds):
    schema, values = {"type": type} | bounds, [-1, -0.5, 0, 0.25, 0.5, 1, 1.25, 3, 4.99, 5, 6]
    grammar, validator = compiler.get({"json": schema}), jsonschema.Draft4Validator(schema)
    assert [x for x in values if accepts(grammar, x)] == list(filter(validator.is_valid, values))


@pytest.mark.parametrize("type", ["number", "integer"])
@pytest.mark.parametrize("key", ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"])
def test_no_output_is_beyond_a_large_bound(compiler, type, key):
    for bound in 10**15, 2**53, 2**53 + 1, 2**53 + 3, -(2**53) - 3, 2**59, -(2**59) - 1:
        schema = {"type": type, key: bound}
        grammar, validator = compiler.get({"json": schema}), jsonschema.Draft202012Validator(schema)
        near = [bound + x for x in (-300, -20, -2, -1, 0, 1, 2, 20, 300)]
        accepted = [x for x in near if accepts(grammar, x)]
        assert accepted and all(map(validator.is_valid, accepted))


def test_bounds_are_held_within_64_bits(compiler):
    grammar = compiler.get({"json": {"type": "integer", "minimum": -(2**63), "maximum": 10**400}})
    assert [accepts(grammar, x) for x in (-(2**63) - 1, 0, 2**62)] == [False, True, True]
    with pytest.raises(fnllm.InputError, match=r"beyond 2\*\*63"):
        compiler.get({"json": {"type": "integer", "minimum": 2**64, "maximum": 2**65}})


def test_an_exclusive_bound_holds_beside_another_schemas_bound(compiler):
    grammar = compiler.get({"json": {"exclusiveMinimum": 0, "allOf": [{"maximum": 0.5}]}})
    assert [accepts(grammar, x) for x in (0, 1e-9, 0.5)] == [False, True, True]


@pytest.mark.parametrize(
    ("schema", "is_null_allowed"),
    [
        ({"type": "string", "nullable": True}, True),
        ({"type": "string", "nullable": False}, False),
        ({"type": "string", "nullable": True, "enum": ["a"]}, False),
        (
            {"$ref": "#/components/a", "components": {"a": {"type": "string", "nullable": True}}},
            True,
        ),
    ],
)
def test_nullable_adds_null_to_the_type(compiler, schema, is_null_allowed):
    grammar = compiler.get({"json": schema})
    assert [accepts(grammar, x) for x in ("a", 1, None)] == [True, False, is_null_allowed]


def test_data_and_names_are_not_taken_for_keywords(compiler):
    data = {"exclusiveMinimum": 0, "maximum": 0.5, "type": "a", "nullable": True}
    schema = {
        "properties": {"const": {"const": data}, "exclusiveMaximum": True, "minimum": False},
        "required": ["const", "exclusiveMaximum"],
        "additionalProperties": False,
        "default": {"const": 2**60},
        "examples": [{"enum": [2**60]}],
    }
    assert accepts(compiler.get({"json": schema}), {"const": data, "exclusiveMaximum": 1})


@pytest.mark.parametrize(
    "schema",
    [{"const": 2**53 + 1}, {"items": {"enum": [1, -(2**63) + 1]}}, {"const": {"a": [2**53 + 1]}}],
)
def test_a_constant_that_would_be_rounded_is_refused(compiler, schema):
    with pytest.raises(fnllm.InputError, match="would be rounded"):
        compiler.get({"json": schema})


def test_each_draft_has_the_mask_of_its_place_until_one_does_not_fit(compiler):
    grammar = compiler.get({"regex": "[x-z][0-2][X-Z]!"})
    guide = TokenMasker(grammar, ())
    expected = [allowed(grammar, x) for x in ("", "x", "x0")]
    assert list(map(tokens_of, guide.masks(ids("x0x!")))) == expected
    guide.advance(2, ids("x1"))
    masks = guide.masks([*ids("X!"), EOS, EOS])
    assert list(map(tokens_of, masks)) == [set(ids("XYZ")), set(ids("!")), {EOS}]


def test_a_failure_behind_a_draft_counts_only_if_the_draft_is_accepted(compiler):
    wide = TOO_WIDE["grammar"].replace("/[d-z]{12}/", '"y" "z" | "x"')
    guide = TokenMasker(compiler.get({"grammar": wide}), ())
    assert tokens_of(guide.masks(ids("x"))[1]) == set()
    assert "max is 2000" in guide.failure
    guide.advance(1, ids("y"))
    assert tokens_of(*guide.masks([])) == set(ids("z"))


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"type": "thing"}}, "json cannot be compiled: .*Invalid type: thing$"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#"}}, "no token fits"),
        ({"regex": "(a"}, "regex cannot be compiled: invalid regex .* unclosed group"),
        ({"regex": r"[^\s\S]"}, "no token fits"),
        ({"grammar": "start: other"}, 'unknown name: "other"'),
        ({"grammar": "start: <tool_call>"}, r'at 1\(8\): unknown special token: "<tool_call>"'),
    ],
)
def test_a_grammar_that_does_not_compile_is_refused_in_a_short_line(compiler, constraint, cause):
    with pytest.raises(fnllm.InputError, match=cause) as refusal:
        compiler.get(constraint)
    assert len(str(refusal.value)) < 400


def test_a_reference_to_another_document_is_not_followed(compiler, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps({"type": "integer"}))
    with pytest.raises(fnllm.InputError, match="does not fetch"):
        compiler.get({"json": {"$ref": path.as_uri()}})


def test_the_longest_chain_of_rules_does_not_overflow_the_stack(compiler):
    rules = "".join(f"A{i}:A{i + 1}\n" for i in range(5500))
    assert allowed(compiler.get({"grammar": f'start: A0\n{rules}A5500:"x"'})) == set(ids("x"))


def test_a_grammar_that_takes_too_long_is_refused(compiler, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(grammar_compiler, "COMPILE_SECONDS", 0.01)
    monkeypatch.setattr(grammar_compiler, "_as_lark", lambda *_: release.wait() and 'start: "x"')
    with pytest.raises(fnllm.InputError, match=r"longer than the limit of 0\.01 s"):
        compiler.get({"regex": "x"})
    release.set()


def test_a_grammar_that_was_checked_elsewhere_is_not_waited_for(compiler, monkeypatch):
    release, compiler.is_checked_elsewhere = threading.Event(), True
    monkeypatch.setattr(grammar_compiler, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(grammar_compiler, "_as_lark", lambda *_: release.wait() and 'start: "x"')
    grammar = compiler.get({"regex": "x"})
    release.set()
    assert allowed(grammar) == set(ids("x"))


def test_only_recent_grammars_and_those_held_are_kept(compiler):
    held = compiler.get({"regex": "z"})
    first, second = (weakref.ref(compiler.get({"regex": x})) for x in "xy")
    for i in range(grammar_compiler.GRAMMARS_KEPT - 1):
        assert compiler.get({"regex": "x"}) is first()
        compiler.get({"regex": str(i)})
    assert second() is None
    assert compiler.get({"regex": "z"}) is held


def test_a_checkpoint_without_eos_is_refused(tokenizer):
    with pytest.raises(fnllm.InputError, match="needs an EOS token"):
        grammar_compiler.GrammarCompiler(tokenizer, VOCAB, ()).get({"regex": "x"})


def test_llguidance_is_not_imported_before_a_grammar_is_compiled():
    code = """
import sys, fnllm
fnllm.Engine, fnllm.SamplingParams(structured_outputs={"regex": "x"})
print("llguidance" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_digit_in_a_regex_is_one_of_ascii(engine):
    arabic = engine.tokenizer.encode("\u0663", add_special_tokens=False)
    only = {"structured_outputs": {"regex": r"\d"}, "logit_bias": dict.fromkeys(arabic, 100)}
    assert engine.generate([[5]], fnllm.SamplingParams(seed=0, **only))[0].text in set("0123456789")
