"""How much memory the arena and the host tier get, as a pure function of readings.

Sizes are integers in a unit of the caller's choice: int64 bytes in NumPy, or a coarser one such
as MiB in JAX's int32. Every result is rounded down. A negative size is absent, and says why.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jaxtyping import Bool, Integer

Size = Integer[Any, ""]
Flag = Bool[Any, ""]

PARTS = 1024  # `Needs.upkeep` is a fraction of this.

# Why a size is absent. Unused is an option that is not set, or a limit that is for other machines.
REASONS = {-1: "unknown", -2: "unlimited", -3: "unused", -4: "under 1 GiB", -5: "overridden"}
UNKNOWN, UNLIMITED, UNUSED, UNDER_1_GIB, OVERRIDDEN = REASONS


class Readings(NamedTuple):
    """What one rank finds once the weights have loaded."""

    host_available: Size
    local_ranks: Size = 1
    on_cpu: Flag = False
    integrated: Flag = False
    device_free: Size = UNKNOWN
    device_reserved: Size = 0  # The part of that which the allocator has taken from the host.
    memlock: Size = UNUSED
    pinned_limit: Size = UNUSED


class Needs(NamedTuple):
    """What the options ask for, and what the engine needs besides its KV."""

    kv_cache_memory_bytes: Size = UNUSED
    host_cache_bytes: Size = UNUSED
    on_device: Size = 0
    on_host: Size = 0
    upkeep: Size = 0  # The scheduler's state, in host memory, for `PARTS` of KV in either tier.
    one_request: Size = 0  # Of the longest.
    all_requests: Size = 0  # One of those in every slot.


class DeviceLimits(NamedTuple):
    kv_cache_memory_bytes: Size
    device_memory: Size
    max_num_seqs: Size
    host_memory: Size
    cpu_default: Size


class HostLimits(NamedTuple):
    host_cache_bytes: Size
    device_quota: Size
    host_memory: Size
    host_room: Size  # Binds only where the engine's other needs take much of the other half.
    memlock: Size
    pinned_limit: Size


class Quota(NamedTuple):
    size: Size
    limits: DeviceLimits | HostLimits
    bound_by: Size  # An index into `limits`.
    allocated: Size  # `size`, or the region that a pinned tier lies in.
    room: Size  # The largest size that fits, if known. Only an explicit one can exceed it.
    room_bound_by: Size

    @property
    def fits(self) -> Flag:
        return (self.room < 0) | (self.size <= self.room)


class MemoryBudget(NamedTuple):
    device: Quota
    host: Quota


def plan(readings: Readings, needs: Needs, gib: int) -> MemoryBudget:
    """One rank's quotas. `gib` is a GiB in the caller's unit."""
    xp = readings.host_available.__array_namespace__()
    readings, needs = jax.tree.map(xp.asarray, (readings, needs))
    device = _device_quota(xp, readings, needs, gib)
    return MemoryBudget(device, _host_quota(xp, readings, needs, gib, device.size))


def agree(plans: MemoryBudget) -> MemoryBudget:
    """Of plans stacked by rank, the smallest of each quota, with that rank's limits."""

    def smallest(quotas: Quota) -> Quota:
        return jax.tree.map(lambda column: column[quotas.size.argmin()], quotas)

    return MemoryBudget(smallest(plans.device), smallest(plans.host))


def _device_quota(xp: ModuleType, has: Readings, needs: Needs, gib: int) -> Quota:
    shared = has.on_cpu | has.integrated
    on_device = _known(xp, has.device_free, has.device_free - needs.on_device)
    # A discrete GPU's arena costs the host only its upkeep.
    spare = has.host_available // has.local_ranks - needs.on_host
    spare += shared * (has.device_reserved - needs.on_device)
    cost = shared * PARTS + needs.upkeep
    on_host = _known(xp, has.host_available, _fraction(xp, spare, PARTS, xp.maximum(cost, 1)))
    on_host = xp.where(cost > 0, on_host, UNUSED)

    def modest(size: Size) -> Size:
        return xp.where(has.device_free < 0, size, UNUSED)

    host_share = xp.where(has.on_cpu, on_host // 4, _fraction(xp, on_host, 9, 10))
    limits = DeviceLimits(
        kv_cache_memory_bytes=needs.kv_cache_memory_bytes,
        device_memory=_known(xp, on_device, _fraction(xp, on_device, 9, 10)),
        max_num_seqs=modest(needs.all_requests),
        host_memory=_known(xp, on_host, host_share),
        cpu_default=modest(xp.maximum(gib // 2, needs.one_request)),
    )
    return _quota(xp, limits, device_memory=on_device, host_memory=on_host)


def _host_quota(xp: ModuleType, has: Readings, needs: Needs, gib: int, arena: Size) -> Quota:
    def left_beside(on_device: Size) -> Size:
        taken = (has.on_cpu | has.integrated) * xp.maximum(on_device - has.device_reserved, 0)
        return has.host_available // has.local_ranks - taken

    spare = left_beside(arena + needs.on_device) - needs.on_host
    spare -= _fraction(xp, arena, needs.upkeep, PARTS)
    room = _known(xp, has.host_available, _fraction(xp, spare, PARTS, PARTS + needs.upkeep))
    # The common default of 8 MiB would leave a useless tier.
    memlock = xp.where((has.memlock >= 0) & (has.memlock < gib), UNDER_1_GIB, has.memlock)
    limits = HostLimits(
        host_cache_bytes=needs.host_cache_bytes,
        device_quota=arena,
        host_memory=_known(xp, has.host_available, left_beside(arena) // 2),
        host_room=_known(xp, room, _fraction(xp, room, 9, 10)),
        memlock=_known(xp, memlock, _fraction(xp, memlock, 4, 5)),
        pinned_limit=has.pinned_limit,
    )
    quota = _quota(xp, limits, host_room=room, memlock=memlock, pinned_limit=has.pinned_limit)
    return _pinned(xp, quota, ~has.on_cpu, explicit=needs.host_cache_bytes >= 0)


def _pinned(xp: ModuleType, quota: Quota, pinned: Flag, explicit: Flag) -> Quota:
    """XLA pins regions of a power of two: the one above an explicit size, or below a limit."""

    def whole(size: Size) -> Size:
        powers = 1 << xp.arange(xp.iinfo(size.dtype).bits - 1, dtype=size.dtype)
        return xp.where(powers <= size, powers, 0).max()

    region = whole(xp.where(explicit, 2 * quota.size - 1, quota.size))
    room = xp.where(explicit & pinned, _known(xp, quota.room, whole(quota.room)), quota.room)
    return quota._replace(allocated=xp.where(pinned, region, quota.size), room=room)


def _quota(xp: ModuleType, limits: DeviceLimits | HostLimits, **rooms: Size) -> Quota:
    """The first limit is the explicit size, which overrides the rest. Else the least one binds."""
    explicit, *rest = limits
    rest = [xp.where((explicit >= 0) & (x >= 0), OVERRIDDEN, x) for x in rest]
    limits = type(limits)(explicit, *rest)
    size, bound_by = _least(xp, limits)
    room = _least(xp, [rooms.get(name, xp.full_like(size, UNUSED)) for name in limits._fields])
    return Quota(size, limits, bound_by, size, *room)


def _least(xp: ModuleType, sizes: Sequence[Size]) -> tuple[Size, Size]:
    stacked = xp.stack(sizes)
    index = xp.argmin(xp.where(stacked < 0, xp.iinfo(stacked.dtype).max, stacked))
    return stacked[index], index


def _known(xp: ModuleType, reading: Size, size: Size) -> Size:
    """`size`, or 0 if that is negative; but absent if the reading that it came from is."""
    return xp.where(reading < 0, reading, xp.maximum(size, 0))


def _fraction(xp: ModuleType, size: Size, numerator: Size, denominator: Size) -> Size:
    """A fraction, rounded down, of a size that is not negative. It saturates and never wraps."""
    whole, rest = xp.divmod(xp.maximum(size, 0), denominator)
    most = xp.iinfo(whole.dtype).max // 4 // xp.maximum(numerator, 1)
    return xp.minimum(whole, most) * numerator + rest * numerator // denominator
