"""A head for multi-token prediction: one more layer, which checkpoints ship to draft with.

From a token's final hidden state and the token after it, the head makes a state from which the
model's own LM head predicts the token after that.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.errors import InputError
from fnllm.models.layers.base import Hidden, KvCacheSpec
from fnllm.models.layers.layer import ResidualState
from fnllm.models.spec import Model
from fnllm.models.weight_map import ModelMap, WeightSource, tensor
from fnllm.models.weight_spec import Weights, WeightSpec
from fnllm_kernels import Backend


class _Modules(NamedTuple):
    """Their names in a checkpoint, after `Model.mtp_prefix`."""

    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str


_DEEPSEEK = _Modules("", "eh_proj", "enorm", "hnorm", "shared_head.norm")
_QWEN = _Modules("layers.0.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


class MtpHead(Model):
    """A draft model that has no embedding or LM head of its own."""

    @functools.cached_property
    def weight_specs(self) -> Weights:
        norm, width = self.layers[0].norm.weight(self.width), self.width
        inputs = {"embedding_norm": norm, "hidden_norm": norm}
        inputs["projection"] = WeightSpec((width, 2 * width))
        return inputs | self.unsharded._stack_specs(self.devices)


def head_of(model: Model) -> MtpHead:
    """Its layer is like the model's last one with attention. Of several heads, it is the first."""
    if not (model.mtp_prefix and model.generates):
        raise InputError("drafter mtp needs a model with a head for multi-token prediction")
    model = model.unsharded
    layer = [x for x in model.layers if isinstance(x.mixer.cache, KvCacheSpec)][-1]
    fields = {x.name: getattr(model, x.name) for x in dataclasses.fields(Model)}
    # All else in the checkpoint is the model's to check, and every name begins with "".
    return MtpHead(**fields | {"layers": (layer,), "unused_tensors": ("",), "stored_formats": ()})


def weight_sources(head: Model, family_map: ModelMap) -> Weights:
    """Within the layer, the names are those of the family's layers."""
    prefix, width = str(head.mtp_prefix), head.width
    modules = _QWEN if prefix == "mtp." else _DEEPSEEK

    def renamed(source: WeightSource) -> WeightSource:
        new = (prefix + modules.layer + x.removeprefix("layers.0.") for x in source.shapes)
        return dataclasses.replace(
            source, shapes=dict(zip(new, source.shapes.values(), strict=True))
        )

    norms = "embedding_norm", "hidden_norm", "final_norm"
    return {
        **{x: tensor(f"{prefix}{getattr(modules, x)}.weight", width) for x in norms},
        "projection": tensor(f"{prefix}{modules.projection}.weight", width, 2 * width),
        "layers": jax.tree.map(renamed, family_map(head)["layers"]),
    }


@jax.named_scope("mtp")
def first_state(
    head: Model, backend: Backend, weights: Weights, live: Int, state: ResidualState, hidden: Hidden
) -> ResidualState:
    """`state` holds the embeddings of the tokens that follow those of `hidden`."""
    norm = functools.partial(
        kernels.rms_norm, **head.layers[0].norm.options, live=live, backend=backend
    )
    embedded = norm(state.residual.astype(hidden.dtype), weights["embedding_norm"])
    both = jnp.concatenate([embedded, norm(hidden, weights["hidden_norm"])], axis=1)
    mixed = kernels.matmul(
        both, weights["projection"], dtype=jnp.float32, live=live, backend=backend
    )
    return state._replace(residual=mixed)
