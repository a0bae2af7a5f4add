"""Keeps the checkpoints that clients name inside the folder that the operator has allowed."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from fnllm.errors import InputError
from fnllm.models.checkpoint import atomic, hub
from fnllm.validation import show

_FILES = hub.CONFIG, hub.INDEX, hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS


def find(allowed: Path, name: str) -> Path:
    """The folder of that name, if it and all that would be read from it lie inside `allowed`.

    `allowed` has no links in it. The result is absolute, so no reader takes it for a Hub name.
    """
    folder = _inside(allowed, allowed / name)
    # One message for both causes, which would otherwise tell what exists outside.
    if folder is None or not folder.is_dir():
        raise InputError(f"{show(name)} is not a folder inside --allowed_weights_dir")

    def require_inside(paths: Iterable[Path]) -> None:
        if not all(_inside(allowed, x) for x in paths):
            raise InputError(f"{show(name)} has a file that is outside --allowed_weights_dir")

    # Finding a folder finishes an interrupted save, which moves files into it.
    work = folder / atomic.WORK
    require_inside([folder / atomic.LOCK, work, *work.rglob("*")])
    require_inside(folder.joinpath(*x.relative_to(work).parts[1:]) for x in work.rglob("*"))
    hub.find(folder)
    require_inside(folder / x for x in (*_FILES, *hub.settings_in(folder)))
    require_inside(folder / x for x in hub.weight_files(folder))  # The index may name any path.
    return folder


def _inside(allowed: Path, path: Path) -> Path | None:
    """Where the path leads, unless that is outside, or is a pipe or a device."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # A loop of links, or a bad name.
        real = path.resolve()
        if real.is_relative_to(allowed) and (real.is_file() or real.is_dir() or not real.exists()):
            return real
    return None
