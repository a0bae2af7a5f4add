"""How the rows of a grouped product are matched with matrices."""

from flax import struct
from jaxtyping import Array, Int32


@struct.dataclass
class Groups:
    """Tiles of `size` rows, each with one matrix. The first `count` tiles are real."""

    owner: Int32[Array, " tiles"]
    count: Int32[Array, ""]
    size: int = struct.field(pytree_node=False)
    least: int = struct.field(pytree_node=False)  # Real tiles to expect. For speed.
