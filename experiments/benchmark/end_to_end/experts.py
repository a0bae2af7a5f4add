"""A decode step of a mixture of experts, beside the time that it takes to read what it touches."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

import fnllm_kernels as kernels
from experiments import shapes
from experiments.benchmark import decode_timing, roofline
from experiments.benchmark.tables import Rows
from fnllm.config.static import choose_backend
from fnllm.models import kv_layout, rope, transformer
from fnllm.models.checkpoint import loader
from fnllm.models.layers.base import ForwardBatch
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import dummy_weights

SHAPE, CONTEXT, BATCHES = "Qwen3-30B-A3B", 1024, (1, 64)
OPTIONS = {"kv_cache_memory_bytes": "8GiB", "host_cache_bytes": 0, "max_num_seqs": 64}
LONGEST, PAGE = 2048, 64


class Step(NamedTuple):
    batch: int
    experts: float  # That a layer touches, on average.
    bytes: float
    ms: float


def table() -> Rows:
    bandwidth = roofline.read_bandwidth()
    floor = f"floor at {bandwidth / 1e12:.2f} TB/s, ms"
    yield SHAPE, "experts touched", "GB read", floor, "fnllm, ms", "of bandwidth, %"
    for step in steps():
        least, name = 1e3 * step.bytes / bandwidth, f"{step.batch} x {CONTEXT}"
        yield name, step.experts, step.bytes / 1e9, least, step.ms, 100 * least / step.ms


def steps() -> Iterator[Step]:
    with decode_timing.start(SHAPE, max_model_len=LONGEST, **OPTIONS) as engine:
        timings = [decode_timing.time_steps(engine, batch, CONTEXT) for batch in BATCHES]
    with tempfile.TemporaryDirectory() as folder:
        model = loader.read_model(shapes.write_config(SHAPE, Path(folder)))
    weights = dummy_weights(model, jnp.bfloat16)  # The engine's, drawn again.
    for batch, (ms, count, sequences) in zip(BATCHES, timings, strict=True):
        timed = [routes(model, weights, x)[:, -count:] for x in sequences]
        by_step = np.concatenate(timed, axis=2).reshape(-1, batch * timed[0].shape[2])
        experts = float(np.mean([len(set(chosen)) for chosen in by_step.tolist()]))
        yield Step(batch, experts, roofline.step_bytes(SHAPE, batch, CONTEXT, experts), ms)


def routes(
    model: Model, weights: Weights, ids: list[int]
) -> Int32[np.ndarray, "layers tokens chosen"]:
    """Routing is invariant, so one pass over a sequence finds the experts that decoded it."""
    dtype = weights["embedding"].dtype
    layout, (placed,) = kv_layout.arrange([model], PAGE, dtype)
    backend = choose_backend("auto", dtype, model)
    table = layout.depths[0] * np.arange(LONGEST // PAGE, dtype=np.int32)[None]
    arena = jnp.zeros((table.size * layout.depths[0], *placed.sheet_shape), dtype)
    arena = arena.view(kernels.storage_dtype(dtype, backend))
    ropes = tuple(rope.table(x, LONGEST) for x in transformer.ropes(model))
    zero, size = np.int32([0]), np.int32([len(ids)])
    batch = ForwardBatch(kernels.Ragged(zero, zero, size), zero, size)
    padded, found = np.resize(np.int32(ids), LONGEST), []
    metadata, state = _embed(placed, backend, weights, arena, (table,), ropes, batch, padded)
    configs = transformer.layer_configs(placed, backend)
    for config, slot, own in zip(configs, placed.layer_slots, weights["layers"], strict=True):
        args = own, np.int32(slot.offset), (table,), metadata, arena, state
        (arena, state), chosen = _layer(config, *args)
        found += chosen
    return np.asarray(jnp.stack(found))[:, : len(ids)]


_embed = jax.jit(transformer.embed, static_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=5)
def _layer(config: transformer.LayerConfig, *args: Any) -> tuple[Any, list[jax.Array]]:
    with mock.patch.object(kernels, "mix_experts", wraps=kernels.mix_experts) as spy:
        result = transformer.apply_layer.__wrapped__(config, *args)  # type: ignore[attr-defined]
    return result, [call.args[2].expert for call in spy.call_args_list]
