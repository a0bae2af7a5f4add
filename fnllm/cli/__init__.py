"""The `fnllm` command. Exit status 0 is success, 1 a failed check or row, and 2 bad input."""

import importlib
import logging
import os
import sys

from absl import flags

from fnllm.errors import InputError

# Each is a module of this package, which is imported only to run it.
COMMANDS = {
    "generate": "Complete one prompt, or a file of them.",
    "serve": "Serve an OpenAI-compatible API.",
    "prefill": "Run a prefill worker.",
    "plan": "Show how an Engine would size its memory.",
    "verify": "Check that a model's outputs are exact, on this machine or a server.",
    "compare": "Judge whether two saved runs differ by more than rounding.",
    "replay": "Check a trace's decisions, or explain one of its requests.",
    "simulate": "Predict what the scheduler does with a workload.",
    "report": "Draw a trace as an HTML page, and export it for Perfetto.",
}


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        lines = (f"  {key:8}  {summary}" for key, summary in COMMANDS.items())
        print("usage: fnllm COMMAND [--help] [FLAGS]\n", *lines, sep="\n")
        return 0
    try:
        if name not in COMMANDS:
            raise InputError(f"the first argument must be a command: {', '.join(COMMANDS)}")
        return _run(name, rest)
    except (InputError, flags.Error, OSError) as error:
        if isinstance(error, BrokenPipeError):
            # The reader has left, and Python would complain of that once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        print(f"fnllm: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("fnllm: interrupted", file=sys.stderr)
        return 130


def _run(name: str, arguments: list[str]) -> int:
    from fnllm.cli import option_flags  # It imports JAX, which `fnllm --help` does without.

    command, values = importlib.import_module(f"{__name__}.{name}"), flags.FlagValues()
    command.define(values)
    flags.DEFINE_bool("help", False, "Show this.", values, short_name="h")
    operands = option_flags.parse(values, arguments)
    if values.help:
        print(command.__doc__, option_flags.describe(values), sep="\n")
        return 0
    _check_operands(name, getattr(command, "OPERANDS", ()), operands)
    _quieten_libraries()
    sys.path.append("")  # So that `--policy module:name` finds a file in the working directory.
    return command.run(values, *operands)


def _check_operands(name: str, wanted: tuple[str, ...], given: list[str]) -> None:
    if len(given) > len(wanted):
        raise InputError(f"unexpected argument {given[len(wanted)]!r}; flags start with --")
    if len(given) < len(wanted):
        raise InputError(f"{wanted[len(given)]} is missing: fnllm {name} {' '.join(wanted)}")


def _quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
