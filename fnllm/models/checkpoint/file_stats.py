"""Notices that a checkpoint or an adapter was saved over while it was being read."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from fnllm.errors import InputError
from fnllm.models.checkpoint import atomic, hub

T = TypeVar("T")
FileStats = dict[str, tuple[int, ...]]

ATTEMPTS = 3


class ChangedError(InputError):
    """What was read may be partly of one save and partly of another."""


def of_model(folder: Path) -> FileStats:
    shards: list[str] = []
    with contextlib.suppress(InputError):  # The reader reports a bad index.
        shards = hub.weight_files(folder)
    return _stat_files(folder, [hub.CONFIG, hub.INDEX, *shards, *hub.settings_in(folder)])


def of_adapter(folder: Path) -> FileStats:
    return _stat_files(folder, [hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS, *hub.settings_in(folder)])


@contextlib.contextmanager
def unchanged(folder: Path, stat_files: Callable[[Path], FileStats] = of_model) -> Iterator[None]:
    """Raises `ChangedError` if the files change meanwhile, in place of any error that caused."""
    atomic.recover(folder)
    before = stat_files(folder)
    changed = ChangedError(f"{folder} changed while it was being read; try again once it is saved")
    try:
        yield
    except Exception as error:
        if stat_files(folder) != before:
            raise changed from error
        raise
    if stat_files(folder) != before:
        raise changed


def read_unchanged(
    folder: Path, stat_files: Callable[[Path], FileStats], read: Callable[[], T]
) -> T:
    """The result of `read`, which starts again if the files change meanwhile."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(ChangedError), unchanged(folder, stat_files):
            return read()
    with unchanged(folder, stat_files):
        return read()


def _stat_files(folder: Path, names: list[str]) -> FileStats:
    stats: FileStats = {}
    for name in names:
        with contextlib.suppress(OSError):
            stat = (folder / name).stat()
            stats[name] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stats
