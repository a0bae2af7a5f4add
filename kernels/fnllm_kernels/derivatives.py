"""Derivatives for the exact kernels, which JAX cannot differentiate.

A value comes from the exact kernel, and its derivative from plain JAX at the same inputs. The plain
version's own value is unused, so the compiler drops whatever the derivative does not need.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from fnllm_kernels.dispatch import Backend

Args = TypeVar("Args")
Out = TypeVar("Out")
# From the arguments, the value and its cotangent to the cotangents of the arguments' leaves that
# have the given indices.
Vjp = Callable[[PyTree, PyTree, PyTree, tuple[int, ...]], list[Array]]

_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}


def differentiable(kernel: Callable[..., Out]) -> Callable[..., Out]:
    """The kernel with derivatives, and with the same bits. Every row must be live."""
    return _RULES.get(kernel) or by_recomputing(kernel)


def differentiates(
    kernel: Callable[..., Out],
) -> Callable[[Callable[..., Out]], Callable[..., Out]]:
    """Decorates a kernel's own differentiable form, which is quicker than `by_recomputing`."""
    return lambda rule: _RULES.setdefault(kernel, rule)


def by_recomputing(kernel: Callable[..., Out]) -> Callable[..., Out]:
    """The backward pass keeps the arguments, and runs `Backend.DIFFERENTIABLE` on them."""

    def call(*args: Any, live: Array, backend: Backend, **keywords: Any) -> Out:
        plain = functools.partial(kernel, live=None, backend=Backend.DIFFERENTIABLE)
        value = constant(kernel, *args, **keywords, live=live, backend=backend)
        return with_gradient_of(value, recomputed(plain, *args, **keywords))

    return call


def constant(fn: Callable[..., Out], *args: Any, **keywords: Any) -> Out:
    """Calls `fn` on arrays that have no derivative."""
    args, keywords = jax.tree.map(
        lambda x: lax.stop_gradient(x) if isinstance(x, jax.Array) else x, (args, keywords)
    )
    return fn(*args, **keywords)


def recomputed(fn: Callable[..., Out], *args: Any, **keywords: Any) -> Out:
    """Calls `fn`, whose intermediate results the backward pass computes again."""
    return jax.checkpoint(lambda: fn(*args, **keywords), prevent_cse=False)()


@jax.custom_jvp
def with_gradient_of(value: Out, plain: Out) -> Out:
    """`value`, with the derivatives of `plain`."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Out, Out], tangents: tuple[Out, Out]) -> tuple[Out, Out]:
    return with_gradient_of(*primals), tangents[1]


def with_backward_kernel(
    plain: Callable[[Args], Out], backward: Callable[[Args, Out, Out], Args], args: Args, value: Out
) -> Out:
    """`value`, with the derivatives of `plain(args)`, except that reverse mode runs a kernel.

    `backward(args, value, cotangent)` returns `args` with each float replaced by its cotangent.
    """

    def vjp(args: Args, value: Out, cotangent: Out, active: tuple[int, ...]) -> list[Array]:
        found = jax.tree.leaves(constant(backward, args, value, cotangent))
        own_plain, leaves = of_leaves(plain, args, active)
        [expected] = jax.vjp(own_plain, leaves)[1](cotangent)  # Only second derivatives use it.
        return with_gradient_of([found[i] for i in active], expected)

    return with_custom_vjp(plain, vjp, args, value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_custom_vjp(fn: Callable[[PyTree], Out], vjp: Vjp, args: PyTree, value: Out) -> Out:
    """`value`, which stands for `fn(args)`. Forward mode differentiates `fn`; reverse calls `vjp`.

    `jax.custom_vjp` would lose forward mode. Neither function may close over a traced array.
    """
    return value


@functools.partial(with_custom_vjp.defjvp, symbolic_zeros=True)
def _with_custom_vjp_jvp(
    fn: Callable[[PyTree], Out], vjp: Vjp, primals: tuple[PyTree, Out], tangents: tuple[PyTree, Out]
) -> tuple[Out, Out]:
    args, value = primals[0], with_custom_vjp(fn, vjp, *primals)
    active, dots = _nonzero(tangents[0])
    (known, known_tree), (results, result_tree) = map(jax.tree.flatten, ((args, value), value))

    def forward(*operands: Array) -> list[Array]:
        args, _ = jax.tree.unflatten(known_tree, operands[: len(known)])
        own_fn, leaves = of_leaves(fn, args, active)
        return jax.tree.leaves(jax.jvp(own_fn, (leaves,), (list(operands[len(known) :]),))[1])

    def transposed(cotangents: list[Array], *operands: Array) -> list[Array | None]:
        args, value = jax.tree.unflatten(known_tree, operands[: len(known)])
        return [
            *[None] * len(known),
            *vjp(args, value, jax.tree.unflatten(result_tree, cotangents), active),
        ]

    types = tuple(jax.typeof(x) for x in results)
    found = _linear.bind(*known, *dots, forward=forward, transposed=transposed, types=types)
    return value, jax.tree.unflatten(result_tree, found)


def _nonzero(tangents: PyTree) -> tuple[tuple[int, ...], list[Array]]:
    """The indices of the leaves that are not symbolic zeros, and those leaves."""
    leaves = jax.tree.leaves(tangents)
    active = tuple(i for i, x in enumerate(leaves) if not isinstance(x, SymbolicZero))
    return active, [leaves[i] for i in active]


def of_leaves(
    fn: Callable[[PyTree], Out], args: PyTree, active: tuple[int, ...]
) -> tuple[Callable[[list[Array]], Out], list[Array]]:
    """`fn` as a function of some of its argument's leaves, and those leaves."""
    leaves, tree = jax.tree.flatten(args)

    def of_active(own: list[Array]) -> Out:
        changed = dict(zip(active, own, strict=True))
        return fn(jax.tree.unflatten(tree, [changed.get(i, x) for i, x in enumerate(leaves)]))

    return of_active, [leaves[i] for i in active]


# A linear function with its own transpose. JAX's `linear_call` is one, but cannot be mapped.
_linear = Primitive("linear_with_transpose")
_linear.multiple_results = True
_linear.def_abstract_eval(lambda *operands, types, **functions: types)


@_linear.def_impl
def _apply(*operands: Array, forward: Callable[..., list[Array]], **unused: Any) -> list[Array]:
    return forward(*operands)


def _differentiate(primals: tuple[Array, ...], tangents: tuple[Any, ...], **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(params["forward"], tuple(primals), tangents)


def _transpose(cotangents: list[Any], *operands: Any, **params: Any) -> list[Array | None]:
    found = params["transposed"](list(map(ad.instantiate_zeros, cotangents)), *operands)
    return [x if ad.is_undefined_primal(y) else None for x, y in zip(found, operands, strict=True)]


def _in_turn(operands: list[Array], axes: list[int | None], **params: Any) -> Any:
    mapped = {i: jnp.moveaxis(operands[i], x, 0) for i, x in enumerate(axes) if x is not None}

    def one(own: dict[int, Array]) -> list[Array]:
        return _linear.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

    results = lax.map(one, mapped)
    return results, [0] * len(results)


mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_linear] = _differentiate
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _in_turn
