"""A batch's output file, which is also its record of what is done."""

import collections
import json
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from fnllm.cli.rows import Request, RowId
from fnllm.errors import InputError
from fnllm.fields import show

_START = b'{"line": '  # Of every row written, so that the stump of one can be told from other text.


class Results:
    """Reads what an earlier run left, and changes nothing before `open`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._done: dict[RowId, set[int]] = collections.defaultdict(set)
        self._digests: dict[RowId, str] = {}
        self._dropped: set[int] = set()  # Lines that hold an error, or were cut short.
        if path.is_file():
            with path.open("rb") as file:
                for line, text in enumerate(file, 1):
                    if text.strip() and not self._remember(line, text):
                        self._dropped.add(line)

    def missing(self, request: Request) -> set[int]:
        """The indices of the request's choices that have no result yet."""
        return set(range(request.params.n)) - self._done.get(request.id, set())

    def check(self, request: Request) -> None:
        if self._digests.get(request.id, request.digest) != request.digest:
            other = f"a result for id {show(request.id)} from another prompt, model or options"
            raise InputError(f"--output {self._path} has {other}; name a new file, or delete it")

    def open(self) -> BinaryIO:
        """Opens the file for appending, rid of the rows that will be tried again."""
        if self._dropped:
            path = self._path.resolve()
            new = tempfile.NamedTemporaryFile(dir=path.parent, delete=False)  # noqa: SIM115
            with new, path.open("rb") as old:
                new.writelines(x for line, x in enumerate(old, 1) if line not in self._dropped)
            shutil.copymode(path, new.name)
            Path(new.name).replace(path)
        return self._path.open("ab")

    def _remember(self, line: int, text: bytes) -> bool:
        """Whether the line is a finished choice."""
        ends = text.endswith(b"\n")
        if not ends and _START.startswith(text[: len(_START)]):
            return False
        try:
            row = json.loads(text)
            if row.keys() >= {"line", "id", "error"}:
                return False
            id, digest, index = row["id"], row["request_digest"], row["index"]
            if ends:
                self._digests[id] = digest
                self._done[id].add(index)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"exists, and its line {line} is not a result of fnllm"
            raise InputError(f"--output {self._path} {problem}; name a new file") from None
        return ends
