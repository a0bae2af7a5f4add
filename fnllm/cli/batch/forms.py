"""What the runner needs of a form of batch file. There are two: fnllm's own, and OpenAI's."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from fnllm.cli.batch.records import Record
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.outputs import Update
from fnllm.validation import JsonObject, show

RowId = str | int


class BadRow(NamedTuple):
    line: int
    id: RowId | None
    error: str
    metadata: JsonObject | None = None


class BatchRequest(Protocol):
    @property
    def line(self) -> int: ...
    @property
    def id(self) -> RowId: ...
    @property
    def size(self) -> int: ...
    @property
    def adapter(self) -> str | None: ...

    @property
    def results(self) -> int:
        """How many rows of the output it gets."""

    def digest(self, computation: Identity, results: int) -> str:
        """Of the identity's parts and of all that was asked, had it asked for so many results."""


class Job(Protocol):
    """A request that has been submitted."""

    request_ids: Collection[Hashable]
    choices: int

    def take(self, update: Update) -> JsonObject | None:
        """A row of the output, if the update completes one. It raises if the request has failed."""


R = TypeVar("R", bound=BatchRequest)


class Form(Protocol[R]):
    id_field: ClassVar[str]

    def read(self, records: Iterable[Record]) -> Iterator[R | BadRow]: ...

    def start(self, engine: Engine) -> None:
        """It comes before the methods below."""

    def prompt_digest(self, request: R, adapter: LoraRequest | None) -> str:
        """Of its tokens."""

    def submit(
        self, request: R, missing: Collection[int], adapter: LoraRequest | None, parts: Identity
    ) -> Job:
        """`missing` are the results that the output lacks, and `parts` the request's identity."""

    def failure(self, row: R | BadRow, error: Exception) -> JsonObject:
        """The row of the output for a request that failed."""


def row_id(value: object, name: str = "id") -> RowId:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"{name} must be a string or an integer, not {show(value)}")
    return value


def claim(taken: dict[RowId, int], id: RowId, line: int, name: str = "id") -> None:
    if taken.setdefault(id, line) != line:
        raise InputError(f"{name} {show(id)} is also that of line {taken[id]}")
