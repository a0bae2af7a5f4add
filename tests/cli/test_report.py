import os
import shutil
import types

import numpy as np
import pytest

from fnllm import cli
from fnllm.tracing.reader import Trace
from tests import engines, pages, traces
from tests.engines import greedy, prompt
from tests.pages import figures, number, part, rows, seconds, share, text

MARKUP = "</title></script><img src=x onerror=\"alert('1')\"> &amp; {{ 7*7 }} <!--"


def about(value):
    """The page rounds to three digits."""
    return pytest.approx(value, rel=0.006, abs=1e-9)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Requests that wait, share a prefix and are preempted, with markup in every name."""
    base = tmp_path_factory.mktemp("report")
    model, trace = base / "<i onclick='m'>\"", base / "<b onclick='t'>\""
    model.symlink_to(tiny)
    with engines.make(model, trace=trace, overlap=True) as engine:
        for i in range(5):
            engine.submit(prompt(32) + prompt(620, i + 1), greedy(40), request_id=str(i))
        engine.submit(MARKUP, greedy(), request_id=MARKUP)
        engine.submit("a\0b", greedy(1), request_id="lone \ud800")
        engine.submit(prompt(9), greedy(), request_id="dropped")
        engine.step()
        engine.cancel("dropped")
        done = engines.completions(engines.drain(engine))
        decisions = list(engine.decisions)
    told = {x: engine.explain(x) for x in [*(x for x, _ in done), "dropped"]}
    told = {x.encode(errors="backslashreplace").decode(): told[x] for x in told}
    page, events = pages.report(trace, base)
    return types.SimpleNamespace(**locals())


def test_the_totals_are_the_engines(run):
    shown, done = figures(part(run.page, "summary")), run.done.values()
    preemptions = sum(x.reason == "preempted" for x in run.decisions)
    assert [shown[x] for x in ("requests", "completed", "cancelled")] == ["8", "7", "1"]
    assert number(shown["prompt tokens"]) == sum(len(x.prompt_token_ids) for x in done) + 9
    assert number(shown["output tokens"]) == sum(len(x.token_ids) for x in done)
    assert number(shown["preemptions"]) == preemptions > 0


def test_reuse_is_the_engines(run):
    shown, done = part(run.page, "reuse"), run.done.values()
    cached, every = sum(x.cached_tokens for x in done), sum(len(x.prompt_token_ids) for x in done)
    assert number(rows(shown)["reused from the cache"]["tokens"]) == cached > 0
    assert number(rows(shown)["computed"]["tokens"]) == every - cached
    assert {name: number(x) for name, x in figures(shown).items()} == {
        "tokens lost to preemption": sum(x.recomputed for x in run.told.values()),
        "pages evicted": sum(x.need for x in run.decisions if x.reason == "evicted"),
    }


def test_waits_are_summed_by_reason(run):
    shown, waits = rows(part(run.page, "waits")), [y for x in run.told.values() for y in x.waits]
    assert "preempted for kv (pool 0)" in shown
    assert sum(number(x["steps"]) for x in shown.values()) == sum(x.steps for x in waits)
    for reason, row in shown.items():
        spans = [x for x in waits if str(x).startswith(reason)]
        assert seconds(row["time"]) == about(sum(x.seconds for x in spans))


def test_latencies_are_the_engines(run):
    done = [x for x in run.told.values() if x.outcome == "length"]
    expected = [
        [x.first_token - x.submitted for x in done],
        [(x.ended - x.first_token) / (x.output_tokens - 1) for x in done if x.output_tokens > 1],
        [x.ended - x.submitted for x in done],
    ]
    for figure, values in zip(part(run.page, "latencies").iter("figure"), expected, strict=True):
        quantiles = np.percentile(values, [50, 90, 99, 100]).tolist()
        assert list(map(seconds, figures(figure).values())) == about(quantiles)
        assert sum(int(text(x).split()[-1]) for x in figure.iter("rect")) == len(values)


def test_each_request_has_its_explanation(run):
    table = part(run.page, "requests")
    assert rows(table).keys() == run.told.keys()
    for (name, row), told in zip(rows(table).items(), table.iter("pre"), strict=True):
        assert told.text.splitlines()[1:] == str(run.told[name]).splitlines()[1:]
        assert number(row["reused"]) == run.told[name].reused
        assert seconds(row["waited"]) == about(sum(x.seconds for x in run.told[name].waits))


def test_the_timeline_puts_phases_at_their_times(run):
    timeline, start = part(run.page, "timeline"), run.told["0"].submitted
    length = max(x.ended for x in run.told.values()) - start
    lanes = timeline.findall(".//svg[@class='lane']")
    for link, lane in zip(timeline.iter("a"), lanes, strict=True):
        told = run.told[link.text]
        assert part(run.page, link.get("href")[1:]) is not None
        drawn = [share(x.get("x")) for x in lane.findall("rect[@class='preempted']")]
        times = [(x.time - start) / length for x in told.spans if x.reason == "preempted"]
        assert sorted(drawn) == pytest.approx(times, abs=0.005)
        if told.output_tokens > 1:
            first = min(share(x.get("x")) for x in lane.findall("rect[@class='output']"))
            assert first == pytest.approx((told.first_token - start) / length, abs=0.005)


def test_the_charts_reach_the_engines_limits(run):
    load, pool = part(run.page, "timeline"), part(run.page, "pools")
    assert (pages.peak(load, "present"), pages.peak(load, "running")) == (8, engines.SLOTS)
    assert pages.peak(pool, "held") == pages.peak(pool, "size") == run.engine.sizing.pages[0]


def test_users_text_stays_text(run):
    assert not {x.tag for x in run.page.iter()} & {"script", "img", "link", "iframe"}
    assert not [k for x in run.page.iter() for k in x.attrib if k.startswith(("on", "src"))]
    assert all(x.get("href").startswith("#request-") for x in run.page.iter("a"))
    policy = run.page.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith("default-src 'none';")
    assert [x.text for x in run.page.iter("bdi")] == [run.trace.name, str(run.model)]
    assert {MARKUP, "a␀b"} <= {x.text for x in run.page.iter("blockquote")}
    assert MARKUP in [x.get("title") for x in run.page.iter("a")]
    assert "Prompts are text" in text(run.page)
    whole = pages.tracks(run.events)[MARKUP][0]
    assert whole["name"] == whole["args"]["prompt"] == MARKUP


def test_perfetto_has_every_phase(run):
    tracks = pages.tracks(run.events)
    for name, told in run.told.items():
        whole, *phases = tracks[name]
        assert whole["dur"] == pytest.approx(1e6 * (told.ended - told.submitted), abs=1)
        waits = [x for x in phases if x["name"] not in ("computing the prompt", "generating")]
        assert [x["args"]["detail"] for x in waits] == list(map(str, told.waits))
        assert [x["ts"] for x in waits] == pytest.approx([1e6 * x.time for x in told.waits], abs=1)


def test_perfetto_has_every_step_and_the_pool(run):
    tracks = pages.tracks(run.events)
    steps = {x["args"]["step"]: x for x in tracks["Even steps"] + tracks["Odd steps"]}
    assert sorted(steps) == list(range(len(Trace(run.trace).whole("steps"))))
    assert steps[0]["ts"] + steps[0]["dur"] > steps[1]["ts"]
    first = [x.tokens for x in run.decisions if x.step == 0 and x.tokens]
    assert (steps[0]["args"]["tokens"], steps[0]["args"]["requests"]) == (sum(first), len(first))
    counters = [x["args"] for x in run.events if x["ph"] == "C"]
    assert {sum(x.values()) for x in counters} == {max(x["held"] for x in counters)}
    assert sum(counters[0].values()) == engines.PAGES


def test_a_run_that_was_cut_short_and_had_no_tokenizer(tiny, tmp_path):
    with engines.make(
        tiny, trace=(trace := tmp_path / "trace"), skip_tokenizer_init=True
    ) as engine:
        engine.submit([5, 6, 7], greedy(100, n=2), request_id="going")
        engine.step()
        engine.submit(prompt(70), greedy(), request_id="just in")
    # A kill leaves the first tables of a part, and the stump of the next.
    (trace / "requests/part-000099.parquet").write_bytes(b"PAR1")
    (trace / "steps/.part-000099.writing").write_bytes(b"PAR1")
    page, events = pages.report(trace, tmp_path)
    shown = rows(part(page, "requests"))
    assert list(shown) == ["going", "going[1]", "just in"] == list(pages.tracks(events))[1:]
    assert {x["outcome"] for x in shown.values()} == {"unfinished"}
    assert shown["going"]["tokens out"] == str(engine.explain("going").output_tokens)
    assert "with 3 of its requests unfinished" in text(page)
    assert "Prompts are token ids" in text(page)
    short, _, long = (x.text.split() for x in page.iter("blockquote"))
    assert short == ["5", "6", "7"]
    assert long == list(map(str, [*prompt(70)[:32], "…", *prompt(70)[-32:]]))


@pytest.mark.parametrize("requests, says", [(0, "has no requests"), (1, "No request got that far")])
def test_a_trace_without_steps(tiny, tmp_path, requests, says):
    with engines.make(tiny, trace=tmp_path / "trace") as engine:
        for _ in range(requests):
            engine.submit("Hi")
    page, events = pages.report(tmp_path / "trace", tmp_path)
    assert says in text(page)
    assert sum(map(len, pages.tracks(events).values())) == requests


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--output a", "FOLDER is missing"),
        ("trace", "--output is required"),
        ("trace --output=", "--output needs the name of a file"),
        ("nowhere --output a", "it is not a folder"),
        (". --output a", "it has no run.parquet"),
        ("damaged --output a", "cannot read damaged/outcomes/part-000001.parquet"),
        ("trace --output trace", "it is a folder"),
        ("trace --output a --perfetto nowhere/b", "there is no folder"),
        ("trace --output a --perfetto ./a", "the same file as --output"),
        ("trace --output trace/run.parquet", "the trace's own files"),
        ("trace --output a --perfetto trace/steps/b", "the trace's own files"),
        ("trace --output soft", "the trace's own files"),
        ("trace --output hard", "the trace's own files"),
    ],
)
def test_bad_input_writes_nothing(run, tmp_path, monkeypatch, capsys, arguments, cause):
    def files():
        return {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}

    monkeypatch.chdir(tmp_path)
    for name in "trace", "damaged":
        shutil.copytree(run.trace, name)
    os.truncate("damaged/outcomes/part-000001.parquet", 50)
    os.symlink("trace/run.parquet", "soft")
    os.link("trace/steps/part-000001.parquet", "hard")
    before = files()
    assert cli.main(["report", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert files() == before


@pytest.mark.slow
def test_several_pools_and_transfers(gemma, tmp_path):
    engine = traces.record_eventful(gemma, tmp_path / "trace")
    page, events = pages.report(tmp_path / "trace", tmp_path)
    names = ["Pool 0, window of 40 tokens", "Pool 1, full attention"]
    assert [x.text for x in part(page, "pools").iter("h3")] == names
    assert {x["name"] for x in events if x["ph"] == "C"} == {f"{x}: pages" for x in names}
    transfers = [x for x in engine.explain(0).spans if x.reason == "in_transfer"]
    assert {x["name"] for x in pages.tracks(events)["0"]} >= set(map(str, transfers)) != set()
    assert page.find(".//rect[@class='transfer']") is not None
