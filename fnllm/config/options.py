"""The Engine's options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnllm.cache.eviction import EVICTIONS, Eviction
from fnllm.config import validators
from fnllm.config.static import StepOptions
from fnllm.config.validators import LOOPBACK
from fnllm.errors import InputError
from fnllm.fields import boolean, integer, number, one_of, option, show, size
from fnllm.models import quantization as quantizations
from fnllm.models.checkpoint.loader import check_dtype
from fnllm.models.lora.lora_slots import MOST_RANK
from fnllm.scheduler.policies import POLICIES, Policy

DEFAULT_RANK = 16
# The options that a second scheduler can differ in while it shares the first one's state.
CHANGEABLE = (
    *("policy", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"),
    *("charge_in_transfer", "max_tokens_in_buffer", "transfer_budget_multiplier"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizeOptions(StepOptions):
    """The options that a memory plan depends on."""

    dtype: str = option("auto", check_dtype, "float32 or bfloat16; auto is float32 on a CPU only.")
    quantization: str | None = option(
        None, quantizations.check, "fp8 holds the weight matrices in a byte for each weight."
    )
    tensor_parallel_size: int | None = option(
        None, integer(1, 1024), "The devices that share the model, its experts and its KV: 1."
    )
    page_size: int | None = option(
        None, integer(1, 1024), "Tokens per KV page: 16 on a CPU, or 64."
    )
    max_model_len: int | None = option(
        None, integer(2), "Most tokens in a prompt and its output: the model's limit, if it fits."
    )
    max_num_seqs: int | None = option(
        None, integer(1, 4096), "Most requests running at once: 32 on a CPU, or 256."
    )
    max_num_batched_tokens: int | None = option(
        None, integer(1, 2**16), "Most tokens in one step: 256 on a CPU, or 2048."
    )
    kv_cache_memory_bytes: int | None = option(None, size(1), "The arena's size, such as 8GiB.")
    host_cache_bytes: int | None = option(
        None, size(0), "The host tier's size, such as 8GiB; 0 turns it off."
    )
    kv_pool_ratio: tuple[float, ...] | None = option(
        None, validators.check_ratio, "The pools' first shares of the arena, such as 0.8,0.2."
    )
    enable_prefix_caching: bool = option(True, boolean, "Reuse the KV of earlier requests.")
    draft_model: str = option(
        "", validators.model_name, "A smaller model to draft with, in place of n-grams."
    )
    max_loras: int = option(0, integer(0, 64), "Device slots for LoRA adapters; 0 is none.")
    max_lora_rank: int | None = option(
        None, integer(1, MOST_RANK), "The largest adapter's rank: 16."
    )
    prefill_workers: Any = option(
        0,
        validators.workers,
        "How many prefill workers to start, or the HOST:PORT,... of running ones.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.need(self.max_loras, "max_loras 0", "max_lora_rank")

    @property
    def is_worker(self) -> bool:
        return bool(self.prefill_workers)

    @property
    def children(self) -> int:
        """The prefill workers to start on this device."""
        return self.prefill_workers if isinstance(self.prefill_workers, int) else 0

    @property
    def adapter_rank(self) -> int:
        return self.max_lora_rank or DEFAULT_RANK * bool(self.max_loras)

    def need(self, condition: Any, otherwise: str, *names: str) -> None:
        """Refuses options that would be ignored."""
        for name in names:
            if getattr(self, name) not in (None, "") and not condition:
                raise InputError(f"{name} has no effect with {otherwise}")


def check_changes(name: str, value: Any, allowed: tuple[str, ...] = CHANGEABLE) -> dict[str, Any]:
    """Accepts options by name, text such as `policy=static_batch,max_num_seqs=8`, or a policy."""
    given = validators.assignments(value) if isinstance(value, str) and "=" in value else value
    given = given if isinstance(given, Mapping) else {"policy": given}
    for key in given.keys() - set(allowed):
        raise InputError(f"{name} cannot change {show(key)}, only: {', '.join(allowed)}")
    fields = {x.name: x.metadata["check"] for x in dataclasses.fields(EngineOptions)}
    return {key: fields[key](f"{key} of {name}", x) for key, x in given.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions(SizeOptions):
    policy: Any = option(
        "max_utilization",
        validators.plugin(Policy, POLICIES),
        f"{', '.join(POLICIES)}, or module:name.",
    )
    eviction: Any = option("lru", validators.plugin(Eviction, EVICTIONS), "lru, or module:name.")
    enable_rebalancing: bool = option(True, boolean, "Share the arena to suit recent requests.")
    rebalance_min_samples: int | None = option(
        None, integer(1, 2**30), "Requests that must finish between automatic rebalances: 16."
    )
    rebalance_cooldown: float | None = option(
        None, number(0, 2_000_000), "Seconds that must pass between automatic rebalances: 1."
    )
    overlap: bool | None = option(None, boolean, "Schedule a step ahead: off on a CPU, or on.")
    num_scheduler_steps: int | None = option(
        None, integer(1, 64), "Decode steps per dispatch: 1 on a CPU, or up to 8 for small models."
    )
    kernels: str = option(
        "auto", one_of("auto", "pallas", "portable"), "auto is pallas for bfloat16 on Hopper."
    )
    generation_config: str = option(
        "auto", one_of("auto", "none"), "none ignores the checkpoint's sampling defaults."
    )
    load_format: str = option(
        "auto", one_of("auto", "dummy"), "dummy makes random weights from the config alone."
    )
    skip_tokenizer_init: bool = option(False, boolean, "Token ids in and out, and no text.")
    chat_template_date: str = option(
        "", validators.date, "The date for chat templates that write one, as YYYY-MM-DD: today's."
    )
    allow_special_tokens_in_messages: bool | None = option(
        None, boolean, "Let a special token's name in a user's or tool's message be that token."
    )
    transfer_host: str | None = option(
        None,
        validators.host,
        f"This machine's address, at which other workers reach it: {LOOPBACK}.",
    )
    transfer_timeout: float | None = option(
        None, number(0.001, 2_000_000), "Seconds after which a transfer is given up: 60."
    )
    kv_load_failure_policy: str | None = option(
        None, one_of("recompute", "fail"), "What becomes of its request then: recompute, or fail."
    )
    charge_in_transfer: bool | None = option(
        None, boolean, "Count requests in transfer on every ledger: on."
    )
    max_tokens_in_buffer: int | None = option(
        None, integer(0), "Prompt tokens that may be in transfer at once; 0 is no limit."
    )
    transfer_budget_multiplier: float | None = option(
        None, number(2**-10, 2**10), "Scales that limit: 1."
    )
    peer_timeout: float | None = option(
        None, number(0.1, 2_000_000), "Seconds of silence after which another process is lost: 60."
    )
    trace: str = option(
        "", validators.folder, "A new folder to record the run in, prompts included."
    )
    shadow: Any = option(
        None, check_changes, "A policy to compare decisions with, or options: name=value,..."
    )
    shadow_when: str | None = option(
        None,
        one_of("always", "waiting", "transferring"),
        "The steps to compare: always, or those with a request waiting or transferring.",
    )
    shadow_stop: bool | None = option(None, boolean, "Stop comparing at the first difference.")

    def __post_init__(self) -> None:
        super().__post_init__()
        rebalancing = "rebalance_min_samples", "rebalance_cooldown"
        self.need(self.enable_rebalancing, "enable_rebalancing off", *rebalancing)
        self.need(
            self.is_worker, "no prefill_workers", "transfer_timeout", "transfer_host", *RECEIVING
        )
        self.need(
            self.max_tokens_in_buffer, "no max_tokens_in_buffer", "transfer_budget_multiplier"
        )
        for_chats = "chat_template_date", "allow_special_tokens_in_messages"
        self.need(not self.skip_tokenizer_init, "skip_tokenizer_init", *for_chats)
        self.need(self.shadow is not None, "no shadow", "shadow_when", "shadow_stop")


SHADOW = "shadow", "shadow_when", "shadow_stop"
RECEIVING = (
    "kv_load_failure_policy",
    "charge_in_transfer",
    "max_tokens_in_buffer",
    "transfer_budget_multiplier",
)
# Of these a prefill worker has no use. It takes the other options of drafts, to lay out its pages.
DECODE_ONLY = (
    *RECEIVING,
    "prefill_workers",
    "num_scheduler_steps",
    "speculative_budget",
    "generation_config",
    "skip_tokenizer_init",
    "chat_template_date",
    "allow_special_tokens_in_messages",
    "peer_timeout",
    *SHADOW,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillOptions(EngineOptions):
    transfer_port: int = option(0, integer(0, 2**16 - 1), "The port to listen on; 0 is any.")

    @property
    def is_worker(self) -> bool:
        return True


def names(kind: type[EngineOptions]) -> list[str]:
    every = [field.name for field in dataclasses.fields(kind)]
    return [name for name in every if kind is EngineOptions or name not in DECODE_ONLY]


ALIASES = {"block_size": "page_size"}


def parse(keywords: Mapping[str, Any], kind: type[EngineOptions] = EngineOptions) -> Any:
    known = names(kind)
    for name in keywords:
        if ALIASES.get(name, name) not in known:
            raise InputError(f"unknown option {show(name)}; the options are: {', '.join(known)}")
        if ALIASES.get(name) in keywords:
            raise InputError(f"{name} is another name for {ALIASES[name]}; give only one")
    return kind(**{ALIASES.get(name, name): value for name, value in keywords.items()})
