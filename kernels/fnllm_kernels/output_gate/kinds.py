"""The ways in which a mixer gates its output."""

import enum


class OutputGate(enum.StrEnum):
    """The function of the gate that multiplies the output, and where the RMS norm comes."""

    SIGMOID = "sigmoid"  # No norm.
    SILU_THEN_NORM = "silu_then_norm"
    NORM_THEN_SILU = "norm_then_silu"
    NORM_THEN_SIGMOID = "norm_then_sigmoid"
