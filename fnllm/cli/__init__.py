"""The `fnllm` command. Exit status 0 is success, 1 a failed check or row, and 2 bad input."""

import logging
import os
import sys

from absl import flags

from fnllm.cli import (
    compare,
    generate,
    option_flags,
    plan,
    prefill,
    replay,
    report,
    serve,
    simulate,
    verify,
)
from fnllm.errors import InputError
from fnllm.fields import show

COMMANDS = {
    "generate": generate,
    "serve": serve,
    "prefill": prefill,
    "plan": plan,
    "verify": verify,
    "compare": compare,
    "replay": replay,
    "simulate": simulate,
    "report": report,
}


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        lines = (f"  {key:8}  {command.SUMMARY}" for key, command in COMMANDS.items())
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
    command, values = COMMANDS[name], flags.FlagValues()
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
        raise InputError(f"unexpected argument {show(given[len(wanted)])}; flags start with --")
    if len(given) < len(wanted):
        raise InputError(f"{wanted[len(given)]} is missing: fnllm {name} {' '.join(wanted)}")


def _quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
