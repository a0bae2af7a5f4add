import io
import json
import math
import sys

import pytest

from fnllm import cli, compare
from fnllm.cli.batch import rows
from tests import checkpoints, engines
from tests.outputs import EOS, START, THREE_WAY, TIE, completion, fork, sure

TOKENIZER = checkpoints.byte_tokenizer()
CONFIDENT = [*START, fork(21, 20, 3)]


def text_of(token):
    return TOKENIZER.decode([token], skip_special_tokens=False)


def result(steps, id="q", index=0, **more):
    text = TOKENIZER.decode([token for token, _ in steps])
    return {"id": id, **rows.result(completion(steps, text=text, **more)), "index": index}


def legacy(steps, name=text_of):
    logprobs = {
        "tokens": [name(token) for token, _ in steps],
        "token_logprobs": [top[token] for token, top in steps],
        "top_logprobs": [{name(x): top[x] for x in sorted(top)} for _, top in steps],
    }
    return {"text": TOKENIZER.decode([token for token, _ in steps]), "logprobs": logprobs}


def chat(steps, name=text_of):
    def scored(token, top):
        return {"token": name(token), "logprob": top[token], "bytes": list(name(token).encode())}

    content = [scored(x, top) | {"top_logprobs": [scored(y, top) for y in top]} for x, top in steps]
    message = {"content": TOKENIZER.decode([token for token, _ in steps])}
    return {"message": message, "logprobs": {"content": content}}


def response(*choices, id="q"):
    return {"id": id, "choices": [{"index": i, **x} for i, x in enumerate(choices)]}


def batch_row(body, id="q", status=200):
    response = {"status_code": status, "body": body}
    return {"id": "batch_req_1", "custom_id": id, "response": response, "error": None}


def lines(records):
    return "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in records)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        content = lines(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def run(save, capsys):
    """Runs `fnllm compare` on two contents, and returns its exit status, output and messages."""

    def run(a, b, *flags):
        status = cli.main(["compare", *map(str, [save("a", a), save("b", b), *flags])])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def judge(run):
    """Returns the exit status, and each row's kind by its id and index."""

    def judge(*arguments):
        status, out, _ = run(*arguments, "--json")
        report = json.loads(out, parse_constant=pytest.fail)
        assert report["ok"] == (status == 0)
        return status, {(x["id"], x["index"]): x["kind"] for x in report["rows"]}

    return judge


def test_the_engines_completions_are_read_back_bit_for_bit(engine, judge):
    outs = engine.generate(["abc", "abc", "abc"], engines.greedy(logprobs=2))
    assert compare(outs[0], outs[1]).kind == "identical"
    saved = [rows.dumps(rows.result(out)) for out in outs]
    assert judge(saved[0], saved[2], "--identical") == (0, {(0, 0): "identical"})


@pytest.mark.parametrize(
    "form",
    [
        result,
        lambda steps: response(legacy(steps)),
        lambda steps: response(chat(steps)),
        lambda steps: batch_row(response(chat(steps), id=f"chatcmpl-{steps[-1][0]}")),
    ],
)
@pytest.mark.parametrize(
    ("steps", "status", "kind"),
    [(TIE[0], 0, "identical"), (TIE[1], 0, "near_tie"), (CONFIDENT, 1, "confident")],
)
def test_every_form_of_row(judge, form, steps, status, kind):
    assert judge([form(TIE[0])], [form(steps)]) == (status, {("q", 0): kind})


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda records: json.dumps(records, indent=2),
        lambda records: "\n".join(json.dumps(x, indent=2) for x in records),
        lambda records: lines(records[::-1]).rstrip(),
        lambda records: lines(records).replace("\n", "\r\n \r\n"),
        lambda records: b"".join(lines([x]).encode("utf-8-sig") for x in records),
        lambda records: lines(records).encode("utf-16"),
    ],
)
def test_files_as_people_save_them(run, write):
    a, b = ([response(chat(x), id="é\u2028"), response(chat(START), chat(x))] for x in TIE)
    clean = run(a, b)
    assert run(a, write(b)) == clean
    assert "rows: 2 near_tie, 1 identical" in clean[1]


def test_missing_duplicated_and_failed_rows_fail(judge):
    a = [result(START, id) for id in "pqrst"] + [result(START, id, 1) for id in "ps"]
    b = [result(START, id) for id in "urrp"] + [{"line": 4, "id": "s", "error": "too long"}]
    status, kinds = judge(a, [*b, result(START, "t", finish_reason="error")])
    assert status == 1
    assert kinds == {
        ("p", 0): "identical",
        **dict.fromkeys([("p", 1), ("q", 0), ("u", 0)], "missing"),
        ("r", 0): "duplicate",
        **dict.fromkeys([("s", 0), ("s", 1), ("t", 0)], "error"),
    }


@pytest.mark.parametrize(
    "row",
    [
        {"custom_id": "q", "response": None, "error": {"message": "expired"}},
        batch_row({"error": {"message": "no such model"}}, status=404),
        batch_row(None, status=500),
        {"id": "q", "object": "error", "message": "too long"},
        response(chat(START) | {"finish_reason": "abort"}),
    ],
)
def test_the_same_error_twice_is_no_pass(judge, row):
    assert judge([row], [row]) == (1, {("q", 0): "error"})


def test_a_servers_own_ids_pair_in_order(run, judge):
    a, b = (
        [response(chat(x), id=f"chatcmpl-{arm}{len(x)}") for x in (START, TIE[0])] for arm in "ab"
    )
    assert judge(a, b) == (0, {(0, 0): "identical", (1, 0): "identical"})
    assert "pair in order" in run(a, b)[2]
    assert judge(a, b[:1]) == (1, {(0, 0): "identical", (1, 0): "missing"})
    assert judge(a, a[::-1])[0] == 0
    assert set(judge([result(START, "p")], [result(START, "q")])[1].values()) == {"missing"}


def test_an_integer_id_answers_to_its_digits(judge):
    assert judge([result(START, 7)], [result(START, "7")]) == (0, {(7, 0): "identical"})
    both = [result(START, 7), result(TIE[0], "7")]
    assert judge(both, both) == (0, {(7, 0): "identical", ("7", 0): "identical"})


def test_fnllm_against_a_servers_token_ids(judge):
    ours = [result(TIE[0], "late") | {"line": 2}, result(START, "early") | {"line": 1}]
    forms = (legacy, START), (chat, TIE[1])
    theirs = [response(form(x, "token_id:{}".format), id=f"cmpl-{len(x)}") for form, x in forms]
    assert judge(ours, theirs) == (0, {(0, 0): "identical", (1, 0): "near_tie"})


def test_fnllm_against_a_servers_text_needs_the_tokenizer(run, judge, tmp_path):
    ours, theirs = [result(TIE[0])], [response(chat(TIE[1]))]
    status, _, err = run(ours, theirs)
    assert (status, "--model" in err) == (2, True)
    checkpoints.write_tokenizer(tmp_path)
    assert judge(ours, theirs, "--model", tmp_path) == (0, {("q", 0): "near_tie"})
    assert f"took {text_of(20)!r}" in run(ours, [result(TIE[1])], "--model", tmp_path)[1]


@pytest.mark.parametrize(("finish", "kind"), [("stop", "identical"), ("length", "early_stop")])
def test_a_server_may_leave_out_the_final_eos(judge, finish, kind):
    ours = [result([*START, sure(EOS)], finish_reason="stop")]
    theirs = [response(chat(START, "token_id:{}".format) | {"finish_reason": finish})]
    assert judge(ours, theirs)[1] == judge(theirs, ours)[1] == {("q", 0): kind}


def test_pieces_of_a_character_differ_by_their_bytes(judge):
    pieces = {20: b"\xe7\x8c", 21: b"\xe7\x8d", 98: b"x"}
    a = legacy([fork(20, 21, 0.1)], lambda x: f"bytes:{repr(pieces[x])[2:-1]}")
    b = chat([fork(21, 20, 0.1)], lambda x: "\ufffd")
    [entry] = b["logprobs"]["content"]
    for scored, token in zip([entry, *entry["top_logprobs"]], [21, 21, 20, 98], strict=True):
        scored["bytes"] = list(pieces[token])
    assert judge([response(a)], [response(b)]) == (0, {("q", 0): "near_tie"})


def test_a_divergence_is_shown_with_its_text_kept_as_text(run, monkeypatch):
    names = {10: "[red]猫", 11: "\x1b[2J\n", 20: " yes", 21: " no", 98: "?", 99: "!"}
    a, b = ([response(chat(x, names.get), id="\x07")] for x in (TIE[0], CONFIDENT))
    assert run(a, b)[1].splitlines() == [
        r"row '\x07': confident at token 2 (FAILED)",
        r"  before  '[red]猫\x1b[2J\n', with drift up to 0",
        "  A       ' yes'",
        "          took ' yes' -0.75, gap 0.125; candidates ' yes' -0.75, ' no' -0.875, '?' -9",
        "  B       ' no'",
        "          took ' no' -0.75, gap 3; candidates ' no' -0.75, ' yes' -3.75, '?' -9",
        "",
        "rows: 1 confident",
        "tokens compared: 3",
        "tie rate: 0.00% of tokens",
        "drift: median 0, p90 0, p99 0, max 0",
        "thresholds: tolerance 0.5, max_drift 0.25, top 2",
        "FAILED: 0 of 1 rows passed",
    ]
    assert r"A failed: \x1b[0m" in run([{"id": "\x07", "error": "\x1b[0m"}], b)[1]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run(a, b)[0] == 1
    assert rb"[red]\u732b" in sys.stdout.buffer.getvalue()


def test_ids_are_shown_with_the_text_that_was_saved(run):
    out = run([result(TIE[0])], [result(TIE[1])])[1]
    assert f"before  {text_of(10) + text_of(11)!r}" in out
    assert "candidates #21 -0.75, #20 -0.875" in out
    assert "B       ends here" in run([result(TIE[0])], [result(START)])[1]


def test_flags_set_the_thresholds(judge, save):
    near, far = ([result([sure(10, -0.125 - by), sure(11)])] for by in (1e-12, 0.125))
    same, ties = [result(START)], [[result(x)] for x in THREE_WAY]
    assert [judge(same, near, *x)[0] for x in ([], ["--identical"])] == [0, 1]
    assert [judge(same, far, *x)[0] for x in ([], ["--max-drift", 0.1])] == [0, 1]
    assert [judge(*ties, *x)[0] for x in ([], ["--top=3"], ["--top=3", "--tolerance=0"])] == [
        1,
        0,
        1,
    ]
    assert judge(same, far, "--baseline", save("c", same), save("d", near))[0] == 1
    assert judge(same, far, "--baseline", save("c", same), save("d", far))[0] == 0


def test_logprobs_that_are_not_finite_give_strict_json(judge):
    broken = [result([sure(10, math.nan), sure(11, -math.inf)])]
    assert judge([result(START)], broken, "--max_drift=inf") == (1, {("q", 0): "drift"})


def test_a_row_that_cannot_be_judged_is_an_error_beside_the_report(run, judge):
    drawn = [*START, (21, {20: -0.75, 21: -0.875})]
    a, b = [response(chat(TIE[0]), chat(START))], [response(chat(drawn), chat(START))]
    assert judge(a, b) == (2, {("q", 0): "unjudged", ("q", 1): "identical"})
    assert "row 'q' cannot be judged: sampled" in run(a, b)[2]
    assert judge(a, b, "--identical") == (1, {("q", 0): "different", ("q", 1): "identical"})


ECHO = {"tokens": ["a"], "token_logprobs": [None]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no rows"),
        ("[]", "holds no rows"),
        (b'{"id": "\xe9"}', "not text in UTF-8"),
        (lines([result(START)]) + '\n{"id": ', "line 3: not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[3]", "item 1 of line 1: a row must be a JSON object"),
        ([{"prompt": "Hi"}], "neither fnllm's token_ids nor"),
        ([result(START, id=[1])], "id must be"),
        ([result(START) | {"token_ids": ["10", "11"]}], "each of token_ids"),
        ([result(START) | {"logprobs": [None, None]}], "each logprob must be a number"),
        ([result(START) | {"logprobs": [-1]}], "lacks logprobs"),
        ([result(START) | {"top_logprobs": [{"a": -1}]}], "must be token ids"),
        ([result([])], "no tokens to compare"),
        ([response()], "no choices"),
        ([response({"text": "Hi", "logprobs": None})], "ask the server for logprobs"),
        ([response({"text": "Hi", "logprobs": {"content": []}})], "ask the server for logprobs"),
        ([response({"logprobs": ECHO})], "echo"),
        ([response({"logprobs": ECHO | {"tokens": ["a", "b"]}})], "differ in length"),
        ([response({"delta": {}})], "stream"),
    ],
)
def test_bad_input_gives_one_line(run, content, cause):
    status, _, err = run(content, content)
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a"], "B is missing"),
        (["a", "b", "c"], "unexpected argument 'c'"),
        (["a", "b", "--baseline", "c"], "two files"),
        (["--baseline", "/no/c", "/no/d", "a", "b"], "/no/c"),
        (["--", "--no-a", "b"], "--no-a"),
        (["a", "b", "--tolerance=wide"], "tolerance must be"),
    ],
)
def test_bad_usage_gives_one_line(capsys, arguments, cause):
    assert cli.main(["compare", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
