"""Tunix's own GRPO learner, sampling from fnllm. Tunix needs an environment of its own."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest
import transformers
from flax import nnx

import fnllm
from tests import engines
from tests.training import batches

tunix = pytest.importorskip("tunix")

from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.rl import common

from experiments.importance_ratio.tunix_grpo import common_fields, make_cluster, one_device, train
from fnllm.integrations.tunix import TunixActor, TunixRollout

pytestmark = [pytest.mark.oracle, pytest.mark.slow]

CONFIG = tunix.RolloutConfig(
    max_tokens_to_generate=12, max_prompt_length=28, temperature=0.8, return_logprobs=True
)
IDS = [engines.prompt(20)]


@pytest.fixture(scope="module")
def sizes(tiny):
    """The same for every test, with an adapter or without, so that the Engine compiles once."""
    lora = {"max_loras": 1, "max_lora_rank": 8}
    return engines.options(tiny, **engines.SMALL, **lora, num_scheduler_steps=1)


@pytest.fixture
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny, pad_token="<pad>")


@pytest.fixture
def make_rollout(tiny, tokenizer, sizes):
    made = []

    def make(config=CONFIG, actor=None, **options):
        rollout = TunixRollout(
            rollout_actor=TunixActor.from_pretrained(tiny) if actor is None else actor,
            tokenizer=tunix.TokenizerAdapter(tokenizer),
            mesh=one_device(),
            rollout_config=config,
            **sizes | options,
        )
        made.append(rollout)
        return rollout

    yield make
    for rollout in made:
        rollout.close()


def tunix_qwen3(folder):
    config = qwen3.ModelConfig(**common_fields(transformers.AutoConfig.from_pretrained(folder)))
    mesh = one_device()
    return qwen3_params.create_model_from_safe_tensors(str(folder), config, mesh, np.float32)


def check_training(cluster, adapter=None, beta=0.0):
    """The second step's ratio is near 1 only if the first step's large update has arrived."""
    with cluster.rollout.engine as engine, mock.patch.object(cluster.rollout, "close") as close:
        before = np.array(engine.score(IDS, adapter=adapter))
        log_ratio = train(cluster, beta)
        after = engine.score(IDS, adapter=adapter)
    assert len(log_ratio["max"]) == 2 and 0 < log_ratio["max"].max() < 1e-4
    assert np.abs(after - before).max() > 0.5 and close.called
    return after


@pytest.mark.parametrize("offload", [False, True])
def test_one_of_tunixs_own_models_learns(tiny, tokenizer, sizes, offload):
    rollout = functools.partial(TunixRollout, model=tiny, **sizes)
    actor = tunix_qwen3(tiny)
    check_training(make_cluster(actor, tokenizer, rollout, CONFIG, 0.01, offload_to_cpu=offload))


def test_an_adapter_on_fnllms_actor_learns(tiny, tokenizer, sizes):
    model, weights = fnllm.load(tiny)
    actor = TunixActor(model, weights, adapter=fnllm.init_adapter(model, jax.random.key(0)))
    rollout = functools.partial(TunixRollout, **sizes)
    cluster = make_cluster(actor, tokenizer, rollout, CONFIG, 0.03, actor.without_adapter())
    after = check_training(cluster, "policy", beta=0.01)

    trained = cluster.actor_trainer.model
    jax.tree.map(np.testing.assert_array_equal, trained.weights, fnllm.load(tiny)[1])
    with fnllm.Engine(tiny, **sizes) as fresh:
        fresh.update_params(trained.adapter, adapter="trained")
        assert fresh.score(IDS, adapter="trained") == after


def test_an_actors_weights_and_adapter_both_arrive(tiny, make_rollout, sizes):
    model, weights = fnllm.load(tiny)
    rollout = make_rollout(actor=TunixActor(model, weights, adapter=batches.trained(model)))
    weights, adapter = jax.tree.map(lambda x: 0.9 * x, weights), batches.trained(model, 1)
    rollout.update_params(nnx.state(TunixActor(model, weights, adapter=adapter)))
    with fnllm.Engine(model, weights=weights, **sizes) as fresh:
        fresh.update_params(adapter, adapter="policy")
        assert fresh.score(IDS, adapter="policy") == rollout.engine.score(IDS, adapter="policy")


def test_the_actor_skips_padding_as_tunix_does(granite):
    """Granite has recurrent layers, which padding would disturb, and scales its logits."""
    actor = TunixActor.from_pretrained(granite)
    prompts, completions = np.array([[0, 0, 5, 6], [7, 8, 9, 10]]), np.array([[3, 0, 4], [6, 0, 0]])
    theirs = common.compute_per_token_logps(
        *nnx.split(actor), prompts, completions, pad_id=0, eos_id=2, chunk_size=2
    )
    ours = actor.logprobs([[5, 6, 3, 4, 0], [7, 8, 9, 10, 6]])
    np.testing.assert_allclose(theirs[completions != 0], ours[[0, 0, 1], [2, 3, 4]], atol=1e-5)


def test_outputs_have_tunixs_layout(make_rollout, tokenizer):
    rollout, stops = make_rollout(), [0, *range(100, 130)]
    out = rollout.generate(["abc", "Hello"] * 4, dataclasses.replace(CONFIG, eos_tokens=stops[1:]))
    assert out.left_padded_prompt_tokens[0].tolist() == [0] * 26 + tokenizer.encode("abc")
    assert out.prompt_lengths.tolist() == [2, 6] * 4
    assert {x[-1] in stops for x in out.tokens} == {True, False}
    for tokens, text, logprobs in zip(out.tokens, out.text, out.logprobs, strict=True):
        assert len(logprobs) == len(tokens) and (len(tokens) == 12 or tokens[-1] in stops)
        assert not np.isin(tokens[:-1], stops).any()
        assert text == tokenizer.decode([x for x in tokens if x not in stops])
    assert rollout.generate(["a"], tunix.RolloutConfig()).logprobs is None


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 1e-3}, {"temperature": 0, "top_p": None}]
)
def test_each_way_to_be_greedy_is_honoured(make_rollout, options):
    rollout = make_rollout()
    out = rollout.generate(None, dataclasses.replace(CONFIG, **options), prompt_token_ids=IDS)
    [greedy] = rollout.engine.generate(IDS, engines.greedy(12, ignore_eos=False))
    assert out.tokens[0].tolist() == greedy.token_ids


def test_a_seed_fixes_a_run_and_no_two_samples_share_one(make_rollout):
    def sample(seed, *counts):
        rollout, config = make_rollout(), dataclasses.replace(CONFIG, seed=seed)
        return [tuple(x) for n in counts for x in rollout.generate(["abc"] * n, config).tokens]

    together = sample(jax.random.key(1), 4)
    assert together == sample(jax.random.PRNGKey(1), 1, 3)
    assert len({*together, *sample(2, 4), *sample(None, 4)}) == 12


def test_a_sampled_pad_token_ends_its_completion(make_rollout):
    out = make_rollout().generate(["abc"] * 64, dataclasses.replace(CONFIG, temperature=100.0))
    assert any(x[-1] == 0 for x in out.tokens) and all(x[:-1].all() for x in out.tokens)


def test_the_old_policys_logprobs_are_those_that_were_sampled(make_rollout):
    config = dataclasses.replace(CONFIG, temperature=1.0, eos_tokens=list(range(100, 130)))
    out = (rollout := make_rollout(config)).generate(["abc", "Hello"] * 2, config)
    tokens, logprobs = (
        [np.pad(x, (0, 12 - len(x))) for x in y] for y in (out.tokens, out.logprobs)
    )
    scored = rollout.get_per_token_logps(out.left_padded_prompt_tokens, np.array(tokens))
    np.testing.assert_array_equal(scored, logprobs)
    with pytest.raises(fnllm.InputError, match="PPO needs temperature=1"):
        make_rollout().get_per_token_logps(out.left_padded_prompt_tokens, np.array(tokens))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 2}, "beam_size=2 is not supported"),
        ({"return_logits": True}, "return_logits=True is not supported"),
        ({"rollout_vllm_sampling_kwargs": {"min_p": 0.1}}, "rollout_vllm_sampling_kwargs="),
        ({"top_p": None}, "set temperature=0 or top_p=1"),
        ({"tensor_parallel_size": 2}, "must be the mesh's size, 1"),
        ({"data_parallel_size": 2}, "data_parallel_size must be 1"),
        ({"data_type": jax.numpy.bfloat16}, "must be the Engine's dtype, float32"),
        ({"kv_cache_size": 13}, "a prompt has 2 tokens; .* leave room for 1 "),
    ],
)
def test_what_cannot_be_honoured_is_refused(make_rollout, options, message):
    with pytest.raises(fnllm.InputError, match=message):
        make_rollout().generate(["abc"], dataclasses.replace(CONFIG, **options))


def test_what_would_train_another_policy_is_refused(tiny, gemma, make_rollout):
    with pytest.raises(fnllm.InputError, match="holds the pad token"):
        make_rollout().generate(["a<pad>b"], CONFIG)
    actor = tunix_qwen3(tiny)
    with pytest.raises(fnllm.InputError, match="needs its checkpoint's name"):
        make_rollout(actor=actor)
    with pytest.raises(fnllm.InputError, match="the trainer's model has no tensor"):
        make_rollout(actor=actor, model=gemma)
    actor.update = nnx.LoRAParam(np.zeros(1))
    with pytest.raises(fnllm.InputError, match="LoRA on Tunix's own models is not supported"):
        make_rollout(actor=actor, model=tiny)
    with pytest.raises(fnllm.InputError, match="cannot take packed rows"):
        TunixActor.from_pretrained(tiny)(np.array(IDS), np.arange(20)[None], None, None)
