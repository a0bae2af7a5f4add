import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnllm import InputError
from fnllm.tools.workloads import trace_readers
from fnllm.tools.workloads.formats import read

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = [
    "2022-03-04 23:59:59.5000000,610,21\n",
    "2022-03-05 00:00:00.7500000,1200,3\n",
    "2022-03-05 00:00:02.0000000,9,70\n",
]
CSV = HEADER + "".join(ROWS)
AT = "2022-03-04 10:00:00"


def request(timestamp=0, input_length=5, output_length=1, **more):
    lengths = {"input_length": input_length, "output_length": output_length}
    return json.dumps({"timestamp": timestamp} | lengths | more) + "\n"


JSONL = (
    request(1000, 610, 21, hash_ids=[7, 8])
    + request(2250, 1200, 3, hash_ids=[7, 5, 6])
    + request(3500, 9, 70)
)


@pytest.fixture
def load(tmp_path):
    def load(name, text):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read(tmp_path / name)

    return load


def columns(workload):
    return [x.tolist() for x in (workload.time, workload.input_length, workload.output_length)]


def prompts(workload, vocab_size=50_000):
    return [workload.prompt(i, vocab_size).tolist() for i in range(len(workload))]


def common(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def backwards(text, keep=0):
    lines = text.splitlines(keepends=True)
    return "".join(lines[:keep] + lines[keep:][::-1])


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [("a.csv", CSV, [2, 3, 4]), ("a.jsonl", JSONL, [1, 2, 3]), ("A.JSON", JSONL, [1, 2, 3])],
)
def test_a_clean_file(load, name, text, lines):
    workload = load(name, text)
    assert columns(workload) == [[0, 1.25, 2.5], [610, 1200, 9], [21, 3, 70]]
    assert workload.line.tolist() == lines
    assert workload.time.dtype == np.float64
    assert workload.input_length.dtype == workload.output_length.dtype == np.int64


SAVED = {
    "as it is": lambda x: x,
    "byte-order mark": lambda x: "\ufeff" + x,
    "CRLF": lambda x: x.replace("\n", "\r\n"),
    "CR": lambda x: x.replace("\n", "\r"),
    "blank rows": lambda x: "\n" + x.replace("\n", "\n \n"),
    "rows of commas": lambda x: ",,\n" + x.replace("\n", "\n,,\n"),
    "upper case": str.upper,
    "lower case": str.lower,
    "spaces": lambda x: x.replace(",", " , ").replace("Tokens", " Tokens").replace("_", " "),
    "exponents": lambda x: x.replace("610", "6.10E+02"),
    "decimals": lambda x: x.replace("610", "610.0").replace("[7", "[7.0"),
}
SAVED_CSV = SAVED | {
    "quotes": lambda x: re.sub(r"[^,\n]+", r'"\g<0>"', x),
    "column order": lambda x: re.sub(r"(.+),(.+),(.+)", r"\3,note,\1,\2", x),
    "unsorted": lambda x: backwards(x, keep=1),
    "semicolons": lambda x: x.replace(",", ";").replace(".", ","),
    "tabs": lambda x: x.replace(",", "\t"),
    "title": lambda x: "Requests of March\n\n" + x,
    "joined": lambda x: x.replace(ROWS[1], "\ufeff" + HEADER + ROWS[1]),
    "offsets": lambda x: re.sub(r"\.\d+", r"\g<0>+00:00", x).replace(
        "00:00:02.0000000+00", "02:00:02+02"
    ),
}
SAVED_JSONL = SAVED | {
    "unsorted": backwards,
    "quoted numbers": lambda x: re.sub(r"\d+", r'"\g<0>"', x),
    "extra fields": lambda x: x.replace("}", ', "user": {"timestamp": null}}'),
    "null ids": lambda x: x.replace("70}", '70, "hash_ids": null}'),
}


@pytest.mark.parametrize(
    ("name", "text", "save"),
    [pytest.param("a.csv", CSV, f, id=f"csv, {x}") for x, f in SAVED_CSV.items()]
    + [pytest.param("a.jsonl", JSONL, f, id=f"jsonl, {x}") for x, f in SAVED_JSONL.items()],
)
def test_a_file_as_people_save_it(load, name, text, save):
    clean, saved = load(name, text), load(name, save(text))
    assert columns(saved) == columns(clean)
    assert prompts(saved) == prompts(clean)


def test_equal_times_keep_their_order_and_rows_their_lines(load):
    workload = load("a.jsonl", "\n" + "".join(request(i % 2) for i in range(40)))
    assert workload.line.tolist() == [*range(2, 42, 2), *range(3, 42, 2)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", CSV, "a workload is a Mooncake trace"),
        ("a.csv", "\ufeff \n", "the file is empty"),
        ("a.csv", HEADER, "no requests"),
        ("a.csv", CSV.encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a.csv", CSV.encode() + b"\xe9", "line 5: the text is not UTF-8"),
        ("a.csv", ROWS[0] + CSV, "line 1: expected the header"),
        ("a.csv", "TIMESTAMP,ContextTokens\n", "line 1: .* no column GeneratedTokens"),
        ("a.csv", f'"{HEADER.strip()}"\n{ROWS[0]}', "line 1: expected the header"),
        ("a.csv", "timestamp," + CSV, "line 1: TIMESTAMP is given twice"),
        ("a.csv", f"{CSV}{AT},5", "line 5: GeneratedTokens is missing"),
        ("a.csv", f"{CSV}{AT},5,0", "line 5: GeneratedTokens must be .*, not 0"),
        ("a.csv", f"{CSV}{AT},-5,1", "line 5: ContextTokens must be .*, not -5"),
        ("a.csv", f"{CSV}{AT},5.5,1", "line 5: ContextTokens must be an integer"),
        ("a.csv", f"{CSV}{AT},2.000,1", "line 5: .* thousands"),
        ("a.csv", f"{CSV}{AT},2,000,1", "line 5: the row has 4 cells"),
        ("a.csv", f'{CSV}{AT},5,"1\n{ROWS[0]}', "line 5: the row is not valid CSV"),
        ("a.csv", f"{CSV}{AT}Z,5,1", "line 5: .* UTC offset in every row or in none"),
        ("a.csv", f"{CSV}03/04/2022 10:00:00,5,1", "line 5: TIMESTAMP must be like"),
        ("a.csv", f"{CSV}2022-03-04 10:00,5,1", "line 5: TIMESTAMP must be like"),
        ("a.csv", f"{CSV}2022-13-04 10:00:00,5,1", "line 5: .*month"),
        ("a.csv", f"{CSV}2024-03-04 10:00:00,5,1", "line 5: .* 366 days after line 2"),
        ("a.jsonl", JSONL + "{", "line 4: each line must be one whole JSON object"),
        ("a.jsonl", "[1]", "line 1: each line must be one JSON object"),
        ("a.jsonl", "{}", "line 1: timestamp is missing"),
        ("a.jsonl", request(float("nan")), "line 1: timestamp must be a finite"),
        ("a.jsonl", request(float("inf")), "line 1: timestamp must be a finite"),
        ("a.jsonl", request(10**400), "line 1: timestamp must be a finite"),
        ("a.jsonl", request(-1e308) + request(1e308), "line 2: .* 366 days"),
        ("a.jsonl", request(Timestamp=1), "line 1: timestamp is given twice"),
        ("a.jsonl", request(input_length=True), "line 1: input_length must be an integer"),
        ("a.jsonl", request(input_length=2**24 + 1), "line 1: input_length .* to 16777216"),
        ("a.jsonl", request(output_length=None), "line 1: output_length is missing"),
        ("a.jsonl", request(0, 513, hash_ids=[1]), "line 1: hash_ids has 1 ids, .* needs 2"),
        ("a.jsonl", request(0, 512, hash_ids=[1, 2]), "line 1: hash_ids has 2 ids, .* needs 1"),
        ("a.jsonl", request(hash_ids=3), "line 1: hash_ids must be a list"),
        ("a.jsonl", request(hash_ids=[2**64]), "line 1: each of hash_ids must be an integer"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(load, name, text, cause):
    with pytest.raises(InputError, match=rf"\A.*{name}: .*{cause}.*\Z"):
        load(name, text)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv: cannot read the file: No such file"):
        read(tmp_path / "a.csv")


def test_the_limits_of_a_file(load, monkeypatch):
    monkeypatch.setattr(trace_readers, "MAX_REQUESTS", 3)
    assert len(load("a.csv", CSV)) == len(load("a.jsonl", JSONL)) == 3
    with pytest.raises(InputError, match="has 5 lines; the limit is 3"):
        load("a.csv", CSV + "not read")
    with pytest.raises(InputError, match="has 4 requests; the limit is 3"):
        load("a.jsonl", JSONL + request())
    monkeypatch.setattr(trace_readers, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="bytes; the limit is 10"):
        load("a.csv", CSV)


blocks = st.tuples(
    st.lists(st.sampled_from([0, 1, -1]), min_size=1, max_size=4), st.integers(0, 511)
)


@settings(max_examples=40)
@given(blocks, blocks)
def test_prompts_share_what_their_ids_say(tmp_path_factory, a, b):
    lengths = [512 * len(ids) - short for ids, short in (a, b)]
    path = tmp_path_factory.getbasetemp() / "pair.jsonl"
    path.write_text(request(0, lengths[0], hash_ids=a[0]) + request(0, lengths[1], hash_ids=b[0]))
    made = prompts(read(path), 2**31 - 1)
    assert list(map(len, made)) == lengths
    assert common(*made) == min(512 * common(a[0], b[0]), *lengths)


def test_other_prompts_agree_only_by_chance_in_a_small_vocabulary(load):
    text = "".join(request(0, 512, hash_ids=[i]) + request(0, 512) for i in range(100))
    workload = load("a.jsonl", text)
    tokens = np.stack([workload.prompt(i, 256) for i in range(200)])
    assert tokens.dtype == np.int32
    counts = np.bincount(tokens.ravel())  # 400 each, give or take 20.
    assert len(counts) == 256 and 300 < counts.min() <= counts.max() < 500
    agreed = (tokens[:, None] == tokens).sum(-1)[np.triu_indices(200, 1)]
    assert agreed.mean() == pytest.approx(2, rel=0.05) and agreed.max() < 16
    assert len({tuple(x) for x in tokens[:, :3]}) == 200


def test_synthetic_requests_come_at_once_without_a_rate():
    workload = read(" Synthetic: Requests = 2, input=131072,output=8192,")
    assert columns(workload) == [[0, 0], [131072] * 2, [8192] * 2]
    assert workload.line.tolist() == [1, 2]
    assert common(*prompts(workload)) == 0


def test_synthetic_ranges_and_rate():
    text = "synthetic:requests=4000,input=3-6,output=1-2"
    workload = read(f"{text},rate=50")
    assert set(workload.input_length) == {3, 4, 5, 6} and set(workload.output_length) == {1, 2}
    gaps = np.diff(workload.time)
    assert workload.time[0] == 0 and gaps.min() >= 0
    assert [gaps.mean(), gaps.std()] == pytest.approx([0.02, 0.02], rel=0.1)
    assert columns(read(text))[1:] == columns(workload)[1:]


def test_a_seed_settles_a_synthetic_workload():
    text = "synthetic:requests=5,input=20-90,output=4,rate=1,prefix=7"
    first, again, other = read(text), read(f"{text},seed=0"), read(f"{text},seed=1")
    assert (columns(first), prompts(first)) == (columns(again), prompts(again))
    assert columns(first) != columns(other)
    assert common(prompts(first)[0], prompts(other)[0]) == 0


@pytest.mark.parametrize("prefix", [1, 100, 700, 800])
def test_synthetic_prefixes_are_exact_and_equally_common(prefix):
    made = prompts(read(f"synthetic:requests=6,input=800,output=1,prefix={prefix},prefixes=3"))
    for i, x in enumerate(made):
        assert sorted(common(x, y) for y in made[:i] + made[i + 1 :]) == [0] * 4 + [prefix]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "requests is missing"),
        ("requests=5000001,input=1,output=1", "requests must be an integer from 1 to 5000000"),
        ("requests=1,input=9-2,output=1", "input must go from low to high"),
        ("requests=1,input=-2,output=1", "input must be .*, not -2"),
        ("requests=1,input=2-,output=1", "input must be an integer"),
        ("requests=1,input=1,output=0-4", "output must be .*, not 0"),
        ("requests=1,000,input=1,output=1", "expected name=value, not '000'"),
        ("requests=1,requests=2", "requests is given twice"),
        ("reqs=\n1", "unknown setting 'reqs'"),
        ("requests=1,input=1,output=1,rate=nan", "rate must be a number"),
        ("requests=1,input=1,output=1,rate=fast", "rate must be a number"),
        ("requests=1,input=1,output=1,rate=0", "rate must be a number"),
        ("requests=999,input=1,output=1,rate=1e-6", "span more than 366 days"),
        ("requests=1,input=4-9,output=1,prefix=5", "part of the input, which may be only 4"),
        ("requests=1,input=1,output=1,prefixes=2", "prefixes needs prefix"),
        ("requests=1,input=1,output=1,seed=-1", "seed must be an integer"),
    ],
)
def test_a_bad_description_is_refused_in_one_line(text, cause):
    with pytest.raises(InputError, match=rf"\Asynthetic:.*{cause}.*\Z"):
        read(f"synthetic:{text}")
