"""From the options of `logprobs` to all that is static in it, such as the size of a pass."""

from typing import Any

import jax

from fnllm import platforms
from fnllm.arrays import ceil_div
from fnllm.config.static import Config
from fnllm.models import mesh as meshes
from fnllm.models.hooks import HookSpec, layer_indices
from fnllm.models.layers.base import StateCacheSpec
from fnllm.models.spec import Model
from fnllm.sampling.params import NEUTRAL, SamplingParams
from fnllm.training import arguments, parallel
from fnllm.training.arguments import Parameters
from fnllm.training.hidden_states import PassConfig, activation_bytes
from fnllm.training.packing import PassSizes
from fnllm.training.passes import LogprobsConfig
from fnllm.training.scoring import ScoringConfig
from fnllm.validation import boolean, integer

MAX_TOP_LOGPROBS = 256


def configure_logprobs(
    model: Model,
    params: Parameters,
    places: int,
    sequences: int,
    longest: int,
    hooks: tuple[HookSpec, ...],
    *,
    hidden_states: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    return_entropy: Any,
    return_hidden: Any,
    top_logprobs: Any,
    mesh: Any,
    dtype: Any,
    max_num_batched_tokens: Any,
    gradient_checkpointing: Any,
    **engine_options: Any,
) -> LogprobsConfig:
    """For a batch of so many places, with at most so many sequences of up to `longest` tokens."""
    parallel.check_mesh(model, mesh)
    base = arguments.config(params, model, dtype, longest, max_num_seqs=1, **engine_options)
    rows_per_device = ceil_div(places, longest * (mesh.size if mesh else 1))
    # With a given budget, no size depends on the GPU's memory, and so no bit of a gradient does.
    is_given = max_num_batched_tokens is not None
    platform = platforms.named(jax.default_backend()) if is_given else platforms.current()
    sizes, checkpoint = _pass_sizes(
        base, platform, rows_per_device, sequences, max_num_batched_tokens, gradient_checkpointing
    )
    device, sampling = base.device, SamplingParams(top_k=top_k, top_p=top_p, min_p=min_p)
    cuts = {name: getattr(sampling, name) for name in ("top_k", "top_p", "min_p")}
    model = params.held_model(base)
    scoring = ScoringConfig(
        model,
        device.backend,
        truncation=tuple((name, x) for name, x in cuts.items() if x not in (None, NEUTRAL[name])),
        with_entropy=boolean("return_entropy", return_entropy),
        top=integer(0, min(MAX_TOP_LOGPROBS, model.vocab_size))("top_logprobs", top_logprobs),
    )
    layout, read = device.with_model(model).model_layouts[0], layer_indices(model, hidden_states)
    return LogprobsConfig(
        PassConfig(layout, device.backend, sizes, checkpoint, hooks, tuple(read)),
        scoring,
        device.dtype,
        head_rows=min(platform.logprobs_head_rows, sizes.tokens),
        with_hidden=boolean("return_hidden", return_hidden),
        mesh=mesh,
    )


def _pass_sizes(
    base: Config,
    platform: platforms.Platform,
    rows_per_device: int,
    sequences: int,
    budget: Any,
    checkpoint: Any,
) -> tuple[PassSizes, bool]:
    """A pass's sizes, and whether to checkpoint its layers. It holds a whole number of rows."""
    model, longest = base.device.model, base.scheduler.max_model_len
    tokens_that_fit = _activation_memory(model) // activation_bytes(model, base.device.dtype)
    if budget is not None:
        budget = integer(1)("max_num_batched_tokens", budget)
    if checkpoint is None:
        checkpoint = max(budget or 0, longest) > tokens_that_fit
    checkpoint = boolean("gradient_checkpointing", checkpoint)
    if budget is None:
        # One sequence would leave no room for others that share its prefix.
        budget = max(platform.logprobs_batched_tokens, 2 * longest)
        while budget > tokens_that_fit and not checkpoint:
            budget //= 2
    per_pass = min(sequences, platform.max_num_seqs)
    tokens = min(max(budget // longest, 1), rows_per_device, per_pass) * longest
    # Each level of shared prefixes costs a recurrent layer a launch, and its gradient a state.
    one_level = any(isinstance(x.mixer.cache, StateCacheSpec) for x in model.layers)
    return PassSizes(tokens, per_pass, longest, base.device.layout.page_size, one_level), checkpoint


def _activation_memory(model: Model) -> int:
    """Two fifths of what JAX may take of an accelerator, or 2 GiB if its allocator does not say."""
    stats = meshes.first_device(model.mesh).memory_stats() or {}
    return stats.get("bytes_limit", 0) * 2 // 5 or 2**31
