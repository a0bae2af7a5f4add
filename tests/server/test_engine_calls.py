"""What the Engine offers a server: coalesced updates, queued scoring and a fingerprint."""

import importlib.metadata
import shutil

import jax
import pytest

import fnllm
from fnllm.core import output_processor
from tests import checkpoints, engines
from tests.engines import SMALL, drain, greedy, prompt


@pytest.mark.parametrize("overlap", [False, True])
def test_coalesced_updates_join_to_the_same_completion(tiny, overlap):
    params = greedy(20, temperature=1, logprobs=2)
    with engines.make(tiny, overlap=overlap) as engine:
        [out] = engine.generate([prompt(9)], params)
        engine.submit(prompt(9), params, coalesce=True)
        updates = drain(engine)
    assert max(len(x.token_ids) for x in updates) == 3
    assert "".join(x.text for x in updates) == out.text
    for name in "token_ids", "logprobs", "top_logprobs":
        assert [x for update in updates for x in getattr(update, name)] == getattr(out, name)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [(), "never written"])
def test_in_a_crowd_coalesced_updates_take_turns(tiny, reference, monkeypatch, stop):
    monkeypatch.setattr(output_processor, "COALESCED_UPDATES", 1)
    with engines.make(tiny, num_scheduler_steps=1, overlap=False) as engine:
        ids = [engine.submit(prompt(9, i), greedy(18, stop=stop), coalesce=True) for i in range(4)]
        steps = [engine.step() for _ in range(18)]
    assert list(map(len, steps)) == [4, *[1] * 16, 4]
    for request_id in ids:
        own = [x for step in steps for x in step if x.request_id == request_id]
        reference.check(out := own[-1].completion)
        assert "".join(x.text for x in own) == out.text
        assert [y for x in own for y in x.logprobs] == out.logprobs


@pytest.mark.slow
def test_queued_scoring_starts_again_after_a_preemption(tiny):
    with engines.make(tiny, **SMALL) as engine:
        [out] = engine.generate([prompt(5)], greedy(150, temperature=1, logprobs=2))
        ids = out.prompt_token_ids + out.token_ids
        engine.submit(prompt(80, 1), greedy(100))
        for _ in range(11):
            engine.step()
        scored = engine.submit_scoring(ids, logprobs=2)
        [update] = [x for x in drain(engine) if x.request_id == scored]
        assert engine.explain(scored).preemptions
        engines.assert_clean(engine)
    assert update.token_ids == ids[1:]
    assert (update.logprobs[4:], update.top_logprobs[4:]) == (out.logprobs, out.top_logprobs)


def test_queued_scoring_needs_two_tokens(engine):
    with pytest.raises(fnllm.InputError, match="two tokens"):
        engine.submit_scoring([5])


def test_the_caches_usage_counts_the_pages_that_requests_hold(engine):
    request_id = engine.submit(prompt(20), greedy(8))
    engine.step()
    assert engine.kv_cache_usage == (pytest.approx(2 / engines.PAGES),)
    engine.cancel(request_id)
    assert engine.kv_cache_usage == (0,)


def fingerprint(folder, **changes):
    with engines.make(folder, **changes) as engine:
        return engine.fingerprint()


def test_the_fingerprint_follows_the_weights_and_not_their_path(tiny, engine, tmp_path):
    first, (_, weights) = engine.fingerprint(), fnllm.load(tiny)
    assert fingerprint(shutil.copytree(tiny, tmp_path / "copy")) == first
    engine.update_params(weights | {"embedding": weights["embedding"].at[9, 9].add(1e-3)})
    assert engine.fingerprint() != first
    engine.update_params(weights)
    assert engine.fingerprint() == first


def test_the_fingerprint_follows_the_versions(tiny, library, monkeypatch):
    first = library.fingerprint()
    with engines.make(tiny) as engine:
        monkeypatch.setattr(jax, "__version__", "99")
        assert engine.fingerprint() != first


def test_the_fingerprint_follows_llguidances_version(library, engine, monkeypatch):
    first = library.fingerprint()
    monkeypatch.setattr(importlib.metadata, "version", {"llguidance": "99"}.get)
    assert engine.fingerprint() != first


def test_the_fingerprint_follows_the_eos_ids_in_any_order(library, tmp_path):
    def with_eos(*ids):
        return fingerprint(checkpoints.write(tmp_path, generation={"eos_token_id": ids}))

    assert with_eos(2) == library.fingerprint() != with_eos(2, 7) == with_eos(7, 2)


@pytest.mark.slow
def test_the_fingerprint_follows_the_arithmetic_and_not_sizes_or_drafts(tiny, library, tmp_path):
    drafting = {"speculative_tokens": 3, "draft_model": tiny}
    assert fingerprint(tiny, **SMALL, **drafting) == library.fingerprint()
    rotated = checkpoints.write(tmp_path, {"rope_theta": 500.0})
    others = [fingerprint(tiny, **SMALL | x) for x in ({"dtype": "bfloat16"}, {"page_size": 32})]
    assert len({library.fingerprint(), fingerprint(rotated, **SMALL), *others}) == 4
