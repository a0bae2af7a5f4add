import json

import pytest

from fnllm import cli
from fnllm.cli.batch import batch_runner, records
from fnllm.engine.engine import Engine
from tests import checkpoints, engines
from tests.engines import greedy

ROWS = [
    {"id": "text", "prompt": "abc é"},
    {"prompt_token_ids": [5, 6, 7], "temperature": 1, "seed": 4, "n": 2, "logprobs": 2},
    {"id": 7, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def run(tiny, capsys):
    """Runs `fnllm generate`, and returns its exit status, output and messages."""

    def run(*arguments):
        flags = {
            "model": tiny,
            "max_tokens": 6,
            "temperature": 0,
            "seed": 0,
            **engines.options(tiny),
        }
        given = [f"--{name}={value}" for name, value in flags.items()]
        status = cli.main(["generate", *given, "--ignore-eos", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_file(run, tmp_path):
    """Runs a batch, and returns its exit status, counts and rows in the order of the input."""

    def run_file(content, *arguments):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        status, out, _ = run("--input", source, "--output", output, "--json", *arguments)
        lines = output.read_text().splitlines()
        results = [json.loads(line, parse_constant=pytest.fail) for line in lines]
        results.sort(key=lambda x: (x["line"], x.get("index")))
        return status, out and json.loads(out), results

    return run_file


def essence(results):
    return [(x["id"], x["index"], x["token_ids"], x["logprobs"]) for x in results]


def test_a_prompt_streams_its_text(run, reference):
    status, out, err = run("--prompt", "--help")
    assert (status, out) == (0, reference("--help", greedy(6)).text + "\n")
    assert "kernels" in err


def test_flags_reach_the_request(run):
    flags = "--stop", "12", "--stop=\n", "--stop-token-ids=9", '--logit_bias={"5": 2}', "--n=2"
    _, out, _ = run("--prompt=Hi", "--chat", "--json", "--no-ignore-eos", *flags)
    first, second = map(json.loads, out.splitlines())
    assert (first["index"], second["index"], len(first["prompt_token_ids"])) == (0, 1, 20)
    expected = {
        "ignore_eos": False,
        "stop": ["12", "\n"],
        "stop_token_ids": [9],
        "logit_bias": {"5": 2.0},
    }
    assert first["params"].items() >= expected.items()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --prompt"),
        (["--input=x"], "either --prompt"),
        (["--prompt=x", "--top_k=0.5"], "top_k must be"),
        (["--prompt=x", "--max_num_seqs=many"], "max_num_seqs must be"),
        (["--prompt=x", "--colour"], "colour"),
        (["--prompt=x", "stray"], "stray"),
        (["--prompt"], "prompt"),
        (["--prompt=x", "--model=/no/such/folder"], "not a folder"),
        (["--prompt=x", "--block-size=0"], "page_size must be"),
        (["--input=/no/such/file", "--output=/no/such/output"], "/no/such/file"),
    ],
)
def test_bad_usage_gets_one_line(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_each_row_gets_the_librarys_bits(run_file, reference):
    status, counts, results = run_file(LINES)
    assert (status, counts) == (0, {"completed": 3, "resumed": 0, "failed": 0})
    assert [(x["id"], x["prompt_index"]) for x in results] == [("text", 0), (1, 1), (1, 1), (7, 2)]
    for row in results:
        expected = reference(row["prompt_token_ids"], greedy(**row["params"]))
        assert (row["text"], row["logprobs"]) == (expected.text, expected.logprobs)
    assert [len(x["token_ids"]) for x in results] == [6, 6, 6, 2]


def test_a_file_saved_on_windows_gives_the_same_results(run_file, tmp_path):
    _, _, clean = run_file(LINES)
    (tmp_path / "out.jsonl").unlink()
    status, _, results = run_file(("\r\n \r\n".join(["", *LINES, ""])).encode("utf-8-sig"))
    assert (status, essence(results)) == (0, essence(clean))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "x"', "not JSON"),
        ("[1]", "JSON object"),
        ('{"Prompt": "x"}', "unknown field 'Prompt'"),
        ('{"prompt": "x", "messages": []}', "exactly one of"),
        ('{"prompt": [1]}', "prompt must be text"),
        ('{"prompt_token_ids": "12"}', "prompt_token_ids must be"),
        ('{"prompt": "x", "id": "text"}', "also that of line 1"),
        ('{"prompt": "x", "id": 1.5}', "id must be"),
        ('{"prompt": "x", "temperature": Infinity}', "temperature must be"),
        pytest.param(json.dumps({"prompt": "x" * 3000}), "max_model_len", id="long"),
        pytest.param(json.dumps({"prompt": "x" * 9000}), "longer than 4000 bytes", id="huge"),
    ],
)
def test_a_bad_row_gets_an_error_and_the_others_their_results(run_file, monkeypatch, line, cause):
    monkeypatch.setattr(records, "MAX_ROW_BYTES", 4000)
    status, counts, results = run_file([LINES[0], line, LINES[2]])
    assert (status, counts) == (1, {"completed": 2, "resumed": 0, "failed": 1})
    assert ["error" in x for x in results] == [False, True, False]
    assert cause in results[1]["error"]


def test_an_interrupt_keeps_finished_rows_and_a_second_run_adds_the_rest(run_file, monkeypatch):
    step, steps = Engine.step, iter(range(2))

    def interrupted(*args):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", interrupted)
        status, _, kept = run_file(LINES)
    assert (status, [x["id"] for x in kept]) == (130, [7])
    status, counts, results = run_file(LINES)
    assert (status, counts["resumed"], len(results), results[-1]) == (0, 1, 4, kept[0])


@pytest.mark.parametrize("cut", [1, 50])
def test_a_result_that_was_cut_short_is_made_again(run_file, tmp_path, cut):
    _, _, whole = run_file(LINES)
    output = tmp_path / "out.jsonl"
    output.write_bytes(output.read_bytes()[:-cut])
    _, counts, results = run_file(LINES)
    assert (counts["completed"], essence(results)) == (1, essence(whole))


def test_a_row_that_failed_is_tried_again(run_file):
    assert run_file([LINES[0], '{"prompt": ""}'])[0] == 1
    status, counts, results = run_file([LINES[0], '{"prompt": "mended"}'])
    assert (status, counts["resumed"], ["error" in x for x in results]) == (0, 1, [False, False])


def test_results_of_another_job_are_not_resumed(run_file):
    _, _, first = run_file(LINES)
    assert run_file(LINES, "--top_k=3") == (2, "", first)
    assert run_file([LINES[0].replace("abc", "xyz")]) == (2, "", first)


def test_files_that_are_not_results_are_never_overwritten(run, tmp_path):
    source, link, other = tmp_path / "in", tmp_path / "link", tmp_path / "other"
    for file in source, other:
        file.write_text(LINES[0])
    link.symlink_to(source)
    for output, cause in (source, "same file"), (link, "same file"), (other, "not a result"):
        status, _, err = run("--input", source, "--output", output)
        assert (status, output.read_text()) == (2, LINES[0])
        assert cause in err


def test_rows_are_read_only_a_little_ahead(run_file, monkeypatch):
    monkeypatch.setattr(batch_runner, "READ_AHEAD", 3)
    submit, waiting = Engine.submit, []

    def counted(engine, *args, **keywords):
        waiting.append(len(engine._client._submitted))
        return submit(engine, *args, **keywords)

    monkeypatch.setattr(Engine, "submit", counted)
    assert run_file(['{"prompt": "x"}'] * 12)[1]["completed"] == 12
    assert max(waiting) == 2


def test_a_model_is_known_by_its_content_and_not_its_path(run_file, tmp_path):
    _, _, first = run_file(LINES)
    copy = checkpoints.write(tmp_path / "copy")
    assert run_file(LINES, "--model", copy)[1]["resumed"] == 3
    checkpoints.write(copy, weights={k: 2 * v for k, v in checkpoints.tensors().items()})
    assert run_file(LINES, "--model", copy) == (2, "", first)


def test_a_file_that_is_not_json_lines_is_refused_whole(run, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"rows": ROWS}, indent=1))
    status, _, err = run("--input", tmp_path / "in", "--output", tmp_path / "out")
    assert (status, err.count("\n"), (tmp_path / "out").exists()) == (2, 1, False)
    assert "one JSON object per line" in err


def test_a_row_may_set_template_keywords(run_file):
    row = ROWS[2] | {"id": 8, "chat_template_kwargs": {"name": "x"}}
    _, _, (plain, named) = run_file([LINES[2], json.dumps(row)])
    assert len(plain["prompt_token_ids"]) - len(named["prompt_token_ids"]) == len("ssistant")
