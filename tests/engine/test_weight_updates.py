"""New weights in a running Engine, and sleep."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from tests import checkpoints, engines
from tests.engine.versions import nudged
from tests.engines import SMALL, TWO_TOKENS, bits, completions, drain, greedy, prompt
from tests.training.batches import trained

STEM, PARAMS = prompt(70), greedy(12, temperature=0.8, logprobs=2)


def unversioned(out):
    return bits(
        dataclasses.replace(out, weight_version=0, weight_versions=[0] * len(out.token_ids))
    )


@pytest.fixture(scope="module")
def model(tiny):
    return fnllm.load(tiny)[0]


@pytest.fixture
def new(tiny):
    return nudged(fnllm.load(tiny, "float32")[1])


@pytest.fixture(scope="module")
def fresh(tiny, model, tmp_path_factory):
    """The reference for `new`, which it reads from files."""
    folder = tmp_path_factory.mktemp("new")
    fnllm.save(folder, model, nudged(fnllm.load(tiny, "float32")[1]))
    return engines.Reference(folder)


def test_after_an_update_it_is_a_fresh_engine_on_the_new_weights(engine, new, fresh, reference):
    [old], [cached] = (engine.generate([STEM], PARAMS) for _ in range(2))
    assert (old.weight_version, cached.cached_tokens) == (0, 69)
    assert engine.update_params(new) == engine.weight_version == 1
    for x in jax.tree.leaves(new):  # As if the trainer had donated them.
        x.delete()
    first, again = (engine.generate([STEM], PARAMS)[0] for _ in range(2))
    assert unversioned(first) == unversioned(again) == bits(fresh(STEM, PARAMS)) != bits(old)
    assert (first.weight_version, first.cached_tokens, again.cached_tokens) == (1, 0, 69)


def test_an_update_is_in_place_and_compiles_nothing(engine, new):
    def addresses():
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(engines.runner(engine).weights)]

    engine.warm_up()
    with engines.Compilations() as compilations:
        engine.update_params(new)  # On a CPU, the buffers that `load` gives belong to NumPy.
        before = addresses()
        for weights in new, jax.device_get(new):
            engine.sleep()
            engine.update_params(weights)
            engine.wake_up()
            engine.generate([STEM], PARAMS)
    assert compilations.count == 0
    assert addresses() == before


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_keep_the_weights_they_were_submitted_with(tiny, new, fresh, reference, overlap):
    prompts = [STEM[: 60 + i] for i in range(2 * engines.SLOTS + 2)]
    with engines.make(tiny, overlap=overlap) as engine:
        early = [engine.submit(x, PARAMS) for x in prompts]
        updates = engine.step() + engine.step()
        assert 0 < len({x.request_id for x in updates}) < len(prompts)
        engine.update_params(new)
        late = engine.submit(STEM, PARAMS)
        updates += drain(engine)
        engines.assert_clean(engine)
    outs = completions(updates)
    reference.check(*(outs[x, 0] for x in early))
    assert sum(len(x.token_ids) for x in updates) == 12 * len(outs)
    assert unversioned(outs[late, 0]) == bits(fresh(STEM, PARAMS))
    assert (outs[late, 0].weight_version, outs[late, 0].cached_tokens) == (1, 0)


def test_it_can_start_from_weights_in_memory(tiny, model, new, fresh):
    weights = jax.tree.map(np.array, new)
    with fnllm.Engine(model, weights=weights, **engines.options(tiny)) as engine:
        for x in jax.tree.leaves(weights):
            x[:] = np.nan
        fresh.check(*engine.generate(["text needs the tokenizer"], PARAMS))
    for option, cause in ({"load_format": "dummy"}, "not both"), ({"prefill_workers": 1}, "memory"):
        with pytest.raises(fnllm.InputError, match=cause):
            fnllm.Engine(tiny, weights=new, **option)
    with pytest.raises(fnllm.InputError, match="needs its weights too"):
        fnllm.Engine(model)


def test_a_head_in_memory_beats_the_configs_tie(tmp_path, reference):
    folder = checkpoints.write(tmp_path, {"tie_word_embeddings": True})
    with fnllm.Engine(folder, weights=fnllm.load(folder)[1], **engines.options(folder)) as engine:
        reference.check(*engine.generate([STEM], PARAMS))


def deleted(x):
    (x := jnp.array(x)).delete()
    return x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: None, r"is missing"),
        (lambda x: x.T, r"has shape \(128, 64\), but must have \(64, 128\)"),
        (lambda x: x.astype(int), "must be an array of floats, not int32"),
        (lambda x: "text", "must be an array of floats, not str"),
        (lambda x: {"value": x}, r"is missing, but there is .*\['value'\]"),
        (deleted, "was deleted"),
    ],
)
def test_a_mismatch_names_its_leaf_and_changes_nothing(engine, new, reference, change, cause):
    engine.generate([STEM], PARAMS)
    engine.submit(STEM, PARAMS)
    new["layers"][2]["down"]["weight"] = change(new["layers"][2]["down"]["weight"])
    with pytest.raises(fnllm.InputError, match=rf"\['layers'\]\[2\]\['down'\]\['weight'\] {cause}"):
        engine.update_params(new)
    assert engine.explain("request-1").outcome == "unfinished"
    [out] = completions(drain(engine)).values()
    assert (engine.weight_version, out.cached_tokens) == (0, 69)
    reference.check(out)


def test_other_mistakes(engine, model, new):
    for update, cause in [
        (lambda: engine.update_params(new | {"value": jnp.ones(3)}), r"\['value'\] has no place"),
        (lambda: engine.update_params(trained(model)), "is missing, but there is"),
        (lambda: engine.update_params(trained(model), adapter="a"), "set max_loras"),
        (lambda: jax.jit(engine.update_params)(new), "inside jit"),
    ]:
        with pytest.raises(fnllm.InputError, match=cause):
            update()
    assert engine.weight_version == 0


def live_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


def test_sleep_frees_the_arena_and_changes_no_bit(engine, reference):
    engine.submit(STEM, PARAMS)
    awake = live_bytes()
    for _ in range(2):
        engine.sleep()
    assert engine.is_sleeping and awake - live_bytes() >= engine.sizing.device_bytes["arena"]
    [out] = completions(engine.step()).values()
    reference.check(out)
    for call in engine.generate, engine.submit, engine.score:
        with pytest.raises(fnllm.InputError, match="call wake_up"):
            call("Hi")
    for _ in range(2):
        engine.wake_up()
    [out] = engine.generate([STEM], PARAMS)
    assert out.cached_tokens == 0
    reference.check(out)


def test_with_no_room_to_wake_up_it_sleeps_on(engine, reference, monkeypatch):
    def full(*_):
        raise MemoryError

    engine.sleep()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(engines.runner(engine).executables, "init", full)
        engine.wake_up()
    assert engine.is_sleeping
    engine.wake_up()
    reference.check(*engine.generate([STEM], PARAMS))


def test_a_trace_of_updates_and_sleep_replays(tiny, model, new, tmp_path):
    with engines.make(tiny, trace=tmp_path / "run") as engine:
        for change in engine.sleep, lambda: engine.update_params(new), lambda: None:
            engine.generate([STEM], PARAMS)
            change()
            engine.wake_up()
    found = fnllm.assert_replays(tmp_path / "run", with_model=True)
    assert found.tokens == 24 and "were not computed again: 1" in found.notes[0]

    with fnllm.Engine(
        model, weights=new, trace=tmp_path / "own", **engines.options(tiny)
    ) as engine:
        engine.generate([STEM], PARAMS)
    with pytest.raises(fnllm.InputError, match="began with weights in memory"):
        fnllm.replay(tmp_path / "own", with_model=True)
    fnllm.save(tmp_path / "saved", model, new)
    assert fnllm.assert_replays(tmp_path / "own", with_model=True, model=tmp_path / "saved").tokens

    with engines.make(tiny, trace=tmp_path / "late") as engine:
        engine.update_params(new)
        engine.generate([STEM], PARAMS)
    with pytest.raises(fnllm.InputError, match="every request followed an update"):
        fnllm.replay(tmp_path / "late", with_model=True)


@pytest.mark.slow
def test_an_adapter_from_memory(tiny, model, new, tmp_path):
    sizes = SMALL | {"max_loras": 2, "max_lora_rank": 8, "host_cache_bytes": "4MiB"}
    versions = [trained(model, seed) for seed in range(2)]
    with engines.make(tiny, **sizes) as engine:
        for i, adapter in enumerate(versions):
            fnllm.save_adapter(tmp_path / str(i), model, adapter)
            assert engine.update_params(adapter, adapter="policy") == 1 + i
            engine.submit(STEM, PARAMS, adapter="policy", request_id=i)
            engine.step()
        outs = completions(drain(engine))
        assert [(x.weight_version, x.cached_tokens) for x in outs.values()] == [(1, 0), (2, 0)]
        assert engine.generate([STEM], PARAMS)[0].weight_version == 0
        with pytest.raises(fnllm.InputError, match=r"in memory are \['policy'\]"):
            engine.generate([STEM], PARAMS, adapter=tmp_path)

        broken = jax.tree.map(lambda x: x * jnp.inf, versions[0])
        for adapter, cause in (
            (broken, "not finite"),
            (trained(model, rank=9), "max_lora_rank is 8"),
        ):
            with pytest.raises(fnllm.InputError, match=cause):
                engine.update_params(adapter, adapter="policy")
        engine.sleep()
        engine.update_params(new)
        engine.wake_up()
        [last] = engine.generate([STEM], PARAMS, adapter="policy")
    for out, i, weights in (outs[0, 0], 0, None), (outs[1, 0], 1, None), (last, 1, new):
        with fnllm.Engine(tiny, weights=weights, **engines.options(tiny, **sizes)) as other:
            [expected] = other.generate([STEM], PARAMS, adapter=tmp_path / str(i))
        assert (out.token_ids, out.logprobs) == (expected.token_ids, expected.logprobs)
    assert last.weight_version == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("tiny", {"max_loras": 2, "max_lora_rank": 8}),
        ("granite", {"speculative_tokens": 3, "states": 5}),
    ],
)
def test_nothing_old_comes_back_from_the_host_tier(request, family, more):
    folder, params = request.getfixturevalue(family), greedy(40, **TWO_TOKENS)
    options = engines.options(folder, **SMALL | more, host_cache_bytes="4MiB", overlap=True)
    new = nudged(fnllm.load(folder, "float32")[1])

    def crowded_out(engine, seed):
        engine.generate([prompt(150, seed + i) for i in range(2)], params)

    with fnllm.Engine(folder, **options) as engine:
        for _ in range(2):
            engine.generate([STEM], params)
        crowded_out(engine, 1)
        [old] = engine.generate([STEM], params)
        assert engine.explain(old.request_id).restored
        crowded_out(engine, 3)
        engine.update_params(new)
        [out] = engine.generate([STEM], params)
        engines.assert_clean(engine)
    with fnllm.Engine(folder, weights=new, **options) as other:
        assert unversioned(out) == bits(other.generate([STEM], params)[0]) != bits(old)
    assert out.cached_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_with_a_draft_model_or_an_encoder(tiny, tmp_path, family):
    folder = checkpoints.write(tmp_path, model_type=family)
    more = {"draft_model": tiny, "speculative_tokens": 3} if family == "qwen3" else {}
    options = engines.options(folder, **SMALL | more, overlap=True)
    new, params = nudged(fnllm.load(folder, "float32")[1]), greedy(30, **TWO_TOKENS)
    with fnllm.Engine(folder, **options) as engine:
        [old] = engine.generate([STEM], params)
        engine.sleep()
        engine.update_params(new)
        engine.wake_up()
        engine.decisions.clear()
        [out] = engine.generate([STEM], params)
        assert any(x.accepted for x in engine.decisions) == bool(more)
    with fnllm.Engine(folder, weights=new, **options) as other:
        assert unversioned(out) == bits(other.generate([STEM], params)[0]) != bits(old)
