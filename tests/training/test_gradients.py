"""Gradients against torch's. They are saved like weights, which gives them torch's names."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import fnllm
from tests import engines
from tests.marks import slow
from tests.training import batches

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oracle

TEMPERATURE, STEM = 0.8, engines.prompt(70)
# Two rows, each of two sequences and padding. Three of the sequences begin alike.
SEQUENCES = [
    STEM + engines.prompt(40, 1),
    STEM[:40] + engines.prompt(10, 2),
    STEM[:35] + engines.prompt(65, 3),
    engines.prompt(12, 4),
]
FIRST_SCORED = 1, 30, 45, 9
ADVANTAGES = [np.random.default_rng(0).standard_normal(len(x), np.float32) for x in SEQUENCES]
# The share of each tensor's gradient, by its norm, that may be wrong.
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.15}


def packed(each):
    rows = np.concatenate(each[:2]), np.concatenate(each[2:])
    return np.stack([np.pad(x, (0, 170 - len(x))) for x in rows])


def ours(model, weights, adapter, dtype, fused=True, **options):
    def loss_fn(results):
        logprob, entropy = results
        return (packed(ADVANTAGES) * logprob + entropy).sum()

    def loss(weights, adapter):
        masks = [np.arange(len(x)) >= n for x, n in zip(SEQUENCES, FIRST_SCORED, strict=True)]
        given = model, weights, packed(SEQUENCES), packed(masks)
        own = options | {"adapter": adapter, "temperature": TEMPERATURE, "dtype": dtype}
        own["segment_ids"] = packed([np.full(len(x), i + 1) for i, x in enumerate(SEQUENCES)])
        own |= {"return_entropy": True, "max_num_batched_tokens": 170, "page_size": 16}
        if fused:
            return fnllm.fused_loss(loss_fn, *given, **own)
        return loss_fn(fnllm.logprobs(*given, **own))

    with batches.shared_tokens() as saved:
        gradient = jax.jit(jax.grad(loss, argnums=int(adapter is not None)))(weights, adapter)
    assert any(saved) or "mesh" in options  # A mesh gives the sequences to different devices.
    return gradient


def theirs(model):
    for ids, first, advantage in zip(SEQUENCES, FIRST_SCORED, ADVANTAGES, strict=True):
        ids = torch.tensor(ids)
        policy = torch.distributions.Categorical(
            logits=model(ids[None]).logits[0, :-1] / TEMPERATURE
        )
        terms = torch.tensor(advantage[1:]) * policy.log_prob(ids[1:]) + policy.entropy()
        terms[first - 1 :].sum().backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters() if x.requires_grad}


def assert_close(found, expected, dtype):
    assert found.keys() == expected.keys()
    errors = {x: np.linalg.norm(found[x] - y) / np.linalg.norm(y) for x, y in expected.items()}
    print(f"largest error in {dtype}: {max(errors.values()):.1e}")
    assert not {name: x for name, x in errors.items() if not x < TOLERANCE[dtype]}


def in_torch(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def parameters_of(folder):
    return {name: x.detach().numpy() for name, x in in_torch(folder).named_parameters()}


@pytest.mark.parametrize(
    ("family", "dtype"), [("gemma", "float32"), ("qwen3_5", "float32"), slow("qwen3_5", "bfloat16")]
)
def test_of_every_weight(request, family, dtype, tmp_path):
    folder = request.getfixturevalue(family)
    model, weights = fnllm.load(folder, "float32")
    fnllm.save(tmp_path, model, ours(model, weights, None, dtype))
    assert_close(load_file(tmp_path / "model.safetensors"), theirs(in_torch(folder)), dtype)


@pytest.mark.parametrize("case", ["deepseek", "kimi", "granite", "qwen3.5"])
def test_of_experts_and_latents(tmp_path, case):
    from tests.models.test_large_families import random_model

    random_model(case).save_pretrained(tmp_path)
    torch_model, (model, weights) = in_torch(tmp_path), fnllm.load(tmp_path, "float32")
    names = theirs(torch_model).keys()
    fnllm.save(tmp_path, model, ours(model, weights, None, "float32"))
    found = {name: x.detach().numpy() for name, x in in_torch(tmp_path).named_parameters()}
    expected = {name: torch_model.get_parameter(name).grad.numpy() for name in names}
    assert_close(found, expected, "float32")


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"head_dim": 32, "sliding_window": 40}),
        ("phi3", {"pad_token_id": 0, "eos_token_id": 2}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_of_the_dense_families(tmp_path, family, fields):
    from tests.models.test_transformers import random_model

    random_model(family, fields, {}).save_pretrained(tmp_path)
    expected, (model, weights) = theirs(in_torch(tmp_path)), fnllm.load(tmp_path, "float32")
    fnllm.save(tmp_path, model, ours(model, weights, None, "float32"))
    assert_close(parameters_of(tmp_path), expected, "float32")


# The other families have no block that these and the ones above lack.
@pytest.mark.parametrize(
    "case",
    [
        *("gpt2", "gpt_neox", "olmo3", "gpt_oss", "nemotron_h with latent experts"),
        *("gemma4 with experts", "gemma4 with shared KV"),
    ],
)
def test_of_the_blocks_of_other_families(tmp_path, case):
    from tests.models.test_families import config_of, from_folder, random_model

    expected = theirs(torch_model := random_model(config_of(case)))
    torch_model.save_pretrained(tmp_path)
    model, weights = fnllm.load(tmp_path, "float32")
    fnllm.save(tmp_path, model, ours(model, weights, None, "float32"))
    found = {name: x.detach().numpy() for name, x in from_folder(tmp_path).named_parameters()}
    assert_close(found, expected, "float32")


def test_of_an_adapter(qwen3_5, tmp_path):
    peft = pytest.importorskip("peft")
    model, weights = fnllm.load(qwen3_5, "float32")
    adapter = batches.trained(model, rank=3) | batches.trained(model, rank=5, targets="k_proj")
    fnllm.save_adapter(tmp_path, model, adapter)
    expected = theirs(
        peft.PeftModel.from_pretrained(in_torch(qwen3_5), tmp_path, is_trainable=True)
    )
    fnllm.save_adapter(tmp_path, model, ours(model, weights, adapter, "float32"))
    expected = {name.replace(".default", ""): x for name, x in expected.items()}
    assert_close(load_file(tmp_path / "adapter_model.safetensors"), expected, "float32")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are a CPU's")
@pytest.mark.parametrize(
    ("parallelism", "devices", "fused"),
    [("data", 2, False), ("data", 4, True), ("tensor", 2, True), ("tensor", 4, False)],
)
def test_on_a_mesh(checkpoint_of, tmp_path, parallelism, devices, fused):
    folder, mesh = checkpoint_of("qwen3_moe"), Mesh(jax.devices()[:devices], "x")
    if parallelism == "tensor":
        model, weights = fnllm.load(folder, "float32", mesh=mesh)
        gradient = ours(model, weights, None, "float32", fused)
        copies = np.split(np.asarray(gradient["final_norm"]), devices)
        assert all(np.array_equal(x, copies[0]) for x in copies)
    else:
        model, weights = fnllm.load(folder, "float32")
        weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
        weights["embedding"] = jax.device_put(
            weights["embedding"], NamedSharding(mesh, PartitionSpec("x"))
        )
        gradient = ours(model, weights, None, "float32", fused, mesh=mesh)
    fnllm.save(tmp_path, model, gradient)
    assert_close(parameters_of(tmp_path), theirs(in_torch(folder)), "float32")
