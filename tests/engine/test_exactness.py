"""A request has the bits of its reference run, whatever else the engine does."""

import json
import os
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import jax
import pytest

import fnllm
from fnllm.runtime import model_executables
from fnllm_kernels.attention.segments import KV_SPLIT
from tests import engines
from tests.engines import PAGE, bits, completions, drain, greedy, prompt
from tests.marks import slow

pytestmark = pytest.mark.optimized

LONG = max(2 * KV_SPLIT, engines.BUDGET) + 40
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "logprobs": 3}
PENALISED = {"temperature": 1.2, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "logprobs": 1}
STEM = prompt(2100)
# Two of the long ones outgrow the arena together. Some part from the stem, and some are repeats.
REQUESTS = [
    (STEM[:LONG], greedy(24, **SAMPLED)),
    (STEM[:1000] + prompt(270, 1), greedy(40, logprobs=2)),
    (prompt(1270, 2), greedy(40, **PENALISED)),
    (prompt(1275, 3), greedy(30)),
    (STEM[:70], greedy(20, **SAMPLED, seed=7, logprobs_mode="processed_logprobs")),
    (STEM[:37] + prompt(20, 4), greedy(12)),
    (prompt(1, 5), greedy(35, **PENALISED, ignore_eos=False)),
    (prompt(9, 6), greedy(1)),
]
POLICIES = "max_utilization", "guaranteed_no_evict", slow("static_batch")


@pytest.mark.parametrize("policy", POLICIES)
@hypothesis.settings(max_examples=5)
@hypothesis.given(
    arrivals=st.lists(
        st.tuples(st.sampled_from(REQUESTS), st.integers(0, 9)), min_size=4, max_size=10
    ),
    overlap=st.booleans(),
)
def test_any_mix_of_requests_gives_reference_bits(tiny, reference, policy, arrivals, overlap):
    engine, updates = engines.make(tiny, policy=policy, overlap=overlap), []
    for request, pause in arrivals:
        engine.submit(*request)
        for _ in range(pause):
            updates += engine.step()
            engines.assert_conserved(engine)
    done = completions(updates + drain(engine))
    assert len(done) == len(arrivals)
    reference.check(*done.values())
    engines.assert_clean(engine)
    assert policy == "max_utilization" or "preempted" not in engines.reasons(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_every_disturbance_happens_and_changes_nothing(tiny, reference, overlap):
    engine = engines.make(tiny, overlap=overlap)
    for request in [*REQUESTS[2:4], *REQUESTS[4:], *REQUESTS[:2], REQUESTS[0]]:
        engine.submit(*request)
    updates = drain(engine)
    reference.check(*completions(updates).values())

    assert engines.reasons(engine) >= {"started", "preempted", "evicted", "short", "queued"}
    starts = [x for x in engine.decisions if x.reason == "started"]
    assert any(x.reused > 2 * KV_SPLIT for x in starts)
    assert any(x.reused % PAGE for x in starts)
    assert any(x.steps > 1 for x in engine.decisions)
    assert any(x.reason == "continued" and x.tokens > 1 for x in engine.decisions)
    for (request_id, _), out in completions(updates).items():
        streamed = [t for x in updates if x.request_id == request_id for t in x.token_ids]
        assert streamed == out.token_ids


def test_every_compiled_size_gives_the_same_bits_and_none_compiles_late(tiny, reference):
    model_executables.shared._alive.clear()  # Or earlier tests would have done the compiling.
    engine = engines.make(tiny, pages=max(engines.PAGES, 2 * engines.SLOTS))
    engine.warm_up()
    sizes, outs, scores, crowds = engines.runner(engine).executables.token_buckets, [], [], []
    with engines.Compilations() as compilations:
        for size in sizes:
            # The last chunk, past two KV splits, has exactly this size.
            engine.generate([STEM[: LONG - size]], greedy(1), cache_salt=str(size))
            outs += engine.generate([STEM[:LONG]], REQUESTS[0][1], cache_salt=str(size))
            scores += engine.score([STEM[: size + 1]])
            for params in greedy(12), greedy(12, **SAMPLED), greedy(12, **PENALISED):
                crowds += engine.generate([STEM[:5]] * min(size, engines.SLOTS), params)
        outs += engine.generate(*zip(*REQUESTS, strict=True))
        engine.embed([STEM[:5]])
    assert compilations.count == 0
    assert [out.cached_tokens for out in outs[: len(sizes)]] == [LONG - size for size in sizes]
    assert all(score == scores[-1][: len(score)] for score in scores)
    reference.check(*outs, *crowds)


def test_a_full_batch_of_prompts_gives_reference_bits(tiny, reference):
    prompts = engines.given_prompts() or [prompt(10 + 17 * i, i) for i in range(12)]
    params = [greedy(16, **(SAMPLED if i % 2 else {}), seed=i) for i in range(len(prompts))]
    with engines.make(tiny, pages=max(engines.PAGES, 2 * engines.SLOTS)) as engine:
        reference.check(*engine.generate(prompts, params))


def test_the_compilation_counter_counts():
    with engines.Compilations() as compilations:
        jax.jit(lambda x: x + 1)(1)
    assert compilations.count == 1


def test_scoring_returns_the_bits_that_generation_reported(engine):
    raw = [request for request in REQUESTS if request[1].logprobs_mode == "raw_logprobs"]
    outs = engine.generate(*zip(*raw, strict=True))
    engine.submit(*REQUESTS[4])
    scores = engine.score([out.prompt_token_ids + out.token_ids for out in outs])
    for out, score in zip(outs, scores, strict=True):
        assert len(score) == len(out.prompt_token_ids + out.token_ids) - 1
        assert score[len(out.prompt_token_ids) - 1 :] == out.logprobs
    assert len(completions(drain(engine))) == 1


def test_in_bfloat16_chunks_neighbours_and_a_prefix_hit_change_no_bit(tiny):
    """In steps of one size and with no burst, which need few programs."""
    params = greedy(3, **SAMPLED)
    with engines.make(tiny, dtype="bfloat16") as engine:
        [alone] = engine.generate([STEM[:7]], params, cache_salt="alone")
        engine.generate([STEM[:4]], greedy(1, **SAMPLED))
        _, out = engine.generate([prompt(3, 1), STEM[:7]], params)
    assert bits(out) == bits(alone)
    assert out.cached_tokens


@pytest.mark.slow
def test_bfloat16_is_exact_too(tiny):
    requests = [REQUESTS[0], REQUESTS[4], REQUESTS[4]]
    with engines.make(tiny, dtype="bfloat16") as engine:
        outs = engine.generate(*zip(*requests, strict=True))
    engines.Reference(tiny, dtype="bfloat16").check(*outs)
    assert outs[1].cached_tokens


@pytest.mark.slow
def test_a_new_process_that_compiles_afresh_gives_the_same_bits(tiny, reference, tmp_path):
    ids, params = REQUESTS[0]
    (tmp_path / "in").write_text(json.dumps({"prompt_token_ids": ids, **vars(params)}))
    flags = {
        "model": tiny,
        "input": tmp_path / "in",
        "output": tmp_path / "out",
        **engines.options(tiny),
    }
    subprocess.run(
        [sys.executable, "-m", "fnllm", "generate", *(f"--{k}={v}" for k, v in flags.items())],
        env=os.environ
        | {"JAX_ENABLE_COMPILATION_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "0"},
        check=True,
    )
    row, expected = json.loads((tmp_path / "out").read_text()), reference(ids, params)
    assert (row["token_ids"], row["logprobs"]) == (expected.token_ids, expected.logprobs)


def test_a_request_without_a_seed_reports_one_that_reproduces_it(engine, reference):
    outs = engine.generate([prompt(5)] * 20, fnllm.SamplingParams(max_tokens=8, ignore_eos=True))
    assert len({tuple(out.token_ids) for out in outs}) == 20
    assert all(out.seed == out.params.seed for out in outs)
    reference.check(*outs[:3])


@pytest.mark.parametrize("seed", [0, 2**32 + 7])
def test_choices_differ_and_repeat(engine, reference, seed):
    params = greedy(8, temperature=1, n=4, seed=seed)
    outs = engine.generate([prompt(40), prompt(5)], params)
    assert [(out.prompt_index, out.index) for out in outs] == [divmod(i, 4) for i in range(8)]
    assert len({tuple(out.token_ids) for out in outs}) == 8
    assert list(map(bits, engine.generate([prompt(40), prompt(5)], params))) == list(
        map(bits, outs)
    )
    [low_word_alone] = engine.generate([prompt(40)], greedy(8, temperature=1, seed=7))
    assert outs[0].token_ids != low_word_alone.token_ids
    reference.check(outs[3])
