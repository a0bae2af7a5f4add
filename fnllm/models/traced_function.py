"""A user's function, traced once: its code, apart from the arrays that it closes over.

Functions that compute the same compare equal, so they share compiled programs and an identity.
"""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from jaxtyping import Array, PyTree

from fnllm.errors import InputError, error_context
from fnllm.validation import show

Constants = tuple[Array, ...]  # Flat, since a mesh tells arrays apart by their axes.


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    code: str  # A digest.
    constant_types: tuple[jax.ShapeDtypeStruct, ...]
    shape: tuple[int, ...]  # Of the result.
    scratch_bytes: int  # An upper estimate for one call: its arguments and all that it computes.
    call: Callable[..., Array] = dataclasses.field(compare=False)  # Takes `Constants` first.
    # The function itself, if it has custom derivatives, which no digest shows.
    rules: object = None


def trace(
    name: str, fn: Callable[..., PyTree], *like: jax.ShapeDtypeStruct, differentiable: bool = False
) -> tuple[TracedFunction, Constants]:
    """For arguments of those types. `fn` must return one array, which is cast to float32."""
    with error_context(f"{name} cannot be traced"):
        # A new function, or JAX would give back what an earlier trace had closed over.
        closed, result = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*like)
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise InputError(f"{name} must return one array, not {show(result)}")
    jaxpr = closed.jaxpr
    with jax.ensure_compile_time_eval():
        flat = [_flatten(x) for x in closed.consts]
    constants, restorers = tuple(x for x, _ in flat), [x for _, x in flat]

    def call(constants: Constants, *args: Array) -> Array:
        restored = [restore(x) for x, restore in zip(constants, restorers, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, restored, *args)[0].astype(jnp.float32)

    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in constants)
    # The lowered text has the constants of inner functions, and the jaxpr has `stop_gradient`.
    text = jax.jit(call).lower(types, *like).as_text()
    equations = re.sub(" at 0x[0-9a-f]+", "", str(jaxpr))  # Addresses differ between runs.
    if closed.effects or re.search(r"custom_call @\w*callback", text):
        raise InputError(f"{name} must be pure, with no callback to Python")
    code = hashlib.sha256(f"{text}{equations}".encode()).hexdigest()
    has_own_rules = differentiable and re.search("custom_[jv]", equations)
    rules = fn if has_own_rules else None
    scratch = _nbytes(jaxpr.invars) + _computed_bytes(jaxpr, set(jaxpr.invars))
    return TracedFunction(code, types, result.shape, scratch, call, rules), constants


def _computed_bytes(jaxpr: Jaxpr, varying: set[Var]) -> int:
    """Of the values that depend on `varying`. Others, such as a matrix's transpose, are shared."""
    total = 0
    for equation in jaxpr.eqns:
        varies = [isinstance(x, Var) and x in varying for x in equation.invars]
        if any(varies):
            varying.update(equation.outvars)
            total += _nbytes(equation.outvars)
            for inner in jaxprs_in_params(equation.params):  # Its arguments are the last operands.
                own = itertools.compress(inner.invars[::-1], varies[::-1])
                total += _computed_bytes(inner, set(own))
    return total


def _nbytes(variables: Iterable[Any]) -> int:
    return sum(x.aval.size * x.aval.dtype.itemsize for x in variables)


def _flatten(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    """A plain array with one axis, and the way back."""
    if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
        (flat, restore), impl = _flatten(jax.random.key_data(x)), jax.random.key_impl(x)
        return flat, lambda y: jax.random.wrap_key_data(restore(y), impl=impl)
    shape = jnp.shape(x)
    return jnp.ravel(x), lambda y: y.reshape(shape)
