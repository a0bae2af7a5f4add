"""Renders conversations with a checkpoint's or an adapter's chat template."""

import contextlib
import dataclasses
import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.nodes

from fnllm import identity
from fnllm.errors import InputError, error_context
from fnllm.inputs import histories
from fnllm.models.checkpoint import hub
from fnllm.validation import show

Message = Mapping[str, Any]
HfTokenizer = Any  # A `transformers.PreTrainedTokenizerFast`. transformers is imported late.

DATE = "chat_template_date"
_JSON_FILES = "tokenizer.json", "tokenizer_config.json"
_ROLES = "system", "user", "assistant", "tool"
_FUNCTIONS = "raise_exception", "strftime_now"  # Those that transformers gives a template.
SWITCHES = "add_generation_prompt", "continue_final_message"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # transformers' own.
# It hides transformers' function, which reads the clock. A template can be given only data.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ formatted_dates[format] if format in formatted_dates "
    "else raise_exception('the date format must be a literal') }}{% endmacro %}\n"
)


class IgnoredToolsError(InputError):
    """The prompt would be the same without the tools."""


class IgnoredCallsError(InputError):
    """The prompt would be the same without the earlier tool calls."""


class _Inputs(NamedTuple):
    variables: frozenset[str]
    date_formats: frozenset[str]
    takes_text_arguments: bool


@dataclasses.dataclass(frozen=True, eq=False)
class ChatTemplate:
    """A template, and the special tokens that it writes by name, such as `eos_token`."""

    chat_template: str | Mapping[str, str] | None  # Several have names, as in transformers.
    special_tokens: Mapping[str, str]
    token_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Those it was made for.

    @functools.cached_property
    def digest(self) -> str:
        return identity.digest([self.chat_template, self.special_tokens])

    @property
    def sources(self) -> list[str]:
        template = self.chat_template or {}
        return [template] if isinstance(template, str) else list(template.values())

    @property
    def variables(self) -> set[str]:
        return {name for x in self.sources for name in _inputs(x).variables}

    @property
    def reads_date(self) -> bool:
        return any("strftime_now" in x for x in self.sources)

    def overridden_by(self, other: "ChatTemplate | None") -> "ChatTemplate":
        if other is None:
            return self
        tokens = {**self.special_tokens, **other.special_tokens}
        return ChatTemplate(other.chat_template or self.chat_template, tokens)

    def render(
        self,
        tokenizer: HfTokenizer,
        messages: Sequence[Message],
        tools: Any,
        keywords: Mapping[str, Any],
        date: str,
    ) -> str:
        """`keywords` are the template's variables, and transformers' two switches."""
        source = self._choose(tools)
        _check_conversation(messages, source)
        needs = "<|channel|>" in source, _inputs(source).takes_text_arguments
        messages = [histories.for_template(x, *needs) for x in messages]
        known = self.variables - {"messages", "tools", *_FUNCTIONS}
        for name in keywords.keys() - {*known, *SWITCHES}:
            takes = ", ".join(sorted(known - {*self.special_tokens, *SWITCHES}))
            raise InputError(
                f"chat_template_kwargs has {show(name)}, which the chat template does not read; "
                f"it reads {takes or 'no keyword of its own'}"
            )
        opens_turn = not keywords.get("continue_final_message")
        keywords = {"add_generation_prompt": opens_turn, **self.special_tokens, **keywords}
        if self.reads_date:
            day = datetime.date.fromisoformat(date)
            keywords["formatted_dates"] = {x: day.strftime(x) for x in _inputs(source).date_formats}
            source = _FIXED_DATE + source

        def apply(messages: Sequence[Message], tools: Any = tools) -> str:
            with error_context("the chat template failed"):
                return tokenizer.apply_chat_template(
                    list(messages), tools=tools, chat_template=source, tokenize=False, **keywords
                )

        text = apply(messages)
        ignored = "but this checkpoint's chat template ignores them"
        if _ignores_calls(apply, messages, text):
            raise IgnoredCallsError(f"messages have tool_calls, {ignored}")
        if _ignores_calls(apply, messages, text, kept=1):
            raise InputError("this checkpoint's chat template shows only one call of a message")
        if tools and text == apply(messages, None):
            raise IgnoredToolsError(f"tools were given, {ignored}")
        return text

    def _choose(self, tools: Any) -> str:
        template = self.chat_template
        if isinstance(template, Mapping):
            template = (tools is not None and template.get("tool_use")) or template.get("default")
        if not template:
            raise InputError(
                "this checkpoint has no chat template; give it a plain prompt, or set chat_template"
            )
        return template


def with_joined_parts(message: dict[str, Any], where: str) -> dict[str, Any]:
    """In OpenAI's form, a message's content may be a list of parts."""

    def text(part: object) -> str:
        match part:
            case {"type": "text", "text": str(text)}:
                return text
        raise InputError(f"{where}.content can only have parts of type text, not {show(part)}")

    parts = message.get("content")
    return (
        message | {"content": "\n".join(map(text, parts))} if isinstance(parts, list) else message
    )


def of_tokenizer(tokenizer: HfTokenizer) -> ChatTemplate:
    named = {k: x for k, x in tokenizer.special_tokens_map.items() if isinstance(x, str)}
    return ChatTemplate(tokenizer.chat_template, named)


def read_option(given: str) -> str:
    """The template that `chat_template` gives: a file's, or else the text itself."""
    with error_context(f"chat_template {show(given)}"):
        if os.path.isfile(path := os.path.expanduser(given)):
            given = Path(path).read_text("utf-8-sig")
            if path.lower().endswith(".json"):  # As processors and tokenizers save it.
                given = json.loads(given).get("chat_template")
        elif "{" not in given:
            raise InputError("there is no such file")
        if not isinstance(given, str) or "messages" not in _inputs(given).variables:
            raise InputError("it is no Jinja template that reads messages")
    return given


def of_adapter(folder: Path) -> ChatTemplate | None:
    """What a trainer saved beside an adapter. Its whole tokenizer would take a second to load."""
    with error_context(f"cannot read the chat template in {folder}"):
        names = [x for x in hub.settings_in(folder) if x.endswith(".jinja") or x in _JSON_FILES]
        files = {name: (folder / name).read_text("utf-8-sig") for name in names}
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = {x["name"]: x["template"] for x in template}
        jinja = {Path(k).stem: x for k, x in files.items() if k.endswith(".jinja")}
        if "chat_template" in jinja:
            jinja["default"] = jinja.pop("chat_template")
        template = jinja["default"] if jinja.keys() == {"default"} else jinja or template
        named = {k: x for k, x in settings.items() if k.endswith("_token")}
        named = {k: x["content"] if isinstance(x, dict) else x for k, x in named.items()}
        named = {k: x for k, x in named.items() if isinstance(x, str)}
        added = json.loads(files.get("tokenizer.json", "{}")).get("added_tokens", [])
        token_ids = {x["content"]: x["id"] for x in added}
    return ChatTemplate(template, named, token_ids) if template or named else None


@functools.lru_cache(64)
def _inputs(source: str) -> _Inputs:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    with error_context("the chat template failed"):
        tree = environment.parse(_GENERATION_TAG.sub(r"\1with", source))
        literals = (x.value for x in tree.find_all(jinja2.nodes.Const))
        formats = frozenset(x for x in literals if isinstance(x, str) and "%" in x)
        variables = frozenset(jinja2.meta.find_undeclared_variables(tree))
        return _Inputs(variables, formats, _takes_text_arguments(tree))


def _takes_text_arguments(tree: jinja2.nodes.Template) -> bool:
    """Whether all that it ever does with a call's `arguments` is to print them or add them on."""
    nodes, parents = jinja2.nodes, []
    for parent in tree.find_all(nodes.Node):
        for child in parent.iter_child_nodes():
            match child:
                case (
                    nodes.Getattr(attr="arguments")
                    | nodes.Getitem(arg=nodes.Const(value="arguments"))
                ):
                    parents.append(parent)
    as_text = nodes.Add, nodes.Concat, nodes.Output
    return bool(parents) and all(isinstance(x, as_text) for x in parents)


def _ignores_calls(
    apply: Callable[..., str], messages: Sequence[Message], text: str, kept: int = 0
) -> bool:
    """Whether the text is the same with only so many calls in each message."""

    def shortened(message: Message) -> Message:
        bare, calls = dict(message), message.get("tool_calls")
        bare.pop("tool_calls", None)
        return bare | {"tool_calls": calls[:kept]} if calls and kept else bare

    if any(len(x.get("tool_calls") or ()) > kept for x in messages):
        bare = list(map(shortened, messages))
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
        if not isinstance(calls := message.get("tool_calls") or [], list | tuple):
            raise InputError(f"a message's tool_calls must be a list, not {show(calls)}")
        role = message["role"]
        if role not in _ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", template):
            raise InputError(f"a message's role must be {', '.join(_ROLES)}, not {show(role)}")
