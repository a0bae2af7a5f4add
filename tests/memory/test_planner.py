import dataclasses
import json
import re

import jax
import numpy as np
import pytest

from experiments import shapes
from fnllm import InputError, platforms
from fnllm.cache.layout import Layout
from fnllm.config.options import SizeOptions
from fnllm.core import startup
from fnllm.memory import estimate, planner, probe
from fnllm.models.checkpoint import loader
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import RmsNorm
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp
from fnllm.models.rope import Rope
from fnllm.models.spec import Model
from fnllm.scheduler import state as scheduler_state
from fnllm_kernels import Backend
from tests import engines
from tests.machines import GIB, MIB, cpu, gpu

# Weights of 0.74 GiB in bfloat16. A page is 1.5 MiB on a GPU, and 0.75 MiB on a CPU.
LAYER = Layer(Attention(16, 8, 128, Rope((1.0,) * 64)), GatedMlp(8192), RmsNorm(1e-6))
MODEL = Model("llama", 2**16, 1536, (LAYER,) * 6, True, 32768)
GPU_PAGE, CPU_PAGE = 3 * MIB // 2, 3 * MIB // 4
WINDOWED = Layout((5, 1), 8, 128, 32, windows=(512, None))


def plan(machine, **given):
    options = SizeOptions(**given)
    planner.after_loading(MODEL, options, machine)
    return planner.plan(MODEL, options, [machine])


def test_a_gpu_gives_the_arena_nine_tenths_of_what_is_left():
    made = plan(gpu())
    others = sum(made.device_bytes.values()) - made.device_bytes["arena"]
    assert (made.bound_by, made.transfer_buffer_bytes) == ("device_memory", GIB)
    assert made.device_quota_bytes == (60 * GIB - others) * 9 // 10
    assert made.pages == (made.device_quota_bytes // GPU_PAGE,)
    assert (made.dtype, made.page_size, made.max_num_seqs) == ("bfloat16", 64, 256)
    assert made.warnings == ()


@pytest.mark.parametrize(
    ("shape", "machine", "tokens"),
    [
        ("Qwen3-0.6B", gpu(), 8192),
        ("Qwen3-0.6B", gpu(device_memory=16 * GIB), 4096),
        ("Qwen3-0.6B", gpu(device_memory=6 * GIB), 2048),
        ("Qwen3-0.6B", cpu(), 256),
        ("Qwen3-30B-A3B", gpu(device_memory=100 * GIB), 4096),
        ("Qwen3-30B-A3B", gpu(), 2048),
        ("Llama-3.1-8B", gpu(), 2048),
        ("Gemma-3-1B", gpu(), 2048),
    ],
)
def test_a_small_model_with_no_window_takes_larger_steps_if_memory_is_ample(
    tmp_path, shape, machine, tokens
):
    model = loader.read_model(shapes.write_config(shape, tmp_path))
    assert planner.plan(model, SizeOptions(), [machine]).max_num_batched_tokens == tokens


@pytest.mark.parametrize(
    ("shape", "gib", "given", "sizes"),
    [
        ("Qwen3-0.6B", 18, {}, (256, 4096)),
        ("Gemma-3-1B", 6, {}, (64, 2048)),
        ("Llama-3.1-8B", 17, {}, (32, 512)),
        ("Llama-3.1-8B", 9, {"quantization": "fp8"}, (16, 512)),
        ("Llama-3.1-8B", 17, {"max_num_seqs": 100}, (100, 512)),
        ("Llama-3.1-8B", 17, {"max_num_batched_tokens": 2000}, (16, 2000)),
    ],
)
def test_a_small_gpu_gets_smaller_steps_unless_they_are_given(tmp_path, shape, gib, given, sizes):
    model = loader.read_model(shapes.write_config(shape, tmp_path))
    made = planner.plan(model, SizeOptions(**given), [gpu(device_memory=gib * GIB)])
    assert (made.max_num_seqs, made.max_num_batched_tokens) == sizes
    assert made.max_model_len > 2048 and sum(made.device_bytes.values()) < gib * GIB


def test_on_a_small_gpu_the_longest_request_leaves_half_of_the_arena_to_states(hybrid):
    made = hybrid(gpu(device_memory=17 * GIB), quantization="fp8")
    assert made.pages[-1] >= (made.units - 1) // 2 > 4 * planner.FEW_REQUESTS


@pytest.mark.parametrize(("gib", "steps"), [(60, 8), (30, 8), (18, 4), (6, 2), (3, 2)])
def test_bursts_shrink_with_the_gpu(gib, steps):
    assert startup.default_burst(MODEL, 2 * GIB, gpu(device_memory=gib * GIB).platform) == steps


@pytest.mark.parametrize("memory", [GIB // 2, 7 * GIB // 8, 3 * GIB // 2])
def test_too_little_device_memory_names_the_remedies(monkeypatch, memory):
    def message():
        try:
            return plan(gpu(device_memory=memory)).warnings[0]
        except InputError as error:
            return str(error)

    for name in probe.MEMORY_FRACTIONS:
        monkeypatch.delenv(name, raising=False)
    assert re.search("XLA_CLIENT_MEM_FRACTION=0.9 .* quantization=fp8", message())
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    assert "FRACTION" not in message()


def test_the_xla_kernels_scratch_is_planned_and_does_not_follow_the_context(tmp_path):
    model = loader.read_model(shapes.write_config("Qwen3-30B-A3B", tmp_path))

    def scratch(backend, length):
        args = model, SizeOptions(max_model_len=length), [gpu(device_memory=100 * GIB)]
        return planner.plan(*args, backend=backend).device_bytes["scratch"]

    assert scratch(Backend.XLA, 64) == scratch(Backend.XLA, 40960)
    assert scratch(Backend.XLA, 64) > scratch(Backend.PALLAS, 64) + 512 * MIB


def test_larger_steps_give_way_to_the_largest_arena_that_fits_without_them():
    most = plan(gpu(), max_num_batched_tokens=2048).device_quota_bytes * 10 // 9
    assert plan(gpu(), kv_cache_memory_bytes=most).max_num_batched_tokens == 2048
    assert plan(gpu(), kv_cache_memory_bytes=most // 2).max_num_batched_tokens == 8192


@pytest.mark.parametrize(
    ("machine", "given", "bound_by", "quota"),
    [
        (cpu(), {"max_model_len": 4096}, "cpu_default", 512 * MIB),
        (cpu(), {}, "cpu_default", 2048 * CPU_PAGE),
        (cpu(), {"max_model_len": 64, "max_num_seqs": 2}, "max_num_seqs", 8 * CPU_PAGE),
        (cpu(), {"kv_cache_memory_bytes": "9GiB"}, "kv_cache_memory_bytes", 9 * GIB),
        (gpu(device_memory="unknown"), {}, "cpu_default", 512 * GPU_PAGE),
    ],
)
def test_without_an_allocator_to_ask_the_default_is_modest(machine, given, bound_by, quota):
    made = plan(machine, **given)
    assert (made.bound_by, made.device_quota_bytes) == (bound_by, quota)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cpu_gives_at_most_a_quarter_and_lowers_an_unset_length(ranks):
    made = plan(cpu(host_available=4 * GIB, local_ranks=ranks))
    assert made.bound_by == "host_memory"
    assert 0.7 * GIB < ranks * made.device_quota_bytes <= GIB
    assert made.max_model_len == 16 * made.pages[0] < MODEL.context_length
    assert made.warnings == (
        f"max_model_len is {made.max_model_len}, since the KV cache holds no more",
    )


def test_an_integrated_gpu_stays_within_the_hosts_memory():
    made = plan(gpu(integrated=True, host_available=20 * GIB))
    assert (made.bound_by, made.host_bound_by) == ("host_memory", "host_room")
    assert 18 * GIB < made.peak_bytes - made.device_bytes["weights"] < 20 * GIB


@pytest.mark.parametrize(
    ("machine", "given", "bound_by", "quota", "pinned", "pages"),
    [
        (gpu(), None, "host_memory", 50 * GIB, 32 * GIB, 30 * GIB // GPU_PAGE),
        (gpu(pinned_limit=16 * GIB), None, "pinned_limit", 16 * GIB, 16 * GIB, 10240),
        (gpu(memlock=5 * GIB), None, "memlock", 4 * GIB, 4 * GIB, 2560),
        (gpu(), "6GiB", "host_cache_bytes", 6 * GIB, 8 * GIB, 4096),
        (gpu(memlock=8 * MIB), "8GiB", "host_cache_bytes", 8 * GIB, 8 * GIB, 5120),
        (gpu(), 0, "host_cache_bytes", 0, 0, 0),
        (cpu(), None, "device_quota", 2048 * CPU_PAGE, 0, 2048),
        (cpu(), "12GiB", "host_cache_bytes", 12 * GIB, 0, 16384),
        (cpu(), 0, "host_cache_bytes", 0, 0, 0),
    ],
)
def test_the_host_tier(machine, given, bound_by, quota, pinned, pages):
    made = plan(machine, host_cache_bytes=given)
    assert (made.host_bound_by, made.host_quota_bytes) == (bound_by, quota)
    assert (made.pinned_bytes, sum(made.host_pages), made.warnings) == (pinned, pages, ())
    assert made.host_bytes["host_tier"] == (pinned or pages * CPU_PAGE)


@pytest.mark.parametrize(
    ("machine", "given", "size"),
    [
        (gpu(), {"host_cache_bytes": "96MiB"}, 96 * MIB),
        (gpu(), {"host_cache_bytes": "3MiB"}, 16 * GPU_PAGE),
        (gpu(), {"kv_cache_memory_bytes": "2GiB"}, 1024 * MIB),
        (gpu(device_memory=8 * 1024 * MIB), {}, 256 * MIB),
        (gpu(), {"host_cache_bytes": 0}, 0),
        (cpu(), {}, 16 * CPU_PAGE),
    ],
)
def test_the_transfer_buffer_follows_the_tier_and_the_device(machine, given, size):
    assert plan(machine, **given).transfer_buffer_bytes == size


@pytest.mark.parametrize(("machine", "given"), [(gpu(pinned_limit=0), None), (gpu(), "1MiB")])
def test_a_tier_without_a_page_is_none_and_warns(machine, given):
    made = plan(machine, host_cache_bytes=given)
    assert (made.host_pages, made.pinned_bytes, made.transfer_buffer_bytes) == ((), 0, 0)
    [warning] = made.warnings
    assert re.search("no host tier.*recomputed; set host_cache_bytes", warning)


BOTH = {"kv_cache_memory_bytes": "10GiB", "host_cache_bytes": "8GiB"}


@pytest.mark.parametrize(
    ("machine", "given", "cause"),
    [
        (gpu(device_memory=GIB // 2), {}, r"weights need .* in bfloat16, .* of device memory"),
        (cpu(host_available=GIB), {}, r"weights need .* in float32, but only 1\.00 GiB of host"),
        (gpu(integrated=True, host_available=GIB // 2), {}, "weights need .* of host memory"),
        (gpu(device_memory=7 * GIB // 8), {}, r"\(0 B, bound by device_memory\) is too small"),
        (gpu(), {"kv_cache_memory_bytes": "59GiB"}, r"59\.00 GiB, but .* by device_memory"),
        (cpu(), {"kv_cache_memory_bytes": "16GiB"}, r"16\.00 GiB, but .* by host_memory"),
        (cpu(local_ranks=2), {"kv_cache_memory_bytes": "9GiB"}, "host_memory.*2 ranks share"),
        (cpu(), {"host_cache_bytes": "17GiB"}, r"host_cache_bytes is 17\.00 GiB, but"),
        (cpu(), BOTH, r"arena takes 10\.00 GiB of the same memory"),
        (gpu(integrated=True, host_available=16 * GIB), BOTH, "of the same memory"),
        (gpu(host_available=60 * GIB), {"host_cache_bytes": "33GiB"}, r"\(32\.00 GiB.*pin 64\.00"),
        (gpu(memlock=7 * GIB), {"host_cache_bytes": "5GiB"}, r"4\.00 GiB, bound by memlock"),
        (gpu(host_available=999 * GIB), {"host_cache_bytes": "65GiB"}, "LIMIT_GB raises"),
        (cpu(), {"kv_cache_memory_bytes": "3MiB", "max_model_len": 65}, "65, but .* holds 64"),
        (cpu(), {"kv_pool_ratio": (1, 1)}, "one number per pool, 1 here, not 2"),
    ],
)
def test_what_cannot_fit_is_refused(machine, given, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        plan(machine, **given)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("machine", [cpu(), gpu(), gpu(integrated=True, host_available=40 * GIB)])
@pytest.mark.parametrize("name", ["kv_cache_memory_bytes", "host_cache_bytes"])
def test_a_refusal_names_the_largest_size_that_fits(machine, name):
    with pytest.raises(InputError) as refusal:
        plan(machine, **{name: "200GiB"})
    size = int(re.search(r"only (\d+) bytes", str(refusal.value))[1])
    made = plan(machine, **{name: size})
    assert size == (made.limits | made.host_limits)[name]
    assert made.peak_bytes - made.device_bytes["weights"] <= machine.host_available
    with pytest.raises(InputError, match="bytes are free"):
        plan(machine, **{name: size + 1})


def test_a_discrete_gpus_arena_is_not_the_hosts_memory():
    assert plan(gpu(host_available=16 * GIB), **BOTH).pinned_bytes == 8 * GIB


@pytest.fixture
def windowed(monkeypatch):
    """Plans with two pools. A unit is a page of the window's layers, or five of the other's."""
    monkeypatch.setattr(planner, "arrange", lambda *_: (WINDOWED, ()))
    unit = WINDOWED.unit_bytes(np.float32)

    def with_units(units, **given):
        return plan(cpu(), kv_cache_memory_bytes=(units + 1) * unit - 1, **given)

    return with_units


def test_windows_make_room_for_longer_requests(windowed):
    # The window and a chunk touch 25 pages, however long the request.
    made = windowed(125)
    assert (made.units, made.max_model_len, made.pages) == (125, 16000, (25, 500))
    assert made.requests == {16000: 1, 4096: 1, 1024: 1, 256: 3}  # Neither pool can shrink.
    assert windowed(125, max_model_len=4096).requests == {4096: 2, 1024: 3, 256: 12}
    assert made.host_pages == (made.host_quota_bytes // (6 * WINDOWED.sheet_bytes(np.float32)),) * 2
    with pytest.raises(InputError, match="holds 16000 tokens"):
        windowed(125, max_model_len=16001)
    with pytest.raises(InputError, match="too small"):
        windowed(1)


@pytest.mark.parametrize(("ratio", "pages"), [("0.8,0.2", (800, 1000)), ((0, 3), (25, 4875))])
def test_the_pools_start_at_a_given_ratio(windowed, ratio, pages):
    assert windowed(1000, max_model_len=4096, kv_pool_ratio=ratio).pages == pages


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("9B")
    model = loader.read_model(shapes.write_config("Qwen3.5-9B", folder))
    return lambda machine, **given: planner.plan(model, SizeOptions(**given), [machine])


def test_states_share_both_tiers_as_a_typical_request_and_its_snapshot_need(hybrid):
    made = hybrid(gpu(), max_model_len=8192)
    for pages, states in made.pages, made.host_pages:
        assert pages / states == pytest.approx(2048 / 64 / 2, rel=0.01)
    assert made.requests[256] < made.units * 7 / 8
    pages, states = hybrid(gpu(), max_model_len=8192, snapshot_interval=1024).pages
    assert pages / states == pytest.approx(2048 / 64 / 3, rel=0.01)
    assert hybrid(gpu(), max_model_len=8192, snapshot_interval=1).pages[0] > made.pages[0] / 2


@pytest.mark.parametrize("available", [16 * GIB, 400 * GIB])
def test_a_default_size_leaves_states_for_several_requests_beside_the_longest(hybrid, available):
    made = hybrid(cpu(host_available=available))
    assert bool(made.warnings) == (available == 16 * GIB)
    assert made.pages[-1] >= 16


def test_the_plan_counts_a_draft_model(tiny, granite):
    model = loader.read_model(tiny)
    alone, drafting = (
        planner.plan(model, SizeOptions(draft_model=x), [gpu()]) for x in (None, granite)
    )
    assert drafting.device_bytes["weights"] > 1.9 * alone.device_bytes["weights"]
    assert (len(alone.pages), len(drafting.pages)) == (1, 2)
    assert (alone.speculative_budget, drafting.speculative_budget) == (0, 128)


def test_the_longest_request_is_found_at_every_size():
    needs = np.array([WINDOWED.units_for(x, 64) for x in range(1, 1500)])
    assert [WINDOWED.longest(x, 64, 1499) for x in range(32)] == [
        (needs <= x).sum() for x in range(32)
    ]


def test_a_plan_prints_and_converts_to_json():
    made = plan(gpu(memlock=8 * MIB))
    assert json.loads(made.to_json())["host_dropped"] == made.host_dropped
    assert made.host_dropped == {"host_cache_bytes": "unused", "memlock": "under 1 GiB"}
    assert "Host quota: 50.00 GiB, bound by host_memory" in str(made)
    assert re.search("memlock +dropped: under 1 GiB", str(made))


def test_the_defaults_are_those_of_the_pure_functions():
    shape = planner.shape_of(MODEL, SizeOptions(), probe.read())
    assert shape.dtype == loader.resolve_dtype("auto")
    assert shape.layout.page_size == platforms.current().page_size


def size_of(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def test_the_engine_allocates_its_plan(engine):
    runner, made = engines.runner(engine), engine.sizing
    assert runner.config.scheduler.pages == made.pages == (engines.PAGES,)
    assert runner.device.arena.nbytes == made.device_bytes["arena"]
    assert size_of(runner.weights) == made.device_bytes["weights"]
    state = size_of(runner.device) - runner.device.arena.nbytes
    assert state <= made.device_bytes["state"] < 1.1 * state
    state = size_of(engines.scheduler(engine).state)
    assert state <= made.host_bytes["scheduler"] < 1.3 * state


def test_the_schedulers_state_is_covered_as_pages_grow(engine):
    def size(pages):
        config = dataclasses.replace(engines.runner(engine).config.scheduler, pages=(pages,))
        return size_of(jax.eval_shape(lambda: scheduler_state.init(config)))

    pages = 2**16 + 1  # The worst case, since the hash tables have just doubled.
    assert 0.9 < (size(pages) - size(1)) / pages / estimate.page_upkeep(engines.PAGE) <= 1


def test_a_refusal_comes_before_the_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr(engines, "read", lambda *_: pytest.fail("the weights were read"))
    with pytest.raises(InputError, match=r"host_cache_bytes is 900\.00 TiB"):
        engines.make(tiny, host_cache_bytes="900TiB")


def test_the_engine_reads_memory_after_the_weights_and_warns(tiny, monkeypatch, caplog):
    read = probe.read

    def marked(loaded=0, which=None):
        return dataclasses.replace(read(loaded=loaded, which=which), process_bytes=loaded)

    monkeypatch.setattr(probe, "read", marked)
    made = engines.make(tiny, host_cache_bytes=1).sizing
    assert made.readings.process_bytes == made.device_bytes["weights"]
    assert caplog.text.count("there is no host tier") == 1
