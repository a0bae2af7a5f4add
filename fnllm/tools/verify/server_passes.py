"""Sends the same prompts cold, cached and concurrently, and judges each pass against the first."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fnllm.errors import InputError
from fnllm.threads import in_background
from fnllm.tools.compare import comparison, report
from fnllm.tools.compare.comparison import Thresholds
from fnllm.tools.compare.outputs import ComparedOutput
from fnllm.tools.compare.report import Report
from fnllm.tools.verify import server_requests
from fnllm.tools.verify.http_client import Client
from fnllm.tools.verify.server_requests import ServerCheckOptions, ServerReply

# The most tokens that unrelated prompts share: BOS and a lucky start of their noise, or the head of
# a chat template. Reusing only these is neither warm nor a hit.
SHARED_TOKENS, SHARED_CHAT_TOKENS = 8, 64
UNTOLD = "the server does not tell usage.prompt_tokens_details.cached_tokens"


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
    ask = functools.partial(server_requests.ask, client, model, options, thresholds.top)
    shared = SHARED_CHAT_TOKENS if options.chat else SHARED_TOKENS
    salts, rows = [server_requests.noise() for _ in prompts], [str(i) for i in range(len(prompts))]

    cold = []
    for reply in map(ask, prompts, salts):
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
        return Pass(name, proof, pairs, report.summarise(comparisons, thresholds))

    if options.cached:
        # Twice, since a recurrent model may keep a state only once it has seen a prompt repeat.
        replies = [*map(ask, prompts, salts), *map(ask, prompts, salts)]
        again = [f"{x} again" for x in rows]
        yield judged("cached", _was_cached(replies, shared), rows + again, replies)

    # Under new salts, the prompts are computed side by side too.
    replies = _at_once([functools.partial(ask, x, server_requests.noise()) for x in prompts])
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
