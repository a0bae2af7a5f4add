"""Sends a server prompts cold, cached and concurrently, and judges each pass against the first."""

import dataclasses
import functools
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fnllm.errors import InputError, error_context
from fnllm.option_models import Options, option
from fnllm.threads import in_background
from fnllm.tools.compare import comparison, outputs
from fnllm.tools.compare.comparison import Report, Thresholds
from fnllm.tools.compare.outputs import ComparedOutput, field
from fnllm.tools.verify.http_client import Client, ServerError
from fnllm.validation import JsonObject, boolean, integer, number, show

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

# The most tokens that unrelated prompts share: BOS and a lucky start of their noise, or the head of
# a chat template. Reusing only these is neither warm nor a hit.
SHARED_TOKENS, SHARED_CHAT_TOKENS = 8, 64
UNTOLD = "the server does not tell usage.prompt_tokens_details.cached_tokens"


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
        (_, output), *others = outputs.of_response(response)
        if others:
            raise ValueError("it has several choices")
        details = field(field(response, "usage", dict, {}), "prompt_tokens_details", dict, {})
        cached_tokens = field(details, "cached_tokens", int, None)
        fingerprint = field(response, "system_fingerprint", str, None)
    return ServerReply(output, sent, received, cached_tokens, fingerprint)


class Proof(NamedTuple):
    """Whether a pass was what its name says."""

    happened: bool | None  # None where the server does not tell.
    evidence: dict[str, int]
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    proof: Proof
    pairs: dict[str, tuple[ComparedOutput, ComparedOutput]]  # By row: the cold output, and this.
    report: Report | None  # None for the cold pass.

    @property
    def ok(self) -> bool:
        return self.proof.happened is not False and (self.report is None or self.report.ok)

    @property
    def verdict(self) -> str:
        """The commonest kind of failure, or else the weakest kind of pass."""
        rows = self.report.rows if self.report else ()
        if failed := [x.kind for x in rows if not x.ok]:
            return max(failed, key=failed.count)
        if self.proof.happened is False:
            return "untested"
        kinds = {x.kind for x in rows}
        return next((x for x in ("near_tie", "close", "identical") if x in kinds), "reference")


def run(
    client: Client,
    model: str,
    prompts: Sequence[str],
    options: ServerCheckOptions,
    thresholds: Thresholds,
) -> Iterator[Pass]:
    reply_to = functools.partial(ask, client, model, options, thresholds.top)
    shared = SHARED_CHAT_TOKENS if options.chat else SHARED_TOKENS
    salts, rows = [noise() for _ in prompts], [str(i) for i in range(len(prompts))]

    cold = []
    for reply in map(reply_to, prompts, salts):
        if reply.output.error is not None:
            raise InputError(f"the cold pass failed: {reply.output.error}")
        cold.append(reply)
    _require_real_logprobs(cold)
    yield Pass("cold", _was_cold(cold, shared), {}, None)

    def judged(name: str, proof: Proof, rows: list[str], replies: list[ServerReply]) -> Pass:
        pairs = {x: (cold[i % len(cold)].output, replies[i].output) for i, x in enumerate(rows)}
        comparisons = [comparison.judge(*pair, thresholds) for pair in pairs.values()]
        if len(systems := {x.fingerprint for x in cold + replies} - {None}) > 1:
            proof = proof._replace(evidence=proof.evidence | {"system fingerprints": len(systems)})
        return Pass(name, proof, pairs, comparison.summarise(comparisons, thresholds))

    if options.cached:
        # Twice, since a recurrent model may keep a state only once it has seen a prompt repeat.
        replies = [*map(reply_to, prompts, salts), *map(reply_to, prompts, salts)]
        again = [f"{x} again" for x in rows]
        yield judged("cached", _was_cached(replies, shared), rows + again, replies)

    # Under new salts, the prompts are computed side by side too.
    replies = _at_once([functools.partial(reply_to, x, noise()) for x in prompts])
    yield judged("concurrent", _was_concurrent(replies), rows, replies)


def _at_once(requests: Sequence[Callable[[], ServerReply]]) -> list[ServerReply]:
    barrier = threading.Barrier(len(requests))

    def send(request: Callable[[], ServerReply]) -> ServerReply:
        barrier.wait()
        return request()

    replies = [in_background(functools.partial(send, x)) for x in requests]
    return [reply.result() for reply in replies]


def _require_real_logprobs(replies: list[ServerReply]) -> None:
    """Placeholders would be identical in every pass, whatever the cache held."""
    logprobs = {logprob for reply in replies for logprob in reply.output.logprobs}
    if not all(map(math.isfinite, logprobs)):
        raise InputError("the cold pass has logprobs that are not finite")
    if len(logprobs) < 2:
        raise InputError("the cold pass has no two logprobs that differ, so drift would not show")


def _was_cold(replies: list[ServerReply], shared: int) -> Proof:
    counts, evidence = _reuse(replies)
    if max(counts, default=0) > shared:
        return Proof(False, evidence, "the server reused tokens of prompts that it had never seen")
    return Proof(True, evidence) if len(counts) == len(replies) else Proof(None, evidence, UNTOLD)


def _was_cached(replies: list[ServerReply], shared: int) -> Proof:
    counts, evidence = _reuse(replies)
    if not counts:
        return Proof(None, evidence, UNTOLD)
    hits = sum(x > shared for x in counts)
    advice = "raise --prompt_words, or give --nocached if the server has no prefix cache"
    return Proof(hits > 0, {"hits": hits} | evidence, None if hits else advice)


def _reuse(replies: list[ServerReply]) -> tuple[list[int], dict[str, int]]:
    counts = [x.cached_tokens for x in replies if x.cached_tokens is not None]
    return counts, {"requests": len(replies)} | ({"tokens reused": sum(counts)} if counts else {})


def _was_concurrent(replies: list[ServerReply]) -> Proof:
    most = max(sum(y.sent <= x.sent < y.received for y in replies) for x in replies)
    evidence = _reuse(replies)[1] | {"most in flight": most}
    return Proof(most > 1, evidence, "no server tells whether they shared a batch")
