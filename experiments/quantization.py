"""Measures what quantised weights and an FP8 KV cache lose against bfloat16.

python -m experiments.quantization --prompts question.jsonl [--arms int8,int4]

The bfloat16 engine answers each question greedily. Every engine then predicts each token of those
answers from the tokens before it, and scores the questions' own text. float32 shows how far
bfloat16 itself is from the model.
"""

from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

import fnllm
from experiments import mt_bench

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
PROMPTS = flags.DEFINE_string("prompts", None, "JSON Lines with MT-Bench's `turns`.", required=True)
MAX_TOKENS = flags.DEFINE_integer("max_tokens", 64, "The most tokens in an answer.", lower_bound=1)

ARMS: dict[str, dict[str, str]] = {
    "float32": {"dtype": "float32"},
    **{x: {"quantization": x} for x in ("fp8", "int8", "int4")},
    "fp8_kv": {"kv_cache_dtype": "fp8"},
    "fp8_both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
CHOSEN = flags.DEFINE_list("arms", list(ARMS), "The engines to compare with bfloat16.")
flags.register_validator(CHOSEN, lambda x: set(x) <= ARMS.keys(), f"choose among {', '.join(ARMS)}")

Top = dict[int, float]  # The logprobs of the likeliest tokens.


class Reading(NamedTuple):
    tops: list[Top]  # At each position of the answers.
    scores: np.ndarray  # Of each token of the questions.


def start(options: dict[str, Any]) -> fnllm.Engine:
    sizes = {"max_model_len": 2048, "kv_cache_memory_bytes": "1536MiB", "host_cache_bytes": 0}
    common = {"dtype": "bfloat16", "generation_config": "none"}
    return fnllm.Engine(MODEL.value, **sizes | common | options)


def read(engine: fnllm.Engine, answers: list[fnllm.Completion], texts: list[str]) -> Reading:
    one = fnllm.SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    # Once the whole of an answer is cached, each of its prefixes costs a single token.
    engine.generate([x.prompt_token_ids + x.token_ids for x in answers], one)
    prefixes = [
        x.prompt_token_ids + x.token_ids[:n] for x in answers for n in range(len(x.token_ids))
    ]
    tops = [x.top_logprobs[0] for x in engine.generate(prefixes, one)]
    return Reading(tops, np.concatenate(engine.score(texts)))


def divergence(ours: Top, theirs: Top) -> float:
    """KL over the tokens that both list, with the rest as one. The whole KL is no less."""
    p, q = (np.exp([top[x] for x in ours.keys() & theirs.keys()]) for top in (ours, theirs))
    p, q = (np.append(x, max(1 - x.sum(), 1e-7)) for x in (p, q))
    return float(p @ np.log(p / q))


def row(name: str, reference: Reading, arm: Reading) -> str:
    pairs = list(zip(reference.tops, arm.tops, strict=True))
    kl = np.mean([divergence(*pair) for pair in pairs])
    same = np.mean([max(a, key=a.__getitem__) == max(b, key=b.__getitem__) for a, b in pairs])
    drift = np.abs(arm.scores - reference.scores).mean()
    return f"| {name} | {kl:.4f} | {same:.1%} | {np.exp(-arm.scores.mean()):.2f} | {drift:.3f} |"


def main(_: list[str]) -> None:
    turns = mt_bench.read(PROMPTS.value)
    texts, greedy = ["\n\n".join(x) for x in turns], {"temperature": 0}
    with start({}) as engine:
        chats = [[{"role": "user", "content": x[0]}] for x in turns]
        answers = engine.chat(chats, fnllm.SamplingParams(max_tokens=MAX_TOKENS.value, **greedy))
        reference = read(engine, answers, texts)
        counts = f"{len(reference.tops)} tokens of answers, {len(reference.scores)} of questions"
        print(f"{MODEL.value}, {engine.kernels} kernels: {counts}\n")
    print("| engine | mean KL | same first choice | perplexity | mean logprob drift |")
    print("| --- " * 5 + "|")
    print(row("bfloat16", reference, reference), flush=True)
    for name in CHOSEN.value:
        with start(ARMS[name]) as engine:
            print(row(name, reference, read(engine, answers, texts)), flush=True)


if __name__ == "__main__":
    app.run(main)
