"""The persistent kernel against the separate ones, through a model's loop over layers."""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm_kernels as kernels
from experiments.benchmark.end_to_end.quantized import MXFP4
from experiments.shapes import SHAPES
from fnllm.models import kv_layout, persistent, rope, transformer
from fnllm.models.checkpoint import loader
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.weight_formats import FORMATS, is_quantized, named
from fnllm.models.weights import dummy_weights, weight_shapes
from fnllm_kernels import FP8, Backend, Ragged
from tests import checkpoints
from tests.kernels.arrays import assert_same_bits, lower_for_cuda, normal
from tests.marks import needs_hopper

TWO_LAYERS = {"num_hidden_layers": 2}
SMALL = {
    "dense": checkpoints.CONFIG | TWO_LAYERS,
    "biases": checkpoints.CONFIG | TWO_LAYERS | {"model_type": "qwen2", "intermediate_size": 1088},
    "windows": checkpoints.GEMMA,
    "experts": checkpoints.QWEN3_MOE | {"mlp_only_layers": []},
}
REAL = {
    name: SHAPES[name] | {"vocab_size": 256, "num_hidden_layers": 3}
    for name in ("Qwen3-0.6B", "Llama-3.2-1B", "Qwen2.5-7B", "Qwen3-30B-A3B", "Gemma-3-1B")
}
LLAMA, FEW = REAL["Llama-3.2-1B"], {"vocab_size": 256} | TWO_LAYERS
UNUSUAL = {
    "half_rotary": LLAMA | {"model_type": "phi3", "partial_rotary_factor": 0.5, "pad_token_id": 0},
    "biases_no_gqa": LLAMA | {"num_key_value_heads": 32, "attention_bias": True, "mlp_bias": True},
    "shared_expert": SHAPES["Granite-4.0-H-Tiny"] | FEW | {"layer_types": ["attention"] * 2},
    "wide_group": REAL["Gemma-3-1B"] | {"num_attention_heads": 16},
    "odd_group": SHAPES["SmolLM2-135M"] | FEW,
}
GPT_OSS = SHAPES["gpt-oss-20b"] | MXFP4 | {"vocab_size": 256, "num_hidden_layers": 4}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
QUANTIZED = {
    "gpt-oss-20b": GPT_OSS,
    "small_gpt_oss": GPT_OSS
    | {"hidden_size": 320, "intermediate_size": 64, "num_local_experts": 4}
    | {"num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
    "block_fp8": REAL["Qwen3-0.6B"] | {"quantization_config": BLOCK_FP8},
}
CONFIGS = (
    SMALL | REAL | UNUSUAL | QUANTIZED | {"deep": checkpoints.CONFIG | {"num_hidden_layers": 33}}
)


class Setup(NamedTuple):
    model: str
    tokens: int = 8
    page_size: int = 64
    fp8: bool = False
    quantization: str | None = None

    def __str__(self):
        name = f"{self.model}-{self.tokens}-page{self.page_size}" + "-fp8" * self.fp8
        return f"{name}-{self.quantization}" if self.quantization else name


@functools.cache
def read(name):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIGS[name]))
        return loader.read_model(Path(folder), "auto")


def memory(setup, length):
    """The model's layout, the type of an arena, and page tables for every row."""
    layout, (placed,) = kv_layout.arrange([read(setup.model)], setup.page_size, jnp.bfloat16)
    pages, tables, sheets = setup.tokens * length // setup.page_size, [], 0
    for depth in layout.depths:
        order = np.random.default_rng(0).permutation(pages).astype(np.int32)
        tables.append((sheets + depth * order).reshape(setup.tokens, -1))
        sheets += depth * pages
    dtype = FP8 if setup.fp8 else jnp.bfloat16
    return placed, jax.ShapeDtypeStruct((sheets, *placed.sheet_shape), dtype), tuple(tables)


def forward(layout, backend, decoding, weights, arena, tables, runs):
    """Only the decode layout goes to the persistent kernel."""
    length, tokens = tables[0].shape[1] * arena.shape[3], len(runs.row)
    ropes = [jnp.asarray(rope.table(x, length)) for x in transformer.ropes(layout.model)]
    batch = ForwardBatch(runs, runs.size, runs.size, decoding=decoding)
    args = weights, arena, tables, ropes, batch, jnp.arange(tokens)
    metadata, state = transformer.embed(layout, backend, *args)
    layers = transformer.bind_layers(layout, backend)
    return transformer.run_layers(layers, weights, tables, metadata, arena, state)


def ragged(setup, runs):
    """From the first position and the size of each run."""
    first, size = np.int32([*runs, *[(0, 0)] * (setup.tokens - len(runs))]).T
    return Ragged(np.arange(setup.tokens, dtype=np.int32), first, size)


def uneven_weights(model, quantization):
    """Dummy scales may all be equal, and then a wrong one would not show."""
    weights = dummy_weights(model, jnp.bfloat16, named(quantization))
    leaves, tree = jax.tree.flatten(weights, is_quantized)

    def uneven(seed, x):
        gains = 1 + normal(seed, *x.scale.shape, dtype=np.float32, scale=0.2)
        return dataclasses.replace(x, scale=(x.scale * gains).astype(x.scale.dtype))

    return tree.unflatten(uneven(i, x) if is_quantized(x) else x for i, x in enumerate(leaves))


def both_ways(setup, backend, batches, length):
    """For each batch, the arena and the live rows: from the persistent kernel, and the others."""
    layout, like, tables = memory(setup, length)
    weights = uneven_weights(layout.model, setup.quantization)
    random = jax.random.normal(jax.random.key(0), like.shape, jnp.bfloat16).astype(like.dtype)
    steps = [jax.jit(functools.partial(forward, layout, backend, x)) for x in (True, False)]
    for runs in batches:
        batch, known = ragged(setup, runs), np.zeros((len(random), setup.page_size), bool)
        for pool, offset in layout.layer_slots:
            known[tables[pool] + offset] = (np.arange(length) < batch.first[:, None]).reshape(
                *tables[pool].shape, -1
            )
        arena, live = jnp.where(known[:, None, None, :, None], random, jnp.nan), batch.size.sum()
        results = (step(weights, arena, tables, batch) for step in steps)
        yield [(arena, state.residual[:live], state.update[:live]) for arena, state in results]


def launches(setup, weight_format=None):
    layout, arena, tables = memory(setup, 256)
    weights = weight_shapes(layout.model, jnp.bfloat16, weight_format)
    step = functools.partial(forward, layout, Backend.PALLAS, True)
    program = lower_for_cuda(step, weights, arena, tables, ragged(setup, []))
    return program.count("stablehlo.custom_call @mosaic_gpu")


@pytest.mark.interpreter
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
@pytest.mark.parametrize(
    "setup",
    [
        Setup("biases"),
        Setup("windows", page_size=16),
        Setup("experts"),
        Setup("dense", fp8=True, quantization="int4"),
    ],
    ids=str,
)
def test_the_interpreter_agrees_with_the_separate_kernels(setup):
    """It adds in other orders. One run is split, and crosses both a strip and a tile."""
    (results,) = both_ways(setup, Backend.INTERPRET, [[(126, 3), (5, 1)]], length=192)
    for ours, theirs in zip(*results, strict=True):
        rtol = 1 / 8 if ours.dtype == FP8 else 0.02
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol, atol=0.03)


def random_batches(tokens, length):
    rng = np.random.default_rng(0)
    yield from ([], [(0, 1)], [(0, tokens)], [(511, 1)], [(512, 1)], [(length - tokens, tokens)])
    yield [(length - 1 - 37 * i, 1) for i in range(tokens)]
    for _ in range(12):
        sizes = rng.multinomial(rng.integers(1, tokens + 1), rng.dirichlet([0.5] * tokens))
        ends = rng.choice([64, 128, 512, 1024], tokens) + rng.integers(-40, 40, tokens) // 4
        yield list(zip(ends - sizes, sizes, strict=True))


def assert_the_bits_are_equal(setup):
    for results in both_ways(setup, Backend.PALLAS, random_batches(setup.tokens, 4096), 4096):
        (arena, *rows), (expected_arena, *expected_rows) = results
        for ours, theirs in zip(rows, expected_rows, strict=True):
            assert np.isfinite(np.float32(theirs)).all()
            assert_same_bits(ours, theirs)
        bits = f"uint{8 * arena.itemsize}"
        assert jnp.array_equal(arena.view(bits), expected_arena.view(bits))


@needs_hopper
@pytest.mark.parametrize(
    "setup",
    [
        *map(Setup, CONFIGS),
        *(Setup(x, tokens=16) for x in ("Qwen3-0.6B", "Qwen2.5-7B", "Gemma-3-1B")),
        *(Setup(x, fp8=True) for x in ("Qwen3-0.6B", "Llama-3.2-1B", "Gemma-3-1B")),
        *(Setup("windows", page_size=x) for x in (16, 32, 128)),
        *(Setup(x, quantization=y) for x in ("biases", *REAL) for y in ("int4", "int8")),
        Setup("deep", tokens=16, quantization="int4"),  # Its arrays fill a launch's parameters.
        Setup("wide_group", tokens=16, page_size=16, fp8=True),  # It has the shortest ring.
    ],
    ids=str,
)
def test_it_has_the_bits_of_the_separate_kernels(setup):
    assert_the_bits_are_equal(setup)


@needs_hopper
@pytest.mark.parametrize("blocks", [1, 7, 500])
def test_it_runs_on_any_number_of_resident_blocks(blocks, monkeypatch):
    """Of 500, most start only when the others have ended, as on a GPU that is shared."""
    jax.clear_caches()
    monkeypatch.setattr(
        kernels, "scan_layers", functools.partial(kernels.scan_layers, blocks=blocks)
    )
    assert_the_bits_are_equal(Setup("experts"))
    jax.clear_caches()


@pytest.mark.parametrize("setup", [Setup("experts"), Setup("dense", 16, 16, fp8=True)], ids=str)
def test_all_the_layers_lower_to_one_kernel(setup):
    assert launches(setup) == 1


@pytest.mark.slow
def test_alternating_layers_with_quantised_experts_lower_to_one_kernel():
    assert launches(Setup("small_gpt_oss")) == 1


def test_a_launch_has_room_for_the_scales_of_fewer_layers():
    def sizes(weight_format):
        layers = weight_shapes(read("deep"), jnp.bfloat16, weight_format)["layers"]
        found = persistent.groups("a" * 32, lambda i: persistent.capacity(layers[i]))
        return list(map(len, found))

    assert sizes(None) == [32] and sizes(FORMATS["int4"]) == [16, 16]


def test_what_it_lacks_keeps_the_separate_kernels():
    assert launches(Setup("experts", tokens=16)) > 1
    assert launches(Setup("dense"), FORMATS["fp8"]) > 1


def test_neighbours_of_one_kind_share_a_launch():
    kinds = "aaabaacc" + "d" * 33
    found = list(persistent.groups(kinds, lambda i: 1 if kinds[i] == "c" else 32))
    assert found == [[0, 1, 2], [3], [4, 5], [6], [7], [*range(8, 25)], [*range(25, 41)]]


def test_two_kinds_that_take_turns_share_a_launch_in_whole_pairs():
    found = list(persistent.groups("ab" * 6 + "acd", lambda i: 7))
    assert found == [[*range(6)], [*range(6, 12)], [12], [13], [14]]
