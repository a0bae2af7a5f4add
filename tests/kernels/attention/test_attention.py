"""Paged attention against a float64 reference, and its invariance bit for bit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm.runtime.scheduler_executables import QUICK_TO_COMPILE
from fnllm_kernels import FP8, Backend, Ragged
from fnllm_kernels.attention import segments, work_items
from fnllm_kernels.attention.block_shapes import BlockShapes
from fnllm_kernels.attention.segments import KEYS, KV_SPLIT
from tests.kernels.sequences import LAYER, Sequences, attention
from tests.marks import for_pallas, slow

pytestmark = pytest.mark.usefixtures("faithful_interpreter")

plan = jax.jit(work_items.plan, static_argnums=(1, 2, 3, 4, 5), compiler_options=QUICK_TO_COMPILE)


def planned(first, size, tokens, window=None):
    batch = Ragged(*np.array([range(len(first)), first, size], np.int32))
    tables = plan(batch, tokens, 4, 8, window, BlockShapes(at_once=264))[:2]
    items, merges = (np.asarray(table)[: table[0, -1], :-1].T for table in tables)
    return work_items.Items(*items), work_items.Merges(*merges)


@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "page_size"),
    [
        (1, 2, 64, 64),
        for_pallas(2, 2, 128, 64),
        (3, 1, 64, 16),
        for_pallas(4, 1, 256, 64),
        for_pallas(5, 1, 128, 32),
        for_pallas(6, 1, 64, 128),
        (7, 1, 128, 192),
        for_pallas(8, 1, 256, 16),
        for_pallas(16, 1, 128, 64),
    ],
)
def test_mixed_batch_matches_reference(backend, group, kv_heads, head_dim, page_size):
    sequences = Sequences((75, KV_SPLIT + 2, 1, 64), group, kv_heads, head_dim, page_size)
    runs = [(0, 0, 0), (3, 63, 1), (0, 52, 23), (2, 9, 0), (1, KV_SPLIT - 1, 3), (2, 0, 1)]
    sequences.check([*runs, (1, 0, 0)], backend, tokens=32)


def test_long_decode_matches_reference(backend):
    length = 9 * KV_SPLIT + 70
    Sequences((length,)).check([(0, length - 1, 1)], backend)


def test_scores_far_apart_match_reference(backend):
    sequences = Sequences((2 * KV_SPLIT + 1,))
    sequences.q[0] *= 64
    sequences.check([(0, 2 * KV_SPLIT, 1)], backend)


def test_empty_batch_has_no_work_and_returns(backend):
    items, merges = planned(first=[0, 3], size=[0, 0], tokens=8)
    assert len(items.row) == len(merges.token) == 0
    assert len(Sequences((5,)).attend([(0, 0, 0), (0, 3, 0)], backend, tokens=8)) == 2


@pytest.mark.parametrize(("group", "head_dim"), [(2, 128), for_pallas(7, 64)])
def test_chunks_do_not_change_bits(backend, group, head_dim):
    """On Hopper the whole is merged by the first kernel, and the chunks by the second."""
    first, tokens = 2 * KV_SPLIT - 11, work_items.LONGEST_SPLIT_RUN + 1
    sequences = Sequences((first + tokens,), group, head_dim=head_dim)
    [whole] = sequences.attend([(0, first, tokens)], backend)
    assert not planned([first], [tokens], tokens)[0].stride.any()
    for skipped, size in [(0, 1), (1, 12), (10, 1), (11, 1), (tokens - 2, 2)]:
        assert planned([first + skipped], [size], tokens)[0].stride.all()
        [chunk] = sequences.attend([(0, first + skipped, size)], backend, tokens=tokens)
        np.testing.assert_array_equal(chunk, whole[skipped : skipped + size])
    assert np.isfinite(whole).all()


@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "page_size", "window", "kv_dtype"),
    [
        (4, 2, 128, 64, None, jnp.bfloat16),
        (7, 1, 64, 16, 70, jnp.bfloat16),
        (3, 1, 64, 64, None, jnp.bfloat16),
        (16, 1, 256, 128, None, jnp.bfloat16),
        (2, 2, 128, 64, None, FP8),
        (3, 1, 64, 32, 300, FP8),
        (12, 1, 256, 64, None, FP8),
    ],
)
def test_a_plan_for_decoding_changes_no_bit(
    backend, group, kv_heads, head_dim, page_size, window, kv_dtype
):
    """The last run is too long to split, and makes a step whose blocks have fewer stages."""
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        pytest.skip("it has one kind of plan")
    lengths = 75, KV_SPLIT + 2, 1, 170
    sequences = Sequences(lengths, group, kv_heads, head_dim, page_size, window, kv_dtype=kv_dtype)
    runs = [(0, 70, 5), (2, 9, 0), (1, KV_SPLIT + 1, 1), (2, 0, 1)]
    steps = [runs, [*runs, (3, 100, work_items.LONGEST_SPLIT_RUN + 1)]]
    for step in steps if backend is Backend.PALLAS or group == 4 else steps[:1]:
        both = sequences.check(step, backend, decoding=True), sequences.attend(step, backend)
        np.testing.assert_array_equal(*map(np.concatenate, both))


@pytest.mark.parametrize(
    ("head_dim", "window"), [for_pallas(64, None), for_pallas(128, None), (256, 70)]
)
def test_fp8_matches_reference_with_the_same_bits_in_any_chunk(backend, head_dim, window):
    narrow = Sequences((150, KV_SPLIT + 9), 4, 1, head_dim, window=window, kv_dtype=FP8)
    runs = [(0, 120, 20), (1, KV_SPLIT + 8, 1)]
    whole = narrow.check(runs, backend)
    np.testing.assert_array_equal(narrow.attend([(0, 127, 2)], backend, 21)[0], whole[0][7:9])
    # The Pallas kernel's weights are float16, and finer.
    if backend in (Backend.PORTABLE, Backend.NATIVE):
        wide = dataclasses.replace(narrow, kv_dtype=jnp.bfloat16)
        wide.kv = [x.astype(jnp.bfloat16) for x in narrow.kv]
        np.testing.assert_array_equal(*map(np.concatenate, (whole, wide.attend(runs, backend))))


def test_a_query_too_large_for_float16_stays_finite_with_fp8(backend):
    sequences = Sequences((9,), kv_dtype=FP8)
    sequences.q[0][..., 0] = 1e6
    assert np.isfinite(sequences.attend([(0, 8, 1)], backend)).all()


def test_neighbours_and_shapes_do_not_change_bits(backend):
    sequences = Sequences((KV_SPLIT + 40, 30, 100), kv_heads=2)
    run = 0, KV_SPLIT + 39, 1
    [alone] = sequences.attend([run], backend)
    crowd = [(1, 0, 21), (2, 0, 0), run, (2, 97, 3)]
    among = sequences.attend(crowd, backend, tokens=40, spare_pages=5)[2]
    np.testing.assert_array_equal(among, alone)
    assert np.isfinite(alone).all()


@pytest.mark.parametrize(
    ("window", "group", "kv_heads", "head_dim", "page_size"),
    [
        (1, 1, 2, 64, 64),
        (5, 7, 1, 64, 16),
        for_pallas(40, 2, 1, 128, 128),
        for_pallas(512, 4, 1, 256, 64),
    ],
)
def test_a_window_matches_reference(backend, window, group, kv_heads, head_dim, page_size):
    """The runs start a sequence, outgrow the window, and carry its start over a segment's edge."""
    lengths = 3, window + 7, KV_SPLIT + window + 3, 700
    sequences = Sequences(lengths, group, kv_heads, head_dim, page_size, window)
    sequences.q = [q / 8 for q in sequences.q]  # A flat softmax shows one key too many or too few.
    runs = [(0, 0, 3), (1, window - 1, 8), (3, 699, 1), (0, 900, 0), (2, lengths[2] - 19, 19)]
    sequences.check(runs, backend, tokens=32)


def test_a_window_beyond_the_sequence_changes_no_bit(backend):
    run = 0, KV_SPLIT - 2, 5
    full, windowed = (Sequences((KV_SPLIT + 3,), window=x) for x in (None, 2**31 - 1))
    np.testing.assert_array_equal(windowed.attend([run], backend), full.attend([run], backend))


@pytest.mark.parametrize(
    ("window", "group", "head_dim", "page_size"),
    [(13, 2, 128, 32), for_pallas(512, 4, 256, 64)],
)
def test_chunks_do_not_change_bits_in_a_window(backend, window, group, head_dim, page_size):
    """From the 12th token on, the window has left a segment that its block still visits."""
    first, tokens = 2 * KV_SPLIT + window - 12, work_items.LONGEST_SPLIT_RUN + 1
    sequences = Sequences((first + tokens,), group, 1, head_dim, page_size, window)
    [whole] = sequences.attend([(0, first, tokens)], backend)
    assert not planned([first], [tokens], tokens, window)[0].stride.any()
    assert planned([first + 1], [18], tokens, window)[0].stride.all()
    for skipped, size in [(1, 18), (10, 1), (11, 1)]:
        [chunk] = sequences.attend([(0, first + skipped, size)], backend, tokens=tokens)
        np.testing.assert_array_equal(chunk, whole[skipped : skipped + size])
    assert np.isfinite(whole).all()


def test_a_window_of_several_segments_among_neighbours(backend):
    length = 4 * KV_SPLIT + 9
    sequences = Sequences((length, 30), window=KV_SPLIT + 100)
    run = 0, length - 1, 1
    [alone] = sequences.check([run], backend)
    among = sequences.attend([(1, 0, 21), run], backend, tokens=40, spare_pages=5)[1]
    np.testing.assert_array_equal(among, alone)


def test_an_empty_window_is_refused():
    with pytest.raises(ValueError, match="at least the token itself"):
        Sequences((1,), window=0).attend([(0, 0, 1)], Backend.PORTABLE)


@pytest.mark.parametrize(
    "options",
    [slow({"reach": 9}), slow({"seen": (131, 1, 64)}), {"seen": (131, 1, 64), "reach": 70}],
    ids=["bias", "lengths", "both"],
)
def test_a_bias_and_fixed_lengths_match_reference_in_any_chunk(options):
    """With lengths, the runs lie before, across and beyond the last key."""
    sequences = Sequences((150, 30, 100), group=3, kv_heads=2, page_size=16, **options)
    sequences.q = [q / 8 for q in sequences.q]  # A flat softmax shows one key too many or too few.
    runs = [(2, 0, 7), (1, 3, 0), (0, 120, 21), (1, 28, 2)]
    with jax.default_device(jax.devices("cpu")[0]):
        whole = sequences.check(runs, Backend.PORTABLE, tokens=32)[2]
        for skipped, size in (1, 6), (11, 1):
            [chunk] = sequences.attend([(0, 120 + skipped, size)], Backend.PORTABLE, 8, 5)
            np.testing.assert_array_equal(chunk, whole[skipped : skipped + size])


def test_lengths_are_refused_with_a_window():
    with pytest.raises(ValueError, match="cannot have a window"):
        Sequences((1,), seen=(1,), window=4).attend([(0, 0, 1)], Backend.PORTABLE)


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "window"), [(4, 128, None), (4, 128, 1000), (1, 256, 512)]
)
def test_a_full_step_has_the_bits_of_its_runs_alone(backend, kv_heads, head_dim, window):
    if backend is not Backend.PALLAS:
        pytest.skip("fills a GPU, which takes too long on a CPU")
    lengths = (3000, 5000, *range(40, 2500, 41))
    sequences = Sequences(lengths, kv_heads=kv_heads, head_dim=head_dim, window=window)
    runs = [(0, 0, 3000), *((row, n - 1, 1) for row, n in enumerate(lengths) if row)]
    prompt, *decodes = sequences.attend(runs, backend, tokens=4096)
    expected = [*decodes[::12], prompt[1500:1501], prompt[2999:]]
    for run, out in zip([*runs[1::12], (0, 1500, 1), (0, 2999, 1)], expected, strict=True):
        np.testing.assert_array_equal(sequences.attend([run], backend)[0], out)
    turned = sequences.attend(runs[1:], backend, decoding=True)
    np.testing.assert_array_equal(*map(np.concatenate, (turned, decodes)))
    assert np.isfinite(prompt).all()


def test_sheets_beyond_32_bit_offsets(backend):
    if backend is not Backend.PALLAS:
        pytest.skip("takes 9 GB")
    sequences, run = Sequences((200,), kv_heads=8, head_dim=128), (0, 199, 1)
    arena, tables = sequences.pages([run], spare_pages=0)
    skipped = 2**32 // arena[0].size
    arena = jnp.pad(arena, [(skipped, 0)] + [(0, 0)] * 4)
    batch = Ragged(*np.array([run], np.int32).T)
    out = attention(sequences.q[0][-1:], arena, np.int32(LAYER), tables + skipped, batch, backend)
    np.testing.assert_array_equal(np.asarray(out, np.float32), sequences.attend([run], backend)[0])


def count_segments(length):
    return int(segments.holding(length - 1)) + 1


def test_segments_are_whole_tiles_that_grow_to_spans():
    starts = np.asarray(segments.start_of(np.arange(20, dtype=np.int32)))
    lengths, positions = np.diff(starts), np.arange(starts[-1], dtype=np.int32)
    assert starts[0] == 0 and lengths[-1] == KV_SPLIT
    assert (np.diff(lengths) >= 0).all() and not (lengths % KEYS).any()
    assert set(positions[::KV_SPLIT]) <= set(starts)
    np.testing.assert_array_equal(segments.holding(positions), np.repeat(np.arange(19), lengths))


def test_plan_spreads_a_lone_short_decode_by_segments():
    items, merges = planned(first=[KV_SPLIT - 1], size=[1], tokens=8)
    assert len(items.row) == merges.segments.item() == count_segments(KV_SPLIT) > 1


def test_plan_splits_a_long_decode_but_no_prompt():
    items, merges = planned(first=[0, 16 * KV_SPLIT], size=[2 * KV_SPLIT, 1], tokens=2048)
    assert not items.stride[items.row == 0].any()
    assert np.sum(items.row == 1) > 1
    assert merges.token.tolist() == [2 * KV_SPLIT]
    assert merges.segments.tolist() == [count_segments(16 * KV_SPLIT + 1)]


def test_plan_follows_the_window_and_not_the_context():
    size = [500, *[1] * 11]
    near, far = (planned(at + 50 * np.arange(12), size, 1024, window=600) for at in (2**10, 2**20))
    np.testing.assert_array_equal(far[0].stop - far[0].start, near[0].stop - near[0].start)
    assert (far[0].stop - far[0].start < 600 + far[0].size).all()
    np.testing.assert_array_equal(far[1], near[1])


@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("seed", range(8))
def test_plan_gives_each_token_its_keys_once(seed, window):
    rng = np.random.default_rng(seed)
    first, size = rng.lognormal(7, 2, 12).astype(int), rng.choice([0, 1, 1, 3, 40, 80], 12)
    items, merges = planned(first, size, tokens=1024, window=window)
    ranges = [[] for _ in range(size.sum())]
    for item in map(work_items.Items._make, np.transpose(items)):
        for token_ranges in ranges[item.token : item.token + item.size]:
            token_ranges.append((item.start, item.stop))
    positions = np.concatenate([np.arange(n) + at for at, n in zip(first, size, strict=True)])
    earliest = np.repeat(np.maximum(0, first + 1 - window) if window else 0 * first, size)
    for token, position in enumerate(positions):
        starts, stops = zip(*sorted(ranges[token]), strict=True)
        assert starts[1:] == stops[:-1] and stops[-1] > position
        assert earliest[token] <= starts[0] <= (max(0, position + 1 - window) if window else 0)
        assert (token in merges.token) == (len(starts) > 1)
    slots = [
        merge.slot + segment * merge.stride
        for merge in map(work_items.Merges._make, np.transpose(merges))
        for segment in range(merge.segments)
    ]
    assert len(set(slots)) == len(slots)
    written = [
        item.slot + place + segment * item.stride
        for item in map(work_items.Items._make, np.transpose(items))
        for place in range(item.size if item.stride else 0)
        for segment in range(*segments.between(item.start, item.stop))
    ]
    assert sorted(written) == sorted(slots)


def test_plan_stops_splitting_when_the_scratch_is_full():
    length = segments.SLOTS // 8 * KV_SPLIT
    items, merges = planned(first=[length - 3] * 4, size=[3] * 4, tokens=16)
    assert merges.token.tolist() == list(range(6))
    assert (merges.slot + (merges.segments - 1) * merges.stride).max() < segments.SLOTS
    assert np.bincount(items.row, items.stop - items.start).tolist() == [length] * 4


def lower(tokens, heads, kv_heads, head_dim, page_size, dtype=jnp.bfloat16, window=None, **options):
    q = jax.ShapeDtypeStruct((tokens, heads, head_dim), jnp.bfloat16 if dtype == FP8 else dtype)
    arena = jax.ShapeDtypeStruct((7000 * 32, 2, kv_heads, page_size, head_dim), dtype)
    batch = Ragged(*np.zeros((3, min(tokens, 256)), np.int32))
    tables = np.zeros((256, 512), np.int32)
    traced = attention.trace(
        q, arena, np.int32(0), tables, batch, Backend.PALLAS, window, **options
    )
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("shape", [(8192, 32, 8, 128, 64), (1, 9, 3, 64, 16), (64, 8, 1, 256, 128)])
def test_lowers_for_cuda_to_two_launches(shape):
    assert lower(*shape).count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    "shape", [(64, 28, 4, 128, 64), (8, 16, 1, 256, 16, jnp.bfloat16, 512), (8, 3, 3, 64, 64, FP8)]
)
def test_a_plan_for_decoding_lowers_for_cuda_to_two_launches(shape):
    assert lower(*shape, decoding=True).count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize("shape", [(256, 16, 8, 128, 64), (64, 3, 3, 64, 16, FP8)])
def test_shared_prefixes_lower_for_cuda_to_a_third_launch(shape):
    ids = np.zeros((256, 512), np.int32)
    assert lower(*shape, decoding=True, page_ids=ids).count("custom_call @mosaic_gpu") == 3


def test_a_window_lowers_for_cuda_to_two_launches():
    assert lower(2048, 4, 1, 256, 64, window=512).count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((8, 32, 8, 72, 64), "head size"),
        ((8, 32, 8, 528, 64), "head size"),
        ((8, 32, 8, 128, 48), "page size"),
        ((8, 12, 8, 128, 64), "query heads"),
        ((8, 32, 8, 128, 64, jnp.float32), "bfloat16"),
    ],
)
def test_pallas_refuses_what_it_cannot_do(shape, message):
    with pytest.raises(ValueError, match=message):
        lower(*shape)
