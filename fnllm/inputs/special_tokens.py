"""Keeps the names of special tokens in a message from becoming those tokens.

Before the chat template runs, each such name is replaced by a placeholder. Afterwards the names
that the template wrote become aliases, the placeholders become names again, and a tokenizer that
knows only the aliases encodes it all at once. So the names are split like any other text.

transformers' `sanitize_control_tokens` does not serve: it also changes the assistant's own turns,
which templates parse, and it encodes the text around a name in pieces.
"""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

# No message can hold it. Digits come through a template's filters unchanged.
_NONCE = str(secrets.randbits(128))
_PLACEHOLDER = re.compile(_NONCE + r"(\d{8})")


class Escaper:
    def __init__(self, tokenizer: tokenizers.Tokenizer, markup: frozenset[str]) -> None:
        """`markup` names the added tokens that may be escaped."""
        self._tokenizer, self._markup = tokenizer, markup

    def escape(self, value: Any, names: frozenset[str]) -> Any:
        """A message, or any other JSON, with placeholders for these names."""
        if isinstance(value, str):
            return _pattern(names).sub(self._placeholder, value)
        if isinstance(value, Mapping):
            return {self.escape(k, names): self.escape(x, names) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(x, names) for x in value]
        return value

    def unescape(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda x: self._tokenizer.id_to_token(int(x[1])) or "", text)

    def encode(self, text: str) -> list[int]:
        """The token ids of a template's output that has placeholders."""
        aliased, translation = self._aliased
        text = self.unescape(_pattern(self._markup).sub(lambda x: _alias(x[0]), text))
        ids = aliased.encode(text, add_special_tokens=False).ids
        return [y for x in ids for y in translation.get(x, (x,))]

    def _placeholder(self, name: re.Match[str]) -> str:
        return f"{_NONCE}{self._tokenizer.token_to_id(name[0]):08}"

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[Any, list[int]]]:
        """The tokenizer of aliases, and what its ids stand for where they are not the model's."""
        source, model = self._tokenizer, self._tokenizer.model
        aliased, translation = tokenizers.Tokenizer(model), dict[Any, list[int]]()
        aliased.normalizer, aliased.pre_tokenizer = source.normalizer, source.pre_tokenizer
        added, unknown = source.get_added_tokens_decoder(), _unknown_ids(model)
        for id, token in added.items():
            if token.content in self._markup:
                if (piece := model.id_to_token(id)) and id not in unknown:
                    # Some vocabularies have the name as an ordinary piece too, under the same id.
                    translation[id] = [x.id for letter in piece for x in model.tokenize(letter)]
                token.content = _alias(token.content)
        aliased.add_tokens(list(added.values()))
        translation |= {aliased.token_to_id(token.content): [id] for id, token in added.items()}
        return aliased, translation


def has_placeholders(text: str) -> bool:
    return _NONCE in text


def _alias(name: str) -> str:
    return f"[{_NONCE}:{name.encode().hex()}]"


def _unknown_ids(model: Any) -> set[int]:
    """What the model gives for a character that it lacks, unless it falls back to bytes."""
    return {x.id for x in model.tokenize("\U0010ffff")}


@functools.lru_cache(64)
def _pattern(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
