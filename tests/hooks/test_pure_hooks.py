"""Hidden states and hooks in `step`, `rollout` and `logprobs` have the Engine's bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnllm
from fnllm import step
from fnllm.models.hooks import Hook
from tests import engines
from tests.engines import PAGE, SMALL, TWO_TOKENS, greedy, prompt
from tests.hooks.functions import HOOKS, LAYERS, VECTOR, processor

pytestmark = pytest.mark.slow

STEM, STRENGTHS, NEW = prompt(36), [2.0, -1.0, 2.0], 5
PROMPTS = [STEM] * len(STRENGTHS)


def expected(folder, logits_processor=None, **more):
    each = [
        greedy(NEW, hidden_states=LAYERS, hook_inputs={"steer": x}, seed=i, temperature=1, **more)
        for i, x in enumerate(STRENGTHS)
    ]
    with engines.make(folder, **SMALL, hooks=HOOKS, logits_processor=logits_processor) as engine:
        return engine.generate(PROMPTS, each)


def assert_readings(found, outs):
    """`found` has each layer and hook, by sequence and position."""
    for i, out in enumerate(outs):
        own = out.hidden_states | out.hook_outputs
        assert found.keys() == own.keys()
        for key, x in own.items():
            assert np.array_equal(found[key][i, : len(x)], x) and not found[key][i, len(x) :].any()


def test_rollout(tiny):
    outs = expected(tiny, processor, logprobs_mode="processed_logprobs")
    batch = fnllm.rollout(
        *fnllm.load(tiny),
        PROMPTS,
        np.arange(len(PROMPTS)),
        max_tokens=NEW,
        eos_token_ids=[],
        page_size=PAGE,
        logits_processor=processor,
        hooks=HOOKS,
        hook_inputs={"steer": STRENGTHS},
        hidden_states=LAYERS,
    )
    assert batch.tokens[:, -NEW:].tolist() == [x.token_ids for x in outs]
    assert batch.logprobs[:, -NEW:].tolist() == [x.logprobs for x in outs]
    assert [bool(x) for x in batch.cached_tokens] == [False, False, True]
    assert_readings(batch.hidden_states | batch.hook_outputs, outs)


def test_step_with_drafts(tiny):
    (model, weights), outs = fnllm.load(tiny), expected(tiny, **TWO_TOKENS)
    sizes = {"max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    reading = {"hooks": HOOKS, "hidden_states": LAYERS, "enable_prefix_caching": True}
    config = step.configure(
        model, weights, page_size=PAGE, speculative_tokens=2, **sizes, **reading
    )
    events = step.arrive(config, PROMPTS, [x.params for x in outs], eos_token_ids=[])

    @jax.jit
    def run(events):
        def one(state, total):
            arrivals = events.arrivals._replace(total=total)
            return step.step(config, weights, state, step.Events(arrivals=arrivals))

        return lax.scan(one, step.init(config), jnp.zeros(12, jnp.int32).at[0].set(3))[1]

    steps = jax.device_get(run(events))
    (row, position, by_layer, by_hook), found = steps.states, {}
    for key, x in (by_layer | by_hook).items():
        found[key] = np.zeros((len(outs), 48, x.shape[-1]), np.float32)
        np.add.at(found[key], (row[row >= 0], position[row >= 0]), x[row >= 0])
    assert_readings(found, outs)
    assert (steps.drafted * (steps.token < 0)).any()
    with pytest.raises(fnllm.InputError, match="layer 1, which `configure` was not given"):
        step.arrive(config, [[5]], greedy(hidden_states=[1]), eos_token_ids=[])


def test_logprobs_and_the_gradients_of_a_vector_and_of_each_rows_input(tiny):
    (model, weights), outs = fnllm.load(tiny), expected(tiny)
    tokens = np.array([STEM + x.token_ids for x in outs])

    @jax.jit
    @lambda fn: jax.value_and_grad(fn, (0, 1), has_aux=True)
    def loss(vector, strengths):
        hooks = HOOKS | {"add": Hook(1, edit=lambda state, position, _: state + vector)}
        options = {"hooks": hooks, "hook_inputs": {"steer": strengths}, "hidden_states": LAYERS}
        found = fnllm.logprobs(model, weights, tokens, page_size=PAGE, **options)
        return found[0].mean() + found[2]["probe"].mean() / 10, found

    zero, strengths = np.zeros(64, np.float32), np.float32(STRENGTHS)
    (_, (logprobs, by_layer, by_hook)), (of_vector, of_strengths) = loss(zero, strengths)
    assert logprobs[:, -NEW:].tolist() == [x.logprobs for x in outs]
    assert_readings({key: x[:, :-1] for key, x in (by_layer | by_hook).items()}, outs)

    def slope(vector, change, h=1e-2):
        ends = [loss(x * vector, strengths + x * change)[0][0] for x in (h, -h)]
        return (ends[0] - ends[1]) / (2 * h)

    np.testing.assert_allclose(of_vector @ VECTOR, slope(VECTOR, 0), rtol=2e-2)
    np.testing.assert_allclose(of_strengths, [slope(zero, x) for x in np.eye(3, dtype="f")], 2e-2)


@pytest.mark.oracle
def test_against_a_forward_hook_in_transformers(tiny):
    torch = pytest.importorskip("torch")
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    vector, streams = torch.tensor(VECTOR), {}

    def steer(module, arguments, state):
        position = torch.arange(state.shape[1])[:, None]
        direction = vector - 0.01 * (state @ vector)[..., None] * vector
        return state + STRENGTHS[0] * direction / (1 + position % 3)

    model.model.layers[0].register_forward_hook(steer)
    for i in LAYERS:
        model.model.layers[i].register_forward_hook(lambda *x, i=i: streams.update({i: x[2][0]}))
    out = expected(tiny)[0]
    with torch.no_grad():
        logits = model(torch.tensor([STEM + out.token_ids[:-1]])).logits[0, -NEW:]
    theirs = logits.log_softmax(-1)[range(NEW), out.token_ids]
    np.testing.assert_allclose(out.logprobs, theirs, atol=1e-3, rtol=0)
    for i in LAYERS:
        np.testing.assert_allclose(out.hidden_states[i], streams[i], atol=1e-3, rtol=0)
