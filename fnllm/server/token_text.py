"""Single tokens as bytes and as text, for logprobs."""

import functools
from collections.abc import Callable

import tokenizers

from fnllm.requests.detokenizer import BYTE_TOKEN, prefix_tokens

# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [x for x in range(256) if x not in _PRINTABLE]
_BYTES = {chr(x): x for x in _PRINTABLE} | {chr(256 + i): x for i, x in enumerate(_OTHERS)}


class TokenText:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer, self._lead = tokenizer, prefix_tokens(tokenizer)
        self.bytes, self.text = functools.cache(self._bytes), functools.cache(self._text)

    def namer(self, by_id: bool) -> Callable[[int], str]:
        """The function that names tokens in logprobs."""
        return "token_id:{}".format if by_id else self.text

    def _bytes(self, token: int, *, first: bool = False, hide_special: bool = False) -> bytes:
        """As it reads in the middle of a text, or `first` in one. It may be half a character."""
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=hide_special)
        lead = [] if first else self._lead
        text = decode([*lead, token])[len(decode(lead)) :]
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token) or ""
            if match := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if _BYTES.keys() >= set(name):
                return bytes(_BYTES[x] for x in name)
        return text.encode()

    def _text(self, token: int) -> str:
        """Tokens that are not text have names that still tell them apart."""
        try:
            return self.bytes(token).decode() or f"<{token}>"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{x:02x}" for x in self.bytes(token))
