"""The derivatives of `logprobs` and `fused_loss` in each mode, and their memory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm import platforms
from fnllm.config import static
from fnllm.models.checkpoint import loader
from fnllm.models.weights import weight_shapes
from fnllm_kernels import Backend
from tests import checkpoints
from tests.models import passes
from tests.training.batches import MASK, PAGE, TOKENS

pytestmark = pytest.mark.slow


def first_layers(folder, count):
    """Each layer takes seconds to differentiate and compile."""
    model, weights = fnllm.load(folder)
    fewer = dataclasses.replace(model, layers=model.layers[:count])
    return fewer, weights | {"layers": weights["layers"][:count]}


@pytest.fixture(scope="module")
def loaded(tiny):
    return first_layers(tiny, 1)


def test_a_teachers_likeliest_tokens_are_a_students_candidates(loaded):
    (model, weights), tokens, mask = loaded, TOKENS[:2, :20], np.arange(20) >= [[3], [9]]
    options = {"min_p": 0.02, **PAGE}
    own, ids, top = fnllm.logprobs(*loaded, tokens, mask, top_logprobs=256, **options)
    logits = np.asarray(passes.Sequence(model, weights).feed(tokens[1, :19]))[-1]
    kept = (logits - logits.max() >= np.log(0.02)) | (np.arange(300) == tokens[1, 19])
    assert 1 < kept.sum() < 256 and np.isfinite(own).all()
    order = np.argsort(-np.where(kept, logits, -np.inf))[: kept.sum()]
    assert ids[1, 19].tolist() == order.tolist() + [-1] * (256 - len(order))
    np.testing.assert_allclose(
        top[1, 19, : len(order)], jax.nn.log_softmax(logits[order]), atol=1e-5
    )
    assert not top[~mask].any()

    def divergence(weights):
        _, found = fnllm.logprobs(model, weights, tokens, mask, candidate_ids=ids, **options)
        return -jnp.sum(jnp.exp(top) * jnp.where(ids < 0, 0, found)), found

    student = jax.jit(jax.grad(divergence, has_aux=True))
    at_teacher, found = student(weights)
    assert found.tolist() == top.tolist()
    elsewhere, _ = student(weights | {"final_norm": 0.9 * weights["final_norm"]})
    assert abs(at_teacher["final_norm"]).max() < 1e-3 * abs(elsewhere["final_norm"]).max()


def test_a_fused_loss_has_the_gradient_of_any_loss(tiny):
    model, weights = first_layers(tiny, 2)
    options = {"return_hidden": True, "max_num_batched_tokens": 150, **PAGE}

    def loss_fn(value_head, coupling, results):
        total, values = results[0].sum(axis=1), results[1] @ value_head
        # The first term depends on sequences of different passes at once.
        return coupling * jnp.tanh((total[0] - total[5]) / 50) + jnp.mean(total**2 + values[:, 1])

    def fused(weights, *args):
        own = functools.partial(loss_fn, *args)
        return fnllm.fused_loss(own, model, weights, TOKENS, MASK, **options)

    def plain(weights, *args):
        checkpointed = options | {"gradient_checkpointing": True}
        return loss_fn(*args, fnllm.logprobs(model, weights, TOKENS, MASK, **checkpointed))

    both = [jax.jit(jax.value_and_grad(x, argnums=(0, 1))) for x in (fused, plain)]
    for coupling in 0.0, 1e7:
        found, expected = (x(weights, jnp.ones(model.width), coupling) for x in both)
        for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert np.linalg.norm(x - y) < 1e-4 * np.linalg.norm(y)


def test_second_derivatives_in_forward_and_reverse_mode(loaded):
    model, weights = loaded

    def loss(gain, head_gain):
        scaled = jax.tree.map(lambda x: gain * x, weights) | {"head": head_gain * weights["head"]}
        return jnp.sum(fnllm.logprobs(model, scaled, TOKENS[:2, :9], **PAGE) ** 2)

    slope = jax.grad(loss)
    forward = jax.jit(lambda at, along: jax.jvp(slope, at, along))
    reverse = jax.jit(jax.grad(slope, argnums=(0, 1)))(1.0, 1.0)
    for along, found in zip(np.eye(2, dtype=np.float32), reverse, strict=True):
        above, at, below = (forward(tuple(1 + x * along), tuple(along)) for x in (1e-3, 0, -1e-3))
        np.testing.assert_allclose(at[1], (above[0] - below[0]) / 2e-3, rtol=0.01)
        np.testing.assert_allclose(found, at[1], rtol=1e-4)


def test_each_mapped_fused_loss_takes_its_own_cotangent(loaded):
    (model, weights), tokens = loaded, TOKENS[:3, None, :9]

    def loss(scale, tokens):
        own = weights | {"final_norm": scale * weights["final_norm"]}
        return fnllm.fused_loss(jnp.sum, model, own, tokens, **PAGE)

    each = jax.vmap(jax.grad(loss), (None, 0))(1.0, tokens)
    found = jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, tokens) @ jnp.array([1.0, -2, 0]))(1.0)
    np.testing.assert_allclose(found, each[0] - 2 * each[1], rtol=1e-5)


def test_values_and_derivatives(qwen3_5):
    model, weights = fnllm.load(qwen3_5, "float32")
    options = {"return_entropy": True, "return_hidden": True, "max_num_batched_tokens": 40}
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: x * rng.standard_normal(x.shape, np.float32), weights)

    @jax.jit
    def along(step):
        def at(step):
            moved = jax.tree.map(lambda x, y: x + step * y, weights, direction)
            return fnllm.logprobs(model, moved, TOKENS, MASK, dtype="float32", **options, **PAGE)

        return jax.jvp(at, (step,), (1.0,))

    (logprob, entropy, hidden), slopes = jax.device_get(along(0.0))
    logits = passes.Sequence(model, weights).feed(TOKENS[5, :149])
    every, head = np.asarray(jax.nn.log_softmax(logits)), np.asarray(weights["head"][:300])
    close = functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=0)
    close(logprob[5, 1:149], every[range(148), TOKENS[5, 1:149]])
    close(entropy[5, 1:149], -(np.exp(every) * every).sum(axis=1)[:-1])
    close(hidden[5, :149] @ head.T * model.logit_gain, logits)
    assert not any(x[~MASK].any() for x in (logprob, entropy, hidden, *slopes))

    for slope, above, below in zip(slopes, along(5e-4)[0], along(-5e-4)[0], strict=True):
        assert np.linalg.norm((above - below) / 1e-3 - slope) < 0.01 * np.linalg.norm(slope)


def test_a_processor_may_fail_where_no_token_is_scored(loaded):
    def anneal(gain, logits, tokens, position, index):
        return jnp.where(index == 1, -jnp.inf, gain * logits / jnp.sqrt(position - 2.0))

    def loss(weights, gain):
        tokens, mask = TOKENS[:2, :6], [[0, 0, 0, 1, 1, 0], [0] * 6]
        processor = jax.tree_util.Partial(anneal, gain)
        return fnllm.logprobs(loaded[0], weights, tokens, mask, logits_processor=processor).sum()

    grads = jax.tree.leaves(jax.grad(loss, argnums=(0, 1))(loaded[1], 0.5))
    assert all(np.isfinite(x).all() and x.any() for x in grads)


def test_the_gradient_lowers_for_a_gpu_with_x64_on(checkpoint_of, monkeypatch):
    model, _ = first_layers(checkpoint_of("qwen3_5_moe_text"), 2)
    monkeypatch.setattr(platforms, "current", lambda: platforms.GPU)
    monkeypatch.setattr(static, "choose_backend", lambda *_: Backend.PALLAS)

    def loss(weights):
        return fnllm.fused_loss(jnp.sum, model, weights, TOKENS, MASK, top_p=0.9)

    with jax.enable_x64():
        traced = jax.jit(jax.grad(loss)).trace(weight_shapes(model, jnp.float32))
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    for kernel in "attention_dq", "attention_dkv", "gate_backward", "grouped_outer_product":
        assert kernel in program


def test_memory_follows_a_pass_and_not_the_batch(tmp_path):
    model = loader.read_model(checkpoints.write(tmp_path, {"vocab_size": 32_000}))
    batch, length = 64, 256

    def loss(weights, tokens):
        return sum(x.sum() for x in fnllm.logprobs(model, weights, tokens, return_entropy=True))

    given = weight_shapes(model, jnp.float32), jnp.zeros((batch, length), jnp.int32)
    memory = jax.jit(jax.value_and_grad(loss)).lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * batch * length * model.vocab_size / 3
