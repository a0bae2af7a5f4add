"""Turns prompts and conversations into checked token ids."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fnllm.config.options import EngineOptions
from fnllm.errors import ContextLengthError, InputError, error_context
from fnllm.inputs.chat_renderer import ChatRenderer
from fnllm.inputs.chat_template import HfTokenizer, read_option
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.sampling import request_checks

MAX_TRUNCATED_CHARACTERS = 2**24  # A text is tokenised whole before it is truncated.


@dataclasses.dataclass(frozen=True)
class RenderedPrompt:
    """What `Engine.render` gives, and `submit` takes in place of the prompt.

    Attributes:
      continues: Whether the output goes on with the conversation's last message.
      chat_template_date: The date that the chat template was given, if it reads one.
    """

    token_ids: list[int]
    continues: bool = False
    chat_template_date: str | None = None


def find_tokenizer(model: Path, options: EngineOptions) -> Path | None:
    """The folder of the tokenizer that goes with the model in that folder, if one is wanted."""
    if options.skip_tokenizer_init:
        return None
    return hub.find_tokenizer(options.tokenizer) if options.tokenizer else model


def load_tokenizer(folder: Path, chat_template: str = "") -> HfTokenizer:
    """`chat_template` is the option of that name."""
    # Without its files, transformers would make an empty tokenizer and say nothing.
    if not any((folder / name).exists() for name in hub.VOCABULARIES):
        raise InputError(
            f"{folder} has no tokenizer.json; name another tokenizer, "
            "or for token ids, set skip_tokenizer_init"
        )
    import transformers

    with error_context(f"cannot load the tokenizer in {folder}"):
        # transformers fails on the RoPE of a config whose type it does not know, such as kimi_k2.
        model_type = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
        is_known = model_type in transformers.CONFIG_MAPPING
        # With mistral-common installed, it would otherwise give a class with another interface.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=None if is_known else transformers.PreTrainedConfig(),
            trust_remote_code=False,
            mistral_format=False,
        )
    if chat_template:
        tokenizer.chat_template = read_option(chat_template)
    return tokenizer


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class InputProcessor:
    def __init__(
        self, tokenizer: HfTokenizer, model: Model, options: EngineOptions, max_model_len: int
    ) -> None:
        self.tokenizer, self.vocab_size, self.limit = tokenizer, model.vocab_size, max_model_len
        self.decoder_start = [model.decoder_start] if model.encoder else []
        self.chat = None if tokenizer is None else ChatRenderer(tokenizer, options)
        # The prompts of one call usually have the same words.
        self.bad_word_ids = functools.lru_cache(8)(self._bad_word_ids)

    def encode(self, prompt: Any, *, to_extend: bool = True, keep: int | None = None) -> list[int]:
        """With `keep`, only so many of the last tokens. As in vLLM, a text keeps its BOS."""
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, add_special_tokens=True, keep=keep) if prompt else []
            if keep and len(prompt) > keep > len(self._bos):
                prompt = self._bos + prompt[len(self._bos) - keep :]
        longest = self.limit - (to_extend and not self.decoder_start)
        return request_checks.token_ids("prompt", prompt, self.vocab_size, longest, keep)

    def encode_continuation(self, given: Any) -> list[int]:
        ids = self._tokenize(given, add_special_tokens=False) if isinstance(given, str) else given
        return request_checks.token_ids("continuation", ids, self.vocab_size, self.limit)

    def tokens_to_keep(self, params: object) -> int | None:
        """What a request's `truncate_prompt_tokens` stands for."""
        return request_checks.tokens_to_keep(params, self.limit, bool(self.decoder_start))

    def _bad_word_ids(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each word at the start of a text, and after a space."""
        tokenizer = self._need_tokenizer("bad_words")
        forms = [space + x.lstrip() for x in words for space in ("", " ")]
        with error_context("bad_words is not valid text"):
            ids = tokenizer(forms, add_special_tokens=False, verbose=False)["input_ids"]
        return [tuple(x) for x in ids if x and max(x) < self.vocab_size]

    def split(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """What the encoder reads, and what the decoder starts from."""
        return (ids, self.decoder_start) if self.decoder_start else ([], ids)

    def render_chat(
        self,
        messages: Any,
        tools: Any,
        keywords: Any,
        adapter: LoraRequest | None,
        to_extend: bool = True,
        keep: int | None = None,
        suffix: str = "",
    ) -> RenderedPrompt:
        """`suffix` follows the template's text."""
        self._need_tokenizer("a conversation")
        assert self.chat
        template = adapter.template if adapter else None
        text, escaper, continues, date = self.chat.render(messages, tools, keywords, template)
        text += suffix
        if escaper:
            self._check_text(escaper.unescape(text), keep)
        # The template writes BOS itself if the model has one.
        ids = escaper.encode(text) if escaper else self._tokenize(text, False, keep)
        ids = self.encode(ids, to_extend=to_extend, keep=keep)
        return RenderedPrompt(ids, continues and not self.decoder_start, date)

    def render(
        self,
        prompt: Any,
        tools: Any,
        keywords: Any,
        adapter: LoraRequest | None,
        to_extend: bool = True,
        keep: int | None = None,
    ) -> RenderedPrompt:
        """Takes any form of prompt."""
        if is_conversation(prompt):
            return self.render_chat(prompt, tools, keywords, adapter, to_extend, keep)
        if tools or keywords:
            raise InputError("tools and chat_template_kwargs need a conversation")
        if isinstance(prompt, RenderedPrompt):
            ids = self.encode(prompt.token_ids, to_extend=to_extend, keep=keep)
            return dataclasses.replace(prompt, token_ids=ids)
        return RenderedPrompt(self.encode(prompt, to_extend=to_extend, keep=keep))

    def special_ids(self, stops: Sequence[str]) -> list[int]:
        """Of the stop strings that are a special token's name."""
        return [self._specials[x] for x in stops if x in self._specials]

    def specials_within(self, stops: Sequence[str]) -> dict[int, str]:
        """The special tokens that are named in a part of a stop string, by id."""
        longer = "\0".join(x for x in stops if x not in self._specials)
        return {i: name for name, i in self._specials.items() if name in longer} if longer else {}

    @functools.cached_property
    def _bos(self) -> list[int]:
        """What the tokenizer puts before a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]

    @functools.cached_property
    def _specials(self) -> dict[str, int]:
        added = self._need_tokenizer("stop").added_tokens_decoder
        return {x.content: i for i, x in added.items() if x.special and i < self.vocab_size}

    def _tokenize(self, text: str, add_special_tokens: bool, keep: int | None = None) -> list[int]:
        tokenizer = self._need_tokenizer("text")
        self._check_text(text, keep)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_text(self, text: str, keep: int | None) -> None:
        is_allowed = len(text) <= (MAX_TRUNCATED_CHARACTERS if keep else self.limit)
        if not is_allowed and len(text) > self.limit * self._longest_token:
            message = f"prompt has {len(text)} characters, too many for max_model_len"
            raise ContextLengthError(message)
        with error_context("prompt is not valid text"):
            text.encode()

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _need_tokenizer(self, user: str) -> HfTokenizer:
        if self.tokenizer is None:
            raise InputError(f"{user} needs a tokenizer, and skip_tokenizer_init is set")
        return self.tokenizer
