"""The whole engine as one pure function, to run under `jax.jit` and `lax.scan`.

config = configure(model, weights, pages=256, max_model_len=512, max_num_seqs=8)
events = arrive(config, prompts, params, eos_token_ids=[2])
state, out = step(config, weights, init(config), events)
state, outs = lax.scan(lambda state, _: step(config, weights, state), state, length=63)
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from fnllm.arrays import arange
from fnllm.cache.snapshots import Why
from fnllm.config.static import Config, configure
from fnllm.device import request_state as device_rows
from fnllm.device import sample_history
from fnllm.device import state as device_state
from fnllm.device.drafters import propose
from fnllm.device.forward import commit_drafts
from fnllm.device.multi_step import bucketed_steps, forward_sample_and_read
from fnllm.device.sampling import Sampled
from fnllm.device.stages import Stage, possible_stages
from fnllm.device.state import DeviceState
from fnllm.errors import InputError
from fnllm.models import mesh, transformer
from fnllm.models.hooked_layers import LayerReadings
from fnllm.models.hooks import layer_indices
from fnllm.models.weight_spec import Weights
from fnllm.sampling import request_checks
from fnllm.sampling.logits_processors import Processor, for_batch
from fnllm.sampling.params import MASKING_OPTIONS, SamplingParams
from fnllm.scheduler import state as scheduler_state
from fnllm.scheduler.decisions import Decisions, Ledger, Reason
from fnllm.scheduler.events import Arrival, Arrivals, Events, encode_arrivals
from fnllm.scheduler.plan import NO_TOKEN, Plan
from fnllm.scheduler.schedule import commit, schedule
from fnllm.scheduler.state import SchedulerState
from fnllm.validation import integer
from fnllm_kernels import Ragged

__all__ = ["Events", "Ledger", "Output", "Reason", "Why", "arrive", "configure", "init", "step"]


class State(NamedTuple):
    scheduler: SchedulerState
    device: DeviceState


class TokenStates(NamedTuple):
    """What a step has read, for each token of its budget."""

    row: Int32[Array, " tokens"]  # -1 for padding, and for a draft that was rejected.
    position: Int32[Array, " tokens"]
    hidden_states: dict[int, Float32[Array, "tokens width"]]
    hook_outputs: dict[str, Float32[Array, "tokens ..."]]


class Output(NamedTuple):
    """A step's results by row. The logprobs count only where there is a token.

    With `speculative_tokens`, those by row have a leading axis of that length plus 1.
    """

    token: Int32[Array, " rows"]  # -1 where none was sampled.
    finish: Int32[Array, " rows"]  # 0, or in the step that ends a row: 1 stop, 2 length, 3 error.
    logprob: Float32[Array, " rows"]
    top_ids: Int32[Array, "rows 20"]
    top_logprobs: Float32[Array, "rows 20"]
    decisions: Decisions
    drafted: Int32[Array, " rows"] | None = None  # With drafts: 1 for each that was verified.
    states: TokenStates | None = None  # With `hidden_states`, or a hook that reads.


def step(
    config: Config,
    weights: Weights,
    state: State,
    events: Events | None = None,
    logits_processor: Processor | None = None,
) -> tuple[State, Output]:
    events = Events() if events is None else jax.tree.map(jnp.asarray, events)
    scheduler, plan, decisions = schedule(config.scheduler, state.scheduler, events)
    on_one_device = functools.partial(_execute, config, logits_processor)
    execute = mesh.shard_map(config.device.mesh, on_one_device)
    device, sampled, read = execute(weights, state.device, events.arrivals, plan, decisions)
    scheduler = commit(config.scheduler, scheduler, plan.batch, sampled.progress)

    def by_row(column: Array, fill: int = 0) -> Array:
        shape = len(column), config.scheduler.rows, *column.shape[2:]
        results = jnp.full(shape, fill, column.dtype).at[:, plan.batch.row].set(column, mode="drop")
        return results if len(results) > 1 else results[0]

    return State(scheduler, device), Output(
        token=by_row(sampled.progress.token, NO_TOKEN),
        finish=by_row(sampled.progress.finish),
        logprob=by_row(sampled.logprob),
        top_ids=by_row(sampled.top_ids),
        top_logprobs=by_row(sampled.top_logprobs),
        decisions=decisions,
        drafted=by_row(sampled.progress.drafted) if config.scheduler.drafts else None,
        states=read and _token_states(config, device, *read),
    )


def _token_states(
    config: Config, device: DeviceState, runs: Ragged, readings: LayerReadings
) -> TokenStates:
    tokens = config.scheduler.token_budget
    live, _, row, position = transformer.flatten(runs, tokens)
    counts = (arange(tokens) < live) & (position < device.sequences.computed[row])

    def zeroed(x: Array, *shape: int) -> Array:
        return jnp.where(counts[:, None], x, 0).reshape(tokens, *shape)

    layers = zip(config.hidden_states, readings.hidden_states, strict=True)
    hooks = zip(config.device.user.readers, readings.hook_outputs, strict=True)
    return TokenStates(
        row=jnp.where(counts, row, -1),
        position=counts * position,
        hidden_states={layer: zeroed(x, -1) for layer, x in layers},
        hook_outputs={spec.name: zeroed(x, *spec.fn.shape) for spec, x in hooks},
    )


def _execute(
    config: Config,
    logits_processor: Processor | None,
    weights: Weights,
    device: DeviceState,
    new: Arrivals | None,
    plan: Plan,
    decisions: Decisions,
) -> tuple[DeviceState, Sampled, tuple[Ragged, LayerReadings] | None]:
    """The accelerator's half of a step."""
    static, sizes, batch, results = config.device, config.scheduler, plan.batch, list[Any]()
    processor = None if logits_processor is None else for_batch(logits_processor)
    if static.adapter_slots:  # `step` cannot load an adapter, so every row has the first.
        batch = batch._replace(slot=jnp.zeros_like(batch.slot))

    def compute(device: DeviceState) -> DeviceState:
        args = static, weights, device, batch
        if config.buckets:
            device, sampled = bucketed_steps(
                *args, decisions, sizes.burst, config.buckets, processor
            )
            results.append((sampled, None))
            return device
        layers = list(layer_indices(static.model, config.hidden_states).values())
        device, sampled, runs, readings = forward_sample_and_read(
            *args, sizes.token_budget, processor=processor, hidden_states=layers
        )
        results.append((sampled, (runs, readings) if any(readings) else None))
        return device

    stages: dict[Stage, Callable[[DeviceState], DeviceState]] = {
        Stage.COMMIT_DRAFTS: lambda x: commit_drafts(static, weights, x, plan.folds),
        Stage.START_ROWS: lambda x: device_rows.start_rows(static, x, plan.new_rows),
        Stage.PROPOSE_DRAFTS: lambda x: propose(static, weights, x, batch, sizes.runs, False),
        Stage.FORWARD_AND_SAMPLE: compute,
        Stage.SNAPSHOT: lambda x: device_rows.copy_pages(static, x, plan.snapshots),
        Stage.COMPACT: lambda x: device_rows.compact(static, x, plan.compaction),
    }
    device = device if new is None else device_rows.add_requests(static, device, new)
    for stage in possible_stages(sizes):
        with jax.named_scope(stage.name.lower()):
            device = stages[stage](device)
    [(sampled, read)] = results
    return device, sampled, read


def init(config: Config) -> State:
    sizes = config.scheduler
    if sizes.layout.cross:
        raise InputError("`step` has no encoder: an encoder-decoder model needs an Engine")
    static = config.device
    make = mesh.shard_map(static.mesh, functools.partial(device_state.init, static, sizes))
    given = device_state.rope_tables(static, sizes), config.user.first_state(sizes.rows)
    device = (jax.jit(make) if static.mesh else make)(*given)
    return State(scheduler_state.init(sizes), device)


def arrive(
    config: Config,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams],
    *,
    eos_token_ids: Sequence[int],
    rows: Sequence[int] | None = None,
    cache_salt: str = "",
) -> Events:
    """The event that puts prompts into `rows`, by default 0, 1, 2... Call it outside `jit`."""
    sizes, vocab = config.scheduler, config.device.model.vocab_size
    request_checks.require_lm_head(config.device.model.generates)
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    rows = range(len(prompts)) if rows is None else rows
    if not 0 < len(prompts) == len(each) == len(rows) == len(set(rows)):
        raise InputError("give at least one prompt, and for each a SamplingParams and its own row")
    eos = request_checks.eos_ids("eos_token_ids", eos_token_ids, vocab)
    longest, new, inputs = sizes.max_model_len, [], []
    for row, prompt, unresolved in zip(rows, prompts, each, strict=True):
        keep = request_checks.tokens_to_keep(unresolved, longest)
        ids = request_checks.token_ids("prompt", prompt, vocab, longest - 1, keep)
        resolved = request_checks.resolve(unresolved, {}, vocab, longest - len(ids))
        if resolved.stop or resolved.n > 1:
            raise InputError(
                "`step` has no text and one sequence per row: stop and n need an Engine"
            )
        if resolved.structured_outputs:
            raise InputError("`step` has no tokenizer: structured_outputs needs an Engine")
        if resolved.thinking_token_budget is not None:
            raise InputError("`step` has no tokenizer: thinking_token_budget needs an Engine")
        for name in (x for x in MASKING_OPTIONS if getattr(resolved, x)):
            raise InputError(f"`step` has no masks: {name} needs an Engine")
        if resolved.logits_processor_index is not None:
            raise InputError("`step` gives a processor the row, and no logits_processor_index")
        for layer in set(resolved.hidden_states or ()) - set(config.hidden_states):
            raise InputError(f"hidden_states has layer {layer}, which `configure` was not given")
        inputs.append(own := config.user.inputs(resolved.hook_inputs))
        reads = resolved.hidden_states or config.user.active_readers(own)
        row = integer(0, sizes.rows - 1)("each row", row)
        limit = len(ids) + (resolved.max_tokens or 0)
        arrival = Arrival(row, ids, resolved, limit, cache_salt=cache_salt, edits=own.edits)
        new.append(arrival._replace(read_from=0) if reads else arrival)
    arrivals = encode_arrivals(new, eos, len(new), sum(len(x.prompt) for x in new))
    if config.device.history:
        arrivals = sample_history.with_prompt_keys(arrivals, new)
    if config.device.user.hooks:
        arrivals = arrivals._replace(user_inputs=config.device.user.encode(inputs, len(new)))
    return Events(arrivals=arrivals)
