"""From padded prompts to sampled sequences: `step` in a loop, fed from a queue."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float32, Int32, PyTree

from fnllm import platforms, step
from fnllm.arrays import OUT_OF_RANGE, Int, arange, assign, count, mask_index, zeros
from fnllm.config.static import Config
from fnllm.fields import integer
from fnllm.models.lora import lora_params
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.sampling.logits_processors import Processor
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.events import Events
from fnllm.scheduler.plan import NO_TOKEN, Finish
from fnllm.scheduler.state import Status
from fnllm.training import arguments
from fnllm.training.queue import PromptQueue, common_arrival, make_queue
from fnllm.training.transform_barrier import without_transforms

SMALLEST_BUCKET = 32  # The last rows to finish are padded to so many.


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
    adapter: lora_params.Tree | None = None,
    dtype: DTypeLike = "auto",
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_cache_memory_bytes: int | str | None = None,
    page_size: int | None = None,
    kernels: str = "auto",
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
      adapter: From `init_adapter` or `load_adapter`.
      **sampling: Other fields of `SamplingParams`. The logprobs are those of the distribution that
        was sampled, unless `logprobs_mode` is "raw_logprobs".

    The rest are the Engine's options.
    """
    params, platform = arguments.parameters(model, weights, adapter), platforms.current()
    max_tokens = integer(1)("max_tokens", max_tokens)
    common = common_arrival(model, max_tokens, eos_token_ids, sampling)
    queue = make_queue(model, prompts, prompt_mask, seeds, temperature, common)
    batch, width = queue.prompts.shape
    slots, budget = platform.max_num_seqs, platform.max_num_batched_tokens
    slots = min(batch, slots if max_num_seqs is None else integer(1)("max_num_seqs", max_num_seqs))
    if max_num_batched_tokens is None:
        max_num_batched_tokens = max(min(budget, slots * width), slots)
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
    )
    config = config if platform.is_cpu else _with_buckets(config, platform.max_scheduler_steps)
    return _run(config, params, queue, arguments.processor(logits_processor))


def _with_buckets(config: Config, burst: int) -> Config:
    """On a GPU padding takes as long as tokens do, and scheduling a fifth as long as a step."""
    runs = config.scheduler.runs
    return dataclasses.replace(
        config,
        scheduler=dataclasses.replace(config.scheduler, burst=burst),
        buckets=tuple(sorted({min(SMALLEST_BUCKET, runs), runs, config.scheduler.token_budget})),
    )


@functools.partial(jax.jit, static_argnums=0)
def _run(config: Config, *arguments: PyTree) -> Rollout:
    return without_transforms(functools.partial(_generate, config), *arguments)


def _generate(
    config: Config, params: arguments.Parameters, queue: PromptQueue, processor: Processor | None
) -> Rollout:
    # XLA would turn a division by a constant temperature into a product, with other bits.
    weights, queue = params.rounded(config), lax.optimization_barrier(queue.left_aligned())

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
    result = Rollout(tokens, *blank, queue.length, queue.length, finish, none, none)
    no_prompt = zeros(config.scheduler.rows) + OUT_OF_RANGE
    start = _Loop(step.init(config), queue.good, no_prompt, result)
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
    totals = {x: getattr(result, x).at[prompt_of].add(y, mode="drop") for x, y in gains.items()}
    return result._replace(**totals)
