"""The host's record of one choice of one request."""

import dataclasses
import math
import random
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from jaxtyping import Float32, Int32

from fnllm.engine import checks
from fnllm.engine.adapters import Named
from fnllm.engine.explanation import Story
from fnllm.engine.grammars import Grammar, Grammars
from fnllm.engine.outputs import Completion, Update
from fnllm.engine.prompts import Prompts
from fnllm.engine.text import TextStream
from fnllm.sampling import request
from fnllm.sampling.params import SamplingParams, choice_seed
from fnllm.scheduler.arrivals import Arrival
from fnllm.scheduler.control import Route
from fnllm.scheduler.plan import Finish
from fnllm_kernels import Rating


class Gain(NamedTuple):
    """What a plan has for one sequence: some tokens, and perhaps its end."""

    tokens: list[int]
    logprobs: list[float]
    tops: list[dict[int, float]]
    finish: int
    error: str


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    request_id: Hashable
    index: int = 0
    prompt_index: int = 0
    prompt: list[int]
    source: list[int] = dataclasses.field(default_factory=list)  # The user's, for an encoder.
    params: SamplingParams  # Resolved, with this choice's seed.
    limit: int
    priority: int = 0
    deadline: int | None = None
    cache_salt: str = ""
    adapter: Named | None = None
    route: Route = Route.LOCAL
    recomputes: bool = True  # Whether it goes on after a transfer that is given up.
    grammar: Grammar | None = None
    text: TextStream | None = None
    streamed: bool = False  # Whether anyone wants an `Update` for each token,
    coalesced: bool = False  # or one for several.

    number: int = -1  # In the order of submission.
    weight_version: int = 0
    story: Story = dataclasses.field(init=False)
    row: int | None = None
    cached_tokens: int | None = None
    mishap: str = "its pages were not taken within transfer_timeout"  # If its transfer fails.
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    top_scores: list[dict[int, float]] = dataclasses.field(default_factory=list)
    reported: int = 0  # Tokens that have been in an `Update`,
    shown: int = 0  # and characters.
    cancelled: bool = False
    completion: Completion | None = None

    @property
    def scored(self) -> bool:
        return self.limit == len(self.prompt)

    def terms(self) -> tuple[Any, ...]:
        """All that was asked for."""
        adapter, rank = self.adapter and self.adapter.digest, (self.priority, self.deadline)
        return self.prompt, self.source, self.params, self.limit, self.cache_salt, adapter, rank

    def arrival(self, row: int) -> Arrival:
        number, digest = (self.adapter.number, self.adapter.digest) if self.adapter else (0, "")
        terms = self.params, self.limit, self.priority, self.deadline, self.cache_salt
        more = self.source, number, digest, self.route, self.grammar is not None
        return Arrival(row, self.prompt, *terms, *more)

    def give_up(self) -> list[Update]:
        """Ends it with the error of its transfer."""
        return self.take(Gain([], [], [], Finish.ERROR, self.mishap))

    def add_scores(self, scores: Rating, own: slice) -> None:
        """Those of the top tokens replace any that a preemption left behind."""
        if self.streamed:
            tops = top_tokens(scores.top_ids[own], scores.top_logprobs[own], self.params.logprobs)
            self.top_scores[len(self.scores) :] = tops
        self.scores += scores.logprob[own].tolist()

    def take(self, gain: Gain, interval: int = 1) -> list[Update]:
        """Adds a plan's results. A stop string may finish it where the device has not.

        If it is coalesced, it has an update for its first plan, and then about every `interval`
        tokens.
        """
        updates: list[Update] = []
        each, start, n = self.streamed and not self.coalesced, 0, len(gain.tokens)
        # An error comes after the last token, and any other finish with it.
        cuts = range(1, n + (gain.finish == Finish.ERROR)) if each or self.params.stop else ()
        for cut in *cuts, None:
            self.token_ids += gain.tokens[start:cut]
            self.logprobs += gain.logprobs[start:cut]
            self.top_logprobs += gain.tops[start:cut]
            start, finish = cut or n, 0 if cut else gain.finish
            is_due = each or (self.streamed and not cut and self._has_turn(interval))
            if self.text and (finish or is_due or self.params.stop):
                self._read_text(self.text, finish)
            if finish or (self.text and self.text.stopped_by):
                self.completion = self._complete(finish, gain.error)
                return [*updates, self._update()] if self.streamed else []
            if is_due:
                updates.append(self._update())
        return updates

    def _has_turn(self, interval: int) -> bool:
        """Sequences that began together take turns, so that every step has as many updates."""
        length = len(self.token_ids)
        is_late = not self.reported or length - self.reported >= interval
        return is_late or (length + self.number) % interval == 0

    def _update(self) -> Update:
        scored, old, self.reported = self.scored, self.reported, len(self.token_ids)
        piece = self.text.text[self.shown :] if self.text else ""
        self.shown += len(piece)
        return Update(
            request_id=self.request_id,
            index=self.index,
            token_ids=self.prompt[1 : 1 + len(self.scores)] if scored else self.token_ids[old:],
            logprobs=self.scores if scored else self.logprobs[old:],
            top_logprobs=self.top_scores if scored else self.top_logprobs[old:],
            text=piece,
            completion=self.completion,
        )

    def _read_text(self, text: TextStream, finish: int) -> None:
        hidden = finish == Finish.STOP and not self.params.include_stop_str_in_output
        ids = self.token_ids[:-1] if hidden else self.token_ids
        may_stop = len(self.token_ids) > self.params.min_tokens
        text.advance(ids, may_stop=may_stop, last=bool(finish))

    def _complete(self, finish: int, error: str) -> Completion:
        why: Any = None
        if finish == Finish.ERROR:
            why = error
        elif self.text and self.text.stopped_by:
            finish, why = Finish.STOP, self.text.stopped_by
        elif finish == Finish.STOP and self.token_ids[-1] in self.params.stop_token_ids:
            why = self.token_ids[-1]
        return Completion(
            prompt_token_ids=list(self.source or self.prompt),
            token_ids=self.token_ids,
            text=self.text.text if self.text else "",
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            finish_reason=Finish(finish).name.lower(),
            stop_reason=why,
            cached_tokens=self.cached_tokens or 0,
            seed=self.params.seed or 0,
            params=self.params,
            adapter=self.adapter.name if self.adapter else None,
            weight_version=self.weight_version,
            request_id=self.request_id,
            prompt_index=self.prompt_index,
            index=self.index,
        )


def top_tokens(
    ids: Int32[Any, "positions top"], logprobs: Float32[Any, "positions top"], wanted: int
) -> list[dict[int, float]]:
    """For each position. It leaves out tokens that have no chance, as JSON has no -inf."""
    if not wanted:
        return [{} for _ in range(len(ids))]
    rows = map(zip, ids[:, :wanted].tolist(), logprobs[:, :wanted].tolist())
    return [{token: logprob for token, logprob in row if logprob > -math.inf} for row in rows]


def choices(
    prompts: Prompts,
    grammars: Grammars,
    defaults: Mapping[str, Any],
    lead: list[int],
    seeds: random.Random,
    ids: list[int],
    params: SamplingParams | None,
    salt: str | None,
    continues: bool = False,
    **fields: Any,
) -> list[Sequence]:
    """A request's `n` sequences, with every option checked and settled."""
    params, (source, ids) = SamplingParams() if params is None else params, prompts.split(ids)
    p: Any = request.resolve(params, defaults, prompts.vocab_size, prompts.limit - len(ids))
    # Special tokens never show in the text, so a stop string that names one stands for its id.
    stop_ids = tuple(dict.fromkeys([*p.stop_token_ids, *prompts.special_ids(p.stop)]))
    seed = seeds.getrandbits(53) if p.seed is None else p.seed
    decoder = None if prompts.tokenizer is None else prompts.tokenizer.backend_tokenizer
    grammar = grammars.get(p.structured_outputs) if p.structured_outputs else None
    lead = lead if continues or grammar else []  # A grammar has matched the first space too.
    return [
        Sequence(
            index=index,
            prompt=ids,
            source=source,
            params=dataclasses.replace(
                p, n=1, seed=choice_seed(seed, index), stop_token_ids=stop_ids
            ),
            limit=len(ids) + p.max_tokens,
            cache_salt=checks.salt(salt),
            grammar=grammar,
            text=decoder and TextStream(decoder, p.stop, p.include_stop_str_in_output, lead),
            **fields,
        )
        for index in range(p.n)
    ]
