"""usage: fnllm prefill --model M [--transfer_host HOST] [--transfer_port PORT]

Computes prompts for other processes until it is interrupted. Once it listens it prints its address,
which they give as --prefill_workers. It trusts whoever can reach it.
"""

from absl import flags

from fnllm.cli import option_flags
from fnllm.config import options
from fnllm.disagg.prefill_worker import PrefillWorker
from fnllm.errors import InputError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("model", None, "A Hub name, or a folder of safetensors.", values)
    option_flags.define(values, options.PrefillOptions, only=options.names(options.PrefillOptions))


def run(values: flags.FlagValues) -> int:
    if values.model is None:
        raise InputError("--model is required")
    with PrefillWorker(values.model, **option_flags.read(values, options.PrefillOptions)) as worker:
        print(worker.address, flush=True)
        worker.wait()
    return 0
