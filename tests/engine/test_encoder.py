"""An encoder-decoder in the Engine. Its cross pool has 12 pages, which hold one longest source."""

import numpy as np
import pytest

import fnllm
from fnllm import step
from fnllm.tools.verify import local
from fnllm.tools.verify.disturbances import DISTURBANCES
from tests import adapters, checkpoints, engines, traces
from tests.engines import SMALL, greedy, prompt

pytestmark = pytest.mark.slow

SIZES = SMALL | {"states": 12, "kv_pool_ratio": (16, 12), "enable_rebalancing": False}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("t5"), model_type="t5")


@pytest.fixture
def engine(t5):
    with engines.make(t5, **SIZES, max_loras=1) as made:
        yield made
        engines.assert_clean(made)


def test_the_cross_ledger_binds(engine):
    prompts = [prompt(120, 1), prompt(100, 2)]
    outs = engine.generate(prompts, greedy())
    records = [x for x in engine.decisions if x.request_id == outs[1].request_id]
    assert (records[0].reason, records[0].ledger) == ("short", "cross_kv")
    assert (records[0].need, records[0].free, records[1].encoded) == (7, 4, 100)
    assert [x.prompt_token_ids for x in outs] == prompts


def test_the_source_and_the_output_each_have_the_whole_length(engine):
    [out] = engine.generate([prompt(192)], greedy(None))
    assert len(out.token_ids) == 191
    assert engine.score([out.token_ids], sources=[prompt(192)]) == [out.logprobs]
    with pytest.raises(fnllm.InputError, match="193 tokens"):
        engine.generate([prompt(193)])


def test_a_preempted_request_takes_no_hit_from_another_source(t5, tmp_path):
    engine = engines.make(t5, **SIZES, max_loras=1, trace=tmp_path)
    sources = [prompt(9, seed) for seed in range(2)]
    outs = engine.generate(sources, greedy(180, logit_bias={7: 100}))
    assert outs[0].token_ids == outs[1].token_ids
    assert "preempted" in engines.reasons(engine)
    assert engine.score([x.token_ids for x in outs], sources=sources) == [x.logprobs for x in outs]
    engines.assert_clean(engine)
    assert traces.check(engine, tmp_path, with_model=True).tokens == 4 * 180


def test_what_it_cannot_do_is_refused(t5, engine):
    with pytest.raises(fnllm.InputError, match="sources must be given"):
        engine.score([[3, 4]])
    with pytest.raises(fnllm.InputError, match=r"encoder-decoder.*workers"):
        fnllm.Engine(t5, prefill_workers=1)
    with pytest.raises(fnllm.InputError, match="needs an Engine"):
        step.init(step.configure(*fnllm.load(t5), pages=8, max_model_len=32, max_num_seqs=1))


def test_it_is_exact_in_the_host_tier_and_across_rebalances(t5):
    chosen = [x for x in DISTURBANCES if x.overlap and not x.speculation]
    outcomes = local.verify(t5, chosen, max_model_len=64, max_num_batched_tokens=8)
    verdicts = {x.disturbance: x.verdict for x in outcomes}
    assert {x for x in verdicts if verdicts[x] == "identical"} == {
        "overlap",
        "suspension, overlap",
        "rebalance, overlap",
    }
    assert set(verdicts.values()) == {"identical", "not applicable"}


def their_logprobs(model, out):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        given = torch.tensor([out.prompt_token_ids]), torch.tensor([out.token_ids])
        every = model.eval()(input_ids=given[0], labels=given[1]).logits[0].log_softmax(-1)
    return every[range(len(out.token_ids)), out.token_ids].numpy()


@pytest.mark.oracle
def test_an_adapter_matches_peft(t5, engine, tmp_path):
    peft, transformers = map(pytest.importorskip, ["peft", "transformers"])
    folder = adapters.write(tmp_path, t5, task_type="SEQ_2_SEQ_LM")
    base, adapted = engine.generate([prompt(30)] * 2, greedy(20), adapter=[None, folder])
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
    np.testing.assert_allclose(base.logprobs, their_logprobs(theirs, base), atol=1e-3)
    assert abs(adapted.logprobs - their_logprobs(theirs, adapted)).max() > 0.05
    theirs = peft.PeftModel.from_pretrained(theirs, folder)
    np.testing.assert_allclose(adapted.logprobs, their_logprobs(theirs, adapted), atol=1e-3)


@pytest.mark.oracle
def test_flan_t5_small_matches_transformers():
    pytest.importorskip("torch")
    name, transformers = "google/flan-t5-small", pytest.importorskip("transformers")
    texts = ["translate English to German: How old are you?", "Name the capital of France."]
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 8, "host_cache_bytes": 0}
    with fnllm.Engine(name, **sizes) as engine:
        outs = engine.generate(texts, fnllm.SamplingParams(temperature=0))
        tokenizer = engine.tokenizer
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    for text, out in zip(texts, outs, strict=True):
        [ids] = theirs.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=31).tolist()
        assert (out.token_ids, out.finish_reason) == (ids[1:], "stop")
        assert out.text == tokenizer.decode(ids, skip_special_tokens=True)
        np.testing.assert_allclose(out.logprobs, their_logprobs(theirs, out), atol=1e-3)
