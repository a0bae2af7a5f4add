"""A checked request as plain data, from which any process builds the same sequences."""

import dataclasses
from collections.abc import Hashable

from fnllm.device.pooling import PoolingParams
from fnllm.sampling.params import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineCoreRequest:
    """Nothing is left to the checkpoint's defaults, to the chat template or to chance.

    It has no adapter. That is large and serves many requests, so it travels on its own.
    """

    request_id: Hashable
    prompt: list[int]
    source: list[int] = dataclasses.field(default_factory=list)  # The user's, for an encoder.
    params: SamplingParams  # With `n`, and the seed that each choice's follows from.
    output_token_ids: list[int] = dataclasses.field(default_factory=list)
    scores_from: int | None = None  # If it is scored, the position that gives the first score.
    pooling: PoolingParams | None = None
    continues: bool = False  # Whether the text goes on from the prompt's.
    chat_template_date: str | None = None
    prompt_index: int = 0
    choices: int = 1  # How many the scheduler counts. A server's request may have several prompts.
    priority: int = 0
    deadline: float | None = None  # In seconds from when it is queued.
    cache_salt: str = ""
    whole_pages: bool = False
    streamed: bool = False
    coalesced: bool = False
