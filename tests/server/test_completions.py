"""`/v1/completions` of a server process, through OpenAI's client."""

import concurrent.futures
import json

import openai
import pytest

from fnllm import SamplingParams, cli
from tests import checkpoints
from tests.engines import PAGE, greedy, prompt
from tests.server.servers import IDS, NAME, events

SAMPLED = {"max_tokens": 24, "temperature": 0.9, "seed": 7, "logprobs": 3}
LETTERS = {checkpoints.byte_tokenizer().token_to_id(x): 100 for x in "abc"}


def spelled(top):
    return {f"token_id:{token}": logprob for token, logprob in top.items()}


def joined(chunks):
    """By index: text, tokens, their logprobs, the top ones, offsets, and the finish reasons."""
    found = {}
    for choice in (x for chunk in chunks for x in chunk.choices):
        rated = choice.logprobs
        new = [list(choice.text), choice.token_ids, rated.token_logprobs, rated.top_logprobs]
        new += [rated.text_offset, [choice.finish_reason] * bool(choice.finish_reason)]
        old = found.get(choice.index, [[]] * len(new))
        found[choice.index] = [a + b for a, b in zip(old, new, strict=True)]
    return found


def test_a_response_has_the_bits_of_the_reference_run(client, reference):
    reply = client.complete(prompt(20), IDS | {"top_k": 50}, **SAMPLED)
    out, [choice] = reference(prompt(20), SamplingParams(**SAMPLED, top_k=50)), reply.choices
    assert (choice.text, choice.token_ids) == (out.text, out.token_ids)
    assert choice.logprobs.token_logprobs == out.logprobs
    steps = zip(out.token_ids, out.logprobs, out.top_logprobs, strict=True)
    assert choice.logprobs.top_logprobs == [spelled(top | {x: y}) for x, y, top in steps]
    assert (choice.finish_reason, choice.seed) == (out.finish_reason, 7)
    assert choice.prompt_token_ids == prompt(20)
    assert (reply.object, reply.model) == ("text_completion", NAME)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, len(out.token_ids))


def test_concurrent_requests_have_the_librarys_bits(client, library):
    def ask(i):
        reply = client.complete(prompt(5 + i, i), IDS, **SAMPLED, stream=bool(i % 2))
        return joined(reply if i % 2 else [reply])[0][1:3]

    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        got = list(threads.map(ask, range(12)))
    outs = library.generate([prompt(5 + i, i) for i in range(12)], SamplingParams(**SAMPLED))
    assert got == [[x.token_ids, x.logprobs] for x in outs]


def test_choices_go_by_prompt_and_each_has_a_seed_that_repeats_it(client):
    prompts, fields = ["one", "three"], SAMPLED | {"seed": None}
    reply = client.complete(prompts, IDS, n=2, best_of=2, **fields)
    assert [x.index for x in reply.choices] == [0, 1, 2, 3]
    assert len({x.seed for x in reply.choices}) == 4
    assert reply.usage.prompt_tokens == 4 + 6
    assert reply.usage.completion_tokens == sum(len(x.token_ids) for x in reply.choices)
    for x in reply.choices:
        [alone] = client.complete(prompts[x.index // 2], IDS, **fields | {"seed": x.seed}).choices
        assert (alone.token_ids, alone.logprobs) == (x.token_ids, x.logprobs)


def test_a_stream_ends_with_a_reason_for_each_choice_then_usage_then_done(client):
    body = {"prompt": "a", "n": 2, "stream": True, "stream_options": {"include_usage": True}}
    response = client.http.post("/v1/completions", json=body | {"ignore_eos": True})
    assert response.headers["content-type"] == "text/event-stream"
    *chunks, last = events(response.text)
    for index in 0, 1:
        own = [x["finish_reason"] for c in chunks for x in c["choices"] if x["index"] == index]
        assert own == [None] * (len(own) - 1) + ["length"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2 * 16)
    assert not any("usage" in x for x in chunks)
    assert len({(x["id"], x["system_fingerprint"]) for x in [*chunks, last]}) == 1


@pytest.mark.parametrize("echo", [False, True])
def test_streamed_pieces_join_to_the_whole_response(client, echo):
    fields = SAMPLED | {"n": 2, "echo": echo, "max_tokens": 60}
    whole = client.complete(["é猫", "b"], IDS, **fields)
    assert joined(client.complete(["é猫", "b"], IDS, **fields, stream=True)) == joined([whole])


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_over_three_tokens_never_shows_and_a_near_miss_does(client, stream):
    def ask(**more):
        fields = SAMPLED | {"logit_bias": LETTERS, "max_tokens": 40} | more
        reply = client.complete("x", IDS, **fields, stream=stream)
        text, *_, [reason] = joined(reply if stream else [reply])[0]
        return "".join(text), reason

    text, _ = ask()
    stop = text[10:13]
    start = text.index(stop)
    assert ask(stop=[stop]) == (text[:start], "stop")
    assert ask(stop=stop, max_tokens=start + 2) == (text[: start + 2], "length")


def test_characters_in_byte_tokens_are_streamed_whole_and_their_tokens_are_named(client):
    forced = {"structured_outputs": {"choice": ["é猫🙂  x"]}}
    choices = [x.choices[0] for x in client.complete("a", forced, stream=True, logprobs=0)]
    assert "".join(x.text for x in choices) == "é猫🙂  x"
    names = [f"bytes:\\x{x:02x}" for x in "é猫🙂".encode()]
    assert [t for x in choices for t in x.logprobs.tokens] == [*names, " ", " ", "x", "</s>"]
    offsets = [t for x in choices for t in x.logprobs.text_offset]
    assert offsets == [0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 4, 5, 6]


def test_an_id_past_the_tokenizers_size_has_no_text_but_has_a_name(client):
    [choice] = client.complete("a", logit_bias={299: 100}, max_tokens=2, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("", ["<299>"] * 2)


def test_echo_gives_a_cached_prompt_the_logprobs_that_generation_reported(client, library):
    [out] = library.generate([prompt(250)], greedy(20, temperature=1, logprobs=3))
    ids = out.prompt_token_ids + out.token_ids
    for _ in range(2):
        reply = client.complete(ids, IDS, echo=True, logprobs=3, max_tokens=1)
        rated = reply.choices[0].logprobs
        assert (rated.token_logprobs[0], rated.top_logprobs[0]) == (None, None)
        assert rated.token_logprobs[1:-1] == library.score([ids])[0]
        steps = zip(out.token_ids, out.logprobs, out.top_logprobs, strict=True)
        assert rated.top_logprobs[250:-1] == [spelled(top | {x: y}) for x, y, top in steps]


def test_echo_can_return_the_prompts_alone(client):
    reply = client.complete(["é abc</s>d", [5]], echo=True, logprobs=0, max_tokens=0)
    text, single = reply.choices
    assert (text.text, text.finish_reason) == ("é abc</s>d", "length")
    assert text.logprobs.tokens == ["<s>", "bytes:\\xc3", "bytes:\\xa9", " ", "abc", "</s>", "d"]
    assert text.logprobs.text_offset == [0, 0, 0, 1, 2, 5, 9]
    assert (single.text, single.logprobs.token_logprobs) == ("#", [None])
    assert reply.usage.completion_tokens == 0


def test_usage_counts_cached_tokens_within_one_salt(client):
    def cached(salt):
        reply = client.complete(prompt(2 * PAGE + 3, 11), {"cache_salt": salt}, max_tokens=1, n=2)
        return reply.usage.prompt_tokens_details.cached_tokens

    first, again, other = cached("a"), cached("a"), cached("b")
    assert first == other == 0
    assert 2 * PAGE <= again < 2 * PAGE + 3


def test_logprobs_of_tokens_without_a_chance_are_left_out_of_the_json(client):
    body = {"prompt": "a", "temperature": 0, "logprobs": 5, "stream": True, "max_tokens": 1}
    body["logprobs_mode"] = "processed_logprobs"
    [chunk] = events(client.http.post("/v1/completions", json=body).text)
    assert [list(x.values()) for x in chunk["choices"][0]["logprobs"]["top_logprobs"]] == [[0]]


def test_an_explanation_is_fetched_by_the_replys_id(client):
    reply = client.complete([prompt(3), prompt(9)], {"ignore_eos": True}, n=2, max_tokens=2)
    path = f"/v1/explanations/{reply.id}"
    first, last = (client.http.get(path, params=x).json() for x in ({}, {"prompt": 1, "index": 1}))
    assert (first["prompt_tokens"], last["prompt_tokens"], last["index"]) == (3, 9, 1)
    assert (last["outcome"], last["spans"][-1]["reason"]) == ("length", "running")
    assert "9 tokens in, 2 out" in last["text"]
    asked = {"prompt": 2}, {"index": 2}, {"index": "x"}, {"choice": 0}
    assert [client.http.get(path, params=x).status_code for x in asked] == [404, 404, 400, 400]


def test_the_fingerprint_is_the_librarys(client, library):
    assert client.complete("a").system_fingerprint == f"fp_{library.fingerprint()}"


def test_the_models_are_listed(client, library):
    [model] = client.openai.models.list()
    assert (model.id, model.max_model_len) == (NAME, library.max_model_len)
    assert client.openai.models.retrieve(NAME) == model
    with pytest.raises(openai.NotFoundError):
        client.openai.models.retrieve("some/other")


def test_tokenize_and_detokenize(client, library):
    def post(path, **body):
        return client.http.post(path, json=body).raise_for_status().json()

    text = "é abc" * 1000  # Too long for a prompt.
    found = post("/tokenize", prompt=text)
    assert (found["tokens"], found["count"]) == (library.tokenizer.encode(text), 4001)
    assert post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == found["tokens"][1:]
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": f"<s>{text}"}
    assert post("/detokenize", tokens=[]) == {"prompt": ""}
    messages = [{"role": "user", "content": "Hi"}]
    assert post("/tokenize", messages=messages)["tokens"] == library.tokenize(messages)


def test_metrics_count_what_was_served(client):
    def read():
        tokens = [client.metric("tokens_total", kind=x) for x in ("prompt", "output")]
        ended = client.metric("choices_total", outcome="length", model=NAME)
        return *tokens, ended, client.metric("first_token_seconds_count")

    before = read()
    client.complete(prompt(5), {"ignore_eos": True}, n=2, max_tokens=3)
    client.wait_until_idle()
    assert [b - a for a, b in zip(before, read(), strict=True)] == [5, 6, 2, 1]


def test_compare_reads_the_responses(client, tmp_path):
    for name in "ab":
        reply = client.complete("a", **SAMPLED)
        (tmp_path / name).write_text(json.dumps(reply.model_dump()))
    assert cli.main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
