"""`fnllm verify --base_url` on fnllm's own server, as it is and with a planted fault."""

import contextlib
import json
import os
import random
import subprocess
import sys

import pytest

from fnllm import cli
from fnllm.analysis.remote import probes
from tests import engines

FLAGS = "--num_prompts=4", "--prompt_words=64", "--max_tokens=12", "--json"


@contextlib.contextmanager
def serving(module, folder):
    flags = [f"--{name}={json.dumps(x)}" for name, x in engines.options(folder).items()]
    flags.remove("--skip_tokenizer_init=false")
    command = [sys.executable, "-m", module, "serve", f"--model={folder}", "--port=0", *flags]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": engines.compile_cache()}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def sound(tiny):
    with serving("fnllm", tiny) as url:
        yield url


def verify(capsys, url, *flags):
    status = cli.main(["verify", f"--base_url={url}", *FLAGS, *flags])
    return status, json.loads(capsys.readouterr().out)["disturbances"]


@pytest.mark.parametrize("flags", [[], [], ["--chat"], ["--salt"]], ids=str)
def test_every_pass_happens_and_is_identical(sound, capsys, flags):
    status, passes = verify(capsys, sound, "--identical", *flags)
    assert status == 0
    assert [x["happened"] for x in passes] == [True] * 3
    assert [x["verdict"] for x in passes] == ["reference", "identical", "identical"]
    assert passes[1]["evidence"]["hits"] == 8
    cold, _, concurrent = (x["evidence"]["tokens reused"] for x in passes)
    assert (cold == concurrent == 0) == ("--salt" in flags)


def test_a_fault_in_the_cache_shows_only_once_it_is_used(sound, tiny, capsys, monkeypatch):
    def run(url, *flags):
        rng, outputs = random.Random(0), []

        def ask(*args):
            outputs.append((reply := real(*args)).output)
            return reply

        monkeypatch.setattr(probes, "noise", lambda: rng.randbytes(12).hex())
        monkeypatch.setattr(probes, "ask", ask)
        return *verify(capsys, url, *flags), outputs

    real = probes.ask
    *_, right = run(sound)
    with serving("tests.server.faulty", tiny) as url:
        status, (cold, cached, _), outputs = run(url, "--max_drift=0.02")  # This model is nearly flat.
    assert outputs[:4] == right[:4]
    assert (status, cold["ok"], cached["happened"], cached["verdict"]) == (1, True, True, "drift")
    # The tokens alone would not have told.
    rows = zip(cached["report"]["rows"], outputs[4:], right[4:], strict=False)
    assert any(row["kind"] == "drift" and x.tokens == y.tokens for row, x, y in rows)
