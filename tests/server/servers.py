"""Servers for the tests, on loopback: in a process of their own, or on a thread of this one."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from fnllm.server import launcher
from fnllm.server.options import ServerOptions
from tests import engines

KEY, NAME = "sk-only-for-tests", "tiny"
PATIENCE = 600  # Seconds after which a test that hangs fails.
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
ENDLESS = {"prompt": [5], "max_tokens": engines.LONGEST, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]


class Client:
    def __init__(self, url):
        self.url, headers = url, {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(timeout=PATIENCE, trust_env=False),
        )

    def close(self):
        self.http.close()
        self.openai.close()

    def complete(self, prompt, extra=None, model=NAME, **fields):
        return self.openai.completions.create(
            model=model, prompt=prompt, extra_body=extra, **fields
        )

    def chat(self, messages, extra=None, **fields):
        return self.openai.chat.completions.create(
            model=NAME, messages=messages, extra_body=extra, **fields
        )

    @contextlib.contextmanager
    def unread(self, body):
        """A connection that has sent a request for a completion, and has read nothing."""
        raw, place = json.dumps(body), httpx.URL(self.url)
        head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(raw)}"
        with socket.socket() as connection:
            connection.settimeout(PATIENCE)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect((place.host, place.port))
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{raw}".encode())
            yield connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == f"fnllm_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    def wait_until_idle(self):
        until(lambda: self.metric("pending_choices") == self.metric("kv_cache_usage") == 0)


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)


def events(text):
    """Those of a whole stream, which must be strict JSON and end in `[DONE]`."""
    *lines, done, after = text.split("\n\n")
    assert (done, after) == ("data: [DONE]", "")
    assert all(x.startswith("data: ") for x in lines)
    return [json.loads(x.removeprefix("data: "), parse_constant=float_is_not_json) for x in lines]


def float_is_not_json(name):
    raise AssertionError(f"{name} is not JSON")


@contextlib.contextmanager
def process(folder, *flags, stderr=None, **changes):
    """Yields a client and the process, which has to exit with status 0 after SIGTERM."""
    sizes = engines.options(folder, **changes)
    command = [sys.executable, "-m", "fnllm", "serve", f"--model={folder}", "--port=0", *flags]
    command += [f"--served_model_name={NAME}"]
    command += [f"--{k}={v}" for k, v in sizes.items() if k != "skip_tokenizer_init"]
    variables = os.environ | {"FNLLM_API_KEY": KEY}
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as child:
        try:
            url = child.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with contextlib.closing(Client(url)) as client:
                yield client, child
            child.terminate()
            assert child.wait(PATIENCE) == 0
            assert child.stdout.read() == ""
        finally:
            child.kill()


@contextlib.contextmanager
def threaded(engine, **options):
    """Yields a client and the `Server`. Its connections have small buffers, which soon fill."""
    options = ServerOptions(port=0, served_model_name=NAME, **options)
    made = concurrent.futures.Future()

    async def run():
        made.set_result(launcher.Server(engine, options))
        await made.result().serve([listener])

    with launcher.listen(options) as listener, concurrent.futures.ThreadPoolExecutor() as threads:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        url = "http://{}:{}".format(*listener.getsockname())
        running = threads.submit(asyncio.run, run())
        server = next(concurrent.futures.as_completed([made, running])).result()
        try:
            with contextlib.closing(Client(url)) as client:
                yield client, server
        finally:
            server.should_exit = True
        running.result()
