"""What goes out: strict JSON, server-sent events, and OpenAI's error object."""

import json

from fnllm.fields import JsonObject

DONE = b"data: [DONE]\n\n"
_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False)


class ApiError(Exception):
    """A failure with a status of its own. An `InputError` is one with status 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code

    @property
    def json(self) -> JsonObject:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def copy(self) -> "ApiError":
        """To raise it again. Each raise of one object would add to its traceback for good."""
        return ApiError(self.status, self.message, self.code)


def encode(value: JsonObject) -> bytes:
    return _encoder.encode(value).encode()


def event(value: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(value)
