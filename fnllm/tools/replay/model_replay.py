"""Computes a trace's requests again on a fresh Engine, and compares their bits.

Its schedule is another, and must make no difference.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Hashable, Iterator

import pyarrow as pa
from pyarrow import compute

from fnllm.engine.engine import Engine
from fnllm.errors import InputError, error_context
from fnllm.memory.memory_plan import IN_FORCE
from fnllm.models.checkpoint import hub
from fnllm.models.weight_formats import WIDENED
from fnllm.outputs import Completion
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.plan import NO_TOKEN
from fnllm.tools.replay.results import Difference
from fnllm.tracing.reader import Trace
from fnllm.tracing.trace_format import options_of, pooling_of
from fnllm.validation import JsonObject

Generated = tuple[list[int], list[float]]  # Token ids, and their logprobs or the scores.

AT_ONCE = 256
_OPTIONS = (
    *("load_format", "max_loras", "max_lora_rank", "skip_tokenizer_init"),
    # These change no bit, but let the run's compiled code serve again.
    *("kv_cache_memory_bytes", "kv_pool_ratio", "num_scheduler_steps"),
)
_SIZES = *IN_FORCE, "tensor_parallel_size"


@dataclasses.dataclass
class RecordedRequest:
    row: JsonObject
    params: SamplingParams | None  # None if it embeds or classifies.
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # Or its scores.


def check(trace: Trace, model: hub.ModelName | None) -> tuple[int, Difference | None]:
    """Returns how many tokens and scores were equal before the first difference, and that.

    It leaves out the tokens that followed an update of their weights, which no trace holds.
    """
    header, equal = trace.header, 0
    with trace.blaming():
        options = {x: header.options[x] for x in _OPTIONS} | {x: header.sizing[x] for x in _SIZES}
        options["pipeline_parallel_size"] = header.sizing.get("pipeline_parallel_size")
        options["tokenizer"] = header.options.get("tokenizer")  # Constraints and stops need it.
    options |= {"generation_config": "none", "host_cache_bytes": 0}
    options["quantization"] = options["quantization"] or WIDENED
    if header.kernels != "pallas":  # Each back end has bits of its own.
        options["kernels"] = header.kernels
    if own := [x for x in ("hooks", "logits_processor") if header.options.get(x)]:
        raise InputError(f"the run's {own[0]} had the user's own code, which no trace holds")
    if model is None:
        if header.options["weights"]:
            raise InputError("the run began with weights in memory; give them, saved, as the model")
        with error_context("the trace's model has to be given, if it has moved"):
            hub.find(model := header.model)
    if updated_requests(trace) and not any(x.logprobs for x in _recorded(trace)):
        raise InputError("every request followed an update, and a trace holds no weights")
    recorded = (x for x in _recorded(trace) if x.logprobs)
    masked = (x.params for x in _recorded(trace) if x.params)
    if any(x.structured_outputs or x.thinking_token_budget is not None for x in masked):
        options["chat_template"] = header.options.get("chat_template")  # It has thinking, or not.
    with Engine(model, **options) as engine:
        while batch := list(itertools.islice(recorded, AT_ONCE)):
            for x, again in zip(batch, _compute(engine, batch), strict=True):
                if difference := _compare(x, again):
                    return equal + (difference.position or 0), difference
                equal += len(x.logprobs)
    return equal, None


def updated_requests(trace: Trace) -> dict[int, int]:
    """For each request that had other weights than the run's first, the step from which it did."""
    first = trace.header.options.get("weight_version", 0)
    columns = ["event", "step", "time", "requests", "weight_version"]
    events = trace.whole("events", columns)
    is_update = compute.is_in(events["event"], pa.array(["updated", "adapter_updated"]))
    updates = events.filter(is_update).to_pylist()
    # A caller may give the first weights' number to others too.
    reused = min((x["time"] for x in updates if x["weight_version"] == first), default=math.inf)
    requests = trace.whole("requests", ["request", "time", "weight_version"]).to_pylist()
    later = (x for x in requests if x["weight_version"] != first or x["time"] >= reused)
    continued = {request: x["step"] for x in reversed(updates) for request in x["requests"]}
    return continued | {x["request"]: 0 for x in later}


def _recorded(trace: Trace) -> Iterator[RecordedRequest]:
    """With the tokens and scores that the run's first weights gave."""
    unfinished: dict[int, RecordedRequest] = {}
    updated = updated_requests(trace)
    for part in trace.parts:
        requests, outcomes = (trace.read(x, part).to_pylist() for x in ("requests", "outcomes"))
        columns = trace.arrays("tokens", part, ["request", "plan", "token", "logprob"])
        sampled = [x.tolist() for x in columns.values()]
        with trace.blaming():
            for row in requests:
                params = None if pooling_of(row) else SamplingParams(**options_of(row))
                unfinished[row["request"]] = RecordedRequest(row, params)
            for request, plan, token, logprob in zip(*sampled, strict=True):
                counts = token != NO_TOKEN and plan < updated.get(request, math.inf)
                if counts and unfinished[request].params:
                    unfinished[request].token_ids.append(token)
                    unfinished[request].logprobs.append(logprob)
            ended = [unfinished.pop(x["request"]) for x in outcomes]
            for x, outcome in zip(ended, outcomes, strict=True):
                x.logprobs += [] if outcome["request"] in updated else outcome["scores"]
        yield from ended
    yield from unfinished.values()


def _compute(engine: Engine, batch: list[RecordedRequest]) -> Iterator[Generated]:
    """Generates as many tokens as each request has, however it ended."""
    for i, request in enumerate(batch):
        if request.token_ids and request.params:
            row, params = request.row, request.params
            ids, start = row["prompt"], len(row["prompt"]) - row["given_output"]
            length = row["given_output"] + len(request.token_ids)
            lengths = {"max_tokens": length, "min_tokens": min(params.min_tokens, length)}
            params = dataclasses.replace(params, truncate_prompt_tokens=None)  # That is done.
            engine.submit(
                row["source"] or ids[:start],
                dataclasses.replace(params, **lengths, stop=(), hidden_states=None),
                output_token_ids=ids[start:],
                request_id=i,
                adapter=row["adapter"],
                coalesce=True,
            )
    completions: dict[Hashable, Completion] = {}
    while engine.busy:
        completions |= {x.request_id: x.completion for x in engine.step() if x.completion}
    for i, request in enumerate(batch):
        if request.token_ids:
            start = request.row["given_output"]
            yield completions[i].token_ids[start:], completions[i].logprobs[start:]
        elif options := pooling_of(request.row):
            task = options.pop("task")
            options = (options if task == "embed" else {}) | {"adapter": request.row["adapter"]}
            pool = engine.embed if task == "embed" else engine.classify
            yield [], pool([request.row["prompt"]], **options, progress=False)[0].tolist()
        else:
            source, ids = request.row["source"], request.row["prompt"]
            keywords = {"sources": [source] if source else None, "adapter": request.row["adapter"]}
            [scores] = engine.score([ids[bool(source) :]], **keywords, progress=False)
            yield [], scores[json.loads(request.row["params"]).get("read_from", 0) :]


def _compare(request: RecordedRequest, again: Generated) -> Difference | None:
    """A request that was cancelled while being scored has only its first scores."""

    def at(position: int, token_ids: list[int], logprobs: list[float]) -> JsonObject:
        token = {"token": token_ids[position]} if position < len(token_ids) else {}
        return token | {"logprob": logprobs[position] if position < len(logprobs) else None}

    for i in range(len(request.logprobs)):
        recorded, replayed = at(i, request.token_ids, request.logprobs), at(i, *again)
        if repr(recorded) != repr(replayed):  # Which tells 0 from -0.
            who = {name: request.row[name] for name in ("request_id", "index")}
            return Difference(**who, position=i, recorded=recorded, replayed=replayed)
    return None
