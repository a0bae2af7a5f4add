"""Submitting, stepping and cancelling, and what the Engine does with bad input."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm import InputError, SamplingParams
from tests import engines, traces
from tests.checkpoints import VOCAB
from tests.engines import LONGEST, completions, drain, greedy, prompt


@pytest.mark.parametrize(
    ("bad", "params", "cause"),
    [
        ([5, -1], {}, "prompt holds -1"),
        ([VOCAB], {}, f"prompt holds {VOCAB}"),
        ([1.5], {}, "prompt holds 1.5"),
        ([True], {}, "prompt holds True"),
        ([], {}, "prompt is empty"),
        ("", {}, "prompt is empty"),
        (None, {}, "prompt must be"),
        (b"bytes", {}, "prompt must be"),
        ("\ud800", {}, "not valid text"),
        pytest.param("x" * 10**7, {}, "too many for max_model_len", id="huge"),
        pytest.param([5] * LONGEST, {}, "max_model_len leaves room", id="long"),
        ([5], {"stop_token_ids": [VOCAB]}, "stop_token_ids holds"),
        ([5], {"logit_bias": {VOCAB: 1}}, "logit_bias holds"),
        ([5], {"min_tokens": LONGEST}, "min_tokens"),
        ([{"role": "user"}], {}, "role and text content"),
        ([{"role": "USER", "content": ""}], {}, "role must be"),
        ([{"role": "ghost", "content": ""}], {}, "no ghosts"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(engine, reference, bad, params, cause):
    engine.submit(prompt(20), greedy(6))
    updates = engine.step()
    with pytest.raises(InputError, match=cause) as raised:
        engine.submit(bad, SamplingParams(**params))
    assert "\n" not in str(raised.value)
    [out] = completions(updates + drain(engine)).values()
    reference.check(out)


def test_generate_names_the_bad_prompt_and_starts_none(engine):
    with pytest.raises(InputError, match="item 1: prompt is empty"):
        engine.generate([[5], []])
    with pytest.raises(InputError, match="2 prompts, but 1 SamplingParams"):
        engine.generate([[5], [6]], [greedy()])
    with pytest.raises(InputError, match="must be a SamplingParams"):
        engine.generate([[5]], {"max_tokens": 1})
    assert not engine.decisions


def test_prompts_may_be_arrays_or_one_string(engine):
    ids = prompt(6)
    outs = engine.generate([ids, np.array(ids), jnp.array(ids), tuple(ids)], greedy())
    assert all(out.prompt_token_ids == ids and out.token_ids == outs[0].token_ids for out in outs)
    assert len(engine.generate("one string", greedy())) == 1
    assert engine.generate([]) == []


def test_generation_ends_with_the_context(engine):
    for params in greedy(None), greedy(100):
        [out] = engine.generate([prompt(LONGEST - 3)], params)
        assert (len(out.token_ids), out.params.max_tokens, out.finish_reason) == (3, 3, "length")
    assert len(engine.score([out.prompt_token_ids + out.token_ids])[0]) == LONGEST - 1


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", range(8))
def test_cancelling_at_any_step_frees_the_id_and_the_pages(tiny, reference, steps, overlap):
    engine = engines.make(tiny, overlap=overlap)
    engine.submit(prompt(300), greedy(4, n=2), request_id="x")
    for _ in range(steps):
        engine.step()
    engine.cancel("x")
    engine.cancel("x")
    engines.assert_clean(engine)
    engine.submit(prompt(20, 1), greedy(5), request_id="x")
    updates = drain(engine)
    expected = reference(prompt(20, 1), greedy(5))
    assert [token for x in updates for token in x.token_ids] == expected.token_ids
    assert [logprob for x in updates for logprob in x.logprobs] == expected.logprobs
    engines.assert_clean(engine)


def test_an_id_in_use_is_refused(engine):
    engine.submit([5], greedy(), request_id=1)
    with pytest.raises(InputError, match="request_id 1 is in use"):
        engine.submit([6], greedy(), request_id=1)
    engine.cancel(1)


def test_more_requests_than_rows_run_by_priority(engine):
    for i in range(30):
        engine.submit([5 + i], greedy(2), request_id=i, priority=-i)
    engine.cancel(3)
    finished = [request_id for request_id, _ in completions(drain(engine))]
    assert finished == [i for i in reversed(range(30)) if i != 3]


@pytest.mark.slow
def test_a_policy_of_your_own_sees_deadlines(tiny):
    policy = fnllm.max_utilization()._replace(order=lambda state, requests: requests.time_left)
    engine = engines.make(tiny, policy=policy)
    for name, deadline in {"none": None, "late": 900, "soon": 100, "later": 9000}.items():
        engine.submit([5], greedy(1), request_id=name, deadline=deadline)
    assert [x.request_id for x in drain(engine)] == ["soon", "late", "later", "none"]


@pytest.fixture
def foreground():
    """A shell starts a background job with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("foreground")
def test_ctrl_c_in_mid_step_leaves_the_engine_usable(tiny, reference, monkeypatch, tmp_path):
    engine = engines.make(tiny, trace=tmp_path)
    runner = engines.runner(engine)
    collect = runner.collect

    def interrupted(pending):
        signal.raise_signal(signal.SIGINT)
        return collect(pending)

    engine.submit(prompt(7), greedy(6))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "collect", interrupted)
        engine.generate([prompt(30)], greedy(50))
    updates = drain(engine)
    assert [t for x in updates for t in x.token_ids] == reference(prompt(7), greedy(6)).token_ids
    reference.check(*engine.generate([prompt(30)], greedy(6)))
    engines.assert_clean(engine)
    traces.check(engine, tmp_path)
    assert engine.explain("request-1").outcome == "cancelled"


def test_the_progress_bar_goes_to_standard_error(engine, capsys):
    engine.generate([[5], [6]], greedy(), progress=True)
    out, err = capsys.readouterr()
    assert (out, "2/2" in err) == ("", True)


def test_a_closed_engine_says_so(tiny):
    with engines.make(tiny) as engine:
        assert engine.kernels == ("native" if jax.default_backend() == "cpu" else "pallas")
    with pytest.raises(InputError, match="closed"):
        engine.generate("a")


def test_importing_and_asking_for_help_start_no_backend():
    code = "import fnllm.cli; raise SystemExit(fnllm.cli.main(['generate', '--help']))"
    env = {"JAX_PLATFORMS": "no_such_backend"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--max_num_seqs" in result.stdout


def test_a_burst_returns_several_tokens_from_one_call(engine, reference):
    engine.submit(prompt(5), greedy(9))
    sizes, updates = [], []
    while engine.busy:
        updates += (new := engine.step())
        sizes += [len(new)] * bool(new)
    assert sizes == [1, 3, 3, 2]
    reference.check(updates[-1].completion)


def test_an_exception_in_mid_step_closes_the_engine(tiny, monkeypatch):
    engine = engines.make(tiny)
    monkeypatch.setattr(engines.runner(engine), "collect", lambda pending: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.generate([[5]], greedy())
    with pytest.raises(InputError, match="closed, since ZeroDivisionError"):
        engine.step()


def test_a_completion_names_its_decisions(engine):
    outs = engine.generate([prompt(3), prompt(7, 1)], greedy(1))
    tokens = {x.request_id: x.tokens for x in engine.decisions}
    assert [tokens[out.request_id] for out in outs] == [3, 7]


def test_template_options_that_would_be_ignored_are_refused(engine):
    messages, plain = [{"role": "user", "content": "Hi"}], {"chat_template": "{{ messages }}"}
    with pytest.raises(InputError, match="ignores them"):
        engine.submit(messages, tools=[{"name": "f"}], chat_template_kwargs=plain)
    with pytest.raises(InputError, match="need a conversation"):
        engine.submit("Hi", chat_template_kwargs=plain)


def test_cancelling_by_a_list_is_refused_and_harms_no_request(engine):
    request_id = engine.submit([5], greedy())
    with pytest.raises(fnllm.InputError, match="request_id: unhashable"):
        engine.cancel([request_id])
    assert len(engines.completions(engines.drain(engine))) == 1
