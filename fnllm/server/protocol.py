"""What crosses the wire: the bodies of requests, strict JSON, events, and OpenAI's error object.

Each field of a body is used, or is refused, or is a `Hint`, which cannot change the output.
A field that is None was absent or null.
"""

import json
import re
import secrets
from typing import Annotated, Literal, Self

import pydantic

from fnllm.errors import ContextLengthError, InputError, error_context
from fnllm.inputs import weight_version
from fnllm.option_models import Checked, declared, one_line, option
from fnllm.sampling.params import MAX_LOGPROBS, SamplingParams
from fnllm.validation import INT_MAX, JsonObject, boolean, instance_of, integer, one_of, show

DONE = b"data: [DONE]\n\n"
PADDED_BYTES = 256
REASONING_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_PROMPT_FIELDS = {
    "/v1/completions": "prompt",
    "/v1/chat/completions": "messages",
    "/tokenize": "messages",
}
_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False)

Flag = Annotated[bool, Checked(boolean)]
Text = Annotated[str, Checked(instance_of(str))]
JsonList = Annotated[list, Checked(instance_of(list))]
JsonDict = Annotated[JsonObject, Checked(instance_of(dict))]
Count = Annotated[int, Checked(integer(0))]
Length = Annotated[int, Checked(integer(1))]
TopLogprobs = Annotated[int, Checked(integer(0, MAX_LOGPROBS))]
Version = Annotated[int, Checked(weight_version.check_number)]
Hint = object  # It is accepted with any value, and never read.


class ApiError(Exception):
    """A failure with a status of its own. An `InputError` is one with status 400."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    @property
    def json(self) -> JsonObject:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def __copy__(self) -> "ApiError":
        return ApiError(self.status, self.message, self.code, self.param)


ENGINE_FAILED = ApiError(503, "the engine has failed; the server's log says why", "engine_failed")
SHUTTING_DOWN = ApiError(503, "the server is shutting down", "shutting_down")


def context_length_exceeded(error: ContextLengthError, path: str, limit: int) -> ApiError:
    """In OpenAI's words, which LiteLLM looks for. LangChain looks for the code among them."""
    code, field = "context_length_exceeded", _PROMPT_FIELDS.get(path, "input")
    found = f"your {field} resulted in {error.tokens}" if error.tokens else "you requested more"
    message = (
        f"This model's maximum context length is {limit} tokens. However, {found} tokens. "
        f"Please reduce the length of the {field}. ({code}: {error})"
    )
    return ApiError(400, message, code, field)


def encode(value: JsonObject) -> bytes:
    return _encoder.encode(value).encode()


def event(value: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(value)


def padded(chunk: JsonObject) -> JsonObject:
    """With OpenAI's `obfuscation`, so that a chunk's size does not tell its tokens' lengths."""
    missing = -len(encode(chunk)) % PADDED_BYTES
    return chunk | {"obfuscation": secrets.token_urlsafe(missing)[:missing]}


def parse(raw: bytes) -> JsonObject:
    with error_context("the body is not valid JSON"):
        fields = json.loads(raw)
        # Python reads NaN and lone surrogates, which JSON and UTF-8 cannot write.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    return instance_of(dict)("the body", fields)


def only(allowed: object) -> object:
    """A field of OpenAI's or vLLM's that the server lacks, and the value that asks for nothing."""

    def check(name: str, value: object) -> object:
        if value != allowed:
            raise InputError(f"{name} can only be {json.dumps(allowed)}, not {show(value)}")
        return value

    return option(allowed, check, "")


class RequestBody(pydantic.BaseModel, extra="forbid", defer_build=True):
    @classmethod
    def read(cls, fields: object, *within: str) -> Self:
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise one_line(error, "the body", within) from None

    @classmethod
    def take(cls, fields: JsonObject) -> Self:
        """Reads its own fields, and removes them."""
        return cls.read({name: fields.pop(name, None) for name in cls.model_fields})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: x for name, x in fields.items() if x is not None}
        return fields


class StreamOptions(RequestBody):
    include_usage: Flag = False
    include_obfuscation: Flag = False
    continuous_usage_stats: Flag = False


class JsonSchemaFormat(RequestBody):
    json_schema: JsonDict = pydantic.Field(alias="schema")
    name: Text = ""
    description: Text = ""
    strict: Flag = False  # The output fits the schema either way.


class ResponseFormat(RequestBody):
    type: Annotated[str, Checked(one_of("text", "json_object", "json_schema"))]
    json_schema: JsonSchemaFormat | None = None

    def as_structured_outputs(self) -> JsonObject | None:
        if self.type == "json_schema":
            if not self.json_schema:
                raise InputError("response_format.json_schema.schema is required")
            return {"json": self.json_schema.json_schema}
        if self.json_schema:
            raise InputError("the field 'response_format.json_schema' is not supported")
        return {"json_object": True} if self.type == "json_object" else None


class ModelRequest(RequestBody):
    model: Text | None = None
    # These label a request.
    metadata: Hint = None
    request_id: Hint = None
    session_id: Hint = None
    # These are for images and sounds, which no request may have.
    media_io_kwargs: Hint = None
    mm_processor_kwargs: Hint = None


class ScheduledRequest(ModelRequest):
    """What every request that the engine computes has."""

    priority: Annotated[int, Checked(integer(-INT_MAX))] = 0
    # These name the caller.
    safety_identifier: Text = ""
    user: Text = ""
    prompt_cache_key: Text = ""
    cache_salt: Text = ""
    truncation_side: object = only("left")


class SamplingRequest(ScheduledRequest, extra="allow"):
    """What both kinds of request for text have. The fields of `SamplingParams` are its extras."""

    response_format: ResponseFormat | None = None
    best_of: object = None
    stream: Flag = False
    stream_options: StreamOptions | None = None
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False
    return_weight_versions: Flag = False
    # These ask how a reply is made, billed, kept or cut into chunks.
    prediction: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None
    service_tier: Hint = None
    store: Hint = None
    stream_interval: Hint = None
    verbosity: Hint = None  # Only OpenAI's own models read it.
    # vLLM reads these only with an option that is refused, or on a route that is not served.
    length_penalty: Hint = None
    spaces_between_special_tokens: Hint = None
    return_mm_kwargs: Hint = None
    return_token_offsets: Hint = None
    routed_experts_prompt_start: Hint = None
    use_beam_search: object = only(False)
    skip_special_tokens: object = only(True)
    hidden_states: object = only([])  # No reply has a place for them.
    watermarking: object = only(False)
    return_prompt_text: object = only(False)
    kv_transfer_params: object = only({})
    ec_transfer_params: object = only({})
    vllm_xargs: object = only({})

    def model_post_init(self, context: object, /) -> None:
        for name in self.model_extra or ():
            if name not in declared(SamplingParams):
                raise InputError(f"the field {show(name)} is not supported")

    @property
    def sampling_fields(self) -> JsonObject:
        """Clients send an empty stop string for none."""
        fields = dict(self.model_extra or {})
        if isinstance(stop := fields.get("stop"), str | list):
            fields["stop"] = [x for x in ([stop] if isinstance(stop, str) else stop) if x != ""]
        return fields


class CompletionRequest(SamplingRequest):
    prompt: object
    echo: Flag = False
    logprobs: TopLogprobs | None = None
    max_tokens: object = 16  # As at OpenAI. It may be 0 with `echo`.
    suffix: object = only("")
    add_special_tokens: object = only(True)


class TemplateSwitches(RequestBody):
    add_generation_prompt: Flag | None = None
    continue_final_message: Flag | None = None


class Conversation(ModelRequest, TemplateSwitches):
    messages: JsonList
    tools: JsonList | None = None
    chat_template_kwargs: JsonDict | None = None
    reasoning_effort: Annotated[str, Checked(one_of(*REASONING_EFFORTS))] | None = None
    add_special_tokens: object = only(False)
    documents: JsonList | None = None

    @pydantic.model_validator(mode="after")
    def _documents_go_to_the_template(self) -> Self:
        if self.documents:
            if "documents" in (keywords := self.chat_template_kwargs or {}):
                raise InputError("give documents either as a field or in chat_template_kwargs")
            self.chat_template_kwargs = keywords | {"documents": self.documents}
        return self


class ChatCompletionRequest(Conversation, SamplingRequest, extra="allow"):
    tool_choice: object = None
    parallel_tool_calls: Flag = True
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None
    logprobs: Flag = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: object = only(True)
    modalities: object = only(["text"])
    echo: object = only(False)


class PoolingInput(ScheduledRequest):
    input: object
    add_special_tokens: object = only(True)


class PoolingConversation(Conversation, ScheduledRequest):
    pass


class EmbeddingFields(RequestBody):
    encoding_format: Annotated[str, Checked(one_of("float", "base64"))] = "float"
    dimensions: Length | None = None
    embed_dtype: object = only("float32")
    endianness: Annotated[str, Checked(one_of("little", "native"))] = "little"  # They are alike.


class ClassifyFields(RequestBody):
    use_activation: Flag = True


class TokenizeChatRequest(Conversation):
    return_token_strs: object = only(False)


class TokenizeCompletionRequest(ModelRequest):
    prompt: Text
    add_special_tokens: Flag = True
    return_token_strs: object = only(False)


class DetokenizeRequest(ModelRequest):
    tokens: JsonList


class ExplanationQuery(RequestBody):
    prompt: Count = 0
    index: Count = 0


class PauseQuery(RequestBody):
    mode: Annotated[Literal["keep", "wait"], Checked(one_of("keep", "wait"))] = "keep"
    clear_cache: object = only(False)  # It is an update that discards KV, and it always does.


class UpdateWeightsRequest(RequestBody):
    weight_dir: Text
    weight_version: Version | None = None


def _adapter_name(name: str, value: object) -> str:
    """It will be a label of the metrics."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w./-]{1,128}", value, re.ASCII):
        forms = "1 to 128 letters, digits, dots, slashes, dashes or underscores"
        raise InputError(f"{name} must be {forms}, not {show(value)}")
    return value


class LoadLoraAdapterRequest(RequestBody):
    lora_name: Annotated[str, Checked(_adapter_name)]
    lora_path: Text
    weight_version: Version | None = None
    load_inplace: object = only(True)
