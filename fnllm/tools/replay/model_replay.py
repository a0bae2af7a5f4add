"""Computes a trace's requests again on a fresh Engine, and compares their bits.

Its schedule is another, and must make no difference.
"""

import dataclasses
import itertools
import json
from collections.abc import Hashable, Iterator

from fnllm.engine.engine import Engine
from fnllm.errors import InputError, error_context
from fnllm.fields import JsonObject
from fnllm.memory.memory_plan import IN_FORCE
from fnllm.models.checkpoint import hub
from fnllm.outputs import Completion
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.tools.replay.results import Difference
from fnllm.tracing.reader import Trace

AT_ONCE = 256
_OPTIONS = (
    *("load_format", "max_loras", "max_lora_rank", "skip_tokenizer_init"),
    # These change no bit, but let the run's compiled code serve again.
    *("kv_cache_memory_bytes", "kv_pool_ratio", "num_scheduler_steps"),
)
_MESH = "tensor_parallel_size"


@dataclasses.dataclass
class Recorded:
    row: JsonObject
    params: SamplingParams
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # Or its scores.


def check(trace: Trace, model: hub.ModelName | None) -> tuple[int, Difference | None]:
    """Returns how many tokens and scores were equal before the first difference, and that.

    It leaves out the requests that followed an update of their weights, which no trace holds.
    """
    header, equal = trace.header, 0
    with trace.blaming():
        options = {x: header.options[x] for x in _OPTIONS} | {x: header.sizing[x] for x in IN_FORCE}
    options |= {"generation_config": "none", "host_cache_bytes": 0, _MESH: header.sizing[_MESH]}
    if header.kernels == "portable":
        options["kernels"] = "portable"
    if model is None:
        if header.options["weights"]:
            raise InputError("the run began with weights in memory; give them, saved, as the model")
        with error_context("the trace's model has to be given, if it has moved"):
            hub.find(model := header.model)
    versions = (x.row["weight_version"] for x in _recorded(trace) if x.logprobs)
    if next(versions, 0) and all(versions):
        raise InputError("every request followed an update, and a trace holds no weights")
    recorded = (x for x in _recorded(trace) if x.logprobs and not x.row["weight_version"])
    with Engine(model, **options) as engine:
        while some := list(itertools.islice(recorded, AT_ONCE)):
            for x, again in zip(some, _compute(engine, some), strict=True):
                if difference := _compare(x, *again):
                    return equal + (difference.position or 0), difference
                equal += len(x.logprobs)
    return equal, None


def _recorded(trace: Trace) -> Iterator[Recorded]:
    unfinished: dict[int, Recorded] = {}
    for part in trace.parts:
        requests, outcomes = (trace.read(x, part).to_pylist() for x in ("requests", "outcomes"))
        sampled = trace.arrays("tokens", part, ["request", "token", "logprob"])
        with trace.blaming():
            unfinished |= {
                x["request"]: Recorded(x, SamplingParams(**json.loads(x["params"])))
                for x in requests
            }
            for request, token, logprob in zip(
                *(x.tolist() for x in sampled.values()), strict=True
            ):
                if token != NO_TOKEN:
                    unfinished[request].token_ids.append(token)
                    unfinished[request].logprobs.append(logprob)
            ended = [unfinished.pop(x["request"]) for x in outcomes]
            for x, outcome in zip(ended, outcomes, strict=True):
                x.logprobs += outcome["scores"]
        yield from ended
    yield from unfinished.values()


def _compute(engine: Engine, some: list[Recorded]) -> Iterator[tuple[list[int], list[float]]]:
    """Generates as many tokens as each has, however it ended."""
    for i, x in enumerate(some):
        if x.token_ids:
            ids, start = x.row["prompt"], len(x.row["prompt"]) - x.row["given_output"]
            length = x.row["given_output"] + len(x.token_ids)
            lengths = {"max_tokens": length, "min_tokens": min(x.params.min_tokens, length)}
            engine.submit(
                x.row["source"] or ids[:start],
                dataclasses.replace(x.params, **lengths, stop=()),
                output_token_ids=ids[start:],
                request_id=i,
                adapter=x.row["adapter"],
                coalesce=True,
            )
    made: dict[Hashable, Completion] = {}
    while engine.busy:
        made |= {x.request_id: x.completion for x in engine.step() if x.completion}
    for i, x in enumerate(some):
        if x.token_ids:
            given = x.row["given_output"]
            yield made[i].token_ids[given:], made[i].logprobs[given:]
        else:
            source, ids = x.row["source"], x.row["prompt"]
            keywords = {"sources": [source] if source else None, "adapter": x.row["adapter"]}
            yield [], engine.score([ids[bool(source) :]], **keywords, progress=False)[0]


def _compare(x: Recorded, token_ids: list[int], logprobs: list[float]) -> Difference | None:
    """A request that was cancelled while being scored has only its first scores."""

    def at(position: int, token_ids: list[int], logprobs: list[float]) -> JsonObject:
        token = {"token": token_ids[position]} if position < len(token_ids) else {}
        return token | {"logprob": logprobs[position] if position < len(logprobs) else None}

    for i in range(len(x.logprobs)):
        was, now = at(i, x.token_ids, x.logprobs), at(i, token_ids, logprobs)
        if repr(was) != repr(now):  # Which tells 0 from -0.
            who = {name: x.row[name] for name in ("request_id", "index")}
            return Difference(**who, position=i, recorded=was, replayed=now)
    return None
