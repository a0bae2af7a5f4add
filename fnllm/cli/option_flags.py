"""Flags from the classes that declare options."""

import itertools
import re
import textwrap
from collections.abc import Container, Iterator

from absl import flags

from fnllm.config.options import ALIASES
from fnllm.option_models import check_of, declared
from fnllm.validation import JsonObject, boolean, literal

_TEXT = "stop", "api_key"  # Lists of strings that are not read as JSON.
_COMMA_SEPARATED = "snapshot_offsets_from_start", "snapshot_offsets_from_end"


class _Pair(flags.MultiFlag):
    """A flag that is followed by two values."""


def define_pair(values: flags.FlagValues, name: str, help: str) -> None:
    flag = _Pair(flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, help)
    flag.help = help  # Without absl's advice to repeat it.
    flags.DEFINE_flag(flag, values)


def define(
    values: flags.FlagValues,
    options: type,
    only: Container[str] | None = None,
    defaults: bool = True,
) -> None:
    """Flags default to None, which those classes take for their own default."""
    for name, field in declared(options).items():
        if only is not None and name not in only:
            continue
        default = f" Default: {field.default}." if field.default and defaults else ""
        help = f"{field.description}{default}"
        if check_of(field).check is boolean:
            flags.DEFINE_bool(name, None, help, values)
        elif field.default == () and name not in _COMMA_SEPARATED:
            flags.DEFINE_multi_string(name, None, f"{help} Repeat it for several.", values)
        else:
            flags.DEFINE_string(name, None, help, values)
    for alias, name in ALIASES.items():
        if name in values and alias not in values:
            flags.DEFINE_alias(alias, name, values)


def read(values: flags.FlagValues, options: type) -> JsonObject:
    """The options that were given. A value is JSON, unless its field takes it as text."""

    def value(name: str, given: object) -> object:
        if name in _TEXT or isinstance(declared(options)[name].default, str):
            return given
        if isinstance(given, list):
            return list(map(literal, given))
        return literal(given) if isinstance(given, str) else given

    given = {name: values[name].value for name in declared(options) if name in values}
    return {name: value(name, x) for name, x in given.items() if x is not None}


def parse(values: flags.FlagValues, arguments: list[str]) -> list[str]:
    """Sets the flags, and returns the other arguments.

    `--max-num-seqs` is `--max_num_seqs`, and `--no-overlap` is `--nooverlap`.
    """
    spelled, rest = [], iter(arguments)
    for argument in rest:
        if argument == "--":
            spelled += [argument, *rest]
        elif argument.startswith("--"):
            spelled += _spell(values, argument, rest)
        else:
            spelled.append(argument)
    return values(["fnllm", *spelled])[1:]


def _spell(values: flags.FlagValues, argument: str, rest: Iterator[str]) -> list[str]:
    name, equals, value = argument[2:].partition("=")
    name, given = re.sub("^no_", "no", name.replace("-", "_")), [value] if equals else []
    if name in values and not values[name].boolean:
        # Joined to its flag, a value such as `--help` or `--flagfile=x` stays text.
        given += itertools.islice(rest, 1 + isinstance(values[name], _Pair) - len(given))
    return [f"--{name}={value}" for value in given] or [f"--{name}"]


def describe(values: flags.FlagValues) -> str:
    def entry(name: str) -> str:
        help = textwrap.indent(textwrap.fill(values[name].help, 94), " " * 6)
        return f"  --{'[no]' * values[name].boolean}{name}\n{help}"

    return "\n".join(entry(name) for name in values if name == values[name].name)
