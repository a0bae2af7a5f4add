"""Has OpenAI's client run a tool loop with a model that thinks, and get JSON after thinking.

python -m experiments.thinking -- --dtype bfloat16

It starts a server of its own, which gets the arguments after `--`.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import openai
import pydantic
from absl import app, flags

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM3-3B", "A model that thinks.")
BUDGET = flags.DEFINE_integer("thinking_token_budget", 48, "Most tokens of thinking in a reply.")

ANSWER_TOKENS, MOST_TURNS = 64, 3
SYSTEM = {"role": "system", "content": "Think briefly, and answer in one sentence."}
CELSIUS = {"Oslo": -7}


class GetTemperature(pydantic.BaseModel):
    """Gives the current temperature of a city, in degrees Celsius."""

    city: str


class Capital(pydantic.BaseModel):
    city: str
    country: str


@contextlib.contextmanager
def served(arguments: list[str]) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "fnllm", "serve", f"--model={MODEL.value}", "--port=0"]
    command += ["--max_model_len=1024", "--max_num_seqs=1", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (url := server.stdout.readline().strip()):
                sys.exit("the server did not start")
            http = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(
                base_url=f"{url}/v1", api_key="none", timeout=3600, http_client=http
            )
        finally:
            server.terminate()


def common_fields() -> dict[str, Any]:
    fields = {"model": MODEL.value, "temperature": 0, "max_tokens": BUDGET.value + ANSWER_TOKENS}
    return fields | {"extra_body": {"thinking_token_budget": BUDGET.value}}


def shown(message: Any) -> Any:
    print(
        json.dumps(message.to_dict(exclude_none=True, warnings=False), ensure_ascii=False),
        flush=True,
    )
    return message


def tool_loop(client: openai.OpenAI) -> bool:
    """Streamed. Whether the model thought, called the tool, and answered with its result."""
    messages: list[Any] = [SYSTEM, {"role": "user", "content": "How warm is it in Oslo now?"}]
    tools, replies = [openai.pydantic_function_tool(GetTemperature, name="get_temperature")], []
    for _ in range(MOST_TURNS):
        with client.chat.completions.stream(messages=messages, tools=tools, **common_fields()) as x:
            reply = shown(x.get_final_completion().choices[0].message)
        replies.append(reply)
        messages.append(reply)
        for call in reply.tool_calls or ():
            result = json.dumps({"celsius": CELSIUS.get(call.function.parsed_arguments.city)})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not reply.tool_calls:
            break
    first, last = replies[0], replies[-1]
    has_thought = getattr(first, "reasoning", None)
    return bool(has_thought and first.tool_calls and str(CELSIUS["Oslo"]) in (last.content or ""))


def json_after_thinking(client: openai.OpenAI) -> bool:
    question = "What is the capital of Peru? Give the city and the country in JSON."
    messages: list[Any] = [SYSTEM, {"role": "user", "content": question}]
    done = client.chat.completions.parse(
        messages=messages, response_format=Capital, **common_fields()
    )
    reply = shown(done.choices[0].message)
    return bool(getattr(reply, "reasoning", None)) and reply.parsed.city == "Lima"


def main(argv: list[str]) -> None:
    with served(argv[1:]) as client:
        passed = {"tool loop": tool_loop(client), "JSON": json_after_thinking(client)}
    print(passed)
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    app.run(main)
