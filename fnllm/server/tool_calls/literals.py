"""Arguments that are nearly JSON: OLMo's `(a="x", b=1)` and Gemma's `{a:<|"|>x<|"|>,b:1}`."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from fnllm.inputs.marked_text import AddedTokens, unmarked
from fnllm.sampling.schema_tree import as_list, subschemas
from fnllm.server.tool_calls import strings
from fnllm.server.tool_calls.alternatives import Alternative, alternatives
from fnllm.server.tool_calls.arguments import Quotes, parameters
from fnllm.server.tool_calls.lark import NOTHING, LarkBuilder, literal, matching, without
from fnllm.server.tool_calls.values import PYTHON_CONSTANTS, Schema, dump, load
from fnllm.validation import show

_KEY = r"[\w$@.+-]+( [\w$@.+-]+)*"
_QUOTE = '<|"|>'
_PYTHON_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_AS_JSON = {"=": ": ", ":": ": ", ",": ", ", "(": "{", ")": "}", **PYTHON_CONSTANTS}
_OF_NUMBERS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_GEMMA_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "allOf", "$defs", "$schema", *_OF_NUMBERS),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
}
_GEMMA_UNSUPPORTED = {"patternProperties", "minProperties", "maxProperties"}


class PythonArguments:
    """The template writes values as JSON. Models also write them as Python does."""

    quotes = Quotes.escaped('"'), Quotes.escaped("'")

    def read(self, text: str, start: int, schema: Schema, added: AddedTokens) -> tuple[str, int]:
        return _as_json(text, start, _PYTHON_STRING, _python_string)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={dump(x)}" for key, x in arguments.items()) + ")"

    def expression(self, schema: Schema, lark: LarkBuilder) -> str:
        members = [
            (f"{literal(f'{key}=')} {lark.rule(matching(value, schema))}", is_required)
            for key, value, is_required in parameters(schema, _KEY)
        ]
        return f'"(" {lark.separated(members, ", ")} ")"'


class GemmaArguments:
    """Keys are sorted and have no quotes, and strings have no escapes."""

    quotes = (Quotes(_QUOTE, (_QUOTE,)),)

    def read(self, text: str, start: int, schema: Schema, added: AddedTokens) -> tuple[str, int]:
        n, quote = len(added.mark(_QUOTE)), re.escape(added.mark(_QUOTE))
        return _as_json(text, start, f"{quote}.*?{quote}", lambda x: dump(unmarked(x[n:-n])))

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, Mapping):
            keys = sorted(arguments, key=str.lower)
            return "{" + ",".join(f"{key}:{self.write(arguments[key])}" for key in keys) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return _QUOTE + arguments + _QUOTE if isinstance(arguments, str) else dump(arguments)

    def expression(self, schema: Schema, lark: LarkBuilder) -> str:
        if dump(_QUOTE)[1:-1] in dump(schema):
            raise ValueError(f"its parameters have {_QUOTE}")
        rule = _GemmaRules(schema, lark).value([schema])
        if all(x.keys() <= _GEMMA_KEYWORDS for x in subschemas(schema, schema)):
            return rule
        # No text fits the second. It has llguidance refuse what it does in the other formats.
        return f"({rule} | {NOTHING} {matching(schema)})"


class _GemmaRules:
    """llguidance's `%json` cannot write this syntax, so these rules follow the schema."""

    def __init__(self, root: Schema, lark: LarkBuilder) -> None:
        self._root, self._lark = root, lark
        self._names: dict[str, str] = {}

    def value(self, schemas: list[Any]) -> str:
        """The name of a rule for the values that fit all of these."""
        if (key := dump(schemas := [x for x in schemas if x is not True])) not in self._names:
            self._names[key] = self._lark.reserve()
            options = alternatives({"allOf": schemas}, self._root)
            choices = [choice for x in options for choice in self._choices(x)]
            self._lark.define(self._names[key], " | ".join(choices) or NOTHING)
        return self._names[key]

    def _choices(self, option: Alternative) -> list[str]:
        lark, parts, types = self._lark, option.parts, option.types
        if unsupported := _GEMMA_UNSUPPORTED.intersection(key for x in parts for key in x):
            raise ValueError(f"its parameters have {min(unsupported)}")
        listed = [x for x in option.values or () if option.admits(x) and not isinstance(x, str)]
        choices = [lark.text(GemmaArguments().write(x)) for x in listed]
        if "string" in types:
            text = f"{strings.expression(option)} & {without(_QUOTE)}"
            choices.append(f"{lark.text(_QUOTE)} {lark.until(text, _QUOTE)}")
        if option.values is not None:
            return choices
        if scalars := sorted(types - {"string", "array", "object"}):
            bounds = [{key: x[key] for key in _OF_NUMBERS if key in x} for x in parts]
            bounded = {"allOf": list(filter(None, bounds))} if any(bounds) else {}
            choices.append(lark.rule(matching({"type": scalars} | bounded)))
        choices += [f'"[" {self._items(parts)} "]"'] if "array" in types else []
        return choices + ([f'"{{" {self._members(parts)} "}}"'] if "object" in types else [])

    def _items(self, parts: tuple[Schema, ...]) -> str:
        least = max((x.get("minItems", 0) for x in parts), default=0)
        most = min((x["maxItems"] for x in parts if "maxItems" in x), default=None)
        shapes = [_tuple_and_rest(x) for x in parts]
        count = max([1, *(len(fixed) for fixed, _ in shapes)])
        count = count if most is None else min(count, most)

        def item(i: int) -> str:
            return self.value([fixed[i] if i < len(fixed) else rest for fixed, rest in shapes])

        repeats = f"{{{max(least - count, 0)},{'' if most is None else most - count}}}"
        is_closed = most == count or any(rest is False for _, rest in shapes)
        tail = "" if is_closed else f'("," {item(count)}){repeats}'
        for i in reversed(range(count)):
            tail = f"({literal(',') * (i > 0)} {item(i)} {tail}){'?' * (i >= least)}"
        return tail

    def _members(self, parts: tuple[Schema, ...]) -> str:
        required = [key for x in parts for key in as_list(x.get("required"))]
        keys = {*required, *(key for x in parts for key in x.get("properties", ()))}
        rests = [x.get("additionalProperties", True) for x in parts]
        if not keys and False not in rests:
            member = self._lark.rule(f'/[A-Za-z0-9_-]+/ ":" {self.value(rests)}')
            return f'({member} ("," {member})*)?'
        members = []
        for key in sorted(keys, key=lambda x: (x.lower(), x)):
            if not re.fullmatch(_KEY, key):
                raise ValueError(f"its parameters have {show(key)}")
            own = [x.get("properties", {}).get(key, y) for x, y in zip(parts, rests, strict=True)]
            if key in required or False not in own:
                members.append((f"{literal(f'{key}:')} {self.value(own)}", key in required))
        return self._lark.separated(members, ",")


def _tuple_and_rest(schema: Schema) -> tuple[list[Any], Any]:
    if isinstance(items := schema.get("items", True), list):  # As before draft 2020.
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", []), items


def _as_json(text: str, start: int, string: str, convert: Callable[[str], str]) -> tuple[str, int]:
    """Rewrites the bracket that opens there, token by token, so that no number is rounded."""
    pattern = rf"\s*(?:(?P<string>{string})|(?P<word>{_KEY})(?P<key>(?=\s*[:=]))?|(?P<sign>\S))"
    token, pieces, depth = re.compile(pattern, re.DOTALL), [], 0
    while match := token.match(text, start):
        start, word = match.end(), match["word"] or match["sign"]
        if match["string"]:
            pieces.append(convert(match["string"]))
        else:
            pieces.append(_AS_JSON.get(word, word) if match["key"] is None else dump(word))
        if not (depth := depth + (pieces[-1] in ("{", "[")) - (pieces[-1] in ("}", "]"))):
            break
    if not isinstance(load(written := "".join(pieces)), dict):
        raise ValueError("the arguments are no object")
    return written, start


def _python_string(written: str) -> str:
    try:
        load(written := unmarked(written))
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # Of an escape such as \d.
            return dump(ast.literal_eval(written))
    return written
