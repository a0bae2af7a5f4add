"""One request's decode step with weights of 4 bits, beside bfloat16 and beside what it reads."""

from typing import Any

import jax.numpy as jnp

from experiments.benchmark import decode_timing, roofline
from experiments.benchmark.shared_engine import LARGE
from experiments.benchmark.tables import Rows
from fnllm.models import weight_formats, weights
from fnllm.models.checkpoint import loader
from fnllm.models.spec import Model

CONTEXT, GPT_OSS = 512, "gpt-oss-20b"
OPTIONS = {"kv_cache_memory_bytes": "4GiB", "host_cache_bytes": 0, "max_model_len": 2048}
# As in the published checkpoint, only the experts are quantised.
KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}}


def table() -> Rows:
    bandwidth = roofline.read_bandwidth()
    floor = f"floor at {bandwidth / 1e12:.2f} TB/s, ms"
    yield f"1 x {CONTEXT}", "GB read", floor, "fnllm, ms", "of bandwidth, %", "over bfloat16"
    cases: dict[str, dict[str, dict[str, Any]]] = {
        LARGE: {"int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}},
        GPT_OSS: {"MXFP4": {"config": MXFP4}},
    }
    for shape, formats in cases.items():
        times: dict[str, float] = {}
        for name, options in ({"bfloat16": {}} | formats).items():
            with decode_timing.start(shape, **OPTIONS, **options) as engine:
                ms = times[name] = decode_timing.step_ms(engine, 1, CONTEXT)
            read = step_bytes(shape, CONTEXT, **options)
            least, speed = 1e3 * read / bandwidth, times["bfloat16"] / ms
            yield f"{shape}, {name}", read / 1e9, least, ms, 100 * least / ms, speed


def step_bytes(
    shape: str, context: int, config: dict[str, Any] | None = None, quantization: str = "auto"
) -> float:
    """What one token reads: the weights as they are held, and the keys and values in its sight."""
    with decode_timing.folder_of(shape, config) as folder:
        model = loader.read_model(folder, quantization)
    held = weights.weight_shapes(model, jnp.bfloat16, weight_formats.named(quantization))
    unread = weights.nbytes(held["embedding"]) if "head" in held else 0.0
    for layer, own in zip(model.layers, held["layers"], strict=True):
        if routing := getattr(layer.feed_forward, "routing", None):
            unread += weights.nbytes(own["experts"]) * (1 - routing.chosen / routing.experts)
    return weights.nbytes(held) - unread + _kv_bytes(model, context)


def _kv_bytes(model: Model, context: int) -> int:
    mixers: list[Any] = [layer.mixer for layer in model.layers]
    return sum(4 * x.kv_heads * x.head_dim * min(x.window or context, context) for x in mixers)
