"""An Engine and `rollout` on a mesh of one process's devices."""

import jax
import numpy as np
import pytest

import fnllm
from tests import adapters, checkpoints, engines, meshes
from tests.engines import bits, greedy, prompt
from tests.training import batches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's"),
]


@pytest.fixture(scope="module")
def folder(checkpoint_of):
    return checkpoint_of(meshes.MODEL_TYPE)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """As deep as `tiny`, so that at the usual sizes its engines share their scheduler."""
    config = {"num_hidden_layers": checkpoints.CONFIG["num_hidden_layers"]}
    return checkpoints.write_any(tmp_path_factory.mktemp("deep"), meshes.MODEL_TYPE, config)


@pytest.fixture(scope="module")
def on_one_device(folder):
    return meshes.alone(folder, max_num_batched_tokens=8)


def test_a_crowd_is_exact_and_near_one_device(folder, on_one_device):
    with meshes.start(folder, tensor_parallel_size=2, overlap=True) as engine:
        outs = meshes.crowd(engine)
        [scores] = engine.score([outs[0].prompt_token_ids + outs[0].token_ids])
        engines.assert_clean(engine)
    alone = meshes.alone(folder, tensor_parallel_size=2)
    assert list(map(bits, outs)) == list(map(bits, alone))
    assert scores[-20:] == outs[0].logprobs
    meshes.assert_near(outs, on_one_device)


def test_each_device_holds_only_its_share(deep):
    def held(tree):
        shards = [x for leaf in jax.tree.leaves(tree) for x in leaf.addressable_shards]
        return [sum(x.data.nbytes for x in shards if x.device == y) for y in jax.devices()]

    with engines.make(deep) as one, engines.make(deep, tensor_parallel_size=2) as two:
        whole, shared = engines.runner(one), engines.runner(two)
        assert two.sizing.pages == one.sizing.pages
        assert held(shared.device.arena) == [whole.device.arena.nbytes // 2] * 2 + [0, 0]
        assert held(shared.weights) == [two.sizing.device_bytes["weights"]] * 2 + [0, 0]
        assert held(shared.weights)[0] < 0.53 * held(whole.weights)[0]
        assert two.sizing.readings.local_ranks == 2
        assert two.fingerprint() != one.fingerprint()


def test_weights_in_memory_may_be_whole_or_shares(deep):
    mesh, request = engines.mesh(1, 2), ([prompt(5)], greedy(3))
    (model, weights), (shared, shares) = fnllm.load(deep), fnllm.load(deep, mesh=mesh)
    options = engines.options(deep, mesh=mesh)
    doubled = jax.tree.map(lambda x: 2 * np.asarray(x), weights)

    def logprobs(engine):
        return engine.generate(*request)[0].logprobs

    with engines.make(deep, tensor_parallel_size=2) as engine:
        expected = logprobs(engine)
    with fnllm.Engine(shared, weights=shares, **options) as engine:
        assert logprobs(engine) == expected
    with fnllm.Engine(model, weights=doubled, **options) as engine:
        assert logprobs(engine) != expected
        engine.update_params(weights)
        engine.sleep()
        engine.wake_up()
        assert logprobs(engine) == expected


def test_an_engine_works_beside_a_trainer_that_has_set_a_mesh(folder):
    def life(weights):
        with meshes.start(folder, tensor_parallel_size=2) as engine:
            engine.update_params(weights)
            return engine.fingerprint(), bits(engine.generate([prompt(5)], greedy(3, seed=0))[0])

    expected = life(weights := fnllm.load(folder)[1])
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        assert life(jax.device_put(weights, jax.sharding.PartitionSpec("data"))) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 8}, "JAX has 4 cpu device"),
        ({"tensor_parallel_size": 4, "mesh": (2,)}, "but the mesh has 2 devices"),
        ({"peer_timeout": 5}, "no effect with a single process"),
    ],
)
def test_refusals(folder, options, message):
    mesh = {"mesh": engines.mesh(*options["mesh"])} if "mesh" in options else {}
    with pytest.raises(fnllm.InputError, match=message):
        fnllm.Engine(folder, **options | mesh)


def test_a_draft_model_that_cannot_be_shared_is_named(folder, tmp_path):
    draft = checkpoints.write_any(tmp_path, "kimi_linear", {"linear_num_heads": 3})
    with pytest.raises(fnllm.InputError, match="draft_model: 2 devices cannot share"):
        fnllm.Engine(folder, tensor_parallel_size=2, draft_model=draft)


@pytest.mark.optimized
def test_rollout_with_an_adapter_has_the_engines_bits(folder, tmp_path):
    model, weights = fnllm.load(folder, mesh=engines.mesh(2))
    fnllm.save_adapter(tmp_path, model, adapter := batches.trained(model, rank=4))
    params = [batches.params(seed, ignore_eos=True, logprobs=2) for seed in batches.SEEDS]
    with engines.make(folder, max_loras=1, tensor_parallel_size=2, **engines.SMALL) as engine:
        outs = engine.generate(batches.PROMPTS, params, adapter=tmp_path)
    batches.assert_rows(batches.rollout(model, weights, adapter=adapter), outs)


def test_a_draft_model_is_shared_too(folder, tiny):
    drafting = {"draft_model": tiny, "speculative_tokens": 2}
    outs = meshes.alone(folder, tensor_parallel_size=2, **drafting)
    assert list(map(bits, outs)) == list(map(bits, meshes.alone(folder, tensor_parallel_size=2)))


def test_an_encoder_decoder_with_an_adapter(tmp_path):
    folder = checkpoints.write(tmp_path / "t5", model_type="t5")
    adapter = adapters.write(tmp_path / "adapter", folder)

    def generate(**options):
        with fnllm.Engine(
            folder, max_model_len=64, max_num_seqs=2, max_loras=1, **options
        ) as engine:
            return engine.generate([prompt(40)], greedy(12, logprobs=2), adapter=adapter)

    meshes.assert_near(generate(tensor_parallel_size=3), generate())
