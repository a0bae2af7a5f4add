"""T5, T5 1.1, Flan-T5 and mT5: an encoder and a decoder with a relative position bias."""

import dataclasses
import math

import numpy as np
from jaxtyping import Int

from fnllm.models import weight_map
from fnllm.models.hf_config import HfConfig, size
from fnllm.models.layers.attention import Attention, CrossAttention
from fnllm.models.layers.base import RmsNorm
from fnllm.models.layers.layer import Layer
from fnllm.models.layers.mlp import GatedMlp, Mlp
from fnllm.models.registry import Family, register_family
from fnllm.models.spec import Model, PositionBias
from fnllm.models.weight_map import WeightSource, linear, tensor
from fnllm.models.weight_spec import Weights
from fnllm.validation import boolean, integer, number, one_of
from fnllm_kernels import Activation

_GATES = {
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "silu": Activation.SILU,
}
_FARTHEST = 2**16  # The table of buckets has a row for each distance.
_EMBEDDINGS = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
# The original weights have a bias for cross attention, which no implementation reads.
_CROSS_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def _read_config(config: HfConfig) -> Model:
    heads, head_dim, mlp = size(config, "num_heads"), size(config, "d_kv"), _feed_forward(config)
    norm = RmsNorm(number(0, 1)("layer_norm_epsilon", config.layer_norm_epsilon))
    causal = Attention(heads, heads, head_dim, rope=None, score_scale=1.0)
    encoder_layer = Layer(dataclasses.replace(causal, causal=False), mlp, norm)
    encoder = Model(
        family=config.model_type,
        vocab_size=size(config, "vocab_size"),
        width=size(config, "d_model"),
        layers=(encoder_layer,) * size(config, "num_layers"),
        tied_head=True,
        context_length=integer(1)("n_positions", getattr(config, "n_positions", 512)),
        position_bias=position_bias(config, causal=False),
    )
    # transformers derives this from `tie_word_embeddings`, unless the config has it.
    is_t5 = config.model_type == "t5"
    scaled = is_t5 and boolean("scale_decoder_outputs", config.scale_decoder_outputs)
    start = getattr(config, "decoder_start_token_id", config.pad_token_id)
    layer = Layer(causal, mlp, norm, cross=CrossAttention(heads, head_dim, score_scale=1.0))
    return dataclasses.replace(
        encoder,
        layers=(layer,) * size(config, "num_decoder_layers"),
        tied_head=scaled,  # As published. The tensors have the last word.
        logit_gain=encoder.width**-0.5 if scaled else 1.0,
        position_bias=position_bias(config, causal=True),
        encoder=encoder,
        decoder_start=integer(0, encoder.vocab_size - 1)("decoder_start_token_id", start),
        unused_tensors=(_CROSS_BIAS,),
    )


def position_bias(config: HfConfig, causal: bool) -> PositionBias:
    """Without causality, the keys after a query have the second half of the buckets."""
    buckets = integer(4)("relative_attention_num_buckets", config.relative_attention_num_buckets)
    reach = integer(buckets // 2 + 1, _FARTHEST)(
        "relative_attention_max_distance", config.relative_attention_max_distance
    )
    ahead = np.arange(-reach, reach + 1)
    if causal:
        table = _bucket(np.maximum(-ahead, 0), buckets, reach)
    else:
        table = _bucket(np.abs(ahead), buckets // 2, reach) + (ahead > 0) * (buckets // 2)
    return PositionBias(buckets, config.num_heads, tuple(table.tolist()))


def _bucket(distance: Int[np.ndarray, " n"], buckets: int, reach: int) -> Int[np.ndarray, " n"]:
    """Half of the buckets hold one distance each, and the rest widen geometrically to `reach`."""
    exact = buckets // 2
    # Rounded where transformers rounds, since some distances lie on a bucket's edge.
    ratio = (np.maximum(distance, exact) / exact).astype(np.float32)
    log = np.log(ratio, dtype=np.float64).astype(np.float32)
    steps = log / np.float32(math.log(reach / exact)) * np.float32(buckets - exact)
    return np.where(distance < exact, distance, np.minimum(exact + steps.astype(int), buckets - 1))


def _feed_forward(config: HfConfig) -> Mlp:
    """transformers derives both fields from `feed_forward_proj`, unless the config has them."""
    width, activation = size(config, "d_ff"), config.dense_act_fn
    if boolean("is_gated_act", config.is_gated_act):
        one_of(*_GATES)("the activation of a gated feed_forward_proj", activation)
        return GatedMlp(width, activation=_GATES[activation])
    one_of("relu")("the activation of an ungated feed_forward_proj", activation)
    return Mlp(width)


def _weight_map(model: Model) -> Weights:
    assert model.encoder
    stacks = {"encoder": _stack_map("encoder", model.encoder)} | _stack_map("decoder", model)
    return weight_map.embedding_and_head(model, _EMBEDDINGS[0]) | stacks


def _stack_map(stack: str, model: Model) -> Weights:
    bias, table = model.position_bias, "block.0.layer.0.SelfAttention.relative_attention_bias"
    assert bias
    layers = enumerate(model.layers)
    return {
        "position_bias": tensor(f"{stack}.{table}.weight", bias.buckets, bias.heads),
        "layers": [_layer_map(f"{stack}.block.{i}.layer", model.width, x) for i, x in layers],
        "final_norm": tensor(f"{stack}.final_layer_norm.weight", model.width),
    }


def _layer_map(prefix: str, width: int, spec: Layer) -> Weights:
    """Its blocks are numbered, so cross attention moves the feed-forward from 1 to 2."""
    mixer, mlp, last = spec.mixer, spec.feed_forward, 2 if spec.cross else 1
    assert isinstance(mixer, Attention) and isinstance(mlp, Mlp)
    inner = mixer.heads * mixer.head_dim

    def norm(block: int) -> WeightSource:
        return tensor(f"{prefix}.{block}.layer_norm.weight", width)

    def fused(block: str, modules: str, outputs: int, inputs: int) -> Weights:
        return linear(f"{prefix}.{block}", dict.fromkeys(modules.split(), outputs), inputs, False)

    cross = {
        "cross_norm": norm(1),
        "cross_q": fused("1.EncDecAttention", "q", inner, width),
        "cross_kv": fused("1.EncDecAttention", "k v", inner, width),
        "cross_out": fused("1.EncDecAttention", "o", width, inner),
    }
    up, modules = ("gate_up", "wi_0 wi_1") if isinstance(mlp, GatedMlp) else ("up", "wi")
    return {
        "mixer_norm": norm(0),
        "qkv": fused("0.SelfAttention", "q k v", inner, width),
        "out": fused("0.SelfAttention", "o", width, inner),
        **(cross if spec.cross else {}),
        "mlp_norm": norm(last),
        up: fused(f"{last}.DenseReluDense", modules, mlp.inner_width, width),
        "down": fused(f"{last}.DenseReluDense", "wo", width, mlp.inner_width),
    }


_FAMILY = Family(_read_config, _weight_map, _EMBEDDINGS, prefix="")
register_family("t5", _FAMILY)
register_family("mt5", _FAMILY)
