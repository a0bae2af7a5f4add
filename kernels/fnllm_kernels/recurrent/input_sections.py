"""How the Pallas kernels cut a token's inputs into parts, and find things in a state page."""

import itertools
import math
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.spec import Recurrence

WIDEST = 1024


class Section(NamedTuple):
    """Adjacent columns that are treated alike."""

    start: int
    size: int

    @property
    def width(self) -> int:
        """Of a part. It is a power of two, so an aligned part never spans two sheets."""
        return math.gcd(self.size, WIDEST)

    @property
    def parts(self) -> int:
        return self.size // self.width


class Sections(NamedTuple):
    qk: Section
    v: Section
    decay: Section
    beta: Section  # Empty for Mamba-2.

    def before(self, section: Section) -> int:
        """How many columns precede `section` in the window, where the widest parts come first."""
        order = sorted(self, key=lambda other: -other.width)
        return sum(other.size for other in order[: order.index(section)])


def sections(spec: Recurrence) -> Sections:
    keys, gates = 2 * spec.groups * spec.key_dim, spec.conv_channels + spec.decay_channels
    edges = 0, keys, spec.conv_channels, gates, spec.inputs
    return Sections(*(Section(start, stop - start) for start, stop in itertools.pairwise(edges)))


def stretch(sheets: Ref, first: Array, offset: Array, size: int) -> Ref:
    """`size` elements within one sheet, `offset` elements after the start of sheet `first`."""
    length = sheets.shape[1]
    return sheets.at[first + lax.div(offset, length), pl.ds(lax.rem(offset, length), size)]
