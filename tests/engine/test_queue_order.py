"""A policy's `order` applies to every waiting request, with a row or without."""

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from tests import engines, simulations, traces
from tests.engines import completions, drain, greedy, prompt

BY_DEADLINE = fnllm.max_utilization()._replace(order=lambda state, requests: requests.time_left)
# Its state has an entry for each row, and one for all of them.
SHORTEST_FIRST = fnllm.max_utilization()._replace(
    init=lambda rows: {"bonus": jnp.zeros(rows, jnp.int32), "sign": jnp.int32(1)},
    order=lambda state, requests: state["sign"] * requests.limit - state["bonus"],
)
NEWEST_FIRST = fnllm.max_utilization()._replace(order=lambda state, requests: -requests.arrival)
MOST_CACHED_FIRST = fnllm.max_utilization()._replace(order=lambda state, requests: -requests.cached)


def never(state, requests):
    return requests.waiting & (requests.priority < 0)


def starts(engine):
    return [x.request_id for x in engine.decisions if x.reason == "started"]


def test_an_urgent_request_passes_a_hundred_lazy_ones(tiny, reference, tmp_path):
    with engines.make(tiny, policy=BY_DEADLINE, trace=tmp_path) as engine:
        for i in range(100):
            engine.submit(prompt(3, i), greedy(6), request_id=i)
        updates = engine.step()
        engine.submit(prompt(3), greedy(6), request_id="urgent", deadline=1)
        done = completions(updates + drain(engine))
        engines.assert_clean(engine)
        assert set(starts(engine)[4:8]) == {"urgent", 4, 5, 6}
        assert sorted(starts(engine)[8:12]) == [7, 8, 9, 10]
    reference.check(done["urgent", 0], done[4, 0])
    assert "requeued" in {x["event"] for x in traces.read(tmp_path, "events")}
    traces.check(engine, tmp_path, policy=BY_DEADLINE)


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    script=st.lists(
        st.tuples(st.integers(-2, 2), st.sampled_from("sssc.")), min_size=20, max_size=40
    )
)
def test_each_start_is_of_the_first_by_priority_of_all_that_wait(tiny, script):
    waiting = {}
    with engines.make(tiny) as engine:

        def step():
            engine.decisions.clear()
            engine.step()
            first = sorted(waiting, key=lambda x: (waiting[x], x))[: len(starts(engine))]
            assert sorted(starts(engine)) == sorted(first)
            for x in first:
                del waiting[x]

        for i, (priority, action) in enumerate(script):
            engine.submit([5 + i], greedy(8), request_id=i, priority=priority)
            waiting[i] = priority
            if action == "c":
                engine.cancel(victim := list(waiting)[len(waiting) // 2])
                del waiting[victim]
            elif action == ".":
                step()
        while engine.busy:
            step()
        engines.assert_clean(engine)
    assert not waiting


@pytest.mark.slow
def test_a_policy_sees_the_order_of_submission_in_a_queue_of_any_length(tiny):
    with engines.make(tiny, policy=NEWEST_FIRST) as engine:
        for i in range(5000):
            engine.submit([5], greedy(1), request_id=i)
        for _ in range(5):
            engine.step()
        assert sorted(starts(engine)) == list(range(4980, 5000))


@pytest.mark.slow
def test_the_simulator_orders_its_queue_as_the_engine_does(tiny, tmp_path):
    workload = "synthetic:requests=40,input=10-200,output=8"
    with engines.make(tiny, policy=SHORTEST_FIRST, overlap=True, trace=tmp_path) as engine:
        fnllm.run_workload(engine, workload)
    found = simulations.simulate(tiny, workload, policy=SHORTEST_FIRST)
    lengths = found.table["input_tokens"][
        np.lexsort((found.table["input_tokens"], found.table["first_token"]))
    ]
    assert lengths.tolist() == sorted(lengths)
    assert found.summary()["steps"] == len(traces.read(tmp_path, "steps"))


@pytest.mark.slow
def test_a_policy_that_never_admits_is_named(tiny, reference):
    with engines.make(tiny, policy=fnllm.max_utilization()._replace(admit=never)) as engine:
        with pytest.raises(fnllm.InputError, match=r"policy admitted no .*test_queue_order:never"):
            engine.generate([[5]] * 3, greedy())
        for i in range(20):
            engine.submit([5], greedy(), request_id=i)
        engine.submit([6], greedy(), request_id="admitted", priority=-1)
        updates = []
        while engine.busy:
            updates += engine.step()
        done = completions(updates)
        engines.assert_clean(engine)
    reference.check(done.pop(("admitted", 0)))
    assert [x.finish_reason for x in done.values()] == ["error"] * 20


def steps_for(engine, updates, name, length=8):
    """From a plain request's submission to its end."""
    engine.submit(prompt(5, 99), greedy(length), request_id=name)
    steps = 0
    while (name, 0) not in completions(updates):
        updates += engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize("overlap", [False, True])
def test_many_choices_do_not_hold_up_a_plain_request(tiny, reference, tmp_path, overlap):
    with engines.make(tiny, overlap=overlap) as engine:
        engine.submit(prompt(9), greedy(1500))
        engine.step()
        beside_plain = steps_for(engine, [], "plain")
    with engines.make(tiny, overlap=overlap, trace=tmp_path) as engine:
        engine.submit(prompt(9), greedy(1500, n=128, temperature=1), request_id="many")
        updates = engine.step() + engine.step()
        for name in "first", "second", "third":
            assert steps_for(engine, updates, name) <= beside_plain + 1 <= 2 * beside_plain
            updates += engine.step() + engine.step()
        assert ("preempted", "slots") in {(x.reason, x.ledger) for x in engine.decisions}
        engine.cancel("many")
        drain(engine)
        engines.assert_clean(engine)
    reference.check(*completions(updates).values())
    traces.check(engine, tmp_path)


def test_choices_that_gave_way_keep_their_bits(tiny, reference):
    with engines.make(tiny) as engine:
        engine.submit(prompt(20), greedy(12, n=7, temperature=1), request_id="many")
        updates = engine.step() + engine.step() + engine.step()
        for i in range(3):
            engine.submit(prompt(5, i), greedy(), request_id=i)
        done = completions(updates + drain(engine))
        assert engine.explain("many", 3).preemptions > 0
        assert set(starts(engine)[4:6]) == {0, 1}  # Half of the slots.
    assert len(done) == 10
    reference.check(*done.values())


def test_requests_with_like_numbers_of_choices_keep_their_order(tiny):
    with engines.make(tiny) as engine:
        for i in range(3):
            engine.submit(prompt(5, i), greedy(n=6), request_id=i)
        drain(engine)
        assert sorted(starts(engine)[:8]) == [0] * 6 + [1] * 2
        assert "preempted" not in engines.reasons(engine)


@pytest.mark.slow
def test_a_policy_sees_what_is_cached_of_the_whole_queue(tiny, reference, tmp_path):
    stem = prompt(1100, 7)
    with engines.make(tiny, policy=MOST_CACHED_FIRST, trace=tmp_path) as engine:
        engine.generate([stem], greedy(1))
        engine.decisions.clear()
        for i in range(70):
            engine.submit(prompt(20, 100 + i), greedy(1), request_id=i)
        engine.submit(stem, greedy(1), request_id="salted", cache_salt="another")
        engine.submit(stem[:16], greedy(1), request_id="its last token is computed")
        for length in 40, 1060, 1100, 17, 600, 1040:
            engine.submit(stem[:length], greedy(1), request_id=-length)
        done = completions(drain(engine))
        assert set(starts(engine)[:3]) == {-1100, -1060, -1040}  # A step attaches no more.
        assert set(starts(engine)[3:7]) == {-600, -40, -17, 0}
    reference.check(done[-1100, 0], done[0, 0])
    traces.check(engine, tmp_path, policy=MOST_CACHED_FIRST)


@pytest.mark.slow
def test_the_simulator_shows_a_policy_the_cache_as_the_engine_does(tiny, tmp_path):
    workload = "synthetic:requests=40,input=520-560,output=4,prefix=512,prefixes=8"
    with engines.make(tiny, policy=MOST_CACHED_FIRST, overlap=True) as engine:
        real = fnllm.run_workload(engine, workload)
    found = simulations.simulate(tiny, workload, policy=MOST_CACHED_FIRST)
    assert found.table["cached_tokens"].tolist() == real.table["cached_tokens"].tolist()
    in_order = simulations.simulate(tiny, workload).summary()["prefix_hit_rate"]
    assert found.summary()["prefix_hit_rate"] > 1.2 * in_order
