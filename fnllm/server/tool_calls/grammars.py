"""The grammars that force tool calls, or hold those that a model makes to their schemas."""

import json
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.inputs import thinking_formats
from fnllm.inputs.marked_text import AddedTokens, split_tags
from fnllm.sampling import constraints
from fnllm.sampling.schemas import enforceable
from fnllm.server.tool_calls.definitions import ToolChoice
from fnllm.server.tool_calls.formats import FORMATS, SLOT, Format
from fnllm.server.tool_calls.lark import ANY, LarkBuilder, literal, matching
from fnllm.server.tool_calls.values import Schema, load

_TEXT = "/(?s:.+)/"


def constraint(
    format: Format | None,
    choice: ToolChoice,
    parallel: bool,
    added: AddedTokens,
    answer: Mapping[str, Any] | None = None,
) -> dict[str, str] | None:
    """The `structured_outputs` that take the place of the request's own, `answer`, if any do."""
    if not choice.functions:
        return None
    if format is None:
        raise InputError(f"tools need a chat template in one of the formats {', '.join(FORMATS)}")
    kind, value = next(iter((answer or {}).items()), ("", ""))
    is_json, is_enforced = kind in ("json", "json_object"), choice.is_required or choice.is_strict
    if not (is_json or is_enforced):
        return None
    if answer and not is_json:  # It spells out the whole reply, with any calls.
        tools = "a forced tool" if choice.is_required else "allowed_tools or a strict function"
        raise InputError(f"{tools} cannot go with a regex, choice or grammar")
    lark, several = LarkBuilder(added), parallel and not choice.is_single
    rest = _rest_of_block(format, choice.functions, several, lark)
    block = start = f"{lark.text(format.opening)} {rest}"
    if several and format.between_blocks is not None:
        start += f" ({lark.text(format.between_blocks)} {block})*"
    if not choice.is_required:
        header = lark.text(format.answer_header)
        if is_json:
            schema = load(constraints.as_text(value)) if kind == "json" else {"type": "object"}
            start += f" | {header} {matching(schema)}"
        else:
            start = f"{start} | {header} {_TEXT}?" if header else _among_text(format, rest, lark)
    return {"grammar": _without_thinking_tags(lark.source(start))}


def _rest_of_block(
    format: Format, functions: Mapping[str, Schema], several: bool, lark: LarkBuilder
) -> str:
    """What follows a block's opening tag."""
    calls = [_call(format, name, schema, lark) for name, schema in functions.items()]
    call = lark.rule(" | ".join(calls))
    if several and format.between_calls is not None:
        call += f" ({lark.text(format.between_calls)} {call})*"
    return lark.rule(
        f"{lark.text(format.before)} {call} {lark.text(format.after + format.closing)}"
    )


def _call(format: Format, name: str, schema: Schema, lark: LarkBuilder) -> str:
    with error_context(f"{name} cannot be enforced in this model's format"):
        arguments = format.arguments.expression(enforceable(json.dumps(schema)), lark)
        slots = {"$ID": f"/{format.id_pattern}/", "$ARGUMENTS": arguments}
        parts = SLOT.split(format.call.replace("$NAME", name))
        return lark.rule(" ".join(slots[x] if x in slots else lark.text(x) for x in parts))


def _among_text(format: Format, rest: str, lark: LarkBuilder) -> str:
    """Any text, but that what begins a call goes on to be one."""
    added, opening = lark.added, format.opening
    plain = [i for x, i in added.ids.items() if i not in added.stand_ins and x != opening]
    tokens = [f"<[{','.join(map(str, plain))}]>"] if plain else []  # Such as <think>.
    if not opening:
        more = "".join(f" ({x} {_TEXT}?)*" for x in tokens)
        return rf"{rest} | /\s*[^\s{{](?s:.*)|\s+/?{more}"
    tokens += [f"{lark.text(opening)} {rest}"] if opening in added.ids else []
    pieces = [f"{_TEXT}? {x}" for x in tokens]
    if added.mark(opening) == opening:  # Then the parser takes it for a tag even if it is spelled.
        pieces.append(f"{lark.rule(f'{ANY} {literal(opening)}', 'lazy', '[lazy]')} {rest}")
    return f"({' | '.join(pieces)})* {_TEXT}?"


def _without_thinking_tags(source: str) -> str:
    """A schema may quote one, and the Engine would take the grammar to cover the thinking."""
    for format in thinking_formats.FORMATS:
        tag = split_tags(format.closing)[0]
        source = source.replace(tag, f"{tag[0]}\\u{ord(tag[1]):04x}{tag[2:]}")
    return source
