"""`fnllm verify --base_url`, on mock servers. tests/server/test_verified.py has real ones."""

import collections
import contextlib
import http.server
import itertools
import json
import operator
import os
import socket
import subprocess
import sys
import threading
import zlib

import pytest

from fnllm import cli
from fnllm.tools.verify import server_check

KEY, PROMPTS = "sk-not-to-be-seen", 3
PASSES = "cold", *["cached"] * 2, "concurrent"  # By how often a prompt has come.


class Mock(http.server.ThreadingHTTPServer):
    """Has a prefix cache of a token per character. `change` may edit or replace each response."""

    def __init__(self, change=None, models=("m",), order=PASSES):
        super().__init__(("127.0.0.1", 0), Handler)
        self.change, self.models, self.order = change, models, order
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.seen, self.requests = collections.Counter(), []
        self.together = threading.Barrier(PROMPTS, timeout=60)

    def answer(self, body):
        if body is None:
            return {"data": [{"id": name} for name in self.models]}
        prompt = body.get("prompt") or body["messages"][0]["content"]
        cached = max((shared(x, prompt) for x in list(self.seen)), default=0)
        name = self.order[self.seen[prompt]]
        self.seen[prompt] += 1
        if name == "concurrent":
            self.together.wait()
        response = {
            "choices": [choice("messages" in body, -1 - zlib.crc32(prompt.encode()) / 2**32)],
            "usage": {"prompt_tokens_details": {"cached_tokens": cached}},
        }
        return (self.change and self.change(name, response)) or response


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        answer = self.server.answer(body)
        status, content, headers = answer if isinstance(answer, tuple) else (200, answer, {})
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )

    do_GET = do_POST

    def log_message(self, *_):
        pass


def shared(a, b):
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def choice(chat, logprob):
    tops = [{"a": -0.5, "x": -3.0}, {"b": logprob, "y": logprob - 0.1}]
    if chat:
        listed = [[{"token": k, "logprob": v} for k, v in top.items()] for top in tops]
        content = [top[0] | {"top_logprobs": top} for top in listed]
        return {"message": {"content": "ab"}, "logprobs": {"content": content}}
    logprobs = {"tokens": ["a", "b"], "token_logprobs": [-0.5, logprob], "top_logprobs": tops}
    return {"text": "ab", "logprobs": logprobs}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def start(*args, **kwargs):
            server = stack.enter_context(Mock(*args, **kwargs))
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def verify(capsys):
    def run(url, *flags):
        status = cli.main(["verify", f"--base_url={url}", f"--num_prompts={PROMPTS}", *flags])
        out, err = capsys.readouterr()
        assert KEY not in out + err
        return status, json.loads(out) if "--json" in flags and out else out, err

    return run


def outcomes(report):
    return {x["disturbance"]: (x["happened"], x["verdict"]) for x in report["disturbances"]}


def during(wanted, edit):
    """Edits the logprobs of one pass, or of all."""

    def change(name, response):
        if wanted in (name, "all"):
            edit(response["choices"][0]["logprobs"])

    return change


def moved(nats):
    def edit(logprobs):
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0]["a"] = -0.5 - nats

    return edit


def swapped(logprobs):
    best, second = logprobs["top_logprobs"][1].values()
    logprobs["tokens"][1], logprobs["top_logprobs"][1] = "y", {"y": best, "b": second}


def reusing(tokens):
    return lambda _, x: x["usage"]["prompt_tokens_details"].update(cached_tokens=tokens)


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_a_sound_server_passes_twice_with_standard_fields(serve, verify, chat):
    server = serve()
    for url in server.url, server.url.removesuffix("v1"):
        status, report, _ = verify(url, "--identical", "--json", *chat)
        assert (status, report["ok"], report["model"]) == (0, True, "m")
        assert outcomes(report) == {
            "cold": (True, "reference"),
            "cached": (True, "identical"),
            "concurrent": (True, "identical"),
        }
        assert report["disturbances"][2]["evidence"]["most in flight"] == PROMPTS
    assert list(server.seen.values()) == [4] * 2 * PROMPTS
    path, key, body = server.requests[-1]
    assert (path, key) == ("/v1/chat/completions" if chat else "/v1/completions", None)
    own = {"messages", "top_logprobs"} if chat else {"prompt"}
    assert body.keys() == {"model", "max_tokens", "temperature", "logprobs", *own}


def test_it_starts_no_backend(serve):
    command = [sys.executable, "-m", "fnllm", "verify", f"--base_url={serve().url}"]
    environment = os.environ | {"JAX_PLATFORMS": "none"}
    out = subprocess.check_output(
        [*command, f"--num_prompts={PROMPTS}"], env=environment, text=True
    )
    assert out.splitlines()[-1] == "3 passed, 0 failed"


@pytest.mark.parametrize("name", ["cached", "concurrent"])
@pytest.mark.parametrize(
    ("edit", "flags", "verdict", "status"),
    [
        (moved(0.3), [], "drift", 1),
        (moved(0.3), ["--max_drift=0.4"], "close", 0),
        (moved(1e-9), [], "close", 0),
        (moved(1e-9), ["--identical"], "close", 1),
        (swapped, [], "near_tie", 0),
        (swapped, ["--identical"], "near_tie", 1),
        (swapped, ["--tolerance=0.05"], "confident", 1),
        (swapped, ["--top=3"], "unjudged", 2),
    ],
)
def test_each_pass_is_judged_by_the_thresholds(serve, verify, name, edit, flags, verdict, status):
    found, report, err = verify(serve(during(name, edit)).url, "--json", *flags)
    assert (found, report["ok"]) == (status, status == 0)
    clean = dict.fromkeys(PASSES, (True, "identical")) | {"cold": (True, "reference")}
    assert outcomes(report) == clean | {name: (True, verdict)}
    assert (f"{name} pass's row '0' cannot be judged" in err) == (status == 2)


def test_a_failure_is_shown_as_compare_shows_it(serve, verify):
    _, out, _ = verify(serve(during("cached", moved(0.3))).url)
    assert "row '2 again': drift at token 0 (FAILED)" in out
    assert "took 'a' -0.8" in out
    assert out.endswith("2 passed, 1 failed\n")


def test_ids_among_token_text_are_reported(serve, verify):
    def change(name, response):
        during("cached", moved(0.3))(name, response)
        response["choices"][0]["logprobs"]["tokens"][1] = "token_id:7"

    status, report, _ = verify(serve(change).url, "--json")
    assert status == 1
    assert report["disturbances"][1]["report"]["rows"][0]["arms"][0]["after"] == ["a", 7]


def test_a_server_that_does_not_tell_of_its_cache(serve, verify):
    url = serve(lambda _, response: response.update(usage={"prompt_tokens_details": None})).url
    status, out, _ = verify(url)
    assert status == 0
    assert out.count("not told") == out.count(server_check.UNTOLD) == 2
    assert out.endswith("did not tell whether requests were really cold and cached\n")
    assert outcomes(verify(url, "--json")[1])["cached"] == (None, "identical")


@pytest.mark.parametrize(("tokens", "name"), [(1, "cached"), (100, "cold")])
def test_a_pass_that_did_not_happen_fails(serve, verify, tokens, name):
    status, report, _ = verify(serve(reusing(tokens)).url, "--json")
    assert status == 1
    assert [x["disturbance"] for x in report["disturbances"] if not x["ok"]] == [name]
    assert outcomes(report)[name] == (False, "untested")


def test_requests_that_did_not_overlap_fail(serve, verify, monkeypatch):
    monkeypatch.setattr(server_check, "_at_once", lambda requests: [send() for send in requests])
    status, report, _ = verify(serve(order=["alone"] * 4).url, "--json")
    assert (status, outcomes(report)["concurrent"]) == (1, (False, "untested"))


def test_the_cached_pass_can_be_left_out(serve, verify):
    server = serve(reusing(0), order=["cold", "concurrent"])
    status, report, _ = verify(server.url, "--json", "--nocached")
    assert (status, list(outcomes(report))) == (0, ["cold", "concurrent"])


def test_a_change_of_fingerprint_is_reported(serve, verify):
    url = serve(lambda name, x: x.update(system_fingerprint=str(name == "concurrent"))).url
    _, cached, concurrent, _ = verify(url)[1].splitlines()
    assert "fingerprints" not in cached
    assert "system fingerprints: 2" in concurrent


def test_flags_shape_the_requests(serve, verify):
    server, extra = serve(models=()), '--extra_body={"repetition_penalty": 1}'
    flags = "--model=7", "--salt", "--max_tokens=5", "--top=4", "--prompt_words=120", extra
    assert verify(server.url, *flags)[0] == 0
    bodies = [body for _, _, body in server.requests]
    wanted = {"model": "7", "max_tokens": 5, "logprobs": 4, "repetition_penalty": 1}
    assert all(body.items() >= wanted.items() for body in bodies)
    assert 120 <= max(len(x["prompt"].split()) for x in bodies) <= 130
    salts = [body["cache_salt"] for body in bodies]
    assert salts[:-PROMPTS] == salts[:PROMPTS] * 3
    assert len(set(salts)) == 2 * PROMPTS


def test_only_the_noise_changes_between_runs():
    first, second = (
        server_check.fresh_prompts(server_check.ServerCheckOptions()) for _ in range(2)
    )
    assert [x.split()[1:] for x in first] == [x.split()[1:] for x in second]
    assert len({x.split()[0] for x in first + second}) == 16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, x: x["choices"][0].update(logprobs=None), "no logprobs"),
        (during("cached", dict.clear), "no logprobs"),
        (during("concurrent", dict.clear), "no logprobs"),
        (during("all", lambda x: x.update(token_logprobs=[0, 0])), "no two logprobs"),
        (during("all", moved(float("nan"))), "not finite"),
        (lambda _, x: x["choices"].extend(x["choices"]), "several choices"),
        (lambda _, x: x["choices"][0].update(finish_reason="error"), "finish_reason is error"),
        (reusing("many"), "cached_tokens must be an integer"),
        (lambda *_: {"result": "ab"}, "choices is missing"),
        (lambda *_: "<html>\x1b[2J\nHello", "<html> [2J Hello"),
        (lambda *_: {"error": "busy"}, "status 200: busy"),
        (lambda *_: (400, {"error": {"message": "too long"}}, {}), "status 400: too long"),
        (lambda *_: (200, "{", {"Content-Length": "9"}), "did not answer"),
    ],
)
def test_what_cannot_be_judged_is_an_error(serve, verify, change, cause):
    status, out, err = verify(serve(change).url)
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err
    assert "passed" not in out


def test_an_error_under_load_fails_its_row(serve, verify):
    url = serve(lambda name, _: name == "concurrent" and (500, f"no room for {KEY}", {})).url
    status, report, err = verify(url, "--json", f"--api_key={KEY}")
    assert (status, outcomes(report)["concurrent"]) == (1, (True, "error"))
    assert "status 500: no room for [the API key]" in err


@pytest.mark.parametrize("models", [(), ("a", "b")])
def test_the_model_must_be_named_unless_there_is_one(serve, verify, models):
    status, _, err = verify(serve(models=models).url)
    assert status == 2
    assert f"--model is needed: the server lists {len(models)} models" in err


@pytest.mark.parametrize(("listening", "cause"), [(True, "timed out"), (False, "refused")])
def test_a_server_that_is_silent_or_down(serve, verify, listening, cause):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        status, _, err = verify(f"http://127.0.0.1:{held.getsockname()[1]}", "--timeout=0.2")
    assert status == 2
    assert cause in err
    assert "--model" not in err


def test_the_key_comes_from_the_flag_or_else_the_environment(serve, verify, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for flags, sent in ([], f"Bearer {KEY}"), (["--api_key=k"], "Bearer k"), (["--api_key="], None):
        server = serve()
        assert verify(server.url, *flags)[0] == 0
        assert {key for _, key, _ in server.requests} == {sent}


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_the_key_does_not_follow_a_redirect(serve, verify, code):
    other = serve()
    url = serve(lambda *_: (code, "", {"Location": f"{other.url}/completions?key={KEY}"})).url
    status, _, err = verify(url, f"--api_key={KEY}")
    assert (status, other.requests) == (2, [])
    assert f"redirects to {other.url}" in err


@pytest.mark.parametrize(
    ("url", "flag", "cause"),
    [
        ("{url}", "--dtype=bfloat16", "--dtype is for a local engine"),
        ("{url}", "--block_size=16", "--page_size is for a local engine"),
        ("{url}", f"--api_key={KEY}\n", "printable ASCII"),
        ("{url}", "--num_prompts=1", "num_prompts must be"),
        ("{url}", "--extra_body=[]", "must be a JSON object"),
        ("{url}", '--extra_body={"temperature": 1}', "cannot set temperature"),
        ("", "--json", "base_url must be"),
        ("{address}", "--json", "base_url must be"),
        ("ftp://{address}", "--json", "base_url must be"),
        ("http://{address}x", "--json", "base_url must be"),
        (f"http://me:{KEY}@{{address}}", "--json", "base_url must be"),
        (f"{{url}}?key={KEY}", "--json", "base_url must be"),
    ],
)
def test_bad_usage_sends_nothing(serve, verify, url, flag, cause):
    server = serve()
    address = f"127.0.0.1:{server.server_port}"
    status, _, err = verify(url.format(url=server.url, address=address), flag)
    assert (status, server.requests) == (2, [])
    assert cause in err


@pytest.mark.parametrize("flag", ["--identical", "--nocached", "--timeout=1", f"--api_key={KEY}"])
def test_a_servers_flags_need_a_url(tiny, capsys, flag):
    assert cli.main(["verify", f"--model={tiny}", flag]) == 2
    err = capsys.readouterr().err
    assert "needs --base_url" in err
    assert KEY not in err
