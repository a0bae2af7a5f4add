"""Recurrent state in the Engine: snapshots, and exactness with speculation on top."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm.scheduler.state import Status
from tests import checkpoints, engines, traces
from tests.engines import TWO_TOKENS, bits, completions, drain, greedy, prompt

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

SMALL = {"max_model_len": 192, "max_num_batched_tokens": 8, "pages": 16, "states": 5}
SIZES = SMALL | {"speculative_tokens": 3, "host_cache_bytes": "4MiB", "enable_rebalancing": False}
STEM = prompt(90)
REQUESTS = [
    (STEM, greedy(60, temperature=4, logprobs=2, **TWO_TOKENS)),
    (STEM[:50] + prompt(30, 1), greedy(70, **TWO_TOKENS)),
    (STEM[:50] + prompt(7, 2), greedy(40, temperature=5, frequency_penalty=0.4, **TWO_TOKENS)),
    (STEM[:50], greedy(30, temperature=0.9, top_p=0.9, seed=4)),
    (prompt(1, 3), greedy(50)),
]
STORMY = [(x, share, 12) for x, share in zip(REQUESTS, [0, None, 1, 0, None], strict=True)]


@pytest.fixture(scope="module")
def reference(granite):
    return engines.Reference(granite, **SMALL)


def make(granite, **changes):
    return engines.make(granite, **SIZES | changes)


def records(engine, *reasons):
    return [(x.reason, x.position, x.why) for x in engine.decisions if x.reason in reasons]


def run(engine, script):
    """Submits requests and forces ratios, with some steps after each."""
    updates = []
    for request, share, pause in script:
        engine.submit(*request)
        if share is not None:
            engine.rebalance([share, 1 - share])
        for _ in range(pause):
            updates += engine.step()
            engines.assert_conserved(engine)
    done = completions(updates + drain(engine))
    assert len(done) == len(script)
    engines.assert_clean(engine)
    return done.values()


@pytest.mark.parametrize("overlap", [False, True])
def test_every_disturbance_happens_at_once_and_changes_nothing(
    granite, reference, tmp_path, overlap
):
    engine = make(granite, overlap=overlap, trace=tmp_path)
    calm = [((STEM[:9], greedy(n, **TWO_TOKENS)), 0.5, 20) for n in range(20, 24)]
    reference.check(*run(engine, STORMY * 2 + calm))
    expected = {"snapshot", "suspended", "offloaded", "resized", "verified", "folded"}
    assert engines.reasons(engine) >= expected | ({"awaits_results"} if overlap else set())
    assert any(x.reason == "started" and x.reused == 48 for x in engine.decisions)
    assert any(0 < x.accepted < x.drafts for x in engine.decisions)
    assert any(x.moved for x in engine.decisions)
    traces.check(engine, tmp_path)


def test_a_state_that_ends_in_mid_block_is_the_one_that_plain_decoding_leaves(granite, reference):
    folded = set()
    for max_tokens in range(20, 26):
        engine = make(granite)
        [first] = engine.generate([STEM], greedy(max_tokens, temperature=4, **TWO_TOKENS))
        [second] = engine.generate([STEM + first.token_ids + [9]], greedy())
        assert second.cached_tokens == len(STEM) + max_tokens - 1
        reference.check(first, second)
        folded.add(sum(x.accepted for x in engine.decisions if x.reason == "folded"))
    assert len(folded) > 1


def test_so_is_one_that_a_stop_token_ends_among_accepted_drafts(granite, reference):
    folded = set()
    for least in range(20, 32):
        stop = {"min_tokens": least, "stop_token_ids": [7], "ignore_eos": False}
        params = greedy(40, logit_bias={5: 50, 7: 100}, **stop)
        engine, sent = make(granite), [*STEM, *[5] * 9, 7, *[5] * 3]
        [first] = engine.generate([sent], params)
        [second] = engine.generate([sent + first.token_ids + [9]], greedy())
        assert (first.finish_reason, second.cached_tokens) == ("stop", len(sent) + least)
        reference.check(first, second)
        folded.add(sum(x.accepted for x in engine.decisions if x.reason == "folded"))
    assert folded == {0, 1, 2, 3}


def test_an_explanation_names_the_hit_that_lacked_a_snapshot(granite):
    engine = make(granite)
    _, out = (engine.generate([STEM[:50] + [i] * 9], greedy())[0] for i in (3, 4))
    told = engine.explain(out.request_id)
    assert (told.matched, told.reused, told.lost_to_pages, told.lost_to_snapshots) == (50, 0, 0, 50)
    assert "computed 50 of them again for want of a snapshot" in str(told)


def test_a_stop_string_leaves_no_final_state_and_says_so(granite, reference):
    engine, letter = make(granite), checkpoints.byte_tokenizer().token_to_id("A")
    [first] = engine.generate([STEM], greedy(30, logit_bias={letter: 100}, stop="A" * 12))
    assert records(engine, "no_snapshot")[-1] == ("no_snapshot", len(STEM) + 11, "stop_string")
    [second] = engine.generate([STEM + first.token_ids + [9]], greedy())
    assert second.cached_tokens == len(STEM)
    reference.check(first, second)


def test_a_used_state_and_nan_in_every_free_page_do_not_show(granite, reference):
    engine = make(granite)
    runner = engines.runner(engine)
    runner.device = runner.device._replace(arena=jnp.full_like(runner.device.arena, jnp.nan))
    for token in range(3, 11):
        reference.check(*engine.generate([[token], STEM[:20]], greedy(6)))


def test_logits_that_are_not_finite_leave_no_snapshot(granite):
    engine = make(granite)
    runner = engines.runner(engine)
    engine.submit(STEM[:20], greedy(9))
    while not engine.step():
        pass
    assert engines.scheduler(engine).state.pools[-1].prefixes.cached.any()
    runner.device = runner.device._replace(arena=jnp.full_like(runner.device.arena, jnp.nan))
    [out] = completions(drain(engine)).values()
    assert out.finish_reason == "error"
    assert not engines.scheduler(engine).state.pools[-1].prefixes.cached.any()
    engines.assert_clean(engine)


def test_cancelling_at_any_step_leaves_every_state_free(granite, reference):
    engine = make(granite, overlap=True)
    for steps in range(1, 40, 2):
        ids = [engine.submit(*x, cache_salt=str(steps // 9)) for x in REQUESTS[:3]]
        for _ in range(steps):
            engine.step()
        assert (np.array(engines.scheduler(engine).state.rows.status) != Status.FREE).any()
        for request_id in ids:
            engine.cancel(request_id)
        engines.assert_clean(engine)
    reference.check(*engine.generate([REQUESTS[0][0]], REQUESTS[0][1], cache_salt="4"))


def test_hits_with_default_options(qwen3_5):
    engine = fnllm.Engine(qwen3_5)

    def hits(prompts, salt):
        return [x.cached_tokens for x in engine.generate(prompts, greedy(), cache_salt=salt)]

    sharing = [STEM[:50] + prompt(9, i) for i in range(1, 6)]
    assert [hits([x], "in turn")[0] for x in sharing] == [0, 0, 48, 48, 48]
    starts = [x for x in engine.decisions if x.reason == "started"]
    assert [(x.lost_to_pages, x.lost_to_snapshots) for x in starts[:3]] == [(0, 0), (0, 50), (0, 2)]
    assert records(engine, "snapshot", "no_snapshot")[:6] == [
        ("no_snapshot", 0, "no_match"),
        ("snapshot", 59, "prompt_end"),
        ("snapshot", 62, "final"),
        ("snapshot", 48, "branch"),
        ("snapshot", 59, "prompt_end"),
        ("snapshot", 62, "final"),
    ]
    assert hits(sharing, "together") == [0, 0, 48, 48, 48]
    assert [hits([STEM[:59]], "repeats")[0] for _ in range(4)] == [0, 0, 48, 48]

    [first] = engine.generate([STEM[:59]], greedy(9), cache_salt="chat")
    history = [first.prompt_token_ids + first.token_ids + [7, 8]]
    [warm], [cold] = (engine.generate(history, greedy(), cache_salt=x) for x in ("chat", "new"))
    assert (warm.cached_tokens, cold.cached_tokens) == (59 + 8, 0)
    assert bits(warm) == bits(cold)

    engine.rebalance([engine.sizing.units - 8, 8])
    crowd = [STEM[:50] + [i] * 9 for i in range(40)]
    assert hits(crowd, "crowd") == [0, 0] + [48] * 38
    assert any(x.reason == "short" and x.pool == 1 for x in engine.decisions)


def test_the_end_of_a_prompt_displaces_an_offset_in_its_page(granite):
    sizes = {"page_size": 64, "max_model_len": 320, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    points = {"snapshot_offsets_from_end": "2,0", "snapshot_offsets_from_start": 192}
    engine = fnllm.Engine(granite, host_cache_bytes=0, **sizes, **points)
    [first], [second] = (engine.generate([prompt(256)], greedy(1)) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert bits(first) == bits(second)
    assert ("no_snapshot", 256, "configured") not in records(engine, "no_snapshot")


def test_a_recurrent_draft_model_with_other_sheets_keeps_up(granite, reference, tmp_path):
    """It computes the same function, so a rejection would mean that its cache was wrong."""
    weights = checkpoints.tensors("granitemoehybrid")
    for name in "k", "v":
        name = f"model.layers.1.self_attn.{name}_proj.weight"
        weights[name] = np.tile(weights[name], (2, 1))
    config = {"num_key_value_heads": 2}
    draft = checkpoints.write(tmp_path, config, weights, model_type="granitemoehybrid")
    engine = make(granite, draft_model=draft, overlap=True)
    overflowing = [((prompt(120, i), greedy(70)), 0, 0) for i in range(4, 8)]
    outs = run(engine, STORMY + overflowing)
    [out] = engine.generate([STEM + next(iter(outs)).token_ids], greedy(20))
    reference.check(*outs, out)
    assert engines.reasons(engine) >= {"suspended", "folded", "resized"}
    verdicts = [x for x in engine.decisions if x.reason == "verified"]
    assert sum(x.accepted for x in verdicts) == sum(x.drafts for x in verdicts) > 100
