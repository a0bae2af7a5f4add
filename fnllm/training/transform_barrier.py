"""Keeps a user's transformations from changing the arithmetic that must have the Engine's bits."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

Out = TypeVar("Out")


def without_transforms(fn: Callable[..., Out], *args: PyTree) -> Out:
    """`sequential`, with no derivative."""
    return sequential(fn, *args, prepare=lax.stop_gradient)


def sequential(
    fn: Callable[..., Out], *args: PyTree, prepare: Callable[[PyTree], PyTree] = lambda x: x
) -> Out:
    """`fn(*args)`, in a loop under `vmap`, which would reorder its sums."""
    traced = prepare(closure_as_pytree(fn, *args))
    return sequential_vmap(lambda traced, args: traced(*args))(traced, prepare(args))


def closure_as_pytree(fn: Callable[..., Out], *like: PyTree) -> Callable[..., Out]:
    """`fn` for arguments of these types, as a pytree of the arrays that it closes over."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*like)
    if jax.__version_info__ < (0, 11) and traced.effects:
        # JAX 0.10 cannot lower a `sequential_vmap` that holds a Pallas kernel's `jax.Ref`.
        from jax._src.state.discharge import discharge_state

        traced = discharge_state(traced)
    # `jit` would drop what is unused, such as the likeliest tokens, but cannot see into here.
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)

    def call(consts: list[Array], *args: PyTree) -> Out:
        results = jax.core.eval_jaxpr(needed, consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return Partial(call, list(traced.consts))
