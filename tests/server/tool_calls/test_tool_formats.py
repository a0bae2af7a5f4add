import functools
import json
import sys
import types

import hypothesis
import jsonschema
import llguidance
import llguidance.hf
import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import strategies as st

from fnllm.errors import InputError
from fnllm.inputs.marked_text import added_tokens
from fnllm.server.tool_calls import formats, grammars
from fnllm.server.tool_calls.definitions import choose, functions_of
from fnllm.server.tool_calls.formats import detect
from fnllm.server.tool_calls.prompts import with_parsed_calls
from fnllm.server.tool_calls.stream_parser import StreamParser, ToolCall
from tests import checkpoints

TAGS = "<tool_call>", "</tool_call>"
# test_tool_families.py has the other formats.
FORMATS = {x: formats.FORMATS[x] for x in ("qwen3_5", "qwen", "llama3")}
TAGGED = "qwen", "qwen3_5"


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def record(required=(), **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(required)}


NOTE = record(["text"], text={"type": "string"}, stars={"type": "integer"})
BOOK = record(
    ["seat", "code", "meal", "legs"],
    seat={"enum": ["aisle", "12", 'a "b"\\ é🙂']},
    code={"type": "string", "pattern": "^[0-9]{3}$"},
    meal={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    legs={"type": "array", "items": {"$ref": "#/$defs/leg"}, "maxItems": 2},
    paid={"type": "boolean"},
) | {"$defs": {"leg": record(["day"], day={"type": "integer", "minimum": 1, "maximum": 31})}}
TOOLS = [tool("note", NOTE), tool("book", BOOK), tool("ping")]


def written(format, name, **arguments):
    """A call as the family's template writes it."""
    if format == "llama3":
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    if format == "qwen3_5":
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        elements = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
        body = f"<function={name}>\n{elements}</function>"
    return f"<tool_call>\n{body}\n</tool_call>"


def call(name, **arguments):
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


def parser(format, tools):
    return StreamParser(FORMATS[format], functions_of(tools), added_tokens(tokenizer(False)))


def constraint(format, tools, choice, parallel, tokenizer):
    return grammars.constraint(format, choose(tools, choice), parallel, added_tokens(tokenizer))


def read(format, pieces, tools=TOOLS):
    reader, found = parser(format, tools), []
    pieces = [pieces] if isinstance(pieces, str) else pieces
    for i, piece in enumerate(pieces):
        for x in reader.feed(piece, last=i == len(pieces) - 1):
            assert x != ""
            if isinstance(x, str) and found and isinstance(found[-1], str):
                found[-1] += x
            else:
                found.append(x)
    return found


@pytest.mark.parametrize(
    ("template", "format"),
    [
        (r'{{ "<tool_call>{\"name\": N, \"arguments\": A}</tool_call>" }}', "qwen"),
        (
            '<tool_call><function=N><parameter=K></tool_call>{{ c["name"], c["arguments"] }}',
            "qwen3_5",
        ),
        ('<|start_header_id|>{"name": N, "parameters": A}', "llama3"),
        ({"default": "plain", "tool_use": '<tool_call>"name" "arguments"</tool_call>'}, "qwen"),
        ("<|start_header_id|>{{ m.content }}", None),
        ("<tool_call>{{ c.name }}<arg_key>{{ c.arguments }}</arg_key></tool_call>", None),
        (checkpoints.TEMPLATE, None),
        (None, None),
    ],
)
def test_the_template_tells_the_format(template, format):
    assert detect(types.SimpleNamespace(chat_template=template)) is FORMATS.get(format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "text", ["hi", "", "12", '"x"', "é猫🙂\n", 'a\\" </tool_call> <tool_call> }\\', "</function>"]
)
def test_a_call_is_read_whatever_its_strings_hold(format, text):
    reply = f"\n{written(format, 'note', text=text, stars=3)}\n"
    assert read(format, reply) == read(format, list(reply)) == [call("note", text=text, stars=3)]


@pytest.mark.parametrize("format", TAGGED)
def test_content_and_calls_keep_their_order(format):
    ping, note = written(format, "ping"), written(format, "note", text="a")
    expected = [" One < two.", call("ping"), call("note", text="a"), "\nDone. "]
    assert read(format, f" One < two.\n\n{ping}\n{note}\nDone. ") == expected


@pytest.mark.parametrize("format", FORMATS)
def test_content_is_given_out_at_once(format):
    reader = parser(format, TOOLS)
    assert [reader.feed(x, False) for x in ("It", " is {", "<b>")] == [["It"], [" is {"], ["<b>"]]


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_or_unknown_call_stays_content(format):
    whole = written(format, "note", text="a")
    for text in [f" {written(format, 'other')} ", *(whole[:n] for n in range(1, len(whole)))]:
        assert read(format, text) == [text]


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("qwen", '{"name": "note", "arguments": {"text": "a}}'),
        ("qwen", '{"name": "note", "arguments": {"stars": NaN}}'),
        ("qwen", '{"name": "note", "arguments": [1]}'),
        ("qwen", '{"name": ["note"], "arguments": {}}'),
        ("qwen", '{"name": "note", "arguments": {}, "text": "would be lost"}'),
        ("qwen", '{"name": "note"}'),
        pytest.param("qwen", "[" * 100_000, id="deep"),
        ("qwen", "<function=ping>\n</function>"),
        ("qwen3_5", '{"name": "ping", "arguments": {}}'),
        ("qwen3_5", "<function=note>\nwould be lost\n</function>"),
        ("qwen3_5", "<function=note>" + "<parameter=text>\na\n</parameter>" * 2 + "</function>"),
    ],
)
def test_a_malformed_call_stays_content_and_the_next_is_read(format, body):
    bad = f"<tool_call>\n{body}\n</tool_call>"
    assert read(format, f"{bad}\n{written(format, 'ping')}") == [bad, call("ping")]


@pytest.mark.parametrize("format", TAGGED)
def test_a_tag_in_prose_does_not_hide_a_call(format):
    prose = "I will write <tool_call> now."
    assert read(format, f"{prose}\n{written(format, 'ping')}") == [prose, call("ping")]


def test_a_llama_call_is_the_whole_reply():
    ping = written("llama3", "ping")
    for text in f"Try {ping}", f"{ping} is how", f"{ping}; {ping}", '{"answer": 4}':
        assert read("llama3", text) == [text]
    typed = '{"type": "function", "parameters": {}, "name": "ping"}'
    assert read("llama3", typed) == [call("ping")]


def test_arguments_are_passed_on_as_written():
    arguments = '{ "stars":1e999, "text": "\\ud800", "x": 0.1234567890123456789012 }'
    reply = f'<tool_call>{{"arguments" : {arguments} , "name":"note"}}</tool_call>'
    assert read("qwen", reply) == [ToolCall("note", arguments)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "True", "True"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "integer"}, "many", "many"),
        ({}, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_the_schema_gives_an_element_its_type(schema, text, value):
    code = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/code"}]}
    tools = [tool("f", record(x=schema) | {"$defs": {"code": code}})]
    assert read("qwen3_5", written("qwen3_5", "f", x=text), tools) == [call("f", x=value)]


SCRAPS = [*TAGS, "<tool", "<parameter=text>", "</parameter>", *'<"\\{}a \n']


@pytest.mark.parametrize("format", FORMATS)
@hypothesis.settings(max_examples=150)
@hypothesis.given(data=st.data())
def test_cuts_change_nothing_and_nothing_is_lost(format, data):
    calls = {
        call("ping"): written(format, "ping"),
        call("note", text='"</tool_call>\\'): written(format, "note", text='"</tool_call>\\'),
    }
    parts = st.sampled_from(SCRAPS) | st.sampled_from(list(calls.values()))
    text = "".join(data.draw(st.lists(parts, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    whole = read(format, text)
    assert (
        read(format, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
    )
    assert read(format, [*text, ""]) == whole
    restored = "".join(calls.get(x, x) for x in whole)
    assert "".join(restored.split()) == "".join(text.split())
    assert restored == text or set(whole) & set(calls)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("unit", [" ", "<tool_call>", '"', "<", "<parameter=", "a"])
def test_held_text_is_not_read_again(format, unit):
    """Counts the characters of every string that the reader's functions are called with."""

    def work(repeats):
        sizes, reader = [], parser(format, TOOLS)
        pieces = [written(format, "ping")[:14], *unit * repeats]

        def count(frame, event, _):
            if event == "call":
                sizes.append(1 + sum(len(x) for x in frame.f_locals.values() if type(x) is str))

        sys.setprofile(count)
        try:
            for piece in pieces:
                reader.feed(piece, False)
        finally:
            sys.setprofile(None)
        return sum(sizes)

    assert work(200) < 5 * work(50)


@functools.cache
def tokenizer(added):
    made = checkpoints.byte_tokenizer()
    made.add_tokens([tokenizers.AddedToken(x, special=False) for x in (*TAGS, "<think>") if added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>")


def matcher(format, added, choice="required", parallel=True, tools=TOOLS):
    grammar = constraint(FORMATS[format], tools, choice, parallel, tokenizer(added))["grammar"]
    made = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(tokenizer(added)), grammar, log_level=0
    )
    assert not made.is_error(), made.get_error()
    return made


def accepts(format, added, text, **request):
    made = matcher(format, added, **request)
    ids = tokenizer(added).encode(text, add_special_tokens=False)
    return made.try_consume_tokens(ids) == len(ids) and made.is_accepting()


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("format", FORMATS)
class TestGrammars:
    def test_they_take_what_the_template_writes_and_the_request_allows(self, format, added):
        check = functools.partial(accepts, format, added)
        ping, note = written(format, "ping"), written(format, "note", text='a "<b>"\né', stars=2)
        assert check(ping) and check(note) and check(note, choice=named("note"))
        assert check(f"{ping}\n{note}") == (format in TAGGED)
        assert not check(f"{ping}\n{note}", parallel=False)
        assert not check(f"{note}\n{note}", choice=named("note"))
        assert not check(ping, choice=named("note"))
        for text in "", "Hello", f"{ping} and", written(format, "other"), written(format, "note"):
            assert not check(text)
        assert not check(written(format, "note", text="a", stars="many"))
        assert not check(written(format, "ping", extra=1))

    def test_all_that_they_force_is_read_as_valid_calls(self, format, added):
        for seed in range(8):
            rng, made, ids = (
                np.random.default_rng(seed),
                matcher(format, added, tools=TOOLS[1:]),
                [],
            )
            while checkpoints.EOS not in ids:
                ids.append(int(rng.choice(np.flatnonzero(list(made.compute_logit_bias())))))
                assert made.consume_token(ids[-1])
            calls = read(format, tokenizer(added).decode(ids, skip_special_tokens=True))
            assert calls
            for x in calls:
                jsonschema.validate(json.loads(x.arguments), BOOK if x.name == "book" else record())

    def test_a_strict_function_leaves_text_free_and_calls_not(self, format, added):
        tools = [tool("note", NOTE, strict=True), tool("ping")]
        check = functools.partial(accepts, format, added, choice="auto", tools=tools)
        good, bad = written(format, "note", text="a"), written(format, "note", text="a", stars="x")
        assert all(map(check, ["", "Hi {é🙂}\n", "a <tool_ca", "<think>So", good]))
        assert not any(map(check, [bad, written(format, "other"), good[:-1]]))
        if format in TAGGED:
            assert check(f"<think>a < b\n{good}\n{written(format, 'ping')} Done.")
            assert not check(f"So. {good} And {bad}")
            made = matcher(format, added, choice="auto", tools=tools)
            ids = tokenizer(added).convert_tokens_to_ids(list("a<tool_call>x"))
            assert made.try_consume_tokens(ids) == len(ids) - 1  # A tag that is spelled counts too.

    def test_an_exclusive_bound_holds(self, format, added):
        tools = [tool("f", record(x={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}))]
        found = [accepts(format, added, written(format, "f", x=x), tools=tools) for x in (0, 0.1)]
        assert found == [False, True]

    def test_an_unlisted_argument_has_the_schema_of_the_rest(self, format, added):
        tools = [tool("f", {"required": ["x"], "additionalProperties": {"enum": ["12"]}})]
        assert accepts(format, added, written(format, "f", x="12"), tools=tools)
        assert not accepts(format, added, written(format, "f", x=13), tools=tools)
        assert read(format, written(format, "f", x="12"), tools) == [call("f", x="12")]

    def test_a_schema_stays_data(self, format, added):
        key, value = '" | /.*/ // \\ %json {}', '")\nstart: /.*/ <[2]>'
        schema = record([key], **{key: {"enum": [value], "description": value}})
        tools = [tool("f", schema | {"x-guidance": {"key_separator": "="}})]
        text = written(format, "f", **{key: value})
        assert accepts(format, added, text, tools=tools)
        assert read(format, text, tools) == [call("f", **{key: value})]
        assert not accepts(format, added, written(format, "f", **{key: "else"}), tools=tools)


@pytest.mark.parametrize("values", [None, "abc", 5, {"a": 1}])
@pytest.mark.parametrize("format", FORMATS)
def test_an_enum_that_is_no_list_does_not_compile(format, values):
    tools = [tool("f", record(x={"type": "string", "enum": values}))]
    grammar = constraint(FORMATS[format], tools, "required", True, tokenizer(False))["grammar"]
    assert "enum" in llguidance.LLMatcher.validate_grammar(grammar).splitlines()[0]


@pytest.mark.parametrize("choice", [None, "auto", "none"])
@pytest.mark.parametrize("tools", [None, [], TOOLS])
def test_a_free_reply_has_no_grammar(tools, choice):
    assert constraint(FORMATS["qwen"], tools, choice, True, tokenizer(True)) is None


@pytest.mark.parametrize(
    ("format", "tools", "choice", "message"),
    [
        ("qwen", {}, "auto", "tools must be a list"),
        ("qwen", [tool(f"f{i}") for i in range(129)], "auto", "at most 128"),
        ("qwen", [{"type": "web_search"}], "none", r"tools\[0\] must be"),
        ("qwen", [tool('a" | /.*/')], "auto", r"tools\[0\].function.name"),
        ("qwen", [tool("f"), tool("f")], "auto", "two functions named f"),
        ("qwen", [tool("f", {"type": "array"})], "auto", "schema of an object"),
        ("qwen", [tool("f", {"properties": []})], "auto", "schema of an object"),
        ("qwen", [tool("f", {"required": [{}]})], "auto", "schema of an object"),
        ("qwen", [tool("f", paramters=NOTE)], "auto", r"tools\[0\].function.paramters"),
        ("qwen", [tool("f") | {"strict": True}], "auto", r"tools\[0\].strict"),
        ("qwen", [tool("f", strict="yes")], "auto", "function.strict must be"),
        ("qwen", [tool("f", description=5)], "none", "description must be a string"),
        ("qwen", None, "required", "no tools"),
        ("qwen", TOOLS, "any", "tool_choice must be"),
        ("qwen", TOOLS, {"type": "allowed_tools"}, "tool_choice.allowed_tools must be"),
        ("qwen", TOOLS, named("other"), "not among tools"),
        ("qwen3_5", [tool("f", {"anyOf": [NOTE]})], "required", "this model's format.*anyOf"),
        ("qwen3_5", [tool("f", record(**{"a>b": {}}))], "required", "a>b"),
        (None, TOOLS, "auto", "qwen3_5, .*qwen, llama3"),
    ],
)
def test_bad_requests_are_refused(format, tools, choice, message):
    with pytest.raises(InputError, match=message):
        constraint(FORMATS.get(format), tools, choice, True, tokenizer(True))


def turn(arguments, content=None):
    function = {"name": "note", "arguments": arguments}
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"id": "1", "function": function}],
    }


def test_templates_get_arguments_as_objects():
    plain = {"role": "assistant", "content": "Hi"}
    messages = [
        turn('{"a": 1}'),
        turn(""),
        turn({"a": 1}, "So"),
        plain | {"tool_calls": None},
        plain,
    ]
    expected = [turn({"a": 1}, ""), turn({}, ""), turn({"a": 1}, "So"), plain, plain]
    assert with_parsed_calls(messages) == expected
    assert messages[0] == turn('{"a": 1}')


@pytest.mark.parametrize(
    "message", [turn("{"), turn("[1]"), turn(None), {"tool_calls": "f"}, {"tool_calls": [{}]}]
)
def test_a_bad_earlier_call_is_refused(message):
    with pytest.raises(InputError, match=r"messages\[0\].tool_calls"):
        with_parsed_calls([message])


STRING, INTEGER, NULL = ({"type": x} for x in ("string", "integer", "null"))
SHORT = STRING | {"maxLength": 9}
PATH = r'"C:\temp"'


def either(*schemas):
    return {"anyOf": list(schemas)}


def one_argument(schema):
    return [tool("f", record(["x"], x=schema) | {"$defs": {"short": SHORT}})]


@pytest.mark.parametrize(
    ("schema", "values", "barred"),
    [
        (either(STRING, NULL), [PATH, '""', "12", "True", " None", None], []),
        ({"type": ["string", "null"], "maxLength": 9}, [PATH, "", None], ["0123456789"]),
        (SHORT | {"nullable": True}, [PATH, None], ["0123456789"]),
        ({"$ref": "#/$defs/short"}, [PATH, "None", "é猫🙂\n" * 2], ["0123456789"]),
        ({"allOf": [{"$ref": "#/$defs/short"}, {"minLength": 2}]}, [PATH, "12"], ["a"]),
        ({}, [PATH, "a", 12, 1.5, True, None, ["a"], {"a": "\t"}], []),
        (either(STRING, INTEGER), [PATH, 12, "1.5", "1e3", "007", " 12", "[1]"], []),
        (either(SHORT, INTEGER | {"maximum": 5}), [PATH, 3, "12 a", "1.5"], ["12"]),
        (either(SHORT, {"type": "array", "items": INTEGER}), [PATH, [1, 2], "1"], ['["a"]']),
        ({"enum": [PATH, "1", 2, "None", False]}, [PATH, "1", 2, "None", False], ["3", "True"]),
        (either({"enum": ["a", PATH]}, NULL), [PATH, "a", None], ['"a"']),
        ({"const": PATH}, [PATH], ["a"]),
        (STRING | {"pattern": r"[\^$]\d"}, ['"a^1b"'], ["a1", "^٣"]),
        (STRING | {"pattern": "^a/b$"}, ["a/b"], ['"a/b"', "a/b\n"]),
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29", '"2024-01-01"']),
        (either(INTEGER, {"type": "boolean"}, NULL), [1, True, False, None], ['"1"', "a"]),
    ],
)
def test_an_element_means_what_the_template_writes_whether_free_or_forced(schema, values, barred):
    tools = one_argument(schema)
    for value in values:
        text = json.dumps(value) if isinstance(value, list | dict) else str(value)
        reply = written("qwen3_5", "f", x=text)
        assert read("qwen3_5", reply, tools) == [call("f", x=value)]
        assert accepts("qwen3_5", True, reply, tools=tools), value
    for text in barred:
        assert not accepts("qwen3_5", True, written("qwen3_5", "f", x=text), tools=tools), text


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        (record(x=STRING | {"format": "path"}), PATH),
        (record(x=INTEGER), PATH),
        ({"$ref": "#/$defs/own", "$defs": {"own": record(x=STRING)}}, "12"),
        (either(record(y=INTEGER), record(x=STRING)), "12"),
    ],
)
def test_a_free_element_is_the_text_as_written(parameters, text):
    reply = written("qwen3_5", "f", x=text)
    assert read("qwen3_5", reply, [tool("f", parameters)]) == [call("f", x=text)]


@pytest.mark.parametrize(
    "schema",
    [
        *(STRING | {"format": x} for x in ("date", "ipv4", "ipv6", "uuid", "email")),
        either(STRING | {"pattern": "^[0-9.e-]{1,3}$"}, INTEGER | {"minimum": 5, "maximum": 7}),
        either(STRING | {"pattern": r"^[\[\]1]{1,3}$"}, {"const": [2]}, {"const": True}),
    ],
)
def test_every_forced_element_fits_its_schema(schema):
    tools, rng = one_argument(schema), np.random.default_rng(0)
    start = matcher("qwen3_5", True, parallel=False, tools=tools)
    for _ in range(15):
        made, ids = start.deep_copy(), []
        while checkpoints.EOS not in ids:
            ids.append(int(rng.choice(np.flatnonzero(list(made.compute_logit_bias())))))
            assert made.consume_token(ids[-1])
        [found] = read("qwen3_5", tokenizer(True).decode(ids, skip_special_tokens=True), tools)
        value = json.loads(found.arguments)["x"]
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        ("time", "23:59:01.5+01:00", "24:00:00Z"),
        ("date-time", "2000-02-29T10:00:00Z", "1900-02-29T10:00:00Z"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-b.example.org", "-a.org"),
        ("ipv6", "fe80::1", "1::2::3"),
        ("uri", "https://example.org:80/a%20b?c=d#e", "https://example.org/a b"),
    ],
)
def test_a_forced_element_has_its_format(format, good, bad):
    tools = one_argument(STRING | {"format": format})
    replies = (written("qwen3_5", "f", x=x) for x in (good, bad))
    assert [accepts("qwen3_5", True, x, tools=tools) for x in replies] == [True, False]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (STRING | {"not": {"const": "a"}}, "not"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"oneOf": [STRING, SHORT]}, "oneOf"),
        ({"oneOf": [STRING, SHORT, NULL]}, "oneOf"),
    ],
)
def test_an_element_that_cannot_be_enforced_does_not_compile(schema, cause):
    forced = constraint(FORMATS["qwen3_5"], one_argument(schema), "required", True, tokenizer(True))
    assert cause in llguidance.LLMatcher.validate_grammar(forced["grammar"]).splitlines()[0]


def test_a_schema_with_too_many_alternatives_is_refused():
    tools = one_argument({"allOf": [either(STRING, SHORT)] * 40})
    with pytest.raises(InputError, match="too many alternatives"):
        constraint(FORMATS["qwen3_5"], tools, "required", True, tokenizer(True))
