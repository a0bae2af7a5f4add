"""A request for text once it has been checked and tokenised, whichever route it came by."""

import dataclasses
from collections.abc import Callable

from fnllm.errors import InputError
from fnllm.fields import JsonObject, show
from fnllm.outputs import Update
from fnllm.sampling.params import SamplingParams
from fnllm.server import callers, token_text
from fnllm.server.protocol import SamplingRequest
from fnllm.server.served_models import ServedModel, ServedModels

# Gives a choice's own fields for each of its updates in turn, or None if there is nothing to say.
Writer = Callable[[Update], JsonObject | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOptions:
    """How to compute a request, and how to send its reply."""

    model: ServedModel
    caller: callers.Caller
    params: SamplingParams
    priority: int
    stream: bool
    include_usage: bool
    return_token_ids: bool
    spell: Callable[[int], str] | None  # Names tokens in logprobs, if any are wanted.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    options: RequestOptions
    prompts: list[list[int]]
    id_prefix: str
    head: JsonObject  # The reply's own fields.
    writer: Callable[[int, Update | None], Writer]  # Given a prompt's index and its scores.
    scores: bool = False  # Whether the prompts' logprobs are wanted.
    generates: bool = True
    continues: bool = False  # Whether the text goes on from the prompt's.
    chat_template_date: str | None = None
    enforces_tools: bool = False  # Whether the grammar was made from them.

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.params.n


def read_options(
    served: ServedModels,
    model: ServedModel,
    api_key: int,
    body: SamplingRequest,
    *,
    prompts: int,
    logprobs: int | None,
    max_tokens: int | None,
    forced_tool: JsonObject | None = None,
) -> RequestOptions:
    sampling: JsonObject = dict(body.model_extra or {}, logprobs=logprobs, max_tokens=max_tokens)
    format = body.response_format and body.response_format.as_structured_outputs()
    constraints = [
        x for x in (sampling.get("structured_outputs"), forced_tool, format) if x is not None
    ]
    if len(constraints) > 1:
        raise InputError("give only one of response_format, structured_outputs and a forced tool")
    sampling["structured_outputs"] = next(iter(constraints), None)
    params = SamplingParams(**sampling)
    if (choices := prompts * params.n) > served.max_choices:
        raise InputError(
            f"n and prompt ask for {choices} choices; the limit is {served.max_choices}"
        )
    if body.best_of not in (None, params.n):
        raise InputError(f"best_of can only be {params.n}, as n is, not {show(body.best_of)}")
    spell = token_text.by_id if body.return_tokens_as_token_ids else served.spelling.text
    return RequestOptions(
        model=model,
        caller=callers.read(api_key, body),
        params=params,
        priority=body.priority,
        stream=body.stream,
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
        return_token_ids=body.return_token_ids,
        spell=None if logprobs is None else spell,
    )
