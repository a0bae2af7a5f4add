"""Lowers the pure step of a published shape or of a config for GPUs, on a machine with none.

python -m experiments.lowering --shape Llama-3.1-70B --devices 8
python -m experiments.lowering --shape Qwen3-30B-A3B --layers 1 --gpu sm_89 --assemble
python -m experiments.lowering --model FOLDER --tokens 8

It shows that the kernels take each device's sizes and fit its shared memory, and what the devices
exchange. Nothing runs. `--assemble` needs the packages jax-cuda13-plugin and nvidia-cuda-nvcc.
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
from jax.experimental import topologies

from experiments import shapes
from fnllm import step
from fnllm.models import mesh, weight_formats
from fnllm.models.checkpoint import loader
from fnllm.models.weights import global_shapes
from fnllm_kernels import Backend, mosaic
from fnllm_kernels.gpu_target import GPUS, Gpu

OPERATIONS = "mosaic_gpu", "dot_general", "all_gather", "all_to_all", "all_reduce", "reduce_scatter"


def lower(
    shape: str | Path,
    devices: int,
    tokens: int,
    layers: int | None = None,
    gpu: str = "sm_90",
    assemble: bool = False,
    quantization: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`shape` is a name, or a config's folder. `options` are those of `step.configure`."""
    with tempfile.TemporaryDirectory() as empty:
        folder = (
            shape if isinstance(shape, Path) else shapes.write_config(shape, Path(empty), layers)
        )
        whole = loader.read_model(folder, quantization or weight_formats.AS_STORED)
    model = whole.on_mesh(mesh.of_size(devices) if devices > 1 else None)
    weights = global_shapes(model, jnp.bfloat16, weight_formats.named(quantization))
    sizes: Any = {
        "max_model_len": min(4096, model.context_length),
        "max_num_seqs": 8,
        "max_num_batched_tokens": tokens,
    }
    config = step.configure(model, weights, page_size=64, **sizes | options)
    config = dataclasses.replace(
        config, device=dataclasses.replace(config.device, backend=Backend.PALLAS)
    )
    placed = {"in_shardings": _absent_device(GPUS[gpu])} if assemble else {}
    with mosaic.lowering_for(GPUS[gpu]):
        state = jax.eval_shape(lambda: step.init(config))
        traced = jax.jit(step.step, static_argnums=0, **placed).trace(config, weights, state)
        lowered = traced.lower(lowering_platforms=("cuda",))
    if assemble:
        lowered.compile()
    text = lowered.as_text()
    found = collections.Counter(re.findall(rf"(?:@|stablehlo\.)({'|'.join(OPERATIONS)})", text))
    total = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(weights))
    partitions = re.findall(r"num_partitions = (\d+)", text)
    return {"devices": int(partitions[0]), "weight_bytes_each": total // devices, **found}


def _absent_device(gpu: Gpu) -> jax.sharding.Sharding:
    """What XLA must know of a GPU to compile for it. The rates only guide its choices."""
    (major, minor), memory = gpu.capability, gpu.shared_memory
    extension = "feature_extension: ACCELERATED_FEATURES" if major > 8 else ""
    description = f"""
        platform_name: "CUDA" runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {gpu.multiprocessors} fpus_per_core: 128 threads_per_warp: 32
          threads_per_block_limit: 1024 threads_per_core_limit: 1536
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {memory}
          shared_memory_per_core: {memory + 1024} l2_cache_size: {2**25}
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          clock_rate_ghz: 1.5 memory_bandwidth: {10**12} device_memory_size: {2**36}
        }}"""
    found = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(found.devices, ("gpu",)), jax.P())


def main(_: list[str]) -> None:
    given = flags.FLAGS
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", given.devices)  # They stand in for the GPUs.
    sizes = given.devices, given.tokens, given.layers
    options = {"kv_cache_dtype": given.kv_cache_dtype, "quantization": given.quantization}
    print(
        json.dumps(
            lower(given.shape or Path(given.model), *sizes, given.gpu, given.assemble, **options)
        )
    )


if __name__ == "__main__":
    flags.DEFINE_enum("shape", None, list(shapes.SHAPES), "The model to imitate.")
    flags.DEFINE_string("model", None, "Or a folder with a config.json.")
    flags.DEFINE_integer("devices", 1, "The GPUs that share it.", lower_bound=1)
    flags.DEFINE_integer("tokens", 256, "In a step.", lower_bound=8)
    flags.DEFINE_integer("layers", None, "Keep only the first so many.", lower_bound=1)
    flags.DEFINE_enum("gpu", "sm_90", list(GPUS), "The kind of GPU.")
    flags.DEFINE_enum("kv_cache_dtype", "auto", ["auto", "fp8"], "As for the Engine.")
    flags.DEFINE_enum("quantization", None, list(weight_formats.FORMATS), "As for the Engine.")
    flags.DEFINE_bool("assemble", False, "Also compile it, through ptxas, for one device.")
    flags.mark_flags_as_mutual_exclusive(["shape", "model"], required=True)
    flags.mark_flags_as_mutual_exclusive(["layers", "model"])
    flags.register_multi_flags_validator(
        ["assemble", "devices"],
        lambda given: not given["assemble"] or given["devices"] == 1,
        "--assemble takes one device",
    )
    app.run(main)
