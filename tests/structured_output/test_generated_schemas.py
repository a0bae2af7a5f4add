"""Schemas as pydantic, zod and transformers write them. Outputs are random walks of their masks."""

import datetime
import enum
import functools
import ipaddress
import json
import operator
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
import transformers
from pydantic import Field

import fnllm
from fnllm.structured_output.grammar_compiler import GrammarCompiler
from tests import checkpoints
from tests.checkpoints import EOS, VOCAB
from tests.structured_output.walks import hasty, walk

TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=checkpoints.byte_tokenizer(), eos_token="</s>"
)
COMPILER, WEIGHTS = GrammarCompiler(TOKENIZER, VOCAB, (EOS,)), hasty(TOKENIZER, VOCAB)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    title: str | None = None


class Tree(pydantic.BaseModel):
    description: bool
    left: "Tree | None" = None


LEAVES = [
    *(str, int, bool, None, bytes, Colour, Literal[1, "a"], Tree, pathlib.Path, uuid.UUID),
    *(pydantic.UUID1, pydantic.UUID4, pydantic.SecretStr, pydantic.Base64Bytes),
    *(datetime.date, datetime.datetime, datetime.time, pydantic.PositiveInt),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, pydantic.IPvAnyAddress),
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(ge=0, le=2**64 - 1, multiple_of=5)],
    Annotated[float, Field(gt=0, lt=1)],
    Annotated[str, Field(min_length=2, max_length=5, pattern="^[a-c]")],
    Annotated[Cat | Dog, Field(discriminator="kind")],
]
KEYS = [
    *(str, Colour, Literal["a", "b"], pydantic.UUID4, pathlib.Path),
    Annotated[str, Field(max_length=2)],
    Annotated[str, Field(pattern="^x_")],
    Annotated[str, Field(pattern="^[a-z]+$", max_length=3)],
]


def random_type(rng, depth):
    inner = functools.partial(random_type, rng, depth - 1)
    match rng.randrange(6) if depth else None:
        case 0:
            return Annotated[list[inner()], Field(max_length=2)]
        case 1:
            return dict[rng.choice(KEYS), inner()]
        case 2:
            return tuple[inner(), inner()]
        case 3:
            return functools.reduce(operator.or_, [list[inner()], rng.choice([int, Cat]), None])
        case 4:
            return random_model(rng, depth - 1)
    return rng.choice(LEAVES)


def random_model(rng, depth):
    fields = {f"f{i}": (random_type(rng, depth), rng.choice([..., None])) for i in range(3)}
    return pydantic.create_model(f"Model{rng.getrandbits(32)}", **fields)


def outputs(schema, count):
    grammar, rng = COMPILER.get({"json": schema}), np.random.default_rng(0)
    return [TOKENIZER.decode(walk(grammar, rng, WEIGHTS)[:-1]) for _ in range(count)]


def check(annotation, count):
    """`extra="forbid"` is not in the schema, so it shows that only the listed keys come."""
    adapter = pydantic.TypeAdapter(annotation)
    validator = jsonschema.Draft202012Validator(adapter.json_schema())
    for text in outputs(adapter.json_schema(), count):
        validator.validate(json.loads(text))
        adapter.validate_json(text, extra="forbid")


@pytest.mark.parametrize("annotation", [*LEAVES, *(dict[x, bool] for x in KEYS)], ids=repr)
def test_each_type_of_pydantics_validates(annotation):
    check(annotation, 12)


def test_outputs_validate_against_random_pydantic_models():
    for seed in range(40):
        check(random_model(random.Random(seed), 2), 3)


def test_a_function_described_by_transformers():
    def book(seat: Literal["a", "b"], legs: list[int], note: str | None = None, tag: Any = 0):
        """Books a trip.

        Args:
            seat: The seat.
            legs: The legs.
            note: A note.
            tag: Anything.
        """

    schema = transformers.utils.get_json_schema(book)["function"]["parameters"]
    for text in outputs(schema, 10):
        book(**json.loads(text))


BOOLEAN = {"type": "boolean"}


def having(*keys, **more):
    return {"type": "object", "properties": dict.fromkeys(keys, BOOLEAN), **more}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (having("a", "b"), "ab"),
        (having(), ""),
        (having("a", required=None, additionalProperties=None), "a"),
        (having("a", required=["b"]), "ab"),
        ({"allOf": [having("a", required=["a"]), having("b", required=["b"])]}, "ab"),
        (having("a", anyOf=[having("b", required=["b"]), having("c", required=["c"])]), "abc"),
        (having("a", **{"$ref": "#/$defs/x", "$defs": {"x": having("b")}}), "ab"),
        ({"anyOf": [{"not": {}}, having("a")]}, "a"),
        ({"type": "object", "propertyNames": {"type": "string", "enum": ["a", "b"]}}, "ab"),
    ],
)
def test_an_object_has_the_listed_keys_and_no_others(schema, keys):
    assert {key for text in outputs(schema, 30) for key in json.loads(text)} == set(keys)


@pytest.mark.parametrize(
    "schema",
    [
        having("a", additionalProperties=True),
        having("a", minProperties=2, required=["a"]),
        {"type": "object"},
        {"type": "object", "propertyNames": {"type": "string"}},
    ],
)
def test_an_object_that_asks_for_other_keys_stays_open(schema):
    assert {key for text in outputs(schema, 20) for key in json.loads(text)} - {"a"}


def test_a_member_that_two_schemas_describe_has_the_keys_of_both():
    halves = [{"properties": {"x": having(key, required=[key])}} for key in "ab"]
    for text in outputs({"type": "object", "allOf": halves, "required": ["x"]}, 5):
        assert json.loads(text)["x"].keys() >= {"a", "b"}


def test_a_definition_is_closed_where_it_stands_alone():
    base = {"$ref": "#/$defs/base"}
    members = {"alone": base, "extended": {"allOf": [base, having("b", required=["b"])]}}
    schema = {"type": "object", "properties": members, "required": list(members)}
    for text in outputs(schema | {"$defs": {"base": having("a", required=["a"])}}, 10):
        assert [list(x) for x in json.loads(text).values()] == [["a"], ["a", "b"]]


def test_patterns_that_look_ahead_as_zods_and_pydantics_do():
    pattern = r"^(?!\.)(?!.*\.\.)[a-c.]{1,4}@x\.org$"
    email = {"type": "string", "format": "email", "pattern": pattern}
    decimal = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}]}
    for schema in email, decimal:
        for text in outputs(schema, 20):
            jsonschema.validate(json.loads(text), schema)


def test_key_names_that_cannot_be_enforced_are_refused():
    with pytest.raises(fnllm.InputError, match="propertyNames"):
        COMPILER.get({"json": {"propertyNames": {"pattern": "a|b", "maxLength": 3}}})


def test_unique_items_are_refused_only_where_they_could_repeat():
    for more in {"uniqueItems": False}, {"uniqueItems": True, "maxItems": 1}:
        schema = {"type": "array", "items": BOOLEAN} | more
        for text in outputs(schema, 10):
            jsonschema.validate(json.loads(text), schema)
    with pytest.raises(fnllm.InputError, match="ask for a list in place of a set"):
        check(set[int], 1)


def sentence_piece(decoder):
    pieces = ["<pad>", "<unk>", "</s>", "▁", "▁yes", "▁no", *"yesnoab"]
    made = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 1))
    made.pre_tokenizer, made.decoder = tokenizers.pre_tokenizers.Metaspace(), decoder
    made.add_special_tokens(pieces[:3])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>")


@pytest.mark.parametrize("has_encoder", [False, True])
@pytest.mark.parametrize(
    "constraint",
    [{"choice": ["yes", "no no"]}, {"regex": "yes|no no"}, {"grammar": 'start: "yes" | "no no"'}],
)
def test_a_tokenizer_like_t5s(constraint, has_encoder):
    tokenizer, rng = sentence_piece(tokenizers.decoders.Metaspace()), np.random.default_rng(0)
    grammar = GrammarCompiler(tokenizer, len(tokenizer), (EOS,), has_encoder).get(constraint)
    walks = [walk(grammar, rng, np.ones(len(tokenizer)))[:-1] for _ in range(20)]
    assert set(tokenizer.batch_decode(walks)) == {"yes", "no no"}
    assert (tokenizer.encode("yes") in walks) == has_encoder


@pytest.mark.parametrize("decoder", [tokenizers.decoders.WordPiece(), None])
def test_other_tokenizers_are_refused_in_plain_words(decoder):
    with pytest.raises(fnllm.InputError, match="must be byte-level or SentencePiece, and it has"):
        GrammarCompiler(sentence_piece(decoder), 13, (EOS,)).get({"regex": "a"})
