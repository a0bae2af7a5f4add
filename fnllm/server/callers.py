"""Keeps clients apart: the scope of each one's prefix cache, and who may read an explanation."""

import dataclasses
import hmac
import json
import secrets

from fnllm.config import validators
from fnllm.requests.explanation import Explanation
from fnllm.server.protocol import ScheduledRequest

NAMING_FIELDS = "safety_identifier", "user", "prompt_cache_key", "cache_salt"
# Keys of prefixes are sums. Whoever knew a scope could search for two prompts with one key.
_SECRET = secrets.token_bytes(32)
_TAG_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Caller:
    api_key: int  # Which of the server's keys it gave.
    cache_salt: str
    is_named: bool  # If it is not, strangers share its scope.

    def reply_id(self, prefix: str) -> str:
        """It ends in a tag, from which `is_named_in` tells whose reply it was."""
        start = f"{prefix}-{secrets.token_hex(16)}"
        return start + _tag(start, self.api_key, self.is_named)


def read(api_key: int, body: ScheduledRequest) -> Caller:
    names = {x: getattr(body, x) for x in NAMING_FIELDS}
    validators.salt(names["cache_salt"])
    return Caller(api_key, _sign(api_key, names), any(names.values()))


def is_named_in(reply_id: str, api_key: int) -> bool | None:
    """Whether that reply's caller named itself. None if it was no reply to this API key."""
    start, tag = reply_id[:-_TAG_LENGTH], reply_id[-_TAG_LENGTH:].encode()
    fits = (x for x in (True, False) if hmac.compare_digest(tag, _tag(start, api_key, x).encode()))
    return next(fits, None)


def in_whole_pages(explanation: Explanation, page_size: int) -> Explanation:
    """A hybrid model matches to the token, which would let a caller guess a stranger's prompt.

    So would the router's matches, which end within pages.
    """
    explanation = dataclasses.replace(explanation, routes=())
    with_pages = explanation.matched - explanation.lost_to_pages
    depths = explanation.matched, with_pages, explanation.reused
    matched, allowed, reused = (x - x % page_size for x in depths)
    lost = {"lost_to_pages": matched - allowed, "lost_to_snapshots": allowed - reused}
    return dataclasses.replace(explanation, matched=matched, reused=reused, **lost)  # type: ignore[arg-type]


def _tag(start: str, api_key: int, is_named: bool) -> str:
    return _sign(start, api_key, is_named)[:_TAG_LENGTH]


def _sign(*values: object) -> str:
    return hmac.new(_SECRET, json.dumps(values).encode(), "sha256").hexdigest()[:32]
