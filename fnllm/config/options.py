"""The Engine's options. One whose default is None gets it from the platform or from the model."""

import datetime
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike

from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.config import validators
from fnllm.config.static import KERNELS_HELP, StepOptions, check_kernels
from fnllm.config.validators import LOOPBACK
from fnllm.errors import InputError
from fnllm.models import weight_formats
from fnllm.models.checkpoint.loader import check_dtype, check_load_format
from fnllm.models.hooks import Hook, check_hooks
from fnllm.models.lora.lora_slots import MOST_RANK
from fnllm.option_models import Converted, Requirement, check_of, declared, option, refuse_unknown
from fnllm.platforms import Platform
from fnllm.sampling.logits_processors import Processor
from fnllm.scheduler.policies import POLICIES, Policy
from fnllm.validation import JsonObject, boolean, instance_of, integer, number, one_of, show, size

Size = Converted[int | str | None, int | None]
PathOption = Converted[str | os.PathLike[str], str]

ALIASES = {"block_size": "page_size"}
_GATES = "charge_in_transfer", "max_tokens_in_buffer", "transfer_budget_multiplier"
# The options that a second scheduler can differ in while it shares the first one's state.
CHANGEABLE = "policy", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", *_GATES
SHADOW = "shadow", "shadow_when", "shadow_stop"
RECEIVING = "kv_load_failure_policy", *_GATES
# Of these a prefill worker has no use. It takes the other options of drafts, to lay out its pages.
DECODE_ONLY = (
    *(*RECEIVING, *SHADOW, "prefill_workers", "num_scheduler_steps", "speculative_budget"),
    *(
        "generation_config",
        "skip_tokenizer_init",
        "tokenizer",
        "chat_template",
        "chat_template_date",
    ),
    *("allow_special_tokens_in_messages", "peer_timeout", "speculative_history"),
    *("hooks", "logits_processor"),
)

_ADAPTERS = Requirement(lambda x: x.max_loras, "max_loras 0")
_REBALANCING = Requirement(lambda x: x.enable_rebalancing, "enable_rebalancing off")
_TOKENIZER = Requirement(lambda x: not x.skip_tokenizer_init, "skip_tokenizer_init")
_WORKERS = Requirement(lambda x: x.transfers_kv, "no prefill_workers")
_PEERS = Requirement(
    lambda x: x.transfers_kv or x.pipeline_parallel_size > 1,
    "no prefill_workers, and no pipeline_parallel_size",
)
_BUFFER = Requirement(lambda x: x.max_tokens_in_buffer, "no max_tokens_in_buffer")
_SHADOW = Requirement(lambda x: x.shadow is not None, "no shadow")
_LONGEST_WAIT = 2_000_000  # Seconds: what a difference of int32 milliseconds can hold.


class SizeOptions(StepOptions, frozen=True):
    """The options that a memory plan depends on."""

    revision: str = option("", instance_of(str), "The model's branch, tag or commit on the Hub.")
    dtype: Converted[DTypeLike, str] = option(
        "auto", check_dtype, "float32, bfloat16 or float16; auto is float32 on a CPU, or bfloat16."
    )
    quantization: Converted[str | None, str] = option(
        weight_formats.AS_STORED,
        weight_formats.check,
        "fp8, int8 or int4 rounds the matrices as they load; auto holds a quantised "
        "checkpoint's as they are stored, and none widens them to the dtype.",
    )
    tensor_parallel_size: int = option(
        1, integer(1, 1024), "The devices that share the model, its experts and its KV."
    )
    pipeline_parallel_size: int = option(
        1,
        integer(1, 64),
        "The stages that divide the layers, each on devices of its own.",
    )
    page_size: int | None = option(
        None, integer(1, 1024), "Tokens per KV page: 16 on a CPU, or 64."
    )
    max_model_len: int | None = option(
        None, integer(2), "Most tokens in a prompt and its output: the model's limit, if it fits."
    )
    max_num_seqs: int | None = option(
        None, integer(1, 4096), "Most requests running at once: 32 on a CPU, or up to 256."
    )
    max_num_batched_tokens: int | None = option(
        None, integer(1, 2**16), "Most tokens in one step: 256 on a CPU, or 512 to 8192."
    )
    kv_cache_memory_bytes: Size = option(None, size(1), "The arena's size, such as 8GiB.")
    host_cache_bytes: Size = option(
        None, size(0), "The host tier's size, such as 8GiB; 0 turns it off."
    )
    kv_pool_ratio: Converted[str | Sequence[float] | None, tuple[float, ...] | None] = option(
        None, validators.check_ratio, "The pools' first shares of the arena, such as 0.8,0.2."
    )
    enable_prefix_caching: bool = option(True, boolean, "Reuse the KV of earlier requests.")
    draft_model: PathOption = option(
        "", validators.model_name, "A smaller model to draft with, in place of n-grams."
    )
    max_loras: int = option(0, integer(0, 64), "Device slots for LoRA adapters; 0 is none.")
    max_lora_rank: int = option(16, integer(1, MOST_RANK), "The largest adapter's rank.", _ADAPTERS)
    hooks: Converted[str | Mapping[str, Hook] | None, dict[str, Hook] | None] = option(
        None,
        validators.imported(check_hooks),
        "The module:name of a dict of fnllm.Hook, which read or edit the residual stream.",
    )
    logits_processor: Converted[str | Processor | None, Processor | None] = option(
        None,
        validators.imported(validators.function),
        "The module:name of a pure (logits, tokens, position, index) -> logits.",
    )
    prefill_workers: Converted[int | str | Sequence[str], int | tuple[str, ...]] = option(
        0,
        validators.workers,
        "How many prefill workers to start, or the HOST:PORT,... of running ones.",
    )

    @property
    def transfers_kv(self) -> bool:
        return bool(self.prefill_workers)

    @property
    def children(self) -> int:
        """The prefill workers to start on this device."""
        return self.prefill_workers if isinstance(self.prefill_workers, int) else 0

    @property
    def adapter_rank(self) -> int:
        return self.max_lora_rank if self.max_loras else 0


def check_changes(name: str, value: object, allowed: tuple[str, ...] = CHANGEABLE) -> JsonObject:
    """Accepts options by name, text such as `policy=static_batch,max_num_seqs=8`, or a policy."""
    given = validators.assignments(value) if isinstance(value, str) and "=" in value else value
    given = given if isinstance(given, Mapping) else {"policy": given}
    for key in given.keys() - set(allowed):
        raise InputError(f"{name} cannot change {show(key)}, only: {', '.join(allowed)}")
    fields = declared(EngineOptions)
    return {key: check_of(fields[key]).check(f"{key} of {name}", x) for key, x in given.items()}


class EngineOptions(SizeOptions, frozen=True):
    policy: Converted[str | Policy, Policy] = option(
        "max_utilization",
        validators.plugin(Policy, POLICIES),
        f"{', '.join(POLICIES)}, or module:name.",
    )
    eviction: Converted[str | Eviction, Eviction] = option(
        "lru", validators.plugin(Eviction, EVICTIONS), "lru, or module:name."
    )
    enable_rebalancing: bool = option(True, boolean, "Share the arena to suit recent requests.")
    rebalance_min_samples: int = option(
        16,
        integer(1, 2**30),
        "Requests that must finish between automatic rebalances.",
        _REBALANCING,
    )
    rebalance_cooldown: float = option(
        1, number(0, _LONGEST_WAIT), "Seconds between automatic rebalances.", _REBALANCING
    )
    overlap: bool | None = option(None, boolean, "Schedule a step ahead: off on a CPU, or on.")
    num_scheduler_steps: int | None = option(
        None, integer(1, 64), "Decode steps per dispatch: from 1 for large models to 8."
    )
    kernels: str = option("auto", check_kernels, KERNELS_HELP)
    generation_config: str = option(
        "auto", one_of("auto", "none"), "none ignores the checkpoint's sampling defaults."
    )
    load_format: str = option(
        "auto", check_load_format, "dummy makes random weights from the config alone."
    )
    skip_tokenizer_init: bool = option(False, boolean, "Token ids in and out, and no text.")
    tokenizer: PathOption = option(
        "", validators.model_name, "A Hub name or a folder, in place of the model's.", _TOKENIZER
    )
    chat_template: PathOption = option(
        "",
        validators.template,
        "A Jinja file or its text, in place of the tokenizer's.",
        _TOKENIZER,
    )
    chat_template_date: Converted[str | datetime.date, str] = option(
        "", validators.date, "The date for chat templates, as YYYY-MM-DD: today's.", _TOKENIZER
    )
    allow_special_tokens_in_messages: bool = option(
        False,
        boolean,
        "Let a special token's name in a user's or tool's message be that token.",
        _TOKENIZER,
    )
    transfer_host: str = option(
        LOOPBACK, validators.host, "The address at which other workers reach this one.", _PEERS
    )
    transfer_timeout: float = option(
        60, number(0.001, _LONGEST_WAIT), "Seconds after which a transfer is given up.", _WORKERS
    )
    kv_load_failure_policy: str = option(
        "recompute",
        one_of("recompute", "fail"),
        "What becomes of its request then: recompute, or fail.",
        _WORKERS,
    )
    charge_in_transfer: bool = option(
        True, boolean, "Count requests in transfer on every ledger.", _WORKERS
    )
    max_tokens_in_buffer: int = option(
        0, integer(0), "Prompt tokens that may be in transfer at once; 0 is no limit.", _WORKERS
    )
    transfer_budget_multiplier: float = option(
        1, number(2**-10, 2**10), "Scales that limit.", _BUFFER
    )
    peer_timeout: float = option(
        60, number(0.1, _LONGEST_WAIT), "Seconds of silence after which another process is lost."
    )
    trace: PathOption = option(
        "", validators.folder, "A new folder to record the run in, prompts included."
    )
    shadow: Converted[str | Policy | Mapping[str, object] | None, JsonObject | None] = option(
        None, check_changes, "A policy to compare decisions with, or options: name=value,..."
    )
    shadow_when: str = option(
        "always",
        one_of("always", "waiting", "transferring"),
        "The steps to compare: always, or those with a request waiting or transferring.",
        _SHADOW,
    )
    shadow_stop: bool = option(False, boolean, "Stop comparing at the first difference.", _SHADOW)

    def commit_lag(self, platform: Platform) -> int:
        """The steps that are in flight while the next one is planned."""
        return self.pipeline_parallel_size - 1 + self.overlaps(platform)

    def overlaps(self, platform: Platform) -> bool:
        return platform.overlap if self.overlap is None else self.overlap


class PrefillOptions(EngineOptions, frozen=True):
    transfer_port: int = option(0, integer(0, 2**16 - 1), "The port to listen on; 0 is any.")

    @property
    def transfers_kv(self) -> bool:
        return True


def names(kind: type[EngineOptions]) -> list[str]:
    return [name for name in declared(kind) if kind is EngineOptions or name not in DECODE_ONLY]


def parse(keywords: Mapping[str, Any], kind: type[EngineOptions] = EngineOptions) -> EngineOptions:
    for alias, name in ALIASES.items():
        if alias in keywords and name in keywords:
            raise InputError(f"{alias} is another name for {name}; give only one")
    given = {ALIASES.get(name, name): value for name, value in keywords.items()}
    refuse_unknown(given, names(kind))
    return kind(**given)
