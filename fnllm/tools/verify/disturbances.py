"""What an engine can do to a request: how to bring each about, and to tell that it happened."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fnllm.cache.layout import Layout
from fnllm.engine.core_client import IDLE_WAIT_SECONDS
from fnllm.engine.engine import Engine
from fnllm.models.hooks import Hook
from fnllm.models.weight_spec import Weights
from fnllm.outputs import Completion, Decision, Update
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.policies import max_utilization
from fnllm.tools.verify import replica_loss

Requests = Sequence[Completion]  # The reference runs, which say what to ask for.
# Of an engine, the requests, a cache salt of the disturbance's own, and perhaps the weights.
Run = Callable[..., list[Completion]]
Count = Callable[[Sequence[Decision]], int]

# A request of negative priority is an intruder: once running, it claims pages for all its length.
POLICY = max_utilization()._replace(
    reserve=lambda state, requests: jnp.where(
        (requests.priority < 0) & (requests.computed > 0), requests.limit, requests.length
    )
)
INTRUDERS = 7
PLANS_AHEAD = "plans made ahead"
SAMPLES = 128  # In a crowd, which must be large enough for cascade attention.


class Disturbance(NamedTuple):
    name: str
    run: Run
    evidence: Mapping[str, Count]  # It happened if every count is above 0.
    tier: bool = False
    overlap: bool = False
    speculation: bool = False
    workers: bool = False
    hooks: bool = False  # Whether the engine has `user_functions`, as the references' then does.
    stages: int = 0  # Of a pipeline, whatever the references had. 0 is as many as they had.
    replicas: bool = False
    kernel: str | None = None  # Some steps must have run it, and some the separate kernels.
    pools: int = 1  # The fewest that a model must have.
    causal: bool = False  # Whether it needs a prompt that no encoder reads.
    bursts: bool = False  # Whether it needs them.
    needs_weights: bool = False  # Whether `run` also takes a copy of the model's.

    @property
    def wide_batch(self) -> bool:
        """Whether it needs room for `SAMPLES` requests."""
        return self.kernel is not None

    def obstacle(self, layout: Layout) -> str | None:
        """Why it cannot happen to a model."""
        if len(layout.depths) < self.pools:
            return "the model has one pool"
        return "the model has an encoder" if self.causal and layout.cross else None


def user_functions(width: int) -> dict[str, Any]:
    """A hook and a logits processor with sums in them, whose order XLA chooses by their shape."""
    matrix = np.random.default_rng(0).standard_normal((width, 32), np.float32) / width**0.5

    def edit(state: Array, position: Array, input: Array) -> Array:
        return state + 0.1 * matrix @ (state @ matrix) - state.mean()

    def processor(logits: Array, *_: Array) -> Array:
        return logits / (1 + logits.std())

    return {"hooks": {"edit": Hook(0, edit=edit)}, "logits_processor": processor}


def _alone(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    return [out for x in requests for out in _together(engine, [x], salt)]


def _together(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    _submit(engine, requests, salt)
    return _completions(_steps(engine))


def _after_caching(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    outs = []
    for x in requests:
        _cache(engine, [x], salt)
        outs += _together(engine, [x], salt)
    return outs


def _among_samples(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """Other samples of the prompt end a few at a time, so that steps of every size follow."""
    outs = []
    for x in requests:
        _cache(engine, [x], salt)
        _submit(engine, [x], salt)
        for i in range(1, SAMPLES):
            share = 1 - math.log(i + 1, 2 * SAMPLES)
            tokens = math.ceil(share * (x.params.max_tokens or 0))
            params = SamplingParams(max_tokens=tokens, seed=i, ignore_eos=True)
            engine.submit(x.prompt_token_ids, params, cache_salt=salt, coalesce=True)
        outs += _completions(_steps(engine))
    return outs


def _in_two_turns(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """A second request goes on from where a first one finished."""

    def turn(x: Completion, known: list[int], tokens: int) -> Completion:
        params = dataclasses.replace(x.params, max_tokens=tokens)
        part = dataclasses.replace(x, prompt_token_ids=x.prompt_token_ids + known, params=params)
        return _together(engine, [part], salt)[0]

    def joined(x: Completion) -> Completion:
        total = x.params.max_tokens or 0
        head = turn(x, [], total // 2 + x.prompt_index)
        tail = turn(x, head.token_ids, total - len(head.token_ids))
        lists = "token_ids", "logprobs", "top_logprobs", "weight_versions"
        both = {name: getattr(head, name) + getattr(tail, name) for name in lists}
        return dataclasses.replace(tail, prompt_token_ids=x.prompt_token_ids, **both)

    return list(map(joined, requests))


def _after_eviction(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    _cache(engine, requests, salt)
    _prefill(engine, [[i] * (engine.max_model_len - 1) for i in range(2)], f"{salt}, evicting")
    return _together(engine, requests, salt)


def _interrupted(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """Each request meets intruders once it has its first token."""
    steps: list[list[Update]] = []
    turn = engine.sizing.pipeline_parallel_size  # The steps in which a batch passes every stage.
    for x in requests:
        _submit(engine, [x], salt)
        steps += _until_a_token(engine, x.prompt_index)
        params = SamplingParams(temperature=0, ignore_eos=True)
        intruders = [engine.submit([0], params, priority=-1) for _ in range(INTRUDERS)]
        steps += itertools.islice(_steps(engine), 4 * turn)  # In, computed, committed, and awaited.
        for intruder in intruders:
            engine.cancel(intruder)
        steps += _steps(engine)
    return _completions(steps)


def _rebalanced(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """After every step, another pool gets all that it can."""
    first, steps = engine.kv_pool_ratio, []
    _submit(engine, requests, salt)
    for number, step in enumerate(_steps(engine)):
        steps.append(step)
        if number % 2:  # The other calls hand out what the rebalance's own step gave.
            engine.rebalance([float(i == number // 2 % len(first)) for i in range(len(first))])
    engine.rebalance(first)
    return _completions(steps)


def _through_updates(
    engine: Engine, requests: Requests, salt: str, weights: Weights
) -> list[Completion]:
    """Another request computes the first prompt under wrong weights, whose KV must not be reused.

    The requests begin once the right weights are back, and go on through an update to a copy.
    """
    first = requests[0]
    engine.update_params(weights | {"embedding": -weights["embedding"]})
    _until_a_token(engine, engine.submit(first.prompt_token_ids, first.params, cache_salt=salt))
    engine.update_params(weights, running="continue")
    _submit(engine, requests, salt)
    steps = _until_a_token(engine, first.prompt_index)
    engine.update_params(weights, running="continue")
    return _completions([*steps, *_steps(engine)])


def _scored(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    def rescored(x: Completion) -> Completion:
        known, source = x.prompt_token_ids + x.token_ids, None
        if engine.is_encoder_decoder:
            known, source = x.token_ids, [x.prompt_token_ids]
        try:
            [scores] = engine.score([known], sources=source, progress=False)
        except FloatingPointError as error:
            return dataclasses.replace(x, finish_reason="error", stop_reason=str(error))
        return dataclasses.replace(x, logprobs=scores[-len(x.token_ids) :])

    return list(map(rescored, requests))


def _after_a_context(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """The output is scored twice as a continuation, and the second time reuses the prompt."""

    def rescored(x: Completion) -> Completion:
        given: Any = {"contexts": x.prompt_token_ids, "cache_salt": salt, "progress": False}
        try:
            return dataclasses.replace(x, logprobs=engine.score([x.token_ids] * 2, **given)[1])
        except FloatingPointError as error:
            return dataclasses.replace(x, finish_reason="error", stop_reason=str(error))

    return list(map(rescored, requests))


def _reading_states(engine: Engine, requests: Requests, salt: str) -> list[Completion]:
    """Steps that read hidden states run their layers one by one."""
    params = (dataclasses.replace(x.params, hidden_states=[0, -1]) for x in requests)
    reading = [dataclasses.replace(x, params=y) for x, y in zip(requests, params, strict=True)]
    return _together(engine, reading, salt)


def _cache(engine: Engine, requests: Requests, salt: str) -> None:
    """The second run of a prompt is the one that leaves a snapshot for its repeats."""
    for x in requests:
        _prefill(engine, [x.prompt_token_ids] * 2, salt)


def _prefill(engine: Engine, prompts: list[list[int]], salt: str) -> None:
    params = SamplingParams(max_tokens=1, temperature=0)
    engine.generate(prompts, params, cache_salt=salt, progress=False)


def _submit(engine: Engine, requests: Requests, salt: str) -> None:
    for x in requests:
        engine.submit(x.prompt_token_ids, x.params, request_id=x.prompt_index, cache_salt=salt)


def _steps(engine: Engine) -> Iterator[list[Update]]:
    while engine.busy:
        yield engine.step(IDLE_WAIT_SECONDS)


def _until_a_token(engine: Engine, request_id: Hashable) -> list[list[Update]]:
    steps = [engine.step()]
    while not any(x.request_id == request_id for x in steps[-1]):
        steps.append(engine.step())
    return steps


def _completions(steps: Iterable[list[Update]]) -> list[Completion]:
    finished = (x.completion for step in steps for x in step if x.completion and _is_judged(x))
    return sorted(finished, key=attrgetter("request_id"))


def _is_judged(record: Any) -> bool:
    """Requests that only disturb have the ids that the engine makes up, which are text."""
    return isinstance(record.request_id, int)


def _sum(value: Callable[[Decision], int]) -> Count:
    return lambda decisions: sum(value(x) for x in decisions if _is_judged(x))


def _shared_steps(decisions: Sequence[Decision]) -> int:
    steps = [x.step for x in decisions if x.tokens and _is_judged(x)]
    return len({step for step, following in itertools.pairwise(steps) if step == following})


def _resizes(decisions: Sequence[Decision]) -> int:
    sizes = [x.free for x in decisions if x.reason == "resized" and x.pool == 0]
    return sum(old != new for old, new in itertools.pairwise(sizes))


_CHUNKS = {"further chunks": _sum(lambda x: x.reason == "continued" and x.tokens > 1)}
_BURSTS = {"runs of bursts": _sum(lambda x: x.steps > 1)}
_AHEAD = {PLANS_AHEAD: _sum(lambda x: x.in_flight > 0)}
_RESTORED = {"pages restored": _sum(lambda x: x.restored)}
_SUSPENDED = {"suspensions": _sum(lambda x: x.reason == "suspended")} | _RESTORED
_MOVED = {"changes of ratio": _resizes, "live pages moved": lambda xs: sum(x.moved for x in xs)}
_PREEMPTED = {"preemptions": _sum(lambda x: x.reason == "preempted")}
_OUTDATED = {"requests recomputed": _sum(lambda x: x.reason == "outdated")}
_STARTED = {"sequences": lambda xs: sum(x.reason == "started" for x in xs)}
_REUSED = {"tokens reused": _sum(lambda x: x.reused)}
_SHARED = {"tokens reused": lambda xs: sum(x.reused for x in xs)}
_VERDICTS = {
    "drafts accepted": _sum(lambda x: x.accepted),
    "drafts rejected": _sum(lambda x: x.drafts - x.accepted),
}
_NEXT_TURN = Disturbance("next turn", _in_two_turns, _REUSED, tier=True, causal=True)
_MEMORY = [
    Disturbance("host restore", _after_eviction, _RESTORED, tier=True, causal=True),
    Disturbance("suspension", _interrupted, _SUSPENDED, tier=True),
    Disturbance("rebalance", _rebalanced, _MOVED, tier=True, pools=2),
]


def in_stages(x: Disturbance, stages: int) -> Disturbance:
    return x._replace(name=f"{x.name}, {stages} stages", stages=stages, causal=True)


def _combined(x: Disturbance, switch: str, evidence: Mapping[str, Count]) -> Disturbance:
    changes: Any = {"name": f"{x.name}, {switch}", "evidence": {**x.evidence, **evidence}}
    return x._replace(**changes | {switch: True})


_SPECULATIVE = [
    Disturbance("speculation", _together, _VERDICTS, tier=True, speculation=True),
    *(_combined(x, "speculation", _VERDICTS) for x in [_NEXT_TURN, *_MEMORY]),
]
_FETCHED = {
    "pages fetched": _sum(lambda x: x.fetched),
    "transfers completed": _sum(lambda x: x.reason == "received"),
}
_TRANSFER = Disturbance(
    "transfer, overlap", _together, _FETCHED | _AHEAD, overlap=True, workers=True, causal=True
)
_UPDATE = Disturbance(
    "weight update", _through_updates, _OUTDATED, tier=True, causal=True, needs_weights=True
)
_BATCHING = Disturbance("batching", _together, {"shared steps": _shared_steps})
DISTURBANCES = [
    Disturbance("chunks", _alone, _CHUNKS, causal=True),
    Disturbance("bursts", _alone, _BURSTS, bursts=True),
    _BATCHING,
    Disturbance("prefix hit", _after_caching, _REUSED, causal=True),
    Disturbance("preemption", _interrupted, _PREEMPTED),
    Disturbance("scoring", _scored, _STARTED),
    Disturbance("shared context", _after_a_context, _SHARED, causal=True),
    Disturbance("hidden states", _reading_states, _STARTED),
    _NEXT_TURN,
    *_MEMORY,
    Disturbance("overlap", _together, _AHEAD, tier=True, overlap=True),
    *(_combined(x, "overlap", _AHEAD) for x in [*_MEMORY, _UPDATE]),
    *_SPECULATIVE,
    *(_combined(x, "overlap", _AHEAD) for x in _SPECULATIVE),
    Disturbance("hooks, batching", _together, {"shared steps": _shared_steps}, hooks=True),
    Disturbance("persistent kernel", _among_samples, {}, overlap=True, kernel="persistent"),
    Disturbance("cascade attention", _among_samples, _REUSED, overlap=True, kernel="cascade"),
    *(in_stages(x, 2) for x in [_BATCHING._replace(tier=True), *_MEMORY]),
    in_stages(_combined(_SPECULATIVE[0], "overlap", _AHEAD), 4),
    _TRANSFER,
    _combined(_TRANSFER, "speculation", _VERDICTS),
    Disturbance("replica loss", replica_loss.run, replica_loss.EVIDENCE, replicas=True),
]
