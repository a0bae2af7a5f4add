"""Reads a workload from a trace or from a description."""

import os
from pathlib import Path

from fnllm.errors import InputError
from fnllm.tools.workloads import synthetic, trace_readers
from fnllm.tools.workloads.workload import Workload


def read(source: str | os.PathLike[str]) -> Workload:
    """A Mooncake trace (.jsonl, .json), an Azure trace (.csv), or `synthetic:...`."""
    name = os.fspath(source)
    scheme, _, description = name.partition(":")
    try:
        if scheme.strip().lower() == synthetic.SCHEME:
            return synthetic.make(description)
        if Path(name).suffix.lower() in trace_readers.SUFFIXES:
            return trace_readers.read(Path(name))
        raise InputError(
            "a workload is a Mooncake trace (.jsonl), an Azure trace (.csv) "
            f"or text such as {synthetic.EXAMPLE}"
        )
    except InputError as error:
        raise InputError(" ".join(f"{name or repr(name)}: {error}".splitlines())) from error
