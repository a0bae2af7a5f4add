"""How the Pallas kernels cut a token's inputs into parts, and find things in a state page."""

import itertools
import math
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fnllm_kernels.lanes import WARP_LANES
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent.spec import Recurrence, Rule

WIDEST = 1024


class Section(NamedTuple):
    """Adjacent columns that are treated alike."""

    start: int
    size: int
    head_dim: int | None = None  # If a head's columns share a norm or a rate.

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
    qk, v, decay, beta = (Section(start, stop - start) for start, stop in itertools.pairwise(edges))
    if spec.rule is not Rule.MAMBA2:
        qk = qk._replace(head_dim=spec.key_dim)
    if spec.rule is Rule.CHANNEL_DELTA:
        decay = decay._replace(head_dim=spec.key_dim)
    return Sections(qk, v, decay, beta)


def vector_length(spec: Recurrence) -> int:
    """The most columns that a lane moves at a time. Every row must begin at a multiple."""
    return max(4, (sections(spec).qk.head_dim or 0) // WARP_LANES)


def stretch(sheets: Ref, first: Array, offset: Array, size: int) -> Ref:
    """`size` elements within one sheet, `offset` elements after the start of sheet `first`."""
    length = sheets.shape[1]
    return sheets.at[first + lax.div(offset, length), pl.ds(lax.rem(offset, length), size)]
