"""Tokens into text as they come, with stop strings."""

import re
from collections.abc import Mapping, Sequence

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def prefix_tokens(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """Some tokenizers drop the space that starts a text. After these tokens, it stays."""
    return tokenizer.encode("a", add_special_tokens=False).ids


class _StopSearch:
    """Looks for stop strings in a text that grows. All its results are positions in that text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._names: list[tuple[int, str]] = []  # Of special tokens, and where each one stands.
        self._searched = 0  # Characters, those of the names included.

    def insert(self, position: int, name: str) -> None:
        """The stop strings see this name there, though the text lacks it."""
        self._names.append((position, name))

    def find(self, text: str) -> list[tuple[int, int, str]]:
        """The end and the start of each stop string that ends in what is new."""
        seen, searched = self._with_names(text), self._searched
        self._searched = len(seen)
        starts = {x: seen.find(x, max(searched - len(x) + 1, 0)) for x in self._stops}
        return [(self._at(i + len(x)), self._at(i), x) for x, i in starts.items() if i >= 0]

    def safe_end(self, text: str, shown: int) -> int:
        """Where the text could begin a stop string, or its end. That is not before `shown`."""
        seen = self._with_names(text)
        start = shown + sum(len(name) for position, name in self._names if position < shown)
        starts = range(max(start, len(seen) - max(map(len, self._stops))), len(seen))
        begun = (i for i in starts if any(x.startswith(seen[i:]) for x in self._stops))
        return min(self._at(next(begun, len(seen))), len(text))

    def _with_names(self, text: str) -> str:
        pieces, end = list[str](), 0
        for position, name in self._names:
            if position <= len(text):
                pieces += text[end:position], name
                end = position
        return "".join([*pieces, text[end:]])

    def _at(self, index: int) -> int:
        """From an index into the text with its names."""
        for position, name in self._names:
            if index > position:
                index = max(index - len(name), position)
        return index


class IncrementalDetokenizer:
    """Text that only grows, to the one-shot decoding cut at the first stop string."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        stops: Sequence[str],
        include_stop: bool,
        lead: Sequence[int] = (),
        specials: Mapping[int, str] | None = None,
    ) -> None:
        """The text reads as it would after the tokens of `lead`.

        The text never shows special tokens, but a stop string that names one of `specials` sees
        those. With stop strings, tokens must come one at a time.
        """
        self._tokenizer, self._lead = tokenizer, list(lead)
        self._specials, self._include_stop = specials or {}, include_stop
        naming = [x for x in stops if any(name in x for name in self._specials.values())]
        others = [x for x in stops if x not in naming]
        self._searches = [_StopSearch(some) for some in (naming, others) if some]
        self._settled = ""  # The text of `ids[:self._read]`, which no later token can change.
        self._context, self._read = list(lead), 0  # The piece before `ids[self._read:]`.
        self._length = 0  # Of `ids`, at the last call.
        self.text = ""
        self.decoded_length = 0  # That of `text`, and of what is held back.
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
        if len(ids) > self._length and ids[-1] in self._specials:
            self._searches[0].insert(len(visible), self._specials[ids[-1]])
        self._length, self.decoded_length = len(ids), len(whole)

        ends = (x.safe_end(self._settled, len(self.text)) for x in self._searches)
        end = len(whole) if last else min(ends, default=len(self._settled))
        matches = [match for search in self._searches for match in search.find(visible)]
        if may_stop and matches:
            stop_end, start, self.stopped_by = min(matches)
            end = stop_end if self._include_stop else start
        self.text += whole[len(self.text) : end]

    def _ends_in_bytes(self, ids: list[int]) -> bool:
        """One bad byte token spoils the whole run of them, across tokens that show nothing."""
        name = self._tokenizer.id_to_token(ids[-1]) or ""
        return bool(BYTE_TOKEN.fullmatch(name)) or not self._tokenizer.decode(ids[-1:])
