"""Flags from the dataclasses that declare options."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Container, Iterator
from typing import Any

from absl import flags

from fnllm.config.options import ALIASES
from fnllm.fields import boolean, literal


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
    """Flags default to None, which the dataclasses take for their own default."""
    for field in dataclasses.fields(options):
        if only is not None and field.name not in only:
            continue
        default = field.default
        help = field.metadata["help"] + (f" Default: {default}." if default and defaults else "")
        if field.metadata["check"] is boolean:
            flags.DEFINE_bool(field.name, None, help, values)
        elif default == ():
            flags.DEFINE_multi_string(field.name, None, f"{help} Repeat it for several.", values)
        else:
            flags.DEFINE_string(field.name, None, help, values)
    for alias, name in ALIASES.items():
        if name in values and alias not in values:
            flags.DEFINE_alias(alias, name, values)


def read(values: flags.FlagValues, options: type) -> dict[str, Any]:
    """The options that were given. A value is JSON, unless its field takes it as text."""

    def value(field: dataclasses.Field, given: Any) -> Any:
        is_text = field.name in ("stop", "api_key") or isinstance(field.default, str)
        if isinstance(given, bool) or is_text:
            return given
        return [literal(x) for x in given] if isinstance(given, list) else literal(given)

    given = ((x, values[x.name].value) for x in dataclasses.fields(options) if x.name in values)
    return {field.name: value(field, text) for field, text in given if text is not None}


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
        help = textwrap.fill(
            values[name].help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
        return f"  --{'[no]' * values[name].boolean}{name}\n{help}"

    return "\n".join(entry(name) for name in values if name == values[name].name)
