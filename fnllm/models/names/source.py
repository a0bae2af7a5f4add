"""How one weight is made from a checkpoint's tensors."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from fnllm.models.spec import Weights

Places = Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors whose rows make one weight: each one's name and shape."""

    shapes: Mapping[str, tuple[int, ...]]
    places: Places | None = None  # Where each row goes. None lays them end to end.
    transposed: bool = False  # Whether their rows are the weight's columns.

    def rows(self, name: str) -> slice | Places:
        """Where that tensor's rows go."""
        rows = slice(self._starts[name], self._starts[name] + self.shapes[name][0])
        return rows if self.places is None else self.places[rows]

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        counts = (shape[0] for shape in self.shapes.values())
        return dict(zip(self.shapes, itertools.accumulate(counts, initial=0), strict=False))


def linear(
    block: str, outputs: dict[str, int], inputs: int, bias: bool, places: Places | None = None
) -> Weights:
    def source(part: str, *row: int) -> Source:
        return Source({f"{block}.{x}.{part}": (n, *row) for x, n in outputs.items()}, places)

    return {"weight": source("weight", inputs)} | ({"bias": source("bias")} if bias else {})
