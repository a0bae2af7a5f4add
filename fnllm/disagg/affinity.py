"""Among equally busy prefill workers, prompts that begin alike go to one, which may have them."""

import hashlib
from collections.abc import Sequence

PROMPT_START = 16  # The tokens that count.


def affinity(prompt: Sequence[int], worker: str | int) -> bytes:
    """The worker with the lowest gets the prompt."""
    return hashlib.blake2b(repr((list(prompt[:PROMPT_START]), worker)).encode()).digest()
