"""Downloads, by the real client, from a mirror on loopback that serves files but lists none."""

import hashlib
import http.server
import itertools
import json
import threading
import types
from unittest import mock

import huggingface_hub.constants
import huggingface_hub.utils._http
import jax
import pytest

import fnllm
from fnllm.models.checkpoint import hub
from tests import checkpoints

COMMIT = "c0ffee" + "0" * 34
INDEX = "model.safetensors.index.json"
SETTINGS = dict.fromkeys(["config.json", "generation_config.json", "tokenizer.json"], "{}")


def sharded(*shards):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(shards))})} | {x: x for x in shards}


def forget():
    hub._download_settings.cache_clear()
    hub._download_weights.cache_clear()
    hub._download_tokenizer.cache_clear()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    state = types.SimpleNamespace(files={}, asked=[], revisions=[], failures={}, is_bare=False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.asked.append(file := self.path.split("/", 5)[-1])
            state.revisions.append(self.path.split("/", 5)[-2])
            failure = next(state.failures.get(file, iter(())), None)
            body = b"" if failure else state.files.get(file, "").encode()
            self.send_response(failure or (200 if body else 404))
            if body or not (failure or state.is_bare):
                self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(body))
            if body:
                self.send_header("ETag", hashlib.sha1(file.encode() + body).hexdigest())
            elif not (failure or state.is_bare):
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", mock.Mock())  # No pauses.
        state.server = server
        yield state
        server.shutdown()
    forget()


def disconnect(mirror):
    mirror.server.shutdown()
    mirror.server.server_close()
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


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("generation_config.json", 503),
        ("generation_config.json", 429),
        ("chat_template.jinja", 403),
        ("config.json", 503),
        ("model.safetensors", 500),
    ],
)
def test_a_file_out_of_reach_is_not_taken_to_be_absent(mirror, file, status):
    mirror.files = SETTINGS | sharded("stale") | {file: "{}", "adapter_config.json": ""}
    mirror.failures[file] = itertools.repeat(status)
    with pytest.raises(fnllm.InputError, match=f"cannot fetch {file}.*{status}"):
        hub.find("some/model", weights=True)
    assert mirror.asked.count(file) in ([1] if status == 403 else range(3, 10))
    mirror.failures[file] = iter([] if status == 403 else [status] * 3)
    assert file in names(hub.find("some/model", weights=True))


def test_every_template_and_tokenizer_file_arrives(mirror):
    templates = [f"additional_chat_templates/{x}.jinja" for x in ("default", "tool_use")]
    mirror.files = SETTINGS | dict.fromkeys([*templates, "tekken.json", "chat_template.json"], "{}")
    assert hub.read_settings(hub.find("some/model")).keys() == mirror.files.keys()


@pytest.mark.parametrize("is_bare", [False, True], ids=["the Hub's 404", "a mirror's bare 404"])
@pytest.mark.parametrize(
    "files",
    [SETTINGS | sharded("one"), {"adapter_config.json": "{}", "adapter_model.safetensors": "lora"}],
    ids=["model", "adapter"],
)
def test_a_warm_cache_needs_no_network(mirror, files, is_bare):
    mirror.files, mirror.is_bare = files, is_bare
    folder = hub.find("some/model", weights=True)
    disconnect(mirror)
    assert hub.find("some/model", weights=True) == folder
    assert names(folder) == set(files)
    huggingface_hub.utils._http.time.sleep.assert_not_called()


def test_a_file_that_a_mirror_gains_arrives(mirror):
    mirror.files, mirror.is_bare = SETTINGS, True
    hub.find("some/model")
    forget()
    mirror.files = SETTINGS | {"chat_template.jinja": "new"}
    assert names(hub.find("some/model")) == set(mirror.files)


def test_another_librarys_cache_is_taken_as_whole_only_on_request(mirror, monkeypatch):
    mirror.files = SETTINGS
    huggingface_hub.hf_hub_download("some/model", "config.json")
    disconnect(mirror)
    with pytest.raises(fnllm.InputError, match=r"cannot fetch .*HF_HUB_OFFLINE=1"):
        hub.find("some/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert names(hub.find("some/model")) == {"config.json"}


def test_a_cached_listing_says_what_the_cache_lacks(mirror, monkeypatch):
    mirror.files = SETTINGS
    listing = [types.SimpleNamespace(path=x) for x in SETTINGS]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listing)
    (folder := hub.find("some/model")).joinpath("generation_config.json").unlink()
    assert set(mirror.asked) == set(SETTINGS) == names(folder) | {"generation_config.json"}
    forget()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fnllm.InputError, match=r"cannot fetch generation_config\.json"):
        hub.find("some/model")


@pytest.mark.parametrize("beside", [{}, {"config.json": json.dumps(checkpoints.CONFIG)}])
def test_an_adapter_given_as_the_model_names_its_base(mirror, beside):
    config = json.dumps({"base_model_name_or_path": "some/base"})
    mirror.files = {"adapter_config.json": config, "adapter_model.safetensors": "lora"} | beside
    with pytest.raises(fnllm.InputError, match=r"an adapter, not a model.*some/base.*--adapter"):
        fnllm.Engine("some/adapter")


def test_a_fetch_whose_client_another_thread_has_closed_is_tried_again(mirror, monkeypatch):
    failures = iter([RuntimeError("Cannot send a request, as the client has been closed.")])

    def download(name, file, **keywords):
        if file == "tokenizer.json" and (failure := next(failures, None)):
            raise failure
        return original(name, file, **keywords)

    mirror.files, original = SETTINGS, huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert names(hub.find("some/model")) == set(SETTINGS)


def test_a_revision_is_asked_for_and_an_adapter_names_it(mirror, tmp_path):
    mirror.files = {"config.json": json.dumps(checkpoints.CONFIG)}
    model, _ = fnllm.load("some/model", revision="step-1000", load_format="dummy")
    assert set(mirror.revisions) == {"step-1000", COMMIT}
    fnllm.save_adapter(
        tmp_path / "a", model, fnllm.init_adapter(model, jax.random.key(0), targets="0.mlp.up_proj")
    )
    saved = hub.read_json(tmp_path / "a" / hub.ADAPTER_CONFIG)
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("some/model", "step-1000")
    with pytest.raises(fnllm.InputError, match="revision has no effect with the folder"):
        fnllm.Engine(tmp_path, revision="step-1000")


def test_a_tokenizer_alone_and_the_files_of_a_pooling_arrive(mirror):
    mirror.files = {"tokenizer.json": "{}", "chat_template.jinja": "x"}
    assert names(hub.find_tokenizer("some/tokenizer")) == set(mirror.files)
    mirror.files = SETTINGS | {hub.MODULES: "[]", hub.POOLING: "{}"}
    assert hub.read_settings(hub.find("some/model")).keys() == mirror.files.keys()
