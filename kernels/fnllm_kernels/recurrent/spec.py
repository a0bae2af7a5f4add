"""What a recurrent layer computes, and what a step asks of each sequence's state."""

import dataclasses
import enum
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int32

L2_EPS = 1e-6  # Added to the sum of squares when the delta rules normalize q and k.

Weights = dict[str, Float[Array, "..."]]


class Rule(enum.StrEnum):
    """How a token changes a head's state S, of shape [key_dim, value_dim]. It outputs q S."""

    MAMBA2 = "mamba2"  # S = decay S + k (step v), and `skip` times v joins the output.
    DELTA = "delta"  # S = decay S, then S += k beta (v - k S).
    CHANNEL_DELTA = "channel_delta"  # The same, with a decay for each row of S.


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The rule and sizes of a layer. For Mamba-2, q is C, k is B, v is x and key_dim is d_state."""

    rule: Rule
    heads: int
    groups: int  # Heads of q and k, each shared by `heads // groups` adjacent heads of v.
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        return 2 * self.groups * self.key_dim + self.heads * self.value_dim

    @property
    def decay_channels(self) -> int:
        return self.heads * (self.key_dim if self.rule is Rule.CHANNEL_DELTA else 1)

    @property
    def inputs(self) -> int:
        """A token's columns: q, k, v, the raw decay and, for the delta rules, the raw beta."""
        betas = 0 if self.rule is Rule.MAMBA2 else self.heads
        return self.conv_channels + self.decay_channels + betas

    @property
    def history(self) -> int:
        """How many earlier inputs the convolution sees."""
        return self.conv_width - 1


class RecurrentRuns(NamedTuple):
    """Runs of consecutive tokens, one per sequence, packed end to end. Any run may be empty.

    A run takes `replay` inputs from its draft buffer and then `size` tokens. The first `keep` of
    all those go into the stored state. The rest, unverified drafts, become the new draft buffer.
    """

    sheet: Int32[Array, " runs"]  # The first sheet of the sequence's state page.
    fresh: Bool[Array, " runs"]  # Starts from zeros, whatever the page holds.
    replay: Int32[Array, " runs"]
    size: Int32[Array, " runs"]
    keep: Int32[Array, " runs"]
