"""No client can learn of another's prompts from the prefix cache."""

import pytest

from tests import checkpoints, engines, traces
from tests.engines import PAGE, prompt
from tests.server import servers
from tests.server.servers import HI

KEYS = "first-key", "second-key"
FIELDS = "safety_identifier", "user", "prompt_cache_key", "cache_salt"


@pytest.fixture(scope="module")
def client(tiny):
    with engines.make(tiny) as engine, servers.threaded(engine, api_key=KEYS) as (client, _):
        yield client


def bearer(key):
    return {"Authorization": f"Bearer {KEYS[key]}"}


def ask(client, ids, key=0, **fields):
    body = {"prompt": ids, "max_tokens": 1} | fields
    return client.http.post("/v1/completions", json=body, headers=bearer(key)).json()


def cached(*args, **fields):
    return ask(*args, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("field", FIELDS)
def test_each_name_has_a_cache_of_its_own(client, field):
    ids = prompt(40, FIELDS.index(field))
    assert [cached(client, ids, **{field: "alice"}) for _ in range(2)] == [0, 39]
    other = FIELDS[FIELDS.index(field) - 1]
    strangers = {field: "bob"}, {}, {other: "alice"}, {field: "alice", other: "x"}
    assert [cached(client, ids, **x) for x in strangers] == [0] * len(strangers)
    assert cached(client, ids, key=1, **{field: "alice"}) == 0


def test_each_api_key_has_a_cache_and_explanations_of_its_own(client):
    reply = ask(client, prompt(40, 10))
    assert [cached(client, prompt(40, 10), key=x) for x in (1, 0)] == [0, 2 * PAGE]
    route = f"/v1/explanations/{reply['id']}"
    assert [client.http.get(route, headers=bearer(x)).status_code for x in (0, 1)] == [200, 404]
    assert client.http.get(route).status_code == 401


def test_a_caller_without_a_name_cannot_guess_a_token_at_a_time(client):
    def learnt(guess):
        before = client.http.get("/metrics", headers=bearer(0)).text
        reply = ask(client, [[*known, guess, 9]] * 2)
        told = client.http.get(f"/v1/explanations/{reply['id']}", headers=bearer(0)).json()
        assert f"reused {PAGE} of the {PAGE} tokens" in told["text"]
        counted = cached_total(client.http.get("/metrics", headers=bearer(0)).text)
        figures = [told[x] for x in ("matched", "reused", "lost_to_pages", "lost_to_snapshots")]
        return reply["usage"], figures, counted - cached_total(before)

    def cached_total(page):
        return sum(
            float(x.split()[-1])
            for x in page.splitlines()
            if 'kind="cached"' in x and "_total" in x
        )

    known, secret = prompt(PAGE + 3, 11), 77
    ask(client, [*known, secret, 5])
    assert learnt(secret) == learnt(secret + 1)


def test_a_named_caller_is_told_every_token(client):
    ask(client, prompt(21, 12), user="alice")
    reply = ask(client, prompt(21, 12), user="alice")
    told = client.http.get(f"/v1/explanations/{reply['id']}", headers=bearer(0)).json()
    assert told["reused"] == 20


def test_a_trace_holds_no_key_or_name(tiny, tmp_path):
    with (
        engines.make(tiny, trace=tmp_path) as engine,
        servers.threaded(engine, api_key=KEYS) as (client, _),
    ):
        ask(client, [5], user="alice", cache_salt="pepper")
    [request] = traces.read(tmp_path, "requests")
    assert request["cache_salt"]
    assert not any(x in str(request) for x in (*KEYS, "alice", "pepper"))


def test_the_fingerprint_has_the_limit_only_where_it_ends_a_choice(client, library):
    def fingerprint(length, max_tokens):
        reply = ask(client, [5] * length, max_tokens=max_tokens, ignore_eos=True)
        return reply["system_fingerprint"]

    longest = library.max_model_len
    assert (
        fingerprint(longest - 3, 2) == f"fp_{library.fingerprint()}" != fingerprint(longest - 3, 9)
    )


def test_a_reply_has_the_date_that_its_template_was_given(tmp_path):
    checkpoints.write(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}")
    with (
        engines.make(tmp_path, chat_template_date="2020-02-29") as engine,
        servers.threaded(engine) as (client, _),
    ):
        usual = client.chat(HI, max_tokens=1)
        own = client.chat(
            HI, {"chat_template_kwargs": {"chat_template_date": "1999-12-31"}}, max_tokens=1
        )
    assert (usual.chat_template_date, own.chat_template_date) == ("2020-02-29", "1999-12-31")
    assert usual.system_fingerprint != own.system_fingerprint


def test_nor_does_the_work_done_tell_a_right_guess(client):
    def steps(guess):
        """With one token more reused, the rest would fit in one step."""
        reply = ask(client, [*known, guess] + [9] * engines.BUDGET)
        told = client.http.get(f"/v1/explanations/{reply['id']}", headers=bearer(0)).json()
        return [x["steps"] for x in told["spans"]]

    known = prompt(PAGE + 4, 13)
    ask(client, [*known, 77, 78])
    assert steps(76) == steps(77) == [2]
