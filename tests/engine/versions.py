"""Several versions of a model's weights, and the trainer's view of what they sampled."""

import jax
import numpy as np

import fnllm
from tests import engines

ROWS, LENGTH = 12, 128  # One shape, and so one compilation.


def nudged(weights, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x * (1 + rng.standard_normal(x.shape, np.float32) / 9), weights)


def load(folder, *numbers):
    """The model, and by version its own weights as 0 and others under those numbers."""
    model, weights = fnllm.load(folder, "float32")
    return model, {0: weights} | {x: nudged(weights, x) for x in numbers}


def trainer_logprobs(model, weights, sequences, **options):
    tokens = np.zeros((ROWS, LENGTH), np.int32)
    for row, ids in enumerate(sequences):
        tokens[row, : len(ids)] = ids
    mask = (
        np.arange(LENGTH) < np.pad(list(map(len, sequences)), (0, ROWS - len(sequences)))[:, None]
    )
    found = fnllm.logprobs(model, weights, tokens, mask, page_size=engines.PAGE, **options)
    return [row[: len(ids)] for row, ids in zip(np.array(found), sequences, strict=False)]


def assert_on_policy(outs, versions, logprobs):
    """A token's importance ratio is exactly 1 under its own version, and under no other.

    `logprobs(version, sequences)` gives each sequence's, which may leave out its first tokens.
    """
    sequences = [x.prompt_token_ids + x.token_ids for x in outs]
    for version in versions:
        for out, trained in zip(outs, logprobs(version, sequences), strict=True):
            difference = np.float32(trained[-len(out.token_ids) :]) - np.float32(out.logprobs)
            is_own = np.equal(out.weight_versions, version)
            assert (difference == 0).tolist() == is_own.tolist()
            assert (np.exp(difference[is_own]) == 1).all()
    assert {x for out in outs for x in out.weight_versions} <= set(versions)


def changes(out):
    """Its versions, in order and once each."""
    return list(dict.fromkeys(out.weight_versions))
