import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import Backend, Lora, gated_matmul, lora_shapes, matmul
from tests.kernels.arrays import assert_rounds_from, assert_same_bits, lower_for_cuda, normal, spec
from tests.kernels.test_matmul import activate
from tests.marks import for_pallas

pytestmark = pytest.mark.slow_if_portable

NONE = 2**30
ROWS, INPUTS = 256, 1216  # On Hopper the shrink has two whole segments and a short one.


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(gated, backend, x, weight, bias, lora=None, slot=None):
    if gated:
        live = jnp.int32(len(x))
        return gated_matmul(x, weight, bias, lora, slot=slot, live=live, backend=backend)
    return matmul(x, weight, bias, lora, slot=slot, dtype=jnp.float32, backend=backend)


def base(dtype=jnp.bfloat16):
    return normal(1, ROWS, INPUTS, dtype=dtype, scale=INPUTS**-0.5), normal(2, ROWS, dtype=dtype)


def update(seed, rank, dtype=jnp.bfloat16):
    a = normal(seed, rank, INPUTS, dtype=dtype, scale=INPUTS**-0.5)
    return a, normal(seed + 100, ROWS, rank, dtype=dtype, scale=rank**-0.5)


def hold(updates, slots, rank, others=(0, 0)):
    """Slots with `updates`, a dict by slot. The rest are filled with the values `others`."""
    shapes = lora_shapes(ROWS, INPUTS, slots, rank, next(iter(updates.values()))[0].dtype)
    a, b = (np.full(x.shape, value, x.dtype) for x, value in zip(shapes, others, strict=True))
    for slot, (own_a, own_b) in updates.items():
        a[slot], b[:, slot] = 0, 0
        a[slot, : len(own_a)], b[:, slot, : len(own_a)] = own_a, own_b
    return Lora(a, b)


@pytest.fixture(params=["bfloat16", "float32"])
def dtype(request, backend):
    if backend is Backend.INTERPRET:
        pytest.skip("the interpreter's wgmma is NumPy's product, which is not invariant")
    if backend is Backend.PALLAS and request.param == "float32":
        pytest.skip("the Pallas version takes bfloat16")
    return jnp.dtype(request.param)


@pytest.mark.parametrize(("gated", "tokens", "rank"), [(False, 21, 40), (True, 8, 16)])
def test_matches_float64(backend, gated, tokens, rank):
    # With small whole numbers `x @ a.T` is exact, so its rounding is the same in any order.
    rng, (weight, bias) = np.random.default_rng(0), base()
    x = rng.integers(-3, 4, (tokens, INPUTS)).astype(jnp.bfloat16) / 2
    a = (rng.integers(-16, 17, (3, rank, INPUTS)) / 256).astype(jnp.bfloat16)
    updates = {i: (a[i], update(i, rank)[1]) for i in range(3)}
    slot = np.resize(np.int32([2, NONE, 0, 1, 4]), tokens)
    exact = np.float64(x) @ np.float64(weight).T + np.float64(bias)
    for i, (a, b) in updates.items():
        low = (np.float64(x) @ np.float64(a).T).astype(jnp.bfloat16)
        exact[slot == i] += (np.float64(low) @ np.float64(b).T)[slot == i]
    out = run(gated, backend, x, weight, bias, hold(updates, 3, rank), slot)
    assert_rounds_from(out, activate("gated", exact) if gated else exact)


@pytest.mark.parametrize("gated", [False, True])
def test_a_token_with_no_adapter_gets_the_plain_product(backend, dtype, gated):
    x, slot = normal(0, 21, INPUTS, dtype=dtype), np.resize(np.int32([NONE, 1, 4]), 21)
    lora = hold({1: update(0, 16, dtype)}, 4, 16, others=(np.nan, 3e38))
    plain = np.asarray(run(gated, backend, x, *base(dtype)))
    out = np.asarray(run(gated, backend, x, *base(dtype), lora, slot))
    assert_same_bits(out[slot != 1], plain[slot != 1])
    assert (out != plain)[slot == 1].mean() > 0.9


@pytest.mark.parametrize("rank", [5, for_pallas(24)])
def test_a_token_ignores_the_batch_and_the_slots(backend, dtype, rank):
    own, other = update(0, rank, dtype), update(1, 16, dtype)
    x = normal(0, 1, INPUTS, dtype=dtype)
    alone = run(False, backend, x, *base(dtype), hold({0: own}, 1, rank), np.int32([0]))
    for tokens, slots, capacity, place in (19, 3, 48, 2), (300, 9, 64, 7):
        lora = hold({place: own, 0: other}, slots, capacity, others=(np.nan, -3e38))
        slot = np.resize(np.int32([0, place, NONE, 1, place]), tokens)
        batch = np.where(slot[:, None] == place, x, normal(3, tokens, INPUTS, dtype=dtype))
        batch[6], slot[6] = np.nan, 0
        out = np.asarray(run(False, backend, batch, *base(dtype), lora, slot))[slot == place]
        assert_same_bits(out, np.broadcast_to(alone, out.shape))


def test_the_bits_hold_in_a_scan_over_constant_slots(backend, dtype):
    x, slot = normal(0, 21, INPUTS, dtype=dtype), np.resize(np.int32([3, 0, NONE]), 21)
    args = *base(dtype), hold({0: update(0, 16, dtype), 3: update(1, 9, dtype)}, 4, 16)

    def step(_, row):
        return None, run(True, backend, row[0][None], *args, row[1][None])[0]

    _, scanned = jax.jit(lambda: jax.lax.scan(step, None, (x, slot)))()
    assert_same_bits(scanned, run(True, backend, x, *args, slot))


@pytest.mark.parametrize(
    ("gated", "tokens", "rows", "inputs", "slots", "rank"),
    [(False, 64, 6144, 4096, 8, 48), (True, 8192, 28672, 4096, 8, 128), (False, 8, 960, 576, 1, 4)],
)
def test_lowers_to_two_kernels(gated, tokens, rows, inputs, slots, rank):
    x, weight = spec(jnp.bfloat16, tokens, inputs), spec(jnp.bfloat16, rows, inputs)
    lora = lora_shapes(rows, inputs, slots, rank, jnp.bfloat16)
    product = functools.partial(run, gated, Backend.PALLAS)
    program = lower_for_cuda(product, x, weight, None, lora, spec(jnp.int32, tokens))
    assert program.count("stablehlo.custom_call @mosaic_gpu") == 2
    for copying in "pad", "transpose", "concatenate":
        assert f"stablehlo.{copying}" not in program


@pytest.mark.parametrize(
    ("shapes", "dtype", "slot", "message"),
    [
        ([(4, 16, 64), (64, 4, 16)], jnp.bfloat16, None, "needs a `slot`"),
        ([(4, 16, 64), (64, 4, 16)], jnp.bfloat16, spec(jnp.int32, 1), "needs a `slot`"),
        ([(4, 16, 64), (64, 4, 16)], jnp.float32, spec(jnp.int32, 8), "holds .*float32"),
        ([(8, 8, 64), (64, 8, 8)], jnp.bfloat16, spec(jnp.int32, 8), r"gives .*\[8, 16, 64\]"),
        ([(3, 16, 64), (64, 3, 16)], jnp.bfloat16, spec(jnp.int32, 8), r"gives .*\[4, 16, 64\]"),
    ],
)
def test_refuses_slots_that_do_not_fit(shapes, dtype, slot, message):
    x, weight = spec(jnp.bfloat16, 8, 64), spec(jnp.bfloat16, 64, 64)
    lora = Lora(*[spec(dtype, *shape) for shape in shapes])
    for gated in False, True:
        with pytest.raises(ValueError, match=message):
            run.trace(gated, Backend.PORTABLE, x, weight, None, lora, slot)
