"""Requests that crowd an engine on a mesh, whether its devices are one process's or several's."""

import fnllm
from tests import engines
from tests.engines import bits, greedy, prompt

MODEL_TYPE = "qwen3_moe"
# Steps of 64 tokens take the other way of summing over devices.
SIZES = {"max_model_len": 192, "max_num_batched_tokens": 64, "pages": 12}
STEM = prompt(100)
PROMPTS = [STEM, prompt(90, 1), STEM[:41] + prompt(9, 2), [5], STEM]
PARAMS = [greedy(20, logprobs=2, seed=i) for i in range(len(PROMPTS))]


def crowd(engine):
    outs = engine.generate(PROMPTS, PARAMS)
    engine.generate([prompt(180, 3)], greedy(1))  # It evicts the others to the host tier.
    assert bits(engine.generate(PROMPTS[:1], PARAMS[0])[0]) == bits(outs[0])
    assert "suspended" in engines.reasons(engine) and any(x.restored for x in engine.decisions)
    assert any(x.cached_tokens % engines.PAGE for x in outs)
    return outs


def start(folder, **changes):
    return engines.make(folder, **SIZES | {"host_cache_bytes": "8MiB"} | changes)


def alone(folder, **changes):
    """Each request by itself, with nothing cached."""
    with start(folder, **changes) as engine:
        return [
            engine.generate([ids], params, cache_salt=str(i))[0]
            for i, (ids, params) in enumerate(zip(PROMPTS, PARAMS, strict=True))
        ]


def assert_near(outs, others):
    report = fnllm.compare(outs, others, max_drift=1e-3)
    assert report.ok and {x.kind for x in report.rows} == {"close"}
