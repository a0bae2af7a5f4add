"""A head for multi-token prediction: one more layer, which checkpoints ship to draft with.

From a token's final hidden state and the token after it, the head makes a state from which the
model's own LM head predicts the token after that.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fnllm_kernels as kernels
from fnllm.arrays import Int
from fnllm.errors import InputError
from fnllm.models.layers.base import Hidden, KvCacheSpec
from fnllm.models.layers.embedding import table_spec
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
    """A draft model that shares the model's embedding.

    Most of the bytes that a draft reads are the LM head's, so it has a copy of that in 8 bits.
    """

    def __post_init__(self) -> None:
        # A weight update rewrites the copy of the LM head, and cannot write a checkpoint's format.
        others = tuple(x for x in self.stored_formats if x[0] != self.head_name)
        object.__setattr__(self, "stored_formats", others)

    @property
    def head_name(self) -> str:
        return "head"

    @functools.cached_property
    def weight_specs(self) -> Weights:
        norm, width = self.layers[0].norm, self.width
        table = table_spec(self.vocab_size, width, self.devices)
        return {
            **norm.weights("embedding_norm", width),
            **norm.weights("hidden_norm", width),
            "projection": WeightSpec((width, 2 * width)),
            **self.unsharded._stack_specs(self.devices),
            "head": dataclasses.replace(table, quantizable=True, default_format="int8"),
        }


def head_of(model: Model) -> MtpHead:
    """Its layer is like the model's last one with attention. Of several heads, it is the first."""
    if not (model.mtp_prefix and model.generates):
        raise InputError("drafter mtp needs a model with a head for multi-token prediction")
    model = model.unsharded
    layer = [x for x in model.layers if isinstance(x.mixer.cache, KvCacheSpec)][-1]
    fields = {x.name: getattr(model, x.name) for x in dataclasses.fields(Model)}
    # All else in the checkpoint is the model's to check, and every name begins with "".
    changes: Any = {"layers": (layer,), "unused_tensors": ("",), "stored_formats": ()}
    return MtpHead(**fields | changes)


def weight_sources(head: Model, family_map: ModelMap) -> Weights:
    """Within the layer, the names are those of the family's layers."""
    prefix, width = str(head.mtp_prefix), head.width
    modules = _QWEN if prefix == "mtp." else _DEEPSEEK

    def renamed(source: WeightSource) -> WeightSource:
        new = (prefix + modules.layer + x.removeprefix("layers.0.") for x in source.shapes)
        return dataclasses.replace(
            source, shapes=dict(zip(new, source.shapes.values(), strict=True))
        )

    norms, of_model = ("embedding_norm", "hidden_norm", "final_norm"), family_map(head)
    return {
        **{x: tensor(f"{prefix}{getattr(modules, x)}.weight", width) for x in norms},
        "projection": tensor(f"{prefix}{modules.projection}.weight", width, 2 * width),
        "layers": jax.tree.map(renamed, of_model["layers"]),
        "head": of_model["embedding" if head.tied_head else "head"],
    }


@jax.named_scope("mtp")
def first_state(
    head: Model, backend: Backend, weights: Weights, live: Int, state: ResidualState, hidden: Hidden
) -> ResidualState:
    """`state` holds the embeddings of the tokens that follow those of `hidden`."""
    options: Any = head.layers[0].norm.options
    norm = functools.partial(kernels.rms_norm, live=live, backend=backend)
    embedded = norm(state.residual.astype(hidden.dtype), weights["embedding_norm"], **options)
    both = jnp.concatenate([embedded, norm(hidden, weights["hidden_norm"], **options)], axis=1)
    mixed = kernels.matmul(
        both, weights["projection"], dtype=jnp.float32, live=live, backend=backend
    )
    return state._replace(residual=mixed)
