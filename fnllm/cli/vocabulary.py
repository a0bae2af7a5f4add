"""The text of token ids: to show them, and to match them with a server's tokens."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import INT_MAX
from fnllm.inputs import input_processor
from fnllm.models.checkpoint import hub
from fnllm.requests.detokenizer import prefix_tokens
from fnllm.tools.compare.outputs import ComparedOutput, Token


class Vocabulary:
    def __init__(self, model: str | None) -> None:
        self._tokenizer = None if model is None else input_processor.load_tokenizer(hub.find(model))
        self._piece: Callable[[Token], Any] = functools.cache(lambda token: self.text([token]))

    def text(self, tokens: Sequence[Token]) -> str | None:
        """As the tokens read in the middle of a text. None for ids that cannot be decoded."""
        if all(isinstance(x, bytes) for x in tokens):
            return b"".join(tokens).decode(errors="replace")  # type: ignore[arg-type]
        known = all(isinstance(x, int) and 0 <= x <= INT_MAX for x in tokens)
        if self._tokenizer is None or not known:
            return None
        tokenizer = self._tokenizer.backend_tokenizer
        lead = prefix_tokens(tokenizer)
        whole = tokenizer.decode([*lead, *tokens], skip_special_tokens=False)
        return whole[len(tokenizer.decode(lead, skip_special_tokens=False)) :]

    def in_common(
        self, a: ComparedOutput, b: ComparedOutput
    ) -> tuple[ComparedOutput, ComparedOutput]:
        """The two as they are, or both as text if one has ids and the other does not."""
        if len({type(token) for output in (a, b) for token in output.tokens}) < 2:
            return a, b
        if self._tokenizer is None:
            raise InputError(
                "one run has token ids and the other token text; give --model for its tokenizer,"
                " or have the server return ids (vLLM's return_tokens_as_token_ids)"
            )
        return self._as_text(a), self._as_text(b)

    def _as_text(self, output: ComparedOutput) -> ComparedOutput:
        def spell(token: Token) -> bytes:
            # Ids past the tokenizer's size have no text, but still differ from one another.
            text = self._piece(token)
            return (text if text or isinstance(token, bytes) else f"<{token}>").encode()

        return dataclasses.replace(
            output,
            tokens=[spell(x) for x in output.tokens],
            candidates=[[(spell(x), y) for x, y in listed] for listed in output.candidates],
        )
