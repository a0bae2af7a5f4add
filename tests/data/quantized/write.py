"""Writes the checkpoints beside it, each with its format's own library.

    pip install --no-deps compressed-tensors==0.21.0 loguru autoawq==0.2.9 auto-gptq==0.7.1
    python tests/data/quantized/write.py

Each folder's `dequantized.safetensors` has the matrices that the library gives back.
"""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors as ct
import torch
import transformers
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

GROUP = 32
SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 8, "num_hidden_layers": 1}


def random_model(dtype):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=1, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def linear_layers(model):
    return {name: x for name, x in model.named_modules() if name.endswith("_proj")}


def compressed_tensors(preset, folder):
    model, scheme = random_model(torch.bfloat16), preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for x in linear_layers(model).values():
        groups = x.weight.view(*x.weight_scale.shape, -1)
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        x.weight_scale.copy_(scale)
        if not scheme.weights.symmetric:
            x.weight_zero_point.copy_(zero)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: x.weight for name, x in linear_layers(model).items()}


def submodule(name):
    """Without its package's `__init__`, which needs an earlier transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:i]) for i in range(1, len(parts))):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def awq_layer(linear):
    quantizer = submodule("awq.quantize.quantizer").AwqQuantizer
    options = SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
    linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(options, linear.weight)
    layer = submodule("awq.modules.linear.gemm").WQLinear_GEMM
    return layer.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)


def gptq_layer(linear):
    quantizer = submodule("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(4, perchannel=True, sym=False)
    quantizer.find_params(groups := linear.weight.view(-1, GROUP), weight=True)
    linear.weight.data = quantizer.quantize(groups).half().view_as(linear.weight)
    layer = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(
        4, GROUP, linear.in_features, linear.out_features, bias=False
    )
    by_row = (x.view(linear.out_features, -1) for x in (quantizer.scale, quantizer.zero))
    layer.pack(linear, *by_row, g_idx=None)
    return layer


def with_layers(quantize, fields, folder):
    model, matrices = random_model(torch.float16), {}
    for name, linear in linear_layers(model).items():
        model.set_submodule(name, layer := quantize(linear))
        matrices[name] = layer(torch.eye(linear.in_features, dtype=torch.float16)[None])[0].T
    model.config.quantization_config = {"bits": 4, "group_size": GROUP} | fields
    model.save_pretrained(folder)
    return matrices


PRESETS = "W4A16", "W4A16_ASYM", "FP8_DYNAMIC"
WRITERS = {
    **{x.lower(): functools.partial(compressed_tensors, x) for x in PRESETS},
    "awq": functools.partial(with_layers, awq_layer, {"quant_method": "awq", "version": "gemm"}),
    "gptq": functools.partial(with_layers, gptq_layer, {"quant_method": "gptq", "sym": False}),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name, write in WRITERS.items():
        folder = Path(__file__).with_name(name)
        matrices = {f"{x}.weight": y.contiguous() for x, y in write(folder).items()}
        save_file(matrices, folder / "dequantized.safetensors")
        (folder / "generation_config.json").unlink()
