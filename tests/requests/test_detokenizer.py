import hypothesis
import hypothesis.strategies as st
import pytest
import tokenizers
from tokenizers import decoders

from fnllm.requests.detokenizer import IncrementalDetokenizer
from tests import checkpoints, engines
from tests.engines import drain, greedy, prompt

BYTES = checkpoints.byte_tokenizer()


def byte_fallback_tokenizer():
    """In the manner of Llama 2: a leading space is dropped, and rare characters are bytes."""
    names = ["<s>", "▁", "▁a", "b", "▁▁", *(f"<0x{x:02X}>" for x in "é猫\n".encode())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(names)}, []))
    made.add_special_tokens(["<s>"])
    made.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return made


def stream(tokenizer, ids, stops=(), include=False, lead=()):
    text, pieces = IncrementalDetokenizer(tokenizer, stops, include, lead), []
    for n in range(1, len(ids) + 1):
        shown = len(text.text)
        text.advance(ids[:n], may_stop=True, last=n == len(ids))
        pieces.append(text.text[shown:])
        if text.stopped_by:
            break
    return pieces, text.stopped_by


def encode(text):
    return BYTES.encode(text, add_special_tokens=False).ids


def test_characters_in_byte_tokens_come_out_whole():
    pieces, _ = stream(BYTES, [*encode("é猫🙂  x"), 299, *encode(" y")])
    assert [x for x in pieces if x] == [*"é猫🙂  x y"]


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(st.sampled_from([0, 299, *encode("é猫🙂 abc")]), min_size=1, max_size=12)
)
def test_byte_level_pieces_join_to_the_one_shot_decoding(ids):
    assert "".join(stream(BYTES, ids)[0]) == BYTES.decode(ids)


@hypothesis.settings(max_examples=600)
@hypothesis.given(st.lists(st.integers(0, 11), min_size=1, max_size=10))
def test_byte_fallback_pieces_join_to_the_one_shot_decoding(ids):
    tokenizer = byte_fallback_tokenizer()
    assert "".join(stream(tokenizer, ids)[0]) == tokenizer.decode(ids)
    assert "b" + "".join(stream(tokenizer, ids, lead=[3])[0]) == tokenizer.decode([3, *ids])


@pytest.mark.parametrize(
    ("text", "stops", "include", "expected", "stopped_by"),
    [
        ("1xyabc2", ["xyab"], False, "1", "xyab"),  # Over three tokens, ending inside "abc".
        ("1xyabc2", ["xyab"], True, "1xyab", "xyab"),
        ("1xya", ["xyab"], False, "1xya", None),  # A near miss, cut off by the end.
        ("1xyz xyab", ["xyab"], False, "1xyz ", "xyab"),
        ("1abc", ["1abc", "b"], False, "1a", "b"),
        ("x猫y", ["猫"], False, "x", "猫"),
    ],
)
def test_stop_strings(text, stops, include, expected, stopped_by):
    pieces, found = stream(BYTES, encode(text), stops, include)
    assert ("".join(pieces), found) == (expected, stopped_by)


def test_only_what_could_begin_a_stop_string_is_held_back():
    assert stream(BYTES, encode("1xy2xxy"), ["xyz" * 9])[0] == ["1", "", "", "xy2", "", "x", "xy"]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stop_string_ends_a_request_at_the_token_that_completes_it(tiny, reference, overlap):
    letters = dict.fromkeys(encode("defghijklm"), 50)
    options = {"temperature": 5, "logit_bias": letters}
    whole = reference(prompt(5), greedy(20, **options))
    stop = whole.text[8:11]
    assert whole.text.index(stop) == 8

    engine = engines.make(tiny, overlap=overlap)
    engine.submit(prompt(5), greedy(20, stop=stop, **options))
    updates = drain(engine)
    out = updates[-1].completion
    assert "".join(x.text for x in updates) == out.text == whole.text[:8]
    assert (out.token_ids, out.finish_reason, out.stop_reason) == (
        whole.token_ids[:11],
        "stop",
        stop,
    )
    [late] = engine.generate([prompt(5)], greedy(20, stop=stop, min_tokens=11, **options))
    assert late.text == whole.text
    reference.check(out)
    engines.assert_clean(engine)


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, "x")])
def test_a_stop_token_shows_only_on_request(engine, include, text):
    [x] = encode("x")
    params = greedy(logit_bias={x: 100}, stop_token_ids=[x], include_stop_str_in_output=include)
    [out] = engine.generate([[5]], params)
    assert (out.token_ids, out.text, out.stop_reason) == ([x], text, x)


def test_a_stop_string_may_name_a_special_token(engine):
    [out] = engine.generate([[5]], greedy(logit_bias={0: 100}, stop="<pad>"))
    assert (out.token_ids, out.finish_reason, out.stop_reason) == ([0], "stop", 0)
