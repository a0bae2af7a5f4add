"""Rotary frequencies from a checkpoint's `rope_parameters`, and the table built from them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32

from fnllm.errors import InputError
from fnllm.validation import number

Frequencies = Float[np.ndarray, " pairs"]
Parameters = Mapping[str, Any]
# From the unscaled frequencies to the scaled ones, and the rotation's length.
Scaling = Callable[[Frequencies, Parameters], tuple[Frequencies, float]]


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of a head's first elements, and the rotation's length."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0


def from_parameters(
    parameters: Parameters, head_dim: int, partial: bool = False, extra: Mapping[str, Scaling] = {}
) -> Rope:
    """`partial` is whether the family may rotate part of a head. `extra` are its further types."""
    kind, scalings = parameters.get("rope_type", "default"), {**_SCALINGS, **extra}
    if kind not in scalings:
        raise InputError(f"RoPE type {kind!r} is not supported; these are: {', '.join(scalings)}")
    share = 1 if kind == "proportional" else _rotated_share(parameters)
    if share != 1 and not partial:
        raise InputError("a partial_rotary_factor other than 1 is not supported in this family")
    size = int(head_dim * share)
    if size == 0 or size % 2:
        raise InputError(f"RoPE needs pairs, but would rotate {size} elements of a head")
    theta = number(1, 1e30)("rope_theta", parameters.get("rope_theta"))
    number(1e-3, 1e6)("RoPE's factor", parameters.get("factor", 1))
    frequencies, amplitude = scalings[kind](1 / periods(theta, size // 2), parameters)
    return Rope(tuple(frequencies.astype(np.float32).tolist()), amplitude)


def periods(theta: float, pairs: int) -> Frequencies:
    """Rounded where transformers rounds: a frequency's last bit shows at long positions."""
    exponents = np.arange(0, 2 * pairs, 2, dtype=np.float32) / np.float32(2 * pairs)
    return (theta ** exponents.astype(np.float64)).astype(np.float32)


def score_gain(parameters: Parameters) -> float:
    """What DeepSeek multiplies all of a score by, when it stretches the rotation."""
    if parameters.get("rope_type", "default") == "default":
        return 1
    weight = number(0, 1e3)("mscale_all_dim", parameters.get("mscale_all_dim") or 0)
    return _gain(parameters, weight) ** 2


def table(rope: Rope, length: int) -> Float32[np.ndarray, "length 2 pairs"]:
    """Cosines and sines by position. A lookup has the same bits in any program; `cos` need not."""
    angles = np.arange(length, dtype=np.float32)[:, None] * np.array(rope.frequencies, np.float32)
    exact = angles.astype(np.float64)
    return (np.stack([np.cos(exact), np.sin(exact)], axis=1) * rope.amplitude).astype(np.float32)


def table_shape(rope: Rope, length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((length, 2, len(rope.frequencies)), np.float32)


def _rotated_share(params: Parameters) -> float:
    return number(0, 1)("partial_rotary_factor", params.get("partial_rotary_factor", 1))


def _proportional(base: Frequencies, params: Parameters) -> tuple[Frequencies, float]:
    """The pairs span the whole head, but only the fastest of them turn."""
    turns = np.arange(len(base)) < int(_rotated_share(params) * len(base))
    return turns * base / params.get("factor", 1), 1.0


def _slow_down(base: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    """Divides by `factor` where `share` is 1 or more, not where it is 0 or less; blends between."""
    share = np.clip(share, 0, 1)
    return (1 - share) * base + share * base / factor


def _llama3(base: Frequencies, params: Parameters) -> tuple[Frequencies, float]:
    turns = params["original_max_position_embeddings"] * base / (2 * math.pi)
    low, high = params["low_freq_factor"], params["high_freq_factor"]
    return _slow_down(base, params["factor"], (high - turns) / (high - low)), 1.0


def _gain(params: Parameters, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(params["factor"], 1))


def _yarn(base: Frequencies, params: Parameters) -> tuple[Frequencies, float]:
    def pair_that_turns(times: float) -> float:
        period = params["original_max_position_embeddings"] / (2 * math.pi * times)
        return len(base) * math.log(period, params["rope_theta"])

    low = pair_that_turns(params.get("beta_fast") or 32)
    high = pair_that_turns(params.get("beta_slow") or 1)
    if params.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(base) - 1)
    share = (np.arange(len(base)) - low) / (high - low or 1e-3)

    amplitude = params.get("attention_factor")
    if amplitude is None and params.get("mscale") and params.get("mscale_all_dim"):
        amplitude = _gain(params, params["mscale"]) / _gain(params, params["mscale_all_dim"])
    elif amplitude is None:
        amplitude = _gain(params)
    return _slow_down(base, params["factor"], share), amplitude


_SCALINGS: dict[str, Scaling] = {
    "default": lambda base, params: (base, 1.0),
    "linear": lambda base, params: (base / params["factor"], 1.0),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
