import types

import tokenizers

from fnllm.server import completions
from fnllm.server.spelling import Spelling
from tests import checkpoints


def test_byte_level_tokens_are_the_256_bytes():
    tokenizer = checkpoints.byte_tokenizer()
    spelling, text = Spelling(tokenizer), "".join(map(chr, range(0, 0x800, 7))) + "猫🙂\ufffd"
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
    spelling = Spelling(tokenizer)
    assert list(map(spelling.text, range(5))) == ["a", " b", "é", "bytes:\\xc3", "\n"]
    assert spelling.bytes(1, first=True) == b"b"
    assert [spelling.dropped_from(x) for x in ([1, 0], [0, 1], [])] == [" ", "", None]

    served = types.SimpleNamespace(spelling=spelling, is_encoder_decoder=False)
    choice = completions._Choice(served, types.SimpleNamespace(spell=None, return_token_ids=False))
    choice.echo("a", [0], None)
    pieces = [([1], ""), ([1], "b b"), ([1], " b")]
    updates = (types.SimpleNamespace(token_ids=x, text=y, completion=None) for x, y in pieces)
    assert [choice.write(x)["text"] for x in updates] == ["a", " b b", " b"]
