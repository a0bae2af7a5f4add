"""Replays what Inspect AI, LiteLLM, LangChain and guidellm have sent.

`python -m experiments.clients --record tests/data/client-requests.jsonl` records it again.
"""

import json
from pathlib import Path

import pytest

from tests import engines
from tests.server import servers

RECORDED = Path(__file__).parents[1] / "data" / "client-requests.jsonl"
ROWS = [json.loads(x) for x in RECORDED.read_text().splitlines()]
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def client(tiny):
    with (
        engines.make(tiny, chat_template=TEMPLATE) as engine,
        servers.threaded(engine, tool_call_parser="qwen") as (client, _),
    ):
        yield client


@pytest.mark.parametrize("name", ["inspect_ai", "litellm", "langchain", "guidellm"])
def test_each_request_is_answered_or_is_past_the_context(client, name):
    rows = [x for x in ROWS if x["client"] == name]
    assert {(x["status"], x["error"]) for x in rows} == {
        (200, None),
        (400, "context_length_exceeded"),
    }
    for row in rows:
        body = row["body"] and row["body"] | {"model": servers.NAME}
        response = client.http.request(row["method"], row["path"], json=body)
        assert response.status_code == row["status"], response.text
        is_stream = response.is_success and body and body.get("stream")
        reply = servers.events(response.text)[-1] if is_stream else response.json()
        assert reply.get("error", {}).get("code") == row["error"]
        assert row["error"] or not body or reply["usage"]["prompt_tokens"]
