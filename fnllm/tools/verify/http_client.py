"""JSON to and from one server, which alone sees the API key."""

import http.client
import json
import re
import urllib.parse
import urllib.request
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.validation import JsonObject

_QUOTED = 300  # The most characters of a server's own words in a message.


class ServerError(InputError):
    """The server refused a request, or did not answer it."""


class _AnyStatus(urllib.request.HTTPErrorProcessor):
    """Hands back every response as it came, so no redirect is followed."""

    def http_response(self, request: object, response: Any) -> Any:
        return response

    https_response = http_response


class Client:
    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        # `http.client` would refuse such a key too, but print it.
        if api_key and not re.fullmatch("[!-~]+", api_key):
            raise InputError("the API key must be printable ASCII, without spaces or line breaks")
        self._root, self._key, self._timeout = _root(base_url), api_key, timeout
        self._opener = urllib.request.build_opener(_AnyStatus)

    def call(self, path: str, body: JsonObject | None = None) -> JsonObject:
        """A GET, or with a body a POST."""
        url, data = f"{self._root}/{path}", None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(url, data, headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            cause = self._quote(getattr(error, "reason", error))
            raise ServerError(f"{url} did not answer: {cause}") from None
        if 300 <= response.status < 400:
            target = self._quote(response.headers.get("Location"))
            raise ServerError(f"{url} redirects to {target}, and redirects are not followed")
        answer = _json_object(text)
        if response.status != 200 or answer is None or answer.get("error"):
            words = self._quote(_error_message(answer) or text)
            raise ServerError(f"{url} gave no result, with HTTP status {response.status}: {words}")
        return answer

    def _quote(self, words: Any) -> str:
        """Servers repeat a key that they reject."""
        text = str(words).replace(self._key, "[the API key]") if self._key else str(words)
        return "".join(x if x.isprintable() else " " for x in text[:_QUOTED])


def _root(base_url: str) -> str:
    """No message repeats the URL, as it may hold a password."""
    form = "base_url must be like http://HOST:PORT/v1, with no user, query or fragment"
    if not re.fullmatch("https?://[!-~]+", base_url) or re.search("[@?#]", base_url):
        raise InputError(form)
    with error_context(form):
        parts = urllib.parse.urlsplit(base_url)
        if not parts.hostname or parts.port == 0 or not parts.hostname.encode("idna"):
            raise ValueError("it names no host, or port 0")
    return base_url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


def _json_object(text: str) -> JsonObject | None:
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) else None


def _error_message(answer: JsonObject | None) -> Any:
    match answer:
        case {"error": {"message": words}} | {"error": words} | {"message": words}:
            return words
    return None
