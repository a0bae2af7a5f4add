"""`/v1/chat/completions` of a server process, with structured output and tools."""

import json

import jsonschema
import openai
import pytest

from fnllm import SamplingParams
from fnllm.errors import InputError
from fnllm.server import chat
from fnllm.server.options import ServerOptions
from fnllm.server.served_models import ServedModels
from tests import checkpoints
from tests.server.servers import HI, NAME

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": x, "parameters": SCHEMA}} for x in ("rain", "wind")
]
ARGUMENTS = '{"city": "Oslo", "metric": true}'


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {ARGUMENTS}}}\n</tool_call>'


def saying(text):
    """Makes the random model write this."""
    return {"structured_outputs": {"choice": [text]}}


def choice_of(client, stream, extra=None, **fields):
    """The only choice. A stream is put together by the client's own code."""
    fields |= {"model": NAME, "messages": HI, "extra_body": extra, "seed": 1}
    if not stream:
        return client.openai.chat.completions.create(**fields).choices[0]
    with client.openai.chat.completions.stream(**fields) as chunks:
        return chunks.until_done().current_completion_snapshot.choices[0]


@pytest.fixture
def prompt_of(library, monkeypatch):
    """The prompt that the server makes of a request, under another chat template."""
    served = ServedModels(library, ServerOptions(served_model_name=NAME, tool_call_parser="qwen"))

    def prompt(template, messages, **fields):
        monkeypatch.setattr(library.tokenizer, "chat_template", template)
        [ids] = chat.read(served, 0, {"messages": messages} | fields).prompts
        return library.tokenizer.decode(ids)

    return prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_the_librarys_bits(client, library, stream):
    [out] = library.chat(HI, SamplingParams(max_tokens=30, seed=1, logprobs=2))
    choice = choice_of(client, stream, max_completion_tokens=30, logprobs=True, top_logprobs=2)
    assert (choice.message.role, choice.message.content) == ("assistant", out.text)
    assert choice.finish_reason == out.finish_reason
    rated = choice.logprobs.content
    assert [x.logprob for x in rated] == out.logprobs
    tops = [[y.logprob for y in x.top_logprobs] for x in rated]
    assert tops == [list(x.values()) for x in out.top_logprobs]
    whole = library.tokenizer.decode(out.token_ids)
    assert b"".join(bytes(x.bytes) for x in rated).decode(errors="replace") == whole


def test_messages_become_transformers_token_ids(client, library):
    parts = [{"type": "text", "text": x} for x in ("a", "b")]
    given = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a\nb"}]
    for extra, keywords in [
        ({}, {"add_generation_prompt": True}),
        ({"chat_template_kwargs": {"name": "bot"}}, {"add_generation_prompt": True, "name": "bot"}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
    ]:
        reply = client.chat(given, extra | {"return_token_ids": True}, max_tokens=1)
        expected = library.tokenizer.apply_chat_template(meant, **keywords)["input_ids"]
        assert reply.prompt_token_ids == expected


def test_each_streamed_choice_has_a_role_first_and_a_reason_last(client):
    fields = {"n": 2, "max_tokens": 9, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat(HI, {"ignore_eos": True}, **fields, stream=True)
    assert {x.object for x in chunks} == {"chat.completion.chunk"}
    for index in 0, 1:
        own = [x for chunk in chunks for x in chunk.choices if x.index == index]
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 18)


def test_the_clients_helper_puts_several_choices_together(client):
    fields = {"n": 3, "seed": 1, "max_tokens": 8, "logprobs": True}
    with client.openai.chat.completions.stream(model=NAME, messages=HI, **fields) as stream:
        chunks = [x.chunk.choices[0] for x in stream if x.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices
    for ours, whole in zip(streamed, client.chat(HI, **fields).choices, strict=True):
        assert ours.logprobs.content == whole.logprobs.content
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
    opening = {"role": "assistant", "content": ""}
    assert [(x.index, x.delta.to_dict(), x.logprobs) for x in chunks[:3]] == [
        (i, opening, None) for i in range(3)
    ]


def test_fields_that_ask_nothing_are_accepted(client):
    harmless = {"user": "me", "store": False, "tools": [], "tool_choice": "none", "stop": None}
    harmless |= {"response_format": {"type": "text"}, "audio": None, "logit_bias": {}, "n": 1}
    plain, labelled = (client.chat(HI, x, seed=0, max_tokens=5) for x in ({}, harmless))
    assert labelled.choices == plain.choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_json_schema_gives_the_librarys_json(client, library, stream):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    choice = choice_of(client, stream, response_format=format)
    [out] = library.chat(HI, SamplingParams(seed=1, structured_outputs={"json": SCHEMA}))
    assert (choice.message.content, choice.finish_reason) == (out.text, "stop")
    jsonschema.validate(json.loads(out.text), SCHEMA)


def test_json_object_and_regex(client):
    choice = choice_of(client, False, response_format={"type": "json_object"}, max_tokens=4)
    assert choice.message.content.startswith("{")
    text = choice_of(client, False, {"structured_outputs": {"regex": "[0-9]{5}"}}).message.content
    assert (len(text), text.isdecimal()) == (5, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", [None, "wind"])
def test_a_forced_call_fits_its_schema(client, stream, name):
    forced = {"type": "function", "function": {"name": name}} if name else "required"
    choice = choice_of(client, stream, tools=TOOLS, tool_choice=forced, parallel_tool_calls=False)
    [made] = choice.message.tool_calls
    assert made.function.name in ([name] if name else ["rain", "wind"])
    jsonschema.validate(json.loads(made.function.arguments), SCHEMA)
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_the_model_chooses_to_make_are_read(client, stream):
    text = f"Let me see.\n{call('rain')}\n{call('wind')}"
    choice = choice_of(client, stream, saying(text), tools=TOOLS)
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert [(x.function.name, x.function.arguments) for x in calls] == [
        ("rain", ARGUMENTS),
        ("wind", ARGUMENTS),
    ]
    assert len({x.id for x in calls}) == 2
    single = choice_of(client, stream, saying(text), tools=TOOLS, parallel_tool_calls=False)
    assert [x.function.name for x in single.message.tool_calls] == ["rain"]


def test_a_call_is_only_text_if_it_is_forbidden_or_cut_short(client):
    forbidden = choice_of(client, False, saying(call("rain")), tools=TOOLS, tool_choice="none")
    assert (forbidden.message.content, forbidden.message.tool_calls) == (call("rain"), None)
    cut = choice_of(client, False, saying(call("rain")), tools=TOOLS, max_tokens=20)
    assert (cut.message.content, cut.finish_reason) == (call("rain")[:20], "length")


def test_a_conversation_goes_on_after_a_call(client, prompt_of):
    message = choice_of(client, False, saying(call("rain")), tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "wet"}
    messages = [*HI, message.model_dump(), result]
    cities = "{% for x in m.tool_calls %}{{ x.function.arguments.city }}{% endfor %}"
    template = checkpoints.TEMPLATE.replace("{{ m.content }}", cities + "{{ m.content }}")
    prompt = prompt_of(template, messages, tools=TOOLS)
    assert prompt == f"<s>{json.dumps(TOOLS)}user: Hi\nassistant: Oslo\ntool: wet\nassistant:"
    assert prompt_of("{{ messages[1].tool_calls[0].function.name }}", messages) == "rain"
    # As SmolLM3's does, this template reads only the content.
    assert f"assistant: {call('rain')}\ntool: wet" in prompt_of(checkpoints.TEMPLATE, messages)
    as_text = "{{ 'With ' + messages[1]['tool_calls'][0]['function']['arguments'] }}"
    assert prompt_of(as_text, messages) == f"With {ARGUMENTS}"
    messages[1]["tool_calls"] *= 2
    with pytest.raises(InputError, match="shows only one call"):
        prompt_of(as_text, messages)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [*HI, {"role": "assistant", "contnet": "x"}]}, r"messages\[1\].contnet"),
        ({"messages": [HI[0] | {"images": ["abc"]}]}, r"messages\[0\].images"),
        ({"messages": [HI[0] | {"audio": {"id": "a"}}]}, r"messages\[0\].audio"),
        ({"chat_template_kwargs": {"add_generation_prompt": "false"}}, "prompt must be"),
        ({"chat_template_kwargs": {"continue_final_message": "false"}}, "message must be"),
    ],
)
def test_what_the_template_would_ignore_or_misread_is_refused(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat(HI, fields, max_tokens=1)


def test_only_tools_that_may_be_called_need_the_template_to_show_them(prompt_of):
    plain = "{{ messages[0].content }}"
    assert prompt_of(plain, HI, tools=TOOLS, tool_choice="none") == "Hi"
    assert json.dumps(TOOLS) in prompt_of(checkpoints.TEMPLATE, HI, tools=TOOLS, tool_choice="none")
    with pytest.raises(InputError, match="ignores them"):
        prompt_of(plain, HI, tools=TOOLS)


def test_a_message_may_have_openais_fields_and_the_templates(prompt_of):
    echoed = {"refusal": None, "annotations": [], "audio": {}, "function_call": {}, "parsed": {}}
    message = {"role": "assistant", "content": "a", "name": "bob", "images": None} | echoed
    for template in "{{ messages[0].thought }}", "{{ messages[0]['thought'] }}":
        assert prompt_of(template, [message | {"thought": "b"}]) == "b"
    with pytest.raises(InputError, match="thought"):
        prompt_of("A thought: {{ messages[0].thoughts }}", [message | {"thought": "b"}])


def test_with_a_response_format_the_reply_is_that_json_or_a_call(client):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": empty}}]
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 7}}}

    def begun_with(text):
        [token] = client.http.post("/tokenize", json={"prompt": text}).json()["tokens"][1:]
        given = {"tools": tools, "response_format": format, "logit_bias": {token: 100}}
        return client.chat(HI, temperature=0, max_tokens=99, **given).choices[0].message

    assert (begun_with("7").content, begun_with("7").tool_calls) == ("7", None)
    assert [x.function.name for x in begun_with("<").tool_calls] == ["f"]


def test_a_strict_function_is_enforced_once_the_model_begins_a_call(client):
    def ask(parameters=SCHEMA, extra=None, **more):
        function = {"name": "f", "parameters": parameters, **more}
        tools = [{"type": "function", "function": function}]
        return client.chat(HI, extra, tools=tools, max_tokens=3, logit_bias={255: 100}, seed=0)

    # The model would write one byte that is no UTF-8, which only a grammar forbids.
    first = [ask(strict=x).choices[0].message.content[0] == "\ufffd" for x in (False, True)]
    assert first == [True, False]
    with pytest.raises(openai.BadRequestError, match=r"tools cannot be enforced.*contains"):
        ask({"properties": {"x": {"type": "array", "contains": {"const": 1}}}}, strict=True)
    with pytest.raises(openai.BadRequestError, match=r"f cannot be enforced.*uniqueItems"):
        ask({"properties": {"x": {"type": "array", "uniqueItems": True}}}, strict=True)
    with pytest.raises(openai.BadRequestError, match=r"strict function cannot go with.*choice"):
        ask(extra=saying("Hi"), strict=True)
