import pytest
import tokenizers

from fnllm import SamplingParams
from fnllm.server.token_text import TokenText
from tests import checkpoints, engines
from tests.server import servers

SPECIAL = ["<pad>", "<s>", "</s>"]
NAMES = [*SPECIAL, *(f"<0x{x:02X}>" for x in range(256)), "▁", "a", "b", "▁a", "▁b"]
PIECES = {name: i for i, name in enumerate(NAMES)}


def test_byte_level_tokens_are_the_256_bytes():
    tokenizer = checkpoints.byte_tokenizer()
    spelling, text = TokenText(tokenizer), "".join(map(chr, range(0, 0x800, 7))) + "猫🙂\ufffd"
    assert sorted(map(spelling.bytes, range(3, 259))) == [bytes([x]) for x in range(256)]
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert b"".join(map(spelling.bytes, ids)) == text.encode()
    assert len(set(map(spelling.text, range(checkpoints.VOCAB)))) == checkpoints.VOCAB


def test_sentencepiece_tokens_keep_their_spaces_and_their_bytes():
    names, steps = ["a", "▁b", "é", "<0xC3>", "<0x0A>"], tokenizers.decoders
    vocab = {name: i for i, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    spelling = TokenText(tokenizer)
    assert list(map(spelling.text, range(5))) == ["a", " b", "é", "bytes:\\xc3", "\n"]
    assert spelling.bytes(1, first=True) == b"b"


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """An engine with a tokenizer like Llama 2's."""
    folder, steps = checkpoints.write(tmp_path_factory.mktemp("pieces")), tokenizers.decoders
    model = tokenizers.models.BPE(PIECES, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    made.normalizer = tokenizers.normalizers.NFC()
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    made.add_special_tokens(SPECIAL)
    made.save(str(folder / "tokenizer.json"))
    with engines.make(folder) as engine:
        yield engine


def only(name):
    return {"logit_bias": {PIECES[name]: 100}, "max_tokens": 3}


def test_a_completion_keeps_its_first_space_and_stop_strings_see_it(pieces):
    def text(name, **fields):
        whole = client.complete("a", **only(name) | fields).choices[0].text
        chunks = client.complete("a", **only(name) | fields, stream=True)
        assert "".join(x.choices[0].text for x in chunks) == whole
        return whole

    with servers.threaded(pieces) as (client, _):
        assert [text("▁b", stop=x) for x in (None, " b", "b")] == [" b b b", "", " "]
        assert (text("▁", max_tokens=1), text("b")) == (" ", "bbb")
        assert client.chat(servers.HI, **only("▁b")).choices[0].message.content == "b b b"


@pytest.mark.parametrize("constraint", [{"choice": [" a", " b"]}, {"regex": " [ab]"}])
def test_constrained_text_keeps_its_first_space(pieces, constraint):
    [out] = pieces.generate("a", SamplingParams(structured_outputs=constraint, seed=0))
    assert out.text in (" a", " b")


def test_echoed_offsets_go_on_after_a_character_that_was_normalised(pieces):
    with servers.threaded(pieces) as (client, _):
        reply = client.complete("a e\u0301 a b b", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.text_offset[-2:] == [6, 8]


def test_a_continued_message_keeps_its_first_space(pieces):
    with servers.threaded(pieces) as (client, _):
        reply = client.chat(servers.HI, {"continue_final_message": True}, **only("▁b"))
    assert reply.choices[0].message.content == " b b b"
