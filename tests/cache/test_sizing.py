import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from fnllm.cache import sizing_rules
from fnllm.cache.sizing_rules import PARTS, Needs, Readings
from tests.machines import GIB, TABLE

CODES = {why: code for code, why in sizing_rules.REASONS.items()}
# Hundredths of a GiB would make the table exact, but 8 MiB must not be 0.
UNIT = 102_400


def inputs(case, gib):
    """Two ranks: one on each host, or two alike."""

    def size(x):
        return CODES[x] if isinstance(x, str) else round(x * gib)

    def rank(available):
        readings = Readings(
            size(available), case.ranks, integrated=case.shared, memlock=size(case.memlock)
        )
        return readings, Needs(size(case.device_quota))

    return stack([rank(x) for x in (case.available[0], case.available[-1])])


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


@jax.jit
def agreed(readings, needs):
    return sizing_rules.agree(
        jax.vmap(functools.partial(sizing_rules.plan, gib=UNIT))(readings, needs)
    )


def exact(available, needs, **readings):
    return sizing_rules.plan(Readings(np.int64(available), **readings), needs, GIB)


def bound(quota):
    return quota.limits._fields[quota.bound_by]


@pytest.mark.parametrize("case", TABLE)
def test_the_table_under_jit(case):
    device, host = agreed(*inputs(case, UNIT))
    assert host.size.dtype == jnp.int32
    assert (host.size, bound(host)) == (round(case.host_quota * UNIT), case.bound_by)
    assert device.size == round(case.device_quota * UNIT)


def test_the_table_under_vmap():
    host = jax.jit(jax.vmap(agreed))(*stack([inputs(case, UNIT) for case in TABLE])).host
    assert host.size.tolist() == [round(case.host_quota * UNIT) for case in TABLE]
    assert [host.limits._fields[i] for i in host.bound_by] == [case.bound_by for case in TABLE]


def test_ranks_take_each_quota_from_whichever_has_less():
    plans = [exact(100 * GIB, Needs(30 * GIB)), exact(20 * GIB, Needs(40 * GIB))]
    device, host = sizing_rules.agree(stack(plans))
    assert (device.size, host.size, bound(host)) == (30 * GIB, 10 * GIB, "host_memory")


@pytest.mark.parametrize(
    ("memlock", "limit"),
    [
        (GIB - 1, sizing_rules.UNDER_1_GIB),
        (0, sizing_rules.UNDER_1_GIB),
        (GIB, 858_993_459),
        (-2, -2),
    ],
)
def test_a_small_memlock_limit_is_dropped(memlock, limit):
    assert exact(100 * GIB, Needs(30 * GIB), memlock=memlock).host.limits.memlock == limit


def test_the_device_quota_is_nine_tenths_of_what_is_left():
    device = exact(100 * GIB, Needs(on_device=GIB), device_free=11 * GIB).device
    assert (device.size, bound(device), device.room) == (9 * GIB, "device_memory", 10 * GIB)


def test_preallocated_shared_memory_is_not_counted_twice():
    shared = {"integrated": True, "device_free": 80 * GIB}
    lazy = exact(100 * GIB, Needs(), **shared)
    eager = exact(20 * GIB, Needs(), device_reserved=80 * GIB, **shared)
    assert lazy.device.size == eager.device.size == 72 * GIB
    # What the allocator holds beyond the arena is lost to the host.
    assert (lazy.host.size, eager.host.size) == (14 * GIB, 10 * GIB)


def test_int32_saturates_instead_of_wrapping():
    readings = Readings(jnp.int32(2**30), device_free=2**27)
    device = jax.jit(sizing_rules.plan, static_argnums=2)(readings, Needs(upkeep=1), 1024).device
    assert (device.size, bound(device)) == (2**27 * 9 // 10, "device_memory")


SIZES = st.integers(0, 2**44)


@hypothesis.given(SIZES, SIZES, st.integers(1, 64), st.booleans(), st.integers(-2, 2**44))
def test_ranks_that_share_memory_never_overcommit_it(arena, spare, ranks, on_cpu, memlock):
    available = ranks * arena + spare
    kind = {"on_cpu": on_cpu, "integrated": not on_cpu}
    host = exact(available, Needs(arena), local_ranks=ranks, memlock=memlock, **kind).host
    assert ranks * (arena + int(host.size)) <= available
    lockable = [memlock * 4 // 5] if memlock >= GIB else []
    assert host.size == min(arena, spare // (2 * ranks), *lockable)
    assert 0 <= host.allocated <= host.size


@hypothesis.given(SIZES, SIZES, st.integers(1, 8), st.booleans(), st.integers(0, 4 * PARTS))
def test_automatic_quotas_leave_room_for_everything_else(spare, other, ranks, on_cpu, upkeep):
    available = ranks * 2 * other + spare
    kind = {"on_cpu": on_cpu, "integrated": not on_cpu, "device_free": -1 if on_cpu else 2**46}
    needs = Needs(on_device=other, on_host=other, upkeep=upkeep, all_requests=2**46)
    device, host = exact(available, needs, local_ranks=ranks, **kind)
    kv = int(device.size + host.size)
    assert device.fits and host.fits
    assert ranks * (2 * other + kv + kv * upkeep // PARTS - 1) <= available
