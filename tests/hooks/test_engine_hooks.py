"""Hidden states, hooks and a logits processor in the Engine."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import fnllm
from fnllm.config.options import SizeOptions
from fnllm.device.user_functions import trace_functions
from fnllm.memory import planner
from fnllm.memory.probe import MemoryInfo
from fnllm.models import transformer
from fnllm.models.hooks import Hook
from fnllm.models.kv_layout import arrange
from fnllm_kernels import Backend
from tests import engines, workers
from tests.engines import PAGE, SMALL, TWO_TOKENS, completions, drain, greedy, prompt
from tests.hooks.functions import (
    BANNED,
    HOOKS,
    LAYERS,
    OFF,
    PROBE,
    VECTOR,
    bits,
    processor,
    readings,
)
from tests.marks import slow
from tests.server import servers

STEM = prompt(70)
PROMPTS = [STEM, STEM, STEM[:41] + prompt(9, 1), prompt(60, 2), [5]]
USER = {"hooks": HOOKS, "logits_processor": processor}


def make(folder, **changes):
    return engines.make(folder, **SMALL | changes)


def steered(strength, tokens=6, probe=None, **more):
    return greedy(tokens, hook_inputs={"steer": strength, "probe": probe}, **more)


def alone(engine, out):
    """The same request, with nothing else running and nothing cached."""
    salt = f"alone {out.request_id} {out.index}"
    return engine.generate([out.prompt_token_ids], out.params, cache_salt=salt)[0]


@pytest.mark.slow
@pytest.mark.optimized
def test_reading_changes_no_bit_and_covers_every_token_despite_the_cache(tiny, reference):
    with make(tiny) as engine:
        plain = engine.generate([STEM], greedy(7))[0]
        first, second = engine.generate([STEM], greedy(7, hidden_states=LAYERS, n=2))
        [longer] = engine.generate([STEM + plain.token_ids], greedy(1, hidden_states=[2, 1]))
    reference.check(plain)
    assert bits(first)[:2] == bits(plain)[:2] and readings(first) == readings(second)
    assert {k: x.shape for k, x in first.hidden_states.items()} == {0: (76, 64), -1: (76, 64)}
    assert np.array_equal(longer.hidden_states[2][:76], first.hidden_states[-1])
    assert not plain.hidden_states and not first.cached_tokens


@pytest.mark.slow
@pytest.mark.optimized
def test_an_edit_scopes_the_cache_and_a_hook_that_is_off_changes_no_bit(tiny, reference):
    with make(tiny, hooks=HOOKS) as engine:
        outs = [engine.generate([STEM], steered(x))[0] for x in (None, 2, 2, 3, None, 0)]
        [probed] = engine.generate([STEM], steered(2, probe=[0, 1, 2], hidden_states=[1]))
        known = STEM + outs[1].token_ids
        inputs = [{"steer": 2}, {"steer": 3}]
        scores, others = engine.score([known, known], hook_inputs=inputs)
    assert [x.cached_tokens for x in outs] == [0, 0, 69, 0, 69, 0]
    plain = bits(reference(STEM, greedy(6)))
    assert bits(outs[0]) == bits(outs[4]) == bits(outs[5]) == plain != bits(outs[1])
    assert bits(outs[1]) == bits(outs[2]) != bits(outs[3])
    assert scores[-6:] == outs[1].logprobs == probed.logprobs and others != scores
    expected = probed.hidden_states[1] @ PROBE * [0, 1, 2]
    np.testing.assert_allclose(probed.hook_outputs["probe"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "evidence"),
    [({}, "continued"), slow({"speculative_tokens": 3, "overlap": True}, "verified")],
)
def test_a_crowd_changes_no_bit(tiny, changes, evidence, tmp_path):
    params = [
        steered(i % 2, 60, probe=[1, 1, 1] if i else None, hidden_states=LAYERS[: i % 3], **more)
        for i, more in enumerate([TWO_TOKENS | {"temperature": 1}] * 4 + [{"stop": "#$"}])
    ]
    with make(tiny, hooks=HOOKS, trace=tmp_path, **changes) as engine:
        outs = engine.generate(PROMPTS, params)
        assert {evidence, "preempted"} <= engines.reasons(engine)
        engines.assert_clean(engine)
    assert fnllm.replay(tmp_path).ok
    with make(tiny, hooks=HOOKS) as engine:
        assert [bits(x) for x in outs] == [bits(alone(engine, x)) for x in outs]
    assert len(outs[1].hidden_states[0]) == len(outs[1].hook_outputs["probe"]) == 70 + 59


def test_the_server_echoes_logprobs_under_the_requests_inputs(tiny):
    inputs = {"steer": 2, "probe": None}
    with make(tiny, hooks=HOOKS) as engine:
        [expected] = engine.score([STEM], hook_inputs=inputs)
        calls = engine._preparer
        with (
            mock.patch.object(calls, "sequence_builder", wraps=calls.sequence_builder) as made,
            servers.threaded(engine) as (client, _),
        ):
            reply = client.complete(STEM, {"hook_inputs": inputs}, echo=True, logprobs=0)
    assert reply.choices[0].logprobs.token_logprobs[1 : len(STEM)] == expected
    assert made.scored.call_args.kwargs["whole_pages"]  # The caller gave no name.


def test_states_come_from_the_weights_that_gave_each_token(tiny):
    weights, params = fnllm.load(tiny)[1], greedy(8, hidden_states=[0])
    with make(tiny) as engine:
        [old] = engine.generate([STEM], params)
        engine.submit(STEM, params, request_id=0)
        while not engine.step():
            pass
        engine.update_params(weights | {"embedding": -weights["embedding"]}, running="continue")
        out = completions(drain(engine))[0, 0]
        [new] = engine.generate([STEM + out.token_ids[:-1]], greedy(1, hidden_states=[0]))
    end = len(STEM) - 1 + out.weight_versions.count(0)
    expected = np.vstack([old.hidden_states[0][:end], new.hidden_states[0][end:]])
    assert len(STEM) <= end < len(expected) and np.array_equal(out.hidden_states[0], expected)


@pytest.mark.slow
def test_a_processor_gets_the_prompts_index_and_comes_before_the_masks(tiny, reference):
    params = greedy(12, hook_inputs=OFF)
    with make(tiny, **USER) as engine:
        outs = engine.generate([STEM] * 3, params)
        assert any(x.steps > 1 for x in engine.decisions)
        assert bits(alone(engine, outs[2])) == bits(outs[2])
        few = dataclasses.replace(params, allowed_token_ids=range(20))
        [masked] = engine.generate([STEM], few)
        [scores] = engine.score([STEM + outs[1].token_ids], hook_inputs={"steer": None})
    assert not any(BANNED[i, x.token_ids].any() for i, x in enumerate(outs))
    assert BANNED[0, reference(STEM, greedy(12)).token_ids].any()
    assert max(masked.token_ids) < 20 and not BANNED[0, masked.token_ids].any()
    assert scores[-12:] == outs[1].logprobs  # Raw ones.


@pytest.mark.slow
def test_what_a_prefill_worker_cannot_do_stays_local(tiny):
    prefill = workers.Prefill(tiny, speculative_tokens=0, max_loras=0)
    params = [steered(None), steered(2), steered(None, hidden_states=[0])]
    with prefill.worker, make(tiny, hooks=HOOKS, prefill_workers=prefill.address) as engine:
        outs = engine.generate([prompt(40, i) for i in range(3)], params)
        fetched = {x.request_id for x in engine.decisions if x.fetched}
    assert fetched == {outs[0].request_id}
    with make(tiny, hooks=HOOKS) as engine:
        assert [bits(x) for x in outs] == [bits(alone(engine, x)) for x in outs]


@pytest.mark.slow
def test_after_a_warm_up_for_them_hidden_states_compile_nothing(tiny):
    with make(tiny) as engine:
        engines.runner(engine).executables.reading_forward.cache_clear()
        engine.warm_up(hidden_states=True)
        with engines.Compilations() as compiled:
            engine.generate([STEM], greedy(2, hidden_states=[1]))
    assert not compiled.count


def test_the_identity_has_the_code_and_the_arrays_but_the_programs_only_the_code(tiny):
    def start(vector=VECTOR, layer=0, gain=2, **more):
        hook = Hook(layer, edit=lambda state, position, x: state + gain * vector)
        with make(tiny, hooks={"add": hook}, **more) as engine:
            return engine.fingerprint(), engines.runner(engine).executables

    with make(tiny) as plain, make(tiny, hooks={}) as empty:
        assert engines.runner(plain).executables is engines.runner(empty).executables
        assert not {"hooks", "logits_processor"} & empty.identity().keys()
        assert engines.runner(plain).device.user is None
    with make(tiny, hooks=HOOKS) as hooked:
        assert hooked.identity()["device"] != "any CPU"  # As it is with the native kernels alone.
    first, again, other = start(), start(VECTOR.copy()), start(-VECTOR)
    assert first == again and first[0] != other[0] and first[1] is other[1]

    model = fnllm.load(tiny)[0]

    def digests(hook=None, fn=None):
        return trace_functions(model, 8, hook and {"h": hook}, fn).digests

    def inner(vector):
        return Hook(0, edit=lambda state, *_: jax.jit(lambda x: x + vector)(state))

    hooks = [inner(VECTOR), inner(-VECTOR), HOOKS["steer"]]
    hooks += [dataclasses.replace(HOOKS["steer"], **x) for x in ({"layer": 1}, {"input": 1})]
    each = [*map(digests, hooks), digests(fn=processor), digests(fn=lambda x, *_: x)]
    assert len(set(each)) == len(each)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": [HOOKS["steer"]]}, "must map names"),
        ({"hooks": {"h": Hook(3, read=lambda x, *_: x)}}, "from -3 to 2"),
        ({"hooks": {"h": Hook(0, edit=lambda x, *_: x[:3])}}, r"shape \(64,\), not \(3,\)"),
        ({"hooks": {"h": Hook(0, read=lambda x: x)}}, "cannot be traced"),
        ({"hooks": {"h": Hook(0, read=lambda x, *_: (x, x))}}, "one array"),
        ({"hooks": {"h": Hook(0, read=lambda x, *_: x[:0])}}, "empty array"),
        ({"hooks": {"h": Hook(0, read=lambda x, *_: jax.pure_callback(abs, x, x))}}, "pure"),
        ({"logits_processor": lambda x, *_: x[1:]}, "300 logits"),
        ({"logits_processor": "math:pi"}, "must be a function"),
    ],
)
def test_a_bad_function_is_refused_at_the_start(tiny, options, message):
    with pytest.raises(fnllm.InputError, match=message):
        make(tiny, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_states": [3]}, "from -3 to 2"),
        ({"hidden_states": 1}, "must be a list"),
        ({"hook_inputs": {"stear": 1}}, "the hooks are: steer, probe"),
        ({"hook_inputs": {"probe": 1}}, r"shape \(3,\), not \(\)"),
        ({"hook_inputs": {"steer": 1e39}}, "finite"),
        ({"hook_inputs": {"steer": "1"}}, "finite numbers"),
        ({"logits_processor_index": 1}, "no logits_processor"),
    ],
)
def test_a_bad_request_is_refused(tiny, options, message):
    with make(tiny, hooks=HOOKS) as engine, pytest.raises(fnllm.InputError, match=message):
        engine.generate([[5]], greedy(1, **options))


def test_the_memory_plan_counts_the_arrays_and_the_outputs(tiny):
    features, model = np.zeros((2**14, 64), np.float32), fnllm.load(tiny)[0]
    encode = jax.jit(lambda state, matrix: jax.nn.relu(state @ matrix.T))
    hooks = {"features": Hook(1, read=lambda state, *_: encode(state, features))}
    machine = MemoryInfo(device="gpu", device_memory=2**33, host_available=2**35)

    def planned(**more):
        options = SizeOptions(max_num_batched_tokens=1024, **more)
        return planner.plan(model, options, [machine]).device_bytes

    plain, hooked = planned(), planned(hooks=hooks)
    assert 1 <= (hooked["state"] - plain["state"]) / features.nbytes < 1.01
    assert 2 < (hooked["scratch"] - plain["scratch"]) / (1024 * 4 * len(features)) < 2.5


def test_the_persistent_kernel_stops_at_a_hook(tiny, monkeypatch):
    model, weights = fnllm.load(tiny)
    [layout] = arrange([model], PAGE, np.dtype(np.float32), 0, False)[1]
    configs = transformer.layer_configs(layout, Backend.PALLAS) * 2
    monkeypatch.setattr(transformer.persistent, "supports", lambda *_: True)

    def groups(*stops):
        return transformer.launch_groups(configs, weights["layers"] * 2, 8, True, stops)

    assert groups() == groups(5) == [[0, 1, 2, 3, 4, 5]]
    assert groups(0, 3) == [[0], [1, 2, 3], [4, 5]]
