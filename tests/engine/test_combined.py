"""One run with a hybrid model, drafts, an adapter and the host tier."""

import pytest

from tests import adapters, engines, traces
from tests.engines import COMBINED, HYBRID, TWO_TOKENS, completions, drain, greedy, prompt

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def test_every_feature_at_once_gives_reference_bits(qwen3_5, tmp_path):
    adapter, stem = str(adapters.write(tmp_path / "adapter", qwen3_5)), prompt(50)
    reference = engines.Reference(qwen3_5, **HYBRID)
    with engines.make(qwen3_5, **COMBINED, trace=tmp_path / "trace") as engine:
        for i in range(4):
            params = greedy(50, temperature=4 * (i // 2), seed=i, logprobs=2, **TWO_TOKENS)
            engine.submit(stem + prompt(20, i + 1), params, adapter=[adapter, None][i % 2])
        outs = list(completions(drain(engine)).values())
        first = next(x for x in outs if x.adapter)
        given = {"output_token_ids": first.token_ids[:20], "adapter": adapter}
        engine.submit(first.prompt_token_ids, first.params, **given)
        outs += completions(drain(engine)).values()
        engines.assert_clean(engine)
        records = list(engine.decisions)
    assert {"loaded", "suspended", "snapshot", "verified"} <= {x.reason for x in records}
    assert any(x.restored for x in records)
    assert any(0 < x.accepted < x.drafts for x in records)
    assert len(outs) == 5
    reference.check(*outs)
    traces.check(engine, tmp_path / "trace")
