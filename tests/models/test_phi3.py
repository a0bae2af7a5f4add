"""Phi-3 against transformers."""

import jax
import numpy as np
import pytest

import fnllm
from fnllm.models.checkpoint import loader
from fnllm.models.weights import weight_shapes
from tests import engines
from tests.models.test_transformers import IDS, logprobs, random_model, score, small_config

pytestmark = pytest.mark.oracle

TRAINED = 256
FIELDS = {"pad_token_id": 0, "eos_token_id": 2, "original_max_position_embeddings": TRAINED}


def longrope(pairs, **more):
    short, long = (np.linspace(1, x, pairs).tolist() for x in (3, 40))
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long} | more


CASES = {
    "Phi-3 with a window": ({"sliding_window": 40}, {}),
    "Phi-3.5 with LongRoPE": ({}, longrope(8)),
    "Phi-4-mini with a partial RoPE and a tied head": (
        {"tie_word_embeddings": True},
        longrope(6, partial_rotary_factor=0.75),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_small_random_checkpoints_load_and_save(tmp_path, case):
    fields, rope = CASES[case]
    theirs = random_model("phi3", FIELDS | fields, rope)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = logprobs(theirs, IDS)
    np.testing.assert_allclose(score(tmp_path / "theirs"), expected, atol=1e-3, rtol=0)
    assert np.abs(logprobs(random_model("phi3", FIELDS, {}), IDS) - expected).max() > 0.1

    fnllm.save(tmp_path / "ours", *fnllm.load(tmp_path / "theirs", "float32"))
    saved = type(theirs).from_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(logprobs(saved, IDS), expected, atol=1e-5, rtol=0)


def test_an_engine_generates_transformers_logprobs(tmp_path):
    # The sizes of `tiny`, so that the scheduler is the one that other tests compile.
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"hidden_size": 128, "max_position_embeddings": 4096}
    theirs = random_model("phi3", FIELDS | sizes, {})
    theirs.save_pretrained(tmp_path)
    with engines.make(tmp_path, dtype="float32", skip_tokenizer_init=True) as engine:
        [out] = engine.generate([IDS[:7]], engines.greedy(5))
    expected = logprobs(theirs, out.prompt_token_ids + out.token_ids)[-5:]
    np.testing.assert_allclose(out.logprobs, expected, atol=1e-3, rtol=0)


def test_the_context_ends_where_the_long_factors_would_begin(tmp_path):
    def context_length(rope):
        small_config("phi3", FIELDS, rope).save_pretrained(tmp_path)
        return loader.read_model(tmp_path).context_length

    rope = longrope(8)
    assert context_length(rope) == TRAINED
    assert context_length(rope | {"long_factor": rope["short_factor"]}) == 512


def test_the_default_config_has_the_size_of_phi_3_mini(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "phi3"}')
    shapes = weight_shapes(loader.read_model(tmp_path), np.float32)
    assert sum(x.size for x in jax.tree.leaves(shapes)) == pytest.approx(3.82e9, rel=0.005)
