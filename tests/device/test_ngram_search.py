"""The sample history and the search of it, against the same rules in plain Python."""

import functools
from types import SimpleNamespace

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from fnllm.arrays import OUT_OF_RANGE
from fnllm.device import ngram_search, sample_history
from fnllm.device.ngram_search import LONGEST_MATCH, UNSEEN_VOTES, Matches
from fnllm.scheduler.events import Arrival, encode_arrivals
from fnllm.scheduler.plan import NO_TOKEN
from tests.engines import greedy

ROWS, LENGTH, DRAFTS, WINDOW = 6, 24, 3, 10
add_requests, append = jax.jit(sample_history.add_requests), jax.jit(sample_history.append)


def arrival(row, prompt, **more):
    return Arrival(row, prompt, greedy(), LENGTH, **more)


def encoded(new):
    return sample_history.with_prompt_keys(encode_arrivals(new, [], ROWS, 2 * ROWS), new)


def related(history, row):
    samples, indices = jax.device_get((history.samples, history.related))
    found = (x for x in indices[row] if x != OUT_OF_RANGE)
    return sorted(samples.tokens[x, : samples.length[x]].tolist() for x in found)


REQUEST = st.tuples(st.sampled_from([(1,), (1, 2)]), st.sampled_from("ab"), st.integers(0, 4))


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.dictionaries(st.integers(0, ROWS - 1), REQUEST), max_size=6))
def test_a_row_reads_the_kept_samples_of_its_prompt_and_salt_and_no_others(script):
    size, kept, in_row, lengths = 5, [], {}, np.zeros(ROWS, np.int32)
    history = sample_history.init(size, ROWS, LENGTH)
    for step, event in enumerate(script):
        new = [
            arrival(row, prompt, cache_salt=salt, whole_pages=kind == 0, adapter_digest=str(kind))
            for row, (prompt, salt, kind) in event.items()
        ]
        for x in new:
            in_row[x.row] = SimpleNamespace(key=(x.prompt, x.cache_salt), tokens=list(x.prompt))
            lengths[x.row] = len(x.prompt)
            kept = kept if x.whole_pages else [*kept, in_row[x.row]][-size:]
        tokens = np.full((2, ROWS), NO_TOKEN, np.int32)
        for row, sample in in_row.items():
            sample.tokens += (sampled := [10 * step + row] * ((step + row) % 3))
            tokens[: len(sampled), row] = sampled
        history = append(add_requests(history, encoded(new)), np.arange(ROWS), lengths, tokens)
        lengths = lengths + (tokens != NO_TOKEN).sum(axis=0, dtype=np.int32)
        for row, own in in_row.items():
            others = [x.tokens for x in kept if x.key == own.key and x is not own]
            assert related(history, row) == sorted(others) * any(x is own for x in kept)


def test_a_large_group_does_not_hide_the_latest_finished_samples(monkeypatch):
    monkeypatch.setattr(sample_history, "MOST_RELATED", 2)
    history = sample_history.init(16, ROWS, LENGTH)
    for start in 10, 20, 30:
        group = [arrival(row, [1, start + row], given_output=1) for row in range(ROWS)]
        history = add_requests(history, encoded(group))
    assert related(history, ROWS - 1) == [[1, 24], [1, 25], [1, 30], [1, 31]]


def test_an_embedding_is_no_sample():
    mean = Arrival(1, [1, 7, 8], greedy(), limit=4, given_output=2)
    history = add_requests(sample_history.init(5, ROWS, LENGTH), encoded([arrival(0, [1]), mean]))
    assert related(history, 0) == [] and history.oldest == 1


def test_a_key_covers_the_source_of_an_encoder():
    new = [arrival(0, [1], source=[2]), arrival(1, [1], source=[3]), arrival(2, [2, 1])]
    assert len(np.unique(encoded(new).prompt_key[:3], axis=0)) == 3


def best_match(own, text, first, window):
    """The size of the longest match, and the position after it."""

    def size(after):
        sizes = range(min(LONGEST_MATCH, len(own), after - start) + 1)
        return max(n for n in sizes if text[after - n : after] == own[len(own) - n :])

    start = max(min(len(own) + window // 2, len(text)) - window, 0)
    places = range(max(first, start + 1), min(len(text), start + window + 1))
    nearest_first = sorted(places, key=lambda x: (abs(x - len(own)), -x))
    return max(((size(x), x) for x in nearest_first), key=lambda x: x[0], default=(0, 0))


@pytest.fixture(scope="module")
def find_matches():
    def find(tokens, length, prompt_length):
        rows = SimpleNamespace(tokens=tokens, length=length, prompt_length=prompt_length)
        samples = sample_history.Samples(tokens, length, None)
        others = jax.numpy.array([[1, 2, OUT_OF_RANGE]])
        device = SimpleNamespace(
            sequences=rows, history=SimpleNamespace(samples=samples, related=others)
        )
        return ngram_search.find_matches(device, 0, DRAFTS)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram_search, "RELATED_WINDOW", WINDOW)
        yield jax.jit(find)


@pytest.mark.parametrize("seed", range(4))
def test_a_match_is_the_longest_and_then_the_nearest(find_matches, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        tokens, first = rng.integers(0, 2 + seed, (3, LENGTH), np.int32), rng.integers(1, 5)
        length = rng.integers(first, LENGTH + 1, 3, np.int32)
        found = jax.device_get(find_matches(tokens, length, np.full(3, first, np.int32)))
        own, *others = (x[:n].tolist() for x, n in zip(tokens, length, strict=True))
        size, after = best_match(own, own, 0, LENGTH)
        expected = [(size, own[after:] * DRAFTS)]
        for text in others:
            size, after = best_match(own, text, first, WINDOW)
            expected.append((size, text[after:] + [NO_TOKEN] * DRAFTS))
        assert found.size.tolist() == [*(size for size, _ in expected), 0]
        for following, (size, text) in zip(found.following, expected, strict=False):
            assert not size or following.tolist() == text[:DRAFTS]


def test_matches_that_agree_outvote_a_longer_one_until_they_part():
    following = np.array([[9, 9, 9], [5, 6, NO_TOKEN], [5, 6, 7], [5, 8, 7], [9, 9, 9]])
    vote = functools.partial(jax.jit(ngram_search.vote), shortest=2)
    tokens, chance = vote(Matches(np.array([4, 3, 3, 2, 1]), following))
    assert tokens.tolist() == [5, 6, 7]
    in_favour, cast = np.array([[9 + 9 + 4, 16 + 16, 25], [16 + 9 + 9 + 4, 16 + 16 + 9, 25]])
    np.testing.assert_allclose(chance, np.cumprod(in_favour / (cast + UNSEEN_VOTES)), rtol=1e-6)
    assert not vote(Matches(np.array([1, 0, 1, 0, 1]), following))[1].any()
