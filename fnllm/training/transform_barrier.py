"""Keeps a user's transformations from changing the arithmetic that must have the Engine's bits."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

Out = TypeVar("Out")


def without_transforms(fn: Callable[..., Out], *args: PyTree) -> Out:
    """`fn(*args)` with no derivative, and in a loop under `vmap`, which would reorder its sums."""
    # Tracing first also finds the arrays that a user's processor closes over.
    traced, like = jax.make_jaxpr(fn, return_shape=True)(*args)
    # `jit` would drop what is unused, such as the likeliest tokens, but does not look in here.
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    run = sequential_vmap(functools.partial(jax.core.eval_jaxpr, needed))
    consts, leaves = lax.stop_gradient((traced.consts, jax.tree.leaves(args)))
    return jax.tree.unflatten(jax.tree.structure(like), run(consts, *leaves))
