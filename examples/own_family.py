"""A new architecture: windows with sinks, global layers without RoPE, and an MLP of its own.

    mkdir snake && echo '{"model_type": "snake", "hidden_size": 256, ...}' > snake/config.json
    python -m examples.own_family verify --model snake --load_format dummy

The config has Llama's fields. As a script, this is the `fnllm` command with the family registered.
"""

import dataclasses
import runpy
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

import fnllm
from fnllm.layers import (
    BlockContext,
    Hidden,
    Mlp,
    Model,
    Weights,
    WeightSpec,
    hf_config,
    weight_map,
)


def snake(x: Array, frequency: Array) -> Array:
    return x + jnp.sin(frequency * x) ** 2


@dataclasses.dataclass(frozen=True)
class SnakeMlp(Mlp):
    """Its activation is periodic, with a learnt frequency."""

    def weights(self, width: int, devices: int) -> Weights:
        return super().weights(width, devices) | {"frequency": WeightSpec((1,), dummy=(1, 0.5))}

    def partial_sum(self, weights: Weights, context: BlockContext, x: Hidden) -> Hidden:
        inner = context.elementwise(snake, context.linear(x, weights["up"]), weights["frequency"])
        return context.linear(inner, weights["down"])


def read_config(config: Any) -> Model:
    model = hf_config.decoder(
        config, hf_config.attention(config), lambda _: SnakeMlp(config.intermediate_size)
    )
    kinds = {"window": 64, "sinks": True}, {"rope": None}
    return hf_config.with_mixers(model, lambda i, x: dataclasses.replace(x, **kinds[i % 2]))


SNAKE = fnllm.Family(read_config, weight_map.by_path, config_type="llama")
fnllm.register_family("snake", SNAKE)

if __name__ == "__main__":
    runpy.run_module("fnllm", run_name="__main__")
