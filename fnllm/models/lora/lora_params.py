"""A LoRA adapter as a pytree to train: for each module's name, its halves "a" and "b"."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fnllm.errors import InputError, error_context
from fnllm.models import user_weights
from fnllm.models.checkpoint import hub
from fnllm.models.lora import lora_slots, peft
from fnllm.models.lora.peft import LoraUpdate
from fnllm.models.spec import Model
from fnllm.validation import integer, show

Tree = dict[str, dict[str, Float[Array, "rows columns"]]]


def init_adapter(
    model: Model, key: PRNGKeyArray, *, rank: int = 8, targets: str | Sequence[str] | None = None
) -> Tree:
    """An adapter in float32 that changes nothing yet. It adds `b @ a` to each module's matrix.

    `targets` are ends of module names, such as "q_proj" or "layers.0.mlp.up_proj". None is all.
    """
    rank, shapes = integer(1, lora_slots.MOST_RANK)("rank", rank), _modules(model)
    if targets is not None:
        with error_context("targets"):
            ends = [targets] if isinstance(targets, str) else list(targets)
        matched = [[x for x in shapes if peft.matches([str(end)], x)] for end in ends]
        if not matched or not all(matched):
            known = ", ".join(dict.fromkeys(x.rpartition(".")[2] for x in shapes))
            raise InputError(f"each of targets {show(ends)} must name a module, such as: {known}")
        shapes = {x: shapes[x] for some in matched for x in some}

    def halves(key: PRNGKeyArray, outputs: int, inputs: int) -> dict[str, Array]:
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -1, 1) * inputs**-0.5  # As PEFT's.
        return {"a": a, "b": jnp.zeros((outputs, rank), jnp.float32)}

    with error_context("key must be one such as jax.random.key(0)"):
        keys = jax.random.split(key, len(shapes))
    return {x: halves(subkey, *shapes[x]) for x, subkey in zip(sorted(shapes), keys, strict=True)}


def load_adapter(name: hub.ModelName, model: Model) -> Tree:
    """Reads a PEFT adapter in float32. Its scale is multiplied into "b"."""
    user_weights.check_model(model)
    read = lora_slots.read(name, model, np.float32).updates
    return jax.device_put({x.removesuffix(".weight"): y._asdict() for x, y in read.items()})


def updates(model: Model, adapter: PyTree) -> dict[str, LoraUpdate]:
    """A user's adapter, checked, by the name of the matrix that each pair adds to."""
    if not isinstance(adapter, Mapping) or not adapter:
        raise InputError(f"adapter must be a pytree like init_adapter's, not {show(adapter)}")
    shapes, like = _modules(model), {}
    for module, halves in adapter.items():
        if module not in shapes:
            raise InputError(f"adapter[{show(module)}] is not a linear module of this model")
        a = halves.get("a") if isinstance(halves, Mapping) else None
        rank, (outputs, inputs) = max([*getattr(a, "shape", ())[:1], 1]), shapes[module]
        sides = {"a": (rank, inputs), "b": (outputs, rank)}
        like[module] = {x: jax.ShapeDtypeStruct(y, jnp.float32) for x, y in sides.items()}
    checked = user_weights.matching("adapter", dict(adapter), like)
    return {f"{module}.weight": LoraUpdate(**halves) for module, halves in checked.items()}


def _modules(model: Model) -> dict[str, tuple[int, ...]]:
    user_weights.check_model(model)
    return {x.removesuffix(".weight"): shape for x, shape in lora_slots.matrices(model).items()}
