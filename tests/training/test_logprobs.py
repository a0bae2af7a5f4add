"""The bits of `logprobs`, and its arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from fnllm.runtime.scheduler_executables import QUICK_TO_COMPILE
from tests import checkpoints, engines
from tests.marks import slow
from tests.training import batches
from tests.training.batches import LENGTHS, MASK, PAGE, TOKENS

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def loaded(tiny):
    return fnllm.load(tiny)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "top_p": 0.7, "top_k": 40},
        slow({"temperature": 0.8}),
        slow({"temperature": 1, "min_p": 0.2}),
    ],
    ids=str,
)
def test_the_ratio_to_the_engines_logprobs_is_one(loaded, reference, options):
    each = [batches.params(x, **options) for x in batches.SEEDS]
    outs = list(map(reference, batches.PROMPTS, each))
    tokens, mask = np.full((9, 90), -1), np.zeros((9, 90), bool)
    for i, out in enumerate(outs):
        ids = out.prompt_token_ids + out.token_ids
        tokens[i, : len(ids)], mask[i, len(out.prompt_token_ids) : len(ids)] = ids, True
    # Constants give the compiler most freedom.
    found = jax.jit(lambda: fnllm.logprobs(*loaded, tokens, mask, **options, **PAGE))()
    assert found[mask].tolist() == [x for out in outs for x in out.logprobs]
    assert not found[~mask].any()


@pytest.mark.slow
def test_it_has_the_bits_of_score_in_passes_of_any_size(loaded, engine):
    scores = engine.score([x[:n] for x, n in zip(TOKENS, LENGTHS, strict=True) if n])
    for budget in 20, None:
        found = fnllm.logprobs(*loaded, TOKENS, MASK, max_num_batched_tokens=budget, **PAGE)
        assert found[:, 1:][MASK[:, 1:]].tolist() == [x for own in scores for x in own]
        assert not found[:, 0].any()


def test_packed_rows_have_the_bits_of_separate_ones(loaded, engine):
    stem = engines.prompt(40)
    rows = [[stem + [5] * 9, stem[:35] + [6] * 20, [7]], [[8, 9], stem, stem]]
    tokens, segment_ids = np.full((2, 2, 110), -1)
    for i, row in enumerate(rows):
        flat = np.concatenate(row)
        tokens[i, : len(flat)] = flat
        segment_ids[i, : len(flat)] = np.repeat([4, 2, 4], list(map(len, row)))

    def processor(logits, tokens, position, index):  # It changes nothing if it is told the truth.
        return logits + jnp.where((position < 55) & (tokens[position - 1] > 0), 0, jnp.nan)

    options = {"segment_ids": segment_ids, "logits_processor": processor}
    found = fnllm.logprobs(*loaded, tokens, tokens >= 0, **options, **PAGE)
    for row, own in zip(rows, found.tolist(), strict=True):
        apart = [x for scores in engine.score(row) for x in [0, *scores]]
        assert own == apart + [0] * (110 - len(apart))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels"), [("qwen3_5_text", "portable"), ("kimi_linear", "auto")]
)
def test_a_recurrent_model_shares_each_groups_prefix_and_keeps_its_bits(
    checkpoint_of, family, kernels
):
    model, weights = fnllm.load(checkpoint_of(family))
    system, ends = engines.prompt(16), [engines.prompt(9, i) for i in range(3)]
    first, second = system + engines.prompt(32, 3), system + engines.prompt(20, 4)
    # A prefix may be a whole sequence, and a sequence may belong to no group.
    rows = [first + x for x in [[], *ends]] + [second + x for x in ends] + [ends[0] * 4, [5]]
    tokens = np.array([np.pad(x, (0, 60 - len(x))) for x in rows])
    options = {"max_num_batched_tokens": 240, "kernels": kernels, **PAGE}
    with batches.shared_tokens() as saved:
        found = fnllm.logprobs(model, weights, tokens, tokens > 0, **options)
    assert saved == [3 * 48 + 2 * 32]
    for i, is_own in enumerate(np.eye(len(rows), dtype=bool)):
        alone = fnllm.logprobs(model, weights, tokens, (tokens > 0) & is_own[:, None], **options)
        assert found[i].tolist() == alone[i].tolist()


@pytest.mark.slow
def test_gradients_by_example_under_vmap_keep_the_bits(loaded, engine):
    def total(gain, tokens):
        def scale(logits, *_):  # It closes over a value that is both mapped and differentiated.
            return gain * logits

        [found] = fnllm.logprobs(*loaded, tokens[None], logits_processor=scale, **PAGE)
        return found.sum(), found

    tokens = TOKENS[:4, :40]
    slopes, found = jax.vmap(jax.grad(total, has_aux=True))(jnp.ones(4), tokens)
    assert found[:, 1:].tolist() == engine.score(tokens)
    assert len(set(slopes.tolist())) == 4 and np.isfinite(slopes).all()


@dataclasses.dataclass
class Ban:
    token: np.ndarray

    def __call__(self, logits, tokens, position, index):
        return logits.at[self.token].set(-jnp.inf)


def test_a_processor_that_is_an_object_must_be_a_pytree(loaded):
    with pytest.raises(fnllm.InputError, match="must be hashable, or a pytree"):
        fnllm.logprobs(*loaded, [[5, 6]], logits_processor=Ban(np.array(6)))

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Registered(Ban): ...

    ban = Registered(np.array(6))
    assert fnllm.logprobs(*loaded, [[5, 6]], logits_processor=ban)[0, 1] == -np.inf
    ban.token = np.array(7)
    assert fnllm.logprobs(*loaded, [[5, 6]], logits_processor=ban)[0, 1] > -np.inf


def test_a_traced_row_that_is_wrong_is_nan(loaded):
    def run(tokens, temperature):
        return fnllm.logprobs(*loaded, tokens, temperature=temperature, **PAGE)

    found = jax.jit(run, compiler_options=QUICK_TO_COMPILE)(
        np.array([[5, 300], [5, 6], [5, 6]]), np.array([1.0, 0.0, 1.0])
    )
    assert np.isnan(found).tolist() == [[True, True], [True, True], [False, False]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": [[5, 300]]}, "tokens is wrong in row 0"),
        ({"tokens": [[5]]}, "must be 2 to 4096 tokens"),
        ({"mask": [[1, 1, 1]]}, r"mask must have shape \(1, 2\)"),
        ({"temperature": 0}, "temperature is wrong"),
        ({"top_p": 2}, "top_p must be"),
        ({"top_logprobs": 257}, "top_logprobs must be"),
        ({"segment_ids": [1, 1]}, r"segment_ids must have shape \(1, 2\)"),
        ({"candidate_ids": [[5, 6]]}, r"candidate_ids must have shape \(1, 2, candidates\)"),
        ({"candidate_ids": [[[5], [300]]]}, "candidate_ids is wrong in row 0"),
        ({"tokens": [[5] * 4097], "segment_ids": [[1] * 4097]}, "a sequence can have 4096"),
        ({"mesh": 2}, "mesh must be a jax.sharding.Mesh"),
        ({"dtype": "float64"}, "dtype must be one of"),
        ({"adapter": {"layers.9.mlp.up_proj": {}}}, "is not a linear module"),
        ({"adapter": {"layers.0.mlp.up_proj": {"a": np.ones((2, 64))}}}, r"\['b'\] is missing"),
    ],
)
def test_what_is_wrong_is_named(loaded, changes, cause):
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.logprobs(*loaded, **{"tokens": [[5, 6]]} | changes)


@pytest.mark.parametrize(("loss_fn", "has_aux"), [(abs, False), (jnp.sum, True)])
def test_a_loss_must_be_a_scalar(loaded, loss_fn, has_aux):
    with pytest.raises(fnllm.InputError, match="loss_fn must return a"):
        fnllm.fused_loss(loss_fn, *loaded, [[5, 6]], has_aux=has_aux)


def test_a_loss_with_a_collective_is_refused(loaded):
    def loss(tokens):
        return fnllm.fused_loss(lambda x: jax.lax.pmean(x.sum(), "i") ** 2, *loaded, tokens)

    mesh, split = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P()
    with pytest.raises(fnllm.InputError, match="cannot use a collective"):
        jax.jit(jax.shard_map(loss, mesh=mesh, in_specs=split, out_specs=split, check_vma=False))(
            TOKENS
        )


def test_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(fnllm.InputError, match="needs an Engine"):
        fnllm.logprobs(*fnllm.load(checkpoints.write(tmp_path, model_type="t5")), [[5, 6]])
