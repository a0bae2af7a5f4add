import dataclasses

import jax
import numpy as np
import pytest

import fnllm
from fnllm.models.checkpoint.checksum import checksum
from tests import checkpoints, engines, marks


def test_it_is_the_one_that_stored_results_name(tiny):
    assert checksum(*fnllm.load(tiny)) == "9c758af5c197f0ae"


@pytest.mark.parametrize("family", marks.slow_but("qwen3", checkpoints.CONFIGS))
def test_a_change_of_one_bit_in_any_weight_shows(checkpoint_of, family):
    model, weights = fnllm.load(checkpoint_of(family))
    (leaves, tree), rng = jax.tree.flatten(weights), np.random.default_rng(0)
    found = {checksum(model, weights)}
    for i, leaf in enumerate(leaves):
        changed = np.array(leaf)
        changed.view(np.uint32).flat[rng.choice(np.flatnonzero(changed))] ^= 1
        found.add(checksum(model, tree.unflatten([*leaves[:i], changed, *leaves[i + 1 :]])))
    assert len(found) == 1 + len(leaves)


def test_weights_that_change_places_show(tiny):
    model, weights = fnllm.load(tiny)
    rows, layers = weights["embedding"][np.r_[1, 0, 2:320]], weights["layers"][::-1]
    changes = {}, {"embedding": rows}, {"head": weights["head"][:, ::-1]}, {"layers": layers}
    assert len({checksum(model, weights | x) for x in changes}) == len(changes)
    assert checksum(dataclasses.replace(model, origin=None), weights) == checksum(model, weights)


@pytest.mark.parametrize(
    "family", marks.slow_but("qwen3", sorted(checkpoints.CONFIGS.keys() - {"t5"}))
)
def test_it_is_the_same_on_a_mesh(checkpoint_of, family):
    folder = checkpoint_of(family)
    assert checksum(*fnllm.load(folder, mesh=engines.mesh(2))) == checksum(*fnllm.load(folder))
