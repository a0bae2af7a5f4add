"""The simulator with prefill workers, shadows, other kinds of pool and a user's policy."""

import functools

import jax.numpy as jnp
import pytest

import fnllm
from tests import engines, simulations, traces
from tests.simulations import CROWDED, FREE

pytestmark = pytest.mark.slow

# The gates are state, so every run with these shares two programs.
CLUSTER = {
    "prefill_workers": 1,
    "prefill_options": {"pipeline_stages": 2},
    "policy": "guaranteed_no_evict",
    "shadow": {"charge_in_transfer": False},
    "shadow_when": "transferring",
    "link_bandwidth": "2MB",
}
PAGE_BYTES = engines.PAGE * 3 * 2 * 64 * 4


@pytest.fixture
def cluster(tiny):
    return functools.partial(simulations.simulate, tiny, **CLUSTER)


def short(requests):
    return f"synthetic:requests={requests},input=64,output=40"


@pytest.mark.parametrize(
    "more",
    [
        {"ranks": 2, "prefill_workers": 2, "link_bandwidth": "50MB", "concurrency": 9},
        {"max_tokens_in_buffer": 800, "shadow_when": "always"},
        {"transfer_timeout": 0.7, "shadow_stop": True},
    ],
)
@pytest.mark.parametrize("rate", ["", ",rate=6,seed=1"])
def test_jumping_equals_stepping_with_transfers(tiny, more, rate):
    summary = simulations.assert_jumps_equal_steps(tiny, CROWDED + rate, **CLUSTER | more)
    assert summary["completed"] == 14
    assert summary["transfers"]["completed"] > 0
    assert (summary["transfers"]["given_up"] > 0) == ("transfer_timeout" in more)


@pytest.mark.parametrize(
    ("requests", "more", "verdict"),
    [
        (4, {}, "nonbinding"),
        (5, {"max_tokens_in_buffer": 64, "costs": {"plan": 0, "turn": 1e-6}}, "masked"),
        (5, {}, "exercised"),
        (9, {"ranks": 2}, "partial"),
        (1, {"ranks": 2}, "censored"),
    ],
)
def test_the_verdicts(cluster, requests, more, verdict):
    """A rank has four slots, and only the older accounting lets a fifth request in."""
    assert cluster(short(requests), **more).shadow.verdict == verdict


def test_a_link_carries_one_prompt_at_a_time(cluster):
    found = cluster(short(3), costs=FREE, link_bandwidth=4 * PAGE_BYTES)
    assert found.table["first_token"] == pytest.approx([1, 2, 3], abs=1e-6)
    assert found.summary()["transfers"] == {"completed": 3, "given_up": 0, "bytes": 12 * PAGE_BYTES}


def test_a_pipeline_overlaps_a_prompts_chunks(cluster):
    """Four chunks of a second each, through two stages, and then a step on the decode rank."""
    workload = f"synthetic:requests=1,input={4 * engines.BUDGET + 1},output=1"
    found = cluster(workload, costs=FREE | {"plan": 1}, link_bandwidth="1000TB")
    assert found.table["first_token"] == pytest.approx([2.5 + 1], abs=1e-6)


def test_a_late_transfer_fails_its_request_if_asked_to(cluster):
    given = {"link_bandwidth": 4 * PAGE_BYTES, "transfer_timeout": 1.5}
    found = cluster(short(5), kv_load_failure_policy="fail", concurrency=4, **given)
    assert found.table["status"].tolist() == ["completed"] + ["failed"] * 3 + ["completed"]
    assert found.shadow.verdict == "censored"


def test_prompts_that_begin_alike_go_to_one_prefill_worker(cluster):
    """One worker's pool holds three of the eight prefixes."""
    workload = "synthetic:requests=40,input=760,output=2,prefix=740,prefixes=8"
    one, many = (
        cluster(workload, concurrency=1, prefill_workers=n, transfer_timeout=600) for n in (1, 8)
    )
    assert many.summary()["prefix_hit_rate"] > one.summary()["prefix_hit_rate"] + 0.1


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma", traces.SIZES | {"max_model_len": 192, "pages": 16}),
        ("qwen3_5", engines.SMALL | {"states": 5, "overlap": False}),
    ],
)
def test_windows_and_states_follow_the_engine_and_jump(request, tmp_path, family, sizes):
    folder = request.getfixturevalue(family)
    workload = "synthetic:requests=10,input=50-70,output=40-120,prefix=40,prefixes=2"
    summary = simulations.assert_follows_the_engine(folder, workload, tmp_path, sizes)
    assert summary["preemptions"] > 0
    assert summary["prefix_hit_rate"] > 0
    simulations.assert_jumps_equal_steps(folder, f"{workload},rate=20", sizes)


def test_a_policy_with_a_state_sees_every_step(tiny):
    patient = fnllm.max_utilization()._replace(
        init=lambda rows: jnp.int32(0),
        admit=lambda steps, requests: requests.waiting & (steps >= 50),
        update=lambda steps, requests, decisions: steps + 1,
    )
    found = simulations.simulate(tiny, short(1), policy=patient, costs=FREE | {"turn": 1})
    assert found.table["first_token"].tolist() == [52]
    assert found.summary()["jumped_steps"] == 0


def test_a_request_that_is_never_admitted_is_missing(tiny):
    never = fnllm.max_utilization()._replace(admit=lambda state, requests: requests.limit < 0)
    found = simulations.simulate(tiny, short(2), policy=never)
    assert found.summary()["missing"] == 2
    assert "2 missing" in str(found)
