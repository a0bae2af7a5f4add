"""How workers talk: JSON messages over ZeroMQ, and pages through JAX's transfer server.

None of it blocks.
"""

import json
import logging
from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic
import zmq

from fnllm import identity
from fnllm.core.engine_core import EngineCore
from fnllm.errors import InputError, error_context
from fnllm.option_models import one_line

log = logging.getLogger("fnllm")

VERSION = 2  # Of the messages.
MOST_BYTES = 2**25  # In a message: a prompt of a few million tokens.


class _Message(pydantic.BaseModel, frozen=True, strict=True, extra="forbid", defer_build=True):
    pass


class Hello(_Message, frozen=True):
    kind: Literal["Hello"] = "Hello"


class Welcome(_Message, frozen=True):
    kind: Literal["Welcome"] = "Welcome"
    identity: dict[str, object]
    address: str  # To pull pages from.


class Prefill(_Message, frozen=True):
    kind: Literal["Prefill"] = "Prefill"
    job: int
    tokens: list[int]
    cache_salt: str
    priority: int
    adapter: str  # A folder, or empty.
    adapter_digest: str
    whole_pages: bool


class Ready(_Message, frozen=True):
    kind: Literal["Ready"] = "Ready"
    job: int
    cached_tokens: int
    window: int  # The bytes that this decode worker may have asked for at once.


class Send(_Message, frozen=True):
    """Comes after the pull that it answers, so no pages are ever offered and left."""

    kind: Literal["Send"] = "Send"
    job: int
    ticket: int
    pool: int
    places: list[int]


class Release(_Message, frozen=True):
    kind: Literal["Release"] = "Release"
    job: int


class Failed(_Message, frozen=True):
    kind: Literal["Failed"] = "Failed"
    job: int
    why: str


class Ping(_Message, frozen=True):
    """It needs no answer: that it can be sent shows that the peer is there."""

    kind: Literal["Ping"] = "Ping"


Message = Hello | Welcome | Prefill | Ready | Send | Release | Failed | Ping
_TAGGED = pydantic.TypeAdapter[Message](Annotated[Message, pydantic.Field(discriminator="kind")])


def identity_of(core: EngineCore) -> identity.Identity:
    """What two workers must share to exchange pages. It has no tokenizer, as only ids are sent."""
    drafts = identity.of_drafts(core.model_runner.config.device, core.model_runner.draft_weights)
    return {"protocol": VERSION} | core.identity() | drafts


def encode(message: Message) -> bytes:
    # pydantic's own JSON refuses the lone surrogates that a salt or a path may have.
    return json.dumps(vars(message)).encode()


def decode(data: bytes) -> Message:
    with error_context("a message is not fnllm's"):
        try:
            return _TAGGED.validate_python(json.loads(data))
        except pydantic.ValidationError as error:
            raise one_line(error, "it") from None


def open_socket(kind: int) -> zmq.Socket:
    opened: zmq.Socket = zmq.Context.instance().socket(kind)
    # What waits to be sent is bounded by the requests in transfer.
    opened.linger, opened.sndhwm, opened.maxmsgsize = 0, 0, MOST_BYTES
    return opened


def frames(source: zmq.Socket) -> Iterator[list[bytes]]:
    """What has arrived."""
    while source.poll(0):
        yield source.recv_multipart()


def inbox(source: zmq.Socket) -> Iterator[tuple[bytes, Message]]:
    """The same as messages, each with its sender's name if the socket has many peers."""
    for parts in frames(source):
        try:
            yield parts[0], decode(parts[-1])
        except InputError as error:
            log.warning("%s", error)
