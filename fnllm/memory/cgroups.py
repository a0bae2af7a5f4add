"""What a container's memory limits leave this process, from Linux's control groups."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class CgroupFiles(NamedTuple):
    """The files, and the entries of `memory.stat`, in one version of control groups."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


# Past `memory.high` a process is not killed, but with nothing to reclaim it all but stops.
V2 = CgroupFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
V1 = CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def available(root: Path = Path("/")) -> int | None:
    """The least that any group around this process has left, or None if none shows a limit."""
    return min((x for group in _groups(root) for x in _left(*group)), default=None)


def _groups(root: Path) -> Iterator[tuple[Path, CgroupFiles]]:
    """The folders of this process's groups, and of the ancestors that it can see."""
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)$", _text(root / "proc/self/cgroup"), re.M)
    paths = {name: path for names, path in memberships for name in names.split(",")}
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, point, kind, flags in re.findall(mount, _text(root / "proc/self/mountinfo"), re.M):
        controller, names = ("", V2) if kind == "cgroup2" else ("memory", V1)
        if controller in paths and (names is V2 or controller in flags.split(",")):
            inner = _within(PurePosixPath(paths[controller]), _unescape(top))
            for folder in inner, *inner.parents:
                yield root / _unescape(point).lstrip("/") / folder, names


def _within(group: PurePosixPath, top: str) -> PurePosixPath:
    """A container's mount may start at its own group, which /proc still names in full."""
    inside = group.is_relative_to(top) and ".." not in group.parts
    return group.relative_to(top) if inside else PurePosixPath()


def _left(folder: Path, names: CgroupFiles) -> list[int]:
    entries = re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.M)
    stat = {name: int(value) for name, value in entries}
    cache = sum(stat.get(name, 0) for name in names.reclaimable)
    used = max((_number(folder / names.usage) or 0) - cache, 0)
    # Version 1 also reports the tightest limit among ancestors, those out of sight included.
    limits = *(_number(folder / x) for x in names.limits), stat.get("hierarchical_memory_limit")
    return [max(limit - used, 0) for limit in limits if limit is not None]


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None  # No limit is written "max".


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:  # Not Linux, or a group without the memory controller.
        return ""


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
