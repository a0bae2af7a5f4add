"""The host's record of one choice of one request."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int32

from fnllm.arrays import HostOrDevice
from fnllm.device.pooling import PoolingParams
from fnllm.device.user_functions import RequestInputs
from fnllm.inputs.lora_registry import LoraRequest
from fnllm.outputs import Completion, Update
from fnllm.requests.core_request import EngineCoreRequest
from fnllm.requests.explanation import RequestTimeline
from fnllm.requests.readings import SequenceReadings
from fnllm.requests.reasoning_parser import ReplyDetokenizer
from fnllm.requests.score_cache import ScoreCache, SharedScores
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.events import Arrival
from fnllm.scheduler.plan import Finish
from fnllm.scheduler.state import Route
from fnllm.structured_output.grammar_compiler import Grammar
from fnllm.structured_output.token_masker import BadWordMasks, TokenMasker
from fnllm_kernels import TokenLogprobs


class StepOutput(NamedTuple):
    """What a plan has for one sequence: some tokens, and perhaps its end."""

    tokens: list[int]
    logprobs: list[float]
    tops: list[dict[int, float]]
    finish: int
    error: str


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    request: EngineCoreRequest | None = None  # A prefill worker's and the simulator's have none.
    request_id: Hashable
    index: int = 0
    choices: int = 1  # The request's `n`.
    prompt_index: int = 0
    prompt: list[int]
    source: list[int] = dataclasses.field(default_factory=list)  # The user's, for an encoder.
    given_output: int = 0  # The first of `token_ids`, which the user gave. They are scored.
    given_finish: int = Finish.NOT_YET  # If those end the output already.
    chat_template_date: str | None = None
    params: SamplingParams  # Resolved, with this choice's seed.
    pooling: PoolingParams | None = None  # If set, its one sample is dropped.
    scores_from: int = 0  # If it is scored, the position that gives the first score.
    user_inputs: RequestInputs = dataclasses.field(default_factory=RequestInputs)
    readings: SequenceReadings | None = None
    limit: int
    priority: int = 0
    deadline: int | None = None
    cache_salt: str = ""
    whole_pages: bool = False  # Whether it may reuse no part of a page.
    adapter: LoraRequest | None = None
    route: Route = Route.LOCAL
    recomputes: bool = True  # Whether it goes on after a transfer that is given up.
    grammar: Grammar | None = None
    bad_words: BadWordMasks | None = None
    detokenizer: ReplyDetokenizer | None = None
    streamed: bool = False  # Whether anyone wants an `Update` for each token,
    coalesced: bool = False  # or one for several.

    number: int = -1  # In the order of submission.
    weight_version: int = 0  # For the tokens to come.
    weights_replaced: bool = False  # Since its submission.
    timeline: RequestTimeline = dataclasses.field(init=False)
    row: int | None = None
    cached_tokens: int | None = None
    # What is reported if its transfer fails.
    transfer_error: str = "its pages were not taken within transfer_timeout"
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    weight_versions: list[int] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    top_scores: list[dict[int, float]] = dataclasses.field(default_factory=list)
    shared_scores: SharedScores | None = None  # It has those before `scores_from`, if it borrows.
    state_sum: Float32[np.ndarray, " width"] | None = None  # Until it has its `vector`.
    vector: Float32[np.ndarray, " outputs"] | None = None
    reported: int = 0  # Tokens that have been in an `Update`.
    cancelled: bool = False
    never_admitted: bool = False  # Whether it failed because the policy held it back for good.
    finish: int = Finish.NOT_YET  # The device's, which knows nothing of stop strings.
    completion: Completion | None = None

    @property
    def scored(self) -> bool:
        return self.limit == len(self.prompt)

    @property
    def is_scoring(self) -> bool:
        return not (self.cancelled or self.completion or self.weights_replaced)

    @property
    def lacks_scores(self) -> bool:
        """Whether scores that it has borrowed never came, or came from weights that are gone."""
        shared = self.shared_scores
        return bool(
            shared and shared.borrowed and (self.weights_replaced or not shared.have_arrived)
        )

    @property
    def constrained(self) -> bool:
        return bool(self.grammar or self.bad_words)

    @property
    def states_from(self) -> int | None:
        """The first position whose hidden state the host reads, if it reads any."""
        if self.pooling is None:
            return 0 if self.readings else None
        return 0 if self.pooling.pooling == "mean" else len(self.prompt) - 1

    @property
    def start_length(self) -> int:
        return len(self.prompt) + self.given_output

    @property
    def start_tokens(self) -> list[int]:
        """What the scheduler takes for its prompt."""
        given = self.token_ids[: self.given_output]
        return self.prompt + given if given else self.prompt

    def token_masker(self) -> TokenMasker:
        """A new masker, at the end of the given output."""
        masker = TokenMasker(self.grammar, self.params.stop_token_ids, self.bad_words, self.prompt)
        if not self.given_finish:
            masker.advance(self.given_output, self.token_ids[: self.given_output])
        return masker

    def arrival(self, row: int) -> Arrival:
        number, digest = (self.adapter.number, self.adapter.digest) if self.adapter else (0, "")
        # No cache holds hidden states, so pooled tokens are computed, as given output is.
        unread = self.states_from
        given = self.start_length - 1 - (unread or 0) if self.pooling else self.given_output
        return Arrival(
            row=row,
            prompt=self.start_tokens,
            params=self.params,
            limit=self.limit,
            choices=self.choices,
            priority=self.priority,
            deadline=self.deadline,
            cache_salt=self.cache_salt,
            source=self.source,
            adapter=number,
            adapter_digest=digest,
            route=self.route,
            constrained=self.constrained or unread is not None,
            given_output=given,
            whole_pages=self.whole_pages,
            number=self.number,
            edits=self.user_inputs.edits,
            read_from=0 if self.readings else self.scores_from or None,
        )

    def fail(self, error: str) -> list[Update]:
        return self.append(StepOutput([], [], [], Finish.ERROR, error))

    def share_scores(self, cache: ScoreCache) -> None:
        """If it is scored whole, it borrows the scores that others have, and lends the rest."""
        if not self.scores_from:
            self.shared_scores = cache.share(self, self.arrival(0).scope.tobytes(), self.prompt)
            # Its KV match ends at the last token that it borrows, one short of a block's end.
            self.scores_from, self.whole_pages = self.shared_scores.borrowed, False

    def forget_scores(self) -> None:
        """After it was cancelled, so that it can be submitted again."""
        self.cancelled, self.cached_tokens, self.shared_scores = False, None, None
        self.scores_from, self.scores, self.top_scores = 0, [], []

    def add_scores(self, scores: TokenLogprobs, span: slice, position: int) -> None:
        """`span` has the scores of the tokens that follow those from `position` on."""
        if self.shared_scores and not self.weights_replaced:
            self.shared_scores.fill(scores, span, position)
        own = slice(span.start + max(self.scores_from - position, 0), span.stop)
        likeliest = scores.top_ids[own], scores.top_logprobs[own]
        self.top_scores += top_tokens(*likeliest, self.params.logprobs)
        self.scores += scores.logprob[own].tolist()

    def restart_scores(self, position: int) -> None:
        """Drops those that a preemption left behind, from `position` on."""
        kept = max(position - self.scores_from, 0)
        del self.scores[kept:], self.top_scores[kept:]

    def all_scores(self) -> tuple[list[int], list[float], list[dict[int, float]]]:
        """The tokens that are scored so far, their logprobs, and the likeliest in their places."""
        end = self.scores_from + 1 + len(self.scores)
        if not (self.shared_scores and self.scores_from) or self.lacks_scores:
            return self.prompt[self.scores_from + 1 : end], self.scores, self.top_scores
        logprobs, *likeliest = self.shared_scores.read()
        tops = top_tokens(likeliest[0], likeliest[1], self.params.logprobs)
        return self.prompt[1:end], logprobs.tolist() + self.scores, tops + self.top_scores

    def add_states(self, states: Float[np.ndarray, "tokens width"], position: int) -> None:
        """Of the tokens from `position` on. They are added one by one, so chunks change no bit."""
        assert self.states_from is not None
        if (unread := self.states_from - position) >= 0:  # Perhaps again, after a preemption.
            self.state_sum = np.zeros(states.shape[1], np.float32)
        for state in states[max(unread, 0) :].astype(np.float32):
            self.state_sum += state

    def score_given_output(self, scores: TokenLogprobs, span: slice, position: int) -> None:
        """`span` has the scores of the tokens that follow those from `position` on."""
        if self.weight_versions:  # They have all been scored, perhaps by earlier weights.
            return
        shift = position + 1 - len(self.prompt) - span.start  # From a score to its output token.
        start, stop = max(span.start, -shift), min(span.stop, self.given_output - shift)
        if start < stop and self.params.logprobs_mode == "raw_logprobs":
            rated, given = slice(start, stop), slice(start + shift, stop + shift)
            self.logprobs[given] = scores.logprob[rated].tolist()
            likeliest = scores.top_ids[rated], scores.top_logprobs[rated]
            self.top_logprobs[given] = top_tokens(*likeliest, self.params.logprobs)

    def append(self, output: StepOutput, interval: int = 1) -> list[Update]:
        """Adds a plan's results. A stop string may finish it where the device has not.

        If it is coalesced, it has an update for its first plan, and then about every `interval`
        tokens.
        """
        if self.given_finish and output.finish == Finish.LENGTH:  # The device only scored it.
            output = output._replace(finish=self.given_finish)
        updates: list[Update] = []
        each, start, n = self.streamed and not self.coalesced, 0, len(output.tokens)
        # An error comes after the last token, and any other finish with it.
        cuts = range(1, n + (output.finish == Finish.ERROR)) if each or self.params.stop else ()
        for cut in *cuts, None:
            self.token_ids += output.tokens[start:cut]
            self.logprobs += output.logprobs[start:cut]
            self.top_logprobs += output.tops[start:cut]
            # The first time, this also covers the given output, which the same weights scored.
            unversioned = len(self.token_ids) - len(self.weight_versions)
            self.weight_versions += [self.weight_version] * unversioned
            start, finish = cut or n, 0 if cut else output.finish
            is_due = each or (self.streamed and not cut and self._has_turn(interval))
            if self.detokenizer and (finish or is_due or self.params.stop):
                self._read_text(self.detokenizer, finish)
            if finish or (self.detokenizer and self.detokenizer.stopped_by):
                self.finish, self.completion = finish, self._complete(finish, output.error)
                return [*updates, self._update()] if self.streamed else []
            if is_due:
                updates.append(self._update())
        return updates

    def _has_turn(self, interval: int) -> bool:
        """Sequences that began together take turns, so that every step has as many updates."""
        length = len(self.token_ids)
        is_late = self.reported == self.given_output or length - self.reported >= interval
        return is_late or (length + self.number) % interval == 0

    def _update(self) -> Update:
        old, self.reported = self.reported, len(self.token_ids)
        if self.scored:
            token_ids, logprobs, tops = self.all_scores()
            versions = [self.weight_version] * len(logprobs)
        else:
            token_ids, logprobs = self.token_ids[old:], self.logprobs[old:]
            tops, versions = self.top_logprobs[old:], self.weight_versions[old:]
        return Update(
            request_id=self.request_id,
            index=self.index,
            token_ids=token_ids,
            logprobs=logprobs,
            top_logprobs=tops,
            weight_versions=versions,
            weights_replaced=self.weights_replaced,
            **self.detokenizer.take() if self.detokenizer else {"text": ""},
            completion=self.completion,
            vector=self.vector,
        )

    def _read_text(self, text: ReplyDetokenizer, finish: int) -> None:
        if text.stopped_by:  # By the given output.
            return
        hidden = finish == Finish.STOP and not self.params.include_stop_str_in_output
        ids = self.token_ids[:-1] if hidden else self.token_ids
        may_stop = len(self.token_ids) > self.params.min_tokens
        text.advance(ids, may_stop=may_stop, last=bool(finish))

    def _complete(self, finish: int, error: str) -> Completion:
        why: Any = None
        if finish == Finish.ERROR:
            why = error
        elif self.detokenizer and self.detokenizer.stopped_by:
            finish, why = Finish.STOP, self.detokenizer.stopped_by
        elif finish == Finish.STOP and self.token_ids[-1] in self.params.stop_token_ids:
            why = self.token_ids[-1]
        computed = len(self.prompt) + len(self.token_ids) - 1
        hidden_states, hook_outputs = self.readings.take(computed) if self.readings else ({}, {})
        return Completion(
            prompt_token_ids=list(self.source or self.prompt),
            token_ids=self.token_ids,
            **self.detokenizer.whole() if self.detokenizer else {"text": ""},
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            finish_reason=Finish(finish).name.lower(),
            stop_reason=why,
            cached_tokens=self.cached_tokens or 0,
            seed=self.params.seed or 0,
            params=self.params,
            adapter=self.adapter.name if self.adapter else None,
            weight_version=self.weight_version,
            weight_versions=self.weight_versions,
            chat_template_date=self.chat_template_date,
            request_id=self.request_id,
            prompt_index=self.prompt_index,
            index=self.index,
            hidden_states=hidden_states,
            hook_outputs=hook_outputs,
        )


def top_tokens(
    ids: Int32[HostOrDevice, "positions top"],
    logprobs: Float32[HostOrDevice, "positions top"],
    wanted: int,
) -> list[dict[int, float]]:
    """For each position. It leaves out tokens that have no chance, as JSON has no -inf."""
    if not wanted:
        return [{} for _ in range(len(ids))]
    rows = map(zip, ids[:, :wanted].tolist(), logprobs[:, :wanted].tolist())
    return [{token: logprob for token, logprob in row if logprob > -math.inf} for row in rows]
