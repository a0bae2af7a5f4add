"""Generates greedily, and compares the logprobs with transformers' in float32. Needs torch.

In float32 no logprob may be off by more than 1e-3. In bfloat16 the error may be at most twice that
of transformers in bfloat16. The exit status is 1 if the check fails.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from absl import app, flags

import fnllm
from fnllm.cli import saved_runs
from fnllm.models.checkpoint import hub, loader

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
PROMPTS = flags.DEFINE_string(
    "prompts", None, "JSON Lines with MT-Bench's `turns`, or `prompt_token_ids`.", required=True
)
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The engine's dtype.")
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 128, "The most tokens in an answer.")


def generate(rows: list[dict[str, Any]]) -> list[fnllm.Completion]:
    """A model with no chat template continues each question's text."""
    has_text = "turns" in rows[0]
    params = fnllm.SamplingParams(max_tokens=MAX_TOKENS.value, temperature=0)
    length = min(4096, loader.read_model(hub.find(MODEL.value)).context_length)
    options = {"max_model_len": length, "kv_cache_memory_bytes": "2GiB", "host_cache_bytes": 0}
    options |= {"dtype": DTYPE.value, "skip_tokenizer_init": not has_text}
    with fnllm.Engine(MODEL.value, **options) as engine:
        print(f"{engine.kernels} kernels, {DTYPE.value}")
        prompts = [x["turns"][0] if has_text else x["prompt_token_ids"] for x in rows]
        if has_text and engine.tokenizer.chat_template:
            return engine.chat([[{"role": "user", "content": x}] for x in prompts], params)
        return engine.generate(prompts, params)


@torch.no_grad()
def oracle(outs: list[fnllm.Completion], dtype: torch.dtype) -> np.ndarray:
    """What transformers gives the tokens that were generated."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan afresh for every length.
    torch.backends.cudnn.allow_tf32 = False  # Convolutions in float32 would use it.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL.value, dtype=dtype).to(device)

    def logprobs(out: fnllm.Completion) -> np.ndarray:
        ids, n = torch.tensor([out.prompt_token_ids + out.token_ids[:-1]]), len(out.token_ids)
        logits = model(ids.to(device), logits_to_keep=n).logits[0].float()
        return logits.log_softmax(-1)[range(n), out.token_ids].cpu().numpy()

    return np.concatenate([logprobs(out) for out in outs])


def main(_: list[str]) -> int | str:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too.
    outs = generate([row for _, row in saved_runs.records(Path(PROMPTS.value))])
    truth = oracle(outs, torch.float32)
    errors = {"fnllm": np.abs(np.concatenate([out.logprobs for out in outs]) - truth)}
    if DTYPE.value == "bfloat16":
        errors["transformers"] = np.abs(oracle(outs, torch.bfloat16) - truth)
    print(f"{len(outs)} answers, {len(truth)} tokens, mean logprob {truth.mean():.2f}")
    for name, error in errors.items():
        print(f"{name}: mean error {error.mean():.2e}, largest {error.max():.2e}")
    if truth.mean() > -0.05:
        return "Nearly every token is certain, so its logprob would hide any error."
    ours, theirs = errors["fnllm"], errors.get("transformers")
    if theirs is None:
        return int(not ours.max() <= 1e-3)
    return int(not (ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()))


if __name__ == "__main__":
    app.run(main)
