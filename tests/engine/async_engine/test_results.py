"""An AsyncEngine takes the Engine's arguments, and gives its bits and its errors."""

import asyncio
import inspect
import threading

import numpy as np
import pytest

import fnllm
from fnllm.engine import async_engine
from tests import engines, workers
from tests.engine import versions
from tests.engines import bits, greedy, prompt

HI = [{"role": "user", "content": "Hi"}]


async def listed(stream):
    return [x async for x in stream]


async def test_concurrent_calls_of_every_kind_have_the_engines_bits(tiny, engine):
    params, ids = greedy(20, temperature=1, n=2, logprobs=2, stop="e"), [prompt(9), prompt(40, 1)]

    def calls(x):
        generated, chatted = x.generate(ids, params), x.chat(HI, params, cache_salt="a")
        return generated, chatted, x.score([*ids, [5]]), x.embed(ids, pooling="mean")

    async with fnllm.AsyncEngine(tiny, **engines.options(tiny)) as llm:
        streamed = listed(llm.stream(ids[0], params))
        *found, updates = await asyncio.gather(*calls(llm), streamed)
        assert await llm.fingerprint() == engine.fingerprint()
        assert (await llm.explain(found[0][0].request_id)).outcome != "unfinished"
        assert (llm.max_model_len, llm.tokenizer) == (engines.LONGEST, llm.engine.tokenizer)
        await llm.call(engines.assert_clean)
    expected = calls(engine)
    for outs, references in zip(found[:2], expected[:2], strict=True):
        assert list(map(bits, outs)) == list(map(bits, references))
    assert [(x.prompt_index, x.index) for x in found[0]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert found[2] == expected[2] and np.array_equal(found[3], expected[3])
    for out in expected[0][:2]:
        own = [x for x in updates if x.index == out.index]
        assert [x.logprobs for x in own] == [[x] for x in out.logprobs]
        assert ("".join(x.text for x in own), bits(own[-1].completion)) == (out.text, bits(out))


async def test_more_calls_than_threads_all_finish(engine):
    prompts = [prompt(3, i) for i in range(3 * async_engine.PREPARING_THREADS)]
    expected, threads = engine.generate(prompts, greedy(2)), threading.active_count()
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        outs = await asyncio.gather(*(llm.generate([x], greedy(2)) for x in prompts))
        assert threading.active_count() <= threads + async_engine.PREPARING_THREADS + 1
    assert [bits(x) for [x] in outs] == list(map(bits, expected))


async def test_a_bad_call_starts_nothing_and_disturbs_no_other(engine, reference):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        stream = llm.stream(prompt(9), greedy(20), request_id="mine")
        await anext(stream)
        for call, cause in [
            (llm.generate([[5], [-1]]), "item 1: prompt holds -1"),
            (llm.classify("a"), "classif"),
            (listed(llm.stream([5], priority=0.5)), "priority"),
            (listed(llm.stream([5], request_id=[])), "request_id: unhashable"),
            (listed(llm.stream([5], request_id="mine")), "'mine' is in use"),
            (llm.pause_generation("abort"), "mode must be one of"),
        ]:
            with pytest.raises(fnllm.InputError, match=cause):
                await call
        with pytest.raises(TypeError, match="temperature"):
            await llm.generate("a", temperature=0)
        assert await llm.generate([]) == []
        reference.check((await listed(stream))[-1].completion)
    assert {x.request_id for x in engine.decisions} == {"mine"}


async def test_a_policy_that_never_admits_raises_as_in_the_engine(engine):
    engine._core._starvation.is_starved = lambda *_: True
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with pytest.raises(fnllm.InputError, match="the policy admitted no request"):
            await llm.generate([prompt(engines.BUDGET + 1)], greedy())


@pytest.mark.parametrize("progress", [None, True])
async def test_a_progress_bar_shows_only_if_it_is_asked_for(engine, capsys, monkeypatch, progress):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As at a terminal.
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        await llm.generate([[5]], greedy(n=3), progress=progress)
    assert ("3/3" in capsys.readouterr().err) == bool(progress)


def test_it_shows_the_engines_arguments():
    def parameters(fn):
        return list(inspect.signature(fn).parameters)

    ours, theirs = fnllm.AsyncEngine, fnllm.Engine
    assert parameters(ours.score) == parameters(theirs.score)
    assert parameters(ours.stream) == parameters(theirs.submit)
    assert parameters(ours) == parameters(theirs)


async def test_an_update_lets_streams_finish_and_holds_new_calls_back(tiny, engine):
    weights = versions.load(tiny, 1)[1][1]
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        stream = asyncio.create_task(listed(llm.stream(prompt(5), greedy(60))))
        while not await llm.call(lambda x: x.decisions):
            pass
        update = asyncio.create_task(llm.update_params(weights))
        [after] = await llm.generate([prompt(5)], greedy(60))
        assert update.result() == llm.weight_version == 1
    assert versions.changes(stream.result()[-1].completion) == [0]
    assert bits(after) == bits(*engine.generate([prompt(5)], greedy(60)))


async def test_a_paused_request_goes_on_under_new_weights(tiny, engine):
    weights, step = versions.load(tiny, 1)[1][1], engine.step
    async with fnllm.AsyncEngine.from_engine(engine) as llm:

        def step_until_paused(timeout):
            if engine.decisions and not engine.weight_version:
                workers.until(lambda: llm.is_paused)
            return step(timeout)

        engine.step = step_until_paused
        stream = llm.stream(prompt(5), greedy(30))
        await anext(stream)
        await llm.pause_generation()
        held = asyncio.create_task(llm.generate([[5]], greedy()))
        assert await llm.update_params(weights, running="continue", version=7) == 7
        assert not held.done()
        await llm.resume_generation()
        assert versions.changes((await listed(stream))[-1].completion) == [0, 7]
        assert versions.changes(*await held) == [7]


async def test_it_sleeps_once_its_requests_have_finished(engine, reference):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        stream = llm.stream(prompt(9), greedy(20))
        await anext(stream)
        await llm.sleep()
        with pytest.raises(fnllm.InputError, match="asleep"):
            await llm.generate([[5]])
        await llm.wake_up()
        reference.check((await listed(stream))[-1].completion)
        reference.check(*await llm.generate([prompt(9)], greedy(20)))
