import collections
import dataclasses
import json
import tracemalloc

import numpy as np
import pytest

from fnllm.cache import prefix_hash
from fnllm.requests import routing
from fnllm.requests.routing import PrefixRouter

LARGE = 10**6


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 50_000, length).tolist()


def send_all(router, prompts, replicas):
    """None of them finishes."""
    loads, chosen = [0] * replicas, []
    for prompt in prompts:
        chosen.append(router.route(prompt, loads).replica)
        loads[chosen[-1]] += 1
    return chosen


def test_a_request_follows_its_prefix_unless_that_replica_is_much_busier():
    router, prompt = PrefixRouter([LARGE] * 3), text(0, 4000)
    first = router.route(prompt, [5, 0, 5])
    assert (first.replica, first.reason, first.matched) == (1, "load", (0, 0, 0))
    near = router.route(prompt + text(1, 100), [9, 12, 8])
    assert (near.replica, near.reason) == (1, "prefix")
    assert 4000 - routing.LONGEST_BLOCK < near.matched[1] <= 4000
    far = router.route(prompt, [9, 30, 8])
    assert (far.replica, far.reason, far.loads) == (2, "busy", (9, 30, 8))
    assert str(far) == (
        "It was sent to replica 2, which had 8 unfinished sequences. Replica 1 held "
        f"{far.matched[1]} of its 4000 prompt tokens, but was much busier, with 30."
    )
    assert json.loads(json.dumps(dataclasses.asdict(far)))["reason"] == "busy"


def test_the_next_longest_match_is_taken_when_the_longest_is_busy():
    router, prompt = PrefixRouter([LARGE] * 3), text(0, 4000)
    router.record(0, prompt)
    router.record(1, prompt[:2000])
    decision = router.route(prompt, [50, 3, 1])
    assert (decision.replica, decision.reason) == (1, "busy")


def test_scopes_share_nothing():
    router, prompt = PrefixRouter([LARGE] * 2), text(0, 1000)
    router.route(prompt, [0, 1], prefix_hash.scope("salt", "adapter"))
    for names in ("other", "adapter"), ("salt", ""):
        assert router.route(prompt, [1, 0], prefix_hash.scope(*names)).matched == (0, 0)
    assert router.route(prompt, [1, 0], prefix_hash.scope("salt", "adapter")).replica == 0


def test_a_replica_that_is_down_gets_nothing_and_comes_back_empty():
    router, first, second = PrefixRouter([LARGE] * 2), text(0, 1000), text(1, 1000)
    router.record(0, first)
    router.record(0, second)
    down = router.route(first, [None, 100])
    assert (down.replica, down.reason) == (1, "load") and "replica 1" in str(down)
    router.forget(0)
    assert router.route(second, [0, 1]).matched == (0, 0)
    assert router.route(first, [0, 1]).replica == 1
    router.forget()
    assert router.route(first, [0, 1]).matched == (0, 0)


@pytest.mark.parametrize("replicas", [2, 3, 8])
@pytest.mark.parametrize("system", [30, 1000, 20_000])
def test_a_batch_with_one_system_prompt_is_spread(replicas, system):
    start = text(0, system)
    prompts = [np.array(start + text(i + 1, 40)) for i in range(12 * replicas)]
    chosen = send_all(PrefixRouter([LARGE] * replicas), prompts, replicas)
    assert collections.Counter(chosen) == dict.fromkeys(range(replicas), 12)


def test_idle_replicas_all_get_to_cache_conversations_with_one_system_prompt():
    router, start = PrefixRouter([LARGE] * 4), text(0, 2000)
    decisions = [router.route(start + text(i + 1, 1000), [0] * 4) for i in range(100)]
    assert "common" in {x.reason for x in decisions}
    assert collections.Counter(x.replica for x in decisions[-40:]) == dict.fromkeys(range(4), 10)


def test_groups_stay_together_once_every_replica_has_work():
    prompts = [text(group, 300) for group in range(64) for _ in range(8)]
    chosen = np.reshape(send_all(PrefixRouter([LARGE] * 4), prompts, 4), (64, 8))
    assert all(len(set(group)) == 1 for group in chosen[16:])
    assert np.ptp(np.bincount(chosen.ravel())) <= 8


def test_a_conversation_follows_its_output():
    router, question, answer = PrefixRouter([LARGE] * 2), text(0, 10), text(1, 900)
    replica = router.route(question, [0, 0]).replica
    router.record(replica, question + answer)
    loads = [2 * (i == replica) for i in range(2)]
    assert router.route(question + answer + text(2, 10), loads).replica == replica


def test_the_least_recently_used_tokens_are_forgotten_from_the_end():
    router, (a, b, c) = PrefixRouter([2500]), (text(i, 2000) for i in range(3))
    whole = [router.route(x, [0]).matched[0] for x in (a, b, a, c)][2]
    assert router.route(a, [0]).matched[0] == whole
    assert 0 < router.route(b, [0]).matched[0] < whole


def test_without_prefix_caching_only_load_counts():
    chosen = send_all(PrefixRouter([0, 0]), [text(0, 4000)] * 4, 2)
    assert chosen == [0, 1, 0, 1]


def test_memory_is_bounded_whatever_the_capacity(monkeypatch):
    monkeypatch.setattr(routing, "MOST_BLOCKS", 64)
    router, prompts = PrefixRouter([2**60]), [np.arange(i, i + 64) for i in range(1000)]
    tracemalloc.start()
    for prompt in prompts:
        router.route(prompt, [0])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 64 * 1000
