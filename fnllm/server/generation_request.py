"""A request for text once it has been checked and tokenised, whichever route it came by."""

import dataclasses
from collections.abc import Callable, Hashable

from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.fields import JsonObject, show
from fnllm.identity import Identity
from fnllm.inputs.chat_template import DATE
from fnllm.outputs import Update
from fnllm.sampling.params import SamplingParams
from fnllm.server.callers import Caller
from fnllm.server.output_queue import OutputQueue
from fnllm.server.protocol import SamplingRequest
from fnllm.server.served_models import ServedModel, ServedModels

# Gives a choice's own fields for each of its updates in turn, or None if there is nothing to say.
ChoiceWriter = Callable[[Update], JsonObject | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    id: str
    body: SamplingRequest
    model: ServedModel
    caller: Caller
    params: SamplingParams
    prompts: list[list[int]]
    head: JsonObject  # The reply's own fields.
    writer: Callable[[int, Update | None], ChoiceWriter]  # Given a prompt's index and its scores.
    has_logprobs: bool
    continues: bool  # Whether the text goes on from the prompt's.
    scores: bool = False  # Whether the prompts' logprobs are wanted.
    generates: bool = True
    enforces_tools: bool = False  # Whether the grammar was made from tools.

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n

    def output_queues(self, page_size: int) -> tuple[OutputQueue, OutputQueue]:
        """For the choices, and for the scores of the prompts that have any."""
        ids: dict[Hashable, int] = {request_id(self.id, i): i for i in range(len(self.prompts))}
        scored: dict[Hashable, int] = {
            f"{name}.echo": i for name, i in ids.items() if self.scores and len(self.prompts[i]) > 1
        }
        reuse_unit = 1 if self.caller.is_named else page_size
        return OutputQueue(ids, self.params.n, self.body.stream, reuse_unit), OutputQueue(scored)

    def submit(self, choices: OutputQueue, scores: OutputQueue, engine: Engine) -> Identity:
        """Submits the queues' requests, and returns the identity of their computation."""
        identity = engine.identity(self.model.adapter)
        if date := self.head.get(DATE):  # The request may have its own.
            identity[DATE] = date
        shared: JsonObject = {"priority": self.body.priority, "adapter": self.model.adapter}
        shared["cache_salt"] = self.caller.cache_salt
        # Scoring reuses nothing, so it goes first and generation reuses its pages.
        for name, i in scores.prompts.items():
            logprobs = self.params.logprobs
            engine.submit_scoring(self.prompts[i], logprobs=logprobs, request_id=name, **shared)
        shared |= {"coalesce": True, "continues": self.continues}
        shared["reuse_whole_pages"] = not self.caller.is_named
        for name, i in choices.prompts.items():
            engine.submit(self.prompts[i], self.params, request_id=name, **shared)
        return identity


def request_id(reply_id: str, prompt: int) -> str:
    """The engine's name for one of a request's prompts, as in traces."""
    return f"{reply_id}.{prompt}" if prompt else reply_id


def sampling_params(
    served: ServedModels,
    body: SamplingRequest,
    max_tokens: int | None,
    logprobs: int | None,
    num_prompts: int = 1,
    forced_tool: JsonObject | None = None,
) -> SamplingParams:
    fields: JsonObject = dict(body.model_extra or {}, logprobs=logprobs, max_tokens=max_tokens)
    format = body.response_format.as_structured_outputs() if body.response_format else None
    constraints = fields.pop("structured_outputs", None), forced_tool, format
    constraint, *others = [x for x in constraints if x is not None] or [None]
    if others:
        raise InputError("give only one of response_format, structured_outputs and a forced tool")
    params = SamplingParams(**fields, structured_outputs=constraint)
    if (choices := num_prompts * params.n) > (limit := served.options.max_choices):
        raise InputError(f"n and prompt ask for {choices} choices; the limit is {limit}")
    if body.best_of not in (None, params.n):
        raise InputError(f"best_of can only be {params.n}, as n is, not {show(body.best_of)}")
    return params
