"""Activations, the experts' biases and the router's vectors, against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    Activation,
    Backend,
    ClampedSwiglu,
    Routing,
    SoftCap,
    matmul,
    mix_experts,
    route,
)
from fnllm_kernels.derivatives import differentiable
from fnllm_kernels.matmul.portable import activate
from tests.kernels.arrays import among_nans, assert_same_bits, normal
from tests.kernels.test_experts import Mixture
from tests.marks import slow

UNGATED = {
    Activation.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Activation.RELU: jax.nn.relu,
    Activation.RELU2: lambda x: jax.nn.relu(x) ** 2,
    SoftCap(30): lambda x: 30 * jnp.tanh(x / 30),
}
SWIGLU = ClampedSwiglu(limit=1.5, alpha=1.702)
POINTS = np.float32([*np.linspace(-8, 8, 121), 0, 1e-3, -90, 90, -4096, 4096])


def clamped_swiglu(sums):
    gate, up = jnp.split(sums, 2, axis=-1)
    gate = jnp.minimum(gate, 1.5)
    return (jnp.clip(up, -1.5, 1.5) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def assert_close(found, expected, tolerance):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float32(x) - y) < tolerance * np.linalg.norm(y)


@pytest.mark.parametrize("activation", UNGATED, ids=str)
def test_formulas_and_their_derivatives(activation):
    @jax.jit
    def both(x):
        ours = functools.partial(activate, activation, ungated=True)
        return [jax.vmap(jax.value_and_grad(fn))(x) for fn in (ours, UNGATED[activation])]

    np.testing.assert_allclose(*both(POINTS), rtol=1e-6, atol=5e-6)


@pytest.mark.parametrize(
    ("activation", "backend"),
    [
        (Activation.GELU, Backend.NATIVE),
        slow(SoftCap(30), Backend.NATIVE),
        slow(Activation.GELU, Backend.PORTABLE),
        slow(SoftCap(30), Backend.XLA),
    ],
    ids=str,
    indirect=["backend"],
)
def test_an_ungated_product(activation, backend):
    x, weight = normal(0, 3, 8, dtype=np.float32), normal(1, len(POINTS), 8, dtype=np.float32)
    options = {"dtype": np.float32, "activation": activation, "backend": backend}
    run = jax.jit(functools.partial(matmul, **options))
    out = run(x, weight, POINTS)
    np.testing.assert_allclose(out, UNGATED[activation](x @ weight.T + POINTS), 1e-5, 1e-5)
    if backend is not Backend.XLA:
        assert_same_bits(run(among_nans(x, 7, 13), weight, POINTS)[7:10], out)


def test_a_gate_alone_takes_the_clamped_swiglu():
    with pytest.raises(ValueError, match="without a gate"):
        activate(SWIGLU, POINTS, ungated=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "backend"),
    [(SWIGLU, Backend.NATIVE), (Activation.RELU2, Backend.NATIVE), (SWIGLU, Backend.PORTABLE)],
    ids=str,
    indirect=["backend"],
)
def test_a_layer_of_experts_with_biases_and_gains(activation, backend):
    """The router reads a wider input than the experts, as with Nemotron's latent ones."""
    mixture, routing = Mixture(9, 4, width=24, inner=16, dtype=np.float32), Routing(4, 2)
    up = mixture.gate_up[:, : 32 if activation is SWIGLU else 16]
    shapes = (9, 40), (4, 40), (4,), (4,), up.shape[:2], (4, 24)
    more = [normal(i, *shape, dtype=np.float32, scale=0.5) for i, shape in enumerate(shapes)]
    options = {"live": np.int32(9), "backend": backend}

    def ours(x, up, down, wide, router, logit_bias, gains, up_bias, down_bias):
        choice = differentiable(route)(
            routing, wide, router, logit_bias=logit_bias, gains=gains, **options
        )
        own = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation}
        return differentiable(mix_experts)(routing, x, choice, up, down, **own, **options)

    def plain(x, up, down, wide, router, logit_bias, gains, up_bias, down_bias):
        logits, expert = jax.lax.top_k(wide @ router.T + logit_bias, 2)
        sums = jnp.einsum("ti,teoi->teo", x, up[expert]) + up_bias[expert]
        inner = UNGATED.get(activation, clamped_swiglu)(sums)
        outputs = jnp.einsum("tei,teoi->teo", inner, down[expert]) + down_bias[expert]
        return jnp.einsum("te,teo->to", jax.nn.softmax(logits) * gains[expert], outputs)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradient(fn, *args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(mixture.shared)

    args = mixture.x, up, mixture.down, *more
    assert_close(with_gradient(ours, *args), with_gradient(plain, *args), 1e-5)
