"""The tensors of attention and of recurrent layers."""

import numpy as np

from fnllm.models.names.source import Places, Source, linear
from fnllm.models.spec import Attention, LatentAttention, Mixer, Recurrent, Weights
from fnllm_kernels import Rule


def mixer_sources(prefix: str, width: int, mixer: Mixer) -> Weights:
    if isinstance(mixer, Attention):
        return _attention(f"{prefix}.self_attn", width, mixer)
    if isinstance(mixer, LatentAttention):
        return _latent(f"{prefix}.self_attn", width, mixer)
    return _RECURRENT[mixer.recurrence.rule](prefix, width, mixer)


def _attention(block: str, width: int, mixer: Attention) -> Weights:
    q, kv, places = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim, None
    if mixer.gated:  # Each head's gate is stored after its query.
        queries = np.arange(q).reshape(mixer.heads, mixer.head_dim)
        places = np.r_[np.hstack([queries, queries + q + 2 * kv]).ravel(), q : q + 2 * kv]
    qkv = {"q_proj": (1 + mixer.gated) * q, "k_proj": kv, "v_proj": kv}
    qk_norm = Source({f"{block}.{name}_norm.weight": (mixer.head_dim,) for name in "qk"})
    return {
        "qkv": linear(block, qkv, width, mixer.qkv_bias, places),
        **({"qk_norm": qk_norm} if mixer.qk_norm else {}),
        "out": linear(block, {"o_proj": width}, q, mixer.out_bias),
    }


def _latent(block: str, width: int, mixer: LatentAttention) -> Weights:
    def unpaired(heads: int, plain: int) -> Places:
        """Moves the pairs' first elements ahead of their second ones, in queries and keys alike."""
        rotary = np.arange(mixer.rotary_dim)
        rotary = rotary.reshape(2, -1).T.ravel() if mixer.interleaved else rotary
        return (
            np.arange(heads)[:, None] * (plain + len(rotary)) + np.r_[:plain, plain + rotary]
        ).ravel()

    rank = mixer.query_rank
    queries = unpaired(mixer.heads, mixer.key_dim)
    key = unpaired(1, mixer.rank)
    name, first = ("q_a_proj", np.arange(rank)) if rank else ("q_proj", queries)
    latent, places = {"kv_a_proj_with_mqa": len(key)}, np.r_[first, len(first) + key]
    up = mixer.heads * (mixer.key_dim + mixer.value_dim), mixer.rank
    own: Weights = {
        "in": linear(block, {name: len(first)} | latent, width, mixer.bias, places),
        "latent_norm": Source({f"{block}.kv_a_layernorm.weight": (mixer.rank,)}),
        "kv_up": Source({f"{block}.kv_b_proj.weight": up}),
        "out": linear(block, {"o_proj": width}, mixer.heads * mixer.value_dim, mixer.bias),
    }
    if rank:
        own["query_norm"] = Source({f"{block}.q_a_layernorm.weight": (rank,)})
        own["query"] = linear(block, {"q_b_proj": len(queries)}, rank, False, queries)
    elif mixer.bias:  # `q_proj` has none.
        own["in"]["bias"] = linear(block, latent, width, True, len(first) + key)["bias"]
    return own


def _mamba(prefix: str, width: int, mixer: Recurrent) -> Weights:
    """The projection is stored as the gate, v, k, q and the decay."""
    block, sizes = f"{prefix}.mamba", mixer.recurrence
    keys, channels = sizes.groups * sizes.key_dim, sizes.conv_channels
    conv = np.r_[2 * keys : channels, keys : 2 * keys, :keys]
    places = np.r_[_gate_places(mixer), conv, channels : sizes.inputs]
    skip = {"skip": Source({f"{block}.D": (sizes.heads,)})}
    return {
        "in": linear(block, {"in_proj": len(places)}, width, mixer.bias, places),
        "recurrence": _recurrence(block, mixer, conv) | skip,
        "gate_norm": Source({f"{block}.norm.weight": (mixer.width,)}),
        "out": linear(block, {"out_proj": width}, mixer.width, mixer.bias),
    }


def _delta_net(prefix: str, width: int, mixer: Recurrent) -> Weights:
    block, sizes = f"{prefix}.linear_attn", mixer.recurrence
    parts = {"qkv": sizes.conv_channels, "a": sizes.heads, "b": sizes.heads, "z": mixer.width}
    outputs = {f"in_proj_{name}": size for name, size in parts.items()}
    places = np.r_[: sizes.inputs, _gate_places(mixer)]
    return {
        "in": linear(block, outputs, width, mixer.bias, places),
        "recurrence": _recurrence(block, mixer),
        "gate_norm": Source({f"{block}.norm.weight": (sizes.value_dim,)}),
        "out": linear(block, {"out_proj": width}, mixer.width, mixer.bias),
    }


def _kimi_delta(prefix: str, width: int, mixer: Recurrent) -> Weights:
    assert mixer.rank
    block, sizes, rank = f"{prefix}.self_attn", mixer.recurrence, mixer.rank
    parts = dict.fromkeys("qkv", mixer.width) | {"b": sizes.heads, "f_a": rank, "g_a": rank}
    places = np.r_[: sizes.conv_channels + sizes.heads, mixer.columns - 2 * rank : mixer.columns]
    taps = {f"{block}.{x}_conv1d.weight": (mixer.width, 1, sizes.conv_width) for x in "qkv"}
    return {
        "in": linear(block, {f"{x}_proj": n for x, n in parts.items()}, width, False, places),
        "decay": Source({f"{block}.f_b_proj.weight": (sizes.decay_channels, rank)}),
        "gate": Source({f"{block}.g_b_proj.weight": (mixer.width, rank)}),
        "recurrence": {
            "conv": Source(taps, transposed=True),
            "log_rate": Source({f"{block}.A_log": (1, 1, sizes.heads, 1)}),
            "step_bias": Source({f"{block}.dt_bias": (sizes.decay_channels,)}),
        },
        "gate_norm": Source({f"{block}.o_norm.weight": (sizes.value_dim,)}),
        "out": linear(block, {"o_proj": width}, mixer.width, False),
    }


_RECURRENT = {Rule.MAMBA2: _mamba, Rule.DELTA: _delta_net, Rule.CHANNEL_DELTA: _kimi_delta}


def _recurrence(block: str, mixer: Recurrent, places: Places | None = None) -> Weights:
    sizes, channels = mixer.recurrence, mixer.recurrence.conv_channels
    taps = channels, 1, sizes.conv_width
    conv_bias = Source({f"{block}.conv1d.bias": (channels,)}, places)
    return {
        "conv": Source({f"{block}.conv1d.weight": taps}, places, transposed=True),
        **({"conv_bias": conv_bias} if mixer.conv_bias else {}),
        "log_rate": Source({f"{block}.A_log": (sizes.heads,)}),
        "step_bias": Source({f"{block}.dt_bias": (sizes.decay_channels,)}),
    }


def _gate_places(mixer: Recurrent) -> Places:
    return np.arange(mixer.columns - mixer.width, mixer.columns)
