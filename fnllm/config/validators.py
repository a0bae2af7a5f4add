"""The forms that the Engine's options take: ratios, dates, addresses and plugins."""

import contextlib
import datetime
import functools
import math
import numbers
import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.validation import Check, JsonObject, integer, is_number, literal, show

_HOST = r"[\w.-]{1,253}"
_ADDRESS = re.compile(_HOST + r":([0-9]{1,5})")
LOOPBACK = "127.0.0.1"
MOST_WORKERS = 64
LONGEST_SALT = 1024


def check_ratio(name: str, value: Any, pools: int | None = None) -> tuple[float, ...]:
    """Each pool's share of the arena, as a sequence or text such as `4,1`, scaled to sum 1."""
    shares = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(shares, str):
        with contextlib.suppress(ValueError):
            shares = [float(x) for x in shares.split(",")]
    shares = shares if isinstance(shares, list | tuple) else [shares]
    total = math.nan
    if all(is_number(x) and x >= 0 for x in shares):
        with contextlib.suppress(OverflowError):
            total = math.fsum(shares)
    if not 0 < total < math.inf:
        forms = "finite numbers that are not negative and have a positive sum, such as 0.8,0.2"
        raise InputError(f"{name} must be {forms}, not {show(value)}")
    if pools not in (None, len(shares)):
        raise InputError(f"{name} must have one number per pool, {pools} here, not {len(shares)}")
    return tuple(float(x) / total for x in shares)


def _path(forms: str, name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be {forms}, not {show(value)}")
    return os.fspath(value)


model_name = functools.partial(_path, "a Hub name or a folder")
folder = functools.partial(_path, "a folder's path")
template = functools.partial(_path, "a template or its file's path")


def date(name: str, value: Any) -> str:
    """Accepts a date, or text such as `2025-01-31`. An empty one means that none is set."""
    with contextlib.suppress(TypeError, ValueError):
        day = value if isinstance(value, datetime.date) else datetime.date.fromisoformat(value)
        return day.isoformat()[:10]
    if value != "":
        raise InputError(f"{name} must be a date such as 2025-01-31, not {show(value)}")
    return ""


def salt(value: object) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"cache_salt must be a string, not {show(value)}")
    if len(value := value or "") > LONGEST_SALT:
        raise InputError(f"cache_salt has {len(value)} characters; the limit is {LONGEST_SALT}")
    return value


def assignments(text: str) -> JsonObject:
    """Reads `name=value,name=value`."""
    pairs = [x.partition("=")[::2] for x in text.split(",")]
    read = {name.strip().replace("-", "_"): literal(value.strip()) for name, value in pairs}
    if len(read) < len(pairs):
        raise InputError(f"{show(text)} sets an option twice")
    return read


def workers(name: str, value: object) -> int | tuple[str, ...]:
    """Accepts how many to start, or addresses: a sequence of them, or text such as `a:1,b:2`."""
    if isinstance(value, numbers.Integral):
        return integer(0, MOST_WORKERS)(name, value)
    listed = value.split(",") if isinstance(value, str) else value
    if isinstance(listed, list | tuple) and 0 < len(listed) <= MOST_WORKERS:
        matches = [_ADDRESS.fullmatch(x.strip()) if isinstance(x, str) else None for x in listed]
        if all(x and 0 < int(x[1]) < 2**16 for x in matches):
            return tuple(dict.fromkeys(x.strip() for x in listed))
    forms = f"a number to start, or up to {MOST_WORKERS} addresses such as {LOOPBACK}:5555"
    raise InputError(f"{name} must be {forms}, not {show(value)}")


def host(name: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(_HOST, value):
        raise InputError(f"{name} must be a host's name or IPv4 address, not {show(value)}")
    return value


def imported(check: Check) -> Check:
    """Also accepts the `module:name` of a value."""

    def check_imported(name: str, value: object) -> object:
        if isinstance(value, str):
            with error_context(f"cannot load {name} {show(value)}"):
                value = pkgutil.resolve_name(value)
        return check(name, value)

    return check_imported


def function(name: str, value: object) -> object:
    if not callable(value):
        raise InputError(f"{name} must be a function, or its module:name, not {show(value)}")
    return value


def plugin(kind: type, built_in: Mapping[str, object]) -> Check:
    """Accepts an instance, a built-in's name, or the `module:name` of an instance or factory."""

    def check(name: str, value: object) -> object:
        resolved = built_in.get(value, value) if isinstance(value, str) else value
        if isinstance(resolved, str) and ":" in resolved:
            with error_context(f"cannot load {name} {show(value)}"):
                resolved = pkgutil.resolve_name(resolved)
                resolved = resolved() if callable(resolved) else resolved
        if not isinstance(resolved, kind):
            forms = f"{', '.join(built_in)}, a fnllm.{kind.__name__} or the module:name of one"
            raise InputError(f"{name} must be {forms}, not {show(value)}")
        return resolved

    return check
