"""The values of `logprobs`, its derivatives and its memory."""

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
from fnllm.runtime.scheduler_executables import QUICK_TO_COMPILE
from fnllm_kernels import Backend
from tests import checkpoints, engines
from tests.marks import slow
from tests.models import passes
from tests.training import batches
from tests.training.batches import PAGE

pytestmark = pytest.mark.optimized

LENGTHS = np.array([150, 0, 1, 70, 2, 149, 33])
TOKENS = np.array([engines.prompt(150, i) for i in range(len(LENGTHS))])
MASK = np.arange(150) < LENGTHS[:, None]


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


@pytest.mark.slow
def test_a_fused_loss_has_the_gradient_of_any_loss(loaded):
    model, weights = loaded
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


@pytest.mark.slow
def test_second_derivatives_are_forward_over_reverse(loaded):
    model, weights = loaded

    def loss(gain):
        scaled = jax.tree.map(lambda x: gain * x, weights)
        return fnllm.logprobs(model, scaled, TOKENS[:2, :9], **PAGE).sum()

    both = jax.jit(lambda gain: jax.jvp(jax.grad(loss), (gain,), (1.0,)))
    difference = (both(1.001)[0] - both(0.999)[0]) / 0.002
    np.testing.assert_allclose(both(1.0)[1], difference, rtol=0.01)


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_processor_may_fail_where_no_token_is_scored(loaded):
    def anneal(gain, logits, tokens, position, index):
        return jnp.where(index == 1, -jnp.inf, gain * logits / jnp.sqrt(position - 2.0))

    def loss(weights, gain):
        tokens, mask = TOKENS[:2, :6], [[0, 0, 0, 1, 1, 0], [0] * 6]
        processor = jax.tree_util.Partial(anneal, gain)
        return fnllm.logprobs(loaded[0], weights, tokens, mask, logits_processor=processor).sum()

    grads = jax.tree.leaves(jax.grad(loss, argnums=(0, 1))(loaded[1], 0.5))
    assert all(np.isfinite(x).all() and x.any() for x in grads)


@pytest.mark.slow
def test_the_gradient_lowers_for_a_gpu_with_x64_on(checkpoint_of, monkeypatch):
    model = loader.read_model(checkpoint_of("qwen3_moe"))
    monkeypatch.setattr(platforms, "current", lambda: platforms.GPU)
    monkeypatch.setattr(static, "choose_backend", lambda *_: Backend.PALLAS)

    def loss(weights):
        return fnllm.fused_loss(jnp.sum, model, weights, TOKENS, MASK, top_p=0.9)

    with jax.enable_x64():
        traced = jax.jit(jax.grad(loss)).trace(weight_shapes(model, jnp.float32))
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    for kernel in "attention_dq", "attention_dkv", "gate_backward", "grouped_outer_product":
        assert kernel in program


def test_a_traced_row_that_is_wrong_is_nan(loaded):
    def run(tokens, temperature):
        return fnllm.logprobs(*loaded, tokens, temperature=temperature, **PAGE)

    found = jax.jit(run, compiler_options=QUICK_TO_COMPILE)(
        np.array([[5, 300], [5, 6], [5, 6]]), np.array([1.0, 0.0, 1.0])
    )
    assert np.isnan(found).tolist() == [[True, True], [True, True], [False, False]]


@pytest.mark.slow
def test_memory_follows_a_pass_and_not_the_batch(tmp_path):
    model = loader.read_model(checkpoints.write(tmp_path, {"vocab_size": 32_000}))
    batch, length = 64, 256

    def loss(weights, tokens):
        return sum(x.sum() for x in fnllm.logprobs(model, weights, tokens, return_entropy=True))

    given = weight_shapes(model, jnp.float32), jnp.zeros((batch, length), jnp.int32)
    memory = jax.jit(jax.value_and_grad(loss)).lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * batch * length * model.vocab_size / 3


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
        ({"dtype": "float16"}, "dtype must be one of"),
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


def test_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(fnllm.InputError, match="needs an Engine"):
        fnllm.logprobs(*fnllm.load(checkpoints.write(tmp_path, model_type="t5")), [[5, 6]])
