"""A request whose mask is late sits out steps, and the others go on. No test reads a clock."""

import asyncio
import functools
import hashlib
import itertools
import threading
from unittest import mock

import pytest

import fnllm
from fnllm.runtime import mask_runner
from fnllm.runtime.mask_runner import MaskRunner
from fnllm.runtime.multihost import MultiHost
from fnllm.structured_output.token_masker import TokenMasker
from fnllm.tools.report import data
from fnllm.tracing.reader import Trace
from tests import engines
from tests.constraints import LOOSE, REPEATS, constrained
from tests.engines import SMALL, completions, drain, greedy, prompt

STEM = prompt(60)
LATE = constrained(LOOSE, stop_token_ids=[0])  # The stop token marks it for `HeldMasks`.
PATIENCE = 60  # Seconds after which a test that would hang fails.


class HeldMasks:
    """Blocks the masks of requests like `LATE`, from that of the token at `position` on."""

    def __init__(self):
        self.position, self.threads = 0, set()
        self.is_holding, self.release = threading.Event(), threading.Event()

    def hold(self, masker):
        self.threads.add(threading.current_thread())
        if set(LATE.stop_token_ids) <= masker._stops and masker.made >= self.position:
            self.is_holding.set()
            assert self.release.wait(PATIENCE)
        masker.made += 1


@pytest.fixture
def held(monkeypatch):
    masks, make = HeldMasks(), TokenMasker._mask_state
    monkeypatch.setattr(TokenMasker, "made", 0, raising=False)
    monkeypatch.setattr(TokenMasker, "_mask_state", lambda x, *a: masks.hold(x) or make(x, *a))
    yield masks
    masks.release.set()


@pytest.fixture
def all_slow(monkeypatch):
    monkeypatch.setattr(mask_runner, "SLOW_SECONDS", -1)


def until_done(engine, request_id):
    updates = []
    for _ in range(200):
        updates += engine.step()
        if (request_id, 0) in completions(updates):
            return updates
    raise AssertionError(f"{request_id} has not finished")


def tokens_of(updates, request_id):
    return sum(len(x.token_ids) for x in updates if x.request_id == request_id)


@pytest.mark.parametrize(("overlap", "position"), [(False, 0), (False, 3), (True, 0), (True, 3)])
def test_a_plain_request_bursts_to_its_end_beside_a_late_mask(
    tiny, reference, held, tmp_path, overlap, position
):
    held.position = position
    with engines.make(tiny, overlap=overlap, trace=tmp_path) as engine:
        engine.submit(STEM, LATE, request_id="late")
        updates = []
        while tokens_of(updates, "late") < position:
            updates += engine.step()
        engine.submit(STEM, greedy(31), request_id="plain")  # It needs the other's prefix.
        updates += until_done(engine, "plain")
        assert tokens_of(updates, "late") == position
        assert sum(x.steps for x in engine.explain("plain").spans) <= 14
        bursts = [x for x in engine.decisions if x.steps == 3 and x.tokens]
        assert {x.request_id for x in bursts} == {"plain"}
        assert "waiting for the mask of its next token" in str(engine.explain("late"))
        # With overlap, a step is under way before its masks can be begun.
        assert ("mask_missed" in engines.reasons(engine)) == bool(overlap and position)
        held.release.set()
        updates += drain(engine)
        engines.assert_clean(engine)
    assert threading.current_thread() not in held.threads
    reference.check(*completions(updates).values())
    fnllm.assert_replays(tmp_path)
    events = Trace(tmp_path).whole("events", ["event"])["event"].to_pylist()
    assert {"mask_late", "mask_ready"} <= set(events)
    assert "mask" in {x.kind for own in data.read(Trace(tmp_path)).requests for x in own.phases}


def test_a_late_mask_holds_up_no_other_mask(engine, reference, held):
    engine.submit(STEM, LATE, request_id="late")
    engine.submit(prompt(9), constrained(LOOSE), request_id="quick")
    updates = until_done(engine, "quick")
    assert tokens_of(updates, "late") == 0
    held.release.set()
    reference.check(*completions(updates + drain(engine)).values())


def test_an_async_engine_serves_others_while_its_only_request_is_late(tiny, reference, held):
    async def main():
        async with fnllm.AsyncEngine(tiny, **engines.options(tiny)) as engine:
            late = asyncio.create_task(engine.generate([STEM], LATE))
            assert await asyncio.to_thread(held.is_holding.wait, PATIENCE)
            plain = await engine.generate([STEM], greedy(9))
            assert not late.done()
            held.release.set()
            return plain + await late

    reference.check(*asyncio.run(main()))


def test_with_only_late_masks_each_step_waits(engine, held):
    engine.submit(STEM, LATE)
    engine.step()
    finished = engines.runner(engine).mask_runner._finished
    with mock.patch.object(finished, "wait", wraps=finished.wait) as wait:
        assert engine.step() + engine.step() == []
    assert (wait.call_count, finished.is_set()) == (2, False)
    held.release.set()
    drain(engine)


def test_the_row_of_a_cancelled_late_request_serves_the_next(engine, reference, held):
    engine.submit(STEM, LATE, request_id="late")
    engine.step()
    engine.cancel("late")
    outs = [engine.generate([STEM], x)[0] for x in (greedy(), constrained(LOOSE))]
    engines.assert_clean(engine)
    held.release.set()
    reference.check(*outs)


def test_a_mask_that_is_late_in_another_process_is_late_here(engine, reference):
    hosts = mock.Mock(_events=hashlib.sha256())
    hosts.gather = lambda own: [own, [own[0], [0], own[2]]]  # The other is late for row 0.
    engine.submit(STEM, constrained(LOOSE))
    with mock.patch.object(engine._core.hosts, "meet", functools.partial(MultiHost.meet, hosts)):
        assert engine.step() + engine.step() == []
    assert "awaits_mask" in engines.reasons(engine)
    reference.check(*completions(drain(engine)).values())


def test_a_sequence_is_slow_until_cheap_masks_make_up_for_a_costly_one(engine, monkeypatch):
    """The clock is one on which the first mask takes 0.0085 s, and the others no time."""
    readings = iter([0, 0.0085])
    monkeypatch.setattr(mask_runner.time, "thread_time", lambda: next(readings, 0))
    monkeypatch.setattr(mask_runner, "INTERVALS_BEFORE_STEP", 500 * PATIENCE)
    [out] = engine.generate([STEM], constrained(LOOSE))
    assert len(out.token_ids) > 20
    # The excess is 0.0075 s after the first mask, and under 0.005 s after three more.
    assert [x.reason for x in engine.explain(out.request_id).waits] == ["awaits_mask"] * 3


def test_an_error_on_a_mask_thread_reaches_the_caller(tiny):
    failing = mock.patch.object(TokenMasker, "_after", side_effect=RuntimeError("no mask"))
    with engines.make(tiny) as engine, failing, pytest.raises(RuntimeError, match="no mask"):
        engine.generate([STEM], constrained(LOOSE))


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_slow_masks_have_reference_bits_with_preemption_and_drafts(
    tiny, tmp_path, all_slow, overlap
):
    sizes = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "overlap": overlap}
    with engines.make(tiny, **sizes, draft_model=tiny, trace=tmp_path) as engine:
        prompts = [prompt(60, seed) for seed in range(4)]
        outs = engine.generate(prompts, [LATE] * 3 + [greedy(40)])
        verified = {x.request_id for x in engine.decisions if x.reason == "verified"}
        assert verified <= {outs[-1].request_id}  # The draft model has drafts for every request.
        assert {"awaits_mask", "suspended"} <= engines.reasons(engine)
        engines.Reference(tiny, **SMALL).check(*outs)
        engines.assert_clean(engine)
    fnllm.assert_replays(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "overlap"),
    [("tiny", False), ("tiny", True), pytest.param("qwen3_5", True, marks=pytest.mark.optimized)],
)
def test_masks_that_miss_their_steps_change_no_bit(request, monkeypatch, tmp_path, model, overlap):
    """Every fifth step gives up on all the masks that it needs, those behind drafts too."""
    folder, steps, make = request.getfixturevalue(model), itertools.count(), MaskRunner._make

    def make_or_miss(runner, rows, intervals):
        if intervals != mask_runner.INTERVALS_IN_STEP or next(steps) % 5:
            make(runner, rows, intervals)
        else:
            missed.extend(rows)

    def take_missed(runner, take=MaskRunner.take_missed):
        while missed:
            runner._background.submit(runner._work, missed.pop())
        return take(runner)

    missed = []
    alone = engines.Reference(folder, **SMALL if model == "tiny" else engines.HYBRID)
    sizes = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB"}
    sizes = sizes if model == "tiny" else engines.COMBINED
    with monkeypatch.context() as patch:
        patch.setattr(MaskRunner, "_make", make_or_miss)
        patch.setattr(MaskRunner, "take_missed", take_missed)
        with engines.make(folder, **sizes, overlap=overlap, trace=tmp_path) as engine:
            outs = engine.generate([STEM] * 3, [constrained(REPEATS), LATE, greedy(40)])
            assert {"mask_missed", "verified"} <= engines.reasons(engine)
            engines.assert_clean(engine)
    alone.check(*outs)
    fnllm.assert_replays(tmp_path)
