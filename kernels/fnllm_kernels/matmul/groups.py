"""How the rows of a grouped product are matched with matrices."""

import dataclasses

import jax
from jaxtyping import Array, Int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Tiles of `size` rows, each with one matrix. The first `count` tiles are real."""

    owner: Int32[Array, " tiles"]
    count: Int32[Array, ""]
    size: int = dataclasses.field(metadata={"static": True})
    least: int = dataclasses.field(metadata={"static": True})  # Real tiles to expect. For speed.
