"""The page of a run that is too large to draw whole."""

import dataclasses

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fnllm.requests.explanation import Explanation, Span
from fnllm.tools.report import charts, data, html_page
from fnllm.tracing.reader import Trace
from tests import engines, pages
from tests.pages import figures, number, part, rows, text

REQUESTS, STEPS, RESTLESS = 3000, 200_000, 1234


def request(i, reasons):
    spans = [
        Span(reason=x, ledger="slots", step=j, steps=1, time=i + j / 8, seconds=1 / 8)
        for j, x in enumerate(reasons)
    ]
    times = {"submitted": i, "first_token": i + 1 / 8, "ended": i + len(spans) / 8}
    sizes = {"prompt_tokens": 5, "output_tokens": 2}
    told = Explanation(request_id=i, index=0, outcome="stop", spans=tuple(spans), **times, **sizes)
    return data.RequestData(i, told, "Hi", told.ended)


@pytest.fixture(scope="module")
def large(tiny, tmp_path_factory):
    """One request is stopped 500 times, and the pool is full for a single step."""
    engines.make(tiny, trace=(folder := tmp_path_factory.mktemp("trace"))).close()
    requests = [request(i, ["running"] * 2) for i in range(REQUESTS)]
    requests[RESTLESS] = request(RESTLESS, ["running", "short"] * 500)
    held = np.random.default_rng(0).integers(0, 50, STEPS)
    held[77_777] = 160
    return html_page.render(
        dataclasses.replace(
            data.read(Trace(folder)),
            requests=requests,
            times=np.linspace(0, REQUESTS, STEPS),
            pools=[data.PoolData("Pool", np.full(STEPS, 160), held, np.zeros(STEPS, int))],
            end=REQUESTS,
        )
    )


def test_a_large_run_gives_a_small_page_that_says_what_it_left_out(large):
    shown = pages.parse(large)
    assert len(large) < 500_000
    assert f"show {charts.MOST_REQUESTS} of the 3,000 requests" in text(shown)
    assert f"{charts.MOST_PHASES} longest phases are drawn" in text(shown)
    assert f"{1000 - charts.MOST_PHASES} later spans are left out" in text(shown)
    listed = rows(part(shown, "requests"))
    assert len(listed) == charts.MOST_REQUESTS
    assert {"0", str(RESTLESS), str(REQUESTS - 1)} <= listed.keys()


def test_its_figures_cover_everything(large):
    shown = pages.parse(large)
    assert number(figures(part(shown, "summary"))["output tokens"]) == 2 * REQUESTS
    assert rows(part(shown, "waits"))["short of slots"]["steps"] == "500"
    assert pages.peak(part(shown, "pools"), "held") == 160


@hypothesis.given(st.dictionaries(st.integers(0, 39), st.integers(0, 99)))
def test_a_column_has_the_most_that_stood_in_it(changes):
    """Four changes fit in a column, and none is on its edge."""
    ticks = sorted(changes)
    times, values = np.add(ticks, 0.5) / 4, np.array([changes[x] for x in ticks], int)
    standing = [0]
    for tick in range(4 * charts.COLUMNS):
        standing.append(changes.get(tick, standing[-1]))
    expected = [max(standing[4 * i : 4 * i + 5]) for i in range(charts.COLUMNS)]
    time = charts.axis(0, charts.COLUMNS, 8)
    assert charts.peaks(time, times, values).tolist() == expected


def test_a_request_that_starts_as_another_ends_is_not_counted_with_it():
    times, counts = charts.at_once([(0, 0.1 + 0.2), (0.3, 1), (0.5, 2)])
    assert (times.tolist(), counts.tolist()) == ([0, 0.3, 0.5, 1, 2], [1, 1, 2, 1, 0])
