"""From padded prompts to sampled sequences: `step` in a loop, fed from a queue."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float32, Int32, PyTree, UInt32

from fnllm import platforms, step
from fnllm.arrays import (
    OUT_OF_RANGE,
    Int,
    arange,
    assign,
    compact_indices,
    count,
    indices_where,
    mask_index,
    pick,
    segment_ids,
    zeros,
)
from fnllm.config.static import Config, StepOptions
from fnllm.device.state import Drafter
from fnllm.device.user_functions import RowInputs, UserCode, UserState
from fnllm.errors import InputError
from fnllm.models.hooks import Hook, HookArrays, layer_indices
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling import request_checks
from fnllm.sampling.logits_processors import Processor
from fnllm.sampling.params import SamplingParams
from fnllm.sampling.tensors import GREEDY_BELOW
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.events import Arrival, Arrivals, Events, encode_arrivals
from fnllm.scheduler.plan import NO_TOKEN, Finish
from fnllm.scheduler.state import Status
from fnllm.training import arguments, earlier_samples, hook_arguments, logprobs
from fnllm.training.transform_barrier import without_transforms
from fnllm.validation import JsonObject, integer, show

SMALLEST_BUCKET = 32  # The last rows to finish are padded to so many.
SAMPLING = (
    *("min_tokens", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop_token_ids", "logprobs_mode"),
)


class Rollout(NamedTuple):
    """In each row a prompt, what was sampled after it, and then zeros."""

    tokens: Int32[Array, "batch width+max_tokens"]
    logprobs: Float32[Array, "batch width+max_tokens"]  # Of the tokens that were sampled, or 0.
    mask: Bool[Array, "batch width+max_tokens"]  # Which those are.
    prompt_length: Int32[Array, " batch"]
    length: Int32[Array, " batch"]
    finish: Int32[Array, " batch"]  # 1 stop, 2 length, 3 error.
    cached_tokens: Int32[Array, " batch"]  # Of the prompt, those whose KV came from another row.
    preemptions: Int32[Array, " batch"]
    drafts: Int32[Array, " batch"]
    accepted_drafts: Int32[Array, " batch"]
    # If they are asked for: of each token but a row's last, which is not computed, or 0.
    hidden_states: dict[int, Float32[Array, "batch width+max_tokens model_width"]] | None = None
    hook_outputs: dict[str, Float32[Array, "batch width+max_tokens ..."]] | None = None


class PromptQueue(NamedTuple):
    """A batch of requests as arrays, which become `Arrivals` inside `jit`."""

    prompts: Int32[Array, "batch width"]
    used: Bool[Array, "batch width"]
    good: arguments.Good
    seed: UInt32[Array, "batch 2"]
    temperature: Float32[Array, " batch"]
    common: Arrivals  # From `_common_arrival`.
    prompt_key: Int32[Array, "batch 4"] | None = None  # Only for drafts.
    hooks: tuple[HookArrays, ...] = ()  # Those that edit.

    @property
    def length(self) -> Int32[Array, " batch"]:
        return count(self.used, axis=1)

    def left_aligned(self) -> "PromptQueue":
        """With all the padding on the right, as `take` needs it."""
        order = jnp.argsort(~self.used, axis=1, stable=True)
        prompts, used = (jnp.take_along_axis(x, order, axis=1) for x in (self.prompts, self.used))
        return self._replace(prompts=prompts, used=used)

    def take(
        self, waiting: Bool[Array, " batch"], free: Bool[Array, " rows"]
    ) -> tuple[Arrivals, Int32[Array, " rows"]]:
        """The first waiting prompts in the free rows, and their numbers, then `OUT_OF_RANGE`."""
        rows, total = len(free), jnp.minimum(count(waiting), count(free))
        is_taken = arange(rows) < total
        waiting_first = compact_indices(indices_where(waiting), rows)
        index = mask_index(is_taken, waiting_first)
        length, temperature = (index != OUT_OF_RANGE) * self.length[index], self.temperature[index]
        owner, position = segment_ids(length, rows * self.prompts.shape[1])
        new = pick(self.common._replace(total=None, tokens=None), zeros(rows))  # type: ignore[arg-type]
        rules = new.rules._replace(
            temperature=jnp.where(temperature < GREEDY_BELOW, 0, temperature),
            min_length=length + new.rules.min_length,
            seed=self.seed[index],
        )
        row = compact_indices(indices_where(free), rows)
        tokens = self.prompts[index[owner], position]
        if self.prompt_key is not None:
            new = new._replace(prompt_key=self.prompt_key[index])
        if self.hooks:
            new = self._with_hook_inputs(new, index)
        lengths = {"length": length, "limit": length + new.limit}
        return new._replace(total=total, row=row, **lengths, rules=rules, tokens=tokens), index

    def _with_hook_inputs(self, new: Arrivals, index: Int32[Array, " rows"]) -> Arrivals:
        """Prompts share KV only if their inputs have the same bits."""
        inputs = tuple(x.input[jnp.minimum(index, len(x.input) - 1)] for x in self.hooks)
        words = lax.bitcast_convert_type(jnp.hstack(inputs), jnp.int32)
        scope = earlier_samples.prompt_keys(words, jnp.full(len(index), words.shape[1]))
        on = jnp.ones_like(index)
        return new._replace(scope=scope, user_inputs=RowInputs(inputs, (on,) * len(inputs), 0 * on))


class _Loop(NamedTuple):
    state: step.State
    waiting: Bool[Array, " batch"]  # For a row.
    prompt_of: Int32[Array, " rows"]  # The prompt that is or was in each row.
    result: Rollout


def rollout(
    model: Model,
    weights: Weights,
    prompts: ArrayLike,
    seeds: ArrayLike,
    *,
    max_tokens: int,
    eos_token_ids: Sequence[int],
    prompt_mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    logits_processor: Processor | None = None,
    hooks: Mapping[str, Hook] | None = None,
    hook_inputs: Mapping[str, ArrayLike | None] | None = None,
    hidden_states: Sequence[int] | None = None,
    adapter: lora_params.Tree | None = None,
    dtype: DTypeLike = "auto",
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_cache_memory_bytes: int | str | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
    speculative_tokens: int | None = None,
    speculative_budget: int | None = None,
    drafter: Drafter | None = None,
    earlier_rollouts: earlier_samples.EarlierRollouts | None = None,
    **sampling: Any,
) -> Rollout:
    """Samples a completion of each prompt, with the Engine's bits. See docs/training.md.

    Args:
      model: From `load`.
      weights: In any floating-point type. They are rounded to `dtype`.
      prompts: Token ids, [batch, width].
      seeds: An integer for each prompt, as in `SamplingParams`.
      max_tokens: The most to sample for a prompt.
      eos_token_ids: The tokens that end a completion. Give `[]` for none.
      prompt_mask: Which of `prompts` are tokens, and not padding on either side.
      temperature: One for all the prompts, or one for each.
      logits_processor: A pure `(logits, tokens, position, index) -> logits`, for one sequence.
      hooks: By name, pure functions that read or edit each token's residual stream.
      hook_inputs: By name, one input for all the prompts or one for each. None turns a hook off.
      hidden_states: The layers after which to report the residual stream.
      adapter: From `init_adapter` or `load_adapter`.
      speculative_tokens: The most drafts that a sequence verifies in a step. They come from its own
        tokens and from the other samples of its prompt, and change no result.
      drafter: Your own source of drafts, in place of those.
      earlier_rollouts: More samples to draft from, such as the last epoch's `Rollout`. Its rows are
        matched to `prompts` by their tokens, so it may have any order and any shape.
      **sampling: Other fields of `SamplingParams`. The logprobs are those of the distribution that
        was sampled, unless `logprobs_mode` is "raw_logprobs".

    The rest are the Engine's options.
    """
    params, platform = arguments.parameters(model, weights, adapter), platforms.current()
    request_checks.require_lm_head(model.generates)
    max_tokens = integer(1)("max_tokens", max_tokens)
    common = _common_arrival(model, max_tokens, eos_token_ids, sampling)
    queue = _make_queue(model, prompts, prompt_mask, seeds, temperature, common)
    batch, width = queue.prompts.shape
    every_hook = hook_arguments.checked(model, hooks, hook_inputs, batch)
    edits = every_hook.edits()
    reads = layer_indices(model, hidden_states) or len(edits.specs) < len(every_hook.specs)
    slots, budget = platform.max_num_seqs, platform.max_num_batched_tokens
    slots = min(batch, slots if max_num_seqs is None else integer(1)("max_num_seqs", max_num_seqs))
    given = StepOptions(
        speculative_tokens=speculative_tokens,
        speculative_budget=speculative_budget,
        drafter=drafter,
    )
    drafts = given.drafts(draft_model=None)
    draft_budget = given.draft_budget(drafts, platform, max_num_batched_tokens)
    draft_budget = min(draft_budget, slots * (1 + drafts))
    has_history = bool(drafts) and drafter is None
    if earlier_rollouts is not None and not has_history:
        cause = "drafter" if drafts else "speculative_tokens 0"
        raise InputError(f"earlier_rollouts has no effect with {cause}")
    earlier = None if earlier_rollouts is None else earlier_samples.checked(model, earlier_rollouts)
    if max_num_batched_tokens is None:
        max_num_batched_tokens = max(min(budget, slots * width), slots, draft_budget)
    config = arguments.config(
        params,
        model,
        dtype,
        width + max_tokens,
        max_num_seqs=slots,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_memory_bytes=kv_cache_memory_bytes,
        page_size=page_size,
        enable_prefix_caching=True,
        kernels=kernels,
        speculative_tokens=drafts,
        speculative_budget=draft_budget or None,
        speculative_history=has_history * (batch + (len(earlier.length) if earlier else 0)),
        drafter=drafter,
    )
    config = config if platform.is_cpu else _with_buckets(config, platform.max_scheduler_steps)
    device = dataclasses.replace(config.device, user=UserCode(edits.specs))
    config, queue = dataclasses.replace(config, device=device), queue._replace(hooks=edits.arrays)
    result = _run(config, params, queue, arguments.processor(logits_processor), earlier)
    if not reads:
        return result
    # Passes over the whole sequences give the same bits, and leave the steps their reuse of KV.
    computed = arange(width + max_tokens) < queue.good[:, None] * (result.length[:, None] - 1)
    shared: JsonObject = {"adapter": adapter, "dtype": dtype, "page_size": page_size}
    shared |= {"hooks": hooks, "hook_inputs": hook_inputs, "hidden_states": hidden_states}
    found = logprobs.readings(model, weights, result.tokens, computed, kernels=kernels, **shared)
    by_layer, by_hook = lax.stop_gradient(found)
    return result._replace(hidden_states=by_layer or None, hook_outputs=by_hook or None)


def _make_queue(
    model: Model, prompts: Any, prompt_mask: Any, seeds: Any, temperature: Any, common: Arrivals
) -> PromptQueue:
    prompts = arguments.token_grid("prompts", prompts)
    used = arguments.mask("prompt_mask", prompt_mask, prompts.shape)
    prompts, known = arguments.in_vocabulary("prompts", prompts, used, model.vocab_size)
    temperature, allowed = arguments.temperatures(temperature, len(prompts), least=0)
    good = (
        known & allowed & arguments.require(used.any(axis=1), "prompt_mask", "the prompt is empty")
    )
    return PromptQueue(prompts, used, good, _seed_words(seeds, len(prompts)), temperature, common)


def _common_arrival(model: Model, max_tokens: int, eos_ids: Any, sampling: JsonObject) -> Arrivals:
    """What the requests share. Its prompt is empty, so its lengths count from a prompt's end."""
    for name in sampling.keys() - set(SAMPLING):
        known = ", ".join(SAMPLING)
        raise InputError(f"unknown option {show(name)}; those of sampling are: {known}")
    fields: Any = {"logprobs_mode": "processed_logprobs", "seed": 0, "max_tokens": max_tokens}
    fields |= {name: x for name, x in sampling.items() if x is not None}
    params = request_checks.resolve(SamplingParams(**fields), {}, model.vocab_size, max_tokens)
    eos = request_checks.eos_ids("eos_token_ids", eos_ids, model.vocab_size)
    return encode_arrivals([Arrival(0, [], params, max_tokens)], eos, 1, 0)


def _seed_words(seeds: Any, batch: int) -> UInt32[Array, "batch 2"]:
    if jnp.issubdtype(getattr(seeds, "dtype", int), jax.dtypes.prng_key):
        raise InputError(f"seeds must be integers, such as jax.random.bits(key, ({batch},))")
    seeds = arguments.array("seeds", seeds, "iu", (batch,))
    high = seeds >> 32 if seeds.dtype.itemsize == 8 else -(seeds < 0).astype(np.int32)
    return jnp.stack([high.astype(np.uint32), seeds.astype(np.uint32)], axis=1)


def _with_buckets(config: Config, burst: int) -> Config:
    """On a GPU padding takes as long as tokens do, and scheduling a fifth as long as a step."""
    sizes = config.scheduler
    buckets = {min(SMALLEST_BUCKET, sizes.runs), sizes.runs, sizes.token_budget}
    if sizes.drafts:
        buckets |= {min(SMALLEST_BUCKET, sizes.draft_budget), sizes.draft_budget}
    return Config(sizes.with_burst(burst), config.device, tuple(sorted(buckets)))


@functools.partial(jax.jit, static_argnums=0)
def _run(config: Config, *arguments: PyTree) -> Rollout:
    return without_transforms(functools.partial(_generate, config), *arguments)


def _generate(
    config: Config,
    params: arguments.Parameters,
    queue: PromptQueue,
    processor: Processor | None,
    earlier: earlier_samples.EarlierSamples | None,
) -> Rollout:
    # XLA would turn a division by a constant temperature into a product, with other bits.
    weights, queue = params.rounded(config), lax.optimization_barrier(queue.left_aligned())
    if config.device.history:
        queue = queue._replace(prompt_key=earlier_samples.prompt_keys(queue.prompts, queue.length))

    def unfinished(loop: _Loop) -> Bool[Array, ""]:
        return loop.waiting.any() | jnp.any(loop.state.scheduler.rows.status != Status.FREE)

    def one_step(loop: _Loop) -> _Loop:
        new, index = queue.take(loop.waiting, loop.state.scheduler.rows.status == Status.FREE)
        filled = mask_index(index != OUT_OF_RANGE, new.row)
        prompt_of = loop.prompt_of.at[filled].set(index, mode="drop")

        def by_prompt(logits: Array, tokens: Array, position: Int, row: Int) -> Array:
            return processor(logits, tokens, position, prompt_of[row])  # type: ignore[misc]

        events = Events(arrivals=new)
        state, out = step.step(config, weights, loop.state, events, processor and by_prompt)
        waiting = loop.waiting.at[index].set(False, mode="drop")
        return _Loop(state, waiting, prompt_of, _record(loop.result, prompt_of, out))

    room = config.scheduler.max_model_len - queue.prompts.shape[1]
    tokens, none = jnp.pad(queue.prompts, ((0, 0), (0, room))), zeros(len(queue.good))
    blank = jnp.zeros(tokens.shape, jnp.float32), jnp.zeros(tokens.shape, bool)
    finish = jnp.where(queue.good, none, int(Finish.ERROR))
    result = Rollout(tokens, *blank, queue.length, queue.length, finish, none, none, none, none)
    no_prompt = zeros(config.scheduler.rows) + OUT_OF_RANGE
    state = step.init(config)
    if queue.hooks:
        rows = jax.tree.map(jnp.asarray, config.device.user.encode([], config.scheduler.rows))
        user = UserState(tuple(x.constants for x in queue.hooks), (), rows)
        state = state._replace(device=state.device._replace(user=user))
    state = earlier_samples.add_to_history(state, earlier) if earlier else state
    start = _Loop(state, queue.good, no_prompt, result)
    return lax.while_loop(unfinished, one_step, start).result


def _record(result: Rollout, prompt_of: Int32[Array, " rows"], out: step.Output) -> Rollout:
    token, logprob, finish = map(jnp.atleast_2d, (out.token, out.logprob, out.finish))
    sampled, reason = token != NO_TOKEN, out.decisions.reason
    place = mask_index(sampled, prompt_of), result.length[prompt_of] + arange(len(token))[:, None]
    result = assign(result, place, tokens=token, logprobs=logprob, mask=True)
    is_first_start = (reason == Reason.STARTED) & (result.preemptions[prompt_of] == 0)
    gains = {
        "length": count(sampled, axis=0),
        "finish": count(finish, axis=0),
        "cached_tokens": is_first_start * out.decisions.reused,
        "preemptions": (reason == Reason.PREEMPTED).astype(jnp.int32),
    }
    if out.drafted is not None:
        gains["drafts"] = count(out.drafted, axis=0)
        gains["accepted_drafts"] = count(out.drafted * sampled, axis=0)
    totals = {x: getattr(result, x).at[prompt_of].add(y, mode="drop") for x, y in gains.items()}
    return result._replace(**totals)
