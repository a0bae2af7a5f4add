"""Notices that a checkpoint or an adapter was saved over while it was being read."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from fnllm.errors import InputError
from fnllm.models.checkpoint import atomic, hub

T = TypeVar("T")
Stamps = dict[str, tuple[int, ...]]

ATTEMPTS = 3


class ChangedError(InputError):
    """What was read may be partly of one save and partly of another."""


def of_model(folder: Path) -> Stamps:
    shards: list[str] = []
    with contextlib.suppress(InputError):  # The reader reports a bad index.
        shards = hub.weight_files(folder)
    return _stamps(folder, [hub.CONFIG, hub.INDEX, *shards, *hub.settings_in(folder)])


def of_adapter(folder: Path) -> Stamps:
    return _stamps(folder, [hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS, *hub.settings_in(folder)])


@contextlib.contextmanager
def unchanged(folder: Path, stamps: Callable[[Path], Stamps] = of_model) -> Iterator[None]:
    """Raises `ChangedError` if the files change meanwhile, in place of any error that caused."""
    atomic.recover(folder)
    before = stamps(folder)
    changed = ChangedError(f"{folder} changed while it was being read; try again once it is saved")
    try:
        yield
    except Exception as error:
        if stamps(folder) != before:
            raise changed from error
        raise
    if stamps(folder) != before:
        raise changed


def read_unchanged(folder: Path, stamps: Callable[[Path], Stamps], read: Callable[[], T]) -> T:
    """The result of `read`, which starts again if the files change meanwhile."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(ChangedError), unchanged(folder, stamps):
            return read()
    with unchanged(folder, stamps):
        return read()


def _stamps(folder: Path, names: list[str]) -> Stamps:
    found: Stamps = {}
    for name in names:
        with contextlib.suppress(OSError):
            x = (folder / name).stat()
            found[name] = x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns
    return found
