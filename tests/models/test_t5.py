"""T5 through `encode` and the forward pass, with no scheduler."""

import itertools
import json
import types

import jax
import numpy as np
import pytest

import fnllm
import fnllm_kernels as kernels
from fnllm.arrays import OUT_OF_RANGE
from fnllm.device import encoder, forward
from fnllm.models import kv_layout
from fnllm.models.checkpoint import loader
from fnllm.models.families import t5
from fnllm.models.transformer import no_jit
from fnllm.models.weights import dummy_weights
from fnllm.scheduler import plan
from tests import checkpoints, engines
from tests.checkpoints import T5
from tests.kernels.arrays import assert_same_bits
from tests.models.passes import PAGE, EncoderDecoder

# Both outrun the bias's reach and a tile of keys.
SOURCE, TARGET = engines.prompt(70), [0, *engines.prompt(69, seed=1)]
SHARED, HEAD = "shared.weight", "lm_head.weight"
ALIASES = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
CROSS_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
TENSORS = checkpoints.t5_tensors()


def write(folder, config=None, changes=None, tensors=TENSORS):
    """A tensor changed to None is left out."""
    kept = {name: x for name, x in (tensors | (changes or {})).items() if x is not None}
    return checkpoints.write(folder, config, kept, model_type="t5")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return fnllm.load(checkpoints.write(tmp_path_factory.mktemp("t5"), model_type="t5"), "float32")


@pytest.fixture(scope="module")
def rows(loaded):
    return EncoderDecoder(*loaded, max_model_len=80, tokens=16)


@pytest.fixture(scope="module")
def alone(rows):
    [logits] = rows.logits([SOURCE], [TARGET], garbage=0)
    assert np.isfinite(logits).all()
    return logits


@pytest.mark.slow
@pytest.mark.optimized
def test_chunks_neighbours_pages_and_garbage_change_no_bit(rows, alone):
    for chunks, seed in ((9, 7), 1), ((3, 1), 2):
        _, logits = rows.logits([SOURCE[:5], SOURCE], [TARGET[:30], TARGET], chunks, seed=seed)
        assert_same_bits(logits, alone)


@pytest.mark.slow
@pytest.mark.optimized
def test_padding_and_max_model_len_change_no_bit(loaded, rows, alone):
    roomy = EncoderDecoder(*loaded, max_model_len=256, tokens=8)
    assert (rows.source_buckets, roomy.source_buckets) == ((32, 64, 80), (32, 64, 128, 256))
    assert_same_bits(roomy.logits([SOURCE], [TARGET])[0], alone)


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.slow
def test_each_end_of_the_source_shows(rows, alone, place):
    source = list(SOURCE)
    source[place] += 1
    assert np.abs(rows.logits([source], [TARGET])[0] - alone).max() > 0.1


@pytest.mark.slow
def test_encode_under_one_jit_has_the_same_bits_and_fills_just_the_sources_places(rows):
    def start():
        return rows.start([SOURCE, SOURCE[:21]], [TARGET, TARGET])

    padded = np.int32(SOURCE[:40])  # Whatever follows the source is padding.
    pure = jax.jit(encoder.build_encoder(rows.config, no_jit))
    device = pure(rows.weights, start(), padded, 1, OUT_OF_RANGE)
    donated = start()
    assert_same_bits(rows.encode(donated, SOURCE[:21], 1).arena, device.arena)
    assert donated.arena.is_deleted()
    expected = np.zeros(device.arena.shape, bool)
    for layer, position in itertools.product(range(3), range(21)):
        expected[device.tables[-1][1, position // PAGE] + layer, :, :, position % PAGE] = True
    np.testing.assert_array_equal(np.isfinite(device.arena), expected)


def test_every_product_of_both_stacks_gets_its_adapter_and_slots(rows, monkeypatch):
    def adapt(x):
        return x | {"lora": np.zeros(1)} if isinstance(x, dict) else x

    def is_product(x):
        return isinstance(x, dict) and "weight" in x

    def spy(name):
        def product(x, weight, lora, *, slot, **options):
            assert slot.shape == (len(x),)
            shapes.append(weight.shape)
            return real(x, weight, **options)

        real = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, product)

    def both(weights, device):
        encode = encoder.build_encoder(rows.config, no_jit)
        device = encode(weights, device, np.zeros(8, np.int32), 0, 0)
        return forward.build_forward(rows.config, 8)(weights, device, plan.no_batch(rows.sizes))

    shapes = []
    spy("matmul")
    spy("gated_matmul")
    jax.eval_shape(both, jax.tree.map(adapt, rows.weights, is_leaf=is_product), rows.blank)
    products = filter(is_product, jax.tree.leaves(rows.weights, is_leaf=is_product))
    assert set(shapes) == {x["weight"].shape for x in products}


@pytest.mark.slow
@pytest.mark.optimized
def test_bfloat16_is_close_and_as_exact(tmp_path, alone):
    rows = EncoderDecoder(*fnllm.load(write(tmp_path), "bfloat16"), max_model_len=80, tokens=16)
    [logits] = rows.logits([SOURCE], [TARGET])
    assert 0 < np.abs(logits - alone).mean() < 0.05
    assert_same_bits(rows.logits([SOURCE] * 2, [TARGET] * 2, (5, 3), seed=1)[1], logits)


@pytest.mark.slow
def test_random_weights_give_moderate_logits(loaded, rows, monkeypatch):
    monkeypatch.setattr(rows, "weights", dummy_weights(loaded[0], np.float32))
    assert 0.5 < rows.logits([SOURCE], [TARGET])[0].std() < 2


def test_the_cross_pool_is_last_and_as_deep_as_the_decoder(loaded):
    layout, _ = kv_layout.arrange([loaded[0]], PAGE, np.float32)
    assert (layout.depths, layout.paged, layout.cross, layout.recurrent) == ((3, 3), 1, True, False)


def test_a_draft_model_is_refused(loaded, tiny):
    for models in itertools.permutations([loaded[0], loader.read_model(tiny)]):
        with pytest.raises(fnllm.InputError, match="neither model can be an encoder-decoder"):
            kv_layout.arrange(models, PAGE, np.float32)


def test_fields_that_a_config_may_leave_out(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", "pad_token_id": 5}))
    model = loader.read_model(tmp_path)
    assert (model.context_length, model.decoder_start, model.tied_head) == (512, 5, True)
    model = loader.read_model(write(tmp_path, {"n_positions": 99, "decoder_start_token_id": 7}))
    assert (model.context_length, model.decoder_start, model.tied_head) == (99, 7, False)


@pytest.mark.parametrize(
    "changes",
    [
        dict.fromkeys(ALIASES, TENSORS[SHARED]),
        {SHARED: None, ALIASES[1]: TENSORS[SHARED]},
        {CROSS_BIAS: np.ones((16, 3), "f")},
    ],
)
def test_other_ways_to_store_the_same_model(tmp_path, loaded, changes):
    model, weights = fnllm.load(write(tmp_path, changes=changes), "float32")
    assert model == loaded[0]
    jax.tree.map(np.testing.assert_array_equal, weights, loaded[1])


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        ({"feed_forward_proj": "gelu"}, {}, "ungated feed_forward_proj must be .* not 'gelu'"),
        ({"feed_forward_proj": "gated-relu"}, {}, "a gated feed_forward_proj must be"),
        ({"dense_act_fn": "gelu"}, {}, "a gated feed_forward_proj must be .* not 'gelu'"),
        ({"feed_forward_proj": "relu"}, {}, r"no tensor encoder.block.0.layer.1.\w+.wi.weight"),
        ({"relative_attention_num_buckets": 2}, {}, "num_buckets must be"),
        ({"relative_attention_max_distance": 8}, {}, "max_distance must be"),
        ({"decoder_start_token_id": 300}, {}, "decoder_start_token_id must be"),
        ({"n_positions": 0}, {}, "n_positions must be"),
        ({"num_layers": 1}, {}, "no place for tensor encoder.block.1"),
        ({"num_decoder_layers": 2}, {}, "no place for tensor decoder.block.2"),
        ({}, {SHARED: None}, "no tensor shared.weight"),
        ({}, {ALIASES[0]: TENSORS[HEAD]}, "encoder.embed_tokens.weight must equal shared.weight"),
    ],
)
def test_what_cannot_be_loaded_is_refused(tmp_path, config, changes, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.load(write(tmp_path, config, changes))


def error_against_transformers(folder, source, target, dtype="float32"):
    """In the logprob of every token of the vocabulary, at every position."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        out = theirs(torch.tensor([source]), decoder_input_ids=torch.tensor([target]))
    ours = EncoderDecoder(*fnllm.load(folder, dtype), max(len(source), len(target)), tokens=16)
    [logits] = ours.logits([source], [target])
    return np.abs(jax.nn.log_softmax(logits) - out.logits[0].log_softmax(-1).numpy())


TIED = {"tie_word_embeddings": True}
CASES = {
    "gated, untied": ({}, {}),
    "gated, tied": (TIED, {HEAD: None}),
    "relu, untied": ({"feed_forward_proj": "relu"}, {}),
    "relu, tied": (TIED | {"feed_forward_proj": "relu"}, {HEAD: None}),
    "a stored head beats the tie, but is scaled": (TIED | {"feed_forward_proj": "gated-silu"}, {}),
    "as transformers 5 saves T5 1.1": (TIED | {"scale_decoder_outputs": False}, {HEAD: None}),
    "mt5 is never scaled": (TIED | {"model_type": "mt5"}, {}),
}


@pytest.mark.oracle
@pytest.mark.parametrize("case", CASES)
def test_small_random_checkpoints(tmp_path, case):
    config, changes = CASES[case]
    tensors = checkpoints.t5_tensors(gated="gated" in (T5 | config)["feed_forward_proj"])
    folder = write(tmp_path, config, changes, tensors)
    assert error_against_transformers(folder, SOURCE, TARGET).max() < 1e-3


@pytest.mark.oracle
@pytest.mark.optimized
def test_flan_t5_small():
    name = "google/flan-t5-small"
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    story = " ".join(f"On day {i} the ship sailed {i * i} miles to the east." for i in range(12))
    source, target = tokenizer(f"Summarize: {story}").input_ids, [0, *tokenizer(story).input_ids]
    assert min(len(source), len(target)) > 128  # The bias's reach.
    assert error_against_transformers(name, source, target).max() < 1e-3


@pytest.mark.oracle
def test_distances_on_a_buckets_edge_fall_as_they_do_in_transformers():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention
    ahead = np.arange(-3000, 3000)
    sizes = [6, 16, 20, 32, 33, 64, 128], [81, 100, 125, 128, 256, 512, 1024, 2048]
    for buckets, reach, causal in itertools.product(*sizes, [True, False]):
        config = types.SimpleNamespace(
            num_heads=1,
            relative_attention_num_buckets=buckets,
            relative_attention_max_distance=reach,
        )
        table = np.array(t5.position_bias(config, causal).table)
        expected = theirs._relative_position_bucket(torch.tensor(ahead), not causal, buckets, reach)
        np.testing.assert_array_equal(table[reach + np.clip(ahead, -reach, reach)], expected)
