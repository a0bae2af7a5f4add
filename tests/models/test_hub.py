"""Downloads, by the real client, from a mirror on loopback that serves files but lists none."""

import hashlib
import http.server
import json
import threading
import types

import huggingface_hub.constants
import pytest

import fnllm
from fnllm.models import hub

COMMIT = "c0ffee" + "0" * 34
INDEX = "model.safetensors.index.json"
SETTINGS = dict.fromkeys(["config.json", "generation_config.json", "tokenizer.json"], "{}")


def sharded(*shards):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(shards))})} | {x: x for x in shards}


def forget():
    hub._download_settings.cache_clear()
    hub._download_weights.cache_clear()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    state = types.SimpleNamespace(files={}, asked=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.asked.append(file := self.path.split("/", 5)[-1])
            body = state.files.get(file, "").encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(body))
            if body:
                self.send_header("ETag", hashlib.sha1(file.encode() + body).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield state
        server.shutdown()
    forget()


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "weights",
    [
        {"model.safetensors": "whole"},
        sharded("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
        sharded("model.safetensors-00001-of-00001.safetensors"),
    ],
    ids=["one file", "shards", "shards named as Qwen's are"],
)
def test_weights_come_on_request_and_strays_never(mirror, weights):
    mirror.files = SETTINGS | weights | {"consolidated.safetensors": "stray"}
    assert names(hub.find("some/model")) == set(SETTINGS)
    assert names(hub.find("some/model", weights=True)) == {*SETTINGS, *weights}


@pytest.mark.parametrize("beside", [{}, {"config.json": "{}"}])
def test_an_adapter(mirror, beside):
    mirror.files = {"adapter_config.json": "{}", "adapter_model.safetensors": "lora"} | beside
    assert names(hub.find("some/adapter", weights=True)) == set(mirror.files)


def test_a_cache_that_another_library_began_is_completed(mirror):
    mirror.files = SETTINGS
    huggingface_hub.hf_hub_download("some/model", "config.json")
    assert names(hub.find("some/model")) == set(SETTINGS)


def test_a_second_start_asks_for_the_config_alone_and_offline_for_nothing(mirror, monkeypatch):
    mirror.files = SETTINGS | sharded("model-00001-of-00001.safetensors")
    folder = hub.find("some/model", weights=True)
    for offline, asked in (False, ["config.json"]), (True, []):
        forget()
        mirror.asked.clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert hub.find("some/model", weights=True) == folder
        assert mirror.asked == asked


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "found no config.json"),
        (SETTINGS | {"pytorch_model.bin": "pickle"}, "model.safetensors is missing"),
        (SETTINGS | sharded("one", "two") | {"two": ""}, "two is missing"),
    ],
)
def test_what_is_missing_is_named(mirror, files, cause):
    mirror.files = files
    with pytest.raises(fnllm.InputError, match=f"'some/model' is not a folder.*{cause}"):
        hub.find("some/model", weights=True)
