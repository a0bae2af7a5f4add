"""`encode` as a call per layer, so that compiling it takes no longer for a deep model."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from fnllm.device import encode
from fnllm.device.state import DeviceConfig, DeviceState
from fnllm.models.placement import CROSS
from fnllm.models.spec import Weights
from fnllm.runtime.aot import Executable

SHORTEST = 32


class EncoderRunner:
    """Pads a source to one of `sizes`, each of which is compiled on first use."""

    def __init__(
        self,
        program: Callable[..., Executable],
        core: DeviceConfig,
        max_model_len: int,
        weights_shapes: Weights,
        state_shapes: DeviceState,
    ) -> None:
        powers = (2**i for i in range(max_model_len.bit_length()))
        self.sizes = *(x for x in powers if SHORTEST <= x < max_model_len), max_model_len
        self._stages = functools.cache(
            functools.partial(_programs, program, core, weights_shapes, state_shapes)
        )

    def compile(self) -> None:
        for size in self.sizes:
            for stage in self._stages(size):
                stage.compile()  # type: ignore[union-attr]

    def __call__(
        self, weights: Weights, device: DeviceState, source: Sequence[int], row: int, slot: int
    ) -> DeviceState:
        """As `encode.run`. The device's arena is donated."""
        tokens = np.zeros(min(x for x in self.sizes if x >= len(source)), np.int32)
        tokens[: len(source)] = source
        stages = self._stages(len(tokens))
        return encode.run(stages, weights, device, tokens, np.int32(row), np.int32(slot))


def _programs(
    program: Callable[..., Executable],
    core: DeviceConfig,
    weights: Weights,
    device: DeviceState,
    size: int,
) -> encode.Stages:
    pure, index = encode.stages(core), np.int32(0)
    begin = program(pure.begin, weights, device, np.zeros(size, np.int32), index, index)
    stream, context = begin.traced.out_info
    stream = stream._replace(arena=device.arena)
    of_encoder, of_decoder = weights["encoder"]["layers"][0], weights["layers"][0]
    layer = program(pure.layer, of_encoder, device.tables[CROSS], context, stream, donate=3)
    end = program(pure.end, weights, context, stream)
    encoded = end.traced.out_info
    store = program(pure.store, of_decoder, index, context, device.arena, encoded, donate=3)
    return encode.Stages(begin, layer, end, store)
