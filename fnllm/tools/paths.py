"""Refuses a place for results before the work that would make them."""

import os
from pathlib import Path

from fnllm.errors import InputError


def check_writable(name: str | os.PathLike[str], problem: str) -> None:
    path = Path(os.path.realpath(name))
    if os.path.isdir(path):
        raise InputError(f"{problem}: it is a folder")
    if not os.path.isdir(path.parent):
        raise InputError(f"{problem}: there is no folder {path.parent}")
    if not os.access(name if os.path.exists(name) else path.parent, os.W_OK):
        raise InputError(f"{problem}: permission denied")
