"""Windows, the host tier and rebalancing in the Engine. The model is a tiny Gemma 3."""

import jax.numpy as jnp
import pytest

import fnllm
from fnllm.runtime.cpu_offload import CpuOffloader
from tests import checkpoints, engines
from tests.engines import completions, drain, greedy, prompt

pytestmark = pytest.mark.slow

# Pages are 16 tokens. A unit is one page of the window pool, or two of the full pool.
SIZES = {
    "pages": 16,
    "max_model_len": 192,
    "max_num_batched_tokens": 16,
    "num_scheduler_steps": 1,
    "host_cache_bytes": "4MiB",
    "enable_rebalancing": False,
}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "logprobs": 2}
REQUESTS = [(prompt(70, 1), greedy(30, **SAMPLED)), (prompt(50, 2), greedy(40))]


@pytest.fixture(scope="module")
def reference(gemma):
    return engines.Reference(gemma, max_model_len=192, max_num_batched_tokens=8, pages=16)


def make(gemma, **changes):
    return engines.make(gemma, **SIZES | changes)


def fill(engine, seed):
    """Leaves nothing else in the arena."""
    for i in range(2):
        engine.generate([prompt(191, seed + i)], greedy(1))


def total(engine, field):
    return sum(getattr(x, field) for x in engine.decisions)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_rebalance_in_mid_generation_changes_no_output(gemma, reference, overlap):
    def run(ratio):
        engine = make(gemma, overlap=overlap)
        engine.warm_up()
        with engines.Compilations() as compilations:
            fill(engine, seed=10)
            updates, arena = [], engines.runner(engine).device.arena.shape
            for request in REQUESTS:
                engine.submit(*request)
            while len(updates) < 10:
                updates += engine.step()
            if ratio:
                assert engine.rebalance(ratio) == engine.kv_pool_ratio
            outs = list(completions(updates + drain(engine)).values())
        assert (compilations.count, engines.runner(engine).device.arena.shape) == (0, arena)
        engines.assert_clean(engine)
        return outs, engine.kv_pool_ratio, total(engine, "moved")

    (undisturbed, still, none), (outs, changed, moved) = run(None), run([1, 0])
    assert (still, changed) == ((8 / 24, 16 / 24), (18 / 24, 6 / 24))
    assert none == 0 < moved
    assert fnllm.compare(undisturbed, outs).counts == {"identical": 2}
    reference.check(*outs)


def test_the_ratio_follows_the_requests_however_they_finish_unless_told_not_to(gemma):
    fixed, letter = (
        make(gemma),
        {"logit_bias": {checkpoints.byte_tokenizer().token_to_id("x"): 100}},
    )
    fixed.generate([prompt(9, i) for i in range(24)], greedy(2))
    assert fixed.kv_pool_ratio == (8 / 24, 16 / 24)
    for params in greedy(2), greedy(9, stop="xx", **letter):
        engine = make(gemma, enable_rebalancing=True, rebalance_cooldown=0)
        outs = engine.generate([prompt(9, i) for i in range(24)], params)
        assert {len(out.token_ids) for out in outs} == {2}
        assert engine.kv_pool_ratio == (16 / 24, 8 / 24)
        assert {x.tokens for x in engine.decisions if x.reason == "resized"} == {10}


def test_limits_on_rebalances_that_are_off_are_refused(gemma):
    with pytest.raises(fnllm.InputError, match="rebalance_cooldown has no effect"):
        make(gemma, rebalance_cooldown=5)


@pytest.mark.parametrize(
    "ratio", [[1], [1, 1, 1], [-1, 2], [0, 0], [float("nan"), 1], "half", None]
)
def test_a_bad_ratio_is_refused(gemma, ratio):
    with make(gemma) as engine, pytest.raises(fnllm.InputError, match="ratio must"):
        engine.rebalance(ratio)


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_overflow_the_pool_are_suspended_and_resume(gemma, reference, overlap):
    engine = make(gemma, overlap=overlap, kv_pool_ratio=(1, 0))
    for i in range(3):
        engine.submit(prompt(50, i), greedy(45, **SAMPLED))
    updates = drain(engine, most_steps=150)
    reference.check(*completions(updates).values())
    assert len(updates) == 3 * 45
    assert "suspended" in engines.reasons(engine)
    assert "preempted" not in engines.reasons(engine)
    assert total(engine, "restored")
    engines.assert_clean(engine)


def test_a_sequence_that_is_suspended_while_it_is_scored_keeps_its_scores(gemma):
    [expected] = make(gemma).score([prompt(150)])
    engine = make(gemma, kv_pool_ratio=(1, 0))
    engine.submit(prompt(30, 1), greedy(30), priority=-1)
    assert engine.score([prompt(150)]) == [expected]
    assert "suspended" in engines.reasons(engine)


def test_cancelling_at_any_step_leaves_both_tiers_clean(gemma):
    engine, seen = make(gemma, overlap=True, kv_pool_ratio=(1, 0)), set()
    for steps in range(1, 90, 6):
        ids = [engine.submit(prompt(50, 3 * steps + i), greedy(45)) for i in range(3)]
        for _ in range(steps):
            engine.step()
        seen.add(bool(engines.scheduler(engine).state.rows.suspended.any()))
        for request_id in ids:
            engine.cancel(request_id)
        engines.assert_clean(engine)
    assert seen == {False, True}


def test_an_evicted_prefix_comes_back_under_its_own_salt_alone(gemma, reference):
    engine = make(gemma, kv_pool_ratio=(1, 0))
    engine.generate([prompt(75)], greedy(1), cache_salt="a")
    fill(engine, seed=10)
    outs = [engine.generate([prompt(75)], greedy(), cache_salt=salt)[0] for salt in "ba"]
    assert [out.cached_tokens for out in outs] == [0, 74]
    assert total(engine, "restored") == 3 + 5  # The window's pages, and all of full attention's.
    assert "offloaded" in engines.reasons(engine)
    reference.check(*outs)


def test_a_first_turn_sent_again_after_the_window_has_moved_on(gemma, reference):
    engine = make(gemma, kv_pool_ratio=(0, 1), host_cache_bytes=3 * 2**14 * 2)
    [first] = engine.generate([prompt(60)], greedy(100))
    [second] = engine.generate([prompt(60) + first.token_ids + [5]], greedy())
    [again] = engine.generate([prompt(60)], greedy())
    start = [x for x in engine.decisions if x.reason == "started"][-1]
    assert (second.cached_tokens, start.matched, start.allowed, again.cached_tokens) == (
        159,
        48,
        0,
        0,
    )
    reference.check(first, second, again)


def test_nan_in_every_page_that_a_window_has_left_changes_nothing(gemma, reference):
    engine = make(gemma)
    engine.submit(prompt(100), greedy(40))
    runner, updates = engines.runner(engine), []
    while engine.busy:
        pool = engines.scheduler(engine).state.pools[0]
        unheld = (pool.sheet[pool.holders == 0, None] + jnp.arange(2)).ravel()
        arena = runner.device.arena.at[unheld].set(jnp.nan, mode="drop")
        runner.device = runner.device._replace(arena=arena)
        updates += engine.step()
    reference.check(*completions(updates).values())


def test_a_page_that_gave_logits_that_are_not_finite_leaves_the_tier_too(gemma, reference):
    engine = make(gemma, kv_pool_ratio=(1, 0))
    engine.generate([prompt(65)], greedy(1))
    runner = engines.runner(engine)
    first = engines.scheduler(engine).state.pools[1].sheet[0]
    runner.device = runner.device._replace(arena=runner.device.arena.at[first].set(jnp.nan))
    fill(engine, seed=10)
    failed, again = (engine.generate([prompt(65)], greedy())[0] for _ in range(2))
    assert (failed.finish_reason, failed.cached_tokens, again.cached_tokens) == ("error", 64, 0)
    reference.check(again)
    engines.assert_clean(engine)


@pytest.mark.parametrize("warmed", [False, True])
def test_the_tier_is_pinned_once_by_warming_up_or_by_its_first_page(gemma, monkeypatch, warmed):
    engine, pinned = make(gemma, kv_pool_ratio=(1, 0)), []
    monkeypatch.setattr("fnllm.runtime.cpu_offload._pin", lambda size, _: pinned.append(size))
    monkeypatch.setattr("fnllm.runtime.model_runner.compile_all", lambda *_: None)
    runner = engines.runner(engine)
    runner.offloader = CpuOffloader(runner.executables, buffer_bytes=2**18, pinned_bytes=2**22)
    if warmed:
        engine.warm_up()
    engine.generate([prompt(10)], greedy(1))
    assert pinned == [2**22] * warmed
    fill(engine, seed=10)
    fill(engine, seed=11)
    assert pinned == [2**22]


def test_copies_beyond_the_transfer_buffer_wait_their_turn_in_pinned_memory(gemma, reference):
    engine = make(gemma, kv_pool_ratio=(1, 0))
    runner, on_device = engines.runner(engine), []
    # The buffer holds 16 sheets each way. The loads come in groups of 6, 8 and 3.
    tier = runner.offloader = CpuOffloader(
        runner.executables, buffer_bytes=2**18, pinned_bytes=2**22
    )

    def watching(arena, loads):
        on_device.extend(x.pages[0].sharding.memory_kind != "pinned_host" for x in loads)
        return CpuOffloader.finish_loads(tier, arena, loads)

    tier.finish_loads = watching
    engine.generate([prompt(170)], greedy(1))
    fill(engine, seed=10)
    assert 0 < sum(size for _, size in tier._leaving) <= 2**17
    [out] = engine.generate([prompt(170)], greedy())
    assert (out.cached_tokens, on_device) == (169, [True, True, False])
    reference.check(out)
