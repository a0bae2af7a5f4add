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


def of_smollm2():
    """With real weights: a prompt's logprobs, and then sampled tokens with theirs."""
    prompt = "The sky is blue because air scatters short wavelengths of light. At sunset,"
    params = fnllm.SamplingParams(max_tokens=24, temperature=0.8, top_p=0.95, seed=1)
    with fnllm.Engine(SMOL, max_model_len=128, host_cache_bytes=0) as engine:
        [out] = engine.generate(prompt, params, progress=False)
        [scores] = engine.score([out.prompt_token_ids], progress=False)
    return {"prompt_logprobs": scores, "token_ids": out.token_ids, "logprobs": out.logprobs}


CASES = {name: functools.partial(of_family, name) for name in FAMILIES}
CASES |= {"sampler": of_sampler, SMOL: of_smollm2}

if __name__ == "__main__":
    print(json.dumps({name: CASES[name]() for name in sys.argv[1:] or CASES}, indent=1))
