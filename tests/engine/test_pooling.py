"""`embed` and `classify`, in the Engine and in the pure API."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import fnllm
from fnllm.models.spec import Pooling
from fnllm.tools.verify import local
from fnllm.tools.verify.disturbances import POLICY
from tests import checkpoints, engines, traces
from tests.engines import LONGEST, PAGE, SMALL, completions, drain, greedy, prompt
from tests.server import servers
from tests.training import batches

STEM, PAD = prompt(50), 7
PROMPTS = [STEM, STEM[:37] + prompt(9, 1), [5], [PAD, PAD], [*STEM[:20], PAD, 9, PAD, PAD]]
LABELS = "good", "bad", "ugly"
# Those of the tests of adapters.
SIZES = SMALL | {"max_loras": 2, "max_lora_rank": 8, "host_cache_bytes": "4MiB"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    tensors = checkpoints.tensors()
    tensors["score.weight"] = tensors.pop("lm_head.weight")[: len(LABELS)]
    config = {"architectures": ["Qwen3ForSequenceClassification"], "pad_token_id": PAD}
    config["id2label"] = dict(enumerate(LABELS))
    return checkpoints.write(tmp_path_factory.mktemp("classifier"), config, tensors)


def reused(engine):
    return [x.reused for x in engine.decisions if x.reason == "started"]


def test_embeddings_reuse_what_they_can_beside_generation(engine, reference):
    ids, kinds = prompt(3 * PAGE + 1), ("last", "mean", "first")
    alone = [engine.embed([ids], pooling=x, cache_salt=x)[0] for x in kinds]
    assert np.array_equal(alone[2], engine.embed([ids[:1]])[0])
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, rtol=1e-6)

    engine.submit(ids, greedy(30), request_id="text")
    while not engine.step():
        pass
    for kind, expected in zip(kinds, alone, strict=True):  # One token would fit in a burst.
        engine.decisions.clear()
        assert np.array_equal(engine.embed([ids], pooling=kind)[0], expected)
        assert reused(engine) == [len(ids) - 1 if kind == "last" else 0]
    reference.check(completions(drain(engine))["text", 0])


def test_dimensions_are_cut_before_normalising(engine):
    [whole] = engine.embed("abc", normalize=False)
    [short] = engine.embed("abc", dimensions=10)
    np.testing.assert_allclose(short, whole[:10] / np.linalg.norm(whole[:10]), rtol=1e-6)
    assert engine.embed([], dimensions=10).shape == (0, 10)


def test_a_conversation_gets_no_generation_prompt(engine):
    closed, opened = (engine.embed(x) for x in ("user: Hi\n", "user: Hi\nassistant:"))
    assert np.array_equal(engine.embed(servers.HI), closed)
    asked = {"add_generation_prompt": True}
    assert np.array_equal(engine.embed([servers.HI], chat_template_kwargs=asked), opened)


def test_a_text_is_a_message_if_sentence_transformers_saved_it_so(engine, tmp_path):
    folder = checkpoints.write(tmp_path)
    (folder / "1_Pooling").mkdir()
    keywords = {"add_generation_prompt": True, "restore_suffix": False}
    files = {
        "modules.json": [
            {"type": "Transformer", "path": ""},
            {"type": "Pooling", "path": "1_Pooling"},
        ],
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        "sentence_bert_config.json": {
            "modality_config": {"text": {}, "message": {}},
            "processing_kwargs": {"chat_template": keywords},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    with engines.make(folder) as embedder:
        assert embedder.tokenize("Hi", generates=False) == engine.tokenize(servers.HI)
        assert embedder.tokenize("Hi") == engine.tokenize("Hi", generates=False)


def test_an_input_may_fill_the_context(engine):
    ids = prompt(LONGEST)
    first, again = (engine.embed([ids]) for _ in range(2))
    assert np.array_equal(first, again) and reused(engine) == [0, LONGEST - 1]
    with pytest.raises(fnllm.InputError, match=f"has {LONGEST + 1} tokens"):
        engine.embed([[*ids, 5]])


def test_a_request_that_fails_has_no_vector(engine, tiny):
    _, weights = fnllm.load(tiny)
    engine.update_params(weights | {"embedding": weights["embedding"].at[9].set(np.nan)})
    with pytest.raises(FloatingPointError, match="sequence 1"):
        engine.embed([[5], [5, 9]])
    engine.submit_pooling([5, 9], "embed")
    [update] = drain(engine)
    assert update.completion.finish_reason == "error" and update.vector is None


def test_verify_tells_a_changed_bit(engine):
    prompts = [prompt(2 * engines.BUDGET), [5]]
    vectors = local._pooled(engine, "embed", prompts)
    assert local._check_pooling(engine, "embed", prompts, vectors).ok
    vectors[1, -1] = np.nextafter(vectors[1, -1], 2)
    outcome = local._check_pooling(engine, "embed", prompts, vectors)
    assert (outcome.ok, outcome.verdict, outcome.request) == (False, "different", 1)


def test_refusals(engine):
    for call, message in [
        (lambda: engine.classify("a"), "has no labels"),
        (lambda: engine.embed("a", dimensions=65), "dimensions must be .* to 64"),
        (lambda: engine.embed("a", pooling="max"), "pooling must be"),
        (lambda: engine.embed(["a", ""]), "item 1: prompt is empty"),
        (lambda: engine.submit_pooling("a", "rank"), "task must be"),
    ]:
        with pytest.raises(fnllm.InputError, match=message):
            call()


@pytest.mark.slow
def test_a_mean_is_suspended_and_then_begins_again(tiny, tmp_path):
    ids, (_, weights) = prompt(150), fnllm.load(tiny)
    with engines.make(tiny, **SIZES, policy=POLICY, overlap=True, trace=tmp_path) as engine:
        [alone] = engine.embed([ids], pooling="mean")
        for why in "suspended", "outdated":
            engine.submit_pooling(ids, "embed", pooling="mean", request_id=why)
            assert not any(engine.step() for _ in range(5))
            if why == "suspended":
                engine.submit([5], greedy(180), priority=-1, request_id="intruder")
                for _ in range(12):
                    engine.step()
                engine.cancel("intruder")
            else:
                engine.update_params(weights, running="continue")
            [update] = drain(engine)
            assert why in {x.reason for x in engine.decisions if x.request_id == why}
            assert np.array_equal(update.vector, alone) and not update.token_ids
    assert traces.check(engine, tmp_path, policy=POLICY, with_model=True).tokens > 2 * len(alone)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_classifier_has_the_same_bits_everywhere(classifier):
    model, weights = fnllm.load(classifier)
    adapter, (tokens, mask) = batches.trained(model), batches.padded(PROMPTS)
    options = {"pooling": "mean", "dimensions": 40}
    with engines.make(classifier, **SIZES) as engine:
        engine.update_params(adapter, adapter="tuned")
        logits = engine.classify(PROMPTS, adapter="tuned")
        means = engine.embed(PROMPTS, adapter="tuned", **options)
        assert engine.labels == LABELS and any(reused(engine))
        unpadded = engine.classify([[PAD], PROMPTS[4][:-2]], adapter="tuned")
        assert np.array_equal(logits[3:], unpadded)
        for call in engine.generate, engine.score, engine.submit:
            with pytest.raises(fnllm.InputError, match="no LM head"):
                call("Hi")

        [plain] = engine.classify([STEM])
        assert not np.array_equal(plain, logits[0])
        with servers.threaded(engine) as (client, _):
            [item] = client.http.post("/classify", json={"input": STEM}).json()["data"]
            raw = client.http.post("/classify", json={"input": STEM, "use_activation": False})
            refused = client.http.post("/v1/completions", json={"prompt": STEM})
        assert item["label"] == LABELS[plain.argmax()]
        np.testing.assert_allclose(item["probs"], jax.nn.softmax(plain), rtol=1e-5)
        assert raw.json()["data"][0]["probs"] == plain.tolist()
        assert refused.status_code == 400 and "no LM head" in refused.text

    def loss(score):
        found = fnllm.classify(
            model, weights | {"score": score}, tokens, mask, adapter=adapter, page_size=PAGE
        )
        return (found * np.array([1, -2, 0])).sum(), found

    (_, found), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(weights["score"])
    assert np.array_equal(found, logits)
    found = fnllm.embed(model, weights, tokens, mask, adapter=adapter, page_size=PAGE, **options)
    assert np.array_equal(found, means)
    linear = (gradient * weights["score"]).sum()
    np.testing.assert_allclose(linear, (logits * [1, -2, 0]).sum(), rtol=1e-4)
    with pytest.raises(fnllm.InputError, match="no LM head"):
        fnllm.logprobs(model, weights, tokens)


@pytest.mark.oracle
def test_values_and_gradients_match_transformers(classifier):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    logits, means = [], []
    for ids in PROMPTS:
        out = theirs(torch.tensor([ids]), output_hidden_states=True)
        logits.append(out.logits[0])
        means.append(torch.nn.functional.normalize(out.hidden_states[-1].mean(1))[0])
    logits, means = torch.stack(logits), torch.stack(means)
    (logits.square().sum() + means[:, :9].sum()).backward()

    model, weights = fnllm.load(classifier)
    model = dataclasses.replace(model, pooling=Pooling("mean"))

    def loss(weights):
        both = [x(model, weights, *batches.padded(PROMPTS)) for x in (fnllm.classify, fnllm.embed)]
        return (both[0] ** 2).sum() + both[1][:, :9].sum(), both

    gradient, both = jax.grad(loss, has_aux=True)(weights)
    pairs = [
        *zip(both, (logits, means), strict=True),
        (gradient["score"], theirs.score.weight.grad),
        # torch gives the pad token's embedding no gradient.
        (gradient["embedding"].at[PAD].set(0), theirs.model.embed_tokens.weight.grad),
        (
            gradient["layers"][0]["out"]["weight"],
            theirs.model.layers[0].self_attn.o_proj.weight.grad,
        ),
    ]
    for ours, expected in pairs:
        np.testing.assert_allclose(ours[: len(expected)], expected.detach(), atol=1e-3, rtol=1e-3)
