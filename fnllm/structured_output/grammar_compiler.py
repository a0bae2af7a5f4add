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
import tokenizers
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
    adds_space: bool = False  # Whether the output begins with a space that decoding must drop.


@dataclasses.dataclass(frozen=True)
class _PendingMatcher:
    """A grammar's start while it is compiled. The threads that make masks wait for it."""

    matcher: concurrent.futures.Future[Any]

    def deep_copy(self) -> Any:
        return self.matcher.result().deep_copy()


class GrammarCompiler:
    """Imports llguidance and indexes the vocabulary on first use, and keeps recent grammars.

    It also finds an older one that someone still holds.

    Attributes:
      is_checked_elsewhere: Whether another process has already compiled every grammar that it is
        given. `get` then does not wait for the compiler, and sets it no time limit.
    """

    def __init__(
        self,
        tokenizer: HfTokenizer,
        vocab_size: int,
        eos_ids: tuple[int, ...],
        has_encoder: bool = False,
    ) -> None:
        self._has_encoder, self.is_checked_elsewhere = has_encoder, False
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

        # T5 has only ever begun an output with a piece such as "▁yes", which decodes as "yes".
        adds_space = self._has_encoder and self._tokenizer.decode(self._pieces(" a")) == "a"

        def start() -> Any:
            larks = {"start": 'start: " " @output'} if adds_space else {}
            larks["output"] = _as_lark(kind, text)
            grammars = [{"name": k, "lark_grammar": x + NO_FORCING} for k, x in larks.items()]
            source = json.dumps({"grammars": grammars})
            matcher = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
            matcher.compute_bitmask()  # Which finds a grammar that nothing matches.
            return matcher

        compiling = _on_deep_stack(start)
        if self.is_checked_elsewhere:
            return Grammar(_PendingMatcher(compiling), spelling, self._eos_ids, adds_space)
        with error_context(f"structured_outputs.{kind} cannot be compiled"):
            if not concurrent.futures.wait([compiling], COMPILE_SECONDS).done:
                raise TimeoutError(f"it takes longer than the limit of {COMPILE_SECONDS} s")
            if (matcher := compiling.result()).is_error():
                why = error_message(matcher)  # A position helps only in Lark that the user wrote.
                raise ValueError(why if kind == "grammar" else _POSITION.sub("", why))
        return Grammar(matcher, spelling, self._eos_ids, adds_space)

    def _pieces(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _vocabulary(self) -> tuple[Any, Mask]:
        """The model may have more ids than the tokenizer, or fewer."""
        import llguidance

        named = list(self._tokenizer.get_vocab().values())
        size = max(self._vocab_size, max(named) + 1)
        eos = [x for x in self._eos_ids if x in named]
        with error_context("structured_outputs cannot use this tokenizer"):
            source = _as_llguidance_reads(self._tokenizer.backend_tokenizer)
            vocabulary = llguidance.LLTokenizer(source, size, eos or self._tokenizer.eos_token_id)
        spells = np.zeros(size, bool)
        spells[named], spells[list(self._eos_ids)] = True, False
        return vocabulary, np.packbits(spells[: self._vocab_size], bitorder="little")


def error_message(matcher: Any) -> str:
    """A failed matcher's error, short and on one line."""
    if (message := matcher.get_error()).startswith("NoExtension"):
        return NO_TOKEN_FITS
    message = " ".join(_QUOTED_SOURCE.sub("", message).replace("<non-verbose/>", "").split())
    return message if len(message) <= LONGEST_MESSAGE else f"{message[:LONGEST_MESSAGE]}…"


def _as_llguidance_reads(tokenizer: tokenizers.Tokenizer) -> str:
    """It knows byte-level decoders, and SentencePiece's only in the form that Llama has."""
    settings = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
    decoder = settings["decoder"] or {"type": "no decoder"}
    steps = {x["type"]: x for x in decoder.get("decoders", [decoder])}
    if metaspace := steps.get("Metaspace"):
        space = {"String": metaspace["replacement"]}
        replace = {"type": "Replace", "pattern": space, "content": " "}
        settings["decoder"] = {"type": "Sequence", "decoders": [replace, {"type": "ByteFallback"}]}
    elif not steps.keys() & {"ByteLevel", "ByteFallback"}:
        raise ValueError(f"it must be byte-level or SentencePiece, and it has {', '.join(steps)}")
    return json.dumps(settings)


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


def _on_deep_stack(fn: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Calls `fn` on a thread. Nothing can stop one that is late."""
    with _stack_size:
        usual = threading.stack_size(STACK_BYTES)
        try:
            return in_background(fn)
        finally:
            threading.stack_size(usual)
