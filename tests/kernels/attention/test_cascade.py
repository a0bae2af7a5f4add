"""Runs that share pages read them together, and get the bits that they get apart."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.runtime.scheduler_executables import QUICK_TO_COMPILE
from fnllm_kernels import FP8, Backend, Ragged
from fnllm_kernels.attention import cascade, segments
from fnllm_kernels.attention.block_shapes import BlockShapes
from fnllm_kernels.attention.work_items import Items, Merges
from tests.kernels.sequences import CAP_AND_SINKS, Sequences
from tests.marks import for_pallas

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

PAGE, WIDTH, RUNS, TOKENS, GROUP = 64, 160, 40, 512, 4
SLOTS = 4 * segments.SLOTS
OWN = BlockShapes(at_once=264, rows=8)
plan = jax.jit(cascade.plan, static_argnums=range(2, 8), compiler_options=QUICK_TO_COMPILE)


def forest(forks):
    """Page tables in which a row has the first so many keys' pages of another."""
    tables = np.random.default_rng(0).permutation(RUNS * WIDTH).reshape(RUNS, WIDTH)
    for child, parent, keys in forks:
        tables[child, : keys // PAGE] = tables[parent, : keys // PAGE]
    return tables.astype(np.int32)


def planned(tables, first, size, kv_heads=264, slots=SLOTS):
    """With so many KV heads, a saving of one long segment pays."""
    batch = Ragged(*np.int32(np.broadcast_arrays(np.arange(RUNS), first, size)))
    shapes = OWN._replace(slots=slots), BlockShapes(at_once=264, slots=slots)
    return jax.device_get(plan(batch, tables, PAGE, TOKENS, GROUP, kv_heads, *shapes))


def real_rows(table):
    return table[: table[0, -1], :-1].tolist()


def keys_read(items):
    return sum(x.stop - x.start for x in map(Items._make, real_rows(items)))


def pages_seen(work, tables):
    """Follows a plan as the kernels do. By token: the pages of its result, in merging order."""
    seen, means, masses = {}, {}, {}
    edges = segments.start_of(np.arange(32, dtype=np.int32)).tolist()

    def resumed(item, token, index):
        for slot in item.open_slot, item.open_slot + item.open_stride:
            assert item.size == 1 and means[slot][0] == token
            assert masses[slot - item.open_place, item.open_place] == (token, index)
        return means[slot][1]

    launches = (*work.shared[:2], True), (work.items, range(TOKENS), False)
    for items, queries, is_prefix in launches:
        for item in map(Items._make, real_rows(items)):
            pages = tables[item.row, : -(-item.stop // PAGE)].tolist()
            for place in range(item.size):
                token = int(queries[item.token + place])
                if not item.stride:
                    assert item.start == 0 and token not in seen
                    seen[token] = pages
                for index, (start, stop) in enumerate(itertools.pairwise(edges)):
                    if not (item.stride and item.start < stop and start < item.stop):
                        continue
                    own = pages[max(start, item.start) // PAGE : stop // PAGE]
                    if start < item.start:
                        own = resumed(item, token, index) + own
                    for half in range(2 if is_prefix and item.stop < stop else 1):
                        slot = item.slot + (index + half) * item.stride
                        assert slot + place not in means and slot >= 0
                        means[slot + place], masses[slot, place] = (token, own), (token, index)
    for fields in real_rows(work.merges):
        parts = Merges(*fields[:5]), Merges(*fields[5:])
        slots = [(x.slot + i * x.stride, x.place) for x in parts for i in range(x.segments)]
        token = parts[1].token
        assert token not in seen
        seen[token] = []
        for index, (slot, place) in enumerate(slots):
            assert masses[slot - place, place] == (token, index) and means[slot][0] == token
            seen[token] += means[slot][1]
    return seen, max(means, default=0)


@pytest.mark.parametrize(("kv_heads", "slots"), [(264, SLOTS), (8, 900)])
def test_every_token_merges_its_own_pages_in_order(kv_heads, slots):
    shared_keys = 0
    for seed in range(25):
        rng = np.random.default_rng(seed)
        rows, lengths = rng.permutation(RUNS), rng.choice([0, 200, 700, 1536, 4100, 9000], RUNS)
        forks = [(rows[i], rng.choice(rows[:i][:5]), lengths[i]) for i in range(1, RUNS)]
        first = rng.integers(0, 600, RUNS) + rng.choice([0, 1000, 9100, 9100], RUNS)
        tables, size = forest(forks), rng.choice([0, 1, 1, 1, 1, 3, 15, 40], RUNS)
        work = planned(tables, first, size, kv_heads, slots)
        seen, last_slot = pages_seen(work, tables)
        assert sorted(seen) == list(range(size.sum())) and last_slot < slots
        for token, row in enumerate(np.repeat(np.arange(RUNS), size)):
            position = first[row] + token - size[:row].sum()
            assert len(seen[token]) > position // PAGE
            assert seen[token] == tables[row, : len(seen[token])].tolist()
        shared_keys += keys_read(work.shared.items)
    assert shared_keys > 0


def test_interleaved_samples_under_one_system_prompt_read_each_prompt_once():
    forks = [(row, 0, 512) if row < 5 else (row, row % 5, 2048 + 70) for row in range(1, RUNS)]
    work = planned(forest(forks), first=2700, size=1)
    assert keys_read(work.shared.items) == 5 * (2048 + 64)
    assert keys_read(work.items) == RUNS * (2701 - 2048 - 64)


def test_a_group_with_drafts_shares_whole_segments():
    tables = forest([(row, 0, 2000) for row in range(1, RUNS)])
    stops = [
        max(Items(*x).stop for x in real_rows(planned(tables, 2100, size).shared.items))
        for size in (1, 1 + (np.arange(RUNS) == 3))
    ]
    assert stops == [1984, 1536]


def test_a_group_goes_on_without_the_members_that_have_ended():
    size = np.arange(RUNS) % 5 > 2
    work = planned(forest([(row, 0, 4096) for row in range(1, RUNS)]), 4100, size)
    assert keys_read(work.shared.items) == 4096
    assert {Items(*x).size for x in real_rows(work.shared.items)} == {16}


def test_a_saving_too_small_for_a_launch_is_not_taken():
    tables = forest([(row, 0, 128) for row in range(1, RUNS)])
    assert not real_rows(planned(tables, 200, 1, kv_heads=8).shared.items)
    assert real_rows(planned(tables, 200, 1).shared.items)


def prefixes(sequences, runs, decoding=True):
    """The keys that each member of a group shares."""
    batch, (arena, tables) = Ragged(*np.int32(runs).T), sequences.pages(runs, 0)
    sizes = sequences.page_size, sequences.group, sequences.kv_heads
    shape = cascade.shared_blocks(batch.size.sum(), sequences.group, arena)
    groups = cascade.find_groups(batch, tables, *sizes, shape, decoding)
    return sorted(groups.prefix[groups.prefix > 0].tolist())


@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "page_size", "options", "decoding"),
    [
        (16, 1, 64, 64, {}, True),
        for_pallas(2, 2, 128, 64, {}, True),
        for_pallas(7, 1, 128, 16, {}, False),
        for_pallas(4, 2, 128, 64, {"kv_dtype": FP8, **CAP_AND_SINKS}, True),
        for_pallas(3, 1, 256, 128, {"kv_dtype": FP8}, False),
        for_pallas(
            9, 1, 208, 64, {"dtype": jnp.float16, "kv_dtype": jnp.float16, "reach": 70}, True
        ),
    ],
)
def test_sharing_pages_changes_no_bit(
    backend, monkeypatch, group, kv_heads, head_dim, page_size, options, decoding
):
    """Two groups, with drafts, a member that has ended, and a stranger between them.

    In the decode layout, the second group's prefix ends within a segment.
    """
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("it reads each run's pages apart")
    if backend is Backend.INTERPRET and "reach" in options:
        pytest.skip("takes too long in the interpreter")
    # So few blocks fill this GPU that a small saving pays. No other test traces these sizes.
    usual = cascade.shared_blocks
    monkeypatch.setattr(cascade, "shared_blocks", lambda *x: usual(*x)._replace(at_once=kv_heads))
    forks = (2, 0, 260), (4, 0, 256), (6, 0, 300), (5, 1, 200), (7, 0, 256)
    lengths = 310, 210, 400, 20, 258, 201, 301, 270
    shared = Sequences(lengths, group, kv_heads, head_dim, page_size, forks=forks, **options)
    apart = dataclasses.replace(shared, forks=())
    apart.kv = shared.kv
    sizes = 1, 1, 3, 1, 2, 1, 1, 0
    runs = [(row, lengths[row] - size, size) for row, size in enumerate(sizes)]
    assert prefixes(shared, runs, decoding) == [192 if decoding else 128] * 2 + [256] * 4
    found = shared.check(runs, backend, tokens=16, decoding=decoding)
    np.testing.assert_array_equal(*map(np.concatenate, (found, apart.attend(runs, backend))))
    # Now each run has its own copies, and only their ids are shared.
    ids = shared.pages(runs, 0)[1]
    from_copies = apart.attend(runs, backend, tokens=16, decoding=decoding, page_ids=ids)
    np.testing.assert_array_equal(*map(np.concatenate, (found, from_copies)))


@pytest.mark.parametrize(
    ("prompts", "samples", "keys"), [(1, 256, 4096), (32, 8, 1984), (9, 7, 1300)]
)
def test_a_full_step_has_the_bits_of_pages_that_are_not_shared(backend, prompts, samples, keys):
    if backend is not Backend.PALLAS:
        pytest.skip("fills a GPU, which takes too long on a CPU")
    lengths = tuple(keys + 1 + 37 * row % 600 for row in range(prompts * samples))
    forks = tuple((row, row % prompts, keys) for row in range(prompts, len(lengths)))
    shared = Sequences(lengths, group=2, kv_heads=4, forks=forks)
    runs = [(row, n - 1, int(row % 9 != 4)) for row, n in enumerate(lengths)] + [(0, 0, 0)] * 2
    assert len(prefixes(shared, runs)) > len(lengths) // 2
    found = shared.attend(runs, backend, decoding=True)
    shared.forks = ()
    expected = shared.attend(runs, backend, decoding=True)
    np.testing.assert_array_equal(*map(np.concatenate, (found, expected)))
    assert np.isfinite(np.concatenate(found)).all()
