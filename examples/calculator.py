"""A multi-turn environment: arithmetic problems, and a calculator that the model can call.

The model calls the calculator by writing an equals sign, and ends its episode with a new line.
Text is never tokenized a second time, so the trainer sees the very tokens that were sampled, and
each turn reuses the KV of the turn before.
"""

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import fnllm

MAX_TURNS, MAX_TURN_TOKENS, CALL_BONUS = 3, 12, 0.1
WORKED_EXAMPLE = "5 times 7 plus 4: 5*7= 35, 35+4= 39\n"
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALL = re.compile(r"[, ]*(\d{1,5}) *([-+*]) *(\d{1,5}) *")


class Problem(NamedTuple):
    a: int
    b: int
    c: int

    @property
    def prompt(self) -> str:
        return f"{WORKED_EXAMPLE}{self.a} times {self.b} plus {self.c}:"

    @property
    def answer(self) -> int:
        return self.a * self.b + self.c


@dataclasses.dataclass
class Episode:
    """The prompt, the model's turns and the calculator's replies, as one sequence."""

    problem: Problem
    seed: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    mask: list[bool] = dataclasses.field(default_factory=list)  # True where the model sampled.
    logprobs: list[float] = dataclasses.field(default_factory=list)  # 0 where it did not.
    results: list[int] = dataclasses.field(default_factory=list)  # Of its well-formed calls.

    def extend(self, tokens: list[int], logprobs: list[float] | None = None) -> None:
        self.tokens += tokens
        self.mask += [logprobs is not None] * len(tokens)
        self.logprobs += logprobs or [0.0] * len(tokens)

    @property
    def is_solved(self) -> bool:
        return self.results[-1:] == [self.problem.answer]

    @property
    def reward(self) -> float:
        return self.is_solved + CALL_BONUS * bool(self.results)


def calculate(text: str) -> int | None:
    """The value of a single operation. Any other text has none, and ends the episode."""
    call = CALL.fullmatch(text)
    return OPERATORS[call[2]](int(call[1]), int(call[3])) if call else None


def run_episodes(
    engine: fnllm.Engine,
    problems: Sequence[Problem],
    seeds: Sequence[int],
    temperature: float,
    adapter: str | None = None,
) -> list[Episode]:
    """Plays one episode for each problem, all in the same batches."""
    options = {"temperature": temperature, "max_tokens": MAX_TURN_TOKENS, "stop": ["=", "\n"]}
    episodes = playing = [Episode(*x) for x in zip(problems, seeds, strict=True)]
    for episode in episodes:
        episode.extend(engine.tokenize(episode.problem.prompt))
    for _ in range(MAX_TURNS):
        # Randomness also depends on the position, so one seed serves all of an episode's turns.
        params = [fnllm.SamplingParams(seed=x.seed, **options) for x in playing]
        turns = engine.generate([x.tokens for x in playing], params, adapter=adapter)
        for episode, turn in zip(playing, turns, strict=True):
            if turn.finish_reason == "error":
                raise FloatingPointError(turn.stop_reason)
            episode.extend(turn.token_ids, turn.logprobs)
            if turn.stop_reason == "=" and (result := calculate(turn.text)) is not None:
                episode.results.append(result)
                episode.extend(engine.tokenizer.encode(f" {result}", add_special_tokens=False))
        playing = [x for x in playing if not x.mask[-1]]
    return episodes
