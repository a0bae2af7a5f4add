"""An output of any engine, reduced to what the judge reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnllm.divergence import NO_CANDIDATE, ScoredOutput

Token = int | bytes  # An id, or the token's text where a server gives no more.
Candidates = Sequence[tuple[Token, float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparedOutput:
    tokens: Sequence[Token] = ()
    logprobs: Sequence[float] = ()
    candidates: Sequence[Candidates] = ()  # For each token, best first.
    text: str = ""
    prompt: Sequence[int] | None = None
    greedy: bool | None = None  # None where only the logprobs can tell.
    raw: bool = True
    stopped: bool = False  # By a stop token, which a server may leave out of `tokens`.
    error: str | None = None


def from_completion(fields: Mapping[str, Any], params: Mapping[str, Any]) -> ComparedOutput:
    """From the fields of a `Completion` and of its `SamplingParams`, live or read from a file."""
    tokens, finish, why = fields["token_ids"], fields["finish_reason"], fields["stop_reason"]
    tops = fields["top_logprobs"] or [{}] * len(tokens)
    return ComparedOutput(
        tokens=tokens,
        logprobs=fields["logprobs"],
        candidates=[ranked(list(top.items())) for top in tops],
        text=fields["text"],
        prompt=fields["prompt_token_ids"],
        greedy=_is_greedy(params),
        raw=params.get("logprobs_mode") != "processed_logprobs",
        stopped=finish == "stop" and not isinstance(why, str),
        error=str(why) if finish == "error" else None,
    )


def _is_greedy(params: Mapping[str, Any]) -> bool | None:
    if params.get("top_k") == 1 or params.get("top_p") == 0:
        return True
    return None if params.get("temperature") is None else params["temperature"] == 0


def ranked(candidates: Candidates) -> Candidates:
    """Best first, and equals as they were listed. A JSON object need not keep its order."""
    return sorted(candidates, key=lambda candidate: -candidate[1])


def to_scored_output(output: ComparedOutput, numbers: dict[Token, int]) -> ScoredOutput:
    """In NumPy and float64. `numbers`, which both arms share, gains a number for each new token."""

    def number(token: Token) -> int:
        return numbers.setdefault(token, len(numbers))

    shape = len(output.tokens), max(map(len, output.candidates), default=0)
    top_ids, top_logprobs = np.full(shape, NO_CANDIDATE), np.full(shape, -np.inf)
    for i, candidates in enumerate(output.candidates):
        top_ids[i, : len(candidates)] = [number(token) for token, _ in candidates]
        top_logprobs[i, : len(candidates)] = [logprob for _, logprob in candidates]
    tokens = np.array([number(token) for token in output.tokens], int)
    logprobs = np.array(output.logprobs, np.float64)
    if output.greedy is None:
        beaten = logprobs < top_logprobs.max(-1, initial=-np.inf)
        greedy = ~beaten | (top_ids[:, :1] == tokens[:, None]).any(-1)
    else:
        greedy = np.full(len(tokens), output.greedy)
    arrays: Any = np.array(len(tokens)), tokens, logprobs, greedy, top_ids, top_logprobs
    return ScoredOutput(*arrays)
