"""`logprobs` on a mesh. The gradients are compared with torch's in test_gradients.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import fnllm
from tests import engines
from tests.training import batches
from tests.training.batches import PAGE

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")

TOKENS = np.array([engines.prompt(20, i // 2) + engines.prompt(10, i) for i in range(8)])
ADVANTAGE = np.random.default_rng(0).standard_normal(TOKENS.shape, np.float32)


def assert_close(found, expected):
    for x, y in zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True):
        assert np.linalg.norm(x - y) <= 1e-4 * np.linalg.norm(y)


@pytest.mark.slow
def test_a_step_with_sharded_weights_state_and_data_is_that_of_one_device(tiny):
    (model, weights), optimizer = fnllm.load(tiny, "float32"), optax.sgd(1e-2, momentum=0.9)

    def step(mesh, params, state, tokens, advantage):
        def loss(params):
            def loss_fn(new):
                return params["gain"][0] * jnp.sum(new * advantage), new

            args = model, params["weights"], tokens
            return fnllm.fused_loss(loss_fn, *args, has_aux=True, mesh=mesh, **PAGE)

        grads, new = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, new

    params, step = {"weights": weights, "gain": jnp.ones(2)}, jax.jit(step, static_argnums=0)
    given = params, optimizer.init(params), TOKENS, ADVANTAGE
    *expected, bits = step(None, *given)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "fsdp"))
    with jax.set_mesh(mesh):
        *found, new = step(mesh, *jax.device_put(given, NamedSharding(mesh, PartitionSpec("fsdp"))))
    assert new.tolist() == bits.tolist()
    assert_close(found, expected)
    assert all(2 * x.addressable_shards[0].data.size == x.size for x in jax.tree.leaves(found))


@pytest.mark.slow
def test_a_tensor_parallel_adapter_has_the_samplers_bits_and_one_devices_gradient(checkpoint_of):
    folder = checkpoint_of("qwen3_moe")
    whole, shared = fnllm.load(folder), fnllm.load(folder, mesh=engines.mesh(2))
    adapter = batches.trained(whole[0], rank=4)
    batch = batches.rollout(*shared, adapter=adapter)

    def gradient(model, weights, batch):
        def loss(adapter, weights):
            new = fnllm.logprobs(model, weights, batch.tokens, batch.mask, adapter=adapter, **PAGE)
            return new.sum(), new

        return jax.jit(jax.grad(loss, has_aux=True))(adapter, weights)

    found, new = gradient(*shared, batch)
    assert new.tolist() == batch.logprobs.tolist()
    assert_close(found, gradient(*whole, jax.device_get(batch))[0])


def test_the_meshes_that_are_refused(tiny):
    explicit = Mesh(jax.devices()[:2], "data", axis_types=AxisType.Explicit)
    with pytest.raises(fnllm.InputError, match="must have Auto axes"):
        fnllm.logprobs(*fnllm.load(tiny), TOKENS, mesh=explicit)
    with pytest.raises(fnllm.InputError, match="loaded without one"):
        fnllm.logprobs(*fnllm.load(tiny, mesh=engines.mesh(2)), TOKENS, mesh=engines.mesh(2))
