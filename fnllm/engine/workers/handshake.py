"""All that two workers must share for one's pages to be what the other would have computed."""

from fnllm.engine import identity
from fnllm.engine.loop import Loop
from fnllm.engine.workers import messages


def identity_of(loop: Loop) -> identity.Identity:
    """A prefill worker sees only token ids, so the tokenizer and the defaults are no part."""
    drafts = identity.of_drafts(loop.runner.config.device, loop.runner.base_weights)
    return {"protocol": messages.VERSION} | loop.identity() | drafts
