"""The error for everything a user can get wrong."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """A bad option, request or file. The message is one line that names the cause."""


@contextlib.contextmanager
def error_context(what: str) -> Iterator[None]:
    """Turns any failure into an `InputError` about `what`, for libraries that read users' input."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{what}: {cause}") from error
