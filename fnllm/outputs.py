"""What the Engine hands back."""

import dataclasses
from collections.abc import Hashable

import numpy as np
from jaxtyping import Float32

from fnllm.sampling.params import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished choice. Generating from `prompt_token_ids` with `params` gives it again.

    Attributes:
      token_ids: Those given as `output_token_ids`, then every token sampled, a final EOS or stop
        included.
      text: The whole output, or under `structured_outputs` the part that is constrained.
      reasoning: What the model wrote in its thinking block. None if it had no block.
      content: The output without that block.
      reasoning_tokens: How many of `token_ids` it took to end that block, its tags included.
      logprobs: One for each of `token_ids`.
      top_logprobs: For each token, the `params.logprobs` likeliest ids, best first.
      finish_reason: "stop", "length" or "error".
      stop_reason: The stop string or stop token id, or an error's message. None for EOS and length.
      cached_tokens: The prompt tokens whose KV was reused.
      adapter: As the request named it, or None.
      weight_version: That of the latest `update_params` of the model or of that adapter.
      weight_versions: For each of `token_ids`, the version that gave its logprob. They differ only
        if the request went on through an update, and then the last is `weight_version`.
      chat_template_date: The date that the chat template was given, if it reads one.
      request_id: As in `Engine.decisions`.
      index: Which of the prompt's `n` choices this is.
      hidden_states: For each of `params.hidden_states`, the residual stream after that layer. It
        has a row for each token of the prompt and the output but the last, which is not computed.
      hook_outputs: By name, what each hook that reads has returned for the same tokens.
    """

    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    reasoning: str | None = None
    content: str = ""
    reasoning_tokens: int = 0
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: str
    stop_reason: str | int | None
    cached_tokens: int
    seed: int
    params: SamplingParams
    adapter: str | None = None
    weight_version: int = 0
    weight_versions: list[int] = dataclasses.field(default_factory=list)
    chat_template_date: str | None = None
    request_id: Hashable
    prompt_index: int
    index: int
    # `==` leaves these two out, as arrays have no truth value.
    hidden_states: dict[int, Float32[np.ndarray, "tokens width"]] = dataclasses.field(
        default_factory=dict, compare=False
    )
    hook_outputs: dict[str, Float32[np.ndarray, "tokens ..."]] = dataclasses.field(
        default_factory=dict, compare=False
    )


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Update:
    """What one step added to one choice. The last update of a choice has its `completion`.

    `weights_replaced` is true once the request has gone on through an `update_params`, even one
    that kept the version's number. `vector` is the embedding or the logits of `submit_pooling`.
    `marked_content` is for the server's parser of tool calls: see `inputs/marked_text.py`.
    """

    request_id: Hashable
    index: int
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    weight_versions: list[int] = dataclasses.field(default_factory=list)
    weights_replaced: bool = False
    text: str
    reasoning: str = ""
    content: str = ""
    marked_content: str = dataclasses.field(default="", repr=False)
    completion: Completion | None
    vector: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decision:
    """One scheduling decision. The fields are those of `Decisions`, with names for the codes."""

    step: int
    request_id: Hashable | None  # None for what befalls a pool.
    index: int = 0
    reason: str
    ledger: str = "none"
    pool: int = 0
    need: int = 0
    free: int = 0
    matched: int = 0
    allowed: int = 0
    reused: int = 0
    restored: int = 0
    tokens: int = 0
    in_flight: int = 0
    steps: int = 1
    pages: tuple[int, ...] = ()  # Those evicted.
    moved: int = 0  # Pages of running requests, by a rebalance.
    position: int = 0  # Of a snapshot,
    why: str = "none"  # and why it was taken or left out, or why a transfer failed.
    drafts: int = 0
    accepted: int = 0
    fetched: int = 0
    encoded: int = 0
    slot: int | None = None  # That an adapter was loaded into.
    replica: int | None = None  # With `data_parallel_size`. Each counts its own steps.

    @property
    def lost_to_pages(self) -> int:
        """The matching tokens that a starting request computes again for want of a page."""
        return (self.reason == "started") * max(self.matched - self.allowed, 0)

    @property
    def lost_to_snapshots(self) -> int:
        """Those that it computes again for want of a snapshot."""
        return (self.reason == "started") * (self.allowed - self.reused)
