"""The benchmark's bookkeeping. Nothing here is timed."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

from experiments import shapes
from experiments.benchmark import page, parts, processes, roofline, tables
from experiments.benchmark.components.attention import Shape
from experiments.benchmark.end_to_end import quantized
from experiments.benchmark.end_to_end.prefixes import Workload
from experiments.benchmark.sweep import cases, ranking
from experiments.benchmark.tables import Table

DOCS = Path(__file__).parents[2] / "docs"
DECODE = Table(
    "A card", ["step", "ms", "speed"], [["a", 1234.5, 0.987], ["b", None, 12], ["c", 1.0]]
)
MARKDOWN = """\
| step | ms | speed |
| --- | --- | --- |
| a | 1,234 | 0.99 |
| b |  | 12 |
| c | 1.00 |  |

*A card*"""


def test_the_page_shows_the_saved_figures():
    text, saved = (DOCS / "performance.md").read_text("utf-8"), tables.load(DOCS / "assets")
    places = {f"{name} on {x}" for name, part in parts.PARTS.items() for x in part.platforms}
    assert places == set(page.PLACE.findall(text))
    assert page.rewrite(text, saved) == text


def test_only_the_places_of_saved_tables_are_rewritten():
    other = "\n<!-- decode on cpu -->\n| kept |\n<!-- end -->\nThe end.\n"
    text = "Before.\n<!-- decode on gpu -->\n| old |\n<!-- end -->" + other
    expected = f"Before.\n<!-- decode on gpu -->\n\n{MARKDOWN}\n\n<!-- end -->" + other
    assert page.rewrite(text, {"decode on gpu": DECODE}) == expected
    assert page.rewrite(expected, {"decode on gpu": DECODE}) == expected


def test_a_place_without_an_end_is_reported_and_swallows_nothing(caplog):
    text = "<!-- decode on gpu -->\nProse.\n<!-- start on gpu -->\n<!-- end -->"
    assert page.rewrite(text, {"decode on gpu": DECODE}) == text
    assert "decode on gpu" in caplog.text


def test_saving_leaves_the_other_platform_alone(tmp_path):
    old = dict.fromkeys(["decode on gpu", "start on gpu", "start on cpu"], DECODE)
    for platform in "cpu", "gpu":
        tables.save(tmp_path, platform, old)
    new = dict.fromkeys(old, DECODE._replace(machine="Another machine"))
    tables.save(tmp_path, "gpu", new)
    assert tables.load(tmp_path) == new | {"start on cpu": DECODE}


def test_the_chart_has_a_bar_for_each_speed(tmp_path):
    pytest.importorskip("matplotlib")
    from experiments.benchmark import chart

    assert chart.speeds(DECODE) == {"a": 0.987, "b": 12}
    chart.draw({"decode on gpu": DECODE}, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_jobs_share_a_process_until_one_raises_or_crashes():
    jobs = {
        "first": os.getpid,
        "second": os.getpid,
        "raises": functools.partial(int, "x"),
        "third": os.getpid,
        "crashes": functools.partial(os._exit, 1),
        "last": functools.partial(os.getenv, "GIVEN"),
    }
    found = dict(processes.in_turn(jobs, GIVEN="yes"))
    assert list(found) == ["first", "second", "third", "last"]
    assert os.getpid() != found["first"] == found["second"] != found["third"]
    assert found["last"] == "yes"


def test_the_sweep_ranks_by_distance_from_the_plain_path():
    size, plain = cases.Size(2, 8, 4), cases.PLAIN
    timings = [
        ranking.Measurement(plain, plain, "library", size, seconds=2, floor=1),
        ranking.Measurement(plain, cases.PREFILL, "library", size, seconds=0.5, floor=0.4),
        ranking.Measurement(plain, "regex", "server", size, seconds=10, floor=1),
        ranking.Measurement(plain, "score", "library", size, seconds=2, floor=0.4),
        ranking.Measurement("int4 weights", plain, "batch", size, seconds=1.5, floor=0.25),
    ]
    assert [(x[0], x[-1]) for x in ranking.rank(timings)] == [
        ("regex", 5),
        ("score", 4),
        ("int4 weights", 3),
        (plain, 2),
        (cases.PREFILL, 1.25),
    ]


def test_the_roofline_counts_each_step_and_token():
    shape, prompts, outputs = "Qwen3-0.6B", [5, 9], [4, 2]
    # Its published size, less the norms. The embedding is the head too.
    weights, head = 596_049_920 - 65_536, shapes.SHAPES[shape]["vocab_size"] * 1024
    token_bytes = 28 * 2 * 8 * 128 * 2
    steps = [2 * weights + token_bytes * seen for seen in (6 + 10, 7, 8)]
    assert roofline.decode_bytes(shape, prompts, outputs) == sum(steps)
    attention = 28 * 4 * 16 * 128 * (15 + 45)
    products = 2 * (14 * (weights - head) + 2 * head)
    assert roofline.prefill_flops(shape, prompts) == products + attention


def test_a_quantised_step_reads_codes_scales_and_the_chosen_experts():
    wide = quantized.step_bytes("Llama-3.1-8B", 512)
    assert wide == pytest.approx(roofline.step_bytes("Llama-3.1-8B", 1, 512), rel=1e-4)  # Norms.
    saved = quantized.step_bytes("gpt-oss-20b", 512) - quantized.step_bytes(
        "gpt-oss-20b", 512, quantized.MXFP4
    )
    assert saved == 24 * 4 * 3 * 2880**2 * (2 - 0.5 - 2 / 32)


def test_a_group_shares_its_leading_pages_and_no_others():
    tables = Shape(sequences=6, context=200, shared_pages=2, group_size=3).tables()
    shared, own = tables[::3, :2], tables[:, 2:]
    assert own.shape == (6, 2)
    assert np.array_equal(tables[:, :2], shared.repeat(3, axis=0))
    assert sorted([*shared.flat, *own.flat]) == list(range(16))


@pytest.mark.parametrize(("prefix", "own", "rest"), [(128, 64, 64), (128, 0, 0), (150, 7, 29)])
def test_the_baseline_computes_shared_pages_once_and_every_other_token(prefix, own, rest):
    steps = Workload(groups=2, members=3, prefix=prefix, own=own, output=26).steps()
    tokens = sum(count * x.sequences * x.queries for x, count in steps.items())
    assert tokens == 2 * 128 + 6 * (rest + 25)
    read = sum(count * x.context for x, count in steps.items() if x.queries == 1)
    assert read == sum(prefix + own + i for i in range(1, 26))
