"""How each family of models marks its thinking, and whether a prompt leaves the block open."""

import dataclasses
import enum
import re
from collections.abc import Callable, Sequence

from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.marked_text import AddedTokens

_ROLE = r"(?i:assistant|model)?:?\s*"
_ROLE_IN_MARKUP = r"[>|\N{FULLWIDTH VERTICAL LINE}](?i:assistant|model)\S*\s*"
_LONGEST_OPENING = 32  # Tokens, with the role before it.


class ThinkingPhase(enum.Enum):
    START = enum.auto()  # The model may open a block, or answer at once.
    THINKING = enum.auto()
    GAP = enum.auto()  # Among the newlines that follow a block.
    ANSWER = enum.auto()


@dataclasses.dataclass(frozen=True)
class ThinkingFormat:
    """With `channel`, a reply is a series of messages, and each begins with a header."""

    signs: tuple[str, ...]  # A chat template of this format holds one of them.
    opening: str
    closing: str
    gap: int = 2  # So many newlines after the block are no part of the answer.
    channel: str = ""  # It begins a header,
    message: str = ""  # and this ends it.
    call_header: str = ""  # Models order its parts in several ways, which all become this one.

    @property
    def openings(self) -> tuple[str, ...]:
        """GLM-4.5 begins its reply with a newline."""
        return (self.opening,) if self.channel else (self.opening, f"\n{self.opening}")

    @property
    def answer_header(self) -> str:
        return self.channel and f"{self.channel}final{self.message}"

    def marked(self, added: AddedTokens) -> "ThinkingFormat":
        texts = {k: added.mark(x) for k, x in vars(self).items() if isinstance(x, str)}
        return dataclasses.replace(self, **texts)  # type: ignore[arg-type]


HARMONY = ThinkingFormat(
    ("<|channel|>",),
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    gap=0,
    channel="<|channel|>",
    message="<|message|>",
    call_header="<|channel|>commentary to={} <|constrain|>json<|message|>",
)
FORMATS = (
    HARMONY,
    ThinkingFormat(("<channel|>",), "<|channel>thought", "<channel|>"),
    ThinkingFormat(("[/THINK]",), "[THINK]", "[/THINK]"),
    ThinkingFormat(("<think>", "</think>"), "<think>", "</think>"),
)


def detect(template: ChatTemplate) -> ThinkingFormat | None:
    source = "".join(template.sources)
    return next((x for x in FORMATS if any(sign in source for sign in x.signs)), None)


def opened_by(
    prompt: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> ThinkingFormat | None:
    """The format of a block that ends the prompt, and that begins the assistant's turn."""
    end = decode(prompt[-_LONGEST_OPENING:]).rstrip()
    opened = (x for x in FORMATS if re.search(f"{_ROLE_IN_MARKUP}{re.escape(x.opening)}$", end))
    return next(opened, None)


def phase_after(
    prompt: Sequence[int],
    format: ThinkingFormat,
    added: AddedTokens,
    decode: Callable[[Sequence[int]], str],
) -> ThinkingPhase | None:
    """None if the prompt ends in plain text. `decode` must show special tokens.

    It reads only from the last added token on, so a `<think>` in a user's turn counts for nothing.
    """
    bounds = {i for name, i in added.ids.items() if name not in format.opening}
    start = next((i + 1 for i in reversed(range(len(prompt))) if prompt[i] in bounds), 0)
    if start and prompt[start - 1] == added.ids.get(format.closing):
        return ThinkingPhase.ANSWER
    if decode(prompt[-_LONGEST_OPENING:]).rstrip().endswith(format.opening):
        return ThinkingPhase.THINKING
    if not start:
        return None
    head = decode(prompt[start : start + _LONGEST_OPENING])
    if re.match(_ROLE + re.escape(format.opening), head):
        return (
            ThinkingPhase.ANSWER
            if format.closing in decode(prompt[start:])
            else ThinkingPhase.THINKING
        )
    return ThinkingPhase.START if re.fullmatch(_ROLE, head) else None
