"""Writing a trace, its format, and what becomes of one that is damaged."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import pyarrow as pa
import pytest
from pyarrow import parquet

import fnllm
from fnllm import cli
from fnllm.tracing import recorder, trace_format
from fnllm.tracing.reader import Trace
from tests import engines, traces
from tests.engines import greedy, prompt
from tests.traces import PINNED
from tests.workers import until

TOKENS, STEPS = "tokens/part-000001.parquet", "steps/part-000001.parquet"


@pytest.fixture
def quick_parts(monkeypatch):
    monkeypatch.setattr(recorder, "TICK_SECONDS", 0.001)
    monkeypatch.setattr(recorder, "PART_SECONDS", (0, 0))


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "PART_SECONDS", (600, 600))
        with engines.make(tiny, trace=(folder := tmp_path_factory.mktemp("trace"))) as engine:
            engine.submit([5], greedy(), request_id=0)
            engines.drain(engine)
    return folder


@pytest.fixture
def short(recorded, tmp_path):
    """A copy of a trace that has all its rows in part 1."""
    return shutil.copytree(recorded, tmp_path / "trace")


def test_a_new_schema_needs_a_new_format_version():
    found = {name: parquet.read_table(PINNED / name).schema for name in trace_format.SCHEMAS}
    assert found == trace_format.SCHEMAS
    assert {x.name for x in PINNED.iterdir()} == {*trace_format.SCHEMAS, trace_format.RUN}
    run = parquet.read_table(PINNED / trace_format.RUN)
    assert (run.schema, run["format"].to_pylist()) == (
        trace_format.RUN_SCHEMA,
        [trace_format.VERSION],
    )


def test_the_pinned_trace_opens_whole_with_pyarrow_and_with_the_reader():
    trace = Trace(PINNED)
    for name in trace_format.SCHEMAS:
        assert trace.whole(name).to_pylist() == traces.read(PINNED, name) != []
    [run] = traces.read(PINNED, trace_format.RUN)
    assert json.loads(run["sizing"])["pages"] == list(trace.config.pages) == [8, 32]
    assert not [x for x in run.values() if "/" in str(x)]
    assert "<b>Stop</b> & go" in {x["excerpt"] for x in traces.read(PINNED, "requests")}
    told = fnllm.explain(PINNED, 3)
    assert (told.prompt_tokens, told.output_tokens, told.outcome) == (55, 110, "length")


def test_a_trace_of_format_3_opens_whole_and_has_null_for_later_columns():
    trace = Trace(folder := PINNED.with_name("trace-v3"))
    for name in trace_format.SCHEMAS:
        later = ["weight_version", "adapter_number", "adapter_digest"] * (name == "events")
        stored = [x | dict.fromkeys(later) for x in traces.read(folder, name)]
        assert trace.whole(name).to_pylist() == stored != []
    assert (trace.header.format, fnllm.explain(folder, 3).output_tokens) == (3, 110)


def test_a_trace_holds_what_the_engine_returned(tiny, tmp_path):
    with engines.make(tiny, trace=tmp_path / "new" / "folder") as engine:
        outs = engine.generate([prompt(20), "é"], greedy(7, temperature=1, n=2))
        [scores] = engine.score([prompt(9)])
        expected = scores.copy()
        scores.clear()
    requests, tokens, outcomes = (
        traces.read(tmp_path / "new" / "folder", x) for x in ("requests", "tokens", "outcomes")
    )
    for out, row in zip(outs, requests[:-1], strict=True):
        assert (row["request_id"], row["index"]) == (out.request_id, out.index)
        assert row["prompt"] == out.prompt_token_ids
        assert fnllm.SamplingParams(**json.loads(row["params"])) == out.params
        own = [x for x in tokens if x["request"] == row["request"] and x["token"] is not None]
        assert [x["token"] for x in own] == out.token_ids
        assert [x["logprob"] for x in own] == out.logprobs
    assert outcomes[-1]["scores"] == expected


def test_parts_may_end_anywhere(tiny, tmp_path, monkeypatch, quick_parts):
    def note_and_wait(self, **by_table):
        part = self._part
        note(self, **by_table)
        until(lambda: self._part > part)

    note = recorder.Recorder.note
    monkeypatch.setattr(recorder.Recorder, "note", note_and_wait)
    engine = engines.make(tiny, trace=tmp_path, overlap=True)
    engine.generate([prompt(20)], greedy(5, n=2))
    assert traces.check(engine, tmp_path).steps < len(Trace(tmp_path).parts) / 2


@pytest.mark.slow
def test_a_run_that_is_killed_leaves_a_trace(tiny, tmp_path):
    flags = engines.options(tiny) | {"model": tiny, "prompt": "a", "n": 200, "max_tokens": 500}
    flags |= {"temperature": 0, "ignore_eos": True, "trace": tmp_path}
    command = [sys.executable, "-m", "fnllm", "generate", *(f"--{k}={v}" for k, v in flags.items())]

    def has_tokens():
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.2)
        return (tmp_path / trace_format.RUN).exists() and len(Trace(tmp_path).whole("tokens"))

    with subprocess.Popen(command) as process:
        try:
            until(has_tokens, 600)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert all(traces.read(tmp_path, x) for x in ("requests", "steps", "decisions", "tokens"))
    found = fnllm.assert_replays(tmp_path)
    assert not found.closed
    assert "the run was killed" in str(found)
    assert fnllm.explain(tmp_path, "request-0", 199).outcome == "unfinished"


def test_a_part_that_a_kill_cut_short_is_left_out(tmp_path):
    folder = shutil.copytree(PINNED, tmp_path / "trace")
    traces.rewrite(folder / trace_format.RUN, lambda rows: rows[0].update(parts=None))
    shutil.copy(folder / TOKENS, folder / "tokens" / "part-000002.parquet")
    (folder / "steps" / ".part-000002.writing").write_bytes(b"PAR1")
    assert Trace(folder).whole("tokens") == Trace(PINNED).whole("tokens")
    assert traces.read(folder, "steps") == traces.read(PINNED, "steps")


def test_an_engine_that_is_never_closed_completes_its_trace(tiny, tmp_path):
    engines.make(tiny, trace=tmp_path).generate([[5]], greedy())
    gc.collect()
    assert fnllm.assert_replays(tmp_path).closed


def test_the_recorder_keeps_nothing_that_it_has_written(tiny, tmp_path, monkeypatch, quick_parts):
    monkeypatch.setattr(recorder, "PART_SECONDS", (600, 600))
    monkeypatch.setattr(recorder, "PART_BYTES", 1)
    with engines.make(tiny, trace=tmp_path) as engine:
        engine.submit(prompt(20), greedy())
        sequence = weakref.ref(engine._core.table._queued[0])
        engines.drain(engine)
        until(lambda: len(Trace(tmp_path).whole("outcomes")) and sequence() is None)
        assert not engine._client.history._trace._unwritten


def test_a_slow_disk_holds_the_run_up_and_loses_nothing(tiny, tmp_path, monkeypatch, quick_parts):
    monkeypatch.setattr(recorder, "BACKLOG", 4)
    engine, disk, write = engines.make(tiny, trace=tmp_path), threading.Event(), recorder._write
    monkeypatch.setattr(recorder, "_write", lambda *args: disk.wait() and write(*args))
    run = threading.Thread(target=engine.generate, args=([[5]], greedy(60)))
    run.start()
    until(engine._client.history._trace._notes.full)
    assert engine._client.history.step < 8
    disk.set()
    run.join()
    assert traces.check(engine, tmp_path).steps == 60 // 3


def test_a_full_disk_stops_the_run_and_leaves_the_trace_so_far(
    tiny, tmp_path, monkeypatch, quick_parts
):
    def fail(table, path):
        raise OSError("No space left on device")

    engine = engines.make(tiny, trace=tmp_path)
    engine.generate([[5]], greedy())
    until(lambda: len(Trace(tmp_path).whole("outcomes")))
    monkeypatch.setattr(recorder, "_write", fail)
    engine.submit([6], greedy())
    until(lambda: engine._client.history._trace._failure)
    with pytest.raises(OSError, match=r"cannot write the trace in .*: No space left"):
        engine.generate([[7]], greedy())
    with pytest.raises(fnllm.InputError, match="closed, since OSError"):
        engine.generate([[7]], greedy())
    assert not fnllm.assert_replays(tmp_path).closed


def test_an_occupied_folder_is_refused_and_left_as_it_was(tiny, tmp_path):
    def contents():
        return {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}

    folder = shutil.copytree(PINNED, tmp_path / "trace")
    before = contents()
    for given, cause in (
        (folder, "not empty"),
        (folder / trace_format.RUN, "exists"),
        (7, "folder's path"),
    ):
        with pytest.raises(fnllm.InputError, match=cause):
            engines.make(tiny, trace=given)
    with pytest.raises(fnllm.InputError, match="exists"):  # Another engine was quicker.
        recorder.Recorder(folder, Trace(folder).header, None)
    assert contents() == before


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    data, token = bytearray(path.read_bytes()), trace_format.SCHEMAS["tokens"].names.index("token")
    column = parquet.read_metadata(path).row_group(0).column(token)
    data[column.data_page_offset - 1] ^= 1
    path.write_bytes(data)


def foreign(path):
    parquet.write_table(pa.table({"price": [1.5]}), path)


def newer(path):
    parquet.write_table(pa.table({"format": [trace_format.VERSION + 1], "new": ["column"]}), path)


@pytest.mark.parametrize("flags", [[], ["--explain=0"]])
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("", shutil.rmtree, "is not a trace: it is not a folder"),
        (trace_format.RUN, os.remove, "is not a trace: it has no run.parquet"),
        (trace_format.RUN, cut, "run.parquet: Parquet magic bytes not found"),
        (trace_format.RUN, foreign, "run.parquet: it is not from a trace"),
        (trace_format.RUN, newer, "its format is 5, and this fnllm reads 2 to 4; upgrade"),
        (STEPS, os.remove, f"{STEPS}: it is missing"),
        (TOKENS, os.remove, f"{TOKENS}: it is missing"),
        (TOKENS, cut, f"{TOKENS}: Parquet magic bytes not found"),
        (TOKENS, foreign, f"{TOKENS}: it is not from a trace"),
        (TOKENS, flip_a_bit, f"{TOKENS}: could not verify page integrity"),
    ],
)
def test_a_damaged_trace_exits_2_with_the_cause(short, capsys, flags, name, damage, cause):
    damage(short / name)
    assert cli.main(["replay", str(short), *flags]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err
