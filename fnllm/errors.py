"""The error for everything a user can get wrong, and the one for an engine that has failed."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """A bad option, request or file. The message is one line that names the cause."""


class ContextLengthError(InputError):
    """A request that does not fit in `max_model_len`. It needs `tokens`, if they were counted."""

    def __init__(self, message: str, tokens: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens


class EngineDeadError(RuntimeError):
    """A step of an `AsyncEngine` has raised an exception, which is this one's cause."""


@contextlib.contextmanager
def error_context(what: str) -> Iterator[None]:
    """Turns any failure into an `InputError` about `what`, for libraries that read users' input."""
    try:
        yield
    except ContextLengthError as error:
        raise ContextLengthError(f"{what}: {error}", error.tokens) from error
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{what}: {cause}") from error
