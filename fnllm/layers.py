"""The specs from which a family builds a `Model`, and what a block of its own is written with."""

from fnllm.models import hf_config, weight_map
from fnllm.models.layers.attention import Attention
from fnllm.models.layers.base import (
    BlockContext,
    Cost,
    FeedForward,
    Hidden,
    LayerNorm,
    RmsNorm,
)
from fnllm.models.layers.experts import Experts
from fnllm.models.layers.latent_attention import LatentAttention
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp, Mlp
from fnllm.models.layers.recurrent import Recurrent
from fnllm.models.rope import Rope
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights, WeightSpec, column_parallel
from fnllm_kernels import Activation, OutputGate, Recurrence, Routing, Rule

__all__ = [
    "Activation",
    "Attention",
    "BlockContext",
    "Cost",
    "Experts",
    "FeedForward",
    "GatedMlp",
    "Hidden",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Mlp",
    "Model",
    "OutputGate",
    "Recurrence",
    "Recurrent",
    "RmsNorm",
    "Rope",
    "Routing",
    "Rule",
    "WeightSpec",
    "Weights",
    "column_parallel",
    "hf_config",
    "weight_map",
]
