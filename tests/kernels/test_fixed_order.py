"""The loops that fix the portable kernels' arithmetic."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from fnllm_kernels.fixed_order import fixed_order_loop


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only XLA's CPU backend merges loops")
def test_xla_does_not_compile_a_fixed_order_loop_or_one_around_it_as_one_function():
    def is_merged(loop):
        def total(n):
            def inner(_, x):
                return loop(1, n, lambda i, x: x + i, x)

            return lax.fori_loop(0, n, inner, jnp.float32(0))

        compiled = jax.jit(total).lower(jnp.int32(4)).compile()
        assert compiled(jnp.int32(4)) == 24
        return "xla_cpu_small_call" in compiled.as_text()

    assert is_merged(lax.fori_loop) and not is_merged(fixed_order_loop)
