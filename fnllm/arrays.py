"""Fixed-shape stand-ins for lists, masks and loops of varying length."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

State = TypeVar("State")
HostOrDevice = Array | np.ndarray
Int = Int32[Array, ""]

# An index past any array: writes to it are dropped. -1 would wrap around instead.
OUT_OF_RANGE = 2**30


def ceil_div(a: Any, b: int) -> Any:
    return (a + b - 1) // b


def mask_index(mask: ArrayLike, index: ArrayLike) -> Int32[Array, "*shape"]:
    """`index` where `mask` holds, and `OUT_OF_RANGE` elsewhere."""
    return jnp.where(mask, index, OUT_OF_RANGE)


def indices_where(mask: Bool[Array, " n"]) -> Int32[Array, " n"]:
    """Each entry's own index where `mask` holds, and `OUT_OF_RANGE` elsewhere."""
    return mask_index(mask, arange(len(mask)))


def arange(size: int) -> Int32[Array, " size"]:
    return jnp.arange(size, dtype=jnp.int32)


def zeros(*shape: int) -> Int32[Array, "*shape"]:
    return jnp.zeros(shape, jnp.int32)


def count(x: Array, axis: int | None = None) -> Int32[Array, "*shape"]:
    """A sum that stays int32 in a program that has switched x64 on."""
    return jnp.sum(x, axis, dtype=jnp.int32)


def exclusive_cumsum(sizes: Array) -> Int32[Array, " n"]:
    """The sum of the entries ahead of each entry."""
    return jnp.cumsum(sizes, dtype=jnp.int32) - sizes


def first(mask: Bool[Array, " n"]) -> Int:
    """The index of the first true entry, or `n` if there is none."""
    return jnp.min(jnp.where(mask, arange(len(mask)), len(mask)))


def up_to_last(mask: Bool[Array, "*batch n"]) -> Int32[Array, "*batch"]:
    """How many entries there are up to the last true one."""
    return jnp.max(mask * (arange(mask.shape[-1]) + 1), axis=-1)


def compact_indices(items: Int32[Array, " n"], size: int) -> Int32[Array, " size"]:
    """The first `size` items that are not `OUT_OF_RANGE`, then `OUT_OF_RANGE`."""
    return append(zeros(size) + OUT_OF_RANGE, items)


def append(listed: Int32[Array, " size"], items: Int32[Array, " n"]) -> Int32[Array, " size"]:
    """Adds the items that are not `OUT_OF_RANGE` to a list that is padded with it."""
    real = items != OUT_OF_RANGE
    places = mask_index(real, count(listed != OUT_OF_RANGE) + exclusive_cumsum(real))
    return listed.at[places].set(items, mode="drop")


def segment_ids(
    sizes: Int32[Array, " groups"], n: int, start: ArrayLike = 0
) -> tuple[Int32[Array, " n"], Int32[Array, " n"]]:
    """With groups laid end to end: the group of `n` items from `start` on, and their places in it.

    Items past the end get the group `groups`.
    """
    starts = exclusive_cumsum(sizes)
    ends = zeros(n).at[jnp.maximum(starts + sizes - start, 0)].add(1, mode="drop")
    group = jnp.cumsum(ends, dtype=jnp.int32)
    return group, start + arange(n) - starts[group]


def pick(tree: State, index: ArrayLike) -> State:
    """Rows of a pytree of columns."""
    return jax.tree.map(lambda column: column[index], tree)


def assign(table: State, index: ArrayLike | tuple[ArrayLike, ...], /, **values: ArrayLike) -> State:
    """A named tuple of columns with the given ones set at `index`."""
    columns = {name: getattr(table, name) for name in values}
    updated = {
        name: column.at[index].set(jnp.asarray(values[name], column.dtype), mode="drop")
        for name, column in columns.items()
    }
    return table._replace(**updated)  # type: ignore[attr-defined]


def when(condition: Bool[Array, ""], fn: Callable[[State], State], state: State) -> State:
    """`fn(state)` if `condition` holds. A loop updates arrays in place; `cond` copies them."""
    return lax.fori_loop(0, count(condition), lambda _, carry: fn(carry), state)


def for_each(mask: Bool[Array, " n"], fn: Callable[[Int, State], State], state: State) -> State:
    """Folds `fn` over the indices where `mask` holds. With none, it costs next to nothing."""

    def visit(_: Int, carry: tuple[Int, State]) -> tuple[Int, State]:
        index = first(mask & (arange(len(mask)) > carry[0]))
        return index, fn(index, carry[1])

    return lax.fori_loop(0, count(mask), visit, (jnp.int32(-1), state))[1]


def in_chunks(
    total: Int, size: int, fn: Callable[[Int32[Array, " size"], State], State], state: State
) -> State:
    """Folds `fn` over `range(total)`, `size` indices at a time. The last chunk overhangs."""
    chunks = ceil_div(total, size)
    return lax.fori_loop(0, chunks, lambda i, carry: fn(i * size + arange(size), carry), state)
