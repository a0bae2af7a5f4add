"""All that two workers must share for one's pages to be what the other would have computed."""

import dataclasses
import hashlib
import importlib.metadata
import platform
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from fnllm.configuration import Config
from fnllm.device.compute import without_draft
from fnllm.device.state import DeviceConfig
from fnllm.engine.workers import messages
from fnllm.fields import show
from fnllm.models.cuts import cuts
from fnllm.models.spec import Model, Weights
from fnllm.version import VERSION

Identity = dict[str, Any]


def of(config: Config, weights: Weights) -> Identity:
    core = config.device
    return {
        "protocol": messages.VERSION,
        **_arithmetic(core),
        "model or draft_model": _shapes([x.model for x in core.placements]),
        # A recurrent state has room for the drafts' inputs.
        "speculative_tokens": core.drafts if core.layout.recurrent else None,
        "weights": _contents(weights),
    }


def conditions(config: Config, weights: Weights, eos_ids: tuple[int, ...]) -> Identity:
    """What a request's bits depend on. Drafts are not in it, and what steers sampling is."""
    model = {"model": _shapes([config.device.model]), "weights": _contents(without_draft(weights))}
    sampling = {"EOS": sorted(eos_ids), "llguidance": importlib.metadata.version("llguidance")}
    return _arithmetic(config.device) | model | sampling


def copies(config: Config, weights: Weights) -> Identity:
    """The weights that several processes each hold whole, which are all that they can compare."""
    model = config.device.model
    if not (model.mesh and model.mesh.is_multi_process):
        return {}
    own = jax.tree.map(
        lambda cut, x: x if cut.is_copied else None, cuts(model), without_draft(weights)
    )
    return {"the weights": _contents(jax.tree.map(lambda x: x.addressable_data(0), own))}


def _arithmetic(core: DeviceConfig) -> Identity:
    return {
        "fnllm": VERSION,
        "JAX": jax.__version__,
        "device": f"{jax.devices()[0].device_kind} on {platform.machine()}",
        "dtype": core.dtype.name,
        "quantization": "fp8" if core.quantized else None,
        "kv_cache_dtype": "fp8" if core.layout.fp8 else "auto",
        "kernels": str(core.backend),
        "page_size": core.layout.page_size,
        "tensor_parallel_size": core.model.devices,
    }


def _shapes(models: list[Model]) -> str:
    return digest([dataclasses.astuple(dataclasses.replace(x.whole, origin=None)) for x in models])


def _contents(weights: Weights) -> str:
    with jax.set_mesh(None):
        sums = [_checksum(x) for x in jax.tree.leaves(weights)]
    return digest(list(map(int, sums)))


def mismatch(ours: Identity, theirs: Identity) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"it differs in {name}: {show(theirs.get(name))} there, and {show(value)} here"
    return None


def digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


@jax.jit
def _checksum(x: Array) -> UInt32[Array, ""]:
    """Reads every element, since a fine-tuned model may differ in few."""
    bits = x.view(f"uint{8 * x.dtype.itemsize}").ravel().astype(jnp.uint32)
    golden = jnp.uint32(0x9E3779B1)
    mixed = (bits + jnp.arange(x.size, dtype=jnp.uint32) * golden) * golden
    return jnp.sum((mixed ^ (mixed >> 15)) * golden, dtype=jnp.uint32)
