"""One output file holds the results of one computation, written by one command at a time."""

import datetime
import json
import types

import pytest

from fnllm import cli
from fnllm.cli.batch import batch_runner
from fnllm.engine.engine import Engine
from tests import adapters, checkpoints, engines

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
ROWS = [{"prompt": "abc"}, CHAT, {"prompt": "x"}]


@pytest.fixture
def model(tmp_path):
    return checkpoints.write(tmp_path / "model")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(model, output, tmp_path, capsys):
    def run(rows=ROWS, **changes):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags = {"model": model, "input": tmp_path / "in.jsonl", "output": output, "max_tokens": 4}
        flags |= {"temperature": 0, "seed": 0, "ignore_eos": True}
        flags |= engines.options(changes.get("model", model), **changes)
        status = cli.main(["generate", *(f"--{k}={x}" for k, x in flags.items())])
        lines = output.read_text().splitlines() if output.exists() else []
        rows, said = list(map(json.loads, lines)), "".join(capsys.readouterr())
        return types.SimpleNamespace(status=status, said=said, rows=rows)

    return run


def at_the_first_step(monkeypatch, act):
    step, acts = Engine.step, [act]

    def hooked(*args):
        if acts:
            acts.pop()()
        return step(*args)

    monkeypatch.setattr(Engine, "step", hooked)


@pytest.mark.parametrize("bad", [[], [{"prompt": ""}]], ids=["good rows", "a bad row"])
def test_a_second_writer_is_refused_at_once(run, monkeypatch, output, tmp_path, bad):
    (link := tmp_path / "link").symlink_to(output)
    second = []
    at_the_first_step(monkeypatch, lambda: second.append(run(bad + ROWS, output=link)))
    first = run(bad + ROWS)
    assert second[0].status == 2
    assert "another command is writing" in second[0].said
    assert "3 completed" in first.said
    assert sorted(x["id"] for x in first.rows) == list(range(len(bad + ROWS)))
    assert "3 resumed" in run(bad + ROWS).said


def test_an_output_that_is_deleted_under_the_run_is_no_success(run, monkeypatch, output):
    at_the_first_step(monkeypatch, output.unlink)
    done = run()
    assert done.status == 2
    assert "deleted during the run" in done.said


def change_one_weight(folder):
    weights = checkpoints.tensors()
    weights["model.layers.1.self_attn.k_proj.weight"][40, 9] += 1e-3
    checkpoints.write(folder, weights=weights)


def change_a_merge(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(content))


CHANGES = {
    "weights": change_one_weight,
    "chat_template": lambda x: (x / "chat_template.jinja").write_text(checkpoints.TEMPLATE + ">"),
    "tokenizer": change_a_merge,
    "generation_config.json": lambda x: checkpoints.write(x, generation={"top_k": 3}),
    "config.json": lambda x: checkpoints.write(x, {"max_position_embeddings": 5000}),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_resume_names_what_has_changed(run, model, part):
    first = run(ROWS[:2])
    CHANGES[part](model)
    for rows in ROWS, [{"id": "another", "prompt": "x"}]:
        refused = run(rows)
        assert (refused.status, refused.rows) == (2, first.rows)
        assert f"differs in {part} (was" in refused.said
        assert refused.said.count("(was") == 1


@pytest.mark.slow
def test_the_limit_counts_only_for_rows_that_it_ended(run):
    rows = [{"prompt": "abc"}, {"prompt_token_ids": [5] * 190, "max_tokens": 50}]
    assert run(rows[:1], **engines.SMALL).status == 0
    assert "1 resumed" in run(rows[:1]).said
    first = run(rows, **engines.SMALL)
    assert "2 resumed" in run(rows, **engines.SMALL).said
    for refused in run(rows), run([{"id": "another", "prompt": "x"}]):
        assert (refused.status, refused.rows) == (2, first.rows)
        assert "max_model_len (was 192, and is 2304)" in refused.said


def test_a_row_whose_adapter_cannot_be_read_fails_and_is_not_resumed(run, tmp_path):
    run(ROWS[:1])
    done = run([ROWS[0] | {"adapter": str(tmp_path / "missing")}], max_loras=0)
    assert (done.status, "0 resumed, 1 failed" in done.said) == (1, True)


def test_the_order_of_a_tools_fields_counts(run):
    tool = {"type": "function", "function": {"name": "f"}}
    run([CHAT | {"tools": [tool]}])
    assert "another prompt" in run([CHAT | {"tools": [dict(reversed(tool.items()))]}]).said


def test_an_upgrade_that_tokenises_otherwise_is_refused(run, monkeypatch):
    run()
    monkeypatch.setattr("fnllm.identity.VERSION", "99")
    monkeypatch.setattr(
        "fnllm.inputs.input_processor.InputProcessor._tokenize", lambda *_, **__: [5]
    )
    assert "and so in the prompt's tokens" in run().said


def test_a_lower_limit_that_would_have_cut_a_row_is_refused(run):
    rows = [{"prompt_token_ids": [5] * 190}]
    run(rows)
    assert "max_model_len (was at least 194, and is 192)" in run(rows, **engines.SMALL).said


def test_another_release_goes_on_and_says_so(run, monkeypatch):
    run(ROWS[:1])
    monkeypatch.setattr("fnllm.identity.VERSION", "99")
    done = run()
    assert "2 completed, 1 resumed" in done.said
    assert "earlier rows differ in fnllm" in done.said
    assert [x["identity"]["fnllm"] == "99" for x in done.rows] == [False, True, True]


def test_a_resume_keeps_the_date_that_the_template_was_given(run, model):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}{{ messages[0].content }}")
    [first] = run([CHAT], chat_template_date="2020-02-29").rows
    assert (
        "differs in chat_template_date"
        in run([CHAT], chat_template_date=datetime.date.today()).said
    )
    _, second = run([CHAT, CHAT]).rows
    assert second["chat_template_date"] == "2020-02-29"
    assert second["prompt_token_ids"] == first["prompt_token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("kept", [16, 0])
def test_a_row_is_computed_with_the_adapter_that_it_names(
    run, qwen3_5, tmp_path, monkeypatch, kept
):
    folder = adapters.write(tmp_path / "adapter", qwen3_5)
    rows, sizes = [{"prompt": "abc", "adapter": str(folder)}] * 3, engines.COMBINED
    monkeypatch.setattr(batch_runner, "READ_AHEAD", 1)
    monkeypatch.setattr(batch_runner, "ADAPTERS_KEPT", kept, raising=False)
    at_the_first_step(monkeypatch, lambda: adapters.write(folder, qwen3_5, seed=1))
    first, *others = run(rows, model=qwen3_5, **sizes).rows
    for x in others:
        assert x["logprobs"] == first["logprobs"] if kept else "has changed" in x["error"]
    assert "differs in adapter" in run(rows, model=qwen3_5, **sizes).said
