"""Groups of prompts, and what the Engine makes of them."""

import contextlib
from unittest import mock

import jax
import numpy as np

import fnllm
from fnllm.training import packing
from tests import engines
from tests.engines import prompt

WIDTH, NEW, STOPS = 52, 30, [2, 5, 6, 7, 8, 9]
PROMPTS = [x for x in (prompt(WIDTH), prompt(37, 1), [5]) for _ in range(3)]
SEEDS = np.array([0, 1, 2, 3, 4, 5, -1, 2**31 - 1, -(2**31)], np.int32)
PAGE = {"page_size": engines.PAGE}
SIZES = PAGE | {"max_tokens": NEW, "eos_token_ids": STOPS, "max_num_seqs": 4}
# For `logprobs`.
LENGTHS = np.array([150, 0, 1, 70, 2, 149, 33])
TOKENS = np.array([prompt(150, i) for i in range(len(LENGTHS))])
MASK = np.arange(150) < LENGTHS[:, None]


def padded(prompts=PROMPTS):
    """Every other row is padded on the left, and with an id that no token has."""
    tokens, mask = np.full((len(prompts), WIDTH), -100), np.zeros((len(prompts), WIDTH), bool)
    for i, ids in enumerate(prompts):
        place = slice(WIDTH - len(ids), None) if i % 2 else slice(len(ids))
        tokens[i, place], mask[i, place] = ids, True
    return tokens, mask


def rollout(model, weights, seeds=SEEDS, **options):
    tokens, mask = padded()
    return fnllm.rollout(model, weights, tokens, seeds, prompt_mask=mask, **SIZES | options)


def params(seed, **options):
    common = {"max_tokens": NEW, "stop_token_ids": STOPS, "logprobs_mode": "processed_logprobs"}
    return fnllm.SamplingParams(seed=int(seed), **common | options)


def assert_rows(batch, outs):
    batch = jax.device_get(batch)
    for i, out in enumerate(outs):
        start, end = len(out.prompt_token_ids), len(out.prompt_token_ids) + len(out.token_ids)
        after = WIDTH + NEW - end
        assert batch.tokens[i].tolist() == out.prompt_token_ids + out.token_ids + [0] * after
        assert batch.logprobs[i].tolist() == [0] * start + out.logprobs + [0] * after
        assert batch.mask[i].tolist() == [start <= x < end for x in range(WIDTH + NEW)]
        assert (batch.prompt_length[i], batch.length[i]) == (start, end)
        assert batch.finish[i] == {"stop": 1, "length": 2}[out.finish_reason]


@contextlib.contextmanager
def shared_tokens():
    """Lists the tokens that each pass leaves out, for a `logprobs` that is first traced within."""
    found, next_pass = [], packing.next_pass

    def counted(*args):
        this = next_pass(*args)
        jax.debug.callback(lambda x: found.append(int(x)), this.runs.first.sum())
        return this

    with mock.patch.object(packing, "next_pass", counted):
        yield found
        jax.effects_barrier()


def trained(model, seed=0, **options):
    """An adapter that changes the logits."""
    adapter = fnllm.init_adapter(model, jax.random.key(seed), **options)
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + rng.standard_normal(x.shape, np.float32) / 20, adapter)
