"""What a gated product may apply to its gate."""

import enum


class Activation(enum.StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"
