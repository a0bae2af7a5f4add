"""Random LoRA adapters in PEFT's format, written without torch."""

import json
import re

import jax
import numpy as np
from safetensors.numpy import save_file

from fnllm.models import registry
from fnllm.models.checkpoint import loader


def matrices(model_folder):
    """The shape of each linear module in a checkpoint's layers, by the name that PEFT gives it."""

    def is_product(node):
        return isinstance(node, dict) and "weight" in node

    nodes = jax.tree.leaves(registry.weight_sources(loader.read_model(model_folder)), is_product)
    return {
        re.sub(r"^layers\.", "model.layers.", name.removesuffix(".weight")): shape
        for node in filter(is_product, nodes)
        for name, shape in node["weight"].shapes.items()
    }


def write(folder, model_folder, seed=0, rank=4, alpha=8, targets=None, **config):
    """`targets` are ends of module names, like "q_proj" or "1.mlp.up_proj". None is all of them.

    `config` adds fields to adapter_config.json, and the tensors follow its `rank_pattern`. At a
    scale of 2, an update's outputs are a fifth as large as its inputs.
    """
    rng, tensors, shapes = np.random.default_rng(seed), {}, matrices(model_folder)
    targets = list(targets or sorted({module.rpartition(".")[2] for module in shapes}))
    for module, (outputs, inputs) in shapes.items():
        if any(f".{module}".endswith(f".{target}") for target in targets):
            patterns = config.get("rank_pattern", {}).items()
            r = next((r for key, r in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), rank)
            a = rng.standard_normal((r, inputs), np.float32) / inputs**0.5
            b = rng.standard_normal((outputs, r), np.float32) / (10 * r**0.5)
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
    fields = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(fields | config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
