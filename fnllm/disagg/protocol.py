"""What workers say to each other, as JSON. The pages themselves go by another way."""

import dataclasses
import json
from typing import Any

from fnllm.errors import InputError, error_context

VERSION = 2
MOST_BYTES = 2**25  # In a message: a prompt of a few million tokens.


@dataclasses.dataclass(frozen=True)
class Hello:
    pass


@dataclasses.dataclass(frozen=True)
class Welcome:
    identity: dict
    address: str  # To pull pages from.


@dataclasses.dataclass(frozen=True)
class Prefill:
    job: int
    tokens: list
    cache_salt: str
    priority: int
    adapter: str  # A folder, or empty.
    adapter_digest: str
    whole_pages: bool


@dataclasses.dataclass(frozen=True)
class Ready:
    job: int
    cached_tokens: int
    window: int  # The bytes that this decode worker may have asked for at once.


@dataclasses.dataclass(frozen=True)
class Send:
    """Comes after the pull that it answers, so no pages are ever offered and left."""

    job: int
    ticket: int
    pool: int
    places: list


@dataclasses.dataclass(frozen=True)
class Release:
    job: int


@dataclasses.dataclass(frozen=True)
class Failed:
    job: int
    why: str


@dataclasses.dataclass(frozen=True)
class Ping:
    """It needs no answer: that it can be sent shows that the peer is there."""


Message = Hello | Welcome | Prefill | Ready | Send | Release | Failed | Ping
_KINDS = {kind.__name__: kind for kind in Message.__args__}


def encode(message: Message) -> bytes:
    return json.dumps({"kind": type(message).__name__, **vars(message)}).encode()


def decode(data: bytes) -> Message:
    with error_context("a message is not fnllm's"):
        fields: dict[str, Any] = json.loads(data)
        message = _KINDS[fields.pop("kind")](**fields)
        for field in dataclasses.fields(message):
            if type(fields[field.name]) is not field.type:
                raise InputError(f"its {field.name} has the wrong type")
    return message
