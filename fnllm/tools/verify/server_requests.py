"""The requests that a server is tried with, and what is kept of its replies."""

import random
import secrets
import time
from typing import Any, NamedTuple

from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject, boolean, integer, number, show
from fnllm.tools.compare import choices
from fnllm.tools.compare.choices import field
from fnllm.tools.compare.outputs import ComparedOutput
from fnllm.tools.verify.http_client import Client, ServerError
from fnllm.validation import Options, option

_WHO = "Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "June"
_DID = "bought", "lost", "sold", "found", "mended", "painted", "borrowed", "counted"
_WHAT = "maps", "lamps", "boats", "clocks", "chairs", "violins", "kettles", "ladders"
_WHERE = "Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Porto", "Quebec", "Accra"
_WORDS_PER_SENTENCE = 6
# The fields that verify sets, and those that would change the shape of the response.
_RESERVED_FIELDS = (
    *("model", "prompt", "messages", "max_tokens", "temperature", "logprobs", "top_logprobs"),
    *("cache_salt", "n", "stream", "echo"),
)


def _more_fields(name: str, value: Any) -> JsonObject:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {show(value)}")
    if reserved := [key for key in value if key in _RESERVED_FIELDS]:
        raise InputError(f"{name} cannot set {reserved[0]}, which verify decides")
    return value


class ServerCheckOptions(Options, frozen=True):
    num_prompts: int = option(8, integer(2, 256), "The prompts, and so the requests at once.")
    prompt_words: int = option(800, integer(64, 10**6), "About how long the longest prompt is.")
    max_tokens: int = option(32, integer(1), "The most tokens in each reply.")
    chat: bool = option(False, boolean, "Use /chat/completions in place of /completions.")
    salt: bool = option(False, boolean, "Send fresh values of cache_salt, which is not standard.")
    cached: bool = option(True, boolean, "Run the cached pass, which needs a prefix cache.")
    extra_body: JsonObject | None = option(
        None, _more_fields, "More fields for every request, as a JSON object."
    )
    timeout: float = option(300, number(0.001, 86_400), "The seconds that a server may be silent.")


class ServerReply(NamedTuple):
    output: ComparedOutput
    sent: float
    received: float
    cached_tokens: int | None = None  # None where the server does not tell.
    fingerprint: str | None = None


def served_model(client: Client) -> str:
    listing = client.call("models")
    with error_context("--model is needed"):
        names = [field(x, "id", str) for x in field(listing, "data", list)]
        if len(names) != 1:
            raise ValueError(f"the server lists {len(names)} models: {show(names)}")
    return names[0]


def fresh_prompts(options: ServerCheckOptions) -> list[str]:
    """From a quarter of `prompt_words` to all of it. Only the noise differs from run to run.

    Noise comes first, so no cache has seen a prompt's prefix. Each prompt then has facts of its
    own, so that another's KV is wrong for it, and stops in mid-sentence, so that a model goes on.
    """

    def prompt(i: int) -> str:
        pick, share = random.Random(i).choice, 1 / 4 + 3 / 4 * i / (options.num_prompts - 1)
        facts = (
            f"{pick(_WHO)} {pick(_DID)} {pick(range(2, 100))} {pick(_WHAT)} in {pick(_WHERE)}."
            for _ in range(int(share * options.prompt_words / _WORDS_PER_SENTENCE))
        )
        return f"{noise()}\n{' '.join(facts)}\nIn short, what {pick(_WHO)} did was"

    return [prompt(i) for i in range(options.num_prompts)]


def noise() -> str:
    return secrets.token_hex(12)


def ask(
    client: Client, model: str, options: ServerCheckOptions, top: int, prompt: str, salt: str
) -> ServerReply:
    """A request that fails has an `error`. A result that cannot be read raises."""
    body = {"model": model, "max_tokens": options.max_tokens, "temperature": 0}
    if options.chat:
        messages = [{"role": "user", "content": prompt}]
        body |= {"messages": messages, "logprobs": True, "top_logprobs": top}
    else:
        body |= {"prompt": prompt, "logprobs": top}
    body |= ({"cache_salt": salt} if options.salt else {}) | (options.extra_body or {})
    sent = time.perf_counter()
    try:
        response = client.call("chat/completions" if options.chat else "completions", body)
    except ServerError as error:
        return ServerReply(ComparedOutput(error=str(error)), sent, time.perf_counter())
    received = time.perf_counter()
    with error_context("the server's response cannot be judged"):
        (_, output), *others = choices.of_response(response)
        if others:
            raise ValueError("it has several choices")
        details = field(field(response, "usage", dict, {}), "prompt_tokens_details", dict, {})
        cached_tokens = field(details, "cached_tokens", int, None)
        fingerprint = field(response, "system_fingerprint", str, None)
    return ServerReply(output, sent, received, cached_tokens, fingerprint)
