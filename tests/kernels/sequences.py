"""Random sequences in pages, their attention on a backend, and its float64 reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from fnllm_kernels import Ragged, paged_attention, plan_attention, storage_dtype

LAYERS, LAYER = 2, 1
CAP_AND_SINKS = {"soft_cap": 3.0, "has_sinks": True}  # Scores have a deviation of 2.


@functools.partial(
    jax.jit, static_argnames=("backend", "window", "value_dim", "decoding", "soft_cap")
)
def attention(
    q,
    arena,
    layer,
    tables,
    batch,
    backend,
    window=None,
    lengths=None,
    bias=None,
    value_dim=None,
    decoding=False,
    page_ids=None,
    soft_cap=None,
    sinks=None,
):
    tokens, heads, _ = q.shape
    plan = plan_attention(
        batch,
        tokens=tokens,
        heads=heads,
        arena=arena,
        window=window,
        lengths=lengths,
        decoding=decoding,
        page_ids=page_ids,
        backend=backend,
    )
    options = {"scale": q.shape[2] ** -0.5, "bias": bias, "value_dim": value_dim}
    options |= {"soft_cap": soft_cap, "sinks": sinks}
    return paged_attention(q, arena, layer, tables, plan, **options, backend=backend)


@dataclasses.dataclass
class Sequences:
    """Random queries, keys and values. A run is a sequence, a first position and a size."""

    lengths: tuple[int, ...]
    group: int = 4
    kv_heads: int = 1
    head_dim: int = 64
    page_size: int = 64
    window: int | None = None
    seen: tuple[int, ...] | None = None  # The keys of each sequence, if attention is not causal.
    reach: int | None = None  # Of the bias, if there is one.
    soft_cap: float | None = None
    has_sinks: bool = False
    latent: int | None = None  # How much of the key is the value, if there is no other.
    kv_dtype: type = jnp.bfloat16
    dtype: type = jnp.bfloat16  # Of the queries.
    forks: tuple[tuple[int, int, int], ...] = ()  # A sequence, its parent, and their common keys.

    def __post_init__(self):
        self.rng = np.random.default_rng(0)
        heads = self.kv_heads * self.group
        # Large queries make the softmax peaked, so that one wrong key shows.
        self.q = [self.normal(2, n, heads, self.head_dim) for n in self.lengths]
        self.token = 1 if self.latent else 2, self.kv_heads
        self.kv = [self.normal(1, n, *self.token, self.head_dim) for n in self.lengths]
        self.kv = [x.astype(self.kv_dtype) for x in self.kv]
        for child, parent, keys in self.forks:
            self.kv[child][:keys] = self.kv[parent][:keys]
        self.bias = self.reach and self.normal(2, 2 * self.reach + 1, heads).astype(np.float32)
        self.sinks = self.rng.uniform(-2, 9, heads).astype(np.float32) if self.has_sinks else None

    def stop(self, row, first, size):
        return self.seen[row] if self.seen else first + size

    def normal(self, deviation, *shape):
        return self.rng.normal(0, deviation, shape).astype(self.dtype)

    def pages(self, runs, spare_pages):
        """An arena in random order that holds NaN wherever the runs have no business."""
        width = -(-max(self.lengths) // self.page_size) + spare_pages
        sheets = LAYERS * self.rng.permutation(len(self.lengths) * width).reshape(-1, width)
        for child, parent, keys in self.forks:
            sheets[child, : keys // self.page_size] = sheets[parent, : keys // self.page_size]
        shape = (sheets.size + 1) * LAYERS, *self.token, self.page_size, self.head_dim
        arena, tables = np.full(shape, np.nan, self.kv_dtype), np.full(sheets.shape, -1, np.int32)
        for row, first, size in runs:
            stop = self.stop(row, first, size) if size else 0
            page, slot = np.divmod(np.arange(stop), self.page_size)
            tables[row, page] = sheets[row, page]
            arena[sheets[row, page] + LAYER, :, :, slot] = self.kv[row][: len(page)]
            if size and self.window:
                unseen = max(0, first + 1 - self.window)
                arena[sheets[row, page[:unseen]] + LAYER, :, :, slot[:unseen]] = np.nan
                tables[row, : unseen // self.page_size] = sheets.size * LAYERS
        return arena, tables

    def attend(self, runs, backend, tokens=None, spare_pages=0, decoding=False, page_ids=None):
        """The output of each run. With forks, the page ids are by default the tables."""
        live = np.concatenate([self.q[row][first : first + size] for row, first, size in runs])
        q = np.full((tokens or len(live), *live.shape[1:]), np.nan, self.dtype)
        q[: len(live)] = live
        arena, tables = self.pages(runs, spare_pages)
        arena = arena.view(storage_dtype(self.kv_dtype, backend))
        batch = Ragged(*np.array(runs, np.int32).T)
        options = self.window, self.seen and np.array(self.seen, np.int32)[batch.row], self.bias
        options += self.latent, decoding, tables if self.forks and page_ids is None else page_ids
        options += self.soft_cap, self.sinks
        out = attention(q, arena, np.int32(LAYER), tables, batch, backend, *options)
        return np.split(np.asarray(out, np.float32), np.cumsum(batch.size))[:-1]

    def reference(self, row, first, size):
        q = self.q[row][first : first + size].astype(np.float64).swapaxes(0, 1)
        kv = self.kv[row][: self.stop(row, first, size)].astype(np.float64)
        parts = np.repeat(kv, 1 if self.latent else self.group, axis=2).transpose(1, 2, 0, 3)
        k, v = parts[0], parts[-1][..., : self.latent]
        scores = q @ k.swapaxes(1, 2) / np.sqrt(self.head_dim)
        distance = np.arange(first, first + size)[:, None] - np.arange(len(kv))
        if self.reach:
            rows = self.reach - np.clip(distance, -self.reach, self.reach)
            scores += self.bias[rows].transpose(2, 0, 1)
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        if not self.seen:
            scores[:, (distance < 0) | (distance >= (self.window or np.inf))] = -np.inf
        log_mass = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        if self.has_sinks:
            log_mass = np.logaddexp(log_mass, self.sinks[:, None, None])
        return (np.exp(scores - log_mass) @ v).swapaxes(0, 1)

    def check(self, runs, backend, **options):
        outs = self.attend(runs, backend, **options)
        for run, out in zip(runs, outs, strict=True):
            if len(out):
                expected = self.reference(*run)
                error = np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
                assert error.max() < 2**-7, run
        return outs
