"""What the checkpoint says about text: its tokenizer, chat template, EOS and sampling defaults."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fnllm.errors import InputError, blame
from fnllm.fields import show
from fnllm.models import hub
from fnllm.models.spec import Model
from fnllm.sampling import request
from fnllm.sampling.params import NEUTRAL, SamplingParams

Message = Mapping[str, Any]

_ROLES = "system", "user", "assistant", "tool"
_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class IgnoredToolsError(InputError):
    """The prompt would be the same without the tools."""


def load_tokenizer(folder: Path) -> Any:
    # Without its files, transformers would make an empty tokenizer and say nothing.
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        raise InputError(f"{folder} has no tokenizer.json; for token ids, set skip_tokenizer_init")
    import transformers

    with blame(f"cannot load the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def read_defaults(
    folder: Path, tokenizer: Any, vocab_size: int, *, sampling: bool
) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The default `SamplingParams` fields, if `sampling`, and the EOS ids."""
    config, path = hub.read_json(folder / "config.json"), folder / "generation_config.json"
    stated = hub.read_json(path) if path.exists() else {}
    sources = stated, config, config.get("text_config") or {}
    eos: Any = next((x["eos_token_id"] for x in sources if x.get("eos_token_id") is not None), [])
    eos = eos if isinstance(eos, list) else [eos]
    own = getattr(tokenizer, "eos_token_id", None)
    eos = [*eos, own] if own in range(vocab_size) and own not in eos else eos

    fields = {name: stated.get(name) for name in NEUTRAL} | {
        "max_tokens": stated.get("max_new_tokens")
    }
    if stated.get("do_sample") is False:
        fields["temperature"] = 0.0
    defaults = {name: value for name, value in fields.items() if sampling and value is not None}
    with blame(str(path)):
        SamplingParams(**defaults)
    return defaults, request.eos_ids("the checkpoint's eos_token_id", eos, vocab_size)


class Prompts:
    """Turns prompts and conversations into checked token ids."""

    def __init__(self, tokenizer: Any, model: Model, max_model_len: int) -> None:
        self.tokenizer, self.vocab_size, self.limit = tokenizer, model.vocab_size, max_model_len
        self.decoder_start = [model.decoder_start] if model.encoder else []

    def encode(self, prompt: Any, *, to_extend: bool = True) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, add_special_tokens=True) if prompt else []
        longest = self.limit - (to_extend and not self.decoder_start)
        return request.token_ids("prompt", prompt, self.vocab_size, longest)

    def split(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """What the encoder reads, and what the decoder starts from."""
        return (ids, self.decoder_start) if self.decoder_start else ([], ids)

    def for_scoring(self, sequence: Any, source: Any) -> tuple[list[int], list[int]]:
        """The same, for a sequence that is known whole."""
        if (source is None) == bool(self.decoder_start):
            raise InputError("sources must be given for an encoder-decoder model, and for no other")
        ids = self.encode(sequence, to_extend=False)
        ids = request.token_ids("prompt", self.decoder_start + ids, self.vocab_size, self.limit)
        return [] if source is None else self.encode(source), ids

    def render(self, messages: Sequence[Message], tools: Any, template_kwargs: Any) -> list[int]:
        tokenizer = self._need_tokenizer("a conversation")
        with blame("chat_template_kwargs"):
            keywords = {"add_generation_prompt": True, **(template_kwargs or {})}
        if not (template := keywords.get("chat_template") or tokenizer.chat_template):
            raise InputError("this checkpoint has no chat template; give it a plain prompt")
        _check_conversation(messages, str(template))

        def apply(messages: Sequence[Message], tools: Any = tools) -> Any:
            with blame("the chat template failed"):
                return tokenizer.apply_chat_template(
                    list(messages), tools=tools, tokenize=False, **keywords
                )

        text = apply(messages)
        if _ignores_calls(apply, messages, text):
            raise InputError(
                "messages have tool_calls, but this checkpoint's chat template ignores them"
            )
        if tools and text == apply(messages, None):
            raise IgnoredToolsError(
                "tools were given, but this checkpoint's chat template ignores them"
            )
        # The template writes BOS itself if the model has one.
        return self.encode(self._tokenize(text, add_special_tokens=False))

    def encode_any(self, prompt: Any, tools: Any, template_kwargs: Any) -> list[int]:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.render(prompt, tools, template_kwargs)
        if tools or template_kwargs:
            raise InputError("tools and chat_template_kwargs need a conversation")
        return self.encode(prompt)

    def special_ids(self, stops: Sequence[str]) -> list[int]:
        return [self._specials[x] for x in stops if x in self._specials]

    @functools.cached_property
    def _specials(self) -> dict[str, int]:
        added = self._need_tokenizer("stop").added_tokens_decoder
        return {x.content: i for i, x in added.items() if x.special and i < self.vocab_size}

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._need_tokenizer("text")
        if len(text) > self.limit and len(text) > self.limit * self._longest_token:
            raise InputError(f"prompt has {len(text)} characters, too many for max_model_len")
        with blame("prompt is not valid text"):
            text.encode()
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _need_tokenizer(self, user: str) -> Any:
        if self.tokenizer is None:
            raise InputError(f"{user} needs a tokenizer, and skip_tokenizer_init is set")
        return self.tokenizer


def _ignores_calls(apply: Callable[..., str], messages: Sequence[Message], text: str) -> bool:
    if any(x.get("tool_calls") for x in messages):
        bare = [{k: v for k, v in x.items() if k != "tool_calls"} for x in messages]
        with contextlib.suppress(InputError):  # A template that fails without them reads them.
            return apply(bare) == text
    return False


def _check_conversation(messages: Any, template: str) -> None:
    """Templates print whatever they are given, or drop it, so a mistake would go unseen."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages must be a list of one or more messages, not {show(messages)}")
    for message in messages:
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or not (
            isinstance(message.get("content"), str) or message.get("tool_calls")
        ):
            raise InputError(f"each of messages needs a role and text content, not {show(message)}")
        role = message["role"]
        if role not in _ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", template):
            raise InputError(f"a message's role must be {', '.join(_ROLES)}, not {show(role)}")
