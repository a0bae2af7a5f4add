"""A request with many prompts holds up neither the queue nor the steps."""

import concurrent.futures
import threading

import pytest

from tests import engines, traces
from tests.engines import SLOTS, prompt
from tests.server import servers

MANY = [prompt(5, i) for i in range(5 * SLOTS)]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": MANY, "max_tokens": 6, "ignore_eos": True}),
        ("/v1/embeddings", {"input": MANY}),
    ],
)
def test_a_plain_request_passes_the_prompts_of_another(tiny, tmp_path, path, body):
    with engines.make(tiny, trace=tmp_path / "trace") as engine:
        with (
            servers.threaded(engine, allowed_weights_dir=tmp_path) as (client, _),
            concurrent.futures.ThreadPoolExecutor() as threads,
        ):
            client.http.post("/pause").raise_for_status()
            many = threads.submit(client.http.post, path, json=body)
            servers.until(lambda: client.metric("pending_choices") == len(MANY))
            plain = threads.submit(client.complete, [5], max_tokens=1)
            servers.until(lambda: client.metric("pending_choices") == len(MANY) + 1)
            client.http.post("/resume").raise_for_status()
            many.result().raise_for_status()
            name = plain.result().id
        starts = [x.request_id for x in engine.decisions if x.reason == "started"]
        assert starts.index(name) < 3 * SLOTS
        traces.check(engine, tmp_path / "trace")


def test_bad_words_are_tokenised_once_and_hold_up_no_step(engine, monkeypatch):
    threads, need = [], engine._preparer.input_processor._need_tokenizer

    def noting(user):
        threads.extend([threading.current_thread().name] * (user == "bad_words"))
        return need(user)

    monkeypatch.setattr(engine._preparer.input_processor, "_need_tokenizer", noting)
    with servers.threaded(engine) as (client, _):
        client.complete(MANY[:3], {"bad_words": ["cat"]}, max_tokens=1)
    assert [x.startswith("engine") for x in threads] == [False]
