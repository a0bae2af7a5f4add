"""usage: fnllm generate --model M --prompt TEXT [--chat] [--json]
       fnllm generate --model M --input FILE --output FILE

The input is JSON Lines, a JSON array or Parquet, and may be gzipped. A row has `prompt`,
`prompt_token_ids` or `messages`, and may have an `id` and an `adapter` or any sampling field, which
beats the flag of that name. Other columns come back under `metadata`. Rows in OpenAI's batch form
get its output form. Results are appended as they finish; run the same command again to resume.
"""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from fnllm.cli import option_flags, processes
from fnllm.cli.batch import rows
from fnllm.cli.batch.forms import Form
from fnllm.cli.batch.resuming import FormatOneChecker
from fnllm.cli.processes import ProcessOptions
from fnllm.config import options
from fnllm.engine import followers
from fnllm.engine.core_client import IDLE_WAIT_SECONDS
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.inputs import lora_registry
from fnllm.replicas.options import ReplicaOptions
from fnllm.runtime.multihost import MultiHost, SingleHost
from fnllm.sampling.params import MAX_CHOICES, SamplingParams
from fnllm.validation import JsonObject

DEFAULT_SLOTS = 4  # The most for adapters, unless --max_loras says.


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder of safetensors.", values)
    flags.DEFINE_string("prompt", None, "The text to complete.", values)
    flags.DEFINE_bool("chat", False, "Send each text prompt as a user's message.", values)
    flags.DEFINE_bool("json", False, "Print JSON: completions, or a file's counts.", values)
    flags.DEFINE_string("adapter", None, "A PEFT LoRA folder, for rows that name none.", values)
    flags.DEFINE_string("input", None, "A file of requests: JSON Lines, JSON or Parquet.", values)
    flags.DEFINE_string("output", None, "The JSON Lines file for their results.", values)
    flags.DEFINE_string("tool_call_parser", None, "As for serve, in OpenAI's batch form.", values)
    option_flags.define(values, SamplingParams)
    option_flags.define(values, ProcessOptions)
    option_flags.define(values, options.EngineOptions)
    option_flags.define(values, ReplicaOptions)


def run(values: flags.FlagValues) -> int:
    if values.model is None:
        raise InputError("--model is required")
    given = [values.prompt is not None, values.input is not None, values.output is not None]
    if given not in ([True, False, False], [False, True, True]):
        raise InputError("give either --prompt, or both --input and --output")
    sampling = option_flags.read(values, SamplingParams)
    engine_options = option_flags.read(values, options.EngineOptions)
    params = SamplingParams(**sampling)
    if values.prompt is not None and params.n == 1:
        # A lone sequence never uses the host tier, which is half of the scheduler to compile.
        engine_options.setdefault("host_cache_bytes", 0)
    replicas = ReplicaOptions(**option_flags.read(values, ReplicaOptions)).given()
    group = ProcessOptions(**option_flags.read(values, ProcessOptions))
    with processes.joined(group, {"max_loras": 1} | engine_options | replicas) as hosts:
        if not group.process_id:
            return _generate(values, sampling, engine_options, replicas, hosts)
        followers.follow(Engine(values.model, **hosts.gather(None)[0] | engine_options))
        return 0


def _generate(
    values: flags.FlagValues,
    sampling: JsonObject,
    engine_options: JsonObject,
    replicas: JsonObject,
    hosts: SingleHost,
) -> int:
    if values.adapter is not None:
        lora_registry.find(values.adapter)
    params, parsed = SamplingParams(**sampling), options.parse({"max_loras": 1} | engine_options)

    @contextlib.contextmanager
    def start(adapters_named: int, date: str = "") -> Iterator[Engine]:
        slots = min(max(adapters_named, values.adapter is not None), DEFAULT_SLOTS)
        from_files: JsonObject = {"max_loras": int(slots)}
        if not parsed.skip_tokenizer_init:
            from_files["chat_template_date"] = date
        hosts.gather(from_files)  # Other processes read neither the input nor the output.
        with Engine(values.model, **from_files | engine_options | replicas) as engine:
            if isinstance(hosts, MultiHost):
                followers.lead(engine)
            print(f"fnllm: running the {engine.kernels} kernels", file=sys.stderr)
            yield engine
        if parsed.shadow is not None:
            print(engine.shadow_report, file=sys.stderr)

    if values.prompt is not None:
        _require_no_parser(values)
        with start(0) as engine:
            prompt = rows.as_prompt(values.prompt, values.chat)
            engine.submit(prompt, params, adapter=values.adapter)
            return _print(engine, params, values.json)
    from fnllm.cli.batch import batch_runner  # A lone prompt needs none of the server's code.

    format_one = FormatOneChecker(values.model, parsed)
    files = Path(values.input), Path(values.output)
    with asyncio.Runner() as loop:
        choose_form = functools.partial(_form, values, sampling, loop)
        counts = batch_runner.run(start, choose_form, *files, format_one)
    summary = ", ".join(f"{number} {name}" for name, number in counts.items())
    print(rows.dumps(counts) if values.json else summary)
    return 1 if counts["failed"] else 0


def _form(
    values: flags.FlagValues, sampling: JsonObject, loop: asyncio.Runner, first_row: JsonObject
) -> Form[Any]:
    from fnllm.cli.batch import openai_rows
    from fnllm.server.options import ServerOptions

    if not openai_rows.is_openai(first_row):
        _require_no_parser(values)
        return rows.RowForm(sampling, values.chat, values.adapter)
    if values.chat:
        raise InputError("--chat has no effect in OpenAI's batch form, where url decides")
    given = {"served_model_name": values.model, "tool_call_parser": values.tool_call_parser}
    serving = ServerOptions(**given, max_choices=MAX_CHOICES)
    return openai_rows.OpenAiForm(sampling, values.adapter, serving, loop)


def _require_no_parser(values: flags.FlagValues) -> None:
    if values.tool_call_parser is not None:
        raise InputError("--tool_call_parser has no effect, except in OpenAI's batch form")


def _print(engine: Engine, params: SamplingParams, as_json: bool) -> int:
    """Streams a single text as it comes. Several, or JSON, are printed in order at the end."""
    streams = params.n == 1 and not as_json
    completions = []
    while engine.busy:
        for update in engine.step(IDLE_WAIT_SECONDS):
            if streams:
                print(update.text, end="", flush=True)
            if update.completion:
                completions.append(update.completion)
    for x in sorted(completions, key=lambda x: x.index):
        print(rows.dumps(rows.result(x)) if as_json else "" if streams else f"[{x.index}] {x.text}")
    errors = {x.stop_reason for x in completions if x.finish_reason == "error"}
    for error in errors:
        print(f"fnllm: {error}", file=sys.stderr)
    return 1 if errors else 0
