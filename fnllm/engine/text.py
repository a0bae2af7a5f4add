"""Tokens into text as they come, with stop strings."""

import re
from collections.abc import Sequence
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def lead_of(tokenizer: Any) -> list[int]:
    """Some tokenizers drop the space that starts a text. After these tokens, it stays."""
    return tokenizer.encode("a", add_special_tokens=False).ids


class TextStream:
    """Text that only grows, to the one-shot decoding cut at the first stop string."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[str], include_stop: bool, lead: Sequence[int] = ()
    ) -> None:
        """The text reads as it would after the tokens of `lead`."""
        self._tokenizer = tokenizer  # A `tokenizers.Tokenizer`.
        self._stops, self._include_stop = stops, include_stop
        self._settled = ""  # The text of `ids[:self._read]`, which no later token can change.
        self._context, self._read = list(lead), 0  # The piece before `ids[self._read:]`.
        self._searched = 0
        self.text = ""
        self.stopped_by: str | None = None

    def advance(self, ids: list[int], *, may_stop: bool, last: bool) -> None:
        """Extends `text`, given all the tokens so far. Until the `last` call, some is held back."""
        # A token's text can depend on the one before it, so decode from the previous piece on.
        known, new = self._tokenizer.decode(self._context), ids[self._read :]
        fresh = self._tokenizer.decode(self._context + new)[len(known) :]
        whole = self._settled + fresh
        visible = whole if last else self._settled + fresh.rstrip("\ufffd")
        if fresh and visible == whole and not self._ends_in_bytes(ids):
            self._settled, self._context, self._read = whole, new, len(ids)

        end = len(whole) if last else self._safe_end()
        if may_stop and (found := self._find_stop(visible)):
            stop_end, start, self.stopped_by = found
            end = stop_end if self._include_stop else start
        self._searched = len(visible)
        self.text += whole[len(self.text) : end]

    def _safe_end(self) -> int:
        """Where the settled text could begin a stop string, or its end."""
        held = self._settled[len(self.text) :] if self._stops else ""
        starts = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in self._stops))
        return len(self._settled) - len(held) + next(starts, len(held))

    def _ends_in_bytes(self, ids: list[int]) -> bool:
        """One bad byte token spoils the whole run of them, across tokens that show nothing."""
        name = self._tokenizer.id_to_token(ids[-1]) or ""
        return bool(BYTE_TOKEN.fullmatch(name)) or not self._tokenizer.decode(ids[-1:])

    def _find_stop(self, text: str) -> tuple[int, int, str] | None:
        """Of the stop strings that end in new text, the one that ends first."""
        starts = {x: text.find(x, max(self._searched - len(x) + 1, 0)) for x in self._stops}
        return min(((i + len(x), i, x) for x, i in starts.items() if i >= 0), default=None)
