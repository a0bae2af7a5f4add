"""Arguments as XML elements, one for each, as Qwen3.5 and GLM write them.

Strings stand in them without quotes, so only the schema tells the string 12 from the number.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import error_context
from fnllm.inputs.marked_text import AddedTokens, unmarked
from fnllm.server.tool_calls import strings
from fnllm.server.tool_calls.alternatives import Alternative, alternatives
from fnllm.server.tool_calls.arguments import Quotes, loosely, parameters
from fnllm.server.tool_calls.lark import ANY, NOTHING, LarkBuilder, literal, matching, without
from fnllm.server.tool_calls.values import PYTHON_CONSTANTS, Schema, dump, load
from fnllm.validation import show

_KEY = "[^<>\n\ud800]*"  # With no tag in it, even one that is a special token.
# The texts that would be read as a value of each type, or that llguidance would lex as its start.
_LOOKALIKES = {
    "null": "/None|null/",
    "boolean": "/[Tt]rue|[Ff]alse/",
    "integer": r"/-?(0|[1-9][0-9]*)(\n(?s:.*))?/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?(\n(?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}
_UNCONSTRAINED = {"type", "nullable", "anyOf", "allOf", "$ref", "$schema", "x-guidance"}


@dataclasses.dataclass(frozen=True)
class ElementArguments:
    before_key: str
    after_key: str
    closing: str
    padding: str  # On each side of a value.
    after: str  # Each element.

    @property
    def quotes(self) -> tuple[Quotes, ...]:
        return (Quotes(self.before_key, (self.closing,)),)

    def read(self, text: str, start: int, schema: Schema, added: AddedTokens) -> tuple[str, int]:
        marks = (loosely(x, added) for x in (self.before_key, self.after_key, self.closing))
        element = re.compile(r"\s*{}({key}){}(.*?){}".format(*marks, key=_KEY), re.DOTALL)
        values = dict[str, str]()
        while match := element.match(text, start):
            key, start = unmarked(match[1]), match.end()
            if key in values:
                raise ValueError("a parameter is repeated")
            value = unmarked(match[2]).removeprefix(self.padding).removesuffix(self.padding)
            values[key] = _json(value, alternatives(_property(schema, key), schema))
        return "{" + ", ".join(f"{dump(k)}: {v}" for k, v in values.items()) + "}", start

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {k: x if isinstance(x, str) else dump(x) for k, x in arguments.items()}
        head, tail = self.after_key + self.padding, self.padding + self.closing + self.after
        return "".join(self.before_key + key + head + text + tail for key, text in texts.items())

    def expression(self, schema: Schema, lark: LarkBuilder) -> str:
        if self.closing in dump(schema):
            raise ValueError(f"its parameters have {self.closing}")
        elements = []
        for key, value, is_required in parameters(schema, _KEY):
            with error_context(f"the parameter {show(key)}"):
                body = self._value(value, schema, lark)
            head = lark.text(self.before_key + key + self.after_key + self.padding)
            elements.append(f"({head} {body} {lark.text(self.after)}){'?' * (not is_required)}")
        return " ".join(elements)

    def _value(self, schema: Any, root: Schema, lark: LarkBuilder) -> str:
        """For a value and its closing tag: only texts that `_json` reads as a value that fits."""
        options, closing = alternatives(schema, root), self.padding + self.closing
        parts = [part for x in options for part in x.parts]
        textual = [x for x in options if "string" in x.types]
        others = [name for name in _LOOKALIKES if any(name in x.types for x in options)]
        if textual and all(x.keys() <= _UNCONSTRAINED for x in parts):
            if self.closing in lark.added.ids:
                return lark.until(f"{ANY} & {without(self.closing)}", self.closing)
            return lark.rule(f"{ANY} {literal(self.closing)}", "lazy", "[lazy]")

        barred = " & ".join([without(self.closing), *(f"~{_LOOKALIKES[x]}" for x in others)])
        texts = [strings.expression(x) + ("" if x.values else f" & {barred}") for x in textual]
        for name, constant in PYTHON_CONSTANTS.items():
            texts += [literal(name)] * any(x.admits(load(constant)) for x in options)
        choices = [lark.until(" | ".join(f"({x})" for x in texts), closing)] if texts else []
        if others:
            typed = matching({"allOf": [schema], "type": others}, root)
            choices.append(f"{lark.rule(typed)} {lark.text(closing)}")
        keywords = {key for x in parts for key in x} - _UNCONSTRAINED - {"enum"}
        if not choices or "oneOf" in keywords or (keywords and not others):
            # No text gets this far. It shows llguidance the strings' keywords, so that it refuses
            # what it does in the other formats, such as a `oneOf` whose branches overlap.
            choices.append(f"{NOTHING} {lark.rule(matching(schema, root))}")
        return f"({' | '.join(choices)})"


def _property(root: Schema, key: str) -> Any:
    """The schema of an argument, which may be listed behind the root's `$ref` or in its unions."""
    parts = [part for x in alternatives(root, root) for part in x.parts]
    tables = [x["properties"] for x in parts if isinstance(x.get("properties"), Mapping)]
    listed = [x[key] for x in tables if key in x] or [root.get("additionalProperties", {})]
    return listed[0] if len(listed) == 1 else {"anyOf": listed}


def _json(text: str, options: list[Alternative]) -> str:
    """A string is always the text as written, since the template neither quotes nor escapes one."""
    if any(text in (x.values or ()) for x in options):
        return dump(text)
    may_be_string = any("string" in x.types for x in options)
    written = text if may_be_string else text.strip()
    written = PYTHON_CONSTANTS.get(written, written)
    try:
        value = load(written)
    except ValueError:
        return dump(text)
    fits = any(x.admits(value) or (value is None and x.is_nullable) for x in options)
    is_string = may_be_string and not (fits and text == text.strip())
    return dump(text) if is_string or isinstance(value, str) else written
