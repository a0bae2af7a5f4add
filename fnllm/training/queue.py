"""A batch of requests as arrays, which become `Arrivals` inside `jit`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from fnllm.arrays import (
    OUT_OF_RANGE,
    arange,
    compact_indices,
    count,
    mask_index,
    pick,
    segment_ids,
    zeros,
)
from fnllm.errors import InputError
from fnllm.fields import JsonObject, show
from fnllm.models.spec import Model
from fnllm.sampling import request_checks
from fnllm.sampling.params import SamplingParams
from fnllm.sampling.tensors import GREEDY_BELOW
from fnllm.scheduler import arrivals
from fnllm.scheduler.events import Arrivals
from fnllm.training import arguments

SAMPLING = (
    *("min_tokens", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop_token_ids", "logprobs_mode"),
)


class PromptQueue(NamedTuple):
    prompts: Int32[Array, "batch width"]
    used: Bool[Array, "batch width"]
    good: arguments.Good
    seed: UInt32[Array, "batch 2"]
    temperature: Float32[Array, " batch"]
    common: Arrivals  # From `common_arrival`.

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
        waiting_first = compact_indices(mask_index(waiting, arange(len(waiting))), rows)
        index = mask_index(is_taken, waiting_first)
        length, temperature = (index != OUT_OF_RANGE) * self.length[index], self.temperature[index]
        owner, position = segment_ids(length, rows * self.prompts.shape[1])
        new = pick(self.common._replace(total=None, tokens=None), zeros(rows))  # type: ignore[arg-type]
        rules = new.rules._replace(
            temperature=jnp.where(temperature < GREEDY_BELOW, 0, temperature),
            min_length=length + new.rules.min_length,
            seed=self.seed[index],
        )
        row = compact_indices(mask_index(free, arange(rows)), rows)
        tokens = self.prompts[index[owner], position]
        lengths = {"length": length, "limit": length + new.limit}
        return new._replace(total=total, row=row, **lengths, rules=rules, tokens=tokens), index


def make_queue(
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


def common_arrival(model: Model, max_tokens: int, eos_ids: Any, sampling: JsonObject) -> Arrivals:
    """What the requests share. Its prompt is empty, so its lengths count from a prompt's end."""
    for name in sampling.keys() - set(SAMPLING):
        known = ", ".join(SAMPLING)
        raise InputError(f"unknown option {show(name)}; those of sampling are: {known}")
    fields: Any = {"logprobs_mode": "processed_logprobs", "seed": 0, "max_tokens": max_tokens}
    fields |= {name: x for name, x in sampling.items() if x is not None}
    params = request_checks.resolve(SamplingParams(**fields), {}, model.vocab_size, max_tokens)
    eos = request_checks.eos_ids("eos_token_ids", eos_ids, model.vocab_size)
    return arrivals.encode([arrivals.Arrival(0, [], params, max_tokens)], eos, 1, 0)


def _seed_words(seeds: Any, batch: int) -> UInt32[Array, "batch 2"]:
    if jnp.issubdtype(getattr(seeds, "dtype", int), jax.dtypes.prng_key):
        raise InputError(f"seeds must be integers, such as jax.random.bits(key, ({batch},))")
    seeds = arguments.array("seeds", seeds, "iu", (batch,))
    high = seeds >> 32 if seeds.dtype.itemsize == 8 else -(seeds < 0).astype(np.int32)
    return jnp.stack([high.astype(np.uint32), seeds.astype(np.uint32)], axis=1)
