"""Builds a grammar in llguidance's Lark."""

import json
from collections.abc import Sequence
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.inputs.marked_text import AddedTokens, split_tags
from fnllm.sampling import constraints, schema_tree
from fnllm.sampling.schemas import enforceable
from fnllm.server.tool_calls.values import Schema

ANY, NOTHING = "/(?s:.*)/", r"/[^\s\S]/"
# The spacing of the templates' `tojson`. It also replaces any that a user's schema asks for.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Its methods return expressions, and it keeps the rules that those refer to."""

    def __init__(self, added: AddedTokens) -> None:
        self.added = added
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{k}: {x}" for k, x in self._rules.items())])

    def text(self, text: str) -> str:
        """In a grammar, text never matches an added token, and the token is what a model knows."""
        pieces, spelled = [], ""
        for part in split_tags(text):
            if part in self.added.ids:
                pieces += [spelled and literal(spelled), f"<[{self.added.ids[part]}]>"]
            spelled = "" if part in self.added.ids else spelled + part
        return " ".join(filter(None, [*pieces, spelled and literal(spelled)]))

    def rule(self, expression: str, kind: str = "r", options: str = "") -> str:
        """A name for the expression. One of the kind "T" is a terminal."""
        if (kind, expression) not in self._names:
            self._names[kind, expression] = name = self.reserve(kind)
            self.define(name, expression, options)
        return self._names[kind, expression]

    def reserve(self, kind: str = "r") -> str:
        """A name for a rule that may refer to itself."""
        self._rules[name := f"{kind}{len(self._rules)}"] = NOTHING
        return name

    def define(self, name: str, expression: str, options: str = "") -> None:
        del self._rules[name]
        self._rules[name + options] = expression
        self._size += len(expression)
        if self._size > (limit := constraints.MAX_CONSTRAINT_BYTES):
            raise InputError(f"the tools' grammar is larger than the limit of {limit} bytes")

    def until(self, terminal: str, closing: str) -> str:
        """Text that fits the terminal, and then `closing`, which ends in a tag."""
        *before, tag = split_tags(closing)
        if tag not in self.added.ids:
            # With the tag in it, as llguidance's lexer would otherwise read on past the text.
            return self.rule(f"({terminal}) {literal(closing)}", "T")
        text = self.rule(" ".join([f"({terminal})", *map(literal, before)]), "T")
        return f"{text} {self.text(tag)}"

    def separated(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in this order. Each comes with whether it is required."""
        firsts, rest, is_optional = list[str](), "", True
        for expression, is_required in reversed(members):
            member = self.rule(expression)
            firsts = [f"{member} {rest}", *([] if is_required else firsts)]
            rest = self.rule(f"({literal(separator)} {member}){'?' * (not is_required)} {rest}")
            is_optional &= not is_required
        return f"({' | '.join(firsts)}){'?' * is_optional}" if members else ""


def literal(text: str) -> str:
    """The expression for just this text, spelled. Lark's strings are JSON's."""
    return json.dumps(text)


def without(tag: str) -> str:
    """Part of a terminal: no text that holds the tag."""
    return f"~({ANY} {literal(tag)} {ANY})"


def matching(schema: Any, root: Schema | None = None) -> str:
    """The expression for the JSON that fits a schema, which may be a part of `root`."""
    with error_context("a schema cannot be enforced"):
        whole = enforceable(json.dumps(schema if root is None else _standalone(schema, root)))
        return "%json " + constraints.as_text(whole | {"x-guidance": _SPACING})


def _standalone(schema: Any, root: Schema) -> Schema:
    """With copies of just the definitions that it needs."""
    copies, numbers = [json.loads(json.dumps(schema))], dict[str, int]()
    for copy in copies:  # It grows.
        if isinstance(copy, dict):
            copy.pop("$defs", None), copy.pop("definitions", None)
        for part in schema_tree.subschemas(copy, None):
            if (target := schema_tree.resolve(root, part.get("$ref"))) is not None:
                if numbers.setdefault(part["$ref"], len(copies)) == len(copies):
                    copies.append(json.loads(json.dumps(target)))
                part["$ref"] = f"#/$defs/{numbers[part['$ref']]}"
    definitions = {str(i): copies[i] for i in numbers.values()}
    whole = copies[0] if isinstance(copies[0], dict) else {"allOf": copies[:1]}
    return whole | ({"$defs": definitions} if definitions else {})
