"""Files that commit eb23bd8 wrote. They must open whole in every release, so never rewrite them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from pyarrow import parquet

import fnllm
from fnllm import cli
from fnllm.tracing import trace_format
from fnllm.tracing.reader import Trace
from tests import engines

RELEASED = Path(__file__).parent / "data" / "eb23bd8"
RESULTS = [json.loads(x) for x in (RELEASED / "results.jsonl").read_text().splitlines()]
FINISHED = [x for x in RESULTS if "error" not in x]


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    """Runs the command that wrote the results again, on a copy. Gives its status and messages."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))

    def resume(**changes):
        sizes = engines.options(Path("checkpoint"), **engines.COMBINED) | changes
        files = "--model=checkpoint", "--input=requests.jsonl", "--output=results.jsonl"
        flags = "--temperature=0", "--seed=0", *(f"--{k}={x}" for k, x in sizes.items())
        return cli.main(["generate", *files, *flags]), "".join(capsys.readouterr())

    return resume


def read_results():
    return [json.loads(x) for x in Path("results.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_the_trace_has_every_row_and_replays():
    trace = Trace(RELEASED / "trace")
    assert trace.header.format == 2
    for name in trace_format.SCHEMAS:
        stored = parquet.read_table(RELEASED / "trace" / name)
        assert trace.whole(name, stored.column_names).to_pylist() == stored.to_pylist() != []
    found = fnllm.assert_replays(RELEASED / "trace")
    assert (found.steps, found.closed) == (len(trace.whole("steps")), True)
    assert fnllm.explain(RELEASED / "trace", 1).output_tokens == 110


def test_the_checkpoint_has_every_weight(qwen3_5):
    (_, saved), (_, source) = map(fnllm.load, (RELEASED / "checkpoint", qwen3_5))
    jax.tree.map(np.testing.assert_array_equal, saved, source)


def test_the_adapter_has_every_weight():
    model, _ = fnllm.load(RELEASED / "checkpoint")
    adapter = fnllm.load_adapter(RELEASED / "adapter", model)
    assert len(adapter) == 6
    for x in jax.tree.leaves(adapter):
        np.testing.assert_array_equal(x.ravel(), (np.arange(x.size) % 7 - 3) / 32)


@pytest.mark.slow
def test_the_results_resume_with_every_finished_row_kept(resume):
    status, said = resume()
    assert (status, "0 completed, 7 resumed, 1 failed" in said) == (1, True)
    assert read_results()[:-1] == FINISHED


@pytest.mark.slow
def test_the_rows_that_they_lack_are_made_as_they_were(resume):
    kept = [x for x in FINISHED if x["id"] in ("forged", "cut") or x["index"]]
    Path("results.jsonl").write_text("".join(json.dumps(x) + "\n" for x in kept))
    assert "5 completed, 2 resumed" in resume()[1]
    made = {(x["id"], x["index"]): x for x in read_results() if "error" not in x}
    assert len(made) == len(FINISHED)
    for x in FINISHED:
        again = made[x["id"], x["index"]]
        assert (again["token_ids"], again["text"]) == (x["token_ids"], x["text"])
        # They are from another processor, perhaps.
        np.testing.assert_allclose(again["logprobs"], x["logprobs"], atol=1e-4)
    assert "0 completed, 7 resumed" in resume()[1]


@pytest.mark.slow
def test_a_higher_n_adds_only_the_new_choices(resume):
    requests = [json.loads(x) for x in Path("requests.jsonl").read_text().splitlines()]
    raised = [x | {"n": x.get("n", 1) + 1} for x in requests]
    Path("requests.jsonl").write_text("\n".join(map(json.dumps, raised)))
    assert "7 completed, 0 resumed" in resume()[1]
    finished = [x for x in read_results() if "error" not in x]
    assert (finished[: len(FINISHED)], len(finished)) == (FINISHED, len(FINISHED) + 7)


@pytest.mark.slow
def test_they_are_not_mixed_with_another_chat_template(resume):
    Path("checkpoint/chat_template.jinja").write_text("{{ name }}{{ messages[0].content }}")
    status, said = resume()
    assert (status, read_results()) == (2, RESULTS)
    assert "another tokenizer or chat_template" in said


@pytest.mark.slow
def test_they_take_no_rows_that_cannot_be_checked_against_them(resume):
    Path("requests.jsonl").write_text(json.dumps({"id": "another", "prompt": "x"}))
    status, said = resume()
    assert (status, read_results()) == (2, RESULTS)
    assert "their model is not known" in said


@pytest.mark.slow
def test_they_are_not_mixed_with_another_limit(resume):
    status, said = resume(max_model_len=200)
    assert (status, read_results()) == (2, RESULTS)
    assert "max_model_len (was 192, and is 200)" in said


def test_the_results_can_be_compared(tmp_path, capsys):
    (path := tmp_path / "finished.jsonl").write_text("\n".join(map(json.dumps, FINISHED)))
    assert cli.main(["compare", str(path), str(path), "--json"]) == 0
    assert capsys.readouterr().out.count('"kind": "identical"') == len(FINISHED)
