"""Quantised checkpoints, written here as their libraries write them, against their weights."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fnllm
from fnllm import cli
from fnllm.models.checkpoint import assembly, loader
from fnllm.models.checkpoint.checksum import checksum
from fnllm.models.weight_formats import is_quantized
from fnllm.models.weights import global_shapes, nbytes, weight_shapes
from fnllm.runtime import weight_update
from fnllm_kernels import dequantize
from tests import adapters, checkpoints, engines
from tests.engine.test_weight_updates import unversioned
from tests.engines import greedy, prompt

UP = "model.layers.1.mlp.up_proj"
NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "*-"}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(unsigned, bits, order=slice(None)):
    """Packs the last axis."""
    fields = unsigned.reshape(len(unsigned), -1, 32 // bits)[..., order].astype(np.uint32)
    return (fields << np.arange(0, 32, bits, np.uint32)).sum(-1, np.uint32).view(np.int32)


def integers(rng, shape, bits, group, symmetric):
    """Unsigned codes, scales and zero points, and the matrix that they stand for."""
    codes, groups = rng.integers(0, 2**bits, shape), (shape[0], shape[1] // group)
    scale = (rng.uniform(0.2, 0.5, groups) / 2**bits).astype(np.float16)
    zero = np.full(groups, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, groups)
    return codes, scale, zero, np.float32(codes - zero.repeat(group, 1)) * scale.repeat(group, 1)


def awq(group=32):
    def store(rng, shape):
        codes, scale, zero, meant = integers(rng, shape, 4, group, False)
        packed = {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zero.T, 4, AWQ_ORDER)}
        return packed | {"scales": scale.T}, meant

    return store, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}


def gptq(bits, version="gptq", sym=False, desc_act=False):
    def store(rng, shape):
        codes, scale, zero, meant = integers(rng, shape, bits, 32, sym)
        order = rng.permutation(shape[1]) if desc_act else np.arange(shape[1])
        less = words(np.ones((1, 32 // bits)), bits) * (version == "gptq")
        packed = {"qweight": words(codes[:, order], bits).T, "qzeros": words(zero.T, bits) - less}
        others = {"scales": scale.T, "g_idx": np.int32(order // 32), "bias": 0 * scale[:, 0]}
        return packed | others, meant[:, order]

    fields = {"bits": bits, "group_size": 32, "sym": sym, "desc_act": desc_act}
    return store, {"quant_method": "gptq", "checkpoint_format": version} | fields


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    fields = {"format": format, "config_groups": groups, "ignore": ["lm_head", "re:.*o_proj$"]}
    return {"quant_method": "compressed-tensors"} | fields


def packed(bits, group, symmetric):
    def store(rng, shape):
        codes, scale, zero, meant = integers(rng, shape, bits, group or shape[1], symmetric)
        own = {"packed": words(codes, bits), "scale": scale, "shape": np.int64(shape)}
        own |= {} if symmetric else {"zero_point": words(zero.T, bits).T}
        return {f"weight_{name}": x for name, x in own.items()}, meant

    fields = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    return store, compressed("pack-quantized", strategy="group" if group else "channel", **fields)


def fp8(block, config, scale_name):
    def store(rng, shape):
        codes = rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
        scale = np.float32(rng.uniform(0.1, 0.2, -(-np.array(shape) // block)))
        each = scale[np.arange(shape[0]) // block[0]][:, np.arange(shape[1]) // block[1]]
        own = {scale_name: scale.ravel() if block[0] > 999 else scale, "input_scale": scale[0, :1]}
        return own | {"weight": codes}, np.float32(codes) * each

    return store, config


def block_fp8(*block):
    return fp8(block, {"quant_method": "fp8", "weight_block_size": block}, "weight_scale_inv")


def zeros_in_bytes():
    """As compressed-tensors left zero points before it packed them."""
    in_words, config = packed(4, 32, False)

    def store(rng, shape):
        own, meant = in_words(rng, shape)
        nibbles = own["weight_zero_point"][:, None] >> np.arange(0, 32, 4)[:, None] & 15
        return own | {"weight_zero_point": np.int8(nibbles - 8).reshape(shape[0], -1)}, meant

    return store, config


FLOAT8 = {"type": "float", "num_bits": 8}
FORMATS = {
    "W4A16 with zeros": packed(4, 32, False),
    "W4A16 with zeros in bytes": zeros_in_bytes(),
    "W8A16 by channel": packed(8, None, True),
    "FP8 by tensor": fp8(
        (1000, 1000), compressed("float-quantized", strategy="tensor", **FLOAT8), "weight_scale"
    ),
    "FP8 in blocks that overhang": block_fp8(48, 96),
    "AWQ": awq(),
    "GPTQ": gptq(4),
    "GPTQ v2, 8 bits": gptq(8, "gptq_v2", sym=True),
}


def write(folder, format, model_type="qwen3", seed=0, skipped=()):
    """A quantised checkpoint, and one with the floats that it stands for."""
    (store, config), rng = format, np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    floats = checkpoints.write(folder / "floats", model_type=model_type)
    meant = load_file(floats / "model.safetensors")
    stored, skipped = dict(meant), (*skipped, *["o_proj"] * ("ignore" in config))
    for name in [x for x in meant if "_proj" in x and not any(y in x for y in skipped)]:
        own, meant[name] = store(rng, stored.pop(name).shape)
        stored |= {name.replace("weight", end): x.copy() for end, x in own.items()}
    save_file({name: x.copy() for name, x in meant.items()}, floats / "model.safetensors")
    config = {"quantization_config": config}
    return checkpoints.write(folder / "stored", config, stored, model_type=model_type), floats


def widened(weights):
    return jax.jit(lambda x: jax.tree.map(lambda y: dequantize(y, "f"), x, is_leaf=is_quantized))(
        weights
    )


def assert_same(weights, expected):
    jax.tree.map(np.testing.assert_array_equal, weights, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_held_small_as_planned_and_no_value_changes(tmp_path, format):
    stored, floats = write(tmp_path, FORMATS[format])
    model, expected = fnllm.load(floats, "float32")
    assert fnllm.load(stored, "float32")[0] == model
    assert_same(fnllm.load(stored, "float32")[1], expected)

    held, weights = fnllm.load(stored, "float32", quantization="auto")
    assert_same(widened(weights), expected)
    assert nbytes(weights) == nbytes(weight_shapes(held, "float32"))
    assert nbytes(weights["layers"]) < 0.42 * nbytes(expected["layers"])
    planned = loader.read_model(stored, "auto").stored_formats
    assert [(x, y.group) for x, y in planned] == [(x, y.group) for x, y in held.stored_formats]
    assert len(planned) == (9 if "ignore" in FORMATS[format][1] else 12)


@pytest.mark.parametrize("format", ["awq", "fp8_dynamic", "gptq", "w4a16", "w4a16_asym"])
def test_what_a_formats_own_library_wrote_has_the_weights_that_it_reads(format):
    folder = Path(__file__).parents[1] / "data" / "quantized" / format
    model, weights = fnllm.load(folder, "float32", quantization="auto")
    assert len(model.stored_formats) == 4
    theirs = load_file(folder / "dequantized.safetensors")
    with safe_open(folder / "model.safetensors", "numpy") as file:
        floats = {x: file.get_tensor(x) for x in file.offset_keys() if "_proj" not in x}
    expected = assembly.from_state_dict(model, floats | theirs)
    assert_same(jax.tree.map(lambda x, y: x.astype(y.dtype), widened(weights), expected), expected)


@pytest.mark.slow
def test_experts_and_permuted_rows_on_a_mesh_that_splits_groups(tmp_path):
    stored, floats = write(tmp_path, awq(group=64), "deepseek_v3")
    model, weights = fnllm.load(stored, "float32", quantization="auto", mesh=engines.mesh(4))
    assert checksum(model, weights) == checksum(*fnllm.load(floats, "float32"))
    shapes = jax.tree.map(lambda x: x.shape, (weights, global_shapes(model, "float32")))
    assert shapes[0] == shapes[1]
    assert is_quantized(weights["layers"][1]["experts"]["down"])
    assert not is_quantized(weights["layers"][1]["kv_up"])


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["auto", "int4"])
def test_an_update_on_a_mesh_holds_what_loading_would(tmp_path, quantization):
    folders = [write(tmp_path / str(i), awq(group=64), seed=i)[0] for i in range(2)]
    options = {"dtype": "float32", "quantization": quantization, "mesh": engines.mesh(2)}
    (model, old), (_, expected) = (fnllm.load(x, **options) for x in folders)
    new = fnllm.load(folders[1], "float32", quantization="auto" if quantization == "auto" else None)
    updated = weight_update.overwrite(model, old, weight_update.checked(model, new[1]))
    assert_same(updated, expected)
    assert_same(*jax.tree.map(lambda x: len(x.addressable_data(0)), (updated, expected)))


def test_what_the_kernels_cannot_hold_is_widened_with_a_warning(tmp_path, caplog):
    for i, (format, skipped) in enumerate([(awq(), ["k_proj"]), (awq(group=16), [])]):
        stored, floats = write(tmp_path / str(i), format, skipped=skipped)
        weights = fnllm.load(stored, "float32", quantization="auto")[1]
        expected = fnllm.load(floats, "float32")[1]
        assert_same(weights["layers"][0]["qkv"], expected["layers"][0]["qkv"])
        assert f"{[3, 12][i]} quantised matrices" in caplog.text


def test_bytes_that_two_schemes_could_have_written_are_held_as_bytes(tmp_path):
    def store(rng, shape):
        codes, scale, zero, meant = integers(rng, shape, 8, shape[1], True)
        return {"weight": np.int8(codes - zero), "weight_scale": scale}, meant

    config = compressed("int-quantized", strategy="channel", num_bits=8)
    of_experts = {"targets": ["re:.*experts"], "weights": {"strategy": "channel", "num_bits": 4}}
    config["config_groups"]["group_1"] = of_experts
    stored, floats = write(tmp_path, (store, config))
    assert_same(widened(fnllm.load(stored, quantization="auto")[1]), fnllm.load(floats)[1])


@pytest.mark.parametrize("format", ["GPTQ", "W4A16 with zeros"])
def test_a_config_without_its_quantization_config_is_named(tmp_path, format):
    stored, floats = write(tmp_path, FORMATS[format])
    (floats / "config.json").replace(stored / "config.json")
    with pytest.raises(fnllm.InputError, match=r"config\.json has no quantization_config"):
        fnllm.load(stored)


@pytest.mark.parametrize(
    ("family", "ignored"),
    [({"model_type": "gpt_neox"}, "lm_head"), (NEMOTRON, "model.layers.0.mixer.o_proj")],
)
def test_a_plan_knows_modules_by_their_live_names(tmp_path, family, ignored):
    def planned(ignore):
        quantized = {"quantization_config": packed(4, 32, True)[1] | {"ignore": ignore}}
        (tmp_path / "config.json").write_text(json.dumps(family | quantized))
        return len(loader.read_model(tmp_path, "auto").stored_formats)

    assert planned([ignored]) == planned([]) - 1


def test_activation_order_is_served_only_widened(tmp_path):
    stored, floats = write(tmp_path, gptq(4, desc_act=True))
    assert_same(fnllm.load(stored)[1], fnllm.load(floats)[1])
    config = json.loads((stored / "config.json").read_text())
    for stated in True, False:  # The tensors show it too.
        config["quantization_config"]["desc_act"] = stated
        (stored / "config.json").write_text(json.dumps(config))
        with pytest.raises(fnllm.InputError, match=r"activation order.*quantization=none"):
            fnllm.load(stored, quantization="auto")


@pytest.mark.parametrize(
    ("format", "config", "tensors", "cause"),
    [
        (awq(), {"version": "gemv"}, {}, "version must be"),
        (awq(), {"group_size": 64}, {}, r"has shape \(4, .*but config.json implies \(2, "),
        (awq(), {}, {f"{UP}.qzeros": None}, "qweight has no qzeros"),
        (awq(), {}, {f"{UP}.weight": np.ones((128, 64), "f")}, "stored twice"),
        (gptq(4), {"bits": 3}, {}, "bits must be"),
        (gptq(4), {"checkpoint_format": "marlin"}, {}, "checkpoint_format must be"),
        (gptq(4), {"sym": True}, {}, "has zero points, but its config says symmetric"),
        (gptq(4), {}, {f"{UP}.bias": np.ones(128, "f")}, "no place for tensor .*bias"),
        (packed(4, 32, True), {"format": "nvfp4-pack-quantized"}, {}, "format must be"),
        (packed(4, 32, True), {"transform_config": {"u": 1}}, {}, "transform_config is not"),
        (packed(4, 32, True), {}, {f"{UP}.weight_zero_point": np.ones(2, "i")}, "says symmetric"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, format, config, tensors, cause):
    stored, _ = write(tmp_path, (format[0], format[1] | config))
    tensors = load_file(stored / "model.safetensors") | tensors
    save_file({k: x for k, x in tensors.items() if x is not None}, stored / "model.safetensors")
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.load(stored)


def test_a_plan_and_dummy_weights_need_only_the_config(tmp_path, capsys):
    stored, _ = write(tmp_path, awq())
    size = nbytes(fnllm.load(stored, "float32", quantization="auto")[1])
    (stored / "model.safetensors").unlink()
    assert cli.main(["plan", f"--model={stored}", "--device=cpu", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["quantization"], plan["device_bytes"]["weights"]) == ("auto", size)
    assert (
        nbytes(fnllm.load(stored, "float32", quantization="auto", load_format="dummy")[1]) == size
    )


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.007), ("int4", 0.1)])
def test_integers_round_the_matrices_and_a_tied_head(tmp_path, quantization, error):
    tensors = {k: x for k, x in checkpoints.tensors().items() if k != "lm_head.weight"}
    checkpoints.write(tmp_path, {"tie_word_embeddings": True}, tensors)
    (model, exact), (_, rounded) = (
        fnllm.load(tmp_path, "float32", quantization=x) for x in (None, quantization)
    )
    config = fnllm.step.configure(model, rounded, max_model_len=64, max_num_seqs=1)
    assert config.device.weight_format.name == quantization
    assert nbytes(rounded) == nbytes(weight_shapes(model, "float32", config.device.weight_format))
    assert rounded["embedding"].encoding == "int8"
    missed = jax.tree.map(
        lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y), widened(rounded), exact
    )
    assert error / 2 < max(jax.tree.leaves(missed)) < error


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU widens in an update")
def test_an_engine_has_the_bits_and_identity_of_the_widened_one_through_updates(tmp_path):
    (first, _), (second, floats) = (write(tmp_path / str(i), awq(), seed=i) for i in range(2))
    adapter = adapters.write(tmp_path / "adapter", floats)
    options = engines.SMALL | {"max_loras": 1, "num_scheduler_steps": 1}

    def state(engine):
        [out] = engine.generate([prompt(20)], greedy(logprobs=2), adapter=adapter)
        return unversioned(out), engine.identity()

    with engines.make(second, quantization="none", **options) as wide:
        expected = state(wide)
    with engines.make(first, **options) as engine:
        size = engine.sizing.device_bytes["weights"]
        assert state(engine)[0] != expected[0]
        engine.update_params(engine.read_weights(second))
        assert state(engine) == expected
        assert nbytes(engines.runner(engine).base_weights) == size
        with pytest.raises(fnllm.InputError, match="not quantised as the Engine's"):
            engine.read_weights(write(tmp_path / "other", gptq(4, sym=True))[0])
        with pytest.raises(fnllm.InputError, match="not quantised as the Engine's"):
            engine.update_params(fnllm.load(floats, quantization="int8")[1])
        engine.update_params(engine.read_weights(floats))
        assert state(engine) == expected
        assert nbytes(engines.runner(engine).base_weights) > 2 * size


@pytest.mark.oracle
def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    from tests.models.test_families import config_of, random_model, torch, transformers

    theirs = random_model(config_of("gpt_oss", hidden_size=96, intermediate_size=64))
    tensors = theirs.state_dict()
    for name in [x for x in tensors if x.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 125, groups, dtype=torch.uint8)
    theirs.config.quantization_config = {"quant_method": "mxfp4"}
    theirs.config.save_pretrained(tmp_path)
    files.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    model, weights = fnllm.load(tmp_path, "float32", quantization="auto")
    assert is_quantized(weights["layers"][0]["experts"]["gate_up"])
    arrays = {name: x.float().numpy() for name, x in theirs.state_dict().items()}
    assert_same(widened(weights), assembly.from_state_dict(model, arrays))
