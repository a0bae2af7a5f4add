"""OpenAI's and vLLM's fields beyond the sampling ones, and a prompt past the context."""

import pytest

from tests import engines
from tests.engines import LONGEST
from tests.server import servers
from tests.server.servers import HI, events

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
SAMPLED = {"seed": 0, "max_tokens": 5}
BODIES = {CHAT: {"messages": HI} | SAMPLED, TEXT: {"prompt": "a"} | SAMPLED, EMBED: {"input": "a"}}
LABELS = {"metadata": {"run": "1"}, "request_id": "mine", "session_id": "ours"}
LABELS |= {"mm_processor_kwargs": {"fps": 1}, "media_io_kwargs": {}, "truncation_side": "left"}
OPENAIS = {
    "verbosity": "low",
    "store": True,
    "service_tier": "flex",
    "prediction": {"type": "content", "content": "Hello"},
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "stop": "",
    "stream_options": {"include_obfuscation": True, "continuous_usage_stats": True},
}
VLLMS = {
    "length_penalty": 0.6,
    "spaces_between_special_tokens": False,
    "stream_interval": 4,
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "routed_experts_prompt_start": 0,
    "watermarking": False,
    "return_prompt_text": False,
    "kv_transfer_params": {},
    "ec_transfer_params": {},
    "vllm_xargs": {},
    "stop": [""],
}


def post(client, path, **fields):
    return client.http.post(path, json=BODIES.get(path, {}) | fields)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, x) for path in (CHAT, TEXT) for x in (LABELS, OPENAIS, VLLMS)),
        (CHAT, {"documents": []}),
        (EMBED, LABELS | {"embed_dtype": "float32", "endianness": "native"}),
    ],
)
def test_a_field_that_cannot_change_the_output_is_accepted(client, path, fields):
    plain, given = post(client, path), post(client, path, **fields)
    assert given.status_code == 200, given.text
    name = "data" if path == EMBED else "choices"
    assert given.json()[name] == plain.json()[name]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "audio", {"voice": "ash", "format": "wav"}),
        (CHAT, "moderation", {"model": "omni-moderation-latest"}),
        (CHAT, "web_search_options", {}),
        (CHAT, "return_prompt_text", True),
        (CHAT, "documents", [{"text": "The template does not read this."}]),
        (TEXT, "use_beam_search", True),
        (TEXT, "watermarking", True),
        (TEXT, "skip_special_tokens", False),
        (TEXT, "prompt_logprobs", 0),
        (TEXT, "logprob_token_ids", [5]),
        (TEXT, "repetition_detection", {"min_count": 2}),
        (TEXT, "truncation_side", "right"),
        (TEXT, "kv_transfer_params", {"do_remote_decode": True}),
        (TEXT, "vllm_xargs", {"a": 1}),
        (TEXT, "guided_regex", "a"),
        (TEXT, "stop", [None]),
        (EMBED, "embed_dtype", "float16"),
        (EMBED, "endianness", "big"),
    ],
)
def test_one_that_would_and_is_not_supported_is_refused(client, path, name, value):
    response = post(client, path, **{name: value})
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]


def test_an_empty_stop_string_leaves_the_others(client):
    fields = {"structured_outputs": {"choice": ["abcd"]}, "stop": ["", "c"]}
    assert post(client, TEXT, **fields).json()["choices"][0]["text"] == "ab"


def test_documents_reach_the_template(tiny):
    template = "{% for x in documents %}{{ x.text }}{% endfor %}{{ messages[0].content }}"
    fields = {"messages": HI, "documents": [{"text": "ab"}]}
    with (
        engines.make(tiny, chat_template=template) as engine,
        servers.threaded(engine) as (client, _),
    ):
        tokens = post(client, "/tokenize", **fields).json()["tokens"]
        assert engine.tokenizer.decode(tokens) == "abHi"
        twice = post(client, "/tokenize", **fields, chat_template_kwargs={"documents": []})
        assert "either as a field or" in twice.json()["error"]["message"]


@pytest.mark.parametrize(("path", "fields"), [(CHAT, {}), (TEXT, {"prompt": [[5], [6, 7]]})])
def test_continuous_usage_counts_each_choices_tokens_so_far(client, path, fields):
    options = {"include_usage": True, "continuous_usage_stats": True}
    more = {"n": 2, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    response = post(client, path, stream=True, stream_options=options, **more, **fields)
    *chunks, last = events(response.text)
    lengths = [1, 2] if fields else [last["usage"]["prompt_tokens"]]
    counts = [0] * 2 * len(lengths)
    for chunk in chunks:
        [choice] = chunk["choices"]
        counts[i := choice["index"]] += len(choice["token_ids"])
        assert list(chunk["usage"].values()) == [x := lengths[i // 2], counts[i], x + counts[i]]
    assert set(counts) == {20} and last["usage"]["completion_tokens"] == sum(counts)


def test_obfuscation_hides_the_lengths_of_tokens(client):
    def sizes(**options):
        more = {"stream": True, "stream_options": options, "logprobs": 1, "max_tokens": 30}
        return {len(x) for x in post(client, TEXT, **more).text.split("\n\n")[:-2]}

    assert len({x % 256 for x in sizes(include_obfuscation=True)}) == 1 < len(sizes())


def long(length):
    return [{"role": "user", "content": "x" * length}]


@pytest.mark.parametrize(
    ("path", "fields", "field", "tokens"),
    [
        *((TEXT, {"prompt": [5] * LONGEST, "stream": x}, "prompt", LONGEST) for x in (False, True)),
        *((CHAT, {"messages": long(3000), "stream": x}, "messages", 3018) for x in (False, True)),
        (TEXT, {"prompt": [[5], [5] * 3000], "echo": True, "logprobs": 1}, "prompt", 3000),
        (TEXT, {"prompt": "x" * 10**5}, "prompt", None),
        (CHAT, {"messages": long(10**5)}, "messages", None),
        (CHAT, {"messages": long(2000), "min_tokens": 400, "max_tokens": 400}, "messages", None),
        (EMBED, {"input": [[5], [5] * (LONGEST + 1)]}, "input", LONGEST + 1),
        (EMBED, {"input": None, "messages": long(10**5)}, "input", None),
        ("/classify", {"input": [5] * 3000}, "input", 3000),
        ("/tokenize", {"messages": long(3000)}, "messages", 3018),
    ],
)
def test_a_prompt_past_the_context_gets_openais_error(client, path, fields, field, tokens):
    response = post(client, path, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    found = f"your {field} resulted in {tokens}" if tokens else "you requested more"
    start = f"This model's maximum context length is {LONGEST} tokens. However, {found} tokens."
    assert error["message"].startswith(start)
    assert "context_length_exceeded" in error["message"]  # LangChain looks only there.


def test_no_other_error_has_that_code(client):
    assert post(client, TEXT, prompt=[5] * (LONGEST - 1)).json()["usage"]["completion_tokens"] == 1
    for fields in {"prompt": [300]}, {"stop": ["a"] * 65}, {"prompt": []}:
        assert post(client, TEXT, **fields).json()["error"]["code"] is None
