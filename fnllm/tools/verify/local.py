"""Checks the promise of exactness for one model on this machine."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnllm import platforms
from fnllm.arrays import ceil_div
from fnllm.cache.layout import Layout
from fnllm.config.options import EngineOptions
from fnllm.config.static import models_of
from fnllm.device import cascade
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.memory import planner
from fnllm.memory.memory_plan import FORMATS
from fnllm.models.checkpoint import hub, loader
from fnllm.models.kv_layout import arrange, unit_bytes
from fnllm.models.spec import Model
from fnllm.outputs import Completion
from fnllm.sampling.params import SamplingParams
from fnllm.tools.compare.comparison import compare
from fnllm.tools.verify import replica_loss
from fnllm.tools.verify.disturbances import (
    DISTURBANCES,
    INTRUDERS,
    PLANS_AHEAD,
    POLICY,
    SAMPLES,
    Disturbance,
    user_functions,
)
from fnllm.validation import JsonObject, integer
from fnllm_kernels import Backend

DRAFTING = "speculative_tokens", "speculative_history", "draft_model", "drafter"
OPTIONS = (
    *DRAFTING,
    *FORMATS,
    "revision",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "page_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kernels",
    "load_format",
)
SWITCHES = "tier", "overlap", "speculation", "workers", "wide_batch", "hooks", "stages", "replicas"
LONGEST = 2**16  # A reference run is one chunk.
PAGES = 20  # In the longest request, unless a window calls for more. On a GPU, two KV splits.
STATES = 3  # For each request: its own, and two snapshots.
# Output of only two tokens repeats itself, so that there are drafts both to accept and to reject.
TWO_TOKENS = {"logit_bias": {0: 100, 1: 100}}
# A transfer that went wrong must not pass by being recomputed, nor fail for a slow compiler.
WORKERS = {"prefill_workers": 1, "kv_load_failure_policy": "fail", "transfer_timeout": 600}
SAMPLERS: tuple[JsonObject, ...] = (
    {"temperature": 4, **TWO_TOKENS},
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1},
    {"temperature": 0, **TWO_TOKENS},
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    disturbance: str
    happened: bool = False
    evidence: dict[str, int] = dataclasses.field(default_factory=dict)
    verdict: str  # The kind of the first request that is not identical, or why there is none.
    ok: bool | None  # None where this model's engine has no such thing.
    differing: int = 0  # Requests.
    request: int | None = None  # The first of them,
    position: int | None = None  # its first token whose bits differ,
    reason: str | None = None  # and what else is known, such as which run ended in an error.


class Setup(NamedTuple):
    """Requests, and the options of an engine that holds just two of the longest."""

    prompts: list[list[int]]
    params: list[SamplingParams]
    alone: JsonObject
    disturbed: Callable[..., JsonObject]  # From `SWITCHES`.
    layout: Layout
    pipeline_obstacle: Callable[[Disturbance], str | None]


def verify(
    model: hub.ModelName, disturbances: Sequence[Disturbance] = DISTURBANCES, **options: object
) -> Iterator[Outcome]:
    """Runs requests alone, and then under each disturbance. `options` are among `OPTIONS`."""
    model = hub.at_revision(model, options.pop("revision", None))  # type: ignore[arg-type]
    setup = set_up(model, options)
    with _engine(model, setup.alone) as alone:
        references = alone.generate(setup.prompts, setup.params, progress=False)
        unused = _unused_kernels(alone, setup)
        task = _pooling_task(model)
        vectors: Any = task and _pooled(alone, task, setup.prompts)
    for switches, group in itertools.groupby(disturbances, attrgetter(*SWITCHES)):
        with contextlib.ExitStack() as stack:
            engine: Engine | None = None
            for x in group:
                if (
                    why := x.obstacle(setup.layout)
                    or setup.pipeline_obstacle(x)
                    or unused.get(x.kernel)
                ):
                    yield _not_applicable(x, why)
                    continue
                # Before the disturbed engine starts, so that only one engine holds memory.
                own = _references_with_hooks(model, setup) if x.hooks else references
                engine = engine or stack.enter_context(started(model, setup.disturbed(*switches)))
                if x.needs_weights:
                    yield _check_with_weights(engine, references, x, model, options)
                else:
                    yield _check(engine, own, x)
    if task:
        with started(model, setup.disturbed(tier=True, overlap=True, speculation=False)) as engine:
            yield _check_pooling(engine, task, setup.prompts, vectors)


def _references_with_hooks(model: hub.ModelName, setup: Setup) -> list[Completion]:
    """The reference runs. Only the processed logprobs of a sample show a processor's bits."""
    mode: Any = {"logprobs_mode": "processed_logprobs"}
    params = [dataclasses.replace(x, **mode) if x.temperature else x for x in setup.params]
    functions = user_functions(loader.read_model(hub.find(model)).width)
    with _engine(model, setup.alone | functions) as alone:
        return alone.generate(setup.prompts, params, progress=False)


@contextlib.contextmanager
def started(model: hub.ModelName, options: JsonObject) -> Iterator[Engine]:
    """An engine, warmed up on an accelerator, where its programs then compile side by side."""
    with _engine(model, options) as engine:
        if platforms.current().warm_up:
            engine.warm_up()
        yield engine


def _engine(model: hub.ModelName, options: JsonObject) -> Engine:
    """With no LM head the embedding serves as one, since any logits show the states' bits."""
    engine = Engine(model, **options)
    engine.generates = True
    return engine


def set_up(model: hub.ModelName, options: JsonObject) -> Setup:
    parsed = EngineOptions(**options)
    shard = functools.partial(Model.for_devices, devices=parsed.tensor_parallel_size)
    spec = shard(loader.read_model(hub.find(model)))
    page = parsed.page_size or platforms.current().page_size
    dtype = loader.resolve_dtype(parsed.dtype)
    layout = arrange([spec], page, dtype, fp8=parsed.fp8_cache)[0]
    wanted = max(PAGES * page, *(x + 8 * page for x in layout.windows if x), 64)
    length = parsed.max_model_len or min(wanted, spec.context_length)
    integer(2, min(spec.context_length, LONGEST))("max_model_len for this model", length)
    if length < max(4 * page, 64):
        raise InputError(
            f"verify needs a max_model_len of 64 and of 4 pages of {page}, not {length}"
        )
    if (parsed.max_num_seqs or INTRUDERS + 1) <= INTRUDERS:
        raise InputError(f"verify needs a max_num_seqs of {INTRUDERS + 1}, to crowd a request out")
    chunk = parsed.max_num_batched_tokens or max(min(4 * page, length // 4), 8)
    new_tokens = max(page + 8, 24)

    drafting = {"speculative_tokens": 3} | {x: options[x] for x in DRAFTING if x in options}
    drafts = integer(1, 16)("speculative_tokens to verify", drafting["speculative_tokens"])
    models = list(map(shard, models_of(spec, planner.read_draft_model(spec, parsed))))

    given_stages = parsed.pipeline_parallel_size

    def sizes(
        chunk: int, requests: int, speculation: bool, stages: int, samples: int = 0
    ) -> JsonObject:
        """For so many of the longest requests, and so many more samples of their prompts."""
        in_use = models if speculation else [spec]
        pools, (whole, *_) = arrange(in_use, page, dtype, speculation * drafts, parsed.fp8_cache)
        units, longest = [requests * x for x in pools.least_units(length, chunk)], length
        if pools.recurrent:
            # A unit is as large as a state, so it may take longer requests to fill one with pages.
            per_unit = pools.pages_per_unit[0]
            units[0] = ceil_div(requests * ceil_div(length, page), per_unit)
            units[-1] = STATES * requests
            if requests > 1:
                contexts = (x.context_length for x in models)
                longest = min(units[0] * per_unit // requests * page, *contexts)
        own = pools.least_units(new_tokens + 2 * page, chunk)
        units = [x + samples * more for x, more in zip(units, own, strict=True)]
        return {
            "max_model_len": longest,
            "max_num_batched_tokens": chunk,
            "kv_cache_memory_bytes": sum(units) * unit_bytes(pools, whole, dtype, stages),
            "pipeline_parallel_size": stages,
            "kv_pool_ratio": units,
        }

    common = {x: options[x] for x in options.keys() - DRAFTING} | {
        "host_cache_bytes": 0,
        "enable_rebalancing": False,
        "generation_config": "none",
        "skip_tokenizer_init": True,
    }

    def disturbed(
        tier: bool,
        overlap: bool,
        speculation: bool,
        workers: bool = False,
        wide_batch: bool = False,
        hooks: bool = False,
        stages: int = 0,
        replicas: bool = False,
    ) -> JsonObject:
        stages, samples = stages or given_stages, wide_batch * SAMPLES
        arena = sizes(max(chunk, samples), 2, speculation, stages, samples)
        switched = (drafting if speculation else {}) | (WORKERS if workers else {})
        switched |= user_functions(spec.width) if hooks else {}
        switched |= replica_loss.options(stages * parsed.tensor_parallel_size) if replicas else {}
        scheduling = {
            "max_num_seqs": SAMPLES if wide_batch else parsed.max_num_seqs or INTRUDERS + 1,
            "policy": POLICY,
            "num_scheduler_steps": 3 if stages == 1 else 1,
            "overlap": overlap,
            "host_cache_bytes": tier * 8 * arena["kv_cache_memory_bytes"],
        }
        return common | arena | switched | scheduling

    def pipeline_obstacle(x: Disturbance) -> str | None:
        stages = x.stages or given_stages
        if given_stages not in (1, stages):  # The model may need that many, to fit.
            return f"pipeline_parallel_size is {given_stages}"
        try:
            sizes(chunk, 1, False, stages)
        except InputError as error:  # Such as too few layers.
            return str(error)
        if stages > 1 and x.bursts:
            return "a pipeline has no bursts"
        if stages > 1 and x.speculation and (parsed.drafter or parsed.draft_model):
            return "a pipeline drafts from n-grams alone"
        return replica_loss.obstacle(stages * parsed.tensor_parallel_size) if x.replicas else None

    alone: JsonObject = {
        "max_num_seqs": 1,
        "enable_prefix_caching": False,
        "overlap": False,
        "num_scheduler_steps": 1,
    }
    prompts = _prompts(length - new_tokens, page, spec.vocab_size)
    params = [
        SamplingParams(max_tokens=new_tokens, ignore_eos=True, logprobs=2, seed=i, **how)
        for i, how in zip(range(len(prompts)), itertools.cycle(SAMPLERS))
    ]
    alone = common | alone | sizes(length, 1, False, given_stages)
    return Setup(prompts, params, alone, disturbed, layout, pipeline_obstacle)


def _prompts(longest: int, page: int, vocab: int) -> list[list[int]]:
    """Random tokens, as bits need no meaning. The second parts from the first within a page."""
    rng = np.random.default_rng(0)
    lengths = longest, longest // 2 + 1, longest // 4, page, 1
    prompts = [rng.integers(vocab, size=length).tolist() for length in lengths]
    prompts[1][: longest // 4 + 3] = prompts[0][: longest // 4 + 3]
    return prompts


def _unused_kernels(alone: Engine, setup: Setup) -> dict[str | None, str]:
    """Why this model's steps would not use the persistent kernel, or cascade attention."""
    why: dict[str | None, str] = {}
    if not alone.steps_by_kernel["persistent"]:
        why["persistent"] = "the model's small steps use the separate kernels"
    if not cascade.has_shared_layers(setup.layout, Backend(alone.kernels)):
        why["cascade"] = "the kernels do not share this model's reads"
    else:
        shared = SAMPLES * 3 // 4 * (len(setup.prompts[0]) // setup.layout.page_size)
        if shared < cascade.least_saved_pages(setup.layout, jnp.dtype(alone.sizing.dtype)):
            why["cascade"] = "the prompts are too short for it; raise max_model_len"
    return why


def _not_applicable(disturbance: Disturbance, why: str) -> Outcome:
    return Outcome(disturbance=disturbance.name, verdict="not applicable", ok=None, reason=why)


def _check_with_weights(
    engine: Engine,
    references: list[Completion],
    disturbance: Disturbance,
    model: hub.ModelName,
    options: JsonObject,
) -> Outcome:
    if options.get("load_format") == "dummy":
        return _not_applicable(disturbance, "dummy weights cannot be read again")
    try:
        run = functools.partial(disturbance.run, weights=engine.read_weights(model))
    except InputError as error:  # Such as a host that has no room for them.
        return _not_applicable(disturbance, str(error))
    return _check(engine, references, disturbance._replace(run=run))


def _check(engine: Engine, references: list[Completion], disturbance: Disturbance) -> Outcome:
    engine.decisions.clear()
    before = engine.steps_by_kernel
    has_stages = engine.sizing.pipeline_parallel_size > 1 and not disturbance.replicas
    if has_stages:
        (leads := engine._core.batches_by_lead).clear()
    completions = disturbance.run(engine, references, disturbance.name)
    decisions = list(engine.decisions)
    evidence = {label: count(decisions) for label, count in disturbance.evidence.items()}
    if disturbance.kernel:
        steps = engine.steps_by_kernel - before
        evidence |= {f"{x} steps": steps[x] for x in (disturbance.kernel, "separate")}
    if has_stages:
        evidence.pop(PLANS_AHEAD, None)  # Those are of one request, which may never have two.
        evidence["batches sent while others were in flight"] = leads.total() - leads[0]
    happened, rows = all(evidence.values()), compare(references, completions, identical=True).rows
    failed = [i for i, row in enumerate(rows) if not row.ok]
    return Outcome(
        disturbance=disturbance.name,
        happened=happened,
        evidence=evidence,
        verdict=rows[failed[0]].kind if failed else "identical" if happened else "untested",
        ok=happened and not failed,
        differing=len(failed),
        request=failed[0] if failed else None,
        position=rows[failed[0]].position if failed else None,
        reason=rows[failed[0]].reason if failed else None,
    )


def _pooling_task(model: hub.ModelName) -> str | None:
    spec = loader.read_model(hub.find(model))
    return "classify" if spec.labels else "embed" if spec.pooling or not spec.generates else None


def _pooled(engine: Engine, task: str, prompts: list[list[int]]) -> np.ndarray:
    """Embeds both ways: last-token pooling reuses cached KV, and mean pooling sums over chunks."""
    if task == "classify":
        return engine.classify(prompts, progress=False)
    kinds: Any = "last", "mean"
    return np.hstack([engine.embed(prompts, pooling=x, progress=False) for x in kinds])


def _check_pooling(
    engine: Engine, task: str, prompts: list[list[int]], references: np.ndarray
) -> Outcome:
    """Together and in chunks, and then again from whatever that has cached."""
    runs = [_pooled(engine, task, prompts) for _ in range(3)]
    failed = np.flatnonzero((np.stack(runs) != references).any(axis=(0, 2))).tolist()
    chunks = sum(x.reason == "continued" and x.tokens > 1 for x in engine.decisions)
    reused = sum(x.reused for x in engine.decisions)
    evidence = {"further chunks": chunks, "tokens reused": reused}
    happened = all(evidence.values())
    return Outcome(
        disturbance=f"{task}, batching, overlap",
        happened=happened,
        evidence=evidence,
        verdict="different" if failed else "identical" if happened else "untested",
        ok=happened and not failed,
        differing=len(failed),
        request=failed[0] if failed else None,
        reason="its result has other bits" if failed else None,
    )
