"""Routing and the mixture against float64 references, and their invariance bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    Backend,
    ExpertChoice,
    Routing,
    mix_experts,
    route,
)
from fnllm_kernels import experts as experts_kernel
from fnllm_kernels.derivatives import differentiable
from tests.kernels.arrays import among_nans, assert_same_bits, lower_for_cuda, normal, spec

pytestmark = [pytest.mark.slow_if_portable, pytest.mark.usefixtures("faithful_interpreter")]

ROUTINGS = {
    "softmax": Routing(72, 3, normalized=False),
    "shared gate": Routing(64, 2, gates_shared=True),
    "groups": Routing(32, 4, sigmoid=True, gain=2.5, groups=4, kept_groups=2),
    "sigmoid": Routing(8, 2, sigmoid=True, normalized=False),
}
routed = jax.jit(route, static_argnums=0, static_argnames="backend")
mixed = jax.jit(mix_experts, static_argnums=0, static_argnames="backend")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def choice_of(routing, logits, bias):
    own = logits[:, : routing.experts]
    scores = sigmoid(own) if routing.sigmoid else np.exp(own) / np.exp(own).sum(1, keepdims=True)
    keys = scores + (0 if bias is None else bias[: routing.experts])
    groups = keys.reshape(len(keys), routing.groups, -1)
    worst = np.argsort(-np.sort(groups)[..., -2:].sum(-1))[:, routing.kept_groups :]
    groups[np.arange(len(keys))[:, None], worst] = -np.inf
    expert = np.argsort(-keys, kind="stable")[:, : routing.chosen]
    weight = np.take_along_axis(scores, expert, axis=1)
    weight *= routing.gain / (weight.sum(1, keepdims=True) if routing.normalized else 1)
    shared = sigmoid(logits[:, routing.experts]) if routing.gates_shared else np.ones(len(keys))
    return ExpertChoice(expert, np.c_[weight, shared])


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_matches_reference_in_any_batch(backend, name):
    routing, x, router = ROUTINGS[name], normal(0, 5, 576), normal(1, 128, 576, scale=0.05)
    bias = normal(2, 128, dtype=np.float32, scale=0.3) if routing.sigmoid else None
    choice = routed(routing, x, router, bias, live=5, backend=backend)
    expected = choice_of(routing, x.astype(np.float64) @ router.astype(np.float64).T, bias)
    np.testing.assert_array_equal(choice.expert, expected.expert)
    np.testing.assert_allclose(choice.weight, expected.weight, rtol=2e-5)

    crowded = routed(routing, among_nans(x, 6, 16), router, bias, live=16, backend=backend)
    assert crowded.expert.min() >= 0 and crowded.expert.max() < routing.experts
    for among, alone in zip(crowded, choice, strict=True):
        assert_same_bits(among[6:11], alone)


def test_takes_any_multiple_of_8_and_float16(backend):
    if not backend.is_pallas:
        pytest.skip("only the Pallas version has layouts")
    routing, mixture = Routing(20, 2, gates_shared=True), Mixture(2, 20, 2, 200, 40, jnp.float16)
    router = normal(0, 24, 200, dtype=jnp.float16, scale=0.1)
    choice = routed(routing, mixture.x, router, live=2, backend=backend)
    expected = choice_of(routing, np.float64(mixture.x) @ np.float64(router).T, None)
    np.testing.assert_array_equal(choice.expert, expected.expert)
    np.testing.assert_allclose(choice.weight, expected.weight, rtol=2e-5)
    mixture.check(out := mixture.run(backend, padded=8))
    assert out.dtype == jnp.float16


def test_of_equal_experts_and_groups_the_first_win(backend):
    zeros = np.zeros((64, 64), jnp.bfloat16), np.zeros(64, np.float32)
    choice = routed(ROUTINGS["groups"], normal(0, 1, 64), *zeros, live=1, backend=backend)
    assert choice.expert.tolist() == [[0, 1, 2, 3]]


class Mixture:
    def __init__(self, tokens, experts=16, chosen=2, width=128, inner=64, dtype=jnp.bfloat16):
        rng, random = np.random.default_rng(0), functools.partial(normal, dtype=dtype)
        self.routing = Routing(experts, chosen)
        self.x, self.shared = random(1, tokens, width), random(2, tokens, width)
        self.gate_up = random(3, experts, 2 * inner, width, scale=width**-0.5)
        self.down = random(4, experts, width, inner, scale=inner**-0.5)
        self.expert = np.int32([rng.permutation(experts)[:chosen] for _ in range(tokens)])
        self.weight = rng.random((tokens, chosen + 1), np.float32)

    def run(self, backend, rows=slice(None), padded=None, held=slice(0, None)):
        x, shared, weight = (y[rows] for y in (self.x, self.shared, self.weight))
        live, total = len(x), padded or len(x)
        x, shared, weight = (among_nans(y, 0, total) for y in (x, shared, weight))
        choice = ExpertChoice(np.resize(self.expert[rows], (total, self.routing.chosen)), weight)
        args = self.routing, x, choice, self.gate_up[held], self.down[held], shared
        return np.asarray(mixed(*args, first=held.start, live=live, backend=backend))[:live]

    def check(self, out, held=slice(None)):
        expected = self.shared * self.weight[:, -1:].astype(np.float64)
        for expert in range(self.routing.experts)[held]:
            token, place = np.nonzero(self.expert == expert)
            sums = self.x[token].astype(np.float64) @ self.gate_up[expert].astype(np.float64).T
            gate, up = np.split(sums, 2, axis=1)
            term = (gate * sigmoid(gate) * up) @ self.down[expert].astype(np.float64).T
            expected[token] += term * self.weight[token, place, None]
        error = np.linalg.norm(out - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert error.max() < 2**-7


def test_a_token_has_the_same_bits_in_any_batch(backend):
    mixture = Mixture(20)
    mixture.check(together := mixture.run(backend, padded=24))
    assert_same_bits(mixture.run(backend, slice(5, 8), padded=8), together[5:8])
    assert_same_bits(mixture.run(backend, slice(19, 20)), together[19:])


def test_no_token_is_dropped_when_all_want_the_same_experts(backend):
    mixture = Mixture(40)
    mixture.expert[:] = 11, 4
    unused = ~np.isin(np.arange(16), [11, 4])
    mixture.gate_up[unused], mixture.down[unused] = np.nan, np.nan
    mixture.check(mixture.run(backend))


def test_experts_that_are_held_elsewhere_add_nothing(backend):
    mixture = Mixture(8)
    mixture.check(mixture.run(backend, held=slice(4, 8)), slice(4, 8))


def test_every_size_of_step_has_the_same_bits_at_real_widths(backend):
    if backend is not Backend.PALLAS:
        pytest.skip("too slow off a GPU")
    mixture = Mixture(2048, experts=64, chosen=6, width=2048, inner=768)
    mixture.check(together := mixture.run(backend))
    for tokens in 8, 16, 32, 64, 128, 512:
        assert_same_bits(mixture.run(backend, slice(tokens - 3), tokens), together[: tokens - 3])


@pytest.mark.parametrize("version", [Backend.PORTABLE, Backend.PALLAS, Backend.DIFFERENTIABLE])
@pytest.mark.parametrize(("tokens", "used"), [(64, 4), (64, 32), (300, 9)])
def test_the_tiles_follow_the_experts_in_use(version, tokens, used):
    rng, live = np.random.default_rng(0), tokens - 3
    expert = np.int32([rng.permutation(used)[:4] for _ in range(tokens)])
    align = experts_kernel.KERNEL.get("align", version)
    groups, token, row = jax.jit(align, static_argnums=(2, 3))(expert, live, 32, 32)
    needed = -(-np.bincount(expert[:live].ravel()) // groups.size)
    assert groups.count == needed.sum() <= len(groups.owner)
    assert (row[live:] == -1).all() and len(np.unique(row[:live])) == 4 * live
    np.testing.assert_array_equal(groups.owner[row[:live] // groups.size], expert[:live])
    assert (token[row[:live]] == np.arange(live)[:, None]).all()


def test_the_gradient_path_matches_reference():
    mixture = Mixture(20)
    choice = ExpertChoice(mixture.expert, mixture.weight)
    args = mixture.routing, mixture.x, choice, mixture.gate_up, mixture.down, mixture.shared
    mixture.check(np.asarray(mixed(*args, live=None, backend=Backend.DIFFERENTIABLE)))


@pytest.mark.parametrize(("tokens", "held"), [(40, slice(0, 4)), (300, slice(2, 5))])
def test_the_backward_kernels_match_plain_jax(backend, tokens, held):
    if not backend.is_pallas or (backend is Backend.INTERPRET and tokens > 40):
        pytest.skip("the others differentiate plain JAX, and the interpreter is slow")
    mixture = Mixture(tokens, experts=6)
    mixture.expert[mixture.expert == 3] = 5  # So that one has no tokens.
    mixture.expert[(mixture.expert == 5).all(axis=1)] = 0, 5
    floats = mixture.x, mixture.weight, mixture.gate_up[held], mixture.down[held], mixture.shared

    def gradients(mix, dtype, **options):
        def run(x, weight, *rest):
            choice = ExpertChoice(jnp.array(mixture.expert), weight)
            return mix(mixture.routing, x, choice, *rest, first=held.start, **options)

        given = (x if x.dtype == np.float32 else x.astype(dtype) for x in floats)
        cotangent = normal(5, *mixture.x.shape).astype(dtype)
        return jax.jit(lambda *args: jax.vjp(run, *args)[1](cotangent))(*given)

    found = gradients(differentiable(mix_experts), jnp.bfloat16, live=tokens, backend=backend)
    expected = gradients(mix_experts, np.float32, live=None, backend=Backend.DIFFERENTIABLE)
    for x, y in zip(found, expected, strict=True):
        assert np.linalg.norm(np.asarray(x, np.float32) - y) < 0.01 * np.linalg.norm(y)


def layer(routing, x, router, bias, gate_up, down, live):
    choice = route(routing, x, router, bias, live=live, backend=Backend.PALLAS)
    return mix_experts(routing, x, choice, gate_up, down, x, live=live, backend=Backend.PALLAS)


@pytest.mark.parametrize("tokens", [8, 64, 2048])
def test_lowers_for_cuda_to_five_launches(tokens):
    routing = Routing(256, 8, sigmoid=True, groups=8, kept_groups=4)
    x, router = spec(jnp.bfloat16, tokens, 7168), spec(jnp.bfloat16, 256, 7168)
    experts = spec(jnp.bfloat16, 256, 4096, 7168), spec(jnp.bfloat16, 256, 7168, 2048)
    args = x, router, spec(jnp.float32, 256), *experts, spec(jnp.int32)
    program = lower_for_cuda(functools.partial(layer, routing), *args)
    assert program.count("custom_call @mosaic_gpu") == 5
    assert ("stablehlo.gather" in program) == (tokens > 8)
