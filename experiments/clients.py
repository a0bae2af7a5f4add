"""Runs Inspect AI, LiteLLM, LangChain and guidellm, unchanged, against a local `fnllm serve`.

pip install absl-py inspect-ai openai litellm langchain-openai guidellm
python -m experiments.clients --model HuggingFaceTB/SmolLM2-135M-Instruct

The clients may have an environment of their own, with --server_python naming fnllm's. They are set
to send no telemetry and to fetch nothing. Each must report a prompt past the context.
"""

import contextlib
import http.client
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic
from absl import app, flags, logging

MODEL = flags.DEFINE_string("model", None, "A Hub name or a folder, with a chat template.")
SERVER_PYTHON = flags.DEFINE_string("server_python", sys.executable, "One that has fnllm.")
ONLY = flags.DEFINE_list("only", None, "Names of clients; unset, all.")
RECORD = flags.DEFINE_string("record", None, "A JSON Lines file for the requests that they send.")

CONTEXT, KEY = 512, "sk-local"
QUESTION, TOO_LONG = "What is the capital of France?", "word " * (CONTEXT + 100)
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "WARNING",
}
# Small models' own templates have no tools. This is ChatML with Qwen's format of calls.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls | default([]) %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Place(pydantic.BaseModel, extra="forbid"):
    """Gives the weather in a city."""

    city: Literal["Paris", "Lima"]


class Server(NamedTuple):
    url: str
    model: str
    has_tools: bool


Checks = Iterator[tuple[str, object]]  # What was tried, and a value that is true if it held.


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def raises(kind: type[Exception], fn: Callable[[], object]) -> bool:
    try:
        fn()
    except kind:
        return True
    return False


def inspect_ai(server: Server) -> Checks:
    import inspect_ai
    from inspect_ai import dataset, model, scorer, solver, tool, util

    @tool.tool
    def weather() -> tool.Tool:
        async def execute(city: Literal["Paris", "Lima"]) -> str:
            """Gives the weather in a city.

            Args:
              city: Its name.
            """
            return f"It rains in {city}."

        return execute

    def sample(name: str, text: str, *steps: Any, stream: bool = False, **config: Any) -> Any:
        task = inspect_ai.Task(
            [dataset.Sample(text, target="Paris")],
            solver=[*steps, solver.generate()],
            scorer=scorer.includes(),
            message_limit=4,
            config=model.GenerateConfig(max_tokens=48, temperature=0, max_retries=0, **config),
        )
        with tempfile.TemporaryDirectory() as folder:
            place = {"base_url": f"{server.url}/v1", "api_key": KEY}
            place |= {"stream": True} if stream else {}
            place |= {"responses_api": False} if name.startswith("openai/") else {}
            chosen = model.get_model(name, memoize=False, **place)
            [log] = inspect_ai.eval(task, chosen, log_dir=folder, display="none")
            if log.status != "success":
                raise RuntimeError(log.error.message)
            return log.samples[0]

    for provider in "openai-api/local", "vllm", "openai":
        name = f"{provider}/{server.model}"
        if server.has_tools:
            forced = solver.use_tools(weather(), tool_choice=tool.ToolFunction("weather"))
            roles = [x.role for x in sample(name, QUESTION, forced).messages]
            yield (
                f"{provider}: a tool loop",
                roles[:4] == ["user", "assistant", "tool", "assistant"],
            )
            continue
        for stream in [False] if provider == "openai" else [False, True]:  # It has no such option.
            how = f"{provider}{', streamed' * stream}"
            yield f"{how}: a task", sample(name, QUESTION, stream=stream).output.completion
            stop_reason = sample(name, TOO_LONG, stream=stream).output.stop_reason
            yield f"{how}: overflow is model_length", stop_reason == "model_length"
        options = {"seed": 1, "top_k": 5, "stop_seqs": ["\n\n"], "num_choices": 2}
        output = sample(name, QUESTION, logprobs=True, top_logprobs=2, **options).output
        yield f"{provider}: logprobs", len(output.choices[1].logprobs.content[0].top_logprobs) == 2
        schema = model.ResponseSchema(name="place", json_schema=util.json_schema(Place))
        text = sample(name, QUESTION, response_schema=schema).output.completion
        yield f"{provider}: a schema", Place.model_validate_json(text)


def litellm(server: Server) -> Checks:
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    overflow = litellm.ContextWindowExceededError
    for provider in "openai", "hosted_vllm":
        place = {"model": f"{provider}/{server.model}", "api_base": f"{server.url}/v1"}
        yield from _litellm(litellm, overflow, provider, place | {"api_key": KEY}, server.has_tools)


def _litellm(litellm: Any, overflow: Any, name: str, place: Any, has_tools: bool) -> Checks:
    def chat(messages: list[Any], **fields: Any) -> Any:
        return litellm.completion(
            messages=messages, max_tokens=48, temperature=0, **place, **fields
        )

    def complete(prompt: str) -> Any:
        return litellm.text_completion(prompt=prompt, max_tokens=8, **place)

    def embed(text: str) -> Any:
        return litellm.embedding(input=[text], **place)

    def streamed(text: str) -> str:
        chunks = chat(user(text), stream=True, stream_options={"include_usage": True})
        return "".join(x.choices[0].delta.content or "" for x in chunks if x.choices)

    if has_tools:
        function = {"name": "weather", "parameters": Place.model_json_schema()}
        tools = {"tools": [{"type": "function", "function": function}]}
        choice = {"type": "function", "function": {"name": "weather"}}
        message = chat(user(QUESTION), tool_choice=choice, **tools).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It rains."}
        yield f"{name}: a tool loop", chat([*user(QUESTION), message, result], **tools).choices
        return
    message = chat(user(QUESTION)).choices[0].message
    yield f"{name}: a stream has the whole reply's text", streamed(QUESTION) == message.content
    for form, earlier in ("an object", message), ("a dict", message.model_dump()):
        reply = chat([*user(QUESTION), earlier, *user("And of Peru?")], user="me", seed=1)
        yield f"{name}: a reply sent back as {form}", reply.choices[0].message.content
    text = chat(user(QUESTION), response_format=Place).choices[0].message.content
    yield f"{name}: a schema", Place.model_validate_json(text)
    yield f"{name}: a completion", complete(QUESTION).usage.completion_tokens
    yield f"{name}: an embedding", embed(QUESTION).data[0]["embedding"]
    calls = {"chat": lambda x: chat(user(x)), "stream": streamed, "text": complete, "embed": embed}
    for kind, call in calls.items():
        held = raises(overflow, lambda call=call: call(TOO_LONG))
        yield f"{name}: overflow in {kind} is ContextWindowExceededError", held


def langchain(server: Server) -> Checks:
    import langchain_openai
    from langchain_core import exceptions, messages

    place: Any = {"model": server.model, "base_url": f"{server.url}/v1", "api_key": KEY}
    chat = langchain_openai.ChatOpenAI(max_tokens=48, temperature=0, stream_usage=True, **place)
    if server.has_tools:
        reply = chat.bind_tools([Place], tool_choice="Place").invoke(QUESTION)
        result = messages.ToolMessage("It rains.", tool_call_id=reply.tool_calls[0]["id"])
        yield "a tool loop", chat.bind_tools([Place]).invoke([*user(QUESTION), reply, result])
        calling = chat.with_structured_output(Place, method="function_calling")
        yield "a schema as a tool", isinstance(calling.invoke(QUESTION), Place)
        return
    reply, streamed = chat.invoke(QUESTION), "".join(x.text for x in chat.stream(QUESTION))
    yield "a stream has the whole reply's text", streamed == reply.text
    yield "a reply sent back", chat.invoke([*user(QUESTION), reply, *user("And of Peru?")]).text
    yield "a schema", isinstance(chat.with_structured_output(Place).invoke(QUESTION), Place)
    yield "a completion", langchain_openai.OpenAI(max_tokens=8, seed=1, **place).invoke("It is")
    # By default it sends the token ids of OpenAI's own tokenizer.
    embeddings = langchain_openai.OpenAIEmbeddings(check_embedding_ctx_length=False, **place)
    yield "an embedding", embeddings.embed_query(QUESTION)
    for kind, call in ("chat", chat.invoke), ("stream", lambda x: list(chat.stream(x))):
        held = raises(exceptions.ContextOverflowError, lambda call=call: call(TOO_LONG))
        yield f"overflow in {kind} is ContextOverflowError", held


def guidellm(server: Server) -> Checks:
    """It reads no error's body, so all that it can report of an overflow is the status."""

    def run(route: str, prompt_tokens: int) -> dict[str, list[Any]]:
        with tempfile.TemporaryDirectory() as folder:
            options = {
                "backend": f"kind=openai_http,target={server.url},request_format={route}",
                "profile": "kind=concurrent,streams=2",
                "constraint": "kind=max_requests,count=2",
                "data": f"kind=synthetic_text,prompt_tokens={prompt_tokens},output_tokens=16",
                "output": f"kind=json,path={folder}/report.json",
            }
            command = [sys.executable, "-m", "guidellm", "run", "--disable-console"]
            subprocess.run([*command, *(f"--{k}={x}" for k, x in options.items())], check=True)
            return json.loads(Path(folder, "report.json").read_text())["benchmarks"][0]["requests"]

    for route in () if server.has_tools else ("/v1/chat/completions", "/v1/completions"):
        lengths = [x["output_tokens"] for x in run(route, 32)["successful"]]
        yield f"{route}: a benchmark", lengths == [16, 16]
        errors = [x["info"]["error"] for x in run(route, CONTEXT + 100)["errored"]]
        yield f"{route}: overflow is an error 400", errors and all("400" in x for x in errors)


CLIENTS = {x.__name__: x for x in (inspect_ai, litellm, langchain, guidellm)}


@contextlib.contextmanager
def serving(has_tools: bool, variables: dict[str, str]) -> Iterator[Server]:
    command = [SERVER_PYTHON.value, "-m", "fnllm", "serve", f"--model={MODEL.value}", "--port=0"]
    command += [f"--max_model_len={CONTEXT}", "--kv_cache_memory_bytes=1GiB"]
    name = MODEL.value + "-tools" * has_tools  # Inspect AI keeps one address for each name.
    command += [f"--served_model_name={name}"]
    command += [f"--chat_template={TOOL_TEMPLATE}", "--tool_call_parser=qwen"] * has_tools
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as child:
        try:
            if not (url := child.stdout.readline().strip()):
                raise RuntimeError("the server did not start")
            yield Server(url, name, has_tools)
        finally:
            child.terminate()


@contextlib.contextmanager
def recording(server: Server, client: str, rows: list[str]) -> Iterator[Server]:
    """A proxy that keeps each request, and the status and the error code that it got."""
    place = urllib.parse.urlsplit(server.url)

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection(place.netloc)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                reply = response.read()
            row = {"client": client, "method": self.command, "path": self.path}
            row["error"] = None if response.status == 200 else json.loads(reply)["error"]["code"]
            row |= {"status": response.status, "body": json.loads(body or "null")}
            rows.append(json.dumps(row))
            self.send_response_only(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = forward

    with http.server.ThreadingHTTPServer((place.hostname, 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield server._replace(url="http://{}:{}".format(*proxy.server_address))
        finally:
            proxy.shutdown()


def passes(name: str, server: Server) -> bool:
    results = []
    try:
        for what, held in CLIENTS[name](server):
            print(f"{'ok' if held else 'FAILED':6} {name}: {what}", flush=True)
            results.append(held)
    except Exception:
        logging.exception("FAILED %s", name)
        return False
    return all(results)


def main(_: list[str]) -> int:
    if unknown := set(ONLY.value or ()) - CLIENTS.keys():
        raise app.UsageError(f"--only takes {', '.join(CLIENTS)}, not {', '.join(unknown)}")
    variables, results, rows = dict(os.environ), [], []  # The server may download the model.
    os.environ.update(OFFLINE)
    logging.set_verbosity(logging.WARNING)
    for has_tools in False, True:
        with serving(has_tools, variables) as server:
            for name in ONLY.value or CLIENTS:
                direct = contextlib.nullcontext(server)
                with recording(server, name, rows) if RECORD.value else direct as reached:
                    results.append(passes(name, reached))
    if RECORD.value:
        Path(RECORD.value).write_text("".join(f"{x}\n" for x in dict.fromkeys(rows)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    flags.mark_flag_as_required("model")
    app.run(main)
