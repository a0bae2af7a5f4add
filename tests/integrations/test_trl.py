"""TRL's own GRPO trainer, sampling from fnllm."""

import re

import jax
import numpy as np
import pytest

import fnllm
from tests import checkpoints, engines

pytest.importorskip("trl")

import peft
import torch
import transformers

from experiments.importance_ratio.trl_grpo import make_trainer
from fnllm.integrations import trl as integration
from fnllm.integrations.trl import TrlRollout
from fnllm.models.checkpoint import loader

pytestmark = [
    pytest.mark.oracle,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using `rollout_func`"),
]

LARGE_STEPS = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "max_completion_length": 12}
PROMPTS = ["abc", "abc", "Once upon a time"]


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """The tiny model, as transformers writes it."""
    folder = tmp_path_factory.mktemp("saved")
    transformers.AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny, pad_token="<pad>").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def rollout(tiny):
    with TrlRollout(**engines.options(tiny)) as made:
        yield made


def distance_from_base(reference, out):
    """Of a completion's logprobs at a temperature of 0.8, from the untrained model's."""
    model = transformers.AutoModelForCausalLM.from_pretrained(reference)
    prompt, completion = out["prompt_ids"][0], out["completion_ids"][0]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].detach()
    logprobs = (logits / 0.8).log_softmax(-1)[range(len(completion)), completion]
    return np.abs(logprobs.numpy() - out["logprobs"][0]).max()


def test_each_step_samples_from_the_latest_weights(saved, rollout, tmp_path):
    trainer = make_trainer(saved, rollout, tmp_path, beta=0.01, **LARGE_STEPS)
    trainer.train()
    assert len(trainer.log_ratios) == 2 and max(x.max() for x in trainer.log_ratios) < 1e-4
    out = rollout(PROMPTS, trainer)
    assert distance_from_base(saved, out) > 0.5

    trainer.save_model(tmp_path / "trained")
    with engines.make(tmp_path / "trained") as fresh:
        assert rollout.engine.score(out["prompt_ids"]) == fresh.score(out["prompt_ids"])


def test_an_adapter_is_all_that_a_peft_run_sends(saved, tiny, tmp_path):
    lora = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    with TrlRollout(**engines.options(tiny, **engines.SMALL)) as rollout:
        trainer = make_trainer(saved, rollout, tmp_path, lora, **LARGE_STEPS)
        trainer.train()
        assert len(trainer.log_ratios) == 2 and max(x.max() for x in trainer.log_ratios) < 1e-4
        assert distance_from_base(saved, rollout(PROMPTS, trainer)) > 0.5
        [base] = rollout.engine.generate("abc", engines.greedy())
        assert (base.weight_version, rollout.engine.weight_version) == (0, 3)

        trainer.model.get_output_embeddings().weight.requires_grad_().data.zero_()
        np.testing.assert_allclose(rollout(["a"], trainer)["logprobs"][0], -np.log(300), atol=1e-5)


def test_a_resumed_trainer_samples_the_same_tokens(saved, rollout, tmp_path):
    def sampled(**resume):
        tokens = []

        def record(prompts, trainer):
            tokens.append((out := rollout(prompts, trainer))["completion_ids"])
            return out

        config = LARGE_STEPS | {"save_strategy": "steps", "save_steps": 1}
        make_trainer(saved, record, tmp_path, **config).train(**resume)
        return tokens

    first, second = sampled()
    assert len({tuple(x) for x in first + second}) == 16
    assert sampled(resume_from_checkpoint=str(tmp_path / "checkpoint-1")) == [second]


GREEDY = {"do_sample": False}


@pytest.mark.parametrize(
    "config",
    [
        {"top_k": 1},
        {"top_p": 0.001},
        {"min_p": 1.0},
        {"generation_kwargs": GREEDY, "repetition_penalty": 5.0},
        {"generation_kwargs": GREEDY | {"suppress_tokens": list(range(3, 200))}},
        {"generation_kwargs": GREEDY | {"bad_words_ids": [[x] for x in range(2, 200)]}},
        {"generation_kwargs": GREEDY | {"eos_token_id": list(range(100, 160))}},
        {"generation_kwargs": GREEDY | {"eos_token_id": [*range(100, 160)], "min_new_tokens": 9}},
    ],
)
def test_options_mean_what_they_do_in_transformers(saved, rollout, tmp_path, config):
    trainer = make_trainer(saved, rollout, tmp_path, max_completion_length=20, **config)
    out = rollout(PROMPTS[1:], trainer)
    for prompt, tokens in zip(out["prompt_ids"], out["completion_ids"], strict=True):
        theirs = trainer.model.eval().generate(torch.tensor([prompt]), **trainer.generation_kwargs)
        assert prompt + tokens == theirs[0].tolist()


def test_a_stop_string_ends_a_completion(saved, rollout, tmp_path):
    stops = {"generation_kwargs": {"stop_strings": list("aeiou"), "eos_token_id": []}}
    trainer = make_trainer(saved, rollout, tmp_path, max_completion_length=999, **stops)
    for text in trainer.processing_class.batch_decode(rollout(PROMPTS, trainer)["completion_ids"]):
        assert re.fullmatch("[^aeiou]*[aeiou][bc]*", text)


def test_conversations_go_through_the_trainers_template(saved, rollout, tmp_path):
    trainer = make_trainer(saved, rollout, tmp_path, chat_template_kwargs={"name": "bot"})
    [ids] = rollout([[{"role": "user", "content": "hi"}]], trainer)["prompt_ids"]
    assert trainer.processing_class.decode(ids) == "<s>user: hi\nbot:"


@pytest.mark.parametrize(
    ("config", "attributes", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, {}, "num_beams=2 is not supported"),
        ({"cache_implementation": "static"}, {}, "cache_implementation='static' is not supported"),
        ({"vllm_structured_outputs_regex": "a+"}, {}, "vllm_structured_outputs_regex is not"),
        ({}, {"use_vllm": True}, "set use_vllm=False"),
        ({}, {"tools": [len]}, "tools and environment_factory are not supported"),
        ({}, {"_tp_size": 2}, "each process must hold all the weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused(saved, rollout, tmp_path, config, attributes, message):
    trainer = make_trainer(saved, rollout, tmp_path, **config)
    vars(trainer).update(attributes)
    with pytest.raises(fnllm.InputError, match=message):
        rollout(PROMPTS, trainer)


def test_a_failed_completion_never_reaches_the_trainer(saved, rollout, tmp_path):
    trainer = make_trainer(saved, rollout, tmp_path, generation_kwargs={"eos_token_id": []})
    with pytest.raises(fnllm.InputError, match="cut off after 3 of 32 tokens"):
        rollout(["x" * (engines.LONGEST - 4)], trainer)
    trainer.model.model.norm.weight.data.fill_(np.nan)
    with pytest.raises(FloatingPointError, match="completion 0"):
        rollout(PROMPTS, trainer)


@pytest.mark.parametrize("model_type", [x for x in checkpoints.CONFIGS if x != "t5"])
def test_every_family_is_copied_as_it_is_loaded(checkpoint_of, model_type):
    folder = checkpoint_of(model_type)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    copied = integration._weights(loader.read_model(folder), module)
    rounded = jax.tree.map(
        lambda x: np.asarray(x).astype("bfloat16"), (copied, fnllm.load(folder)[1])
    )
    jax.tree.map(np.testing.assert_array_equal, *rounded)
