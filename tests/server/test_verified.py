"""`fnllm verify --base_url` on fnllm's own server, as it is and with a planted fault."""

import json
import random

import pytest

from fnllm import cli
from fnllm.runtime.model_runner import ModelRunner
from fnllm.tools.verify import server_check
from tests.server import faulty, servers

PROMPTS = 4
FLAGS = f"--num_prompts={PROMPTS}", "--prompt_words=64", "--max_tokens=12", "--json"


@pytest.fixture
def verify(capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", servers.KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(client, *flags):
        status = cli.main(["verify", f"--base_url={client.url}", *FLAGS, *flags])
        return status, json.loads(capsys.readouterr().out)["disturbances"]

    return run


def test_every_pass_happens_and_is_identical_run_after_run(client, verify):
    for flags in [], [], ["--chat"], ["--salt"]:
        status, passes = verify(client, "--identical", *flags)
        assert status == 0
        assert [x["happened"] for x in passes] == [True] * 3
        assert [x["verdict"] for x in passes] == ["reference", "identical", "identical"]
        assert passes[1]["evidence"]["hits"] == 2 * PROMPTS
        cold, _, concurrent = (x["evidence"]["tokens reused"] for x in passes)
        assert (cold == concurrent == 0) == ("--salt" in flags)


def test_a_fault_in_the_cache_shows_only_once_it_is_used(client, engine, verify, monkeypatch):
    ask = server_check.ask

    def run(client):
        """With the same noise every time. Also returns the outputs, as they came."""
        rng, outputs = random.Random(0), []

        def recorded(*args):
            outputs.append((reply := ask(*args)).output)
            return reply

        monkeypatch.setattr(server_check, "noise", lambda: rng.randbytes(12).hex())
        monkeypatch.setattr(server_check, "ask", recorded)
        return *verify(client, "--max_drift=0.02"), outputs  # A random model is nearly flat.

    status, _, right = run(client)
    assert status == 0
    monkeypatch.setattr(ModelRunner, "_request_mask_inputs", faulty.plant)
    with servers.threaded(engine) as (broken, _):
        status, (cold, cached, _), outputs = run(broken)
    assert outputs[:PROMPTS] == right[:PROMPTS]
    assert (status, cold["ok"], cached["happened"], cached["verdict"]) == (1, True, True, "drift")
    # The tokens alone would not have told.
    rows = zip(cached["report"]["rows"], outputs[PROMPTS:], right[PROMPTS:], strict=False)
    assert any(row["kind"] == "drift" and x.tokens == y.tokens for row, x, y in rows)
