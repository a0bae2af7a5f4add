"""Bad requests to a server process. Each gets an error object, before any stream starts."""

import json

import openai
import pytest

from tests.engines import LONGEST
from tests.server.servers import HI, KEY

TOOL = {"type": "function", "function": {"name": "f"}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def message_of(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt is required"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": 5}, "prompt must be"),
        ({"prompt": HI}, "messages go to"),
        ({"prompt": [5] * LONGEST}, "max_model_len"),
        ({"prompt": [[5], [-1]]}, "prompt holds -1"),
        ({"prompt": [300]}, "prompt holds 300"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_k": 0.5}, "top_k"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"300": 1}}, "logit_bias"),
        ({"logit_bias": {"300": 1}, "echo": True, "logprobs": 1}, "logit_bias"),
        (
            {"prompt": [[5], [5] * (LONGEST - 1)], "min_tokens": 900, "max_tokens": 900},
            "min_tokens",
        ),
        ({"n": 9}, "the limit is 8"),
        ({"prompt": ["a"] * 3, "n": 3}, "the limit is 8"),
        ({"stop": ["a"] * 65}, "the limit is 64"),
        ({"stop": "a" * 1025}, "1024"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"continuous_usage_stats": 1}}, "continuous_usage_stats"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"cache_salt": "a" * 1025}, "the limit is 1024"),
        ({"structured_outputs": {"regex": "a\\"}}, "lone backslash"),
        ({"priority": 2**31}, "priority"),
        ({"best_of": 2}, "best_of can only be 1"),
        ({"suffix": "end"}, "suffix"),
        ({"temprature": 0}, "temprature"),
        ({"structured_outputs": {"regex": "("}}, "cannot be compiled"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        (schema(None), "response_format.json_schema.schema is required"),
        (schema({"description": "a" * 2**16}), "65536"),
        (schema({}) | {"structured_outputs": {"regex": "a"}}, "only one of"),
    ],
)
def test_a_bad_completion(client, fields, cause):
    body = {"prompt": "a", "stream": True} | fields
    assert cause in message_of(client.http.post("/v1/completions", json=body))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": ["Hi"]}, "messages[0] must be an object"),
        ({"messages": [{"role": "user"}]}, "text content"),
        ({"messages": [{"role": "ghost", "content": "a"}]}, "no ghosts"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "type text"),
        ({"messages": [{"role": "user", "content": "x" * LONGEST}]}, "max_model_len"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template": "{{ 1 }}"}, "not supported"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"tools": [{"type": "retrieval"}]}, "tools[0]"),
        ({"tool_choice": "required"}, "no tools"),
        (
            {"structured_outputs": {"regex": "a"}, "tools": [TOOL], "tool_choice": "required"},
            "a forced tool cannot go with",
        ),
    ],
)
def test_a_bad_chat(client, fields, cause):
    body = {"messages": HI, "stream": True} | fields
    assert cause in message_of(client.http.post("/v1/chat/completions", json=body))


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/tokenize"])
@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"top_p": NaN}', rb'{"cache_salt": "\ud800"}'],
    ids=lambda x: repr(x[:20]),
)
def test_a_body_that_is_not_a_json_object(client, path, raw):
    assert message_of(client.http.post(path, content=raw)).startswith("the body")


@pytest.mark.parametrize("tokens", [[-1], [2**40], ["a"], "a"])
def test_bad_tokens_to_detokenize(client, tokens):
    assert "tokens" in message_of(client.http.post("/detokenize", json={"tokens": tokens}))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(client, chunked):
    def post(size):
        raw = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(size)
        return client.http.post("/v1/completions", content=iter([raw]) if chunked else raw)

    assert post(200_000).status_code == 200
    assert "200000 bytes" in message_of(post(200_001), 413)


def test_a_model_is_a_listed_name_and_never_a_path(client, tiny):
    with pytest.raises(openai.NotFoundError) as caught:
        client.complete("a", model=str(tiny))
    assert caught.value.code == "model_not_found"


def test_unknown_routes_and_methods(client):
    assert message_of(client.http.post("/v1/moderations"), 404)
    assert "chat completions" in message_of(client.http.post("/v1/responses"), 404)
    assert message_of(client.http.get("/v1/completions"), 405)


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_only_health_needs_no_key(client, given):
    headers = {"Authorization": given.encode()}
    for path in "/v1/models", "/metrics", "/v1/explanations/x", "/health/../metrics", "/nothing":
        assert KEY not in message_of(client.http.get(path, headers=headers), 401)
    assert message_of(client.http.post("/tokenize", json={"prompt": "a"}, headers=headers), 401)
    assert client.http.get("/health", headers=headers).status_code == 200


def test_a_clients_text_reaches_no_header_and_no_metric(client):
    text = 'marker"} 1\r\nSet-Cookie: marker'
    labels = {"prompt": text, "user": text, "cache_salt": text}
    named = labels | {"model": text}
    responses = [client.http.post("/v1/completions", json=x) for x in (labels, named)]
    responses += [client.http.get(x) for x in ("/marker%0d%0a", "/v1/models/marker/", "/health/")]
    assert [x.status_code for x in responses] == [200, 404, 404, 404, 404]
    assert not any("marker" in str(x.headers.raw) for x in responses)
    assert "marker" not in client.http.get("/metrics").text


def test_a_grammar_that_fails_midway_is_the_clients_fault(client):
    body = {"prompt": "a", "structured_outputs": {"grammar": 'start: "a" </s>'}}
    assert "structured_outputs failed" in message_of(
        client.http.post("/v1/completions", json=body), 422
    )


def test_text_to_tokenize_has_a_limit(client):
    response = client.http.post("/tokenize", json={"prompt": "a" * (16 * LONGEST + 1)})
    assert f"the limit is {16 * LONGEST}" in message_of(response)


def test_no_depth_of_nesting_is_the_servers_fault(client):
    tool = json.dumps({"type": "function", "function": {"name": "f", "parameters": {"default": 0}}})
    for depth in range(960, 1000):
        deep = tool.replace("0", "[" * depth + "]" * depth)
        raw = f'{{"messages": {json.dumps(HI)}, "tool_choice": "required", "tools": [{deep}]}}'
        message_of(client.http.post("/v1/chat/completions", content=raw))
