"""Lowers the pure step of a published shape for Hopper GPUs, on a machine that needs none.

python -m experiments.lowering --shape Llama-3.1-70B --devices 8

It shows that the kernels take each device's sizes, and what the devices exchange. Nothing runs.
"""

import collections
import dataclasses
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags

from experiments import shapes
from fnllm import step
from fnllm.models import mesh
from fnllm.models.checkpoint import loader
from fnllm.models.weights import global_shapes
from fnllm_kernels import Backend

OPERATIONS = "mosaic_gpu", "dot_general", "all_gather", "all_to_all", "all_reduce", "reduce_scatter"


def lower(shape: str, devices: int, tokens: int, layers: int | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        whole = loader.read_model(shapes.write_config(shape, Path(folder), layers))
    model = whole.on_mesh(mesh.of_size(devices) if devices > 1 else None)
    weights = global_shapes(model, jnp.bfloat16)
    sizes: Any = {"max_model_len": 4096, "max_num_seqs": 8, "max_num_batched_tokens": tokens}
    config = step.configure(model, weights, page_size=64, **sizes)
    config = dataclasses.replace(
        config, device=dataclasses.replace(config.device, backend=Backend.PALLAS)
    )
    state = jax.eval_shape(lambda: step.init(config))
    traced = jax.jit(step.step, static_argnums=0).trace(config, weights, state)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    found = collections.Counter(re.findall(rf"(?:@|stablehlo\.)({'|'.join(OPERATIONS)})", text))
    total = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(weights))
    partitions = re.findall(r"num_partitions = (\d+)", text)
    return {"devices": int(partitions[0]), "weight_bytes_each": total // devices, **found}


def main(_: list[str]) -> None:
    given = flags.FLAGS
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", given.devices)  # They stand in for the GPUs.
    print(json.dumps(lower(given.shape, given.devices, given.tokens, given.layers)))


if __name__ == "__main__":
    flags.DEFINE_enum("shape", None, list(shapes.SHAPES), "The model to imitate.", required=True)
    flags.DEFINE_integer("devices", 8, "The GPUs that share it.", lower_bound=1)
    flags.DEFINE_integer("tokens", 256, "In a step.", lower_bound=8)
    flags.DEFINE_integer("layers", None, "Keep only the first so many.", lower_bound=1)
    app.run(main)
