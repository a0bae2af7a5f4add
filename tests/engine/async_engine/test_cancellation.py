"""Calls that are cancelled, and an AsyncEngine that starts, closes or fails."""

import asyncio
import contextlib
import threading

import pytest

import fnllm
from fnllm.engine import async_engine
from tests import engines, workers
from tests.engines import LONGEST, greedy, prompt

ENDLESS = greedy(LONGEST, n=6)  # Some choices run, and some wait.


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@contextlib.contextmanager
def held_after_first_step(engine):
    """Yields a function that waits for that step. The next one lasts until the block ends."""
    released, step = threading.Event(), engine.step

    def wait_and_step(timeout):
        if engine.decisions:
            released.wait()
        return step(timeout)

    engine.step = wait_and_step
    try:
        yield lambda: until(lambda: engine.decisions)
    finally:
        released.set()


async def assert_all_cancelled(llm):
    decisions = await llm.call(lambda x: x.decisions.copy())
    outcomes = {(await llm.explain(x.request_id, x.index)).outcome for x in decisions}
    assert outcomes == {"cancelled"}
    await llm.call(engines.assert_clean)
    await until(lambda: llm.kv_cache_usage == (0,))


async def read(stream):
    async for _ in stream:
        pass


CALLS = {
    "generate": lambda llm: llm.generate([[5], [6]], ENDLESS),
    "score": lambda llm: llm.score([prompt(LONGEST)]),
    "embed": lambda llm: llm.embed([prompt(LONGEST)]),
    "stream": lambda llm: read(llm.stream([5], ENDLESS)),
}


@pytest.mark.parametrize("kind", CALLS)
async def test_cancelling_a_task_frees_its_pages_and_waits_for_no_step(engine, reference, kind):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with held_after_first_step(engine) as first_step:
            task = asyncio.create_task(CALLS[kind](llm))
            await first_step()
            task.cancel()
            await asyncio.wait([task])
        await assert_all_cancelled(llm)
        reference.check(*await llm.generate([prompt(9)], greedy(20)))


async def test_leaving_a_loop_over_a_stream_cancels_it(engine):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with held_after_first_step(engine):
            async for _ in llm.stream([5], ENDLESS):
                break
            await until(lambda: not llm._thread._queues)
        await assert_all_cancelled(llm)


async def test_an_id_is_free_at_once_and_gets_no_old_output(engine, reference):
    expected = reference(prompt(9), greedy(20))
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        for taken in range(1, 12):
            async with contextlib.aclosing(llm.stream([5], ENDLESS, request_id=0)) as old:
                for _ in range(taken):
                    await anext(old)
            new = [x async for x in llm.stream(prompt(9), greedy(20), request_id=0)]
            assert [y for x in new for y in x.logprobs] == expected.logprobs


@pytest.mark.parametrize("kind", CALLS)
async def test_a_call_is_prepared_during_a_step(engine, kind):
    """Otherwise many calls at once would get in only a few at each step."""
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with engine._client.lock:
            task = asyncio.create_task(CALLS[kind](llm))
            await until(lambda: llm._thread._queues)
            task.cancel()
            await asyncio.wait([task])


async def test_a_call_may_be_cancelled_at_any_moment(engine, reference):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        for turns in range(0, 400, 5):
            task = asyncio.create_task(llm.generate([[5]], ENDLESS))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            await llm.call(engines.assert_clean)
        reference.check(*await llm.generate([prompt(9)], greedy(20)))
    await until(lambda: not any(x.name.startswith("call_") for x in threading.enumerate()))


async def test_a_cancelled_wait_for_requests_lets_new_ones_in(engine):
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with held_after_first_step(engine):
            stream = llm.stream([5], greedy(LONGEST))
            await anext(stream)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(llm.pause_generation("wait"), 0.01)
        assert await llm.generate([[6]], greedy()) and not llm.is_paused


@pytest.mark.parametrize("owns_engine", [False, True])
async def test_closing_ends_every_call(tiny, engine, owns_engine):
    own = fnllm.AsyncEngine(tiny, **engines.options(tiny))
    async with own if owns_engine else fnllm.AsyncEngine.from_engine(engine) as llm:
        with held_after_first_step(llm.engine) as first_step:
            calls = [asyncio.create_task(call(llm)) for call in CALLS.values()]
            await first_step()
            closing = asyncio.create_task(llm.close())
            await asyncio.sleep(0)
            closing.cancel()
    for call in *calls, llm.generate("a"), llm.check_health(), read(llm.stream("a")):
        with pytest.raises(fnllm.InputError, match="closed"):
            await call
    with pytest.raises(fnllm.InputError) if owns_engine else contextlib.nullcontext():
        llm.engine.generate([[5]], greedy())


async def test_a_failed_step_fails_every_call_with_its_cause(tiny, caplog):
    def fail(*_):
        raise OSError("the disk is full")

    async with fnllm.AsyncEngine(tiny, **engines.options(tiny)) as llm:
        engines.runner(llm.engine).execute = fail
        waiting = [asyncio.create_task(call(llm)) for call in CALLS.values()]
        for call in *waiting, llm.generate("a"), llm.check_health(), llm.sleep():
            with pytest.raises(fnllm.EngineDeadError, match="the disk is full") as caught:
                await call
            assert isinstance(caught.value.__cause__, OSError)
    assert caplog.text.count("the engine has failed") == 1


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_the_loop_runs_during_a_start_and_an_unwanted_engine_is_closed(
    tiny, monkeypatch, how
):
    begun, released, made = threading.Event(), threading.Event(), []

    def slow_engine(*args, **keywords):
        begun.set()
        released.wait()
        made.append(fnllm.Engine(*args, **keywords))
        return made[0]

    monkeypatch.setattr(async_engine, "Engine", slow_engine)
    llm = fnllm.AsyncEngine(tiny, **engines.options(tiny))
    starting = asyncio.create_task(llm.start())
    await until(begun.is_set)
    starting.cancel() if how == "cancel" else await llm.close()
    released.set()
    with pytest.raises(asyncio.CancelledError if how == "cancel" else fnllm.InputError):
        await starting
    workers.until(lambda: made and made[0]._client._open_core is None)


async def test_misuse_is_named(tiny, engine):
    llm = fnllm.AsyncEngine(tiny, max_num_seq=1)
    with pytest.raises(fnllm.InputError, match="has not started"):
        await llm.generate("a")
    for cause in "max_num_seq", "only once":
        with pytest.raises(fnllm.InputError, match=cause):
            await llm.start()
    async with fnllm.AsyncEngine.from_engine(engine) as llm:
        with pytest.raises(fnllm.InputError, match="event loop that started it"):
            await asyncio.to_thread(asyncio.run, llm.generate("a"))
