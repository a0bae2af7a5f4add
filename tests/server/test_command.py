"""`fnllm serve`: its flags and imports, adapters, prefill workers and a load."""

import socket
import subprocess
import sys

import openai
import pytest

from experiments import load
from fnllm import SamplingParams, cli
from tests import adapters, engines, workers
from tests.engines import SMALL, prompt
from tests.server import servers
from tests.server.servers import IDS, KEY, NAME

SAMPLED = {"max_tokens": 12, "temperature": 0.8, "seed": 3, "logprobs": 0}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_without_the_extra_help_works_and_serve_says_how_to_install_it():
    done = python(
        "import sys\n"
        "sys.modules |= dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client'])\n"
        "from fnllm import cli\n"
        "assert cli.main(['--help']) == cli.main(['serve', '--help']) == 0\n"
        "sys.exit(cli.main(['serve', '--model', 'any']))"
    )
    assert (done.returncode, "--api_key" in done.stdout) == (2, True)
    assert done.stderr.endswith(": in a clone, pip install '.[server]'\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api_key="], "empty"),
        (["--api_key=a secret"], "api_key must be"),
        (["--port=70000"], "port"),
        (["--lora_modules=folder"], "NAME=FOLDER"),
        (["--lora_modules=a=x", "--lora_modules=a=y"], "a new name"),
        (["--tool_call_parser=xml"], "tool_call_parser"),
        (["--hooks=tests.hooks.functions:HOOKS"], "must all edit"),
        (["--skip_tokenizer_init"], "skip_tokenizer_init"),
    ],
)
def test_bad_flags(tiny, capsys, flags, cause):
    assert cli.main(["serve", f"--model={tiny}", *flags]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "secret" not in said


def test_a_port_in_use_is_found_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "--model=.", f"--port={taken.getsockname()[1]}"]) == 2
    assert "cannot listen on" in capsys.readouterr().err


@pytest.mark.slow
def test_adapters_are_models_whose_contents_are_in_the_fingerprint(tiny, tmp_path):
    folders = {x: adapters.write(tmp_path / x, tiny, seed=x == "c") for x in "abc"}
    listed = [f"{name}={folder}" for name, folder in folders.items()]
    sizes = SMALL | {"max_loras": 1}
    with (
        engines.make(tiny, **sizes) as engine,
        servers.threaded(engine, lora_modules=listed) as (client, _),
    ):
        assert [(x.id, x.parent) for x in client.openai.models.list()] == [
            (NAME, None),
            *((x, NAME) for x in "abc"),
        ]
        base, a, b, c = (client.complete([5, 6], IDS, x, **SAMPLED) for x in (NAME, *"abc"))
        adapters.write(folders["a"], tiny, seed=True)
        rewritten = client.complete([5, 6], IDS, "a", **SAMPLED)
        with pytest.raises(openai.NotFoundError):
            client.complete([5], model=str(folders["b"]))
        (folders["a"] / "adapter_config.json").write_text("{")
        with pytest.raises(openai.InternalServerError, match="cannot be read") as caught:
            client.complete([5], model="a")
        assert str(tmp_path) not in caught.value.message
    assert len({x.system_fingerprint for x in (base, a, c)}) == 3
    for one, same in (a, b), (c, rewritten):
        assert (one.system_fingerprint, one.choices) == (same.system_fingerprint, same.choices)
    out = engines.Reference(tiny, **sizes)([5, 6], SamplingParams(**SAMPLED), folders["c"])
    assert (c.model, c.choices[0].logprobs.token_logprobs) == ("c", out.logprobs)


@pytest.mark.slow
def test_prefill_workers_stand_behind_the_one_endpoint(tiny, library):
    with servers.process(tiny, **workers.SIZES, prefill_workers=1) as (client, _):
        reply = client.complete(prompt(100), IDS, **SAMPLED)
        explanation = client.http.get(f"/v1/explanations/{reply.id}").json()
        echoed = client.complete(prompt(40, 1), echo=True, logprobs=0, max_tokens=1)
        client.wait_until_idle()
    [out] = library.generate([prompt(100)], SamplingParams(**SAMPLED))
    assert explanation["fetched"] > 0
    assert reply.choices[0].logprobs.token_logprobs == out.logprobs
    assert echoed.choices[0].logprobs.token_logprobs[1:-1] == library.score([prompt(40, 1)])[0]
    assert reply.system_fingerprint == f"fp_{library.fingerprint()}"


@pytest.mark.slow
def test_a_load_leaves_nothing_behind(tiny, reference, tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        servers.process(tiny, "--warm_up", stderr=log) as (client, _),
    ):
        found = load.run(client.url, reference, key=KEY)
    print(found)
    assert {name: value for name, (value, passes) in found.items() if not passes} == {}
    assert (tmp_path / "log").read_text() == ""
