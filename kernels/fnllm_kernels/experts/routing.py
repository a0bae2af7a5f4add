"""How a token's experts and their weights follow from the router's logits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

Vector = Float32[Array, " outputs"]


@dataclasses.dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    sigmoid: bool = False  # Whether an expert's score is its logit's sigmoid, and not the softmax.
    normalized: bool = True  # Whether the chosen scores are scaled to sum to 1.
    gain: float = 1.0
    groups: int = 1  # Of adjacent experts. Each is ranked by the sum of its best two.
    kept_groups: int = 1
    gates_shared: bool = False  # Whether one more logit's sigmoid weighs the shared expert.


class ExpertChoice(NamedTuple):
    """Best first. Of equal experts, the lower number wins."""

    expert: Int32[Array, "tokens chosen"]
    weight: Float32[Array, "tokens chosen+1"]  # The last is the shared expert's.


def choose(
    routing: Routing,
    logits: Vector,
    bias: Vector | None,
    index: Vector,
    on_chosen: Callable[[int, Array], None] = lambda nth, expert: None,
    logit_bias: Vector | None = None,
    gains: Vector | None = None,
) -> tuple[list[Any], list[Any]]:
    """One token's experts and weights, as scalars. `bias` steers the choice, and not the weights.

    Every version runs this, so it keeps to what Mosaic has. `index` counts from 0, in floats.
    `on_chosen` is given each expert as soon as it is found.
    """
    logits = logits if logit_bias is None else logits + logit_bias
    real = index < routing.experts
    keys = jnp.where(real, logits, -jnp.inf)
    scores = _scores(routing, logits, keys)
    if bias is not None:
        keys = jnp.where(real, scores + bias, -jnp.inf)
    if routing.kept_groups < routing.groups:
        keys = _within_best_groups(routing, keys, index)

    places, experts = [], []
    for nth in range(routing.chosen):
        _, place, keys = _take_best(routing, keys, index)
        places.append(place)
        experts.append(place.astype(jnp.int32))
        on_chosen(nth, experts[-1])
    return experts, _weights(routing, logits, scores, index, places, gains)


def weights_of(
    routing: Routing, logits: Vector, expert: Int32[Array, " chosen"], gains: Vector | None
) -> Float32[Array, " chosen+1"]:
    """The weights that `choose` would give to these experts, in plain JAX."""
    index = jnp.arange(len(logits))
    scores = _scores(routing, logits, jnp.where(index < routing.experts, logits, -jnp.inf))
    return jnp.stack(_weights(routing, logits, scores, index, list(expert), gains))


def _scores(routing: Routing, logits: Vector, real_logits: Vector) -> Vector:
    return _sigmoid(logits) if routing.sigmoid else jnp.exp(real_logits - real_logits.max())


def _weights(
    routing: Routing,
    logits: Vector,
    scores: Vector,
    index: Vector,
    places: list[Array],
    gains: Vector | None,
) -> list[Any]:
    weights = [_at(scores, index, place) for place in places]
    total: Any = 1.0 if routing.sigmoid else scores.sum()
    if routing.normalized:
        total = functools.reduce(jnp.add, weights) + 1e-20
    shared = jnp.float32(1)
    if routing.gates_shared:
        shared = _at(_sigmoid(logits), index, routing.experts)
    weights = [x / total * routing.gain for x in weights]
    if gains is not None:
        weights = [x * _at(gains, index, place) for x, place in zip(weights, places, strict=True)]
    return [*weights, shared]


def _within_best_groups(routing: Routing, keys: Vector, index: Vector) -> Vector:
    size = routing.experts // routing.groups
    members = [(index >= i * size) & (index < (i + 1) * size) for i in range(routing.groups)]

    def worth(member: Array) -> Array:
        best, _, rest = _take_best(routing, jnp.where(member, keys, -jnp.inf), index)
        return best + rest.max()

    worths = list(map(worth, members))
    for i, (member, own) in enumerate(zip(members, worths, strict=True)):
        ahead = [x >= own for x in worths[:i]] + [x > own for x in worths[i + 1 :]]
        dropped = sum(x.astype(jnp.int32) for x in ahead) >= routing.kept_groups
        keys = jnp.where(member & dropped, -jnp.inf, keys)
    return keys


def _take_best(routing: Routing, keys: Vector, index: Vector) -> tuple[Array, Array, Vector]:
    """The best key, its place, and the keys without it. NaN too gives the place of an expert."""
    best = keys.max()
    place = -jnp.where(keys == best, -index, 1 - routing.experts).max()
    return best, place, jnp.where(index == place, -jnp.inf, keys)


def _at(x: Vector, index: Vector, place: Array | int) -> Array:
    return jnp.where(index == place, x, 0).sum()


def _sigmoid(x: Vector) -> Vector:
    # The clip keeps the gradient finite.
    return 1 / (1 + jnp.exp(-jnp.maximum(x, -80)))
