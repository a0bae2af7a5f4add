"""A user's function has one shape in every program."""

import jax
import jax.numpy as jnp
import numpy as np

import fnllm
from fnllm import platforms
from fnllm.models import hooked_layers
from fnllm.models.hooks import trace_hooks
from fnllm.models.traced_function import trace
from fnllm.sampling import logits_processors
from fnllm_kernels import Backend
from fnllm_kernels.fixed_shape import TILE
from tests.hooks.functions import HOOKS

RNG = np.random.default_rng(1)
VOCAB = 300
MIX, SCALE = (RNG.standard_normal(x, np.float32) for x in ((VOCAB, VOCAB), VOCAB))
LOGITS = RNG.standard_normal((2 * TILE + 3, VOCAB), np.float32)


def processed(fn, logits):
    numbers = jnp.zeros(len(logits), np.int32)
    return logits_processors.for_batch(fn)(logits, numbers[:, None], numbers, numbers)


def test_an_accelerator_gives_a_processor_one_shape_in_every_batch(monkeypatch):
    monkeypatch.setattr(platforms, "current", lambda: platforms.named("gpu"))
    run = jax.jit(lambda x: processed(lambda y, *_: y @ MIX - y.sum(), x))
    every = run(LOGITS)
    assert all(np.array_equal(run(LOGITS[-n:]), every[-n:]) for n in (1, 8))
    np.testing.assert_allclose(every, LOGITS @ MIX - LOGITS.sum(1, keepdims=True), atol=1e-3)


def test_a_processors_array_gives_the_same_bits_as_a_constant_and_as_an_argument():
    def run(logits, scale=SCALE):
        return processed(lambda x, *_: x / scale, logits)

    assert np.array_equal(jax.jit(run)(LOGITS[:1]), jax.jit(run)(LOGITS[:1], SCALE))


def test_a_digest_has_no_address_in_it():
    fns = [lambda x, add=lambda a, b: 2 * a + b: jax.lax.reduce(x, 0.0, add, [0]) for _ in "ab"]
    first, second = (trace("", x, jax.ShapeDtypeStruct((4,), np.float32))[0] for x in fns)
    assert first.code == second.code


def test_an_accelerator_gives_a_hook_one_shape_in_every_step(tiny):
    (spec, own), _ = trace_hooks(fnllm.load(tiny)[0], HOOKS)
    by_token = LOGITS[:, :64], np.arange(len(LOGITS)), np.arange(len(LOGITS)) % 2

    def run(n):
        args = 0, own.constants, np.float32([[1], [-2]]), *(x[-n:] for x in by_token)
        return jax.jit(hooked_layers._map_over_tokens, static_argnums=(0, 1))(
            spec, Backend.PALLAS, *args
        )

    every, (state, position, sequence) = run(len(LOGITS)), (x[-2] for x in by_token)
    assert np.array_equal(run(8), every[-8:]) and sequence == 1
    np.testing.assert_allclose(every[-2], HOOKS["steer"].edit(state, position, -2), atol=1e-5)
