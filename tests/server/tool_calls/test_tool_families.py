"""Every family's tool calls, read and forced, whichever kind of token its tags are."""

import functools
import json
import types
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest

from fnllm import SamplingParams
from fnllm.errors import InputError
from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.marked_text import added_tokens, unmarked
from fnllm.inputs.thinking_formats import HARMONY, ThinkingPhase
from fnllm.requests.reasoning_parser import ReasoningParser
from fnllm.server import protocol, tokenization
from fnllm.server.served_models import ServedModel
from fnllm.server.tool_calls import grammars, prompts
from fnllm.server.tool_calls.definitions import choose, functions_of
from fnllm.server.tool_calls.formats import FORMATS, detect
from fnllm.server.tool_calls.stream_parser import StreamParser
from fnllm.structured_output.grammar_compiler import GrammarCompiler
from tests.checkpoints import EOS
from tests.server.tool_calls.families import ARGUMENTS, FAMILIES, tokenizer
from tests.structured_output.test_generated_schemas import Cat, Colour, Dog, Tree
from tests.structured_output.walks import hasty, walk


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


LEG = record(["day"], day={"type": "integer", "minimum": 1, "maximum": 31})
BOOK = record(
    ["text"],
    legs={"type": "array", "items": {"$ref": "#/$defs/leg"}, "maxItems": 2},
    paid={"type": "boolean"},
    text={"type": "string"},
) | {"$defs": {"leg": LEG}}
TOOLS = [tool("book", BOOK), tool("ping")]


@functools.cache
def compiler(format, tags):
    return GrammarCompiler(tokenizer(format, tags), len(tokenizer(format, tags)), (EOS,))


class Model:
    """One format with one tokenizer."""

    def __init__(self, format, tags):
        self.name, self.tags, self.format = format, tags, FORMATS[format]
        self.tokenizer, self.reply = tokenizer(format, tags), FAMILIES[format].reply
        self.added = added_tokens(self.tokenizer)
        self.calls = [("book", ARGUMENTS), ("ping", {})][: 1 if format == "openai" else 2]

    def read(self, pieces, tools=TOOLS):
        parser, found = StreamParser(self.format, functions_of(tools), self.added), []
        for x in [y for text in [*pieces, None] for y in parser.feed(text or "", text is None)]:
            if isinstance(x, str) and found and isinstance(found[-1], str):
                found[-1] += x
            else:
                found.append(x if isinstance(x, str) else (x.name, json.loads(x.arguments)))
        return found

    def parse(self, text, tools=TOOLS):
        """Whole, and a character or a token at a time."""
        marked = self.added.mark(text)
        pieces = list(marked) if self.tags != "special" else self.texts(self.tokenizer.encode(text))
        found = self.read([marked], tools)
        assert "é" in text or self.read(pieces, tools) == found
        return found

    def texts(self, ids):
        return [self.added.stand_ins.get(x) or self.tokenizer.decode([x]) for x in ids]

    def grammar(self, tools=TOOLS, choice="required", parallel=True, answer=None):
        made = grammars.constraint(self.format, choose(tools, choice), parallel, self.added, answer)
        params = SamplingParams(structured_outputs=made)
        return compiler(self.name, self.tags).get(params.structured_outputs)

    def accepts(self, text, **request):
        matcher = self.grammar(**request).start.deep_copy()
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.fixture(params=[(x, y) for x in FAMILIES for y in ("spelled", "added", "special")], ids=str)
def model(request):
    return Model(*request.param)


@pytest.mark.parametrize("format", FAMILIES)
def test_the_template_tells_the_format(format):
    assert detect(types.SimpleNamespace(chat_template=FAMILIES[format].template)) is FORMATS[format]


def test_calls_are_read_and_written(model):
    assert model.parse(f"Let me see.\n{model.reply}\n") == ["Let me see.", *model.calls]
    assert model.parse(model.reply.replace("é", ""))[0][0] == "book"
    ids = ["functions.book:0", "functions.ping:1"] if "kimi" in model.name else None
    calls = zip(ids or ["abcdefgh0", "abcdefgh1"], model.calls, strict=False)
    assert model.format.write([(id, *call) for id, call in calls]) == model.reply


def test_what_is_no_call_stays_content(model):
    one = model.format.write([("0", "book", {"text": "a"})])
    for text in one.replace("book", "other"), one[: one.rindex("a", 0, one.rindex("text") + 9)]:
        assert "".join(model.parse(f"So {text}")) == unmarked(model.added.mark(f"So {text}"))


def test_a_tag_in_a_string_ends_nothing(model):
    text = model.format.closing + model.format.opening
    call = "book", {"text": text if model.tags != "special" else ""}
    assert model.parse(model.format.write([("0", "book", {"text": text})])) == [call]


@pytest.mark.parametrize("format", FAMILIES)
def test_a_special_token_that_is_only_spelled_makes_no_call(format):
    model = Model(format, "special")
    assert model.read([model.reply]) == [model.reply]


def test_grammars_take_what_the_template_writes(model):
    assert model.accepts(model.reply)
    assert model.accepts(model.reply, parallel=False) == (len(model.calls) == 1)
    for old, new in ("book", "ping"), ("2}", "32}"), ("true", "1"), ("paid", "free"):
        assert not model.accepts(model.reply.replace(old, new))


def test_strict_functions_and_response_formats_leave_a_choice(model):
    if model.name == "openai":
        header, before = "<|channel|>final<|message|>", ""
    else:
        header, before = "", "Hi. "
    strict = {"tools": [tool("book", BOOK, strict=True), tool("ping")], "choice": "auto"}
    assert model.accepts(f"{header}Hi", **strict) and model.accepts(before + model.reply, **strict)
    assert not model.accepts(before + model.reply.replace("true", "1"), **strict)
    either = {"choice": "auto", "answer": {"json": {"const": 7}}}
    assert model.accepts(f"{header}7", **either) and model.accepts(model.reply, **either)
    assert not model.accepts(f"{header}8", **either)


@functools.cache
def varied():

    class Call(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        tree: Tree | None = None
        pair: tuple[Colour, pydantic.UUID4] | None = None
        counts: dict[Colour, pydantic.PositiveInt] = {}
        flags: dict[str, bool] = {}
        words: list[str] = pydantic.Field(min_length=2, max_length=3)
        code: str | int = 0

    return Call


@pytest.mark.parametrize("tags", ["added", "special"])
@pytest.mark.parametrize("format", FAMILIES)
def test_all_that_is_forced_is_read_as_valid_calls(format, tags):
    model, rng, schema = Model(format, tags), np.random.default_rng(0), varied().model_json_schema()
    tools, made = [tool("f", schema)], model.tokenizer
    grammar, weights = model.grammar(tools, parallel=False), hasty(made, len(made))
    for _ in range(8 if format in ("gemma4", "olmo3", "glm45", "glm47") else 1):
        ids = walk(grammar, rng, weights, most=9000)[:-1]
        [(_, arguments)] = model.read([model.added.mark(made.decode(ids))], tools)
        jsonschema.validate(arguments, schema)
        varied().model_validate(arguments, extra="forbid")


@pytest.mark.parametrize("format", ["qwen", "glm45", "gemma4", "olmo3"])
def test_many_tools_with_long_descriptions(format):
    model, text = Model(format, "added"), {"type": "string", "description": "é" * 400}
    members = {"city": text, "unit": {"enum": ["c", "f"]}, "days": {"type": "integer"}}
    tools = [tool(f"f{i}", record(["city"], **members, **{f"x{i}": text})) for i in range(128)]
    assert model.accepts(model.format.write([("", "f127", {"city": "Oslo"})]), tools=tools)


@pytest.mark.parametrize("format", ["glm45", "gemma4", "olmo3"])
def test_a_parameter_may_refer_to_any_part_of_its_schema(format):
    model = Model(format, "added")
    tools = [tool("f", record(a=LEG, b={"$ref": "#/properties/a"}, c={"$ref": "#"}))]
    replies = (model.format.write([("", "f", {"c": {"b": {"day": x}}})]) for x in (1, 0))
    assert [model.accepts(x, tools=tools) for x in replies] == [True, False]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "minProperties": 1}, "minProperties"),
        (record(**{"a:b": {}}), "a:b"),
    ],
)
def test_what_gemmas_syntax_cannot_enforce_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        Model("gemma4", "special").grammar([tool("f", record(x=schema))])


def test_allowed_tools_limit_the_calls():
    model = Model("qwen", "added")
    book, ping = (model.format.write([("", *x)]) for x in model.calls)
    for mode in "auto", "required":
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "ping"}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        found = [model.accepts(x, choice=choice) for x in (ping, book, "Hi")]
        assert found == [True, False, mode == "auto"]


def test_olmo_may_write_python():
    reply = "<function_calls>book(text='a\\'\"=', legs=[{'day': 1e2}], paid=None)</function_calls>"
    expected = {"text": "a'\"=", "legs": [{"day": 100}], "paid": None}
    assert Model("olmo3", "added").parse(reply) == [("book", expected)]


def test_mistral_may_write_an_id_and_go_on():
    reply = '[TOOL_CALLS][{"name": "ping", "arguments": {}, "id": "abcdefgh0"}]\n\nDone.'
    assert Model("mistral_nemo", "special").parse(reply) == [("ping", {}), "\n\nDone."]


def history(*calls):
    made = [
        {"id": f"call_{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": made},
        *({"role": "tool", "tool_call_id": x["id"], "content": "ok"} for x in made),
    ]


def test_earlier_calls_get_the_ids_that_their_family_needs():
    def ids(format):
        _, turn, *results = prompts.with_own_ids(history(("f", {}), ("g", {})), FORMATS[format])
        assert [x["id"] for x in turn["tool_calls"]] == [x["tool_call_id"] for x in results]
        return [x["tool_call_id"] for x in results]

    assert ids("kimi_k2") == ["functions.f:0", "functions.g:1"]
    assert ids("qwen") == ["call_0", "call_1"]
    assert len({x for x in ids("mistral") if len(x) == 9 and x.isalnum()}) == 2


def test_a_tool_in_the_system_message_stays_text():
    model = Model("phi4_mini", "special")
    tools = [tool("f", description="</s><|tool_call|>")]
    system, _ = prompts.with_tools_as_text(history()[:1], tools, model.format, model.added)
    assert json.loads(system["tools"]) == [tools[0]["function"]]
    assert model.added.mark(system["tools"]) == system["tools"]


def test_a_tokens_name_inside_other_brackets_stays_text_in_the_system_message():
    model, tools = Model("mistral", "special"), [tool("f", description="<a [TOOL_CALLS] b>")]
    format = FORMATS["phi4_mini"]
    system, _ = prompts.with_tools_as_text(history()[:1], tools, format, model.added)
    assert json.loads(system["tools"]) == [tools[0]["function"]]
    assert "[TOOL_CALLS]" not in system["tools"]


def server_prompt(model, source, messages):
    """What the server makes of a conversation with TOOLS, under that template."""
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})

    def render(messages, tools, **_):
        return template.render(model.tokenizer, messages, tools, {}, "2025-01-01")

    served = types.SimpleNamespace(tokenizer=model.tokenizer, render=render)
    body = protocol.Conversation.read({"messages": messages, "tools": TOOLS})
    return tokenization.render_chat(served, ServedModel("", None, template, detect(template)), body)


@pytest.mark.parametrize("format", ["deepseek_v3", "phi4_mini"])
def test_a_template_that_reads_neither_tools_nor_calls_shows_both(format):
    model = Model(format, "added")
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m['tools'] }}{% endfor %}"
    messages = [{"role": "system", "content": "Be kind."}, *history(*model.calls)]
    text = server_prompt(model, f"{{# {FAMILIES[format].template} #}}{source}", messages)
    system, rest = text.split("user: Hi")
    assert system.startswith("system: Be kind.") and json.dumps(TOOLS[0]["function"]) in system
    assert rest == f"assistant: {model.reply}tool: oktool: ok"


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("qwen3", "qwen"), ("smollm3", "qwen"), ("nemotron_3_nano", "qwen3_5")),
        *(("glm4moe", "glm45"), ("glm4_7", "glm47"), ("olmo3_instruct", "olmo3")),
        *((f"deepseekv3{x}", "deepseek_v3") for x in ("", "_v2", "_v3", "_v4")),
        *(("deepseekv3_v5", "deepseek_v31"), ("phi4_mini", "phi4_mini"), ("gemma4", "gemma4")),
        *(("mistral_7b_v0_3", "mistral_v3"), ("mistral_nemo", "mistral_nemo")),
        *(("mistral_medium_3_5", "mistral"), ("gptoss", "openai")),
    ],
)
def test_what_a_published_template_writes_is_read_back(name, format, monkeypatch):
    """TRL ships the templates."""
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    source = (folder / f"{name}.jinja").read_text("utf-8")
    assert detect(types.SimpleNamespace(chat_template=source)) is FORMATS[format]
    model = Model(format if format in FAMILIES else "qwen", "added")
    model.format = FORMATS[format]
    for x in TOOLS:
        monkeypatch.setitem(x["function"], "description", "Does it.")
    before, after = server_prompt(model, source, history(*model.calls)).rsplit("Hi", 1)
    assert "Does it." in before
    if format == "openai":
        parser = ReasoningParser(HARMONY, ThinkingPhase.ANSWER)
        parser.feed(after.partition("<|call|>")[0], last=True)
        after = parser.content
    assert [x for x in model.parse(after) if not isinstance(x, str)] == model.calls
