"""Maps the config of T5, T5 1.1, Flan-T5 or mT5 to a `Model` with an encoder."""

import dataclasses
import math

import numpy as np
from jaxtyping import Int

from fnllm.fields import boolean, integer, number, one_of
from fnllm.models.families.decoder import Config, size
from fnllm.models.spec import Attention, GatedMlp, Layer, Model, PositionBias, ReluMlp
from fnllm_kernels import Activation

_GATES = {
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "silu": Activation.SILU,
}
_FARTHEST = 2**16  # The table of buckets has a row for each distance.


def t5(config: Config) -> Model:
    heads, mlp = size(config, "num_heads"), _feed_forward(config)
    causal = Attention(heads, heads, size(config, "d_kv"), rope=None, score_scale=1.0)
    whole = dataclasses.replace(causal, causal=False)
    encoder = Model(
        vocab_size=size(config, "vocab_size"),
        width=size(config, "d_model"),
        layers=(Layer(whole, mlp),) * size(config, "num_layers"),
        norm_eps=number(0, 1)("layer_norm_epsilon", config.layer_norm_epsilon),
        tied_head=True,
        context_length=integer(1)("n_positions", getattr(config, "n_positions", 512)),
        position_bias=position_bias(config, causal=False),
    )
    # transformers derives this from `tie_word_embeddings`, unless the config has it.
    scaled = config.model_type == "t5" and boolean(
        "scale_decoder_outputs", config.scale_decoder_outputs
    )
    start = getattr(config, "decoder_start_token_id", config.pad_token_id)
    return dataclasses.replace(
        encoder,
        layers=(Layer(causal, mlp, cross=whole),) * size(config, "num_decoder_layers"),
        tied_head=scaled,  # As published. The tensors have the last word.
        logit_gain=encoder.width**-0.5 if scaled else 1.0,
        position_bias=position_bias(config, causal=True),
        encoder=encoder,
        decoder_start=integer(0, encoder.vocab_size - 1)("decoder_start_token_id", start),
    )


def position_bias(config: Config, causal: bool) -> PositionBias:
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


def _feed_forward(config: Config) -> GatedMlp | ReluMlp:
    """transformers derives both fields from `feed_forward_proj`, unless the config has them."""
    width, activation = size(config, "d_ff"), config.dense_act_fn
    if boolean("is_gated_act", config.is_gated_act):
        one_of(*_GATES)("the activation of a gated feed_forward_proj", activation)
        return GatedMlp(width, activation=_GATES[activation])
    one_of("relu")("the activation of an ungated feed_forward_proj", activation)
    return ReluMlp(width)
