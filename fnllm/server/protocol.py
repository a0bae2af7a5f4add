"""A checked request for text, and the fields that both kinds of request have."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fnllm.errors import InputError
from fnllm.fields import INT_MAX, boolean, integer, one_of, show
from fnllm.outputs import Update
from fnllm.sampling.params import SamplingParams
from fnllm.server import callers, token_text
from fnllm.server.request_body import RequestBody, a
from fnllm.server.serialization import Json
from fnllm.server.served_models import ServedModel, ServedModels

# Gives a choice's own fields for each of its updates in turn, or None if there is nothing to say.
Writer = Callable[[Update], Json | None]

# What the server does anyway, for fields of OpenAI's and vLLM's that it does not have.
NEUTRAL = {
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "bad_words": [],
}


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
    terms: RequestOptions
    prompts: list[list[int]]
    id_prefix: str
    head: Json  # The reply's own fields.
    writer: Callable[[int, Update | None], Writer]  # Given a prompt's index and its scores.
    scores: bool = False  # Whether the prompts' logprobs are wanted.
    generates: bool = True
    continues: bool = False  # Whether the text goes on from the prompt's.
    chat_template_date: str | None = None
    enforces_tools: bool = False  # Whether the grammar was made from them.

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.terms.params.n


def read_options(
    served: ServedModels,
    model: ServedModel,
    api_key: int,
    body: RequestBody,
    prompts: int,
    logprobs: int | None,
    **sampling: Any,
) -> RequestOptions:
    """`sampling` has the fields of `SamplingParams` that the caller has read in its own way."""
    sampling |= {"logprobs": logprobs}
    given = {x.name: body.take(x.name) for x in dataclasses.fields(SamplingParams)}
    constraints = [x.pop("structured_outputs", None) for x in (given, sampling)]
    constraint, *others = [x for x in (*constraints, _format(body)) if x is not None] or [None]
    if others:
        raise InputError("give only one of response_format, structured_outputs and a forced tool")
    params = SamplingParams(**given | sampling, structured_outputs=constraint)
    if (choices := prompts * params.n) > served.max_choices:
        raise InputError(
            f"n and prompt ask for {choices} choices; the limit is {served.max_choices}"
        )
    if (best_of := body.take("best_of", default=params.n)) != params.n:
        raise InputError(f"best_of can only be {params.n}, as n is, not {show(best_of)}")
    body.take("metadata")  # It labels a request, and asks nothing of its reply.
    streaming = body.inner("stream_options")
    include_usage = streaming.take("include_usage", boolean, False)
    streaming.close(include_obfuscation=False, continuous_usage_stats=False)
    by_id = body.take("return_tokens_as_token_ids", boolean)
    return RequestOptions(
        model=model,
        caller=callers.read(api_key, body),
        params=params,
        priority=body.take("priority", integer(-INT_MAX), 0),
        stream=body.take("stream", boolean, False),
        include_usage=include_usage,
        return_token_ids=body.take("return_token_ids", boolean, False),
        spell=None if logprobs is None else token_text.by_id if by_id else served.spelling.text,
    )


def _format(body: RequestBody) -> Json | None:
    """`response_format` as `structured_outputs`."""
    if "response_format" not in body:
        return None
    format, constraint = body.inner("response_format"), None
    match format.need("type", one_of("text", "json_object", "json_schema")):
        case "json_object":
            constraint = {"json_object": True}
        case "json_schema":
            named = format.inner("json_schema")
            constraint = {"json": named.need("schema", a(dict))}
            for label in "name", "description":
                named.take(label, a(str))
            named.take("strict", boolean)  # The output fits the schema either way.
            named.close()
    format.close()
    return constraint
