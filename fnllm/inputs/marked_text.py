"""Marked text: decoded text that still shows where its special tokens were.

Each such token is a run of lone surrogates, which decoding never gives. So a parser can tell the
token `[TOOL_CALLS]` from the same name spelled with ordinary tokens. An added token that is not
special shows in the text, and a parser that must know it has `ADDED` put before it.
"""

import copy
import re
import weakref

from fnllm.inputs.chat_template import HfTokenizer

STAND_IN = re.compile("\ud800[^\ud801]*\ud801")
ADDED = "\ud800\ud801"
_TAG = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")


class AddedTokens:
    def __init__(self, tokenizer: HfTokenizer) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self.ids: dict[str, int] = {x.content: i for i, x in added if not x.content.isspace()}
        self.stand_ins = {i: _stand_in(x.content) for i, x in added if x.special}

    def mark(self, text: str) -> str:
        """What the text reads as when the model writes each tag in it as a token, if it has one."""
        return _TAG.sub(lambda x: self.marked(self.ids.get(x[0], -1), x[0]), text)

    def marked(self, token: int, text: str) -> str:
        """Of a token that has this text."""
        stand_in = self.stand_ins.get(token, "")
        return stand_in + text if stand_in in ("", ADDED) else stand_in

    def also_marking(self, text: str) -> "AddedTokens":
        """A copy that marks every tag of `text` that is a token, special or not."""
        ids = [self.ids[x] for x in split_tags(text) if x in self.ids]
        twin = copy.copy(self)
        twin.stand_ins = dict.fromkeys(ids, ADDED) | self.stand_ins
        return twin


_known = weakref.WeakKeyDictionary[HfTokenizer, AddedTokens]()


def added_tokens(tokenizer: HfTokenizer) -> AddedTokens:
    return _known.get(tokenizer) or _known.setdefault(tokenizer, AddedTokens(tokenizer))


def split_tags(text: str) -> list[str]:
    """Into tags such as `<think>` or `[ARGS]`, and what is between them."""
    return [x for x in _TAG.split(text) if x]


def unmarked(text: str) -> str:
    return STAND_IN.sub("", text)


def overlap(text: str, mark: str) -> int:
    """The length of the longest end of `text` that is an unfinished `mark`."""
    return next((n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), 0)


def _stand_in(name: str) -> str:
    return "\ud800" + "".join(chr(0xDC00 + x) for x in name.encode()) + "\ud801"
