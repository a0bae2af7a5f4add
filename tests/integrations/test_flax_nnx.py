"""The NNX module, and what importing fnllm leaves out."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fnllm
from fnllm.integrations.flax_nnx import CausalLM
from tests import checkpoints


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_fnllm_imports_no_framework():
    script = "import fnllm, sys; fnllm.Engine, fnllm.logprobs, fnllm.rollout; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "jax" in modules
    assert not modules & {"flax.nnx", "torch", "trl", "tunix", "fnllm.integrations"}


def test_the_parameters_are_the_weights_and_the_adapter(tiny):
    model, weights = fnllm.load(tiny)
    halves = {"a": np.ones((2, 64), np.float32), "b": np.zeros((128, 2), np.float32)}
    adapter = {"layers.0.mlp.up_proj": halves}
    module = CausalLM(model, weights, adapter=adapter)
    assert_equal((module.weights, module.adapter), (weights, adapter))
    assert_equal(jax.tree.leaves(nnx.state(module, nnx.LoRAParam)), jax.tree.leaves(adapter))
    assert len(jax.tree.leaves(nnx.state(module))) == len(jax.tree.leaves((weights, adapter)))

    base = module.without_adapter()
    nnx.update(module, jax.tree.map(np.negative, nnx.state(module)))
    assert base.adapter is None and module.adapter is not None
    assert_equal(base.weights, jax.tree.map(np.negative, weights))


def test_a_jitted_step_keeps_each_modules_checkpoint(tiny, tmp_path):
    unchanged = nnx.jit(lambda module: module)
    for folder in tiny, checkpoints.write(tmp_path):
        assert unchanged(CausalLM.from_pretrained(folder)).model.origin.name == str(folder)


def test_what_does_not_fit_the_model_is_refused(tiny):
    model, weights = fnllm.load(tiny)
    with pytest.raises(fnllm.InputError, match="is missing"):
        CausalLM(model, {})
    with pytest.raises(fnllm.InputError, match="is not a linear module"):
        CausalLM(model, weights, adapter={"nowhere": {}})


@pytest.mark.slow
def test_a_step_on_all_the_weights_is_on_policy_and_can_be_saved(tiny, tmp_path):
    shared = {"dtype": "bfloat16", "page_size": 8}
    module = CausalLM.from_pretrained(tiny, **shared)
    optimizer = nnx.Optimizer(module, optax.sgd(0.001), wrt=nnx.Param)
    prompts, options = np.array([[5, 6, 7]] * 2), {"max_tokens": 5, "eos_token_ids": []}

    @nnx.jit
    def step(module, optimizer):
        batch = module.rollout(prompts, np.arange(2), **options)

        def loss(module):
            logprobs = module.logprobs(batch.tokens, batch.mask)
            return -jnp.sum(logprobs), logprobs

        grads, logprobs = nnx.grad(loss, has_aux=True)(module)
        optimizer.update(module, grads)
        return batch, logprobs

    first, _ = step(module, optimizer)
    trained = module.logprobs(first.tokens, first.mask)
    plain = fnllm.logprobs(module.model, module.weights, first.tokens, first.mask, **shared)
    assert (trained == plain).all() and trained.sum() > first.logprobs.sum() + 1
    second, logprobs = step(module, optimizer)
    assert (logprobs == second.logprobs).all()
    fnllm.save(tmp_path, module.model, module.weights)
    before, after = fnllm.load(tiny)[1], fnllm.load(tmp_path)[1]
    assert_equal(after["layers"], module.weights["layers"])
    assert all(jax.tree.leaves(jax.tree.map(lambda x, y: (x != y).any(), before, after)))
