"""For each format of tool calls: what its chat template holds, and how it writes two calls."""

import functools
import json
import re
from typing import NamedTuple

import tokenizers
import transformers

from tests import checkpoints

ARGUMENTS = {"legs": [{"day": 1}, {"day": 2}], "paid": True, "text": 'é "12"\\'}
J = json.dumps(ARGUMENTS, ensure_ascii=False)
LISTED = f'[{{"name": "book", "arguments": {J}}}, {{"name": "ping", "arguments": {{}}}}]'
TEXTS = {"legs": '[{"day": 1}, {"day": 2}]', "paid": "true", "text": ARGUMENTS["text"]}


class Family(NamedTuple):
    template: str  # A part of it.
    reply: str


def deepseek(text):
    """Its tags have wide bars, and blocks for spaces."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return re.sub("<([a-z ]+)>", lambda x: f"<{bar}tool▁{x[1].replace(' ', '▁')}{bar}>", text)


def glm(n):
    pairs = (f"<arg_key>{k}</arg_key>{n}<arg_value>{x}</arg_value>{n}" for k, x in TEXTS.items())
    return Family(
        f"<tool_call><arg_key>{{{{ k }}}}</arg_key>{n}<arg_value></tool_call>",
        f"<tool_call>book{n}{''.join(pairs)}</tool_call>{n}<tool_call>ping{n}</tool_call>",
    )


FAMILIES = {
    "qwen": Family(
        '<tool_call>{"name": N, "arguments": A}</tool_call>',
        f'<tool_call>\n{{"name": "book", "arguments": {J}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    ),
    "glm45": glm("\n"),
    "glm47": glm(""),
    "openai": Family(
        "to=functions.{{ name }}<|channel|>commentary",
        f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{J}",
    ),
    "deepseek_v3": Family(
        deepseek("<calls begin><sep>```json"),
        deepseek(
            f"<calls begin><call begin>function<sep>book\n```json\n{J}\n```<call end>\n"
            "<call begin>function<sep>ping\n```json\n{}\n```<call end><calls end>"
        ),
    ),
    "deepseek_v31": Family(
        deepseek("<calls begin><sep>"),
        deepseek(
            f"<calls begin><call begin>book<sep>{J}<call end>"
            "<call begin>ping<sep>{}<call end><calls end>"
        ),
    ),
    "kimi_k2": Family(
        "<|im_system|>tool_declare<|im_middle|>",
        "<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>{J}<|tool_call_end|>"
        "<|tool_call_begin|>functions.ping:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "mistral": Family("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]book[ARGS]{J}[TOOL_CALLS]ping[ARGS]{{}}"),
    "mistral_v11": Family(
        "[TOOL_CALLS][CALL_ID][ARGS]",
        f"[TOOL_CALLS]book[CALL_ID]abcdefgh0[ARGS]{J}[TOOL_CALLS]ping[CALL_ID]abcdefgh1[ARGS]{{}}",
    ),
    "mistral_v3": Family("[TOOL_CALLS] [", f"[TOOL_CALLS] {LISTED}"),
    "mistral_nemo": Family("[TOOL_CALLS][", f"[TOOL_CALLS]{LISTED}"),
    "gemma4": Family(
        "<|tool_call>call:",
        '<|tool_call>call:book{legs:[{day:1},{day:2}],paid:true,text:<|"|>é "12"\\<|"|>}'
        "<tool_call|><|tool_call>call:ping{}<tool_call|>",
    ),
    "nemotron": Family("<TOOLCALL>[", f"<TOOLCALL>{LISTED}</TOOLCALL>"),
    "granite": Family("<|start_of_role|> only <|tool_call|>", f"<|tool_call|>{LISTED}"),
    "olmo3": Family(
        "<functions></functions> <function_calls>",
        '<function_calls>book(legs=[{"day": 1}, {"day": 2}], paid=true, text="é \\"12\\"\\\\")\n'
        "ping()</function_calls>",
    ),
    "phi4_mini": Family("<|tool|><|/tool|>", f"<|tool_call|>{LISTED}<|/tool_call|>"),
}


@functools.cache
def tokenizer(format, tags):
    """The format's tags are "spelled", "added" tokens or "special" ones."""
    made = checkpoints.byte_tokenizer()
    names = sorted(set(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", FAMILIES[format].reply)))
    if tags != "spelled":
        made.add_tokens([tokenizers.AddedToken(x, special=tags == "special") for x in names])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>")
