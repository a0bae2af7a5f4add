"""How large the arena is, as a pure function of the limits on it."""

from collections.abc import Mapping
from typing import NamedTuple

from fnllm.arrays import ceil_div
from fnllm.errors import InputError


class Sizing(NamedTuple):
    limits: Mapping[str, int]  # Each candidate for the quota, in bytes.
    bound_by: str
    pages: int
    max_model_len: int


def plan(
    limits: Mapping[str, int],
    *,
    page_bytes: int,
    page_size: int,
    context_length: int,
    max_model_len: int | None,
) -> Sizing:
    """The tightest limit decides. An unset `max_model_len` is lowered to what fits."""
    bound_by = min(limits, key=limits.__getitem__)
    pages = max(limits[bound_by], 0) // page_bytes
    fits, quota = pages * page_size, f"the KV cache ({limits[bound_by]} bytes, bound by {bound_by})"
    if fits < 2:
        raise InputError(f"{quota} is too small: it needs {ceil_div(2, page_size) * page_bytes}")
    if max_model_len is not None and max_model_len > fits:
        raise InputError(f"max_model_len is {max_model_len}, but {quota} holds {fits} tokens")
    return Sizing(limits, bound_by, pages, max_model_len or min(context_length, fits))
