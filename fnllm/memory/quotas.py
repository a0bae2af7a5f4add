"""Runs the sizing rules on exact bytes, and puts their results into words."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnllm.cache import sizing_rules as rules
from fnllm.errors import InputError
from fnllm.fields import JsonObject
from fnllm.memory.memory_plan import Quotas, readable
from fnllm.memory.probe import MemoryInfo, Reading

_ABSENT = {why: code for code, why in rules.REASONS.items()}


def decide(machines: Sequence[MemoryInfo], needs: rules.Needs, weights: int = 0) -> Quotas:
    """What ranks on these machines agree on, whether or not an explicit size fits."""
    plans = [_plan(machine, needs, weights) for machine in machines]
    stacked = jax.tree.map(lambda *ranks: np.stack(ranks), *plans)
    device, host = rules.agree(stacked)
    tightest = machines[stacked.host.size.argmin()]
    quotas = Quotas(
        readings=tightest,
        device_quota_bytes=int(device.size),
        host_quota_bytes=int(host.size),
        pinned_bytes=0 if tightest.on_cpu else int(host.allocated),
        warnings=(),
        **_explain("", device),
        **_explain("host_", host),
    )
    return quotas if host.size else without_tier(quotas)


def check_arena(machines: Sequence[MemoryInfo], needs: rules.Needs, weights: int) -> None:
    for machine in machines:
        if not (quota := _plan(machine, needs, weights).device).fits:
            raise InputError(_too_large(machine, quota))


def check_tier(machines: Sequence[MemoryInfo], needs: rules.Needs, weights: int = 0) -> None:
    for machine in machines:
        arena, tier = _plan(machine, needs, weights)
        if tier.fits:
            continue
        message, cause = _too_large(machine, tier), tier.limits._fields[tier.room_bound_by]
        if tier.allocated > tier.size:
            message += f"; it would pin {readable(int(tier.allocated))}, a power of two"
        if cause == "pinned_limit":
            message += "; XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB raises that limit"
        if cause == "host_room" and machine.shared:
            size = readable(int(arena.size))
            message += f"; the arena takes {size} of the same memory (kv_cache_memory_bytes)"
        raise InputError(message)


def without_tier(quotas: Quotas) -> Quotas:
    """Warns, unless the user turned the tier off."""
    why = f"{readable(quotas.host_quota_bytes)}, bound by {quotas.host_bound_by}"
    warning = (
        f"there is no host tier, since its quota ({why}) holds no page, so preempted requests are "
        "recomputed; set host_cache_bytes to a size, or to 0 to accept this"
    )
    warnings = () if quotas.host_limits.get("host_cache_bytes") == 0 else (warning,)
    return dataclasses.replace(quotas, pinned_bytes=0, warnings=warnings)


def as_size(value: Reading | None) -> Any:
    """A reading or an option as the rules take it."""
    return np.int64(value if isinstance(value, int) else _ABSENT[value or "unused"])


def _plan(machine: MemoryInfo, needs: rules.Needs, weights: int) -> rules.MemoryBudget:
    memory = machine.device_memory
    readings = rules.Readings(
        host_available=as_size(machine.host_available),
        local_ranks=machine.local_ranks,
        on_cpu=machine.on_cpu,
        integrated=machine.integrated,
        device_free=as_size(max(memory - weights, 0) if isinstance(memory, int) else memory),
        device_reserved=machine.device_reserved,
        memlock=as_size(machine.memlock),
        pinned_limit=as_size(machine.pinned_limit),
    )
    return rules.plan(readings, needs, gib=2**30)


def _explain(prefix: str, quota: rules.Quota) -> JsonObject:
    limits = {name: int(size) for name, size in quota.limits._asdict().items()}
    return {
        f"{prefix}bound_by": quota.limits._fields[quota.bound_by],
        f"{prefix}limits": {name: x for name, x in limits.items() if x >= 0},
        f"{prefix}dropped": {name: rules.REASONS[x] for name, x in limits.items() if x < 0},
    }


def _too_large(machine: MemoryInfo, quota: rules.Quota) -> str:
    name, cause = quota.limits._fields[0], quota.limits._fields[quota.room_bound_by]
    free = f"{quota.room} bytes are free for it ({readable(int(quota.room))}, bound by {cause})"
    shared = machine.local_ranks > 1 and cause.startswith("host")
    ranks = f"; {machine.local_ranks} ranks share this host" if shared else ""
    return f"{name} is {readable(int(quota.size))}, but only {free}{ranks}"
