"""What a sequence reads of each token that it computes: hidden states, and hooks' outputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Float32

from fnllm.models.hooks import HookSpec

# What a step has read, for each of its tokens: by layer, by a hook's name, or under `FINAL`.
StepStates = Mapping[int | str | None, Float[np.ndarray, "tokens size"]]
FINAL = None  # The final norm's output, for pooling.


class SequenceReadings:
    def __init__(self, layers: Mapping[int, int], width: int, hooks: Sequence[HookSpec]) -> None:
        """`layers` has each layer as the request numbers it, and from 0."""
        self.layers, self.hooks = layers, hooks
        sizes: dict[int | str, int] = dict.fromkeys(layers.values(), width)
        sizes |= {x.name: math.prod(x.fn.shape) for x in hooks}
        self._chunks = {key: [np.zeros((0, size), np.float32)] for key, size in sizes.items()}
        self._length = 0

    def add(self, states: StepStates, span: slice, position: int, settled: int) -> None:
        """`span` has the tokens from `position` on. The first `settled` keep what they have.

        Those have given a sample, perhaps under weights that have since been replaced.
        """
        start = max(position, settled)
        if (new := span.stop - span.start - (start - position)) <= 0:
            return
        assert start <= self._length
        for key, chunks in self._chunks.items():
            if start < self._length:  # After a preemption.
                chunks[:] = [np.concatenate(chunks)[:start]]
            chunks.append(states[key][span.stop - new : span.stop].copy())
        self._length = start + new

    def take(
        self, tokens: int
    ) -> tuple[dict[int, Float32[np.ndarray, "tokens width"]], dict[str, np.ndarray]]:
        """The hidden states and the hooks' outputs of the first so many tokens."""
        whole = {key: np.concatenate(self._chunks.pop(key))[:tokens] for key in list(self._chunks)}
        outputs = {x.name: whole[x.name].reshape(-1, *x.fn.shape) for x in self.hooks}
        return {given: whole[index] for given, index in self.layers.items()}, outputs
