"""usage: fnllm serve --model M [--host HOST] [--port PORT] [--api_key KEY]

Serves OpenAI's completions and chat APIs. Once it is ready it prints its URL. After SIGTERM or
Ctrl-C it lets the requests that it has finish. It needs the server extra.

For a model that spans hosts, run it on each with --coordinator_address, --num_processes and
--process_id. Process 0 serves, and the others follow it.
"""

import functools
import os

from absl import flags

from fnllm.cli import option_flags, processes
from fnllm.cli.processes import ProcessOptions
from fnllm.config import options
from fnllm.engine import followers
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.replicas.options import ReplicaOptions
from fnllm.server.options import ServerOptions


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder of safetensors.", values)
    flags.DEFINE_integer(
        "weight_version", 0, "The version that --model counts as.", flag_values=values
    )
    option_flags.define(values, ServerOptions)
    option_flags.define(values, ProcessOptions)
    option_flags.define(values, ReplicaOptions)
    with_text = set(options.names(options.EngineOptions)) - {"skip_tokenizer_init"}
    option_flags.define(values, options.EngineOptions, only=with_text)


def run(values: flags.FlagValues) -> int:
    if values.model is None:
        raise InputError("--model is required")
    defaults = {"served_model_name": values.model}
    if (keys := os.environ.get("FNLLM_API_KEY")) is not None:
        defaults["api_key"] = keys.split() or ""
    serving = ServerOptions(**defaults | option_flags.read(values, ServerOptions))
    given = option_flags.read(values, options.EngineOptions)
    given |= option_flags.read(values, ReplicaOptions)
    if serving.allowed_weights_dir and given.get("prefill_workers"):
        raise InputError("--prefill_workers take no updates, so give no --allowed_weights_dir")
    if any(x.read for x in (options.SizeOptions(hooks=given.get("hooks")).hooks or {}).values()):
        raise InputError("the server returns no output of a hook, so --hooks must all edit")
    start = functools.partial(Engine, values.model, weight_version=values.weight_version, **given)
    group = ProcessOptions(**option_flags.read(values, ProcessOptions))
    if group.process_id:
        with processes.joined(group, given):
            return processes.follow(start())
    try:
        from fnllm.server import launcher
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}: in a clone, pip install '.[server]'") from None
    # The port comes first, so that one in use is found before the model has been loaded.
    with launcher.listen(serving) as listener, processes.joined(group, given), start() as engine:
        if group.num_processes > 1:
            followers.lead(engine)
        if engine.sizing.readings.platform.warm_up if serving.warm_up is None else serving.warm_up:
            engine.warm_up()
        return 0 if launcher.serve(engine, listener, serving) else 1
