"""On Hopper, the ratio is 1, and the backward kernels agree with forward mode in plain JAX."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from experiments.shapes import SHAPES
from fnllm.models.checkpoint import loader
from fnllm.models.weights import dummy_weights
from tests import engines
from tests.marks import needs_gpu
from tests.training import batches

pytestmark = [needs_gpu, pytest.mark.slow]

FEW = {"num_hidden_layers": 2, "vocab_size": 16384}
CONFIGS = {
    "windows": SHAPES["Gemma-3-1B"]
    | FEW
    | {"sliding_window_pattern": 2, "tie_word_embeddings": False},
    "latent": SHAPES["DeepSeek-R1"]
    | FEW
    | {
        "n_routed_experts": 16,
        "first_k_dense_replace": 1,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "quantization_config": None,
    },
    "delta rule": SHAPES["Qwen3.5-0.8B"] | FEW | {"full_attention_interval": 2},
    "mamba": SHAPES["Granite-4.0-H-Micro"] | FEW | {"layer_types": ["mamba", "attention"]},
}
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 200}
PROMPT, NEW = 600, 40


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_on_shared_prompts(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    model = loader.read_model(tmp_path)
    weights = dummy_weights(model, jnp.float32)
    prompts = np.array([engines.prompt(PROMPT, i % 2) for i in range(6)])
    options = SAMPLING | {"max_tokens": NEW, "eos_token_ids": []}
    batch = fnllm.rollout(model, weights, prompts, np.arange(6), **options)
    advantage = np.random.default_rng(0).standard_normal(batch.mask.shape, np.float32)
    given, options = (batch.tokens, batch.mask), SAMPLING | {"max_num_batched_tokens": 1280}

    def loss_fn(new):
        return jnp.sum(new * advantage), new

    def fused(weights):
        return fnllm.fused_loss(loss_fn, model, weights, *given, has_aux=True, **options)

    def plain(weights):
        return loss_fn(fnllm.logprobs(model, weights, *given, **options))

    with batches.shared_tokens() as saved:
        gradient, found = jax.jit(jax.grad(fused, has_aux=True))(weights)
    assert saved == [2 * (PROMPT - PROMPT % 64)] * 2
    assert found.tolist() == batch.logprobs.tolist()
    slope = jax.jit(lambda *x: jax.jvp(plain, x[:1], x[1:], has_aux=True)[1])
    leaves, tree = jax.tree.flatten(gradient)
    for i, leaf in enumerate(leaves):
        along = tree.unflatten(x * (i == j) for j, x in enumerate(leaves))
        np.testing.assert_allclose(slope(weights, along), jnp.sum(leaf**2), rtol=0.05)
    assert jnp.any(gradient["embedding"] != 0)
