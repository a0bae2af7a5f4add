"""From a conversation to token ids, in which users' and tools' text stays text."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fnllm.config import validators
from fnllm.config.options import EngineOptions
from fnllm.errors import InputError, error_context
from fnllm.identity import Identity
from fnllm.inputs import chat_template, special_tokens
from fnllm.inputs.chat_template import DATE, ChatTemplate, HfTokenizer, Message
from fnllm.validation import show

# Between them, these conversations show the tokens that open and close each kind of turn.
_PROBES = [
    [{"role": role, "content": "Hi"} for role in roles.split()]
    for roles in ("user assistant user", "system user", "user assistant tool")
]


class Rendered(NamedTuple):
    text: str
    escaper: special_tokens.Escaper | None  # To encode it with, if it has placeholders.
    continues: bool
    date: str | None


class _Markup(NamedTuple):
    """The names of the added tokens that a message may not give."""

    for_assistants: frozenset[str]
    for_users: frozenset[str]
    for_tools: frozenset[str]


class ChatRenderer:
    def __init__(self, tokenizer: HfTokenizer, options: EngineOptions) -> None:
        self._tokenizer, self._date = tokenizer, options.chat_template_date
        self._is_given = bool(options.chat_template)
        self._allow = options.allow_special_tokens_in_messages
        make_escaper = functools.partial(special_tokens.Escaper, tokenizer.backend_tokenizer)
        self._escaper = functools.lru_cache(8)(make_escaper)
        self._markups: dict[str, _Markup] = {}  # By the template's digest.

    def identity(self, of_adapter: ChatTemplate | None) -> Identity:
        template = self.template(of_adapter)
        return {
            "chat_template": template.digest,
            DATE: self._today() if template.reads_date else None,
            "allow_special_tokens_in_messages": self._allow,
        }

    def render(
        self, messages: Sequence[Message], tools: Any, kwargs: Any, of_adapter: ChatTemplate | None
    ) -> Rendered:
        with error_context("chat_template_kwargs"):
            keywords, template = {**(kwargs or {})}, self.template(of_adapter)
        date = validators.date(DATE, keywords.pop(DATE, None) or self._today())
        if other := keywords.pop("chat_template", None):
            named = template.chat_template if isinstance(template.chat_template, Mapping) else {}
            if not isinstance(other, str) or not (other in named or "{" in other):
                forms = f"a template, or the name of one of the checkpoint's, {list(named)}"
                raise InputError(f"chat_template must be {forms}, not {show(other)}")
            template = template.overridden_by(ChatTemplate(named.get(other, other), {}))
        escaper, continues = None, bool(keywords.get("continue_final_message"))
        if not self._allow and isinstance(messages, list | tuple):
            markup = self._markup(template)
            escaper = self._escaper(markup.for_tools)
            names = [_names_for(x, markup) for x in messages]
            if continues and names and names[-1] is markup.for_assistants:
                names[-1] = frozenset()  # The caller wrote it.
            messages = list(map(escaper.escape, messages, names))
            for message in messages:  # A string in a call could otherwise end the call.
                if isinstance(message, dict) and "tool_calls" in message:
                    message["tool_calls"] = escaper.escape(message["tool_calls"], markup.for_users)
            tools = escaper.escape(tools, markup.for_users)
            for name in keywords:
                if name == "documents" or str(name).endswith("_tools"):
                    keywords[name] = escaper.escape(keywords[name], markup.for_users)
        text = template.render(self._tokenizer, messages, tools, keywords, date)
        if of_adapter:
            self._check_token_ids(of_adapter, text)
        escaper = escaper if special_tokens.has_placeholders(text) else None
        return Rendered(text, escaper, continues, date if template.reads_date else None)

    def template(self, of_adapter: ChatTemplate | None) -> ChatTemplate:
        """It is read anew, since users assign to `engine.tokenizer.chat_template`."""
        if of_adapter and self._is_given:
            of_adapter = dataclasses.replace(of_adapter, chat_template=None)
        return chat_template.of_tokenizer(self._tokenizer).overridden_by(of_adapter)

    def _check_token_ids(self, of_adapter: ChatTemplate, text: str) -> None:
        """A trainer may have added a token to its tokenizer, or renamed one."""
        for name, id in of_adapter.token_ids.items():
            if self._tokenizer.backend_tokenizer.token_to_id(name) != id and name in text:
                raise InputError(
                    f"the adapter's tokenizer has {show(name)} as token {id}, and the model's has "
                    "not; put the adapter's tokenizer in a copy of the model's folder"
                )

    def _today(self) -> str:
        return self._date or datetime.date.today().isoformat()

    def _markup(self, template: ChatTemplate) -> _Markup:
        """Some tokenizers, such as DeepSeek's, do not call the tokens that open a turn special.

        A user may write of other markup, such as `<think>`. A tool's result has no cause to.
        """
        if markup := self._markups.get(template.digest):
            return markup
        added, rendered = self._tokenizer.added_tokens_decoder.values(), []
        closed, date = {"add_generation_prompt": False}, self._today()
        for messages in _PROBES:
            with contextlib.suppress(InputError):  # Not every template takes every role.
                rendered.append(template.render(self._tokenizer, messages, None, closed, date))
        special = {x.content for x in added if x.special}
        names = special | {x.content for x in added if not x.content.isspace()}
        of_turns = {x for x in names if not rendered or any(x in text for text in rendered)}
        written = {x for x in names if any(x in source for source in template.sources)}
        sets = special & of_turns, special | of_turns, special | of_turns | written
        return self._markups.setdefault(template.digest, _Markup(*map(frozenset, sets)))


def _names_for(message: Any, markup: _Markup) -> frozenset[str]:
    """A user can have the model spell a name, which then comes back in an assistant's message."""
    match message:
        case {"role": "system" | "developer"}:
            return frozenset()
        case {"role": "assistant"}:
            return markup.for_assistants
        case {"role": "user"}:
            return markup.for_users
    return markup.for_tools
