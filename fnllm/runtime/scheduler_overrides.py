"""The scheduler of a run, with some of its options changed: for a shadow, or a replay."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnllm.config.options import EngineOptions
from fnllm.errors import InputError
from fnllm.runtime.shadow_runner import ShadowConfig
from fnllm.scheduler import transfers
from fnllm.scheduler.config import SchedulerConfig
from fnllm.scheduler.shadow import ShadowWhen

_FIELDS = {
    "policy": "policy",
    "eviction": "eviction",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "token_budget",
    "enable_prefix_caching": "prefix_caching",
}


def with_overrides(
    config: SchedulerConfig, options: EngineOptions, changes: Mapping[str, Any]
) -> SchedulerConfig:
    """`config` came from `options`, and `changes` have been checked one by one."""
    if changes.get("max_num_seqs", 0) > config.rows:
        raise InputError(f"max_num_seqs cannot go past the run's table of {config.rows} rows")
    if changes.get("enable_prefix_caching") and not config.prefix_caching:
        raise InputError("enable_prefix_caching cannot be turned on, as the run caches nothing")
    fields = {_FIELDS[name]: x for name, x in changes.items() if name in _FIELDS}
    token_budget = fields.get("token_budget", config.token_budget)
    fields["draft_budget"] = min(config.draft_budget, token_budget)
    if of_gates := [name for name in changes if name not in _FIELDS]:
        if not config.gates:
            raise InputError(f"{of_gates[0]} has no effect with no prefill_workers")
        new = options.model_copy(update=changes)
        buffer = new.max_tokens_in_buffer, new.transfer_budget_multiplier
        if "transfer_budget_multiplier" in changes and not new.max_tokens_in_buffer:
            raise InputError(
                "transfer_budget_multiplier has no effect with no max_tokens_in_buffer"
            )
        budget = transfers.budget(*buffer, config.page_size)
        fields["gates"] = config.gates._replace(
            charge_in_transfer=new.charge_in_transfer, budget=budget
        )
    return dataclasses.replace(config, **fields)


def shadow_config(config: SchedulerConfig, options: EngineOptions) -> ShadowConfig | None:
    """The shadow that `options` ask for."""
    if options.shadow is None:
        return None
    when = ShadowWhen[options.shadow_when.upper()]
    if when == ShadowWhen.TRANSFERRING and not config.gates:
        raise InputError("shadow_when transferring never holds with no prefill_workers")
    return ShadowConfig(with_overrides(config, options, options.shadow), when, options.shadow_stop)
