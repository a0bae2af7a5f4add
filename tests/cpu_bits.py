"""Whole models' results on the native kernels, which must be the same on any processor.

`python -m tests.cpu_bits` prints them as JSON, for tests/data/cpu-bits.json. Record that file again
only for a change of bits that the changelog announces.
"""

import functools
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fnllm
import fnllm_kernels as kernels
from fnllm.sampling import tensors
from tests import checkpoints

GOLDEN = Path(__file__).parent / "data" / "cpu-bits.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Between them they have every kernel. The second item is the dtype.
FAMILIES = {
    "gemma3_text": "float32",
    "granitemoehybrid": "float32",
    "qwen3_5_moe_text": "float32",
    "kimi_linear": "float32",
    "deepseek_v3": "bfloat16",
}


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:16]


def of_family(name):
    with tempfile.TemporaryDirectory() as folder:
        model, weights = fnllm.load(checkpoints.write(Path(folder), model_type=name))
    tokens = np.arange(2 * 150).reshape(2, -1) ** 2 % 293
    found = fnllm.logprobs(model, weights, tokens, temperature=0.7, dtype=FAMILIES[name])
    return digest([found])


def of_sampler():
    rows, vocab = 16, 4096
    logits = np.float32(np.arange(rows * vocab).reshape(rows, -1) ** 2 % 1009) / np.float32(97)
    rules, index = tensors.blank(rows), np.arange(rows, dtype=np.int32)
    options = {"top_k": 900, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.3}
    for i in range(rows):
        mode = {"logprobs": 5, "logprobs_mode": "processed_logprobs"}
        tensors.encode(rules, i, fnllm.SamplingParams(seed=i, **options, **mode), 1, [])
    seen, samples = np.int32(logits) % 4, kernels.SamplePositions(index, index, index[:, None])
    sample = functools.partial(kernels.sample, top=5, backend=kernels.Backend.NATIVE)
    return digest(jax.jit(sample)(logits, rules, seen, samples))


def of_narrow_types():
    """What the families lack: float16 and FP8 weights, LoRA, an FP8 cache and a bias on scores."""

    def numbers(*shape):
        return np.float32(np.arange(np.prod(shape)).reshape(shape) ** 2 % 251 - 125) / np.float32(
            64
        )

    @jax.jit
    def run(x, matrices, lora, q, arena, bias):
        slot, options = np.arange(len(x), dtype=np.int32) % 3, {"backend": kernels.Backend.NATIVE}
        out = [
            kernels.gated_matmul(x, w, None, lora, slot=slot, live=None, **options)
            for w in matrices
        ]
        runs = kernels.Ragged(*jnp.int32([[0, 1], [80, 0], [4, 5]]))
        sizes = {"tokens": 9, "heads": 3, "arena": arena, "lengths": jnp.int32([70, 3])}
        tables, plan = (
            jnp.arange(40).reshape(2, 20),
            kernels.plan_attention(runs, **sizes, **options),
        )
        args = q, arena, np.int32(0), tables, plan
        return [*out, kernels.paged_attention(*args, scale=0.2, bias=bias, **options)]

    matrices = np.float16(numbers(54, 37)), kernels.quantize(numbers(54, 37))
    lora = kernels.Lora(*(numbers(*x.shape) for x in kernels.lora_shapes(54, 37, 2, 3, np.float32)))
    arena = numbers(40, 2, 1, 7, 22).astype(kernels.FP8).view(np.uint8)
    return digest(run(numbers(13, 37), matrices, lora, numbers(9, 3, 22), arena, numbers(9, 3)))


def of_smollm2():
    """With real weights: a prompt's logprobs, and then sampled tokens with theirs."""
    prompt = "The sky is blue because air scatters short wavelengths of light. At sunset,"
    params = fnllm.SamplingParams(max_tokens=24, temperature=0.8, top_p=0.95, seed=1)
    with fnllm.Engine(SMOL, max_model_len=128, host_cache_bytes=0) as engine:
        [out] = engine.generate(prompt, params, progress=False)
        [scores] = engine.score([out.prompt_token_ids], progress=False)
    return {"prompt_logprobs": scores, "token_ids": out.token_ids, "logprobs": out.logprobs}


CASES = {name: functools.partial(of_family, name) for name in FAMILIES}
CASES |= {"sampler": of_sampler, "narrow types": of_narrow_types, SMOL: of_smollm2}

if __name__ == "__main__":
    print(json.dumps({name: CASES[name]() for name in sys.argv[1:] or CASES}, indent=1))
