"""How each family of models writes its tool calls."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnllm.inputs.chat_template import ChatTemplate
from fnllm.inputs.thinking_formats import HARMONY
from fnllm.server.tool_calls.arguments import ArgumentSyntax, JsonArguments
from fnllm.server.tool_calls.elements import ElementArguments
from fnllm.server.tool_calls.literals import GemmaArguments, PythonArguments

SLOT = re.compile(r"(\$NAME|\$ID|\$ARGUMENTS)")


@dataclasses.dataclass(frozen=True)
class Format:
    """A reply has blocks, and a block is `opening`, `before`, its calls, `after` and `closing`."""

    signs: tuple[str, ...]  # A chat template of this format holds them all.
    opening: str  # Without one, a call is the whole reply.
    closing: str  # Without one, a block ends with its last call.
    call: str  # With $NAME and $ARGUMENTS, and perhaps an $ID.
    arguments: ArgumentSyntax = dataclasses.field(default_factory=JsonArguments)
    before: str = ""
    after: str = ""
    between_calls: str | None = None  # None if a block has one call,
    between_blocks: str | None = None  # or if a reply has one block.
    id_pattern: str = ""  # Of $ID.
    # The id that the template needs for an earlier call, given its id, its name and its number.
    rename: Callable[[str, str, int], str] | None = None
    answer_header: str = ""  # What a reply that is no call begins with.
    tools_field: str = ""  # Of the system message, if the template reads the tools only there.
    tools_prompt: str = ""  # Added to the system message, if the template reads no tools at all.

    @property
    def places_tools(self) -> bool:
        return bool(self.tools_field or self.tools_prompt)

    @property
    def key(self) -> str | None:
        """If a call is one JSON object, the key of its arguments."""
        return (match := re.match(r'\{"name": "\$NAME", "(\w+)"', self.call)) and match[1]

    def write(self, calls: Sequence[tuple[str, str, Mapping[str, Any]]]) -> str:
        """The text of calls, each given by its id, its name and its arguments."""

        def one(id: str, name: str, arguments: Mapping[str, Any]) -> str:
            slots = {"$ID": id.rpartition(":")[2], "$NAME": name}
            slots["$ARGUMENTS"] = self.arguments.write(arguments)
            return SLOT.sub(lambda x: slots[x[0]], self.call)

        start, end = self.opening + self.before, self.after + self.closing
        between = self.between_calls
        between = end + (self.between_blocks or "") + start if between is None else between
        return start + between.join(one(*x) for x in calls) + end


def _nine_characters(id: str, name: str, number: int) -> str:
    """Mistral's templates refuse any other id."""
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", id)
    return id if is_fit else hashlib.blake2b(id.encode()).hexdigest()[:9]


def _named_and_numbered(id: str, name: str, number: int) -> str:
    """Kimi's template writes the id where the model must find the name."""
    return f"functions.{name}:{number}"


def _json_list(signs: tuple[str, ...], opening: str, closing: str = "", **more: Any) -> Format:
    more = {"before": "[", "between_calls": ", ", "after": "]"} | more
    return Format(signs, opening, closing, _OBJECT, **more)


def _deepseek(signs: tuple[str, ...], call: str, between: str) -> Format:
    opening, closing = _deepseek_tag("tool calls begin"), _deepseek_tag("tool calls end")
    call = _deepseek_tag("tool call begin") + call + _deepseek_tag("tool call end")
    example = call.replace("$NAME", "tool_name").replace("$ARGUMENTS", '{"key": "value"}')
    prompt = (
        "## Tools\nYou can call these tools:\n\n$TOOLS\n\n"
        f"Write calls in exactly this form, with arguments in JSON:\n{opening}{example}{closing}"
    )
    return Format(
        (opening, *signs), opening, closing, call, between_calls=between, tools_prompt=prompt
    )


def _deepseek_tag(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words.replace(' ', '▁')}{bar}>"


def _glm(signs: tuple[str, ...], newline: str) -> Format:
    keys = "<arg_key>", f"</arg_key>{newline}<arg_value>"
    elements = ElementArguments(*keys, "</arg_value>", padding="", after=newline)
    return Format(signs, *_TAGS, f"$NAME{newline}$ARGUMENTS", elements, between_blocks=newline)


_TAGS = "<tool_call>", "</tool_call>"
_OBJECT = '{"name": "$NAME", "arguments": $ARGUMENTS}'
_SEPARATOR = _deepseek_tag("tool sep")
_MISTRAL = Format(
    ("[TOOL_CALLS]", "[ARGS]"),
    "[TOOL_CALLS]",
    "",
    "$NAME[ARGS]$ARGUMENTS",
    between_blocks="",
    rename=_nine_characters,
)
# The first whose signs a template holds is its format.
FORMATS = {
    "qwen3_5": Format(
        (*_TAGS, "<function=", "<parameter="),
        *_TAGS,
        "\n<function=$NAME>\n$ARGUMENTS</function>\n",
        ElementArguments("<parameter=", ">", "</parameter>", padding="\n", after="\n"),
        between_blocks="\n",
    ),
    "glm45": _glm((*_TAGS, "</arg_key>\n<arg_value>"), "\n"),
    "glm47": _glm((*_TAGS, "</arg_key><arg_value>"), ""),
    "qwen": Format(
        (*_TAGS, '"name"', '"arguments"'),
        *_TAGS,
        _OBJECT,
        before="\n",
        after="\n",
        between_blocks="\n",
    ),
    "llama3": Format(
        ("<|start_header_id|>", '"name"', '"parameters"'),
        "",
        "",
        '{"name": "$NAME", "parameters": $ARGUMENTS}',
    ),
    "openai": Format(
        ("<|channel|>", "functions."),
        HARMONY.channel,
        "",
        HARMONY.call_header.removeprefix(HARMONY.channel).format("functions.$NAME") + "$ARGUMENTS",
        answer_header=HARMONY.answer_header,
    ),
    "deepseek_v3": _deepseek(
        ("```json",), f"function{_SEPARATOR}$NAME\n```json\n$ARGUMENTS\n```", "\n"
    ),
    "deepseek_v31": _deepseek((_SEPARATOR,), f"$NAME{_SEPARATOR}$ARGUMENTS", ""),
    "kimi_k2": Format(
        ("tool_declare", "<|im_middle|>"),
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>functions.$NAME:$ID<|tool_call_argument_begin|>$ARGUMENTS<|tool_call_end|>",
        between_calls="",
        id_pattern="[0-9]{1,6}",
        rename=_named_and_numbered,
    ),
    "mistral_v11": dataclasses.replace(
        _MISTRAL,
        signs=(*_MISTRAL.signs, "[CALL_ID]"),
        call="$NAME[CALL_ID]$ID[ARGS]$ARGUMENTS",
        id_pattern="[A-Za-z0-9]{9}",
    ),
    "mistral": _MISTRAL,
    "mistral_v3": _json_list(
        ("[TOOL_CALLS] [",), "[TOOL_CALLS]", before=" [", rename=_nine_characters
    ),
    "mistral_nemo": _json_list(("[TOOL_CALLS]",), "[TOOL_CALLS]", rename=_nine_characters),
    "gemma4": Format(
        ("<|tool_call>call:",),
        "<|tool_call>",
        "<tool_call|>",
        "call:$NAME$ARGUMENTS",
        GemmaArguments(),
        between_blocks="",
    ),
    "nemotron": _json_list(("<TOOLCALL>[",), "<TOOLCALL>", "</TOOLCALL>"),
    "granite": _json_list(("<|start_of_role|>", "<|tool_call|>"), "<|tool_call|>"),
    "olmo3": Format(
        ("<function_calls>", "<functions>"),
        "<function_calls>",
        "</function_calls>",
        "$NAME$ARGUMENTS",
        PythonArguments(),
        between_calls="\n",
    ),
    "phi4_mini": _json_list(("<|/tool|>",), "<|tool_call|>", "<|/tool_call|>", tools_field="tools"),
}


def detect(chat_template: ChatTemplate) -> Format | None:
    """The format that the template asks the model for."""
    template = chat_template.chat_template or ""
    if isinstance(template, Mapping):  # transformers picks among named templates in this order.
        template = template.get("tool_use") or template.get("default", "")
    template = re.sub(r'\\+"', '"', template).replace("\\n", "\n")
    return next((x for x in FORMATS.values() if all(sign in template for sign in x.signs)), None)
