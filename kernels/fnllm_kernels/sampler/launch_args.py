"""What the sampler's launches share, and one sample's view of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from fnllm_kernels.mosaic import Ref
from fnllm_kernels.sampler.spec import BLOCK, SamplePositions, SamplingTensors, unless_neutral
from fnllm_kernels.sampler.tiles import Int, LogitsRow, Scalar


class SamplerArgs(NamedTuple):
    """Arrays, or in a kernel references to them. Logits come in blocks."""

    logits: Ref
    changed: Ref
    rules: SamplingTensors
    samples: SamplePositions
    adjusted: Ref = None  # From `row_stats.adjust`, and written only where `adjusts`.

    def rule(self, name: str, sample: Int) -> Array:
        return getattr(self.rules, name)[self.samples.row[sample]]

    def too_soon(self, sample: Int) -> Bool[Array, ""]:
        return self.samples.position[sample] < self.rule("min_length", sample)

    def penalizes(self, sample: Int) -> Bool[Array, ""]:
        repetition, frequency, presence = self.penalties(sample)
        return (repetition != 1) | (frequency != 0) | (presence != 0)

    def penalties(self, sample: Int) -> list[Scalar]:
        return [self.rule(f"{x}_penalty", sample) for x in ("repetition", "frequency", "presence")]

    def adjusts(self, sample: Int) -> Bool[Array, ""]:
        """Whether the sample is drawn from other logits than the raw ones."""
        biased = self.rules.bias_ids[self.samples.row[sample], 0] < self.logits.shape[1] * BLOCK
        return biased | self.too_soon(sample) | self.penalizes(sample) | (self.changed is not None)

    def row(self, sample: Int) -> LogitsRow:
        return LogitsRow(self.logits.at[sample], self.adjusted.at[sample], self.adjusts(sample))


class SamplingCutoff(NamedTuple):
    """From a sample's adjusted logits to the distribution that it is drawn from."""

    temperature: Ref
    peak: Ref
    best: Ref  # The first token at the peak.
    floor: Ref  # The least scaled logit that is kept.

    def at(self, sample: Int) -> "SamplingCutoff":
        return SamplingCutoff(*(column[sample] for column in self))

    def kept(self, x: Array, ids: Array) -> Array:
        """Scaled logits, with -inf for the tokens that have no chance."""
        scaled = scale(x, self.peak, self.temperature)
        allowed = (scaled >= self.floor) & ((ids == self.best) | (self.temperature != 0))
        return jnp.where(allowed, scaled, -jnp.inf)

    def processed(self, x: Array, ids: Array) -> Array:
        kept = self.kept(x, ids)
        return jnp.where(kept > -jnp.inf, unless_neutral(kept, x, self.temperature), kept)


def scale(x: Array, peak: Scalar, temperature: Scalar) -> Array:
    return (x - peak) * gain(temperature)


def gain(temperature: Scalar) -> Scalar:
    return 1 / jnp.where(temperature == 0, 1, temperature)
