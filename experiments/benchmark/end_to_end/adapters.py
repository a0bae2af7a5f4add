"""A decode step of the 8B shape over several adapters, beside the base model's."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import fnllm
from experiments import shapes
from experiments.benchmark import decode_timing
from experiments.benchmark.tables import Rows

SHAPE, BATCH, CONTEXTS, ADAPTERS, RANK = "Llama-3.1-8B", 64, (512, 1024), 8, 16
OPTIONS = {"kv_cache_memory_bytes": "10GiB", "host_cache_bytes": 0, "max_model_len": 8320}


def table() -> Rows:
    yield "decode step", "base model, ms", f"over {ADAPTERS} adapters, ms", "speed"
    with decode_timing.start(SHAPE, **OPTIONS) as engine:
        base = [decode_timing.step_ms(engine, BATCH, context) for context in CONTEXTS]
    with (
        tempfile.TemporaryDirectory() as folder,
        decode_timing.start(SHAPE, max_loras=ADAPTERS, max_lora_rank=RANK, **OPTIONS) as engine,
    ):
        adapters = [write(SHAPE, Path(folder, str(seed)), seed) for seed in range(ADAPTERS)]
        for context, ms in zip(CONTEXTS, base, strict=True):
            adapted = decode_timing.step_ms(engine, BATCH, context, adapters=adapters)
            yield f"{SHAPE}, {BATCH} x {context}", ms, adapted, ms / adapted
        _check(engine, [None, *adapters])


def _check(engine: fnllm.Engine, adapters: list[Path | None]) -> None:
    prompt, params = list(range(200)), fnllm.SamplingParams(max_tokens=8, temperature=0)
    mixed = engine.generate([prompt] * len(adapters), params, adapter=adapters, progress=False)
    alone = [engine.generate([prompt], params, adapter=x, cache_salt="alone")[0] for x in adapters]
    logprobs = [tuple(x.logprobs) for x in mixed]
    if logprobs != [tuple(x.logprobs) for x in alone] or len(set(logprobs)) != len(adapters):
        raise RuntimeError("a request's bits did not depend on its own adapter alone")


def write(shape: str, folder: Path, seed: int) -> Path:
    """A random adapter for all seven projections."""
    c, rng, tensors = shapes.SHAPES[shape], np.random.default_rng(seed), {}
    width, inner = c["hidden_size"], c["intermediate_size"]
    q, kv = (c[x] * c["head_dim"] for x in ("num_attention_heads", "num_key_value_heads"))
    attention = {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    for block, modules in ("self_attn", attention), ("mlp", mlp):
        for name, (outputs, inputs) in modules.items():
            for half, size in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                layers = 0.02 * rng.standard_normal((c["num_hidden_layers"], *size), np.float32)
                key = f"base_model.model.model.layers.{{}}.{block}.{name}_proj.lora_{half}.weight"
                tensors |= {key.format(i): x for i, x in enumerate(layers)}
    targets = [f"{name}_proj" for name in attention | mlp]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
