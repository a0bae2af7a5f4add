"""Each setting of generation_config.json is followed as transformers follows it, or refused."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import fnllm
from tests import checkpoints, engines
from tests.engines import bits, greedy, prompt


def generate(folder, generation, ids, params, **options):
    with engines.make(checkpoints.write(folder, generation=generation), **options) as engine:
        return engine.generate([ids], params)[0]


def test_bad_words_are_never_completed(reference, tmp_path):
    first, second, third, *_ = reference(prompt(5), greedy()).token_ids
    for words, same in ([[first]], 0), ([[prompt(5)[-1], first]], 0), ([[first, second, third]], 2):
        out = generate(tmp_path, {"bad_words_ids": words}, prompt(5), greedy())
        assert out.token_ids[:same] == [first, second][:same]
        assert out.token_ids[same] != words[0][-1]
        reference.check(out)
    unmet = {"bad_words_ids": [[298, first], [checkpoints.EOS]], "suppress_tokens": [299]}
    out = generate(tmp_path, unmet, prompt(5), greedy(3))
    assert (out.token_ids, out.params.bad_words_ids) == (
        [first, second, third],
        ((298, first), (299,)),
    )


def test_the_request_beats_the_checkpoints_bad_words(reference, tmp_path):
    plain = reference(prompt(5), greedy())
    stated = {"bad_words_ids": [plain.token_ids[:1]]}
    assert (
        generate(tmp_path, stated, prompt(5), greedy(bad_words_ids=[])).logprobs == plain.logprobs
    )
    assert bits(generate(tmp_path, stated, prompt(5), greedy(), generation_config="none")) == bits(
        plain
    )


def test_bad_words_narrow_a_grammar(engine):
    x, y = engine.tokenizer.encode("xy", add_special_tokens=False)
    only = {"structured_outputs": {"regex": "[xy]{6}"}, "bad_words_ids": [[x, x], [y, y]]}
    outs = engine.generate([[5]], fnllm.SamplingParams(n=8, seed=0, **only))
    assert {x.text for x in outs} <= {"xyxyxy", "yxyxyx"}


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_bad_words_hold_behind_drafts(tiny, reference, overlap):
    params = greedy(60, temperature=5, bad_words_ids=[[5, 5, 5], [6, 6]], **engines.TWO_TOKENS)
    with engines.make(tiny, **engines.SMALL, speculative_tokens=3, overlap=overlap) as engine:
        [out] = engine.generate([prompt(5)], params)
        assert any(x.accepted for x in engine.decisions)
    runs = {(token, len(list(same))) for token, same in itertools.groupby(out.token_ids)}
    assert runs == {(5, 1), (5, 2), (6, 1)}
    reference.check(out)


@pytest.mark.oracle
def test_bad_words_give_transformers_tokens(reference, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    plain = reference(prompt(5), greedy(12)).token_ids
    words = [plain[1:3], plain[4:5], [prompt(5)[-1], 7], plain[:3]]
    out = generate(tmp_path, {"bad_words_ids": words}, prompt(5), greedy(12))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    made = theirs.generate(torch.tensor([prompt(5)]), max_new_tokens=12, do_sample=False)
    assert made[0, 5:].tolist() == out.token_ids != plain


def test_min_new_tokens_and_stop_strings_are_defaults(tmp_path):
    eager = greedy(9, ignore_eos=False, logit_bias={checkpoints.EOS: 100})
    assert len(generate(tmp_path, {"min_new_tokens": 3}, [5], eager).token_ids) == 4
    only_x = greedy(9, logit_bias={checkpoints.byte_tokenizer().token_to_id("x"): 100})
    assert generate(tmp_path, {"stop_strings": ["xx"]}, [5], only_x).stop_reason == "xx"


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size 3 is not supported; set generation_c"),
        ({"forced_bos_token_id": 0}, "forced_bos_token_id 0"),
        ({"num_beams": 4}, "num_beams"),
        ({"bad_words_ids": [[300]]}, "bad_words_ids holds 300"),
        ({"bad_words_ids": [5]}, "each of bad_words_ids must be a list"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(tmp_path, stated, cause):
    with pytest.raises(fnllm.InputError, match=f"generation_config.json: {cause}"):
        generate(tmp_path, stated, [5], greedy())
    assert generate(tmp_path, stated, [5], greedy(), generation_config="none").token_ids


def test_settings_that_are_off_are_accepted(reference, tmp_path):
    off = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "begin_suppress_tokens": []}
    reference.check(generate(tmp_path, off, [5], greedy()))


def test_scalars_of_jax_and_numpy_serve_as_numbers(engine, reference):
    given = {"seed": jnp.uint32(7), "temperature": jnp.float32(0.5), "ignore_eos": jnp.bool(True)}
    params = fnllm.SamplingParams(max_tokens=np.array(3), **given)
    [out] = engine.generate([list(jnp.array([5, 6]))], params)
    assert bits(out) == bits(reference([5, 6], greedy(3, seed=7, temperature=0.5)))
