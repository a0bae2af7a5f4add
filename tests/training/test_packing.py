"""Passes of whole sequences, checked against the sequences themselves."""

import itertools
from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies

import fnllm
from fnllm import platforms
from fnllm.training import gradients, packing

BATCH, LENGTH, PAGE = 6, 12, 2
SIZES = packing.PassSizes(24, sequences=5, longest=LENGTH, page_size=PAGE, one_level=False)
next_pass = jax.jit(packing.next_pass, static_argnums=0)


@jax.jit
def find(tokens, mask, segment_ids):
    position, used = packing.positions(mask, segment_ids)
    return packing.find_sequences(SIZES, tokens.size, tokens * used, position, used, mask)


def passes_of(sequences, one_level=False):
    first, sizes = 0, SIZES._replace(one_level=one_level)
    while first < sequences.total:
        yield (this := jax.device_get(next_pass(sizes, sequences, first, sequences.total)))
        first = this.stop


def places_by_sequence(mask, segment_ids):
    for row, ids in enumerate(segment_ids):
        for _, columns in itertools.groupby(range(LENGTH), ids.__getitem__):
            places = row * LENGTH + np.array(list(columns))
            if len(scored := places[mask.ravel()[places]]):
                yield places[places <= scored[-1]]


@pytest.mark.slow
@hypothesis.settings(max_examples=60)
@hypothesis.given(
    strategies.integers(0, 2**32), strategies.sampled_from([0, 0.1, 0.6]), strategies.booleans()
)
def test_each_token_sees_its_own_sequence_and_nothing_else(seed, cuts, one_level):
    rng, shape = np.random.default_rng(seed), (BATCH, LENGTH)
    tokens, mask = np.int32(rng.random(shape) < 0.15) + 1, rng.random(shape) < 0.3
    segment_ids = np.cumsum(rng.random(shape) < cuts, axis=1) % 2
    sequences, flat = jax.device_get(find(tokens, mask, segment_ids)), tokens.ravel()
    left = {sequences.number[x[0]]: x for x in places_by_sequence(mask, segment_ids)}
    assert len(left) == sequences.total
    for this in passes_of(sequences, one_level):
        if one_level:
            assert all(
                0 in pair or pair[0] == pair[1] for pair in itertools.pairwise(this.runs.first)
            )
        ids, index, stored = flat[this.places], np.arange(SIZES.tokens), {}
        for number in range(this.first, this.stop):
            places = left.pop(number)
            position = np.arange(len(places))
            path = np.asarray(this.index_of(number, position, PAGE))
            assert ids[path].tolist() == flat[places].tolist()
            assert this.tree.position[path].tolist() == position.tolist()
            for i, at in enumerate(path):
                assert (
                    index[(index <= at) & (at < this.tree.end)].tolist() == path[: i + 1].tolist()
                )
                slot = this.page_table[number - this.first, i // PAGE], i % PAGE
                assert stored.setdefault(slot, at) == at
        assert len(stored) == this.tree.live
    assert not left


def test_a_prompt_is_computed_once_wherever_its_samples_lie():
    prompts, samples = (
        np.tile([[1] * 8, [1] * 6 + [2] * 2], (3, 1)),
        3 + np.arange(24).reshape(6, 4),
    )
    tokens, mask = np.hstack([prompts, samples]), np.tile(np.arange(LENGTH) < 10, (BATCH, 1))
    sequences = find(tokens, mask, np.zeros_like(tokens))
    # Five sequences fill a pass, and the sixth computes its prompt again.
    assert [x.tree.live for x in passes_of(sequences)] == [6 + 2 * 2 + 5 * 2, 10]


def test_one_level_is_the_prompt_and_neither_a_system_prompt_nor_a_start_that_samples_share():
    prompts = np.repeat([[1] * 6, [1] * 2 + [2] * 4], 3, axis=0)
    samples = np.array([[3, 3], [3, 3], [4, 4], [5, 5], [6, 6], [7, 7]])
    tokens = np.pad(np.hstack([prompts, samples]), ((0, 0), (0, 4)))
    this, _ = passes_of(find(tokens, tokens > 0, np.zeros_like(tokens)), one_level=True)
    assert this.runs.first.tolist() == [0, 6, 6, 0, 6]


def test_devices_take_every_sequence_once_and_about_as_many_tokens():
    tokens = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH)
    sequences = find(tokens, np.ones(tokens.shape, bool), np.zeros_like(tokens))
    shares = [range(*sequences.share_of(i, 3)) for i in range(3)]
    assert [x for share in shares for x in share] == list(range(BATCH))
    assert list(map(len, shares)) == [2, 2, 2]


def test_a_given_budget_makes_the_same_passes_on_any_gpu(tiny, monkeypatch):
    model, weights = fnllm.load(tiny)
    tokens = np.ones((128, 16), np.int32)

    def config_on(gib, **options):
        platform = platforms.GPU.with_memory(gib * 2**30)
        monkeypatch.setattr(platforms, "current", lambda: platform)
        stopped = mock.patch.object(gradients, "scores", side_effect=LookupError)
        with stopped as scores, pytest.raises(LookupError):
            fnllm.logprobs(model, weights, tokens, tokens > 0, **options)
        return scores.call_args.args[0]

    assert config_on(9) != config_on(60)
    assert config_on(9, max_num_batched_tokens=2048) == config_on(60, max_num_batched_tokens=2048)
