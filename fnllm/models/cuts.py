"""Which part of each whole weight a device holds, and the ways there and back."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from fnllm.models.mesh import AXIS, COPIES, SHARES
from fnllm.models.shapes import weight_shapes
from fnllm.models.spec import (
    Attention,
    Experts,
    FeedForward,
    LatentAttention,
    Layer,
    Model,
    Recurrent,
    ReluMlp,
    Weights,
)
from fnllm_kernels import Rule

Indices = Int[np.ndarray, "devices size"]
ZERO = -1
_FIRST = object()  # Stands for a cut that gives the first device all.


@dataclasses.dataclass(frozen=True)
class Cut:
    """Each device's places along one axis of the whole. `ZERO` stands for padding."""

    axis: int
    indices: Indices

    @staticmethod
    def copies(rows: int, devices: int) -> "Cut":
        return Cut(0, np.broadcast_to(np.arange(rows), (devices, rows)))

    @property
    def is_copied(self) -> bool:
        return bool((self.indices == self.indices[0]).all())

    def share(self, whole: np.ndarray, device: int) -> np.ndarray:
        own = whole.take(self.indices[device], self.axis)
        own.swapaxes(0, self.axis)[self.indices[device] == ZERO] = 0
        return own

    def held(self, whole: Any, mesh: Mesh) -> jax.Array:
        """The shares on their devices. From the host's memory, each gets no more than its own."""
        if isinstance(whole, jax.core.Tracer) or _can_travel(whole, mesh):
            if not self.axis and np.array_equal(self.indices.ravel(), np.arange(len(whole))):
                # So go the experts, of which a whole copy might not fit beside the arena.
                return jax.device_put(whole, NamedSharding(mesh, SHARES))
            copies = jax.device_put(whole, NamedSharding(mesh, COPIES))
            return _take(copies, self.indices.astype(np.int32), self.axis, mesh)
        shares = [
            jax.device_put(self.share(np.asarray(whole), i), mesh.devices[i]).block_until_ready()
            for i in local(mesh)
        ]
        shape = mesh.size * len(shares[0]), *shares[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SHARES), shares)

    def whole(self, held: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        whole = np.zeros(shape, held.dtype)
        for own, indices in zip(np.split(held, len(self.indices)), self.indices, strict=True):
            real = indices != ZERO
            whole.swapaxes(0, self.axis)[indices[real]] = own.swapaxes(0, self.axis)[real]
        return whole


def local(mesh: Mesh) -> list[int]:
    """The places of this process's devices."""
    return [i for i, x in enumerate(mesh.devices) if x.process_index == jax.process_index()]


@functools.lru_cache(4)
def cuts(model: Model) -> Weights:
    """A `Cut` for each weight of a model that is split."""
    devices, whole = model.devices, model.whole
    vocabulary = Cut(0, _deal(whole.padded_vocab, model.vocab_rows, devices))

    def stack(whole: Model, own: Model) -> Weights:
        layer = functools.cache(functools.partial(_layer, devices))
        bias = whole.position_bias and Cut(1, _heads(devices, (whole.position_bias.heads, 1)))
        return {"layers": list(map(layer, whole.layers, own.layers)), "position_bias": bias}

    def fill(named: Any, like: Any) -> Any:
        """What is not named is copied."""
        if isinstance(like, dict):
            return {key: fill((named or {}).get(key), x) for key, x in like.items()}
        if isinstance(like, list):
            return list(map(fill, named, like))
        if named is _FIRST:
            return Cut(0, _deal(like.shape[0], like.shape[0], devices))
        return named or Cut.copies(like.shape[0], devices)

    named = stack(whole, model) | {"embedding": vocabulary, "head": vocabulary}
    if whole.encoder and model.encoder:
        named["encoder"] = stack(whole.encoder, model.encoder)
    return fill(named, weight_shapes(whole, jnp.float32))


def _layer(devices: int, whole: Layer, own: Layer) -> Weights:
    mixers: Any = {Attention: _attention, LatentAttention: _latent, Recurrent: _recurrent}
    named = mixers[type(whole.mixer)](devices, whole.mixer, own.mixer)
    if cross := whole.cross:
        q, kv = ((heads, cross.head_dim) for heads in (cross.heads, cross.kv_heads))
        named["cross_q"], named["cross_kv"] = (
            _outputs(_heads(devices, *x)) for x in ([q], [kv, kv])
        )
        named["cross_out"] = _inputs(_heads(devices, q))
    return named | _feed_forward(devices, whole.feed_forward, own.feed_forward)


def _attention(devices: int, whole: Attention, own: Attention) -> Weights:
    q, kv = (whole.heads, whole.head_dim), (whole.kv_heads, whole.head_dim)
    rows = _heads(devices, q, kv, kv, *[q] * whole.gated)
    return {"qkv": _outputs(rows), "out": _inputs(_heads(devices, q))}


def _latent(devices: int, whole: LatentAttention, own: LatentAttention) -> Weights:
    q, latent = (whole.heads, whole.key_dim + whole.rotary_dim), (1, whole.rank + whole.rotary_dim)
    return {
        "in": None if whole.query_rank else _outputs(_heads(devices, q, latent)),
        "query": _outputs(_heads(devices, q)),
        "kv_up": Cut(0, _heads(devices, (whole.heads, 1))),
        "out": _inputs(_heads(devices, (whole.heads, whole.value_dim))),
    }


def _recurrent(devices: int, whole: Recurrent, own: Recurrent) -> Weights:
    sizes, is_mamba = whole.recurrence, whole.recurrence.rule is Rule.MAMBA2
    key, value = (sizes.groups, sizes.key_dim), (sizes.heads, sizes.value_dim)
    decay, scalar = (sizes.heads, sizes.decay_channels // sizes.heads), (sizes.heads, 1)
    inputs = _heads(
        devices, key, key, value, *[decay] * (not whole.rank), *[scalar] * (not is_mamba)
    )
    gates = _heads(devices, (1, 2 * whole.rank) if whole.rank else value)
    padding = np.full((devices, own.columns - inputs.shape[1] - gates.shape[1]), ZERO)
    conv, by_head = _heads(devices, key, key, value), Cut(0, _heads(devices, scalar))
    norms = sizes.groups, whole.width // sizes.groups
    return {
        "in": _outputs(np.hstack([inputs, padding, gates + whole.columns - gates.max() - 1])),
        "decay": Cut(0, _heads(devices, decay)),
        "gate": Cut(0, _heads(devices, value)),
        "recurrence": {
            "conv": Cut(1, conv),
            "conv_bias": Cut(0, conv),
            "log_rate": by_head,
            "step_bias": Cut(0, _heads(devices, decay)),
            "skip": by_head,
        },
        "gate_norm": Cut(0, _heads(devices, norms)) if is_mamba else None,
        "out": _inputs(_heads(devices, value)),
    }


def _feed_forward(devices: int, whole: FeedForward, own: Any) -> Weights:
    if isinstance(whole, Experts):
        held = Cut(0, _deal(whole.held, own.held, devices))
        shared = _feed_forward(devices, whole.shared, own.shared) if whole.shared else {}
        return {"experts": {"gate_up": held, "down": held}} | shared
    inner = _deal(whole.width, own.width, devices)
    if isinstance(whole, ReluMlp):
        return {"up": _outputs(inner), "down": _inputs(inner)}
    both = np.hstack([inner, np.where(inner == ZERO, ZERO, inner + whole.width)])
    return {"gate_up": _outputs(both), "down": _inputs(inner)}


def _outputs(indices: Indices) -> Weights:
    return dict.fromkeys(["weight", "bias"], Cut(0, indices))


def _inputs(indices: Indices) -> Weights:
    """The devices' products are added up, so the bias goes to the first alone."""
    return {"weight": Cut(1, indices), "bias": _FIRST}


def _heads(devices: int, *parts: tuple[int, int]) -> Indices:
    """For parts end to end, each of so many heads of some size. Too few heads are copied."""
    start, dealt = 0, []
    for count, size in parts:
        own = (start + np.arange(count * size)).reshape(min(count, devices), -1)
        dealt.append(np.repeat(own, devices // len(own), axis=0))
        start += count * size
    return np.hstack(dealt)


def _deal(total: int, each: int, devices: int) -> Indices:
    indices = np.arange(devices * each).reshape(devices, each)
    return np.where(indices < total, indices, ZERO)


def _can_travel(x: Any, mesh: Mesh) -> bool:
    """Whether an array can go from device to device. One process's own cannot go to another."""
    return isinstance(x, jax.Array) and x.is_fully_addressable != mesh.is_multi_process


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take(whole: Array, indices: Array, axis: int, mesh: Mesh) -> Array:
    def share(whole: Array, indices: Array) -> Array:
        own = jnp.where(indices == ZERO, whole.shape[axis], indices)[lax.axis_index(AXIS)]
        return jnp.take(whole, own, axis, mode="fill", fill_value=0)

    specs: Any = {"in_specs": COPIES, "out_specs": SHARES}
    return jax.shard_map(share, mesh=mesh, **specs, check_vma=False)(whole, indices)
