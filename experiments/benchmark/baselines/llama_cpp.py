"""llama.cpp's throughput on a Llama checkpoint. It needs the `gguf` package."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import gguf

TYPES = {"float32": "f32", "bfloat16": "bf16"}


def write(model: Any, dtype: str, path: Path) -> Path:
    """Of transformers' `model`, for timing alone: it has no vocabulary, and RoPE's pairs differ."""
    c, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for name, tensor in model.named_parameters():
        kind = gguf.GGMLQuantizationType[TYPES[dtype].upper() if tensor.ndim > 1 else "F32"]
        data = gguf.quantize(tensor.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def seconds(programs: Path, model: Path, dtype: str, batch: int, tokens: int) -> float:
    """By its own clock, for `tokens` in and as many out, with KV in `dtype`. It samples none."""
    command = [programs / "llama-batched-bench", "--model", model, "--output-format", "jsonl"]
    command += ["-npl", batch, "-npp", tokens, "-ntg", tokens - 1]
    command += ["-ctk", TYPES[dtype], "-ctv", TYPES[dtype], "--threads", os.cpu_count()]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp failed: {done.stderr[-1000:]}")
    return json.loads(done.stdout)["t"]
