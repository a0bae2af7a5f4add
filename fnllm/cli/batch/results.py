"""A batch's output file, which is also its record of what is done."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from fnllm import identity
from fnllm.cli.batch.forms import RowId
from fnllm.errors import InputError
from fnllm.validation import JsonObject

_START = b'{"line": '  # Of every row, so that a row that was cut short is recognised.


class StoredChoice(NamedTuple):
    """What resuming needs to know of a finished choice, or of a reply in OpenAI's form."""

    request_digest: str
    identity: identity.Identity | None  # None in a row of format 1.
    prompt_digest: str
    prompt_length: int
    output_length: int
    ended_by_length: bool = False  # It is read only for a row of format 1.


class ResultsFile:
    """Reads what an earlier run left, and changes nothing before `open`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: dict[RowId, dict[int, StoredChoice]] = {}  # By id and choice.
        self.identities: dict[str, identity.Identity] = {}  # Each that some row has, once.
        self.id_fields: set[str] = set()  # Which tell the forms of the finished rows apart.
        self._dropped: set[int] = set()  # Lines that hold an error, or were cut short.
        if path.is_file():
            with path.open("rb") as file:
                for line, text in enumerate(file, 1):
                    if text.strip() and not self._remember(line, text):
                        self._dropped.add(line)

    def open(self) -> BinaryIO:
        """Opens the file for appending, rid of the rows that will be tried again."""
        if self._dropped:
            self._rewrite()
        return self.path.open("ab")

    def require_in_place(self, file: BinaryIO) -> None:
        """Rows that go to a file without a name are lost."""
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(file.fileno()))):
            raise OSError(f"--output {self.path} was moved, replaced or deleted during the run")

    def _rewrite(self) -> None:
        path = self.path.resolve()
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            with open(copy := Path(folder, path.name), "wb") as new, path.open("rb") as old:
                new.writelines(x for line, x in enumerate(old, 1) if line not in self._dropped)
                new.flush()
                os.fsync(new.fileno())  # Or a crash could leave an empty file under the name.
            shutil.copymode(path, copy)
            copy.replace(path)

    def _remember(self, line: int, text: bytes) -> bool:
        """Whether the line is a finished choice."""
        ends = text.endswith(b"\n")
        if not ends and _START.startswith(text[: len(_START)]):
            return False
        try:
            row = json.loads(text)
            if row.keys() >= {"line", "id", "error"} and row["error"] is not None:
                return False
            id_field, index = ("custom_id", 0) if "response" in row else ("id", row["index"])
            stored = self._read(row)
            if ends:
                self.stored.setdefault(row[id_field], {})[index] = stored
                self.id_fields.add(id_field)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"exists, and its line {line} is not a result of fnllm"
            raise InputError(f"--output {self.path} {problem}; name a new file") from None
        return ends

    def _read(self, row: JsonObject) -> StoredChoice:
        digest, parts = row["request_digest"], row.get("identity")
        parts = parts and self.identities.setdefault(identity.digest(parts), {**parts})
        if "response" in row:
            prompt_length, output_length = row["longest_choice"]
            return StoredChoice(digest, parts, row["prompt_digest"], prompt_length, output_length)
        prompt, was_cut = row["prompt_token_ids"], row["finish_reason"] == "length"
        lengths = len(prompt), len(row["token_ids"])
        return StoredChoice(digest, parts, identity.digest(prompt), *lengths, was_cut)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Refuses a second writer. The lock ends with the process, however that ends."""
    if path.exists() and not path.is_file():  # A pipe or a device is no record.
        yield
        return
    real = path.resolve()
    try:
        lock = filelock.FileLock(real.with_name(f".{real.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        remedy = "wait for it to end, or name another file"
        raise InputError(f"another command is writing --output {path}; {remedy}") from None
    with lock:
        yield
