import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnllm_kernels import (
    Backend,
    Recurrence,
    Rule,
    Turns,
    plan_recurrence,
    recur,
    state_sheets,
    storage_dtype,
)
from tests.kernels.arrays import assert_rounds_from, assert_same_bits, normal

PAGES, PLACE, RUNS = 3, 1, 4


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="arena")
def step(backend, layer, tape, x, weights, arena, turns):
    plan = plan_recurrence(turns, tokens=len(x), backend=backend)
    return recur(layer, x, weights, arena, jnp.int32(PLACE), plan, tape=tape, backend=backend)


def make_weights(layer, dtype):
    weights = {
        "conv": normal(1, layer.conv_width, layer.conv_channels, dtype=dtype, scale=0.5),
        "log_rate": normal(2, layer.heads, dtype=np.float32) - 1,
        "step_bias": normal(3, layer.decay_channels, dtype=dtype),
    }
    if layer.rule is Rule.MAMBA2:
        weights["conv_bias"] = normal(4, layer.conv_channels, dtype=dtype)
        weights["skip"] = normal(5, layer.heads, dtype=dtype)
    return weights


class Pool:
    """State pages that start as NaN, each with a spare sheet on either side of the layer's."""

    def __init__(self, backend, layer, sheet, dtype=jnp.bfloat16, tape=0):
        self.step = functools.partial(step, backend, layer, tape)
        self.weights, self.dtype = make_weights(layer, dtype), dtype
        self.stride = state_sheets(layer, tape, sheet, dtype) + 2
        arena = np.full((PAGES * self.stride, *sheet), np.nan, dtype)
        self.arena = jnp.array(arena.view(storage_dtype(dtype, backend)))

    def run(self, *runs, tokens=16):
        """Takes (page, fresh, replay, inputs, keep) for each run, and returns their outputs."""
        page, fresh, replay, inputs, keep = zip(*runs, strict=True)
        size = [len(x) for x in inputs]
        x = np.full((tokens, inputs[0].shape[1] // 64 * 64 + 64), np.nan, self.dtype)
        x[: sum(size), : inputs[0].shape[1]] = np.concatenate(inputs)
        columns = np.array([page, fresh, replay, size, keep], np.int32)
        page, fresh, *counts = np.pad(columns, ((0, 0), (0, RUNS - len(runs))))
        turns = Turns(page * self.stride, fresh > 0, *counts)
        y, self.arena = self.step(x, self.weights, self.arena, turns)
        return np.split(np.asarray(y), np.cumsum(size))[:-1]

    def page(self, page):
        return np.array(self.arena[page * self.stride : (page + 1) * self.stride])


def reference(layer, weights, x):
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    x, raw_step, raw_beta = np.split(
        x.astype(np.float64), np.cumsum([layer.conv_channels, layer.decay_channels]), axis=1
    )
    padded = np.pad(x, ((layer.conv_width - 1, 0), (0, 0)))
    x = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(w["conv"])) + w.get("conv_bias", 0)
    q, k, v = np.split(x / (1 + np.exp(-x)), layer.groups * layer.key_dim * np.arange(1, 3), axis=1)
    q, k = (a.reshape(len(x), layer.groups, -1) for a in (q, k))
    v = v.reshape(len(x), layer.heads, -1)
    steps = np.log1p(np.exp(raw_step + w["step_bias"])).reshape(len(x), layer.heads, -1)
    y = np.zeros_like(v)
    for h in range(layer.heads):
        state, g = np.zeros((layer.key_dim, layer.value_dim)), h * layer.groups // layer.heads
        for t in range(len(x)):
            state *= np.exp(-np.exp(w["log_rate"][h]) * steps[t, h])[:, None]
            if layer.rule is Rule.MAMBA2:
                state += np.outer(k[t, g], steps[t, h] * v[t, h])
                y[t, h] = q[t, g] @ state + w["skip"][h] * v[t, h]
            else:
                query, key = (a[t, g] / np.sqrt(a[t, g] @ a[t, g] + 1e-6) for a in (q, k))
                state += np.outer(key, v[t, h] - key @ state) / (1 + np.exp(-raw_beta[t, h]))
                y[t, h] = query @ state / np.sqrt(layer.key_dim)
    return y.reshape(len(x), -1)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("rule", Rule)
def test_odd_shapes_match_float64_in_any_cut(rule, dtype):
    layer = Recurrence(rule, heads=6, groups=2, key_dim=12, value_dim=5, conv_width=3)
    x = normal(0, 9, layer.inputs, dtype=dtype)
    plain = Pool(Backend.PORTABLE, layer, (2, 1, 3, 7), dtype)
    [whole] = plain.run((1, True, 0, x, 9))
    assert_rounds_from(whole, reference(layer, plain.weights, x))

    taped = Pool(Backend.PORTABLE, layer, (2, 1, 3, 7), dtype, tape=3)
    _, first = taped.run((0, True, 0, x[5:], 4), (2, True, 0, x[:5], 2), tokens=11)
    [second] = taped.run((2, False, 2, x[4:], 7), tokens=11)
    assert_same_bits(np.concatenate([first[:4], second]), whole)
