import jax.numpy as jnp
import numpy as np
import pytest

from tests import checkpoints, engines
from tests.engines import PAGE, greedy, prompt


@pytest.mark.parametrize("length", [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE])
def test_a_repeated_and_then_extended_prompt_hits(engine, reference, length):
    ids = prompt(length)
    [first] = engine.generate([ids], greedy(5))
    [again] = engine.generate([ids], greedy(5))
    [longer] = engine.generate([ids + first.token_ids + prompt(3, 9)], greedy(5))
    # The last token of a prompt is always computed, and the last one sampled never was.
    assert [x.cached_tokens for x in (first, again, longer)] == [0, length - 1, length + 4]
    reference.check(first, again, longer)


def test_scoring_takes_no_hits_but_leaves_them(engine):
    ids = prompt(40)
    [before] = engine.score([ids])
    [out] = engine.generate([ids], greedy())
    assert out.cached_tokens == 39
    assert engine.score([ids, ids[:1]]) == [before, []]
    assert len(before) == 39


def test_salts_keep_prefixes_apart(engine):
    salts = "a", "b", None, "a"
    outs = [engine.generate([prompt(40)], greedy(), cache_salt=salt)[0] for salt in salts]
    assert [out.cached_tokens for out in outs] == [0, 0, 0, 39]


def test_prefix_caching_can_be_turned_off(tiny):
    engine = engines.make(tiny, **engines.ALONE)
    assert [out.cached_tokens for out in engine.generate([prompt(40)] * 2, greedy())] == [0, 0]


def test_choices_of_one_prompt_compute_it_once(engine, reference):
    outs = engine.generate([prompt(600)], greedy(temperature=1, n=3))
    assert [out.cached_tokens for out in outs] == [0, 592, 592]
    assert "awaits_prefix" in engines.reasons(engine)
    reference.check(*outs)


def test_nan_in_every_free_page_changes_nothing(engine, reference):
    runner = engines.runner(engine)
    runner.device = runner.device._replace(arena=jnp.full_like(runner.device.arena, jnp.nan))
    reference.check(*engine.generate([prompt(1), prompt(21), prompt(300)], greedy(20)))


@pytest.mark.parametrize("overlap", [False, True])
def test_logits_that_are_not_finite_fail_one_request_and_its_pages(tmp_path, reference, overlap):
    weights, poison = checkpoints.tensors(), 0
    weights["model.embed_tokens.weight"][poison] = np.nan
    engine = engines.make(checkpoints.write(tmp_path, weights=weights), overlap=overlap)
    stem = prompt(300)
    bad, good = engine.generate([[*stem, poison, 5], prompt(9, 1)], greedy(6))
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert "not finite" in bad.stop_reason
    [after] = engine.generate([stem], greedy(6))
    assert after.cached_tokens == 0
    reference.check(good, after)
    with pytest.raises(FloatingPointError, match="sequence 1"):
        engine.score([[4, 5], [4, poison, 5]])
    engines.assert_clean(engine)
