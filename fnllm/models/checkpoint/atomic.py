"""Replaces several of a folder's files at once, whenever the process may be killed.

The folder itself cannot be renamed: it may be a mount point or the working directory, and it holds
other files. So each name briefly becomes a symbolic link through `current`, and one rename turns
`current` from the old files to the new. Any program sees one set or the other at every moment.

A file system without links gets the old files moved out and the new ones moved in. Its configs are
absent meanwhile, so nothing loads, and `recover` finishes or undoes what a killed process left.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

WORK, LOCK = ".fnllm-save", ".fnllm-save.lock"
_CONFIGS = "config.json", "adapter_config.json"


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[tuple[Path, set[str]]]:
    """An empty folder for the new files, and a set for the names of further files to remove.

    Writers take turns, and each clears up after a killed one.
    """
    folder = folder.resolve()
    new, removed = folder / WORK / "new", set[str]()
    with _locked(folder):
        _finish_or_undo(folder)
        try:
            new.mkdir(parents=True)
            yield new, removed
            present = {x for x in removed if (folder / x).exists()}
            _commit(folder, sorted(present.union(_files(new))))
        finally:
            _finish_or_undo(folder)


def recover(folder: Path) -> None:
    """Makes a folder whole if files were being moved. Only then does a reader wait, or write."""
    if any((folder / WORK / x).exists() for x in ("moved", "discarded")):
        with _locked(folder):
            _finish_or_undo(folder.resolve())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with filelock.FileLock(folder / LOCK):
        try:
            yield
        finally:  # filelock starts again if the file that it has locked was unlinked.
            (folder / LOCK).unlink(missing_ok=True)


def _commit(folder: Path, names: list[str]) -> None:
    work = folder / WORK
    for path in map(folder.joinpath, names):
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
        if path.parent.is_symlink():
            raise OSError(f"{path.parent} is a link, and the files behind it would change")
    _sync(map((work / "new").joinpath, _files(work / "new")))
    old = [x for x in names if (folder / x).exists()]
    try:
        _link_old(folder, old)
    except OSError:
        for name in sorted(old, key=lambda x: x not in _CONFIGS):
            _move(folder / name, work / "moved" / name)
        (work / "moved").mkdir(exist_ok=True)
        (work / "moved").replace(work / "discarded")
        return
    for name in names:  # A link to a file that is not there reads as no file.
        _replace_with_link(work, folder / name, _link_text(name))
    _replace_with_link(work, work / "current", "new")


def _link_old(folder: Path, names: list[str]) -> None:
    (linked := folder / WORK / "linked").mkdir()
    for name in names:
        (linked / name).parent.mkdir(exist_ok=True)
        if (folder / name).is_symlink():
            os.symlink((folder / name).resolve(), linked / name)
        else:
            os.link(folder / name, linked / name)
    os.symlink("linked", folder / WORK / "current")


def _finish_or_undo(folder: Path) -> None:
    """Leaves plain files: the new ones after a commit, or else the old. It can be run again."""
    if not (work := folder / WORK).exists():
        return
    names = sorted(
        {name for x in ("new", "linked", "moved") for name in _files(work / x)},
        key=lambda x: (x in _CONFIGS, x),
    )
    moved = work / ("new" if (work / "discarded").exists() else "moved")
    for name in names:
        path, current = folder / name, work / "current" / name
        if path.is_symlink() and os.readlink(path) == _link_text(name):
            current.replace(path) if os.path.lexists(current) else path.unlink()
        elif os.path.lexists(moved / name) and not path.exists():
            _move(moved / name, path)
    for parent in {(folder / x).parent for x in names} - {folder}:
        with contextlib.suppress(OSError):  # Unless it is empty.
            parent.rmdir()
    shutil.rmtree(work)


def _link_text(name: str) -> str:
    """Relative, so that the folder can be moved or copied."""
    return "../" * name.count("/") + f"{WORK}/current/{name}"


def _replace_with_link(work: Path, path: Path, text: str) -> None:
    os.symlink(text, work / "link")
    _move(work / "link", path)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _files(folder: Path) -> list[str]:
    return [x.relative_to(folder).as_posix() for x in folder.rglob("*") if not x.is_dir()]


def _sync(files: Iterable[Path]) -> None:
    """Or a power cut could keep the renames and lose the contents."""
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
