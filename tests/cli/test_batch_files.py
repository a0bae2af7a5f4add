"""The files that people have: data sets, pandas' output, and OpenAI's batch form."""

import datetime
import gzip
import io
import json
import math
import os
import subprocess
import sys
import threading
import types

import pyarrow as pa
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from pyarrow import parquet

from fnllm import cli
from fnllm.cli.batch import records, rows
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from tests import adapters, checkpoints, engines
from tests.engines import greedy

HI = [{"role": "user", "content": "Hi"}]
ROWS = [
    {"id": 3, "prompt": "abc é", "max_tokens": 5, "answer": "4"},
    {"id": 8, "messages": HI, "logit_bias": {"5": 2.0}, "answer": "5"},
]


def lines(listed):
    return "".join(json.dumps(x) + "\n" for x in listed).encode()


def as_parquet(listed):
    names = dict.fromkeys(name for row in listed for name in row)
    parquet.write_table(
        pa.table({k: [x.get(k) for x in listed] for k in names}), out := io.BytesIO()
    )
    return out.getvalue()


@pytest.fixture
def parse(tmp_path):
    def parse(content):
        (path := tmp_path / "in").write_bytes(content)
        with path.open("rb") as file:
            listed = rows.RowForm({}, False, None).read(records.read(path, file, rows.FIELDS))
            return [x._replace(size=0) if hasattr(x, "size") else x for x in listed]

    return parse


@pytest.fixture
def run(tiny, tmp_path, capsys):
    def run(content, *arguments, source=tmp_path / "in"):
        if content is not None:
            source.write_bytes(content if isinstance(content, bytes) else lines(content))
        output = tmp_path / "out.jsonl"
        flags = {"model": tiny, "input": source, "output": output, "max_tokens": 4, "seed": 0}
        flags |= {"temperature": 0, "ignore_eos": True, **engines.options(tiny)}
        status = cli.main(["generate", *(f"--{k}={x}" for k, x in flags.items()), *arguments])
        text = output.read_text() if output.exists() else ""
        found = [json.loads(x, parse_constant=pytest.fail) for x in text.splitlines()]
        found.sort(key=lambda x: (x["line"], x.get("index")))
        return types.SimpleNamespace(status=status, said="".join(capsys.readouterr()), rows=found)

    return run


FORMS = {
    "gzip": lambda: gzip.compress(lines(ROWS)),
    "an array": lambda: json.dumps(ROWS).encode(),
    "an array from Windows": lambda: f"\r\n{json.dumps(ROWS, indent=1)}".encode("utf-8-sig"),
    "a gzipped array": lambda: gzip.compress(json.dumps(ROWS).encode()),
    "Parquet": lambda: as_parquet(ROWS),
    "pandas": lambda: lines(
        [
            ROWS[0] | {"id": 3.0, "max_tokens": 5.0, "messages": math.nan, "logit_bias": None},
            ROWS[1] | {"id": 8.0, "max_tokens": math.nan, "prompt": math.nan},
        ]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_requests(parse, form):
    expected = parse(lines(ROWS))
    assert [x.metadata for x in expected] == [{"answer": "4"}, {"answer": "5"}]
    assert repr(parse(FORMS[form]())) == repr(expected)  # Which tells 5 from 5.0.


def test_parquet_adds_no_fields_to_a_rows_objects(parse):
    def tool(name):
        return {"function": {"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}}

    listed = [
        {"messages": HI, "tools": [tool("a")], "logit_bias": {"5": 1.0}},
        {"messages": [HI[0] | {"name": "x"}], "tools": [tool("b")], "logit_bias": {"6": 1.0}},
    ]
    assert parse(as_parquet(listed)) == parse(lines(listed))


def test_any_column_comes_back_as_strict_json(parse):
    own = {"day": datetime.date(2020, 2, 29), "raw": b"\xff", "score": math.nan}
    [row] = parse(as_parquet([{"prompt": "x", "pair": {"a": 1.0, "b": None}} | own]))
    expected = {"day": "2020-02-29", "raw": "_w==", "score": None, "pair": {"a": 1.0, "b": None}}
    assert row.metadata == expected


@pytest.mark.parametrize(
    ("own", "metadata"),
    [
        ({"metadata": {"step": 1, "top_n": 2}, "a": 3}, {"step": 1, "top_n": 2, "a": 3}),
        ({"metadata": {"a": 1}, "a": 3}, {"metadata": {"a": 1}, "a": 3}),
        ({"metadata": "x"}, {"metadata": "x"}),
    ],
)
def test_a_rows_own_metadata_loses_nothing(parse, own, metadata):
    assert parse(lines([{"prompt": "x"} | own]))[0].metadata == metadata


def test_the_usual_columns_of_data_sets_are_no_near_misses(parse):
    names = "idx _id uid prompt_id question source topic step type label num_tokens model url body"
    [row] = parse(lines([{"prompt": "x"} | dict.fromkeys(names.split(), 1)]))
    assert list(row.metadata) == names.split()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *[(x, "max_tokens") for x in ("max_token", "maxTokens", "Max-Tokens", "max_new_tokens")],
        *[(x, "temperature") for x in ("temprature", "tempreture", "temperature ")],
        *[("ID", "id"), ("N", "n"), ("sotp", "stop"), ("seeds", "seed"), ("topp", "top_p")],
        *[("message", "messages"), ("response_format", "structured_outputs")],
        *[("num_beams", "that option"), ("thinking_budget", "thinking_token_budget")],
    ],
)
def test_a_near_miss_is_refused(parse, name, meant):
    [row] = parse(lines([{"prompt": "x", name: 1}]))
    assert f"unknown field {name!r}" in row.error and f" {meant};" in row.error


@pytest.mark.parametrize("field", [{"max_tokens": 5.5}, {"seed": 2.0**60}, {"id": 0.5}])
def test_a_float_that_is_not_surely_an_integer_is_refused(parse, field):
    assert f"{next(iter(field))} must be" in parse(lines([{"prompt": "x"} | field]))[0].error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(ROWS).decode().encode("utf-16"), "UTF-16; save it as UTF-8"),
        (gzip.compress(lines(ROWS).decode().encode("utf-16-le")), "UTF-16-LE"),
        (gzip.compress(lines(ROWS))[:-9], "ended before"),
        (json.dumps(ROWS).encode()[:-1], "starts as a JSON array"),
        (json.dumps(ROWS * 9).encode(), "may have 999 bytes"),
        (as_parquet(ROWS)[:-9], "Parquet"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_refused_whole(parse, monkeypatch, content, cause):
    monkeypatch.setattr(records, "MAX_ARRAY_BYTES", 999)
    with pytest.raises(InputError, match=f"cannot read .*{cause}"):
        parse(content)


def test_an_array_on_the_first_of_several_lines_is_one_bad_row(parse):
    bad, good = parse(b"\n[1]\n" + lines(ROWS[:1]))
    assert (bad.line, "must be a JSON object" in bad.error, good.line) == (2, True, 3)


def test_a_data_set_runs_and_resumes_in_another_format(run, reference):
    parts = [{"type": "text", "text": x} for x in "Hi"]
    chats = [
        {"messages": [{"role": "user", "content": x}]} for x in (parts, "H\ni", [{"type": "x"}])
    ]
    first = run(as_parquet(ROWS))
    assert (first.status, "metadata: ['answer']" in first.said) == (0, True)
    assert [(x["id"], x["metadata"]) for x in first.rows] == [
        (x["id"], {"answer": x["answer"]}) for x in ROWS
    ]
    assert first.rows[0]["logprobs"] == reference("abc é", greedy(5)).logprobs
    done = run(
        gzip.compress(lines(ROWS + [x | {"id": str(i), "a": i} for i, x in enumerate(chats)]))
    )
    *kept, joined, whole, other = done.rows
    assert (kept, joined["prompt_token_ids"]) == (first.rows, whole["prompt_token_ids"])
    assert ("parts of type text" in other["error"], other["metadata"]) == (True, {"a": 2})


def test_a_pipe_is_read_once(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(lines(ROWS))])
    writer.start()
    assert [x["id"] for x in run(None, source=pipe).rows] == [3, 8]
    writer.join()


def test_raising_n_computes_only_the_new_choices(run, tmp_path, monkeypatch):
    def essence(done):
        return [
            {k: x[k] for k in x.keys() - {"cached_tokens", "request_digest"}} for x in done.rows
        ]

    listed, submit, asked = [{"prompt": "abc", "temperature": 1}], Engine.submit, []
    expected = run(listed, "--n=5")
    (tmp_path / "out.jsonl").unlink()
    monkeypatch.setattr(
        Engine, "submit", lambda *x, **more: asked.append(x[2].n) or submit(*x, **more)
    )
    for n in 2, 3, 5, 5:
        done = run(listed, f"--n={n}")
        assert (done.status, sum(asked), essence(done)) == (0, n, essence(expected)[:n])
    assert len({tuple(x["token_ids"]) for x in done.rows}) == 5
    for flags in ["--n=4"], ["--n=6", "--seed=1"]:
        assert "other sampling fields" in run(listed, *flags).said


def openai_row(id, url="/v1/chat/completions", **body):
    return {"custom_id": id, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


CHAT = openai_row("chat", messages=HI, n=2, temperature=1, max_completion_tokens=3, logprobs=True)
ECHO = openai_row("echo", "/v1/completions", prompt=["abc", "xy"], echo=True, logprobs=0)


def test_openais_form_gets_openais_replies(run, reference, tiny):
    done = run([CHAT | {"answer": 4}, ECHO, openai_row("vector", "/v1/embeddings", input="abc")])
    assert (done.status, [x["custom_id"] for x in done.rows]) == (0, ["chat", "echo", "vector"])
    assert {(x["error"], x["response"]["status_code"]) for x in done.rows} == {(None, 200)}
    assert (len({x["id"] for x in done.rows}), done.rows[0]["metadata"]) == (3, {"answer": 4})
    kinds = ChatCompletion, Completion, CreateEmbeddingResponse
    chat, echo, vector = (
        kind.model_construct(**x["response"]["body"])
        for kind, x in zip(kinds, done.rows, strict=True)
    )
    with engines.make(tiny) as engine:
        expected = engine.chat(HI, greedy(3, n=2, temperature=1))
        assert vector.data[0].embedding == engine.embed("abc")[0].tolist()
        assert echo.choices[0].logprobs.token_logprobs[1:2] == engine.score("abc")[0]
    assert [x.message.content for x in chat.choices] == [x.text for x in expected]
    assert [x.logprob for x in chat.choices[1].logprobs.content] == expected[1].logprobs
    assert (chat.model, chat.usage.completion_tokens) == (str(tiny), 6)
    assert echo.choices[1].text == "xy" + reference("xy", greedy(4)).text


def test_a_bad_row_in_openais_form_gets_its_error_object(run):
    bad = {
        "not JSON": "{",
        "also that of line 2": CHAT,
        "url must be": openai_row("a", "/v1/responses", input="x"),
        "method must be": CHAT | {"custom_id": "b", "method": "GET"},
        "belongs in body": CHAT | {"custom_id": "c", "temperature": 1},
        "stream can only": openai_row("d", messages=HI, stream=True),
        "'colour' is not supported": openai_row("e", messages=HI, colour=1),
        "split it by model": openai_row("f", messages=HI, model="other"),
        "max_model_len": openai_row("g", "/v1/completions", prompt=["x", [5] * 3000]),
        "custom_id must be": {"prompt": "x"},
    }
    done = run(b"{\n" + lines([CHAT, *list(bad.values())[1:]]))
    assert (done.status, done.rows.pop(1)["error"]) == (1, None)
    for cause, row in zip(bad, done.rows, strict=True):
        assert cause in row["error"]["message"] and row["error"]["code"]
        assert row["response"]["body"]["error"]["message"] == row["error"]["message"]
        assert row["response"]["status_code"] == 400


def test_openais_form_resumes(run, tmp_path, monkeypatch):
    run([CHAT])
    assert cli.main(["compare", *[str(tmp_path / "out.jsonl")] * 2]) == 0
    first = run([CHAT, openai_row("echo", messages=[])])
    done = run([CHAT, ECHO])
    assert ("1 completed, 1 resumed" in done.said, done.rows[0]) == (True, first.rows[0])
    (output := tmp_path / "out.jsonl").write_bytes(output.read_bytes()[:-9])
    assert "1 completed, 1 resumed" in run([CHAT, ECHO]).said
    other = checkpoints.write(tmp_path / "other", generation={"top_k": 3})
    for listed, flags, cause in [
        ([CHAT | {"body": CHAT["body"] | {"messages": HI * 2}}], [], "another prompt"),
        ([CHAT], ["--top_k=2"], "other sampling fields"),
        ([CHAT], [f"--model={other}"], "generation_config.json"),
        ([CHAT], ["--chat"], "--chat has no effect"),
        (ROWS, [], "in another form"),
    ]:
        refused = run(listed, *flags)
        assert (refused.status, cause in refused.said, len(refused.rows)) == (2, True, 2)
    monkeypatch.setattr("fnllm.identity.VERSION", "99")
    assert "2 resumed" in run([CHAT, ECHO]).said


@pytest.mark.slow
def test_openais_form_takes_the_commands_adapter(run, qwen3_5, tmp_path):
    folder = adapters.write(tmp_path / "adapter", qwen3_5)
    flags = engines.options(qwen3_5, **engines.COMBINED) | {"model": qwen3_5, "adapter": folder}
    arguments = [f"--{k}={x}" for k, x in flags.items()]
    listed = [openai_row("a", "/v1/completions", prompt="abc", logprobs=0)]
    [choice] = run(listed, *arguments).rows[0]["response"]["body"]["choices"]
    with engines.make(qwen3_5, **engines.COMBINED) as engine:
        [expected] = engine.generate("abc", greedy(4), adapter=folder)
    assert choice["logprobs"]["token_logprobs"] == expected.logprobs
    adapters.write(folder, qwen3_5, seed=1)
    assert "differs in adapter" in run(listed, *arguments).said


def test_the_command_needs_no_server_extra():
    blocked = "fastapi", "starlette", "uvicorn", "prometheus_client"
    code = (
        f"import sys; sys.modules |= dict.fromkeys({blocked}); import fnllm.cli.batch.batch_runner"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
