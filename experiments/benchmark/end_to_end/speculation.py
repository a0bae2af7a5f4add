"""N-gram speculation on the CPU, with real weights: where it should gain, and where it cannot."""

import math
import time
from pathlib import Path

import fnllm
from experiments import mt_bench
from experiments.benchmark.tables import Rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS = 4
ROUNDS = 3
GREEDY = fnllm.SamplingParams(max_tokens=128, temperature=0)
SAMPLED = fnllm.SamplingParams(max_tokens=128, temperature=1, seed=0)
QUOTE = "Repeat the following text exactly, word for word.\n\n{}"


def table(prompts: Path) -> Rows:
    yield "task", "no drafts, tokens/s", "drafts, tokens/s", "speed", "drafts accepted"
    turns = [question[0] for question in mt_bench.read(prompts)]
    quotes = [[QUOTE.format(x)] for x in sorted(turns, key=len)[-8:]]
    tasks = {
        "quoting the 8 longest questions, one at a time": (GREEDY, quotes),
        "MT-Bench, one at a time": (GREEDY, [[x] for x in turns]),
        "the same, at temperature 1": (SAMPLED, [[x] for x in turns]),
        "MT-Bench, all at once": (GREEDY, [turns] * ROUNDS),
    }
    options = {"max_model_len": 2048, "enable_prefix_caching": False}
    engines = [fnllm.Engine(MODEL, speculative_tokens=n, **options) for n in (0, DRAFTS)]
    for engine in engines:
        engine.warm_up()
    for name, (params, batches) in tasks.items():
        runs = [_both(engines, x, params, swap=i % 2 == 1) for i, x in enumerate(batches)]
        tokens, plain, drafting, drafts, accepted = map(math.fsum, zip(*runs, strict=True))
        yield name, tokens / plain, tokens / drafting, plain / drafting, accepted / drafts


def _both(
    engines: list[fnllm.Engine], texts: list[str], params: fnllm.SamplingParams, swap: bool
) -> tuple[float, ...]:
    """The tokens, each engine's seconds with prefill, the drafts, and those accepted."""
    seconds, outs = [0.0, 0.0], [[], []]
    for i in (1, 0) if swap else (0, 1):
        engines[i].decisions.clear()
        chats, began = [[{"role": "user", "content": x}] for x in texts], time.perf_counter()
        outs[i] = engines[i].chat(chats, params, progress=False)
        seconds[i] = time.perf_counter() - began
    if not fnllm.compare(*outs, identical=True).ok:
        raise RuntimeError("speculation changed an output")
    verdicts = (
        sum(getattr(x, name) for x in engines[1].decisions) for name in ("drafts", "accepted")
    )
    return sum(len(x.token_ids) for x in outs[0]), *seconds, *verdicts
