"""The pure step, inside a user's own program, gives the Engine's bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnllm
from fnllm import step
from fnllm.device import drafters
from fnllm.models.kv_layout import LayerSlot
from fnllm.models.weights import weight_shapes
from fnllm_kernels import Backend
from tests import engines, invariants
from tests.checkpoints import EOS
from tests.engines import TWO_TOKENS, greedy, prompt
from tests.marks import slow

PAGES = -(-176 // engines.PAGE)
STEM = prompt(70)
PROMPTS = [STEM, STEM[:41] + prompt(9, 1), prompt(60, 2), STEM, [5]]
PARAMS = [
    greedy(30, temperature=0.9, top_p=0.9, logprobs=2),
    greedy(25, repetition_penalty=1.4),
    greedy(40, temperature=1, seed=3, top_k=9, **TWO_TOKENS),
    greedy(5),
    greedy(9, min_tokens=2, logit_bias={EOS: 100}, stop_token_ids=[EOS]),
]


@pytest.fixture(scope="module")
def setting(tiny):
    model, weights = fnllm.load(tiny)
    sizes = {"pages": PAGES, "max_model_len": 128, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    return step.configure(
        model, weights, rows=6, enable_prefix_caching=True, page_size=engines.PAGE, **sizes
    ), weights


def rollout(config, weights, events, rebalancing=False):
    def body(state, i):
        arrivals = events.arrivals._replace(total=events.arrivals.total * (i == 0))
        ratio = jax.nn.one_hot(i % 2, 2) if rebalancing else None
        return step.step(config, weights, state, events._replace(arrivals=arrivals, ratio=ratio))

    return lax.scan(body, step.init(config), np.arange(130, dtype=np.int32))


def check(config, state, outs, reference):
    check_bits(outs, reference)
    assert (outs.decisions.reason == step.Reason.PREEMPTED).any()
    assert (outs.decisions.reused % engines.PAGE).any()
    invariants.assert_idle(config.scheduler, state.scheduler)


def check_bits(outs, reference):
    outs = jax.device_get(outs)
    for row, request in enumerate(zip(PROMPTS, PARAMS, strict=True)):
        expected, sampled = reference(*request), outs.token[:, row] >= 0
        assert outs.token[sampled, row].tolist() == expected.token_ids
        assert outs.logprob[sampled, row].tolist() == expected.logprobs
        assert outs.finish[:, row].sum() == {"stop": 1, "length": 2}[expected.finish_reason]
        tops = outs.top_logprobs[sampled, row, : expected.params.logprobs].tolist()
        assert tops == [list(top.values()) for top in expected.top_logprobs]


def test_under_jit_and_scan_with_no_host_callback(setting, reference):
    config, weights = setting
    events = step.arrive(config, PROMPTS, PARAMS, eos_token_ids=[])
    lowered = jax.jit(rollout, static_argnums=0).lower(config, weights, events)
    assert "callback" not in lowered.as_text()
    for scope in "layer_2/", "Attention/", "GatedMlp/":  # By which profiles name them.
        assert scope in lowered.as_text(debug_info=True)
    check(config, *lowered.compile()(weights, events), reference)


@pytest.mark.slow
@pytest.mark.optimized
def test_with_weights_closed_over_and_layers_in_two_pools(setting, reference):
    config, weights = setting
    [model_layout], n = config.device.model_layouts, len(config.device.model.layers)
    layer_slots = tuple(LayerSlot(1 - i % 2, i // 2) for i in range(n))
    model_layouts = (dataclasses.replace(model_layout, layer_slots=layer_slots),)
    depths = n // 2, n - n // 2
    layout = dataclasses.replace(config.device.layout, depths=depths, windows=(None, None))
    config = step.Config(
        dataclasses.replace(config.scheduler, layout=layout, pages=(PAGES + 1, PAGES)),
        dataclasses.replace(config.device, layout=layout, model_layouts=model_layouts),
    )
    events = step.arrive(config, PROMPTS, PARAMS, eos_token_ids=[])
    check(config, *jax.jit(lambda: rollout(config, weights, events))(), reference)


@pytest.mark.slow
@pytest.mark.optimized
def test_with_recurrent_layers_and_a_drafter_that_keeps_hidden_states(granite):
    def observe(config, weights, device, hidden):
        """Keeps the hidden state of each row's first token."""
        runs = hidden.runs
        row = jnp.where((runs.first == 0) & (runs.size > 0), runs.row, len(device.drafter))
        first = hidden.states[jnp.cumsum(runs.size) - runs.size]
        return device._replace(drafter=device.drafter.at[row].set(first, mode="drop"))

    model, weights = fnllm.load(granite)
    drafter = drafters.NGRAM._replace(
        init=lambda config, rows: jnp.zeros((rows, model.width), config.dtype), observe=observe
    )
    sizes = {"pages": (11, 8), "max_model_len": 128, "max_num_seqs": 3, "speculative_tokens": 3}
    sizes |= {"speculative_history": 4}
    config = step.configure(model, weights, rows=6, enable_prefix_caching=True, **sizes)
    speculation = config.device.speculation._replace(drafter=drafter)
    config = step.Config(
        config.scheduler, dataclasses.replace(config.device, speculation=speculation)
    )
    events = step.arrive(config, PROMPTS, PARAMS, eos_token_ids=[])
    state, outs = jax.device_get(jax.jit(rollout, static_argnums=0)(config, weights, events))
    _, hidden = fnllm.logprobs(model, weights, [[5, 6]], return_hidden=True)
    np.testing.assert_allclose(state.device.drafter[4], hidden[0, 0] * model.logit_gain, rtol=1e-6)
    assert 0 < (outs.token[:, 1:] >= 0).sum() < outs.drafted.sum()
    assert (outs.drafted[:, 1:] >= (outs.token[:, 1:] >= 0)).all()
    assert outs.decisions.reused.any()
    results = jax.tree.map(np.concatenate, outs._replace(decisions=None))
    reference = engines.Reference(
        granite, max_model_len=192, max_num_batched_tokens=8, pages=16, states=5
    )
    check_bits(results._replace(decisions=outs.decisions), reference)
    invariants.assert_idle(config.scheduler, state.scheduler)


@pytest.mark.slow
def test_with_windows_fp8_and_a_rebalance_in_every_step(gemma):
    model, weights = fnllm.load(gemma, quantization="fp8")
    sizes = {"pages": 12, "max_model_len": 128, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    sizes |= {"kv_cache_dtype": "fp8"}
    config = step.configure(model, weights, rows=6, enable_prefix_caching=True, **sizes)
    events = step.arrive(config, PROMPTS, PARAMS, eos_token_ids=[])
    state, outs = jax.jit(rollout, static_argnums=(0, 3))(config, weights, events, True)
    assert outs.decisions.resizing.moved.any()
    reference = engines.Reference(gemma, **engines.SMALL, quantization="fp8", kv_cache_dtype="fp8")
    check(config, state, outs, reference)


def test_the_state_keeps_its_types_when_x64_is_on(gemma):
    model, weights = fnllm.load(gemma)
    sizes = {"pages": 12, "max_model_len": 128, "max_num_seqs": 6}
    config = step.configure(model, weights, enable_prefix_caching=True, **sizes)
    events = step.arrive(config, PROMPTS, PARAMS, eos_token_ids=[])
    with jax.enable_x64():
        state, _ = jax.eval_shape(lambda: rollout(config, weights, events, rebalancing=True))
    assert max(x.dtype.itemsize for x in jax.tree.leaves(state)) == 4


@pytest.mark.parametrize(
    ("params", "rows", "cause"),
    [
        (greedy(stop="x"), None, "need an Engine"),
        (greedy(n=2), None, "need an Engine"),
        (greedy(temperature=1, seed=None), None, "seed must be set"),
        (greedy(), [6], "each row"),
        (greedy(), [0, 1], "its own row"),
    ],
)
def test_what_the_step_cannot_do_is_refused(setting, params, rows, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        step.arrive(setting[0], [[5]], params, rows=rows, eos_token_ids=[])


@pytest.mark.parametrize("x64", [False, slow(True)])
def test_the_step_lowers_for_a_gpu_through_the_pallas_kernels(setting, x64):
    config, _ = setting
    device = dataclasses.replace(config.device, dtype=np.dtype("bfloat16"), backend=Backend.PALLAS)
    config, weights = (
        step.Config(config.scheduler, device),
        weight_shapes(device.model, device.dtype),
    )
    with jax.enable_x64(x64):
        state = jax.eval_shape(lambda: step.init(config))
        traced = jax.jit(step.step, static_argnums=0).trace(config, weights, state)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert "dot_general" not in text


def test_only_a_sample_history_adds_to_the_state_and_the_events(tiny):
    def parts(cache_salt="", **options):
        config = step.configure(*fnllm.load(tiny), max_model_len=32, max_num_seqs=2, **options)
        events = step.arrive(config, [[5]], greedy(), eos_token_ids=[], cache_salt=cache_salt)
        return jax.eval_shape(lambda: step.init(config)).device.history, events.arrivals.prompt_key

    assert parts() == parts(speculative_tokens=2) == (None, None)
    (history, one), (_, other) = (
        parts(x, speculative_tokens=2, speculative_history=3) for x in "ab"
    )
    assert history.samples.tokens.shape == (3, 32)
    assert (one != other).all()


def test_a_context_that_the_arena_cannot_hold_is_refused(tiny):
    with pytest.raises(fnllm.InputError, match="needs 8 pages, but there are 4"):
        step.configure(*fnllm.load(tiny), pages=4, page_size=16, max_model_len=128, max_num_seqs=1)
