"""Small checkpoints that think, in each form. The templates keep only what the tests need."""

import functools
from typing import NamedTuple

import tokenizers
import transformers

from tests import checkpoints

CHATML = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for x in m.tool_calls %}<tool_call>{"name": "{{ x.function.name }}", '
    '"arguments": {{ x.function.arguments | tojson }}}</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opens %}<think>\n{% endif %}"
    "{% endif %}"
)
HARMONY = (
    "{% if tools %}functions.{{ tools[0].function.name }}{% endif %}"
    "Reasoning: {{ reasoning_effort | default('medium') }}"
    "{% for m in messages %}{% if m.thinking %}{% if m.content and m.tool_calls %}"
    "{{ raise_exception('not both') }}{% endif %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls }}<|end|>"
    "{% endfor %}<|start|>assistant"
)


class Form(NamedTuple):
    template: str
    special: list[str]
    added: list[str]
    thought: str  # A reply that thinks "{}" and then answers "{}".


TURNS, CALLS = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "</tool_call>"]
THOUGHT = "<think>\n{}\n</think>\n\n{}"
FORMS = {
    "qwen": Form(CHATML, TURNS, ["<think>", "</think>", *CALLS, "\n\n"], THOUGHT),
    "spelled": Form(CHATML, TURNS, [*CALLS, "k>x", "k>\n"], THOUGHT),  # As in OLMo 3.
    "mistral": Form(
        "{{ messages[0].content }}[/INST]{# [/THINK] #}",
        ["[/INST]", "[THINK]", "[/THINK]"],
        [],
        "[THINK]{}[/THINK]{}",
    ),
    "gemma": Form(
        "{{ messages[0].content }}<|turn>model\n{# <channel|> #}",
        ["<|turn>", "<|channel>", "<channel|>"],
        [],
        "<|channel>thought\n{}\n<channel|>{}",
    ),
    "harmony": Form(
        HARMONY,
        ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
        [],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    ),
}


@functools.cache
def tokenizer(form):
    """Of `added`, those that are no tags are ordinary tokens of the vocabulary."""
    made, (template, special, added, _) = checkpoints.byte_tokenizer(), FORMS[form]
    ordinary = [x.replace("\n", "Ċ") for x in added if not x.startswith("<")]
    pieces = [*sorted(made.get_vocab(), key=made.token_to_id), *ordinary]
    made.model = tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [])
    made.add_special_tokens(special)
    made.add_tokens([x for x in added if x.startswith("<")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="</s>", chat_template=template
    )


def write(folder, form):
    checkpoints.write(folder)
    tokenizer(form).backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(FORMS[form].template)
    return folder
