"""Thinking without a model: sequences are given tokens, or walk their masks at random."""

import re

import numpy as np
import pytest

import fnllm
from fnllm.requests.sequence import StepOutput
from fnllm.scheduler.plan import Finish
from tests import engines
from tests.checkpoints import EOS, VOCAB
from tests.requests.thinking_forms import FORMS, tokenizer, write
from tests.structured_output.walks import walk

HI = [{"role": "user", "content": "Is <think> a tag?"}]
BUILDERS = {}
OPENS, CLOSED = {"opens": True}, {"enable_thinking": False}


@pytest.fixture(scope="module", autouse=True)
def builders(tmp_path_factory):
    """The engines take no step."""
    for form in FORMS:
        with engines.make(write(tmp_path_factory.mktemp(form), form)) as engine:
            BUILDERS[form] = engine._preparer.sequence_builder
    yield
    BUILDERS.clear()


def sequence(form, prompt=HI, variables=None, given=None, coalesced=False, **params):
    rendered = BUILDERS[form].prompts.render(prompt, None, variables, None)
    fields = {"request_id": 0, "streamed": True, "coalesced": coalesced}
    params = fnllm.SamplingParams(**params)
    return BUILDERS[form].build(rendered, params, None, given, **fields)[0]


def encode(form, text):
    return tokenizer(form).encode(text, add_special_tokens=False)


def finish(form, ids, **request):
    """The completion. It is the same, and the updates add up to it, however the tokens come."""
    ids, outs = encode(form, ids) if isinstance(ids, str) else ids, []
    for size in 1, 3, len(ids):
        made, updates = sequence(form, coalesced=size > 1, **request), []
        for start in range(0, len(ids), size):
            some, end = ids[start : start + size], Finish.STOP if EOS in ids else Finish.LENGTH
            n, end = len(some), end * (start + size >= len(ids))
            if not made.completion:
                updates += made.append(StepOutput(some, [0.0] * n, [{}] * n, end, ""))
        outs.append(out := made.completion)
        for field in "text", "reasoning", "content":
            assert "".join(getattr(x, field) for x in updates) == (getattr(out, field) or "")
    assert len({(x.text, x.reasoning, x.content, x.reasoning_tokens) for x in outs}) == 1
    return out


@pytest.mark.parametrize("form", FORMS)
def test_reasoning_and_content_are_told_apart(form):
    reply = FORMS[form].thought.format("a < b\n\né</t", "So </think> 猫\n")
    out = finish(form, reply + "</s>")
    assert (out.reasoning, out.content) == ("a < b\n\né</t", "So </think> 猫\n")
    assert out.text == tokenizer(form).decode(encode(form, reply), True)
    after = "<|channel|>final<|message|>" * (form == "harmony") + "\n\n" * (
        form in ("qwen", "spelled")
    )
    assert tokenizer(form).decode(out.token_ids[out.reasoning_tokens : -1]) == after + out.content


@pytest.mark.parametrize("form", FORMS)
def test_a_reply_that_does_not_think_is_content(form):
    for reply in "Hi <think>a</think>", "\n", "<thin":
        out = finish(form, reply)
        assert (out.reasoning, out.content, out.text) == (None, reply, reply)
        assert out.reasoning_tokens == 0


@pytest.mark.parametrize("form", ["qwen", "spelled"])
@pytest.mark.parametrize(
    ("asked", "reasoning", "content"),
    [
        ({}, None, "a</think>b"),
        ({"variables": OPENS}, "a", "b"),
        ({"variables": CLOSED}, None, "a</think>b"),
        ({"prompt": "Why? <think>\n"}, "a", "b"),
        ({"prompt": "<|im_start|>assistant\n<think>\nSo far, and for quite a while"}, "a", "b"),
        ({"prompt": "<|im_start|>assistant\n<think>x</think>It is"}, None, "a</think>b"),
    ],
)
def test_the_prompt_may_open_the_block(form, asked, reasoning, content):
    out = finish(form, "a</think>b", **asked)
    assert (out.reasoning, out.content, out.text) == (reasoning, content, "a</think>b")


def test_an_output_may_end_while_it_thinks():
    out = finish("qwen", "\n<think>\nSo</thi")
    assert (out.reasoning, out.content) == ("So</thi", "")
    assert out.reasoning_tokens == len(out.token_ids)
    out = finish("harmony", FORMS["harmony"].thought.format("So. Then", "b"), stop=". T")
    assert (out.reasoning, out.content, out.stop_reason) == ("So", "", ". T")


def test_harmonys_messages():
    def message(header, text):
        return f"{header}<|message|>{text}<|end|><|start|>assistant"

    reply = message("<|channel|>analysis", "a") + message("<|channel|>commentary", "Wait. ")
    reply += message("<|channel|>analysis", "b") + "<|channel|>final <|constrain|>json<|message|>7"
    out = finish("harmony", reply)
    assert (out.reasoning, out.content) == ("a\nb", "Wait. 7")


def test_a_given_output_is_not_streamed_again():
    made = sequence("qwen", given=encode("qwen", "<think>ab"))
    ids = encode("qwen", "c</think>d")
    updates = made.append(StepOutput(ids, [0.0] * 3, [{}] * 3, Finish.LENGTH, ""))
    assert [(x.reasoning, x.content) for x in updates] == [("c", ""), ("", ""), ("", "d")]
    assert made.completion.reasoning == "abc"


def weights(form):
    """They favour tags, and the letters that spell or nearly spell them."""
    texts = tokenizer(form).batch_decode([[i] for i in range(VOCAB)])
    return np.array([60 if len(x) > 1 or x in set("\n</think>") else 1 for x in texts])


@pytest.mark.parametrize("pattern", ["[0-9]{3}", "\n?[ <]x", "(<t)?"])
@pytest.mark.parametrize(
    ("form", "variables"), [*((x, None) for x in FORMS), ("qwen", OPENS), ("spelled", OPENS)]
)
def test_free_thinking_and_then_what_is_constrained(form, variables, pattern):
    request = {"structured_outputs": {"regex": pattern}, "thinking_token_budget": 12}
    grammar, rng = sequence(form, variables=variables, **request).grammar, np.random.default_rng(0)
    walks = [walk(grammar, rng, weights(form)) for _ in range(20)]
    outs = [finish(form, x, variables=variables, **request) for x in walks]
    assert all(re.fullmatch(pattern, x.text) and x.text == x.content for x in outs)
    assert any(x.reasoning for x in outs)


@pytest.mark.parametrize("form", FORMS)
def test_the_model_may_answer_without_thinking(form):
    header = "<|channel|>final<|message|>" * (form == "harmony")
    request = {"structured_outputs": {"regex": "\n<t"}}
    assert EOS in allowed(sequence(form, **request), encode(form, f"{header}\n<t"))
    out = finish(form, f"{header}\n<t</s>", **request)
    assert (out.reasoning, out.text) == (None, "\n<t")


def allowed(made, ids):
    masker = made.token_masker()
    for i, token in enumerate(ids):
        assert masker.allows(token)
        masker.advance(i + 1, [token])
    return {x for x in range(VOCAB) if masker.allows(x)}


def test_a_token_that_closes_the_block_cannot_begin_the_answer():
    made = sequence("spelled", variables=OPENS, structured_outputs={"regex": "7"})
    overrun, newline = tokenizer("spelled").convert_tokens_to_ids(["k>x", "k>Ċ"])
    assert allowed(made, encode("spelled", "</thin")) & {overrun, newline} == {newline}
    assert overrun in allowed(made, encode("spelled", "thin"))


@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_leaves_every_token_free_until_it_is_spent(budget):
    made, everything = sequence("qwen", thinking_token_budget=budget), set(range(VOCAB))
    ids = encode("qwen", "<think>" + "xy<"[:budget])
    assert all(allowed(made, ids[:n]) == everything for n in range(len(ids)))
    assert allowed(made, ids) == set(closing := encode("qwen", "</think>"))
    assert allowed(made, ids + closing) == everything


def test_harmonys_budget_covers_all_its_messages():
    def after(text):
        ids = allowed(sequence("harmony", thinking_token_budget=14), encode("harmony", text))
        return set(tokenizer("harmony").batch_decode([[x] for x in ids]))

    think, end = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    both = f"{think}a{end}<|channel|>commentary<|message|>Wait.{end}{think}bc"
    assert after(both) == {"<|end|>"}
    assert after(f"{both}{end}<|channel|>") == {"f", "c"}


@pytest.mark.parametrize("asked", [{"variables": CLOSED}, {"prompt": "Pick a digit:"}])
def test_a_grammar_starts_at_once_where_no_block_can_open(asked):
    made = sequence("qwen", structured_outputs={"regex": "7"}, **asked)
    assert allowed(made, []) == set(encode("qwen", "7"))


def test_a_grammar_that_names_the_closing_tag_covers_the_thinking():
    lark = {"grammar": 'start: "a" </think> "b"'}
    request = {"structured_outputs": lark, "variables": OPENS}
    assert allowed(sequence("qwen", **request), []) == set(encode("qwen", "a"))
    out = finish("qwen", "a</think>b", **request)
    assert (out.text, out.reasoning, out.content) == ("a</think>b", "a", "b")
    with pytest.raises(fnllm.InputError, match="cannot go with a grammar of the thinking"):
        sequence("qwen", **request, thinking_token_budget=1)


def spelled(text):
    return [token for letter in text for token in encode("qwen", letter)]


def test_a_tag_that_is_only_spelled_is_text():
    thought = spelled("It says </think>7")
    out = finish("qwen", thought + encode("qwen", "</think>8"), variables=OPENS)
    assert (out.reasoning, out.content) == ("It says </think>7", "8")
    request = {"structured_outputs": {"regex": "8"}, "variables": OPENS}
    assert allowed(sequence("qwen", **request), thought) > set(spelled("abc"))
    out = finish("qwen", spelled("<think>"), structured_outputs={"choice": ["<think>"]})
    assert (out.reasoning, out.text) == (None, "<think>")


def test_a_tag_in_the_content_is_not_marked_for_the_parser_of_calls():
    made, ids = sequence("qwen", coalesced=True), encode("qwen", "a</think>")
    [update] = made.append(StepOutput(ids, [0.0] * 2, [{}] * 2, Finish.LENGTH, ""))
    assert update.marked_content == "a</think>"


def test_a_regex_that_has_the_closing_tag_covers_the_thinking():
    request = {"structured_outputs": {"regex": "a</think>b"}, "variables": OPENS}
    assert allowed(sequence("qwen", **request), []) == set(spelled("a"))
    out = finish("qwen", spelled("a</think>b"), **request)
    assert (out.text, out.reasoning, out.content) == ("a</think>b", "a", "b")


def test_a_template_of_one_call_may_open_the_block(monkeypatch):
    monkeypatch.setattr(BUILDERS["qwen"].prompts.tokenizer, "chat_template", "{{ messages }}")
    own, request = {"chat_template": FORMS["qwen"].template}, {"structured_outputs": {"regex": "7"}}
    assert allowed(sequence("qwen", variables=own | OPENS, **request), []) > set(spelled("abc"))
    out = finish("qwen", "So</think>7", variables=own | OPENS, **request)
    assert (out.reasoning, out.text) == ("So", "7")
    assert allowed(sequence("qwen", "The model <think>", **request), []) == set(spelled("7"))
