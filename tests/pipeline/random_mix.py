"""Everything happens while batches are in flight, and the stages' threads lag at random."""

import collections
import dataclasses
import itertools
import random
import time

import jax

from fnllm.runtime import mask_runner
from fnllm.runtime.model_runner import ModelRunner
from fnllm.structured_output.token_masker import TokenMasker
from tests import adapters, engines
from tests.constraints import LOOSE, REPEATS
from tests.engines import greedy, prompt
from tests.hooks import functions
from tests.pipeline import models

PROMPTS = [*models.PROMPTS, models.STEM[:64], prompt(33, 5)]
RULES = [
    engines.TWO_TOKENS,
    engines.TWO_TOKENS | {"temperature": 4},
    engines.TWO_TOKENS | {"temperature": 4, "stop": ["#$#$$"]},
    {"temperature": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
    {"structured_outputs": LOOSE, "ignore_eos": False, "temperature": 1},
    {"structured_outputs": REPEATS, "ignore_eos": False},
]


def delay(monkeypatch, owner, name, share, seconds):
    call, rng = getattr(owner, name), random.Random(0)

    def delayed(*args):
        time.sleep(seconds * (rng.random() < share))
        return call(*args)

    monkeypatch.setattr(owner, name, delayed)


def at_random(engine, rng, weights, loras, steps):
    """The completions, and by version the indices of the weights and of the adapter."""
    updates, ids, state = [], [], [0, 0]
    states = {engine.update_params(loras[0], adapter="policy"): (0, 0), 0: (0, 0)}
    for _ in range(steps):
        if rng.random() < (0.04 if engine.busy else 1):
            rules = {"seed": len(ids), "hook_inputs": functions.OFF} | rng.choice(RULES)
            params = greedy(rng.choice([1, 9, 30, 90]), n=rng.choice([1, 1, 3]), **rules)
            more = {"adapter": rng.choice([None, "policy"]), "priority": rng.randint(-1, 1)}
            ids.append(engine.submit(rng.choice(PROMPTS), params, **more))
        chance = rng.random()
        if chance < 0.012:
            engine.cancel(rng.choice(ids[-4:]))
        elif chance < 0.03:
            engine.rebalance([rng.random() ** 3, rng.random() ** 3])
        elif chance < 0.04:
            state[which := rng.randrange(2)] ^= 1
            new, name = (loras[state[1]], "policy") if which else (weights[state[0]], None)
            states[engine.update_params(new, adapter=name, running="continue")] = tuple(state)
        elif chance < 0.042:
            engine.sleep()
            engine.wake_up()
        updates += engine.step()
        engines.assert_conserved(engine)
    return list(engines.completions(updates + engines.drain(engine, 20_000)).values()), states


def stretches(out):
    """Each of its weight versions, with the tokens that it gave."""
    for version, group in itertools.groupby(enumerate(out.weight_versions), lambda x: x[1]):
        places = [i for i, _ in group]
        yield version, slice(places[0], places[-1] + 1)


def check(folder, tmp_path, monkeypatch, of_results, of_speed):
    """Three stages with both sets of options, against one stage with only `of_results`."""
    folders = [adapters.write(tmp_path / str(i), folder, seed=i) for i in range(2)]
    with (
        monkeypatch.context() as patch,
        models.start(folder, 3, **of_results, **of_speed) as engine,
    ):
        delay(patch, ModelRunner, "dispatch", 0.2, 0.004)
        delay(patch, ModelRunner, "add_requests", 0.5, 0.01)
        delay(patch, TokenMasker, "_mask_state", 0.03, 0.02)
        patch.setattr(mask_runner, "INTERVALS_BEFORE_STEP", 3)
        engines.runner(engine).mask_runner._intervals_in_step = 3
        first, loras = engine.read_weights(folder), list(map(engine.read_adapter, folders))
        weights = [first, jax.tree.map(lambda x: x * 0.9, first)]
        outs, states = at_random(engine, random.Random(0), weights, loras, 350)
        engines.assert_clean(engine)
        assert {"outdated", "resized", "verified"} <= engines.reasons(engine)
    assert any(len(set(x.weight_versions)) > 1 for x in outs)

    by_weights = collections.defaultdict(list)
    for out in outs:
        for version, own in stretches(out):
            by_weights[states[version]].append((out, own))
    with models.start(folder, 1, **of_results, enable_prefix_caching=False) as alone:
        for (base, lora), due in by_weights.items():
            alone.update_params(weights[base])
            alone.update_params(alone.read_adapter(folders[lora]), adapter="policy")
            for out, own in due:
                params = dataclasses.replace(out.params, max_tokens=own.stop)
                given = {"output_token_ids": out.token_ids[: own.start], "adapter": out.adapter}
                alone.submit(out.prompt_token_ids, params, **given)
                [expected] = engines.completions(engines.drain(alone)).values()
                assert out.token_ids[own] == expected.token_ids[own]
                assert out.logprobs[own] == expected.logprobs[own]
