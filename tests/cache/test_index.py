import jax
import jax.numpy as jnp
import numpy as np

from fnllm.arrays import OUT_OF_RANGE
from fnllm.cache import prefix_hash, prefix_index

N = 12
publish, find = jax.jit(prefix_index.publish), jax.jit(prefix_index.find)


def offer(table, pages, key):
    return publish(table, np.int32(pages), np.zeros((N, 4), "i"), key, np.ones((N, 4), "i"))


def keys_in_one_bucket(first=0):
    return np.int32([[5, first + i, 0, 0] for i in range(N)])


def test_a_full_bucket_turns_pages_away_until_some_are_forgotten():
    table = offer(prefix_index.empty(32, 4), range(N), keys_in_one_bucket())
    assert find(table, keys_in_one_bucket()).tolist() == [*range(8), *[OUT_OF_RANGE] * 4]
    assert table.cached.sum() == 8
    table = offer(
        prefix_index.forget(table, jnp.array([2, 6])), range(20, 32), keys_in_one_bucket(50)
    )
    assert find(table, keys_in_one_bucket(50)).tolist() == [20, 21, *[OUT_OF_RANGE] * 10]
    assert find(table, keys_in_one_bucket()).tolist()[:4] == [0, 1, OUT_OF_RANGE, 3]


def test_a_key_is_kept_once():
    same = np.ones((N, 4), "i")
    table = offer(offer(prefix_index.empty(32, 4), range(N), same), range(N, 2 * N), same)
    assert np.flatnonzero(table.cached).tolist() == [0]


def test_every_word_of_a_key_depends_on_scope_position_and_token():
    def term(salt="", position=0, token=0):
        return prefix_hash.term(
            jnp.array(prefix_hash.scope(salt)), jnp.int32(position), jnp.int32(token)
        )

    terms = np.array([term(), term(salt="x"), term(position=1), term(token=1)])
    assert len(np.unique(terms)) == terms.size
