"""Gemma 4's later layers need more from an earlier stage than the residual stream."""

import pytest

import fnllm
from tests.engines import bits, greedy, prompt

pytest.importorskip("torch")
from tests.models.test_families import config_of, random_model

pytestmark = [pytest.mark.slow, pytest.mark.oracle]

SIZES = {"max_model_len": 64, "max_num_batched_tokens": 8, "max_num_seqs": 4, "page_size": 16}
SIZES |= {"kv_cache_memory_bytes": "4MiB", "host_cache_bytes": 0, "num_scheduler_steps": 1}


def test_shared_kv_and_layer_embeddings_cross_stages(tmp_path):
    """The second stage has the two layers that reuse KV, and none of their own."""
    random_model(config_of("gemma4 with shared KV")).save_pretrained(tmp_path)

    def generate(stages):
        options = {"pipeline_parallel_size": stages, "skip_tokenizer_init": True}
        with fnllm.Engine(tmp_path, **SIZES, **options) as engine:
            outs = engine.generate([prompt(50), prompt(9, 1)], greedy(6, logprobs=2))
            return list(map(bits, outs)), engine.fingerprint()

    assert generate(2) == generate(1)
