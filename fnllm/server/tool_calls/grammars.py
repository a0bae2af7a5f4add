"""The grammars that force tool calls, or hold those that a model makes to their schemas."""

from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.sampling import constraints
from fnllm.server.tool_calls import qwen_xml_parser
from fnllm.server.tool_calls.definitions import forced, functions_of
from fnllm.server.tool_calls.formats import FORMATS, Format
from fnllm.server.tool_calls.values import Schema, literal, load, matching


def constraint(
    format: Format | None, tools: Any, tool_choice: Any, parallel: bool, tokenizer: HfTokenizer
) -> dict[str, str] | None:
    """Checks a request's tools. Returns its `structured_outputs`, if the reply must be a call."""
    functions = functions_of(tools)
    choices = forced(functions, tool_choice)
    if not functions or tool_choice == "none":
        return None
    if format is None:
        raise InputError(f"tools need a chat template in one of the formats {', '.join(FORMATS)}")
    tags = [_tag(tag, tokenizer) for tag in format.tags]
    if not choices:
        return None
    # Llama's template refuses a turn with two calls, so the conversation could not go on.
    several = parallel and tool_choice == "required" and tags
    bodies = [_body(format, *choice) for choice in choices.items()]
    rules = [
        'start: call ("\\n" call)*' if several else "start: call",
        'call: {} "\\n" body "\\n" {}'.format(*tags) if tags else "call: body",
        "body: " + "\n  | ".join(body for body, _ in bodies),
        *dict.fromkeys(rule for _, body_rules in bodies for rule in body_rules),
    ]
    return {"grammar": "\n".join(rules)}


def calls_or(
    answer: Mapping[str, Any] | None,
    format: Format,
    tools: Any,
    parallel: bool,
    tokenizer: HfTokenizer,
) -> dict[str, str] | None:
    """`structured_outputs` that enforce the calls of a reply that need not make any, or None."""
    is_strict = any(x["function"].get("strict") for x in tools)
    match dict(answer or {}):
        case {"json": schema}:
            start = f"start: calls | {matching(load(constraints.as_text(schema)))}"
        case {"json_object": _}:
            start = f"start: calls | {matching({'type': 'object'})}"
        case _ if not is_strict:
            return None
        case _ if answer:  # It spells out the whole reply, with any calls.
            raise InputError("a strict function cannot go with a regex, choice or grammar")
        case _:
            start = _among_text(format, tokenizer)
    calls = constraint(format, tools, "required", parallel, tokenizer)
    assert calls
    return {"grammar": f"{start}\ncalls:{calls['grammar'].removeprefix('start:')}"}


def _among_text(format: Format, tokenizer: HfTokenizer) -> str:
    """Lark's rules for any text, but that what begins a call goes on to be one."""
    added = tokenizer.added_tokens_decoder.items()
    plain = {x.content: f"<[{i}]>" for i, x in added if not x.special}  # Such as <think>.
    if format.tags:
        opening, rest = format.tags[0], f'"\\n" body "\\n" {_tag(format.tags[1], tokenizer)}'
        pieces = [f"TEXT? {token} {rest * (x == opening)}" for x, token in plain.items()]
        start = f"({' | '.join([f'spelled {rest}', *pieces])})* TEXT?"
        start += f"\nspelled[lazy]: /(?s:.*)/ {literal(opening)}"
    else:
        start = r"calls | /\s*[^\s{](?s:.*)|\s+/?"
        start += f" (({' | '.join(plain.values())}) TEXT?)*" if plain else ""
    return f"start: {start}\nTEXT: /(?s:.+)/"


def _body(format: Format, name: str, schema: Schema) -> tuple[str, list[str]]:
    """The expression for a call without its tags, and the rules that it refers to."""
    if format.key is None:
        return qwen_xml_parser.expression(name, schema)
    head = f'{{"name": {literal(name)}, "{format.key}": '
    return f'{literal(head)} {matching(schema)} "}}"', []


def _tag(tag: str, tokenizer: HfTokenizer) -> str:
    """In a grammar, text never matches an added token, and the token is what the model knows."""
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if token.content == tag and token.special:
            raise InputError(
                f"tool calls cannot be read: {tag} is a special token, and has no text"
            )
        if token.content == tag:
            return f"<[{token_id}]>"
    return literal(tag)
