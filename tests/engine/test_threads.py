"""An Engine that several threads call."""

import asyncio
import concurrent.futures
import threading

import pytest

import fnllm
from tests import engines, workers
from tests.engines import bits, completions, drain, greedy, prompt

PATIENCE = 600


def test_concurrent_calls_all_get_their_results(engine, reference):
    async def all_four():
        calls = (
            asyncio.to_thread(engine.generate, [prompt(9 + i, i)], greedy(30, temperature=i / 4))
            for i in range(4)
        )
        return await asyncio.gather(*calls)

    outs = [x for [x] in asyncio.run(all_four())]
    assert [x.prompt_token_ids for x in outs] == [prompt(9 + i, i) for i in range(4)]
    reference.check(*outs)


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads


def test_two_engines_at_once_give_the_reference_bits(tiny, engine, reference, pool):
    """On a CPU they contend for one pool of kernel threads."""
    prompts, params = [prompt(70, i) for i in range(3)], greedy(60, temperature=1)
    with engines.make(tiny) as other:
        calls = [pool.submit(x.generate, prompts, params) for x in (engine, other)]
        reference.check(*(out for call in calls for out in call.result(PATIENCE)))


def start_a_long_call(engine, pool, tokens=2000):
    future = pool.submit(engine.generate, [prompt(5)], greedy(tokens))
    workers.until(lambda: future.done() or len(engine.decisions))
    return future


def test_a_short_call_joins_the_batch_of_a_long_one(tiny, reference, pool):
    with engines.make(tiny) as engine:
        long = start_a_long_call(engine, pool)
        [short] = engine.generate([prompt(7, 1)], greedy(3))
        assert engine.explain("request-0").outcome == "unfinished"
        reference.check(short)
    with pytest.raises(fnllm.InputError, match="closed"):
        long.result(PATIENCE)


def test_every_kind_of_call_may_overlap(engine, reference, pool):
    barrier, ids = threading.Barrier(4), prompt(20)

    def stream():
        engine.submit(ids, greedy(20), request_id="streamed")
        updates = []
        while engine.busy:
            updates += engine.step()
        return completions(updates)["streamed", 0]

    def watch():
        return [(engine.kv_cache_usage, engine.fingerprint()) for _ in range(50)]

    def at_once(fn, *args):
        return pool.submit(lambda: (barrier.wait(PATIENCE), fn(*args))[1])

    generated, scored = at_once(engine.generate, [ids], greedy(20)), at_once(engine.score, [ids])
    streamed, watched = at_once(stream), at_once(watch)
    reference.check(streamed.result(PATIENCE), *generated.result(PATIENCE))
    assert scored.result(PATIENCE) == engine.score([ids])
    assert len({x for _, x in watched.result(PATIENCE)}) == 1


def test_an_update_waits_for_the_calls_of_other_threads(tiny, engine, reference, pool):
    weights = fnllm.load(tiny)[1]
    long = start_a_long_call(engine, pool, 300)
    engine.update_params(weights | {"final_norm": 2 * weights["final_norm"]})
    [out] = long.result(PATIENCE)
    assert bits(out) == bits(reference(prompt(5), greedy(300)))
    assert drain(engine) == []
