"""The versions an operation comes in."""

import enum


class Backend(enum.StrEnum):
    """Which version runs. One that cannot run raises; none falls back to another."""

    PORTABLE = "portable"
    PALLAS = "pallas"
    INTERPRET = "interpret"  # The Pallas version in the Mosaic interpreter, on a CPU.
    PLAIN = "plain"  # Whole arrays at once, for gradients. It has no arena, and is not invariant.
