"""On Hopper, neither the persistent kernel nor cascade attention changes a bit."""

import json
import math
from unittest import mock

import pytest

import fnllm
from experiments.shapes import SHAPES
from fnllm.device import cascade
from fnllm.models import persistent
from fnllm.tools.verify import local
from fnllm.tools.verify.disturbances import DISTURBANCES
from tests import engines
from tests.marks import needs_hopper

pytestmark = [needs_hopper, pytest.mark.slow]

FEW = {"num_hidden_layers": 4, "vocab_size": 4096}
DENSE = SHAPES["Qwen3-0.6B"] | FEW
WINDOWS = SHAPES["Gemma-3-1B"] | FEW | {"sliding_window_pattern": 4, "num_key_value_heads": 4}
EXPERTS = SHAPES["Qwen3-30B-A3B"] | FEW | {"num_experts": 64}
COMMON = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 2048}
PAGE, SAMPLES, LONGEST = 64, 36, 90


def folder_of(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def requests():
    """Three groups of samples, whose prompts end within a segment, and which end one by one."""
    for length in 1700, 1280, 1100:
        for i in range(SAMPLES):
            tokens = math.ceil(LONGEST * (1 - math.log(i + 1, SAMPLES) ** 3 / 2) - 2 * (i > 4))
            options = engines.TWO_TOKENS if i % 2 else {}
            params = engines.greedy(tokens, temperature=1, seed=i, logprobs=2, **options)
            yield engines.prompt(length, length), params


@pytest.mark.parametrize(
    ("config", "pages", "formats", "options"),
    [
        pytest.param(DENSE, 230, {"kv_cache_dtype": "fp8"}, {"num_scheduler_steps": 1}, id="fp8"),
        pytest.param(WINDOWS, 230, {}, {}, id="windows"),
        pytest.param(EXPERTS, 230, {}, {"speculative_tokens": 2}, id="experts-drafts"),
    ],
)
def test_steps_of_every_size_have_the_bits_of_the_separate_kernels(
    tmp_path, monkeypatch, config, pages, formats, options
):
    folder, (prompts, params) = folder_of(config, tmp_path), zip(*requests(), strict=True)
    monkeypatch.setattr(engines, "PAGE", PAGE)
    monkeypatch.setattr(cascade, "LEAST_SAVED_BYTES", 1)
    arena = engines.options(folder, pages, **formats)["kv_cache_memory_bytes"]
    common = COMMON | formats | {"page_size": PAGE, "kv_cache_memory_bytes": arena}
    alone = engines.ALONE | {"max_num_batched_tokens": 2048}
    with (
        mock.patch.object(persistent, "supports", return_value=False),
        fnllm.Engine(folder, **common | alone) as engine,
    ):
        expected = engine.generate(prompts, params)
        assert set(engine.steps_by_kernel) == {"separate"}
    sizes = {"max_num_seqs": 128, "max_num_batched_tokens": 128, "host_cache_bytes": 0}
    with fnllm.Engine(folder, **common | sizes | options) as engine:
        found = engine.generate(prompts, params)
        assert list(map(engines.bits, found)) == list(map(engines.bits, expected))
        assert "preempted" in engines.reasons(engine)
        assert set(engine.steps_by_kernel) == {"separate", "persistent", "cascade"}


def test_verify_has_a_row_for_each(tmp_path):
    folder = folder_of(DENSE | {"num_hidden_layers": 6}, tmp_path)
    rows = list(local.verify(folder, [x for x in DISTURBANCES if x.kernel], load_format="dummy"))
    assert [(x.disturbance, x.verdict) for x in rows] == [
        ("persistent kernel", "identical"),
        ("cascade attention", "identical"),
    ]
