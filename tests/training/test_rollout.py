"""`rollout` gives the Engine's bits, and `logprobs` gives those of `rollout`."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial

import fnllm
from fnllm import platforms
from fnllm.config import static
from fnllm.device import cascade, multi_step
from fnllm.training import earlier_samples
from fnllm.training import rollout as module
from fnllm_kernels import Backend
from tests import engines
from tests.checkpoints import VOCAB
from tests.training import batches
from tests.training.batches import NEW, PAGE, PROMPTS, SEEDS, SIZES, WIDTH, assert_rows, params


@pytest.fixture(scope="module")
def loaded(tiny):
    return fnllm.load(tiny)


@pytest.fixture(scope="module")
def crowded(tiny, loaded):
    """With eight pages, where four of the longest sequences would take 24."""
    memory = engines.options(tiny, pages=8)["kv_cache_memory_bytes"]
    sizes = {"kv_cache_memory_bytes": memory, "max_num_batched_tokens": 24}
    return functools.partial(batches.rollout, *loaded, **sizes)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8},
        {"temperature": 0, "repetition_penalty": 1.3, "logprobs_mode": "raw_logprobs"},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.5},
        {"min_tokens": 20, "logit_bias": {5: 3}, "presence_penalty": 1},
    ],
)
def test_it_has_the_bits_of_each_request_alone(crowded, reference, options):
    batch = crowded(**options)
    assert_rows(batch, map(reference, PROMPTS, (params(x, **options) for x in SEEDS)))
    assert batch.cached_tokens.any() and batch.preemptions.any()


def test_none_is_the_default_and_eos_ids_may_be_an_array(crowded):
    batch = crowded(temperature=0.8, logprobs_mode=None, eos_token_ids=jnp.array(batches.STOPS))
    assert (batch.logprobs == crowded(temperature=0.8).logprobs).all()


@pytest.mark.slow
@pytest.mark.optimized
def test_under_vmap(crowded):
    seeds = np.stack([SEEDS, SEEDS[::-1]])
    for i, batch in enumerate(zip(*jax.tree.leaves(jax.vmap(crowded)(seeds)), strict=True)):
        assert all(map(np.array_equal, batch, jax.tree.leaves(crowded(seeds[i]))))


def test_seeds_can_have_64_bits(crowded, reference):
    seeds = np.array([2**32 + 7, 7, -(2**40), *range(6)])
    assert_rows(crowded(seeds), map(reference, PROMPTS, map(params, seeds)))


@pytest.mark.slow
@pytest.mark.optimized
def test_in_a_users_scan_where_bad_values_mark_their_rows(loaded, reference):
    tokens, mask = batches.padded()
    tokens[6, 0], mask[7] = VOCAB, False
    temperatures = np.array([[0.8] * 8 + [-1], [1.0] * 8 + [np.nan]], np.float32)

    @jax.jit
    def run(weights, tokens, mask, temperatures):
        def one(seeds, temperature):
            given = {"prompt_mask": mask, "temperature": temperature}
            return seeds + 9, fnllm.rollout(loaded[0], weights, tokens, seeds, **given, **SIZES)

        return lax.scan(one, jnp.arange(9), temperatures)[1]

    lowered = run.lower(loaded[1], tokens, mask, temperatures)
    assert "callback" not in lowered.as_text()
    both = lowered.compile()(loaded[1], tokens, mask, temperatures)
    for i, temperature in enumerate([0.8, 1.0]):
        batch = jax.tree.map(lambda x, i=i: x[i], both)
        each = [params(9 * i + row, temperature=temperature) for row in range(6)]
        assert_rows(batch, map(reference, PROMPTS, each))
        assert batch.finish[6:].tolist() == [3] * 3 and not batch.mask[6:].any()


def avoid(banned, logits, tokens, position, index):
    """Never a token that the sequence has, nor the one that is banned for its prompt."""
    return (
        (logits + 0.1 * (position % 3) * logits)
        .at[tokens]
        .set(-jnp.inf)
        .at[banned[index]]
        .set(-jnp.inf)
    )


@pytest.mark.slow
@pytest.mark.optimized
def test_in_bursts_and_sizes_from_master_weights_with_an_adapter_and_a_processor(tiny, monkeypatch):
    (model, weights), run = fnllm.load(tiny, "float32"), module._run
    monkeypatch.setattr(module, "SMALLEST_BUCKET", 2)
    monkeypatch.setattr(module, "_run", lambda x, *rest: run(module._with_buckets(x, 8), *rest))
    banned = np.arange(10, 280).reshape(9, 30)
    shared = PAGE | {"dtype": "bfloat16", "temperature": 0.8, "adapter": batches.trained(model)}
    shared["logits_processor"] = Partial(avoid, banned)
    batch = jax.device_get(batches.rollout(model, weights, **shared))
    for ids, mask, own in zip(batch.tokens, batch.mask, banned, strict=True):
        assert len({*ids[mask]} - {*ids[~mask], *own}) == mask.sum() > 0
    assert set(batch.finish) == {1, 2}

    def ratio(adapter):
        given = shared | {"adapter": adapter, "max_num_batched_tokens": 100}
        new = fnllm.logprobs(model, weights, batch.tokens, batch.mask, **given)
        return jnp.exp(new - batch.logprobs).sum(), jnp.exp(new - batch.logprobs)

    differentiate = jax.jit(jax.grad(ratio, has_aux=True))
    grads, ratios = differentiate(shared["adapter"])
    assert (ratios == 1).all()
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(grads))
    stepped = jax.tree.map(lambda x, g: x + 1e-3 * jnp.sign(g), shared["adapter"], grads)
    after = differentiate(stepped)[1][batch.mask]
    assert (after != 1).mean() > 0.9 and after.mean() > 1


@pytest.mark.slow
def test_only_bursts_that_share_enough_pages_use_cascade_attention(loaded, reference, monkeypatch):
    chosen, run, decode = set(), module._run, multi_step.multi_step_decode

    def record(*args, cascade, **keywords):
        jax.debug.callback(lambda _: chosen.add(cascade), args[3].size)
        return decode(*args, cascade=cascade, **keywords)

    monkeypatch.setattr(module, "_run", lambda x, *rest: run(module._with_buckets(x, 3), *rest))
    monkeypatch.setattr(multi_step, "multi_step_decode", record)
    monkeypatch.setattr(multi_step, "supports_cascade", lambda config, runs: True)
    monkeypatch.setattr(cascade, "least_saved_pages", lambda layout, dtype: 2)
    for seeds, expected in ([1, 2, 3], False), ([4, 4, 4], True):
        chosen.clear()
        prompts = [engines.prompt(3 * engines.PAGE + 2, x) for x in seeds]
        options = PAGE | {"max_tokens": 6, "temperature": 0, "eos_token_ids": []}
        batch = fnllm.rollout(*loaded, np.array(prompts), np.arange(3), **options)
        alone = reference(prompts[2], engines.greedy(6))
        assert batch.tokens[2, -6:].tolist() == alone.token_ids
        assert chosen == {expected}


@pytest.mark.slow
@pytest.mark.optimized
def test_a_hybrid_from_master_weights_with_an_adapter(granite, tmp_path):
    folder = granite
    model, weights = fnllm.load(folder, "float32")
    adapter = batches.trained(model, rank=5)
    shared = {"dtype": "bfloat16", "temperature": 0.8, "adapter": adapter}
    batch = batches.rollout(model, weights, **shared)
    assert batch.cached_tokens.any()

    fnllm.save_adapter(tmp_path, model, adapter)
    with engines.make(folder, **engines.SMALL, dtype="bfloat16", max_loras=2) as engine:
        each = [params(x, temperature=0.8) for x in SEEDS]
        assert_rows(batch, engine.generate(PROMPTS, each, adapter=tmp_path))

    def total(weights):
        given = shared | PAGE | {"max_num_batched_tokens": 2 * (WIDTH + NEW)}
        new = fnllm.logprobs(model, weights, batch.tokens, batch.mask, **given)
        return new.sum(), new

    with batches.shared_tokens() as saved:
        grads, new = jax.jit(jax.grad(total, has_aux=True))(weights)
    assert max(saved) >= 2 * 48
    assert (new == batch.logprobs).all()
    assert all(x.dtype == np.float32 and np.isfinite(x).all() for x in jax.tree.leaves(grads))


@pytest.mark.slow
@pytest.mark.parametrize("in_buckets", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_drafts_come_from_samples_of_the_same_prompt_and_change_no_bit(
    crowded, monkeypatch, in_buckets
):
    # The seeds repeat, so that a sample's tokens are known to another that starts later.
    seeds, options = np.repeat([1, 2, 3], 3), {"temperature": 3.0, "eos_token_ids": [5]}
    plain = jax.device_get(crowded(seeds, **options))
    if in_buckets:
        run = module._run
        monkeypatch.setattr(module, "SMALLEST_BUCKET", 8)
        monkeypatch.setattr(module, "_run", lambda x, *rest: run(module._with_buckets(x, 3), *rest))

    def accepted(earlier):
        """The share of each row's tokens."""
        drafting = {"speculative_tokens": 3, "speculative_budget": 8, "earlier_rollouts": earlier}
        batch = jax.device_get(crowded(seeds, **options, **drafting, max_num_seqs=2))
        for name in "tokens", "logprobs", "mask", "length", "finish":
            assert np.array_equal(getattr(batch, name), getattr(plain, name))
        assert (batch.accepted_drafts <= batch.drafts).all()
        return batch.accepted_drafts / batch.mask.sum(axis=1)

    from_siblings = accepted(plain._replace(prompt_length=0 * seeds, length=0 * seeds))
    assert (from_siblings[::3] < 0.1).all() and (from_siblings[2::3] > 0.5).all()
    assert (accepted(jax.tree.map(lambda x: x[::-1], plain)) > 0.5).all()
    of_other_prompts = plain._replace(tokens=plain.tokens + (np.arange(WIDTH + NEW) == 0))
    assert (accepted(of_other_prompts) == from_siblings).all()
    # These go wrong at every fifth token, so some drafts are accepted and the next is not.
    is_wrong = plain.mask & (np.arange(WIDTH + NEW) % 5 == 0)
    partly_right = accepted(plain._replace(tokens=np.where(is_wrong, 4, plain.tokens)))[::3]
    assert (partly_right > 0.2).all() and (partly_right <= 0.6).all()
    assert not plain.drafts.any()


def test_a_bad_earlier_rollout_that_is_traced_gives_no_drafts(loaded):
    def checked(tokens, prompt_length, length):
        given = SimpleNamespace(tokens=tokens, prompt_length=prompt_length, length=length)
        return earlier_samples.checked(loaded[0], given)

    tokens = np.array([[5, 6, -1], [5, VOCAB, 7], [5, 6, 7], [5, 6, 7]])
    earlier = jax.jit(checked)(tokens, np.array([1, 1, 1, -1]), np.array([2, 3, 4, 3]))
    assert earlier.length.tolist() == [2, 0, 0, 0]


def earlier(tokens=((5, 6),), prompt_length=(1,), length=(2,)):
    given = SimpleNamespace(tokens=tokens, prompt_length=prompt_length, length=length)
    return {"speculative_tokens": 2, "earlier_rollouts": given}


@pytest.mark.slow
def test_drafts_lower_for_a_gpu_with_x64_on(loaded, monkeypatch):
    model, weights = loaded
    monkeypatch.setattr(platforms, "current", lambda: platforms.GPU)
    monkeypatch.setattr(static, "choose_backend", lambda *_: Backend.PALLAS)
    # The earlier rollouts are wider than these.
    options = earlier([[5] * 40], length=[40]) | {"max_tokens": 8, "eos_token_ids": []}

    def run(weights, seeds):
        return fnllm.rollout(model, weights, [[5, 6]] * 4, seeds, **options)

    with jax.enable_x64():
        traced = jax.jit(run).trace(weights, np.arange(4))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert max(x.dtype.itemsize for x in jax.tree.leaves(traced.out_info)) == 4


def test_it_traces_with_x64_on(loaded):
    with jax.enable_x64():
        batch = jax.eval_shape(lambda seeds: batches.rollout(*loaded, seeds), np.arange(9))
    assert max(x.dtype.itemsize for x in jax.tree.leaves(batch)) == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompts": [[5, 6], [7]]}, "prompts must be one array, padded"),
        ({"prompts": [5, 6]}, r"shape \(batch, width\)"),
        ({"prompts": [[5.0], [6.0]]}, "prompts must be integers"),
        ({"prompts": [[5], [VOCAB]]}, "prompts is wrong in row 1: token ids are from 0 to 299"),
        ({"prompts": [[-1], [5]]}, "row 0"),
        ({"prompt_mask": [[1], [0]]}, "row 1: the prompt is empty"),
        ({"prompt_mask": [1, 1]}, r"prompt_mask must have shape \(2, 1\)"),
        ({"seeds": 3}, r"seeds must have shape \(2,\)"),
        ({"seeds": jax.random.key(0)}, "jax.random.bits"),
        ({"temperature": [1, -1]}, "temperature is wrong in row 1"),
        ({"max_tokens": 5000}, "must be 2 to 4096 tokens"),
        ({"min_tokens": NEW + 1}, "exceeds max_tokens"),
        ({"n": 2}, "unknown option 'n'"),
        ({"eos_token_ids": 2}, "eos_token_ids must be a list"),
        ({"kv_cache_memory_bytes": "1KiB"}, "one sequence can need"),
        ({"eos_token_ids": np.array(2)}, "eos_token_ids must be a list"),
        ({"logits_processor": 3}, "must be a function"),
        ({"logits_processor": lambda ids, scores: scores}, r"function of \(logits, tokens,"),
        ({"logits_processor": lambda logits, *_: logits[:5]}, "one array of 300 logits"),
        ({"speculative_tokens": 17}, "speculative_tokens must be"),
        ({"speculative_budget": 8}, "speculative_budget has no effect with speculative_tokens 0"),
        ({"speculative_tokens": 1, "max_num_batched_tokens": 1}, "leaves no room"),
        (earlier() | {"speculative_tokens": 0}, "earlier_rollouts has no effect"),
        (earlier() | {"earlier_rollouts": [[5, 6]]}, "must be a Rollout or have its tokens, "),
        (earlier(tokens=[[5, VOCAB]]), "earlier_rollouts.tokens is wrong in row 0"),
        (earlier(length=[3]), "row 0: it needs 0 <= prompt_length <= length <= 2"),
        (earlier(length=[2, 2]), r"earlier_rollouts.length must have shape \(1,\)"),
        ({"adapter": "a/folder"}, "like init_adapter's"),
        ({"weights": {}}, r"weights\['embedding'\] is missing"),
        ({"model": "a/name"}, "first result of fnllm.load"),
    ],
)
def test_what_is_wrong_is_named(loaded, changes, cause):
    given = {"model": loaded[0], "weights": loaded[1], "prompts": [[5], [6]], "seeds": [0, 1]}
    with pytest.raises(fnllm.InputError, match=cause):
        fnllm.rollout(**given | SIZES | changes)
