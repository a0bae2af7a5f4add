"""Compiles `structured_outputs` with llguidance, for one model's vocabulary."""

import concurrent.futures
import dataclasses
import functools
import json
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import UInt8

from fnllm.errors import InputError, error_context
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.sampling import constraints, schemas
from fnllm.threads import in_background
from fnllm.validation import JsonObject

Mask = UInt8[np.ndarray, " bytes"]

GRAMMARS_KEPT = 32
COMPILE_SECONDS = 10
# Between two parts of JSON. A small model that is allowed any amount may never write anything else.
WHITESPACE = r"[ \t\n\r]{1,20}"
# Otherwise text that must come next is left to the tokenizer, which takes "<s>" for a token's name.
NO_FORCING = '\n%llguidance {"no_forcing": true}'
# llguidance recurses along a chain of references, and the longest that fits the limit on a
# constraint's size would overflow an ordinary stack.
STACK_BYTES = 2**28
LONGEST_MESSAGE = 300
NO_TOKEN_FITS = "no token fits the grammar"

_QUOTED_SOURCE = re.compile(r"\n *\d+ \| .*", re.DOTALL)
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_stack_size = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Grammar:
    start: Any  # An `LLMatcher`, only ever copied.
    spelling: Mask  # The tokens that may spell the output: those with a name, but for EOS.
    eos_ids: tuple[int, ...]


class GrammarCompiler:
    """Imports llguidance and indexes the vocabulary on first use, and keeps recent grammars.

    It also finds an older one that someone still holds.
    """

    def __init__(self, tokenizer: HfTokenizer, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._cached = functools.lru_cache(GRAMMARS_KEPT)(self._find)
        self._held = weakref.WeakValueDictionary[tuple[str, str], Grammar]()

    def get(self, constraint: Mapping[str, Any]) -> Grammar:
        if self._tokenizer is None:
            raise InputError("structured_outputs needs a tokenizer, and skip_tokenizer_init is set")
        if not self._eos_ids:
            raise InputError("structured_outputs needs an EOS token, and this checkpoint has none")
        [(kind, value)] = constraint.items()
        return self._cached(kind, constraints.as_text(value))

    def _find(self, kind: str, text: str) -> Grammar:
        self._held[kind, text] = grammar = self._held.get((kind, text)) or self._compile(kind, text)
        return grammar

    def _compile(self, kind: str, text: str) -> Grammar:
        import llguidance

        vocabulary, spelling = self._vocabulary
        limits = llguidance.LLParserLimits(verbose_errors=False)

        def start() -> Any:
            source = llguidance.LLMatcher.grammar_from_lark(_as_lark(kind, text) + NO_FORCING)
            matcher = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
            matcher.compute_bitmask()  # Which finds a grammar that nothing matches.
            return matcher

        with error_context(f"structured_outputs.{kind} cannot be compiled"):
            if (matcher := _on_deep_stack(start)).is_error():
                why = error_message(matcher)  # A position helps only in Lark that the user wrote.
                raise ValueError(why if kind == "grammar" else _POSITION.sub("", why))
        return Grammar(matcher, spelling, self._eos_ids)

    @functools.cached_property
    def _vocabulary(self) -> tuple[Any, Mask]:
        """The model may have more ids than the tokenizer, or fewer."""
        import llguidance.hf

        named = list(self._tokenizer.get_vocab().values())
        size = max(self._vocab_size, max(named) + 1)
        eos = [x for x in self._eos_ids if x in named]
        with error_context("structured_outputs cannot use this tokenizer"):
            vocabulary = llguidance.hf.from_tokenizer(self._tokenizer, size, eos or None)
        spells = np.zeros(size, bool)
        spells[named], spells[list(self._eos_ids)] = True, False
        return vocabulary, np.packbits(spells[: self._vocab_size], bitorder="little")


def error_message(matcher: Any) -> str:
    """A failed matcher's error, short and on one line."""
    if (message := matcher.get_error()).startswith("NoExtension"):
        return NO_TOKEN_FITS
    message = " ".join(_QUOTED_SOURCE.sub("", message).replace("<non-verbose/>", "").split())
    return message if len(message) <= LONGEST_MESSAGE else f"{message[:LONGEST_MESSAGE]}…"


def _as_lark(kind: str, text: str) -> str:
    import llguidance

    match kind:
        case "json" | "json_object":
            schema = schemas.enforceable(text) if kind == "json" else {"type": "object"}
            return f"start: %json {json.dumps(_bounded(schema))}"
        case "regex":
            if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it.
                raise ValueError("it ends in a lone backslash")
            return f"start: /{llguidance.regex_to_lark(text, 'd')}/"
        case "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, json.loads(text)))}"
        case _:
            return text


def _bounded(schema: JsonObject) -> JsonObject:
    """With a limit on whitespace, unless the schema has its own rule."""
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict) or options.get("whitespace_flexible") is False:
        return schema
    return schema | {"x-guidance": {"whitespace_pattern": WHITESPACE} | options}


def _on_deep_stack(fn: Callable[[], Any]) -> Any:
    """Calls `fn` on a thread, and waits only so long. Nothing can stop a thread that is late."""
    with _stack_size:
        usual = threading.stack_size(STACK_BYTES)
        try:
            outcome = in_background(fn)
        finally:
            threading.stack_size(usual)
    if not concurrent.futures.wait([outcome], COMPILE_SECONDS).done:
        raise TimeoutError(f"it takes longer than the limit of {COMPILE_SECONDS} s")
    return outcome.result()
