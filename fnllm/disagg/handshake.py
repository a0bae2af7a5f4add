"""All that two workers must share for one's pages to be what the other would have computed."""

from fnllm import identity
from fnllm.core.engine_core import EngineCore
from fnllm.disagg import protocol


def identity_of(core: EngineCore) -> identity.Identity:
    """A prefill worker sees only token ids, so the tokenizer and the defaults are no part."""
    drafts = identity.of_drafts(core.model_runner.config.device, core.model_runner.base_weights)
    return {"protocol": protocol.VERSION} | core.identity() | drafts
