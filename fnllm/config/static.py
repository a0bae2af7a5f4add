"""From options to everything that is static in a step."""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnllm import platforms
from fnllm.arrays import OUT_OF_RANGE, ceil_div
from fnllm.cache import pool_ratio
from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.cache.layout import Layout
from fnllm.cache.snapshots import NO_POINTS, SnapshotPoints
from fnllm.config import validators
from fnllm.device import drafters
from fnllm.device.forward import without_draft
from fnllm.device.state import DeviceConfig, Drafter, Speculation
from fnllm.device.user_functions import UserFunctions, trace_functions
from fnllm.errors import InputError, error_context
from fnllm.models import mesh, weight_formats
from fnllm.models.hooks import Hook, layer_indices
from fnllm.models.kv_layout import arrange
from fnllm.models.mtp import MtpHead
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights, model_dtype
from fnllm.option_models import Converted, Options, option
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.policies import POLICIES, Policy
from fnllm.validation import Check, boolean, integer, one_of, show, size
from fnllm_kernels import Backend, unsupported
from fnllm_kernels.dispatch import CPU

MOST_OFFSETS = 64
MOST_HISTORY = 2**20
KERNELS_HELP = "auto is native on a CPU and pallas on a GPU since Ampere; or xla, or portable."

log = logging.getLogger("fnllm")

Offsets = Converted[int | str | Sequence[int], tuple[int, ...]]

_positive = integer(1, OUT_OF_RANGE // 2)
check_kernels = one_of("auto", "pallas", "native", "xla", "portable")


def _offsets(least: int) -> Check:
    """Accepts a number, a sequence of them, or text such as `0,64`."""

    def check(name: str, value: object) -> tuple[int, ...]:
        if isinstance(value, str):
            value = [int(x) if re.fullmatch(r"\s*\d{1,10}\s*", x) else x for x in value.split(",")]
        offsets = value if isinstance(value, list | tuple) else [value]
        if len(offsets) > MOST_OFFSETS:
            raise InputError(f"{name} can have {MOST_OFFSETS} offsets, not {len(offsets)}")
        return tuple(sorted({integer(least, OUT_OF_RANGE)(f"each of {name}", x) for x in offsets}))

    return check


class StepOptions(Options, frozen=True):
    """The options that `configure` and the Engine share."""

    kv_cache_dtype: str = option(
        "auto", one_of("auto", "fp8"), "fp8 holds keys and values in a byte; auto is the dtype."
    )
    speculative_tokens: int | None = option(
        None,
        integer(0, 16),
        "Most drafts that a request verifies in a step: 0, or 4 with draft_model or drafter.",
    )
    drafter: Converted[str | Drafter | None, Drafter | None] = option(
        None,
        validators.plugin(Drafter, {"mtp": drafters.MTP}),
        "mtp drafts with the model's head for multi-token prediction; or module:name.",
    )
    speculative_budget: int | None = option(
        None, integer(2, 2**16), "Drafts fill a step up to this many tokens: 8 on a CPU, or 128."
    )
    speculative_history: int = option(
        0, integer(0, MOST_HISTORY), "Keep so many samples, as drafts for others of their prompt."
    )
    snapshot_interval: int = option(
        0,
        integer(0, OUT_OF_RANGE),
        "Keep a prompt's recurrent state at multiples of this; 0 is off.",
    )
    snapshot_offsets_from_start: Offsets = option(
        (), _offsets(1), "Keep it after so many tokens, such as 512,1024."
    )
    snapshot_offsets_from_end: Offsets = option(
        (), _offsets(0), "Keep it so many tokens before the prompt's end, such as 0,2."
    )
    enable_branch_snapshot: bool = option(
        True, boolean, "Keep it where a prompt leaves the cached ones."
    )

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    @property
    def uses_mtp(self) -> bool:
        return self.drafter == drafters.MTP

    def drafts(self, draft_model: Model | None) -> int:
        if self.drafter and draft_model and not isinstance(draft_model, MtpHead):
            raise InputError("give drafter or draft_model, but not both")
        chosen = "drafter" if self.drafter else "draft_model" if draft_model else None
        default = 4 if chosen else 0
        drafts = default if self.speculative_tokens is None else self.speculative_tokens
        dependent = {chosen: chosen, "speculative_budget": self.speculative_budget}
        dependent["speculative_history"] = self.speculative_history
        for name, value in dependent.items():
            if value and not drafts:
                raise InputError(f"{name} has no effect with speculative_tokens 0")
        if chosen and self.speculative_history:
            raise InputError(f"speculative_history has no effect with {chosen}")
        return drafts

    def draft_budget(
        self, drafts: int, platform: platforms.Platform, token_budget: int | None
    ) -> int:
        """For the Engine and `rollout`, whose steps cost less when they have fewer tokens."""
        if drafts and token_budget == 1:
            raise InputError("max_num_batched_tokens 1 leaves no room for speculative_tokens")
        return drafts and (self.speculative_budget or max(platform.speculative_budget, 1 + drafts))

    def points(self, layout: Layout, prefix_caching: bool) -> SnapshotPoints:
        if layout.recurrent and prefix_caching:
            offsets = self.snapshot_offsets_from_start, self.snapshot_offsets_from_end
            return SnapshotPoints(
                self.snapshot_interval, *offsets, branch=self.enable_branch_snapshot
            )
        for name, value in self.given().items():
            if "snapshot" in name and value:
                cause = "enable_prefix_caching off" if layout.recurrent else "no recurrent layers"
                raise InputError(f"{name} has no effect with {cause}")
        return NO_POINTS


def models_of(model: Model, draft_model: Model | None) -> tuple[Model, ...]:
    if draft_model is None:
        return (model,)
    if not isinstance(draft_model, Model):
        raise InputError(f"draft_model must be a model from fnllm.load, not {show(draft_model)}")
    if draft_model.vocab_size != model.vocab_size:
        sizes = f"{draft_model.vocab_size} tokens, but the model's has {model.vocab_size}"
        raise InputError(f"the vocabulary of draft_model has {sizes}")
    return model, draft_model


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that is static in a step."""

    scheduler: SchedulerConfig
    device: DeviceConfig
    buckets: tuple[int, ...] = ()  # If any, `step` pads to the least that will do, and can burst.
    user: UserFunctions = dataclasses.field(default_factory=UserFunctions)
    hidden_states: tuple[int, ...] = ()  # The layers that `step` reads, as the user numbers them.

    def of_slice(self, part: Model) -> "Config":
        """For one stage of a pipeline."""
        return dataclasses.replace(self, device=self.device.of_slice(part))

    def with_user(self, user: UserFunctions) -> "Config":
        device = dataclasses.replace(self.device, user=user.code)
        return dataclasses.replace(self, device=device, user=user)


def configure(
    model: Model,
    weights: Weights,
    *,
    max_model_len: int,
    max_num_seqs: int,
    pages: int | Sequence[int] | None = None,
    kv_cache_memory_bytes: int | str | None = None,
    max_num_batched_tokens: int | None = None,
    rows: int | None = None,
    page_size: int | None = None,
    enable_prefix_caching: bool = False,
    policy: Policy = POLICIES["max_utilization"],
    eviction: Eviction = EVICTIONS["lru"],
    kernels: str = "auto",
    draft_model: Model | None = None,
    hooks: Mapping[str, Hook] | None = None,
    hidden_states: Sequence[int] = (),
    **options: Any,
) -> Config:
    """The options are the Engine's, with `StepOptions`. Of `weights`, only the types are read.

    `pages` sizes the arena: in pages that have every attention layer, or a number for each pool.
    With neither it nor `kv_cache_memory_bytes`, `max_num_seqs` of the longest requests fit.
    `rows` is how many requests the table holds, running or waiting. It defaults to `max_num_seqs`,
    and so does `max_num_batched_tokens`, which every step is padded to, with room for drafts added.
    Prefix caching is off unless asked for, because `step` cannot tell when the weights have
    changed. A `draft_model` has its weights in `weights["draft"]`. Every step reports the
    residual stream after the layers in `hidden_states`.
    """
    if not isinstance(policy, Policy) or not isinstance(eviction, Eviction):
        raise InputError("policy and eviction must be objects, such as fnllm.static_batch()")
    page_size = platforms.current().page_size if page_size is None else page_size
    dtype, page_size = model_dtype(weights), _positive("page_size", page_size)
    shared, models = StepOptions(**options), models_of(model, draft_model)
    if draft_model and draft_model.mesh != model.mesh:
        raise InputError("draft_model must be loaded with the same mesh as the model")
    if draft_model and ("draft" not in weights or model_dtype(weights["draft"]) != dtype):
        raise InputError(f'draft_model needs its weights, in {dtype}, in weights["draft"]')
    if shared.uses_mtp and not draft_model:
        raise InputError("drafter mtp needs an Engine, which loads the head")
    drafts = shared.drafts(draft_model)
    caching = boolean("enable_prefix_caching", enable_prefix_caching)
    layout, model_layouts = arrange(models, page_size, dtype, drafts, shared.fp8_cache)
    points = shared.points(layout, caching)
    slots = _positive("max_num_seqs", max_num_seqs)
    budget = slots * (1 + drafts) if max_num_batched_tokens is None else max_num_batched_tokens
    budget = _positive("max_num_batched_tokens", budget)
    longest = integer(2, model.context_length)("max_model_len", max_model_len)
    if kv_cache_memory_bytes is not None:
        if pages is not None:
            raise InputError("give pages or kv_cache_memory_bytes, but not both")
        memory = size(1)("kv_cache_memory_bytes", kv_cache_memory_bytes)
        unit = layout.unit_bytes(dtype)
        if memory < (need := layout.units_for(longest, budget) * unit):
            raise InputError(f"kv_cache_memory_bytes is {memory}, but one sequence can need {need}")
        pages = pool_ratio.first_pages(layout, points, memory // unit, longest, budget, ratio=None)
    elif pages is None:
        pages = [slots * x for x in layout.most_pages(longest, budget)]
        if points != NO_POINTS:  # Or the reserve for snapshots would cost requests their slots.
            pages[-1] += 1 + slots // 4
    scheduler = SchedulerConfig(
        layout=layout,
        pages=_pages_by_pool(layout, points, pages, longest, budget),
        max_model_len=longest,
        rows=slots if rows is None else _positive("rows", rows),
        max_num_seqs=slots,
        token_budget=budget,
        drafts=drafts,
        draft_budget=min(shared.speculative_budget or budget, budget) if drafts else 0,
        prefix_caching=caching,
        points=points,
        policy=policy,
        eviction=eviction,
    )
    history = shared.speculative_history
    ngram = drafters.NGRAM_WITH_HISTORY if history else drafters.NGRAM
    drafter = shared.drafter or (drafters.DRAFT_MODEL if draft_model else ngram)
    speculation = Speculation(drafter, drafts, scheduler.draft_budget, history) if drafts else None
    backend = choose_backend(kernels, dtype, model)
    if kernels == "auto" and (warning := kernel_warning(kernels, dtype, model)):
        _warn_once(warning)
    weight_format = (
        None if model.stored_formats else weight_formats.of_weights(without_draft(weights))
    )
    device = DeviceConfig(
        layout, model_layouts, dtype, backend, speculation, weight_format=weight_format
    )
    config = Config(scheduler, device, hidden_states=tuple(layer_indices(model, hidden_states)))
    return config.with_user(trace_functions(model, longest, hooks, processor=None))


def _pages_by_pool(
    layout: Layout, points: SnapshotPoints, pages: int | Sequence[int], longest: int, budget: int
) -> tuple[int, ...]:
    """Whole units, of which each pool has enough for one request."""
    if not isinstance(pages, Sequence):
        depth = sum(layout.depths[: layout.paged])
        need = ceil_div(layout.units_for(longest, budget) * layout.unit_sheets, depth)
        if _positive("pages", pages) < need:
            raise InputError(f"max_model_len needs {need} pages, but there are {pages}")
        units = pages * depth // layout.unit_sheets
        return pool_ratio.first_pages(layout, points, units, longest, budget, ratio=None)
    if len(pages) != len(layout.depths):
        raise InputError(f"pages must be a number, or one for each of {len(layout.depths)} pools")
    for given, need in zip(pages, layout.most_pages(longest, budget), strict=True):
        if _positive("pages", given) < need:
            raise InputError(f"max_model_len needs {need} pages, but there are {given}")
    return tuple(ceil_div(int(x), n) * n for x, n in zip(pages, layout.pages_per_unit, strict=True))


def widens(backend: Backend, dtype: np.dtype) -> bool:
    """Whether matrices must be cast to `dtype` first. The native kernels cast as they read."""
    return backend is not Backend.NATIVE or dtype != np.float32


def choose_backend(
    kernels: str, dtype: np.dtype, model: Model, device: str | None = None
) -> Backend:
    """The fastest back end that can run, unless `kernels` names one.

    `device` is for another machine: "cpu", or a GPU's compute capability.
    """
    device = device or _device_of(model)
    is_auto = check_kernels("kernels", kernels) == "auto"
    named = _preferred(device) if is_auto else [Backend(kernels)]
    for backend in named:
        with error_context(f"the {backend} kernels"):
            if not (cause := unsupported(backend, dtype, device, model.kernel_features)):
                return backend
    raise InputError(f"kernels={named[-1]} cannot run this model in {dtype} here. {cause}")


def kernel_warning(
    kernels: str, dtype: np.dtype, model: Model, device: str | None = None
) -> str | None:
    """What a user must be told of the kernels that `choose_backend` gives, and why `auto` did."""
    device = device or _device_of(model)
    backend, (best, fallback) = choose_backend(kernels, dtype, model, device), _preferred(device)
    cause = None
    if kernels == "auto" and backend is fallback:
        cause = unsupported(best, dtype, device, model.kernel_features)
    if backend is Backend.XLA:
        warning = (
            "exactness is not promised with the xla kernels: a request's results may depend on "
            "what else runs, and fnllm verify tells what holds"
        )
    elif backend is Backend.PORTABLE and device != CPU:
        warning = "the portable kernels are slow on an accelerator, and exact only on a CPU"
    elif cause:
        warning = "the portable kernels are exact, but slow"
    else:
        return None
    return f"{warning}. They run because the {best} kernels cannot. {cause}" if cause else warning


def _preferred(device: str) -> tuple[Backend, Backend]:
    """The best back end for a device, and the one that runs whatever that cannot."""
    return (Backend.NATIVE, Backend.PORTABLE) if device == CPU else (Backend.PALLAS, Backend.XLA)


def _device_of(model: Model) -> str:
    own = mesh.first_device(model.mesh)
    return getattr(own, "compute_capability", own.platform)


@functools.cache
def _warn_once(warning: str) -> None:
    """For the pure functions, which a training loop configures many times."""
    log.warning("%s", warning)
